"""Conversions that lose nothing silently."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._private import require

# `np.number` would include `np.timedelta64`, which NumPy counts among the signed integers.
_NUMPY_NUMBERS = (np.inexact, np.bool_, np.unsignedinteger, np.byte, np.short, np.intc, np.dtype("l").type, np.longlong)
NUMBERS: tuple[Any, ...] = (bool, int, float, complex, *_NUMPY_NUMBERS, torch.SymInt, torch.SymFloat)

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
# Torch stores these dtypes, but many of its kernels that move elements lack them. Integers of the same size stand in.
STAND_INS = {
    dtype: {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    for dtype in (
        *_UNSIGNED,
        torch.complex32,
        *(value for name, value in vars(torch).items() if name.startswith("float8_")),
    )
}


def signed(tensor: Tensor) -> Tensor:
    """A view of the same bits that torch can scatter."""
    return tensor.view(STAND_INS[tensor.dtype]) if tensor.dtype in STAND_INS else tensor


def take_any_dtype(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Run a function that only moves elements."""
    return fn(signed(tensor)).view(tensor.dtype) if tensor.dtype in STAND_INS else fn(tensor)


def promoted(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    distinct = set(dtypes)
    if len(distinct) > 1:
        distinct = {torch.int64 if dtype in _UNSIGNED else dtype for dtype in distinct}
    return functools.reduce(torch.promote_types, distinct)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def kind_of(dtype: torch.dtype) -> int:
    """Bool, integer, floating and complex, in the order that torch promotes them."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def check_dtype(dtype: Any) -> None:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"expected a torch.dtype, such as torch.float32; found {dtype!r}")


def try_cast(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The tensor in `dtype`, and a mask of the values that this has changed, or None if it cannot change any.

    A floating dtype's rounding does not count. Nothing here reads a value, so nothing waits for a device.
    """
    if tensor.dtype is dtype:
        return tensor, None
    check_dtype(dtype)
    if tensor.is_complex() and not dtype.is_complex:
        raise ValueError(f"{dtype} cannot hold {tensor.dtype} values; take their real part or abs() first")
    result = tensor.to(dtype)
    if tensor.dtype is torch.bool or tensor.is_meta or (is_inexact(dtype) and dtype is not torch.float16):
        return result, None
    if kind_of(tensor.dtype) == kind_of(dtype) == 1:
        old, new = torch.iinfo(tensor.dtype), torch.iinfo(dtype)
        if new.min <= old.min and old.max <= new.max:
            return result, None
    changed = result.isinf() & tensor.isfinite() if dtype is torch.float16 else result.to(tensor.dtype) != tensor
    if tensor.dtype.is_signed != dtype.is_signed:  # A wrapped sign survives the round trip.
        changed |= (tensor if tensor.dtype.is_signed else result) < 0
    return result, changed


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to `dtype`. A floating dtype rounds to its precision; any other must hold every value exactly."""
    result, changed = try_cast(tensor, dtype)
    if changed is None:
        return result
    if torch.compiler.is_compiling():
        require(~changed.any(), f"{dtype} cannot hold these values; round them or use a wider dtype")
    elif changed.any():
        raise ValueError(f"{dtype} cannot hold {tensor[changed][0].item()}; round the values or use a wider dtype")
    return result


def fill_value(value: Any, dtype: torch.dtype) -> Any:
    """Return `value` as a Python number, if `dtype` can hold it."""
    if type(value) is int and value == 0:
        return value
    if isinstance(value, (np.generic, Tensor)) and value.ndim == 0:
        if isinstance(value, Tensor) and (value.requires_grad or not value.is_cpu or torch.compiler.is_compiling()):
            return cast(value, dtype)
        value = value.item()
    if not isinstance(value, NUMBERS):
        raise ValueError(f"expected a number to fill with, found {value!r:.80}")
    if isinstance(value, complex):
        fits = dtype.is_complex
    elif is_inexact(dtype):
        fits = not torch.finfo(dtype).max < abs(value) < float("inf")
        value = float(value) if fits and type(value) is int and abs(value) >= 2**63 else value
    else:
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = low <= value <= high and value % 1 == 0
        value = int(value) if fits and isinstance(value, float) else value
    if not fits:
        raise ValueError(f"{dtype} cannot hold {value!r}; choose another value, or a dtype that holds it")
    return value


def from_array(array: Any) -> Tensor:
    """Share a numeric array's memory where torch can, and copy it where it cannot."""
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array)
    if isinstance(array, np.ma.MaskedArray):
        raise ValueError("a tensor would lose the mask of a masked array; pass array.filled(value)")
    array = np.asarray(array)
    if not (
        array.flags.writeable
        and array.dtype.isnative
        and all([s >= 0 and s % array.itemsize == 0 for s in array.strides])
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError:
        nearest = {"u": "uint64", "c": "complex128"}.get(array.dtype.kind, "float64")
        raise ValueError(f"torch has no dtype for {array.dtype}; convert it with astype({nearest!r})") from None


def is_blank(value: Any) -> bool:
    """Whether this is a tensor such as empty lists become. Those show no dtype, features or kind of item."""
    return isinstance(value, Tensor) and not value.is_nested and value.ndim > 0 and value.shape[-1] == 0


def is_numeric_array(value: Any) -> bool:
    if not isinstance(value, (np.ndarray, np.generic)):
        return False
    return torch.compiler.is_dynamo_compiling() or value.dtype.kind in "biufc"


def is_number(value: Any) -> bool:
    """Whether this is one number, as Python, NumPy or a 0-d tensor holds it."""
    return isinstance(value, NUMBERS) or (isinstance(value, Tensor) and value.ndim == 0)
