"""Conversions that lose nothing silently."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._private import require

NUMBERS: tuple[Any, ...] = (bool, int, float, complex, np.number, np.bool_, torch.SymInt, torch.SymFloat)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def kind_of(dtype: torch.dtype) -> int:
    """Bool, integer, floating and complex, in the order that torch promotes them."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to `dtype`. A floating dtype rounds to its precision; any other must hold every value exactly."""
    if tensor.dtype is dtype:
        return tensor
    if tensor.is_complex() and not dtype.is_complex:
        raise ValueError(f"{dtype} cannot hold {tensor.dtype} values; take their real part or abs() first")
    result = tensor.to(dtype)
    if is_inexact(dtype) or tensor.dtype is torch.bool or tensor.is_meta:
        return result
    if not is_inexact(tensor.dtype) and dtype is not torch.bool:
        old, new = torch.iinfo(tensor.dtype), torch.iinfo(dtype)
        if new.min <= old.min and old.max <= new.max:
            return result
    changed = result.to(tensor.dtype) != tensor
    if tensor.dtype.is_signed != dtype.is_signed:  # A wrapped sign survives the round trip.
        changed |= (tensor if tensor.dtype.is_signed else result) < 0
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
        value = value.item()
    if not isinstance(value, NUMBERS):
        raise ValueError(f"expected a number to fill with, found {value!r:.80}")
    if isinstance(value, complex):
        fits = dtype.is_complex
    elif is_inexact(dtype):
        fits = not torch.finfo(dtype).max < abs(value) < float("inf")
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
        and all(s >= 0 and s % array.itemsize == 0 for s in array.strides)
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def is_numeric_array(value: Any) -> bool:
    if not isinstance(value, (np.ndarray, np.generic)):
        return False
    return torch.compiler.is_dynamo_compiling() or value.dtype.kind in "biufc"
