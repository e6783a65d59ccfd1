"""Plan a pointwise operation in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keyedbatch._core import foreach
from keyedbatch._core.elementwise import by_position
from keyedbatch._core.links import link_at
from keyedbatch._core.memory import Memory, are_apart, have_addresses, may_overlap_itself
from keyedbatch._core.node import Node, nodes_of
from keyedbatch._core.operands import align, as_operand, check_children, first_object, tensor_operands, with_leaves
from keyedbatch._core.pairs import paired
from keyedbatch._pointwise import Function
from keyedbatch._private import is_eager
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._ragged.sharing import OneRow
from keyedbatch._rules.dims import fits
from keyedbatch._rules.dtypes import STAND_INS, kind_of
from keyedbatch._rules.errors import locate
from keyedbatch._sharing import locked
from keyedbatch._writes.plan import Plan


class MathsPlan(Plan):
    """`fn_(*args, **kwargs)` on each leaf of `node`, which is `args[0]`. `fn` is the same, but not in place.

    Where torch's call on one leaf might fail or disturb another, all results are computed first and then copied.
    Otherwise `direct` is set, and the leaves are changed with no memory spent.

    Attributes:
        calls: The operands of each leaf's call, starting with its target.
        lead: While all leaves need the same call, how many operands are leaves. The others are then scalars.
    """

    __slots__ = ("calls", "count", "direct", "fn", "fn_", "kinds", "lead", "names")

    def __init__(self, node: Node, fn: Function, fn_: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__(node)
        self.fn, self.fn_, self.count, self.names = fn, fn_, len(args), list(kwargs)
        self.calls: list[Sequence[Any]] = []
        operands = _aligned(node, [*args, *kwargs.values()])
        slots = [slot for slot, operand in enumerate(operands) if isinstance(operand, Node)]
        rest = operands[len(slots) :]
        uniform = slots[-1] == len(slots) - 1 and not any([isinstance(x, Tensor) and x.ndim > 0 for x in rest])
        self.lead = len(slots) if uniform else 0
        self._add(operands, slots, tuple(rest) if uniform else None)
        self.targets = [call[0] for call in self.calls]

    def _add(self, operands: list[Any], slots: list[int], scalars: tuple[Any, ...] | None) -> None:
        node = operands[0]
        try:
            key = None
            for key, group in paired([operands[slot] for slot in slots])[0]:
                target = group[0]
                if isinstance(target, Node):
                    check_children(group, node._ndim)
                    self._add(with_leaves(operands, slots, group), slots, scalars)
                    continue
                if scalars is not None and _are_alike(group):
                    call = group + scalars
                elif all([isinstance(value, (Tensor, Ragged)) for value in group]):
                    call = self._general_call(with_leaves(operands, slots, group), slots, node._ndim)
                else:
                    first_object(group)
                    continue
                if self.fn is not torch.lerp or kind_of(call[0].dtype) > 1:  # As casts do, it spares integers.
                    self.calls.append(call)
                    if node._links is not None:
                        self._follow_link(node, key, call)
        except Exception as error:
            raise (error if key is None else locate(error, key)) from error.__cause__

    def _general_call(self, operands: list[Any], slots: list[int], ndim: int) -> list[Any]:
        target = operands[0]
        call, structure = tensor_operands(operands, slots, ndim)
        if structure is not None and not isinstance(target, Ragged):
            raise ValueError("a Ragged result cannot be written into a tensor; use the operation that is not in place")
        call[0] = target if structure is None else structure.values  # Not widened: the result must fit it as it is.
        if structure is not None:
            self.followers.append(target._plan_values_write(call[0], with_grad=_with_grad(call[1:])))
        if any([isinstance(x, Tensor) and x.ndim > 0 and x.shape != call[0].shape for x in call[1:]]) or any(
            [call[slot].shape != call[0].shape for slot in slots]
        ):
            self.lead = 0
        return call

    def _follow_link(self, node: Node, key: str, call: Sequence[Any]) -> None:
        link = link_at(node, key)
        if link is not None and isinstance(link.source, OneRow):
            self.followers.append(link.source.plan_values_write(call[0], with_grad=_with_grad(call[1:])))

    def checked(self) -> "MathsPlan":
        self.direct = is_eager() and len(self.calls) > 0 and self._can_be_direct()
        if self.direct:
            self.sources = self.targets
            self.check_targets()
            return self
        self.sources = [self._result(call) for call in self.calls]
        return super().checked()

    def _can_be_direct(self) -> bool:
        """Whether no call can fail or disturb another, once operands that lie in a target have been copied."""
        targets = self.targets
        operands = [x for call in self.calls for x in call[1:] if isinstance(x, Tensor) and x is not call[0]]
        tensors = targets + operands
        if not have_addresses(tensors) or foreach.needs_graph(tensors):
            return False
        if any([tensor.layout is not torch.strided for tensor in tensors]):
            return False
        if not self.lead and not all([_fits(call) for call in self.calls]):
            return False
        if not all(map(Tensor.is_contiguous, targets)) and any(map(may_overlap_itself, targets)):
            return False
        self.kinds = foreach.kinds_of(targets)
        if not self._passes_trials(has_operands=len(operands) > 0):
            return False
        if are_apart(tensors):
            return True
        if not are_apart(targets):
            return False
        written, copies = Memory(targets), {}
        for operand in operands:
            if id(operand) not in copies:
                copies[id(operand)] = operand.clone() if written.may_hold(operand) else operand
        self.calls = [[x if x is call[0] else copies.get(id(x), x) for x in call] for call in self.calls]
        return True

    def _passes_trials(self, *, has_operands: bool) -> bool:
        """Torch refuses a call for its dtypes and devices, so one trial stands for all calls that have the same."""
        examples = self.calls[:1]
        if has_operands or len(self.kinds) > 1:
            examples = list({_signature(call): call for call in self.calls}.values())
        for call in examples:
            dtype = call[0].dtype
            if dtype in STAND_INS or call[0].is_meta:
                return False
            if kind_of(dtype) <= 1 and has_operands and foreach.NAMES.get(self.fn) not in ("add", "sub", "mul"):
                return False  # Integers can fail by their values, as in a division by 0.
        if "inplace" in self.names:  # A trial of dropout would draw random numbers.
            return len(examples) == 1 and examples[0][0].is_floating_point()
        fn_ = by_position(self.fn_, self.count, self.names)
        try:
            for call in examples:
                fn_(*[x.new_ones((1,) * min(x.ndim, 1)) if isinstance(x, Tensor) else x for x in call])
        except (TypeError, RuntimeError):
            return False
        return True

    def _result(self, call: Sequence[Any]) -> Tensor:
        target = call[0]
        try:
            # Autograd may save the operand, which must then outlive the write.
            first = target.clone() if torch.is_grad_enabled() and _with_grad(call) else target
            operands = [first if x is target else x for x in call]
            result: Tensor = by_position(self.fn, self.count, self.names)(*operands)
            if result.shape != target.shape or kind_of(result.dtype) > kind_of(target.dtype):
                raise ValueError(
                    f"a result of {result.dtype} {tuple(result.shape)} cannot be written into {target.dtype} "
                    f"{tuple(target.shape)}; use the operation that is not in place, or select() the keys"
                )
        except Exception as error:
            raise self.located(error, target) from error.__cause__
        return result

    def write_tensors(self) -> None:
        if not self.direct:
            super().write_tensors()
            return
        calls, lead, count = self.calls, self.lead, self.count
        if 0 < lead <= count:
            kwargs = dict(zip(self.names, calls[0][count:]))
            if foreach.run_in_place(self.fn, list(zip(*calls))[:lead], calls[0][lead:count], kwargs, self.kinds):
                return
        fn_ = by_position(self.fn_, count, self.names)
        for call in calls:
            fn_(*call)


def _aligned(node: Node, operands: list[Any]) -> list[Any]:
    size, operands = node.batch_size, [as_operand(operand, node) for operand in operands]
    shapes = [operand.shape for operand in operands[1:] if isinstance(operand, (Node, Tensor))]
    for shape in shapes:
        if not fits(shape, size):
            raise ValueError(f"an operand of shape {tuple(shape)} does not fit batch_size {tuple(size)}; see apply()")
    return align(operands) if any([shape != size for shape in shapes]) else operands


def _are_alike(group: Sequence[Any]) -> bool:
    """Whether these are tensors of one shape."""
    first = group[0]
    if not isinstance(first, Tensor):
        return False
    for other in group[1:]:  # noqa: SIM110 (a generator would double the cost)
        if not isinstance(other, Tensor) or other.shape != first.shape:
            return False
    return True


def _fits(call: Sequence[Any]) -> bool:
    return all([fits(x.shape, call[0].shape) for x in call[1:] if isinstance(x, Tensor)])


def _signature(call: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([(x.dtype, x.device, x.ndim == 0) for x in call if isinstance(x, Tensor)])


def _with_grad(operands: Sequence[Any]) -> bool:
    return any([isinstance(operand, Tensor) and operand.requires_grad for operand in operands])


def _has_values_that_move(node: Node) -> bool:
    """Whether another thread's row write could replace some of the tensors meanwhile."""
    return any([n._links is not None or Ragged in map(type, dict.values(n)) for n in nodes_of(node)])


def pointwise_in_place(node: Node, fn: Function, fn_: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write `fn(*args, **kwargs)` into `node`, which is `args[0]`. `fn_` is the in-place form of `fn`."""
    if is_eager() and _has_values_that_move(node):
        with locked():
            MathsPlan(node, fn, fn_, args, kwargs).checked().commit()
    else:
        MathsPlan(node, fn, fn_, args, kwargs).checked().commit()
