"""Cutting and reordering the runs of one level. The results are copies."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._ragged.flat import Flat, named, shaped
from keyedbatch._ragged.runs import repeated, take_values
from keyedbatch._rules.dims import as_int, fits
from keyedbatch._rules.indices import as_index_tensor
from keyedbatch._rules.integers import FAR, Integers, as_tensor, at_least, at_most, like
from keyedbatch._transfer import beside


def as_position(number: Any) -> int:
    """An int that torch can compute with. Python's own may have any size, as `sys.maxsize` for "all" does."""
    position = as_int(number)
    return position if torch.compiler.is_compiling() else max(-FAR, min(position, FAR))


def _per_run(flat: Flat, depth: int, number: Any, lengths: Integers) -> int | Integers:
    """An int as it is, and a tensor with a number for each row as one for each of the `lengths` at `depth`."""
    if not isinstance(number, (Tensor, list, tuple, np.ndarray)):
        return as_position(number)
    rows, size = as_index_tensor(number), flat.batch_size
    if rows.dtype is torch.bool or not fits(rows.shape, size):
        found = f"{rows.dtype} of shape {tuple(rows.shape)}"
        raise ValueError(f"expected an integer, or one for each row in shape {tuple(size)}; found {found}")
    # An array on the caller's tensor would forbid resizing it for good.
    rows = beside(rows if rows.shape == size else rows.expand(size), flat.values).clone()
    rows = flat.above(depth, flat.levels[depth]).per_value(rows) if depth else rows.flatten()
    return like(rows, lengths)


def _from_start(position: int | Integers, lengths: Integers) -> int | Integers:
    """A position in each run, where a negative one counts from the run's end."""
    if isinstance(position, (Tensor, np.ndarray)):
        is_negative: Any = position < 0
        return position + lengths * is_negative  # type: ignore[no-any-return]
    return lengths + position if position < 0 else position


def _bound(position: int | Integers, lengths: Integers) -> Integers:
    """A bound of a slice, which stops at the ends of each run."""
    bound = at_most(lengths, _from_start(position, lengths))
    return bound if not isinstance(position, (Tensor, np.ndarray)) and position >= 0 else at_least(bound, 0)


def take_items(flat: Flat, depth: int, picks: Tensor, *, whole: bool = False) -> tuple[list[Tensor], Tensor]:
    """The lower levels and the values of these items of the level at `depth`."""
    if depth == len(flat.levels) - 1:
        return [], take_values(flat.values, picks)
    taken = flat.below(depth + 1).take(picks, whole=whole)
    return list(taken.levels), taken.values


def with_runs(flat: Flat, depth: int, counts: Integers, items: tuple[list[Tensor], Tensor]) -> Flat:
    """`flat` with other runs at `depth`: their lengths, and the lower levels and the values of their items."""
    levels, values = items
    level = shaped(as_tensor(counts), flat.levels[depth].shape)
    return Flat(values, [*flat.levels[:depth], level, *levels], flat.names)


def slice_runs(flat: Flat, depth: int, index: slice, starts: Integers) -> tuple[Integers, Integers, int]:
    """The start of `run[index]` and its length for each run, given where the runs start, and the step."""
    step = 1 if index.step is None else as_position(index.step)
    if step < 1:
        raise ValueError(f"a step must be greater than zero, found {step}; to reverse, use flip()")
    lengths = like(flat.levels[depth].flatten(), starts)
    counts = lengths if index.stop is None else _bound(_per_run(flat, depth, index.stop, lengths), lengths)
    if index.start is not None:
        skipped = _bound(_per_run(flat, depth, index.start, lengths), lengths)
        starts, counts = starts + skipped, at_least(counts - skipped, 0)
    return starts, counts if step == 1 else (counts + (step - 1)) // step, step


def narrowed(flat: Flat, depth: int, start: Any, length: Any) -> Flat:
    """`run.narrow(0, start, length)` for each run."""
    offsets, lengths = flat.runs(depth)
    skipped = _from_start(_per_run(flat, depth, start, lengths), lengths)
    counts = _per_run(flat, depth, length, lengths)
    if not isinstance(counts, (Tensor, np.ndarray)):
        counts = lengths * 0 + counts
    good = (counts <= lengths - skipped) & (at_most(counts, skipped) >= 0)
    cause, remedy = "start and length are out of range", "a slice, as in r[:, start:stop], stops at each row's end"
    flat.check_runs(depth, good, error=IndexError, cause=cause, remedy=remedy)
    return with_runs(flat, depth, counts, flat.copy_items(depth, offsets[:-1] + skipped, counts))


def flipped(flat: Flat, depth: int) -> Flat:
    """Each run in reverse."""
    lengths, offsets = flat.levels[depth].flatten(), flat.offsets[depth]
    total = (*flat.levels, flat.values)[depth + 1].shape[0]
    picks = repeated(offsets[:-1] + offsets[1:] - 1, lengths, total).sub_(torch.arange(total, device=lengths.device))
    return with_runs(flat, depth, lengths, take_items(flat, depth, picks, whole=True))


def unsqueezed(flat: Flat, dim: int) -> Flat:
    """The same values with a new dim of size 1. Between two levels, that is a level whose lengths are all 1."""
    if dim >= flat.ndim:
        return flat.with_values(flat.values.unsqueeze(dim - flat.ndim + 1))
    depth, levels, names = dim - flat.batch_dims, flat.levels, flat.all_names()
    if depth <= 0:
        return Flat(flat.values, [levels[0].unsqueeze(dim), *levels[1:]], flat.names_for(flat.batch_dims + 1))
    ones = torch.ones_like(levels[depth])
    return Flat(flat.values, [*levels[:depth], ones, *levels[depth:]], named([*names[:dim], None, *names[dim:]]))
