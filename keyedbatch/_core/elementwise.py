"""Run a pointwise function leaf by leaf."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from keyedbatch._core import foreach
from keyedbatch._core.engine import TensorFn, copy_object, map_values
from keyedbatch._core.node import N, Node, has_shape, make
from keyedbatch._core.operands import (
    STATIC,
    align,
    as_operand,
    check_children,
    first_object,
    tensor_operands,
    widened,
    with_leaves,
)
from keyedbatch._core.pairs import paired
from keyedbatch._pointwise import Function
from keyedbatch._private import is_eager
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.errors import locate

# Gives the result for a key under which several containers hold columns or constants. It gets the first container.
ObjectsFn: TypeAlias = Callable[[Node, Sequence[Any]], Any]


def pass_through(node: Node, group: Sequence[Any]) -> Any:
    return copy_object(first_object(group))


def pointwise(
    node: N, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any], *, objects: ObjectsFn = pass_through
) -> N:
    """Run `fn(*args, **kwargs)` leaf by leaf. The result has the keys and class of `node`, the first container."""
    if args and args[0] is node and foreach.may_pay(node) and is_eager():
        result = foreach.run(node, fn, args, kwargs)
        if isinstance(result, Node):
            return result
        fn = result
    if len(args) == 1 and not kwargs:
        return map_values(node, fn)
    if len(args) == 2 and not kwargs:
        swapped = args[0] is not node
        other = args[0] if swapped else args[1]
        if isinstance(other, Node) and node.batch_size == other.batch_size:
            return _zip(fn, args, [0, 1], objects, 0)  # type: ignore[no-any-return]
        if type(other) in (int, float):
            return map_values(node, _with_number(fn, other, swapped=swapped, many=len(node) > 1))
    operands = [*args, *kwargs.values()]
    lead = 2 if len(operands) > 2 and len(args) > 1 and isinstance(args[1], Node) else 1
    if args and args[0] is node and all([type(operand) in STATIC for operand in operands[lead:]]):
        rest = args[lead:]
        if lead == 1:
            return map_values(node, lambda t: fn(t, *rest, **kwargs))
        return pointwise(node, lambda a, b: fn(a, b, *rest, **kwargs), args[:2], {}, objects=objects)
    operands = align([as_operand(operand, node) for operand in operands])
    slots = [slot for slot, operand in enumerate(operands) if isinstance(operand, Node)]
    return _zip(by_position(fn, len(args), list(kwargs)), operands, slots, objects, 0)  # type: ignore[no-any-return]


def by_position(fn: Function, count: int, names: list[str]) -> Function:
    """`fn`, taking its keyword arguments of these names after its `count` positional ones."""
    if not names:
        return fn
    return lambda *operands: fn(*operands[:count], **dict(zip(names, operands[count:])))


def _with_number(fn: Function, number: float, *, swapped: bool, many: bool) -> TensorFn:
    exact = many and is_eager() and (not swapped or fn in (operator.add, operator.sub, operator.mul))
    wrapped = foreach.wrapped(fn, number) if exact else None
    if wrapped is None:
        return (lambda t: fn(number, t)) if swapped else (lambda t: fn(t, number))
    if swapped:
        return lambda t: fn(wrapped if t.dtype is torch.float32 and t.is_cpu else number, t)
    return lambda t: fn(t, wrapped if t.dtype is torch.float32 and t.is_cpu else number)


def _zip(fn: Function, operands: Sequence[Any], slots: list[int], objects: ObjectsFn, depth: int) -> Any:
    """`slots` are the positions of the containers among `operands`, which are aligned."""
    only_containers, at_most_two = len(slots) == len(operands), len(slots) <= 2
    nodes = operands if only_containers else [operands[slot] for slot in slots]
    first, ndim = nodes[0], nodes[0]._ndim
    groups, names = paired(nodes)
    size = first._size
    by_rank: dict[int, list[Any]] = {}  # The operands, with tensors widened to a leaf's rank.
    entries: dict[str, Any] = {}
    try:
        for key, group in groups:
            a, b = group[0], group[-1]
            if isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim == b.ndim and at_most_two:
                if only_containers:
                    entries[key] = fn(*group)
                    continue
                if a.ndim not in by_rank:
                    by_rank[a.ndim] = widened(operands, rank=a.ndim, ndim=ndim)
                leaves = by_rank[a.ndim]
                leaves[slots[0]], leaves[slots[-1]] = a, b
                entries[key] = fn(*leaves)
            elif isinstance(a, Node) and isinstance(b, Node):
                check_children(group, ndim)
                entries[key] = _zip(fn, with_leaves(operands, slots, group), slots, objects, depth + 1)
            elif all([isinstance(value, (Tensor, Ragged)) for value in group]):
                leaves, structure = tensor_operands(with_leaves(operands, slots, group), slots, ndim)
                values = fn(*leaves)
                entries[key] = values if structure is None else Ragged._settled(structure.with_values(values))
            else:
                entries[key], size = objects(first, group), first.batch_size
    except Exception as error:
        raise locate(error, key) from error.__cause__
    if size is not None and has_shape(entries):  # A comparison makes tensors of columns.
        size = None
    return make(first, entries, ndim=ndim, size=size, names=names, depth=depth)
