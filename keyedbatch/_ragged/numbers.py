"""Python numbers as arrays: quickly, and without rounding those that count things."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keyedbatch._ragged.masks import Side

# Between these, float64 holds every integer and float32 does not. Times and ids lie here; measurements seldom do.
_FLOAT32_EXACT, _FLOAT64_EXACT = 2**24, 2**53


@functools.lru_cache(maxsize=64)
def _packers(code: str, width: int | None, side: Side) -> dict[int, Callable[..., bytes]]:
    """The `struct` packers made so far for rows of this layout, by length."""
    return {}


def plain_type(rows: list[Any]) -> type | None:
    """`int` if all items are Python's ints, `float` if some are its floats instead, and otherwise None.

    `struct` takes whatever has `__index__` or `__float__`, such as a tensor. A sum is plain only if its terms are, and
    is several times quicker than asking each for its type.
    """
    try:
        with np.errstate(all="ignore"):
            kind = type(sum(map(sum, rows)))
    except (TypeError, ArithmeticError, RuntimeError, ValueError, KeyError):
        return None
    return kind if kind is int or kind is float else None


def pack(rows: list[Any], code: str, width: int | None, side: Side) -> Any:
    """`struct` reads Python numbers several times faster than torch or NumPy, and writes the padding for free."""
    packers = _packers(code, width, side)
    try:
        parts = [packers[len(row)](*row) for row in rows]
    except KeyError:
        if len(packers) > 2048:
            _packers.cache_clear()
        for length in set(map(len, rows)).difference(packers):
            gap = f"{0 if width is None else (width - length) * struct.calcsize(code)}x"
            packers[length] = struct.Struct(f"{length}{code}{gap}" if side == "right" else f"{gap}{length}{code}").pack
        parts = [packers[len(row)](*row) for row in rows]
    return np.frombuffer(bytearray().join(parts), np.int64 if code == "q" else code)


def may_be_rounded(values: Any) -> bool:
    """A cheap test of packed floats: if their squares sum to less than the limit's, none reaches it. NaN gives True."""
    return values.itemsize < 8 and not float(np.vdot(values, values)) < _FLOAT32_EXACT * _FLOAT32_EXACT


def first_rounded(items: Sequence[Any], dtype: torch.dtype) -> int | None:
    """The position of a large Python number or integer that `dtype`, which nobody asked for, would change."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return None
    large = [
        position
        for position, item in enumerate(items)
        if (type(item) is float or (isinstance(item, (int, np.integer)) and not isinstance(item, bool)))
        and _FLOAT32_EXACT < abs(item if type(item) is float else int(item)) <= _FLOAT64_EXACT
    ]
    exact = torch.tensor([float(items[position]) for position in large], dtype=torch.float64, device="cpu")
    changed = (exact.to(dtype.to_real()).double() != exact).tolist()
    return large[changed.index(True)] if True in changed else None
