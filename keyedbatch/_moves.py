"""What `to` does to one tensor, and its shorthands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Device
from typing_extensions import Self

from keyedbatch._private import is_eager
from keyedbatch._rules.dtypes import check_dtype, is_inexact

# Torch reads the arguments of `to` slowly.
_SHORTHANDS: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
}
_CPU = torch.device("cpu")
_RANK_OF_FORMAT = {torch.channels_last: 4, torch.channels_last_3d: 5}


def suits(memory_format: torch.memory_format, tensor: Tensor) -> bool:
    return _RANK_OF_FORMAT.get(memory_format, tensor.ndim) == tensor.ndim


def _by_name(args: tuple[Any, ...]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for arg in args:
        if isinstance(arg, bool):
            given["copy" if "non_blocking" in given else "non_blocking"] = arg
        elif isinstance(arg, Tensor):
            given["device"], given["dtype"] = arg.device, arg.dtype
        else:
            given["dtype" if isinstance(arg, torch.dtype) or "device" in given else "device"] = arg
    return given


class Move:
    """What `to` does to one tensor, given its arguments."""

    __slots__ = ("copy", "device", "dtype", "format", "non_blocking", "spare")
    device: torch.device | None
    dtype: torch.dtype | None
    format: torch.memory_format | None

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, spare_integers: bool) -> None:
        if len(args) == 1 and not kwargs and type(args[0]) is torch.dtype:
            self.device, self.dtype, self.non_blocking, self.copy, self.format = None, args[0], False, False, None
        else:
            self._read(**_by_name(args), **kwargs)
        self.spare = spare_integers and self.dtype is not None and is_inexact(self.dtype)

    def _read(
        self,
        device: Any = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> None:
        check_dtype(dtype)
        self.device = None if device is None else torch.device(device)
        if self.device not in (None, _CPU) and is_eager():  # Spell it as tensors do: "cuda" as "cuda:0".
            self.device = torch.empty(0, device=self.device).device
        self.dtype, self.non_blocking, self.copy, self.format = dtype, non_blocking, copy, memory_format

    def _dtype_for(self, own: torch.dtype) -> torch.dtype:
        dtype = self.dtype or own
        return own if self.spare and not (own.is_floating_point or (own.is_complex and dtype.is_complex)) else dtype

    def changes_any(self, tensors: list[Tensor]) -> bool:
        if self.copy or (self.device is not None and any([tensor.device != self.device for tensor in tensors])):
            return True
        if self.dtype is not None and any([self._dtype_for(own) is not own for own in {t.dtype for t in tensors}]):
            return True
        layout = self.format
        if layout is None or layout is torch.preserve_format:
            return False
        return not all([t.is_contiguous(memory_format=layout) for t in tensors if suits(layout, t)])

    def __call__(self, tensor: Tensor) -> Tensor:
        dtype = self._dtype_for(tensor.dtype)
        if self.format is not None and suits(self.format, tensor):
            return tensor.to(self.device, dtype, self.non_blocking, self.copy, memory_format=self.format)
        if self.device is not None or self.copy:
            return tensor.to(self.device, dtype, self.non_blocking, self.copy)
        # A subclass may keep its class and attributes only through its own `to`.
        return _SHORTHANDS[dtype](tensor) if type(tensor) is Tensor and dtype in _SHORTHANDS else tensor.to(dtype=dtype)


class Casts:
    """The shorthands for `to`."""

    __slots__ = ()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        raise NotImplementedError

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.to("cpu")

    def cuda(self, device: Device = None, non_blocking: bool = False) -> Self:
        """Move to a CUDA device."""
        target = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return self.to(target, non_blocking=non_blocking)

    def float(self) -> Self:
        """The same as `to(torch.float32)`."""
        return self.to(torch.float32)

    def double(self) -> Self:
        """The same as `to(torch.float64)`."""
        return self.to(torch.float64)

    def half(self) -> Self:
        """The same as `to(torch.float16)`."""
        return self.to(torch.float16)

    def bfloat16(self) -> Self:
        """The same as `to(torch.bfloat16)`."""
        return self.to(torch.bfloat16)


class IntegerCasts:
    """The shorthands for `to` that suit a single leaf. A container has none, since they would round its floats."""

    __slots__ = ()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        raise NotImplementedError

    def long(self) -> Self:
        """The same as `to(torch.int64)`."""
        return self.to(torch.int64)

    def int(self) -> Self:
        """The same as `to(torch.int32)`."""
        return self.to(torch.int32)

    def short(self) -> Self:
        """The same as `to(torch.int16)`."""
        return self.to(torch.int16)

    def char(self) -> Self:
        """The same as `to(torch.int8)`."""
        return self.to(torch.int8)

    def byte(self) -> Self:
        """The same as `to(torch.uint8)`."""
        return self.to(torch.uint8)

    def bool(self) -> Self:
        """The same as `to(torch.bool)`."""
        return self.to(torch.bool)
