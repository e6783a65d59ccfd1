"""Give torch many leaves in one call, which on a GPU is one launch for each dtype."""

import operator
from collections.abc import Sequence, Set
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor

from keyedbatch._core.engine import map_values
from keyedbatch._core.node import SHAPED, N, Node
from keyedbatch._core.operands import STATIC, check_children
from keyedbatch._core.pairs import paired
from keyedbatch._pointwise import Function
from keyedbatch._private import for_lists, in_forward_ad, is_eager

Kinds: TypeAlias = Set[tuple[torch.dtype, torch.device]]

MANY_KEYS = 16  # From here, listing the leaves costs less than calling torch for each.
CPU_FLOATS = frozenset([(torch.float32, torch.device("cpu"))])

_LISTED = """
    abs add addcdiv addcmul ceil clamp_max clamp_min cos div exp expm1 floor lerp log log1p mul neg pow reciprocal round
    rsqrt sigmoid sign sin sqrt sub tanh trunc
"""
_OPERATORS = {operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div"}
NAMES = {getattr(torch, name): name for name in _LISTED.split()} | _OPERATORS | {operator.pow: "pow"}
_FORMS = {fn: (for_lists(name), for_lists(f"{name}_")) for fn, name in NAMES.items()}
_ARITHMETIC = (*_OPERATORS, torch.add, torch.sub, torch.mul, torch.div)
_HALVES = (torch.float16, torch.bfloat16)
_UNSUBCLASSED = frozenset([Tensor, torch.nn.Parameter])
_kind, _requires_grad = operator.attrgetter("dtype", "device"), operator.attrgetter("requires_grad")


def kinds_of(tensors: Sequence[Tensor]) -> Kinds:
    return set(map(_kind, tensors))


def needs_graph(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd has to record a call on these tensors."""
    return (torch.is_grad_enabled() and any(map(_requires_grad, tensors))) or in_forward_ad()


def can_read(tensors: Sequence[Tensor]) -> bool:
    """Whether the forms for lists give what a call for each tensor would.

    A subclass may not know them. In autograd one node would stand for all, and the first backward pass would free it.
    """
    return is_eager() and _UNSUBCLASSED.issuperset(map(type, tensors)) and not needs_graph(tensors)


def wrapped(fn: Function, number: Any) -> Tensor | None:
    """The number as a tensor, if `fn` does the same with that to a float32 leaf on the CPU.

    Torch wraps a number anew on each call, which doubles the cost of a small one.
    """
    exact = type(number) in (int, float) and abs(number) < 2**24 and fn in _ARITHMETIC
    return torch.scalar_tensor(number, dtype=torch.float32, device="cpu") if exact else None


def _is_scalar(value: Any) -> bool:
    if type(value) is not Tensor or value.ndim or value.requires_grad or value.is_meta:
        return False
    return value.is_floating_point() or value.dtype is torch.long


def _has_form(fn: Function, count: int, scalars: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether `fn` has a form for `count` lists and these other arguments."""
    if fn not in _FORMS or count + len(scalars) > 3:
        return False
    return all([type(value) in STATIC or (not kwargs and _is_scalar(value)) for value in (*scalars, *kwargs.values())])


def _arguments(fn: Function, lists: Sequence[Sequence[Tensor]], scalars: Sequence[Any], kinds: Kinds) -> list[Any]:
    """The arguments for the form of `fn` that takes lists, which would read a lone tensor as a number."""
    if not scalars:
        return list(lists)
    scalar = wrapped(fn, scalars[0]) if kinds == CPU_FLOATS and len(lists) == 1 else None
    scalar = scalars[0] if scalar is None else scalar
    return [*lists, [scalar] * len(lists[0]) if type(scalar) is Tensor else scalar, *scalars[1:]]


def _list_leaves(nodes: Sequence[Any], groups: list[Any]) -> bool:
    """Add the values under each key where the first container has a tensor. False if there is a `Ragged`."""
    for _, group in paired(nodes)[0]:
        if isinstance(group[0], Tensor):
            groups.append(group)
        elif isinstance(group[0], Node):
            check_children(group, nodes[0]._ndim)
            if not (all([getattr(child, "_names", None) in (None, group[0]._names) for child in group])):
                return False
            if not _list_leaves(group, groups):
                return False
        elif any([isinstance(value, SHAPED) for value in group]):
            return False
    return True


def run(node: N, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> N | None:
    """`fn(*args, **kwargs)`, or None if it has to go leaf by leaf, which also words errors. `node` is `args[0]`."""
    count = next((number for number, arg in enumerate(args) if not isinstance(arg, Node)), len(args))
    nodes, scalars, size = args[:count], args[count:], node.batch_size
    if not _has_form(fn, count, scalars, kwargs):
        return None
    if any([other.batch_size != size or other._names not in (None, node._names) for other in nodes[1:]]):
        return None
    groups: list[Any] = []
    try:
        if not (_list_leaves(nodes, groups) and groups and can_read(list(chain.from_iterable(groups)))):
            return None
        lists = list(zip(*groups))
        ranks = [list(map(Tensor.dim, tensors)) for tensors in lists if count > 1]
        kinds = kinds_of(lists[0]) if count == 1 else set()
        # Autocast widens `pow`, but not its form for lists.
        if ranks[1:] != ranks[:-1] or (NAMES[fn] == "pow" and kinds != CPU_FLOATS):
            return None
        results = _FORMS[fn][0](*_arguments(fn, lists, scalars, kinds), **kwargs)
    except (KeyError, ValueError, TypeError, RuntimeError):
        return None
    return map_values(node, partial(next, iter(results)))


def run_in_place(
    fn: Function, lists: Sequence[Sequence[Tensor]], scalars: Sequence[Any], kwargs: dict[str, Any], kinds: Kinds
) -> bool:
    """The form in place of `fn(*lists, *scalars, **kwargs)`. False, with nothing changed, if there is none.

    The lists must pass `can_read`.
    """
    if len(lists[0]) < 2 or not _has_form(fn, len(lists), scalars, kwargs):
        return False
    if scalars and any([dtype in _HALVES for dtype, _ in kinds]):  # On lists, torch would round the scalar first.
        return False
    # These forms refuse lazy conjugates, and their imaginary parts.
    if any([dtype.is_complex for dtype, _ in kinds]) or any(map(Tensor.is_neg, lists[0])):
        return False
    try:
        _FORMS[fn][1](*_arguments(fn, lists, scalars, kinds), **kwargs)
    except TypeError:  # It does not take these arguments.
        return False
    return True
