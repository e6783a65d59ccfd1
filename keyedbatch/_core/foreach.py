"""Give torch many leaves in one call, which on a GPU is one launch for each dtype."""

import operator
from collections.abc import Callable, Sequence, Set
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor

from keyedbatch._core.engine import map_values
from keyedbatch._core.node import SHAPED, N, Node, first_device
from keyedbatch._core.operands import STATIC, check_children
from keyedbatch._core.pairs import paired
from keyedbatch._pointwise import Function
from keyedbatch._private import for_lists, in_forward_ad, is_eager
from keyedbatch._rules.dtypes import is_inexact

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


def are_many(tensors: Sequence[Tensor], on_cpu: int) -> bool:
    """Whether one call for all pays. On a device, it saves a launch for each."""
    return len(tensors) >= on_cpu or (len(tensors) > 1 and not tensors[0].is_cpu)


def by_kind(form: Callable[..., Any], lists: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """`form(*lists)`. On a device that is one launch only for one dtype, so there each dtype gets a call."""
    if lists[0][0].is_cpu:
        return form(*lists)  # type: ignore[no-any-return]
    groups: dict[Any, list[int]] = {}
    for position, tensors in enumerate(zip(*lists)):
        groups.setdefault(tuple(map(_kind, tensors)), []).append(position)
    results: dict[int, Tensor] = {}
    for positions in groups.values():
        made = form(*[[tensors[position] for position in positions] for tensors in lists])
        results.update(zip(positions, made or ()))
    return [results[position] for position in sorted(results)]


def needs_graph(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd has to record a call on these tensors."""
    return (torch.is_grad_enabled() and any(map(_requires_grad, tensors))) or in_forward_ad()


def can_read(tensors: Sequence[Tensor]) -> bool:
    """Whether the forms for lists give what a call for each tensor would.

    A subclass may not know them. In autograd one node would stand for all, and the first backward pass would free it.
    """
    return is_eager() and _UNSUBCLASSED.issuperset(map(type, tensors)) and not needs_graph(tensors)


def may_pay(node: Node) -> bool:
    """Whether to list the leaves of `node` for one call."""
    if len(node) >= MANY_KEYS:
        return True
    device = first_device(node)
    return device is not None and device.type != "cpu"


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


def _call(form: Callable[..., Any], fn: Function, scalars: Sequence[Any], kwargs: dict[str, Any], *lists: Any) -> Any:
    """Call a form of `fn`. Most would read a lone tensor as a number, and so wait for its device."""
    if not scalars:
        return form(*lists, **kwargs)
    first, scalar = lists[0][0], scalars[0]
    if type(scalar) is Tensor and not scalar.is_cpu and len(lists) == 1 and NAMES[fn] in ("add", "mul", "div"):
        # These three have an overload for it. That of `add` is chosen only if `alpha` is given.
        return form(*lists, scalar, alpha=1) if NAMES[fn] == "add" else form(*lists, scalar)
    if first.is_cpu and len(lists) == 1 and type(scalar) is not Tensor and kinds_of(lists[0]) == CPU_FLOATS:
        wrapper = wrapped(fn, scalar)
        scalar = scalar if wrapper is None else wrapper
    if type(scalar) is not Tensor and not first.is_cpu and not is_inexact(first.dtype) and not _holds(first, scalar):
        scalar = torch.tensor(scalar, device="cpu")  # CUDA's form would refuse it, where one call for each wraps round.
    return form(*lists, [scalar] * len(lists[0]) if type(scalar) is Tensor else scalar, *scalars[1:], **kwargs)


def _holds(tensor: Tensor, number: Any) -> bool:
    if type(number) is not int or tensor.dtype is torch.bool:
        return True
    return torch.iinfo(tensor.dtype).min <= number <= torch.iinfo(tensor.dtype).max


def _list_leaves(nodes: Sequence[Any], groups: list[Any]) -> bool:
    """Add the tensors under each key. False if there is a `Ragged`, or a child whose names would have to be merged."""
    only_tensors = True
    for _, group in paired(nodes)[0]:
        if isinstance(group[0], Tensor) and isinstance(group[-1], Tensor):
            groups.append(group)
        elif isinstance(group[0], Node):
            check_children(group, nodes[0]._ndim)
            same_names = all([getattr(child, "_names", None) in (None, group[0]._names) for child in group])
            only_tensors = _list_leaves(group, groups) and same_names and only_tensors
        elif any([isinstance(value, SHAPED) for value in group]):
            only_tensors = False
    return only_tensors


def run(node: N, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> N | Function:
    """`fn(*args, **kwargs)`, where `node` is `args[0]`. Or else the function to call leaf by leaf, which words errors.

    If only some leaves need that, the function has the results for the others ready.
    """
    count = next((number for number, arg in enumerate(args) if not isinstance(arg, Node)), len(args))
    nodes, scalars, size = args[:count], args[count:], node.batch_size
    if not _has_form(fn, count, scalars, kwargs):
        return fn
    if any([other.batch_size != size or other._names not in (None, node._names) for other in nodes[1:]]):
        return fn
    groups: list[Any] = []
    try:
        only_tensors = _list_leaves(nodes, groups)
        lists = list(zip(*groups))
        if not (groups and (only_tensors or not groups[0][0].is_cpu) and can_read(list(chain(*lists)))):
            return fn
        ranks = [list(map(Tensor.dim, tensors)) for tensors in lists if count > 1]
        # Autocast widens `pow`, but not its form for lists.
        if ranks[1:] != ranks[:-1] or (NAMES[fn] == "pow" and (count > 1 or kinds_of(lists[0]) != CPU_FLOATS)):
            return fn
        results = by_kind(partial(_call, _FORMS[fn][0], fn, scalars, kwargs), lists)
    except (KeyError, ValueError, TypeError, RuntimeError):
        return fn
    if only_tensors:
        return map_values(node, partial(next, iter(results)))
    ready = {tuple(map(id, group)): result for group, result in zip(groups, results)}

    def look_up(*operands: Any, **options: Any) -> Any:
        result = ready.pop(tuple(map(id, operands[:count])), None)
        return fn(*operands, **options) if result is None else result

    return look_up


def run_in_place(
    fn: Function, lists: Sequence[Sequence[Tensor]], scalars: Sequence[Any], kwargs: dict[str, Any], kinds: Kinds
) -> bool:
    """The form in place of `fn(*lists, *scalars, **kwargs)`. False, with nothing changed, if there is none.

    The lists must pass `can_read`.
    """
    if len(lists[0]) < 2 or not _has_form(fn, len(lists), scalars, kwargs):
        return False
    # On lists, the CPU would round the scalar first.
    if scalars and any([dtype in _HALVES and device.type == "cpu" for dtype, device in kinds]):
        return False
    # These forms refuse lazy conjugates, and their imaginary parts.
    if any([dtype.is_complex for dtype, _ in kinds]) or any(map(Tensor.is_neg, lists[0])):
        return False
    try:
        by_kind(partial(_call, _FORMS[fn][1], fn, scalars, kwargs), lists)
    except TypeError:  # It does not take these arguments.
        return False
    return True
