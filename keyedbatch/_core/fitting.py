"""Checking leaves against a batch size."""

from typing import Any

from torch import Tensor

from keyedbatch._columns import nesting
from keyedbatch._columns.items import Cell
from keyedbatch._core.links import carry_links, link_at
from keyedbatch._core.node import N, Node, has_shape, make
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape, as_names
from keyedbatch._rules.errors import locate


def check_tensor(tensor: Tensor, size: Shape) -> Tensor:
    if tensor.shape[: len(size)] != size:
        remedy = (
            "expand it, or keep it in a parent of batch size ()"
            if tensor.ndim == 0
            else "give it the same rows, or use fewer batch dimensions"
        )
        raise ValueError(
            f"expected a shape that starts with batch_size {tuple(size)}, found {tuple(tensor.shape)}; {remedy}. "
            "A value for the whole batch belongs in a kb.Constant"
        )
    return tensor


def fit_leaf(leaf: Any, size: Shape) -> Any:
    """A leaf as it is stored under this batch size. Tensors, columns and `Ragged` leaves stay shared."""
    if isinstance(leaf, Tensor):
        return check_tensor(leaf, size)
    if isinstance(leaf, Ragged):
        return leaf._fit(size)
    return nesting.fit(leaf, size) if isinstance(leaf, list) else leaf


def check_child(own: Shape, size: Shape) -> None:
    if own[: len(size)] != size[: len(own)]:
        raise ValueError(
            f"expected a batch_size that starts with {tuple(size)}, found {tuple(own)}; "
            "give it the same rows, or use fewer batch dimensions"
        )


def regroup(node: N, size: Shape, *, depth: int = 0) -> N:
    """New containers around the same leaves, under another batch size. Children keep extra batch dimensions."""
    ndim = len(size)
    entries: dict[str, Any] = {}
    for key, value in dict.items(node):
        link = link_at(node, key) if ndim > node._ndim else None
        try:
            if link is not None and isinstance(link.source, Cell) and type(value) is list:
                entries[key] = nesting.fit_item(link.source, size)
            elif isinstance(value, Node):
                own = value.batch_size
                check_child(own, size)
                entries[key] = regroup(value, own if len(own) > max(ndim, node._ndim) else size, depth=depth + 1)
            else:
                entries[key] = fit_leaf(value, size)
        except Exception as error:
            raise locate(error, key) from error.__cause__
    names = node._names and as_names((node._names + (None,) * ndim)[:ndim], ndim)
    result = make(node, entries, ndim=ndim, size=None if has_shape(entries) else size, names=names, depth=depth)
    if node._links is not None and ndim == node._ndim:
        carry_links(node, result)
    return result
