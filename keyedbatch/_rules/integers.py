"""Lengths and positions, as arrays where Python can read them, and otherwise as tensors.

They are few, so a step on them costs what its call does, which is several times less in NumPy than in torch. Code that
takes `Integers` is written once, in the operators that both types have and in the functions here. One operand
decides the type, and the others are made `like` it: a tensor of a subclass stays a tensor, even on the host.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from keyedbatch._private import is_readable

Array: TypeAlias = NDArray[np.int64]
Integers: TypeAlias = Tensor | Array
Flags: TypeAlias = Tensor | NDArray[np.bool_]

# Beyond any length, and far enough from the ends of int64 that adding a length cannot overflow.
FAR = 2**62


def as_integers(numbers: Integers) -> Integers:
    """An array on the same memory, if Python can read that."""
    return numbers.numpy() if type(numbers) is Tensor and is_readable(numbers) else numbers


def as_tensor(numbers: Integers | Flags) -> Tensor:
    return numbers if isinstance(numbers, Tensor) else from_numpy(numbers)


def like(numbers: Any, other: Integers | Flags) -> Integers:
    """A list, an array or a tensor in the type of `other`, and on its device."""
    if isinstance(other, Tensor):
        return numbers.to(other.device) if isinstance(numbers, Tensor) else torch.tensor(numbers, device=other.device)
    return numbers.cpu().numpy() if isinstance(numbers, Tensor) else np.asarray(numbers)


def alike(operands: Sequence[Integers]) -> list[Integers]:
    """Arrays if all can be, and otherwise tensors."""
    converted = [as_integers(numbers) for numbers in operands]
    if len(converted) > 1 and any([isinstance(numbers, Tensor) for numbers in converted]):
        return [as_tensor(numbers) for numbers in operands]
    return converted


def library_of(numbers: Integers) -> Any:
    """For functions that have one name and one order of arguments in both."""
    return torch if isinstance(numbers, Tensor) else np


def pick(numbers: Any, places: Any) -> Integers:
    """`numbers[places]`, for two flat arrays or two flat tensors."""
    return numbers[places] if type(numbers) is ndarray else numbers.index_select(0, places)  # type: ignore[no-any-return]


def at_most(numbers: Integers, limit: Any) -> Integers:
    return numbers.clamp(max=limit) if isinstance(numbers, Tensor) else np.minimum(numbers, limit)


def at_least(numbers: Integers, limit: Any) -> Integers:
    return numbers.clamp(min=limit) if isinstance(numbers, Tensor) else np.maximum(numbers, limit)


def running_max(numbers: Integers) -> Integers:
    """Along the last dimension."""
    return numbers.cummax(-1).values if isinstance(numbers, Tensor) else np.maximum.accumulate(numbers, -1)
