"""Cutting and reordering the runs of one level. The results are copies."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._ragged.flat import Flat, named, shaped
from keyedbatch._ragged.levels import steps_in
from keyedbatch._ragged.runs import repeated, take_values
from keyedbatch._rules.dims import as_int, fits
from keyedbatch._rules.indices import as_index_tensor


def _per_run(flat: Flat, depth: int, number: Any) -> int | Tensor:
    """An int as it is, and a tensor with a number for each row as one with a number for each run at `depth`."""
    if not isinstance(number, (list, tuple, Tensor, np.ndarray)):
        return as_int(number)
    rows, size = as_index_tensor(number).to(flat.values.device), flat.batch_size
    if rows.dtype is torch.bool or not fits(rows.shape, size):
        found = f"{rows.dtype} of shape {tuple(rows.shape)}"
        raise ValueError(f"expected an integer, or one for each row in shape {tuple(size)}; found {found}")
    rows = rows.expand(size)
    return flat.above(depth, flat.levels[depth]).per_value(rows) if depth else rows.flatten()


def _from_start(position: int | Tensor, lengths: Tensor) -> Tensor:
    """A position in each run, where a negative one counts from the run's end."""
    if isinstance(position, Tensor):
        return torch.where(position < 0, position + lengths, position)
    return lengths + position if position < 0 else torch.full_like(lengths, position)


def _bound(position: int | Tensor, lengths: Tensor) -> Tensor:
    """A bound of a slice, which stops at the ends of each run."""
    if not isinstance(position, Tensor) and position >= 0:
        return lengths.clamp(max=position)
    return _from_start(position, lengths).clamp(min=0).minimum(lengths)


def _items(flat: Flat, depth: int, picks: Tensor, *, whole: bool = False) -> tuple[list[Tensor], Tensor]:
    """The lower levels and the values of these items of the level at `depth`."""
    if depth == len(flat.levels) - 1:
        return [], take_values(flat.values, picks)
    taken = flat.below(depth + 1).take(picks, whole=whole)
    return list(taken.levels), taken.values


def with_runs(flat: Flat, depth: int, counts: Tensor, items: tuple[list[Tensor], Tensor]) -> Flat:
    """`flat` with other runs at `depth`: their lengths, and the lower levels and the values of their items."""
    levels, values = items
    return Flat(values, [*flat.levels[:depth], shaped(counts, flat.levels[depth].shape), *levels], flat.names)


def sliced(flat: Flat, depth: int, index: slice) -> Flat:
    """`run[index]` for each run."""
    step = 1 if index.step is None else as_int(index.step)
    if step < 1:
        raise ValueError(f"a step must be greater than zero, found {step}; to reverse, use flip()")
    lengths, starts = flat.levels[depth].flatten(), flat.offsets[depth][:-1]
    counts = lengths if index.stop is None else _bound(_per_run(flat, depth, index.stop), lengths)
    if index.start is not None:
        skipped = _bound(_per_run(flat, depth, index.start), lengths)
        starts, counts = starts + skipped, (counts - skipped).clamp(min=0)
    if step == 1:
        return with_runs(flat, depth, counts, flat.copy_items(depth, starts, counts))
    counts = (counts + (step - 1)) // step
    steps = steps_in(counts)
    return with_runs(flat, depth, counts, _items(flat, depth, repeated(starts, counts, steps.shape[0]) + steps * step))


def narrowed(flat: Flat, depth: int, start: Any, length: Any) -> Flat:
    """`run.narrow(0, start, length)` for each run."""
    lengths = flat.levels[depth].flatten()
    skipped = _from_start(_per_run(flat, depth, start), lengths)
    counts = torch.zeros_like(lengths) + _per_run(flat, depth, length)
    good = (skipped >= 0) & (counts >= 0) & (skipped + counts <= lengths)
    cause, remedy = "start and length are out of range", "a slice, as in r[:, start:stop], stops at each row's end"
    flat.check_runs(depth, good, error=IndexError, cause=cause, remedy=remedy)
    return with_runs(flat, depth, counts, flat.copy_items(depth, flat.offsets[depth][:-1] + skipped, counts))


def picked(flat: Flat, depth: int, index: int) -> Flat | Tensor:
    """`run[index]` for each run. The level goes, and if it was the only one, the result is a tensor."""
    lengths = flat.levels[depth].flatten()
    cause = "the index is out of range" if torch.compiler.is_compiling() else f"index {index} is out of range"
    remedy = "drop the short rows first, or use a slice"
    flat.check_runs(
        depth, lengths > (index if index >= 0 else -index - 1), error=IndexError, cause=cause, remedy=remedy
    )
    offsets = flat.offsets[depth]
    below, values = _items(flat, depth, (offsets[:-1] if index >= 0 else offsets[1:]) + index)
    levels, names, dim = [*flat.levels[:depth], *below], flat.all_names(), flat.batch_dims + depth
    if not levels:
        return shaped(values, flat.batch_size)
    first = levels[0] if depth else shaped(levels[0], flat.batch_size)
    return Flat(values, [first, *levels[1:]], named(names[:dim] + names[dim + 1 :]))


def flipped(flat: Flat, depth: int) -> Flat:
    """Each run in reverse."""
    lengths, offsets = flat.levels[depth].flatten(), flat.offsets[depth]
    total = (*flat.levels, flat.values)[depth + 1].shape[0]
    picks = repeated(offsets[:-1] + offsets[1:] - 1, lengths, total) - torch.arange(total, device=lengths.device)
    return with_runs(flat, depth, lengths, _items(flat, depth, picks, whole=True))


def unsqueezed(flat: Flat, dim: int) -> Flat:
    """The same values with a new dim of size 1. Between two levels, that is a level whose lengths are all 1."""
    if dim >= flat.ndim:
        return flat.with_values(flat.values.unsqueeze(dim - flat.ndim + 1))
    depth, levels, names = dim - flat.batch_dims, flat.levels, flat.all_names()
    if depth <= 0:
        return Flat(flat.values, [levels[0].unsqueeze(dim), *levels[1:]], flat.names_for(flat.batch_dims + 1))
    ones = torch.ones_like(levels[depth])
    return Flat(flat.values, [*levels[:depth], ones, *levels[depth:]], named([*names[:dim], None, *names[dim:]]))
