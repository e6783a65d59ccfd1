"""Line up the operands of a pointwise function: containers by key, and everything by batch dimension."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._core.engine import map_rows
from keyedbatch._core.node import SHAPED, N, Node
from keyedbatch._core.pairs import describe
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape, broadcast, widen
from keyedbatch._rules.dtypes import from_array
from keyedbatch._rules.errors import locate, type_name
from keyedbatch._sharing import locked

# Operands of these types are the same for every leaf.
STATIC = (int, float, bool, str, type(None))


def expand(node: N, size: Shape) -> N:
    """Broadcast a container to a batch size."""
    ndim, added = node._ndim, len(size) - node._ndim
    return map_rows(node, lambda t: t.expand((*size, *t.shape[ndim:])), shift=added, origin=(None,) * added, views=True)


def as_operand(operand: Any, node: Node) -> Any:
    """Convert NumPy's values, and refuse those that cannot be combined with `node`."""
    if isinstance(operand, (Node, Tensor)):
        return operand
    if isinstance(operand, (np.ndarray, np.generic)):
        return from_array(operand).to(node.device) if operand.ndim else operand.item()
    if isinstance(operand, (dict, list, Ragged)) or hasattr(type(operand), "__array__"):
        remedy = "combine it with one leaf at a time" if isinstance(operand, Ragged) else "convert it"
        raise TypeError(f"an operand is a number, tensor or BatchedDict, found a {type_name(operand)}; {remedy}")
    return operand


def align(operands: list[Any]) -> list[Any]:
    """Bring containers to one batch size, and give tensors as many dimensions. 0-d tensors stay 0-d."""
    sizes = [operand.batch_size for operand in operands if isinstance(operand, Node)]
    size: Shape = sizes[0]
    for other in sizes[1:]:
        size = size if other == size else broadcast(size, other)
    if any([other != size for other in sizes]):
        _check_stretched([operand for operand in operands if isinstance(operand, Node)], [s == size for s in sizes])
    for operand in operands:
        if isinstance(operand, Tensor):
            if operand.ndim > len(size):
                raise ValueError(
                    f"a tensor operand broadcasts against batch_size {tuple(size)}, but has shape "
                    f"{tuple(operand.shape)}; to combine it with whole leaves, use apply()"
                )
            size = size if operand.shape == size else broadcast(size, operand.shape)
    aligned = []
    for operand in operands:
        if isinstance(operand, Node):
            operand = operand if sizes.pop(0) == size else expand(operand, size)
        elif isinstance(operand, Tensor) and operand.ndim:
            operand = widen(operand, len(size), 0)
        aligned.append(operand)
    return aligned


def _check_stretched(nodes: list[Node], is_full: list[bool], ndims: list[int] | None = None) -> None:
    """Refuse to stretch one container's rows and another's features at once, which would invent a dimension.

    That happens when two containers disagree on which dimensions of a leaf are the batch. `is_full` marks those whose
    batch size is the result's.
    """
    ndims = [node._ndim for node in nodes] if ndims is None else ndims
    for key, first in dict.items(nodes[0]):
        group: list[Any] = [dict.get(node, key) for node in nodes]
        try:
            if isinstance(first, Node) and all([isinstance(value, Node) for value in group]):
                _check_stretched(group, is_full, ndims)
                continue
            features = [_features(value, ndim) for value, ndim in zip(group, ndims)]
            if features[1:] != features[:-1] and None not in features:
                _check_features(features, is_full, nodes)
        except Exception as error:
            raise locate(error, key) from error.__cause__


def _features(leaf: Any, ndim: int) -> Any:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape)[ndim:]
    return tuple(leaf.values.shape)[1:] if isinstance(leaf, Ragged) else None


def _check_features(features: list[Shape], is_full: list[bool], nodes: list[Node]) -> None:
    # If all are stretched, as in `b[:, None] - b[None]`, each must have the features of the result.
    full = [own for own, wanted in zip(features, is_full) if wanted]
    covering = [all([_covers(own, other) for other in features]) for own in full or features]
    if not (any(covering) if full else all(covering)):
        found = " and ".join([f"{tuple(node.batch_size)} with features {own}" for node, own in zip(nodes, features)])
        raise ValueError(
            f"batch sizes {found} would broadcast to a dimension that no operand has; give the containers the batch "
            "dimensions that you mean, with batch_size= or with_batch_dims(), or expand() one"
        )


def _covers(shape: Shape, other: Shape) -> bool:
    """Whether broadcasting with `other` would leave `shape` as it is, if torch allows it at all."""
    return len(other) <= len(shape) and all([a != 1 or b == 1 for a, b in zip(shape[::-1], other[::-1])])


def with_leaves(operands: Sequence[Any], slots: Sequence[int], group: Sequence[Any]) -> list[Any]:
    """The operands with the values of `group` at `slots`, the positions of the containers."""
    result = list(operands)
    for slot, value in zip(slots, group):
        result[slot] = value
    return result


def check_children(group: Sequence[Any], ndim: int) -> None:
    """Children broadcast in their parents' `ndim` batch dimensions, but not in those that they add."""
    first = group[0]
    if first._ndim > ndim and any([isinstance(c, Node) and c.batch_size != first.batch_size for c in group]):
        raise ValueError(f"batch sizes {[tuple(child.batch_size) for child in group]} differ")


def first_object(group: Sequence[Any]) -> Any:
    """The column or constant that maths passes through. Beside it there may be masks, which comparing it gave."""
    for value in group:
        if isinstance(value, SHAPED) and not (isinstance(value, Tensor) and value.dtype is torch.bool):
            raise ValueError(f"the operands hold {' and '.join(map(describe, group))}; make them alike")
    return next(value for value in group if not isinstance(value, Tensor))


def widened(operands: Sequence[Any], *, rank: int, ndim: int) -> list[Any]:
    """Give tensors this rank. Features broadcast from the right, as in torch, but never against a batch dimension."""
    return [widen(x, rank, min(x.ndim, ndim)) if isinstance(x, Tensor) and x.ndim else x for x in operands]


def tensor_operands(operands: list[Any], slots: Sequence[int], ndim: int) -> tuple[list[Any], Flat | None]:
    """The arguments for one call of torch, from operands whose `slots` hold tensors or `Ragged` leaves.

    If any is a `Ragged`, the call acts on values, and its structure is returned too.
    """
    if not any([isinstance(operands[slot], Ragged) for slot in slots]):
        return widened(operands, rank=max([operands[slot].ndim for slot in slots]), ndim=ndim), None
    with locked():  # All operands must be read at one moment.
        operands = [x._flat.lowered(ndim) if isinstance(x, Ragged) else x for x in operands]
    structure = next(operand for operand in operands if isinstance(operand, Flat))
    for slot, operand in enumerate(operands):
        if isinstance(operand, Flat):
            structure.check_lengths(operand)
            operands[slot] = operand.values
        elif isinstance(operand, Tensor) and (operand.ndim or slot in slots):
            operands[slot] = structure.per_value(widen(operand, ndim, operand.ndim))
    return tensor_operands(operands, slots, 1)[0], structure
