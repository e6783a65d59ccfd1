"""Line up the operands of a pointwise function: containers by key, and everything by batch dimension."""

from typing import Any

import numpy as np
from torch import Tensor

from keyedbatch._core import columns
from keyedbatch._core.engine import describe, map_rows, map_values, paired
from keyedbatch._core.node import SHAPED, N, Node, make
from keyedbatch._pointwise import Function
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape, broadcast, widen
from keyedbatch._rules.dtypes import from_array
from keyedbatch._rules.errors import locate


def expand(node: N, size: Shape) -> N:
    """Broadcast a container to a batch size."""
    ndim, added = node._ndim, len(size) - node._ndim
    return map_rows(node, lambda t: t.expand((*size, *t.shape[ndim:])), added, (None,) * added)


def align(operands: list[Any]) -> list[Any]:
    """Bring containers to one batch size, and give tensors as many dimensions. 0-d tensors stay 0-d."""
    sizes = [operand.batch_size for operand in operands if isinstance(operand, Node)]
    size: Shape = sizes[0]
    for other in sizes[1:]:
        size = size if other == size else broadcast(size, other)
    for operand in operands:
        if isinstance(operand, Tensor):
            if operand.ndim > len(size):
                raise ValueError(
                    f"a tensor operand broadcasts against batch_size {tuple(size)}, but has shape "
                    f"{tuple(operand.shape)}; to combine it with whole leaves, use apply()"
                )
            size = broadcast(size, operand.shape)
    aligned = []
    for operand in operands:
        if isinstance(operand, Node):
            operand = operand if sizes.pop(0) == size else expand(operand, size)
        elif isinstance(operand, Tensor) and operand.ndim:
            operand = widen(operand, len(size), 0)
        aligned.append(operand)
    return aligned


def _plain(operand: Any) -> Any:
    if isinstance(operand, (np.ndarray, np.generic)):
        return from_array(operand) if operand.ndim else operand.item()
    if isinstance(operand, (dict, list, Ragged)) and not isinstance(operand, Node):
        raise TypeError(f"an operand is a number, tensor or BatchedDict, found a {type(operand).__name__}; convert it")
    return operand


def pointwise(node: N, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> N:
    """Run `fn(*args, **kwargs)` leaf by leaf. The result has the keys and class of `node`, the first container."""
    if not kwargs and args[0] is node:
        if len(args) == 1:
            return map_values(node, fn)
        if len(args) == 2 and (type(args[1]) is float or type(args[1]) is int):
            number = args[1]
            return map_values(node, lambda t: fn(t, number))
        if len(args) == 2 and isinstance(args[1], Node) and node.batch_size == args[1].batch_size:
            return _zip(fn, list(args), [0, 1], 0)  # type: ignore[no-any-return]
    call, count, names = fn, len(args), list(kwargs)
    if names:

        def call(*operands: Any) -> Any:
            return fn(*operands[:count], **dict(zip(names, operands[count:])))

    operands = align([arg if isinstance(arg, Node) else _plain(arg) for arg in (*args, *kwargs.values())])
    return _zip(call, operands, [i for i, operand in enumerate(operands) if isinstance(operand, Node)], 0)  # type: ignore[no-any-return]


def _zip(fn: Function, operands: list[Any], slots: list[int], depth: int) -> Any:
    """`slots` are the positions of the containers among `operands`."""
    nodes = operands if len(slots) == len(operands) else [operands[slot] for slot in slots]
    first, ndim = nodes[0], nodes[0]._ndim
    pair = len(slots) == len(operands) == 2
    groups, names = paired(nodes)
    entries: dict[str, Any] = {}
    try:
        for key, group in groups:
            if pair:
                a, b = group
                if isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim == b.ndim:
                    entries[key] = fn(a, b)
                    continue
            leaves = list(operands)
            for slot, value in zip(slots, group):
                leaves[slot] = value
            if isinstance(group[0], Node) and isinstance(group[-1], Node):
                for child in group[1:]:
                    if group[0]._ndim > ndim and isinstance(child, Node) and child.batch_size != group[0].batch_size:
                        raise ValueError(
                            f"batch sizes {tuple(group[0].batch_size)} and {tuple(child.batch_size)} differ"
                        )
                entries[key] = _zip(fn, leaves, slots, depth + 1)
            elif all([isinstance(value, (Tensor, Ragged)) for value in group]):
                entries[key] = _leaf(fn, leaves, slots, ndim)
            elif any([isinstance(value, SHAPED) for value in group]):
                raise ValueError(f"the operands hold {' and '.join(map(describe, group))}; make them alike")
            else:
                entries[key] = columns.copy(group[0], ndim) if isinstance(group[0], list) else group[0]
    except Exception as error:
        raise locate(error, key) from None
    return make(first, entries, ndim, first._size, names, depth)


def _leaf(fn: Function, operands: list[Any], slots: list[int], ndim: int) -> Any:
    """Features broadcast from the right, as in torch, but never against a batch dimension."""
    raggeds = [operand._lower(ndim) for operand in operands if isinstance(operand, Ragged)]
    if raggeds:
        ragged = raggeds[0]
        for other in raggeds[1:]:
            ragged._check_lengths(other)
        for slot, operand in enumerate(operands):
            if isinstance(operand, Ragged):
                operands[slot] = operand.values
            elif isinstance(operand, Tensor) and (operand.ndim or slot in slots):
                operands[slot] = ragged._per_value(widen(operand, ndim, operand.ndim))
        return ragged._map(lambda _: _leaf(fn, operands, slots, 1))._settle()
    rank = max([operands[slot].ndim for slot in slots])
    return fn(*[widen(x, rank, min(x.ndim, ndim)) if isinstance(x, Tensor) and x.ndim else x for x in operands])
