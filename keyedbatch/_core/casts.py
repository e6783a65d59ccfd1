"""Casts, clones and `detach` of a whole tree. Each shares every leaf with its source, or none."""

from collections.abc import Iterator
from functools import partial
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
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._ragged.sharing import OneRow
from keyedbatch._sharing import link_to

_MANY_LEAVES = 5  # From here, one call for all leaves costs less than one for each.


# A subclass may keep its class and attributes only through its own method, so torch's function would not do.
def _clone(tensor: Tensor) -> Tensor:
    return tensor.clone()


def convert(node: N, fn: TensorFn, *, has_twins: bool = True) -> N:
    """A result that shares nothing, from a function that may return some tensors as they are.

    Were those kept, a row written to the result would change some leaves of the source and not others.
    """
    new = partial(_converted, fn, {}) if has_twins and not is_compiling() else fn
    return map_values(node, new, objects=lambda leaf, ndim: map_held(leaf, fn, ndim=ndim))


def _converted(fn: TensorFn, done: dict[int, tuple[Tensor, Tensor]], tensor: Tensor) -> Tensor:
    """A tensor that is stored under two keys arrives as one. `done` keeps it alive, so that its id stays its own."""
    if id(tensor) not in done:
        new = fn(tensor)
        done[id(tensor)] = tensor, tensor.clone() if new is tensor else new
    return done[id(tensor)][1]


def move(node: N, how: Move) -> N:
    tensors = tensors_of(node)
    if not how.changes_any(tensors):
        return copy_nodes(node)
    return convert(node, how, has_twins=not is_compiling() and len(set(map(id, tensors))) < len(tensors))


def pin(node: N) -> N:
    if all([tensor.is_pinned() for tensor in tensors_of(node)]):
        return copy_nodes(node)
    result = convert(node, _pinned_copy)
    for part in nodes_of(result):  # Unlike a cast, pinning also concerns lengths.
        for leaf in dict.values(part):
            if isinstance(leaf, Ragged):
                flat = leaf._flat
                leaf._store.replace(Flat(flat.values, [level.pin_memory() for level in flat.levels], flat.names))
    return result


def _pinned_copy(tensor: Tensor) -> Tensor:
    return (tensor.clone() if tensor.is_pinned() else tensor).pin_memory()


def clone(node: N, *, memory_format: torch.memory_format | None = None) -> N:
    if memory_format is not None:
        copy = Move((), {"copy": True, "memory_format": memory_format}, spare_integers=True)
        return map_values(node, copy, objects=lambda leaf, ndim: map_held(leaf, copy, ndim=ndim, own_items=True))
    tensors: list[Tensor] = []
    _list_unsubclassed(node, tensors)
    in_bulk = len(tensors) >= _MANY_LEAVES and is_eager() and not foreach.needs_graph(tensors)
    return _with_clones(node, iter(clone_all(tensors) if in_bulk else [tensor.clone() for tensor in tensors]), 0)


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
