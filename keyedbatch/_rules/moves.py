"""What `to` does to one tensor, and its shorthands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Device
from typing_extensions import Self

from keyedbatch._rules.dtypes import check_dtype

_RANK_OF_FORMAT = {torch.channels_last: 4, torch.channels_last_3d: 5}


def suits(memory_format: torch.memory_format, tensor: Tensor) -> bool:
    return _RANK_OF_FORMAT.get(memory_format, tensor.ndim) == tensor.ndim


def mover(
    args: tuple[Any, ...], kwargs: dict[str, Any], *, spare_integers: bool
) -> tuple[Callable[[Tensor], Tensor], bool]:
    """Return what `to(*args, **kwargs)` does to one tensor, and whether it names a device."""
    given: dict[str, Any] = {}
    for arg in args:
        if isinstance(arg, Tensor):
            given["device"], given["dtype"] = arg.device, arg.dtype
        elif isinstance(arg, bool):
            given["copy" if "non_blocking" in given else "non_blocking"] = arg
        else:
            given["dtype" if isinstance(arg, torch.dtype) or "device" in given else "device"] = arg
    return _mover(spare_integers, **given, **kwargs), given.get("device", kwargs.get("device")) is not None


def _mover(
    spare_integers: bool,
    device: Any = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Callable[[Tensor], Tensor]:
    check_dtype(dtype)
    device = None if device is None else torch.device(device)
    spare = spare_integers and dtype is not None and (dtype.is_floating_point or dtype.is_complex)

    def move(tensor: Tensor) -> Tensor:
        own = tensor.dtype
        target = (
            own
            if dtype is None or (spare and not (own.is_floating_point or (own.is_complex and dtype.is_complex)))
            else dtype
        )
        if memory_format is None or not suits(memory_format, tensor):
            if target is own and not copy and (device is None or tensor.device == device):
                return tensor
            return tensor.to(device, target, non_blocking, copy)
        return tensor.to(device, target, non_blocking, copy, memory_format=memory_format)

    return move


def once(move: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make a leaf that is stored under two keys arrive as one."""
    if torch.compiler.is_compiling():
        return move
    moved: dict[int, Any] = {}

    def move_once(leaf: Any) -> Any:
        key = id(leaf)
        if key not in moved:
            moved[key] = move(leaf)
        return moved[key]

    return move_once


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
