"""Which rows a window around an anchor holds."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from keyedbatch._private import require
from keyedbatch._rules.dims import as_int
from keyedbatch._rules.dtypes import is_inexact
from keyedbatch._rules.indices import as_index_tensor, in_range
from keyedbatch._rules.integers import (
    FAR,
    Flags,
    as_integers,
    as_tensor,
    at_least,
    at_most,
    library_of,
    like,
    running_max,
)

# Given a flat tensor of row numbers, the value of each at the key `within`: a tensor of rows, or a list of items.
Reader: TypeAlias = Callable[[Tensor], Tensor | list[Any]]


def window_rows(
    anchors: Any, offsets: Any, length: int, *, within: Reader | None = None, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """The rows to take out of `length`, and which of them are good. Both have shape `(*anchors.shape, len(offsets))`.

    A row beyond the ends, or whose value differs from its anchor's, gives way to the window's next good row towards
    the anchor. Only the rows of the windows are read. The results are on `device`, or else on that of the anchors.

    >>> episode = torch.tensor([7, 7, 7, 8, 8])
    >>> rows, good = window_rows([1, -1], range(-1, 3), 5, within=lambda rows: episode[rows])
    >>> rows.tolist(), good.tolist()
    ([[0, 1, 2, 2], [3, 4, 4, 4]], [[True, True, True, False], [True, True, False, False]])
    """
    steps, given = read_offsets(offsets), read_anchors(anchors, length)
    centres = as_integers(given.to(device, copy=given.is_cpu))[..., None]  # The caller's tensor must stay resizable.
    zero, shifts = steps.index(0), like(steps, centres)
    wanted = centres + shifts
    rows = at_most(at_least(wanted, 0), length - 1)
    good: Any = rows == wanted
    if within is not None:
        good = good & like(_like_anchor(within(as_tensor(rows.reshape(-1))), rows.shape, zero), good)
    # A bad row gets the shift 0. Shifts ascend, so the largest so far, going outwards, is that of the last good row.
    kept = shifts * good
    if zero == 0:
        return as_tensor(centres + running_max(kept)), as_tensor(good)
    library = library_of(kept)
    before = library.flip(running_max(library.flip(-kept[..., :zero], [-1])), [-1])
    return as_tensor(centres + library.concatenate([-before, running_max(kept[..., zero:])], -1)), as_tensor(good)


def read_offsets(offsets: Any) -> list[int]:
    try:
        given = offsets.tolist() if isinstance(offsets, (Tensor, np.ndarray)) else offsets
        steps = [step if type(step) is int else as_int(step) for step in given]
    except TypeError:
        raise ValueError(f"offsets are a sequence of integers, such as range(8); found {offsets!r:.80}") from None
    if 0 not in steps or steps != sorted(set(steps)):
        raise ValueError(f"offsets must ascend and include 0, as range(-3, 1) does; found {steps!r:.80}")
    if steps[0] < -FAR or steps[-1] > FAR:
        raise ValueError(f"offsets lie within 2**62 of 0, found {steps!r:.80}")
    return steps


def read_anchors(anchors: Any, length: int) -> Tensor:
    """Row numbers, of which negative ones count from the end, as in any index."""
    rows = as_index_tensor(anchors)
    if rows.dtype is torch.bool:
        raise IndexError("anchors are row numbers, found a mask; pass mask.nonzero()[:, 0]")
    if torch.compiler.is_compiling():
        require(((rows >= -length) & (rows < length)).all(), "an anchor is out of range")
    elif rows.is_meta or in_range(rows, length):
        return rows
    elif not in_range(rows + length, 2 * length):
        raise IndexError(
            f"anchor {int(rows[(rows < -length) | (rows >= length)][0])} is out of range for {length} rows"
        )
    return rows.remainder(max(length, 1))


def _like_anchor(values: Tensor | list[Any], shape: Sequence[int], zero: int) -> Flags:
    """Whether each of the windows' `values` equals the one in column `zero`, which is its anchor's."""
    if values.dtype is torch.bool if isinstance(values, Tensor) else {type(item) for item in values} == {bool}:
        raise ValueError(
            "within= names a value that differs from episode to episode, but this holds bools, as a flag does that the "
            "next episode repeats; store a number for each episode, such as done.cumsum(0) - done.long()"
        )
    if not isinstance(values, Tensor):
        return _like_anchor_item(values, shape, zero)
    if values.dtype is torch.long and values.ndim == 1:
        numbers: Any = as_integers(values).reshape(shape)
        return numbers == numbers[..., zero : zero + 1]  # type: ignore[no-any-return]
    windows, dim = values.reshape(*shape, *values.shape[1:]), len(shape) - 1
    equal = torch.eq(windows, windows.narrow(dim, zero, 1))
    if is_inexact(values.dtype):  # An anchor is good even if its value, a NaN, does not equal itself.
        equal.select(dim, zero).fill_(True)
    return equal.flatten(dim + 1).all(-1) if values.ndim > 1 else equal


def _like_anchor_item(items: list[Any], shape: Sequence[int], zero: int) -> Tensor:
    width = shape[-1]
    try:
        same = [at % width == zero or bool(item == items[at - at % width + zero]) for at, item in enumerate(items)]
    except (ValueError, RuntimeError):
        raise ValueError(
            "within= compares a column's items with ==, which gives these no single answer; store a number or a "
            "string for each episode"
        ) from None
    return torch.tensor(same, dtype=torch.bool, device="cpu").view(shape)
