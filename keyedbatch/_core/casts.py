"""Casts, clones and `detach` of a whole tree. Each shares every leaf with its source, or none."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from keyedbatch._columns import rows as column_rows
from keyedbatch._columns.column import Column
from keyedbatch._core import foreach
from keyedbatch._core.engine import TensorFn, map_values
from keyedbatch._core.held import detach_held, held_tensors, map_held
from keyedbatch._core.links import attach, carry_link, link_at
from keyedbatch._core.node import N, Node, make, make_like, nodes_of, tensors_of
from keyedbatch._core.structure import copy_nodes
from keyedbatch._moves import Move
from keyedbatch._private import clone_all, is_eager
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._ragged.sharing import OneRow
from keyedbatch._sharing import link_to
from keyedbatch._transfer import move_small, pin_small

_MANY_LEAVES = 5  # From here, one call for all leaves costs less than one for each.


# A subclass may keep its class and attributes only through its own method, so torch's function would not do.
def _clone(tensor: Tensor) -> Tensor:
    return tensor.clone()


class _Once:
    """Makes a tensor that is stored under two keys arrive as one. `done` may start with results made in bulk."""

    __slots__ = ("done", "fn")

    def __init__(
        self, fn: TensorFn, tensors: Sequence[Tensor] = (), results: Mapping[int, Tensor] | None = None
    ) -> None:
        self.fn = fn
        # Each original is kept alive beside its result, so that its id stays its own.
        self.done = {id(tensors[at]): (tensors[at], new) for at, new in (results or {}).items()}

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.done:
            new = self.fn(tensor)
            self.done[id(tensor)] = tensor, tensor.clone() if new is tensor else new
        return self.done[id(tensor)][1]


def convert(node: N, fn: TensorFn, *, lengths: TensorFn | None = None) -> N:
    """A result that shares nothing, from a function that may return some tensors as they are.

    Were those kept, a row written to the result would change some leaves of the source and not others. `lengths` is
    for the lengths of each `Ragged`, if they are concerned.
    """
    raggeds: dict[int, Ragged] | None = {} if isinstance(fn, _Once) else None
    return map_values(
        node, fn, objects=lambda leaf, ndim: map_held(leaf, fn, ndim=ndim), lengths=lengths, raggeds=raggeds
    )


def once(fn: TensorFn) -> TensorFn:
    return fn if is_compiling() else _Once(fn)


def move(node: N, how: Move) -> N:
    tensors = tensors_of(node)
    if not how.changes_any(tensors):
        return copy_nodes(node)
    if how.device is None or is_compiling():
        return convert(node, how if is_compiling() or len(set(map(id, tensors))) == len(tensors) else _Once(how))
    device, blocks = how.device, not how.non_blocking
    values, levels = _values_and_lengths(node, tensors)
    dtypes = [how._dtype_for(tensor.dtype) for tensor in values] + [torch.long] * len(levels)
    packs = how.format in (None, torch.preserve_format) and len(dtypes) > 1
    moved = move_small(values + levels, dtypes, device, non_blocking=not blocks) if packs else {}
    moved_levels = {at - len(values): moved.pop(at) for at in range(len(values), len(dtypes)) if at in moved}
    lengths = _Once(lambda level: level.to(device, non_blocking=not blocks), levels, moved_levels)
    return convert(node, _Once(how, values, moved), lengths=lengths)


def _values_and_lengths(node: Node, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """`tensors`, which are those of `node`, each once: the lengths of `Ragged` leaves, after all others."""
    raggeds = [leaf for part in nodes_of(node) for leaf in dict.values(part) if isinstance(leaf, Ragged)]
    levels = {id(level): level for ragged in raggeds for level in ragged.lengths}
    return list({id(t): t for t in tensors if id(t) not in levels}.values()), list(levels.values())


def pin(node: N) -> N:
    tensors = tensors_of(node)
    if all([tensor.is_pinned() for tensor in tensors]):
        return copy_nodes(node)
    tensors = list({id(tensor): tensor for tensor in tensors}.values())
    pinned = _Once(lambda t: (t.clone() if t.is_pinned() else t).pin_memory(), tensors, pin_small(tensors))
    return convert(node, pinned, lengths=pinned)


def clone(node: N, *, memory_format: torch.memory_format | None = None) -> N:
    if memory_format is not None:
        copy = Move((), {"copy": True, "memory_format": memory_format}, spare_integers=True)
        return map_values(node, copy, objects=lambda leaf, ndim: map_held(leaf, copy, ndim=ndim, own_items=True))
    tensors: list[Tensor] = []
    _list_unsubclassed(node, tensors)
    in_bulk = foreach.are_many(tensors, _MANY_LEAVES) and is_eager() and not foreach.needs_graph(tensors)
    return _with_clones(
        node, iter(foreach.by_kind(clone_all, [tensors]) if in_bulk else [tensor.clone() for tensor in tensors]), 0
    )


def _list_unsubclassed(node: Node, tensors: list[Tensor]) -> None:
    for value in dict.values(node):
        if type(value) is Tensor or type(value) is Parameter:
            tensors.append(value)
        elif isinstance(value, Node):
            _list_unsubclassed(value, tensors)


def _with_clones(node: N, clones: Iterator[Tensor], depth: int) -> N:
    entries: dict[str, Any] = {}
    for key, value in dict.items(node):
        if type(value) is Tensor or type(value) is Parameter:
            entries[key] = next(clones)
        elif isinstance(value, Node):
            entries[key] = _with_clones(value, clones, depth + 1)
        elif isinstance(value, (Tensor, Ragged)):
            entries[key] = value.clone()
        else:
            entries[key] = map_held(value, _clone, ndim=node._ndim, own_items=True)
    return make(node, entries, ndim=node._ndim, size=node._size, names=node._names, depth=depth)


def detach(node: N, *, depth: int = 0) -> N:
    entries: dict[str, Any] = {}
    for key, value in dict.items(node):
        if isinstance(value, (Tensor, Ragged)):
            entries[key] = value.detach()
        elif isinstance(value, Node):
            entries[key] = detach(value, depth=depth + 1)
        else:
            entries[key] = _detach_object(node, value)
    result = make_like(node, entries, depth=depth)
    for key in list(node._links or ()):
        link = link_at(node, key)
        if link is not None and isinstance(link.source, OneRow) and link.convert is None:
            attach(result, key, link_to(OneRow(link.source.kind, link.source.place.outside_autograd())))
        else:
            carry_link(node, key, result, key, convert=detach_held)
    return result


def _detach_object(node: Node, leaf: Any) -> Any:
    if not any([tensor.requires_grad for tensor in held_tensors(leaf, ndim=node._ndim)]):
        return leaf
    if not (isinstance(leaf, Column) and node._ndim):
        return detach_held(leaf)
    size = node.batch_size
    return column_rows.view(leaf, size, column_rows.numbers_of(leaf, size), convert=detach_held)
