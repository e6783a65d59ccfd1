"""Pointwise operations in place: all leaves change, or none."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from keyedbatch._core.elementwise import pointwise
from keyedbatch._core.node import Node
from keyedbatch._core.writes import Write, check_writable
from keyedbatch._pointwise import Function
from keyedbatch._private import is_eager
from keyedbatch._rules.dims import fits
from keyedbatch._rules.dtypes import kind_of

Call: TypeAlias = tuple[Tensor, tuple[Any, ...], dict[str, Any]]


def pointwise_in_place(node: Node, fn: Function, fn_: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write `fn(*args, **kwargs)` into `node`, which is `args[0]`. `fn_` is the in-place form of `fn`."""
    size = node.batch_size
    for operand in (*args[1:], *kwargs.values()):
        if isinstance(operand, (Node, Tensor)) and not fits(operand.shape, size):
            raise ValueError(
                f"an operand of shape {tuple(operand.shape)} does not fit batch_size {tuple(size)}; see apply()"
            )
    calls: list[Call] = []

    def note(target: Tensor, *rest: Any, **options: Any) -> Tensor:
        calls.append((target, rest, options))
        return target

    if is_eager():
        pointwise(node, note, args, kwargs)
        if _cannot_fail_midway(calls):
            for target, rest, options in calls:
                fn_(target, *rest, **options)
            return
    write = Write((), size, node._ndim)

    def compute(target: Tensor, *rest: Any, **options: Any) -> Tensor:
        # Autograd may save the operand, which must then outlive the write.
        result: Tensor = fn(target.clone() if torch.is_grad_enabled() else target, *rest, **options)
        if result.shape != target.shape or kind_of(result.dtype) > kind_of(target.dtype):
            raise ValueError(
                f"a result of {result.dtype} {tuple(result.shape)} cannot be written into {target.dtype} "
                f"{tuple(target.shape)}; use the operation that is not in place, or select() the keys"
            )
        if not torch.compiler.is_compiling():
            check_writable(target, result.requires_grad)
        write.targets.append(target)
        write.sources.append(result)
        return result

    pointwise(node, compute, args, kwargs)
    write.commit()


def _cannot_fail_midway(calls: list[Call]) -> bool:
    """Whether the calls are so plain, alike and separate that only the first can fail and none affects another."""
    grad = torch.is_grad_enabled()
    dtype = calls[0][0].dtype if calls else torch.float32
    for target, _, _ in calls:
        if target.dtype is not dtype or (grad and target.requires_grad):
            return False
        if target.layout is not torch.strided or target.is_inference() or not target.is_contiguous():
            return False
    written = {call[0].untyped_storage() for call in calls}
    for target, rest, options in calls:
        for operand in (*rest, *options.values()) if options else rest:
            if isinstance(operand, Tensor) and not (
                operand.dtype is dtype
                and operand.device == target.device
                and not (grad and operand.requires_grad)
                and fits(operand.shape, target.shape)
                and operand.untyped_storage() not in written
            ):
                return False
    return dtype.is_floating_point and len(written) == len(calls)
