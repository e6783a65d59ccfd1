"""Arithmetic on levels. A level is a tensor of lengths, with one entry for each item of the level above it.

A run is the items that one entry counts. Nothing here loops over runs, or has a padded size.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from keyedbatch._private import is_exporting
from keyedbatch._rules.integers import Array, Integers, as_integers


def surely(condition: bool) -> bool:
    """A condition on sizes, or False if it depends on one that compiled code learns only from the data."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Importing this takes most of a second.

    return guard_or_false(condition)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.constant_pad_nd(lengths.reshape(-1).cumsum(0), (1, 0))


def host_offsets(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def runs_of(counts: Tensor, total: int | None = None) -> Tensor:
    """For each of the `total` items that `counts` cut into runs, the number of its run."""
    if not is_exporting():
        return torch.repeat_interleave(counts, output_size=total)
    # ONNX cannot translate `repeat_interleave` by a tensor. Mark where each run ends, and count the marks.
    size: Any = counts.sum().item() if total is None else total
    return counts.new_zeros(size + 1).scatter_add(0, counts.cumsum(0), torch.ones_like(counts)).cumsum(0)[:-1]


def repeat_interleave(rows: Tensor, counts: Tensor, total: int | None = None) -> Tensor:
    if is_exporting():
        return rows.index_select(0, runs_of(counts, total))
    return rows.repeat_interleave(counts, 0, output_size=total)


def host_ranges(starts: Array | int, counts: Array) -> Array:
    """`ranges`, for arrays."""
    places: Array = (starts - np.add.accumulate(counts) + counts).repeat(counts)
    places += np.arange(len(places))
    return places


def ranges(starts: Any, counts: Integers, total: int | None = None) -> Tensor:
    """Concatenate `arange(start, start + count)` for each pair. `starts` are of the type of `counts`, or an int."""
    counts = as_integers(counts)
    if not isinstance(counts, Tensor):
        return from_numpy(host_ranges(starts.numpy() if isinstance(starts, Tensor) else starts, counts))
    shifts = repeat_interleave(starts - counts.cumsum(0) + counts, counts, total)
    return shifts + torch.arange(shifts.shape[0], device=shifts.device)


def merged(levels: Sequence[Tensor], offsets: Sequence[Tensor]) -> Tensor:
    """How many items of the last level each entry of the first holds, in the first's shape."""
    if len(levels) == 1:
        return levels[0]
    bounds = offsets[0]
    for below in offsets[1:]:
        bounds = below.index_select(0, bounds)
    return bounds.diff() if levels[0].ndim == 1 else bounds.diff().view(levels[0].shape)


def longest(lengths: Integers) -> int:
    lengths = as_integers(lengths)
    if not isinstance(lengths, Tensor):
        return lengths.item(lengths.argmax()) if lengths.size else 0  # `max` takes three times as long to call.
    # A leading zero stands in for "no rows", without a branch on a size that a compiler may not know.
    return torch.constant_pad_nd(lengths.reshape(-1), (1, 0)).max().item()  # type: ignore[return-value]
