"""Plan a pointwise operation in place."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from keyedbatch._core import foreach
from keyedbatch._core.elementwise import by_position
from keyedbatch._core.links import link_at
from keyedbatch._core.memory import Memory, are_apart, have_addresses, may_overlap_itself
from keyedbatch._core.node import Node
from keyedbatch._core.operands import align, as_operand, check_children, first_object, tensor_operands, with_leaves
from keyedbatch._core.pairs import paired
from keyedbatch._pointwise import Function
from keyedbatch._private import is_eager
from keyedbatch._ragged.places import Place
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._ragged.sharing import OneRow
from keyedbatch._rules.dims import fits
from keyedbatch._rules.dtypes import STAND_INS, is_inexact, kind_of
from keyedbatch._rules.errors import locate
from keyedbatch._sharing import locked
from keyedbatch._transfer import CPU
from keyedbatch._writes.plan import Plan

_shape, _dtype, _device = (operator.attrgetter(name) for name in ("shape", "dtype", "device"))


class MathsPlan(Plan):
    """`fn_(*args, **kwargs)` on each leaf of `node`, which is `args[0]`. `fn` is the same, but not in place.

    Where torch's call on one leaf might fail or disturb another, all results are computed first and then copied.
    Otherwise the plan is `direct`, and the leaves are changed with no memory spent.

    Attributes:
        calls: For each leaf, the operands that differ from leaf to leaf, starting with its target.
        scalars: The operands that follow those in every call. Keyword arguments, which `names` names, come last.
    """

    __slots__ = ("calls", "copies", "count", "direct", "fn", "fn_", "kinds", "names", "same_shapes", "scalars")

    def __init__(self, node: Node, fn: Function, fn_: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        Plan.__init__(self, node)
        self.fn, self.fn_, self.count, self.names = fn, fn_, len(args), list(kwargs)
        operands = _aligned(node, [*args, *kwargs.values()])
        scalars: list[Any] = []
        while not isinstance(operands[-1], Node) and getattr(operands[-1], "ndim", 0) == 0:
            scalar = operands.pop()
            scalars.insert(0, scalar.clone() if isinstance(scalar, Tensor) else scalar)  # It may be a leaf's element.
        self.scalars = scalars
        self.calls: list[Sequence[Any]] = []
        self.copies: dict[int, list[tuple[Place, Tensor]]] = {}
        self._add(operands, [slot for slot, operand in enumerate(operands) if isinstance(operand, Node)])
        if fn is torch.lerp:  # As casts do, it spares integers.
            self.calls = [call for call in self.calls if is_inexact(call[0].dtype)]
        self.targets = [call[0] for call in self.calls]

    def _add(self, operands: list[Any], slots: list[int]) -> None:
        node, calls = operands[0], self.calls
        only_containers = len(slots) == len(operands) <= 3 and node._links is None
        groups = paired([operands[slot] for slot in slots])[0]
        try:
            for key, group in groups:
                a, b, c = group[0], group[len(group) // 2], group[-1]
                are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor) and isinstance(c, Tensor)
                if only_containers and are_tensors and (a is b is c or a.ndim == b.ndim == c.ndim):
                    calls.append(group)
                elif isinstance(a, Node):
                    check_children(group, node._ndim)
                    self._add(with_leaves(operands, slots, group), slots)
                elif all([isinstance(value, (Tensor, Ragged)) for value in group]):
                    self._add_call(node, key, with_leaves(operands, slots, group), slots)
                else:
                    first_object(group)
        except Exception as error:
            raise locate(error, key) from error.__cause__

    def _add_call(self, node: Node, key: str, operands: list[Any], slots: list[int]) -> None:
        target = operands[0]
        call, structure = tensor_operands(operands, slots, node._ndim)
        if structure is not None and not isinstance(target, Ragged):
            raise ValueError("a Ragged result cannot be written into a tensor; use the operation that is not in place")
        call[0] = target if structure is None else structure.values  # Not widened: the result must fit it as it is.
        if structure is not None and target._is_copy() and is_eager():
            call[0] = self._one_copy(target._place(), call[0])
        self.calls.append(call)
        with_grad, link = _with_grad([*call[1:], *self.scalars]), link_at(node, key)
        if structure is not None:
            self.followers.append(target._plan_values_write(call[0], with_grad=with_grad))
        if link is not None and isinstance(link.source, OneRow):
            self.followers.append(link.source.plan_values_write(call[0], with_grad=with_grad))

    def _one_copy(self, place: Place, values: Tensor) -> Tensor:
        """Two views of the same rows each have a copy. Given only one of those, the plan sees them as twins."""
        earlier = self.copies.setdefault(id(place.store), [])
        earlier.append((place, values))
        return next(copy for other, copy in earlier if other is place or other.is_same(place))

    def checked(self) -> "MathsPlan":
        self.direct = is_eager() and len(self.calls) > 0 and self._can_be_direct()
        if self.direct:
            self.sources = self.targets
            self.check_targets(contiguous=all(map(Tensor.is_contiguous, self.targets)))
            if self.followers:
                self.check_edits()
            return self
        self.sources = [self._result(call) for call in self.calls]
        return super().checked()

    def _can_be_direct(self) -> bool:
        """Whether only the first call can fail, and none disturbs another once operands inside targets are copied."""
        targets = self.targets
        lists = [operands for operands in list(zip(*self.calls))[1:] if isinstance(operands[0], Tensor)]
        # An operand that is its own target, as in `b *= b`, is read element by element as it is written.
        read = list(chain(*[operands for operands in lists if not all(map(operator.is_, operands, targets))]))
        tensors = targets + read
        self.in_bulk = foreach.can_read(tensors)
        if not self.in_bulk and (foreach.needs_graph(tensors) or not have_addresses(tensors)):
            return False
        if _with_grad(self.scalars) and torch.is_grad_enabled():
            return False
        contiguous = all(map(Tensor.is_contiguous, tensors))
        if not contiguous and any([t.layout is not torch.strided for t in tensors]):
            return False
        if not contiguous and any(map(may_overlap_itself, targets)):
            return False
        shapes = list(map(_shape, targets)) if lists else []
        self.same_shapes = all([list(map(_shape, operands)) == shapes for operands in lists])
        if not (self.same_shapes or all(map(_fits, self.calls))) or not self._passes_trials(lists):
            return False
        if are_apart(tensors, contiguous=contiguous):
            return True
        if not are_apart(targets):
            return False
        copies = {id(operand): operand.clone() for operand in Memory(targets).holds(read)}
        self.calls = [[call[0], *[copies.get(id(x), x) for x in call[1:]]] for call in self.calls]
        return True

    def _passes_trials(self, lists: Sequence[Sequence[Tensor]]) -> bool:
        """Torch refuses a call for its dtypes and devices, so one trial stands for all calls that have the same."""
        signatures = list(zip(*[map(part, ts) for ts in (self.targets, *lists) for part in (_dtype, _device)]))
        alike = signatures.count(signatures[0]) == len(signatures)
        examples = {signatures[0]: self.calls[0]} if alike else dict(zip(signatures, self.calls))
        self.kinds = {(dtype, device) for dtype, device, *_ in examples}
        has_tensors = len(lists) > 0 or any([isinstance(scalar, Tensor) for scalar in self.scalars])
        for dtype, device in self.kinds:
            if dtype in STAND_INS or device.type == "meta":
                return False
            if has_tensors and not is_inexact(dtype) and foreach.NAMES.get(self.fn) not in ("add", "sub", "mul"):
                return False  # Integers can fail by their values, as in a division by 0.
        if alike and self.same_shapes and self.targets[0].is_floating_point():
            return True  # The first call is the trial.
        if "inplace" in self.names:  # A trial of dropout would draw random numbers.
            return False
        fn_ = by_position(self.fn_, self.count, self.names)
        try:
            for call in examples.values():
                operands = [*call, *self.scalars]
                # Every device has what `foreach` lists, so those trials need not cost it a launch.
                together = all([x.device == call[0].device for x in operands if isinstance(x, Tensor)])
                device = CPU if together and self.fn in foreach.NAMES else None
                fn_(
                    *[
                        x.new_ones((1,) * min(x.ndim, 1), device=device) if isinstance(x, Tensor) else x
                        for x in operands
                    ]
                )
        except (TypeError, RuntimeError):
            return False
        return True

    def _result(self, call: Sequence[Any]) -> Tensor:
        target = call[0]
        try:
            # Autograd may save an operand, which must then outlive the writes.
            saves = torch.is_grad_enabled() and _with_grad([*call, *self.scalars])
            operands = [x.clone() if saves and isinstance(x, Tensor) else x for x in call]
            result: Tensor = by_position(self.fn, self.count, self.names)(*operands, *self.scalars)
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
        try:
            if not (self.in_bulk and self.same_shapes and self._ran_in_bulk()):
                fn_ = by_position(self.fn_, self.count, self.names)
                for call in self.calls:
                    fn_(*call, *self.scalars)
        except RuntimeError as error:
            raise self.located(error, self.targets[0]) from error.__cause__

    def _ran_in_bulk(self) -> bool:
        lists = list(zip(*self.calls))
        positional = self.count - len(lists)
        if positional < 0 or not all([isinstance(operands[0], Tensor) for operands in lists]):
            return False
        kwargs = dict(zip(self.names, self.scalars[positional:]))
        return foreach.run_in_place(self.fn, lists, self.scalars[:positional], kwargs, self.kinds)


def _aligned(node: Node, operands: list[Any]) -> list[Any]:
    size, broadcasts = node.batch_size, False
    for slot in range(1, len(operands)):
        operand = operands[slot] = as_operand(operands[slot], node)
        if isinstance(operand, (Node, Tensor)) and operand.shape != size:
            if not fits(operand.shape, size):
                raise ValueError(
                    f"an operand of shape {tuple(operand.shape)} does not fit batch_size {tuple(size)}, which cannot "
                    "grow in place; to combine a tensor with whole leaves, use apply()"
                )
            broadcasts = True
    return align(operands) if broadcasts else operands


def _fits(call: Sequence[Any]) -> bool:
    return all([fits(x.shape, call[0].shape) for x in call[1:] if isinstance(x, Tensor)])


def _with_grad(operands: Sequence[Any]) -> bool:
    return any([isinstance(operand, Tensor) and operand.requires_grad for operand in operands])


def _has_ragged_values(node: Node) -> bool:
    for value in dict.values(node):
        if not isinstance(value, Tensor) and (
            isinstance(value, Ragged) or (isinstance(value, Node) and _has_ragged_values(value))
        ):
            return True
    return node._links is not None


def pointwise_in_place(node: Node, fn: Function, fn_: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write `fn(*args, **kwargs)` into `node`, which is `args[0]`. `fn_` is the in-place form of `fn`."""
    if _has_ragged_values(node):
        with locked():  # Another thread's row write could replace them between the plan and the commit.
            MathsPlan(node, fn, fn_, args, kwargs).checked().commit()
    else:
        MathsPlan(node, fn, fn_, args, kwargs).checked().commit()
