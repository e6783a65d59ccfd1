"""Split an index into a `Ragged` by the dims that it reaches, and apply the part that goes inside the rows."""

from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyedbatch._ragged.cuts import as_position, slice_runs, take_items
from keyedbatch._ragged.flat import Flat, first_failure, named, shaped
from keyedbatch._ragged.levels import ranges
from keyedbatch._ragged.runs import repeated, steps_in
from keyedbatch._rules.dims import Names
from keyedbatch._rules.indices import consumed, convert, makes_views, resolve_index
from keyedbatch._rules.integers import Integers, as_tensor, like, pick


class Index(NamedTuple):
    """The items of an index for the batch dimensions, the levels and the features. Each may be empty."""

    rows: tuple[Any, ...]
    levels: tuple[Any, ...]
    features: tuple[Any, ...]


def _is_full(item: Any) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def _trimmed(items: list[Any]) -> tuple[Any, ...]:
    while items and _is_full(items[-1]):
        items = items[:-1]
    return tuple(items)


def split_index(index: Any, flat: Flat) -> Index:
    items = [convert(item) for item in (index if isinstance(index, tuple) else (index,))]
    free = flat.rank - sum([consumed(item) for item in items])
    if free < 0:
        raise IndexError(f"too many indices for a Ragged {flat.describe()}: found {flat.rank - free}")
    if sum([isinstance(item, EllipsisType) for item in items]) > 1:
        raise IndexError("an index can hold only one '...'")
    parts: tuple[list[Any], list[Any], list[Any]] = [], [], []
    dim, batch_dims, ndim = 0, flat.batch_dims, flat.ndim
    for given in items:
        for item in [slice(None)] * free if isinstance(given, EllipsisType) else [given]:
            # A new dim just before the levels is a batch dimension, and one just after them is a feature.
            in_batch = dim + consumed(item) <= batch_dims
            parts[0 if in_batch else 1 if dim < ndim else 2].append(item)
            dim += consumed(item)
    rows, levels, features = parts
    if not makes_views((*rows, *levels)) and not makes_views(tuple(features)):
        raise IndexError("a Ragged cannot pair a tensor index of rows with one of features; index it in two steps")
    return Index(_trimmed(rows), _trimmed(levels), _trimmed(features))


def inside_features(values: Tensor, leading: int, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """The index that applies `items` after the first `leading` dimensions of `values`."""
    resolved, origin = resolve_index((*[slice(None)] * leading, *items), values.shape)
    if leading and origin[0] != 0:
        raise IndexError("tensor indices that a slice separates would move before the rows; index in two steps")
    return resolved


class Picked(NamedTuple):
    """Some rows, still among the others, so that cutting them costs no more than the result.

    Attributes:
        source: What holds them.
        rows: Their flat positions in `source`, in their batch shape. None stands for all rows.
        names: Their names.
    """

    source: Flat
    rows: Tensor | None
    names: Names


class Cut(NamedTuple):
    """Where the result of an index lies in `source`.

    Attributes:
        size: The result's batch size.
        levels: Its levels, down to the last that the index reaches, each as a flat tensor.
        depth: The depth of that level in `source`.
        starts: The positions of the picked items of that level, or with `counts`, those of ranges of them.
        whole: Whether all items are picked, so that the sizes of the results are known.
    """

    source: Flat
    size: tuple[int, ...]
    levels: list[Tensor]
    names: list[str | None]
    depth: int
    starts: Integers
    counts: Integers | None
    whole: bool

    def read(self) -> Flat | Tensor:
        """A copy of the items. If no level is left, that is a tensor."""
        if self.counts is None:
            return self._holding(*take_items(self.source, self.depth, as_tensor(self.starts)))
        return self._holding(*self.source.copy_items(self.depth, self.starts, self.counts, whole=self.whole))

    def places(self) -> Flat | Tensor:
        """What `read` gives, with the position of each value in its place."""
        picks = as_tensor(self.starts) if self.counts is None else ranges(self.starts, self.counts)
        if self.depth == len(self.source.levels) - 1:
            return self._holding([], picks)
        return self._holding(*self.source.below(self.depth + 1).find(picks))

    def _holding(self, below: list[Tensor], values: Tensor) -> Flat | Tensor:
        levels = [*self.levels, *below]
        if not levels:
            return shaped(values, self.size)
        return Flat(values, [shaped(levels[0], self.size), *levels[1:]], named(self.names))


def _of_runs(numbers: Integers, runs: Integers | None) -> Integers:
    return numbers if runs is None else pick(numbers, runs)


def _position_in(source: Flat, depth: int, runs: Integers | None, lengths: Integers, index: Any) -> int | Integers:
    """An int as a position from the start of each of these runs, which must all have it."""
    position = as_position(index)
    cause = "the index is out of range" if torch.compiler.is_compiling() else f"index {int(index)} is out of range"
    remedy = "drop the short rows first, or use a slice"
    short = first_failure(lengths > (position if position >= 0 else -position - 1), f"{cause}; {remedy}")
    if short is not None:
        raise IndexError(
            f"{cause}: {source.describe_run(depth, short if runs is None else int(runs[short]))}; {remedy}"
        )
    return position if position >= 0 else lengths + position


def cut(picked: Picked, items: tuple[Any, ...]) -> Cut:
    """Follow an item into each level in turn, from the outermost. Only lengths are read, and only of picked runs."""
    source, rows = picked.source, picked.rows
    size = tuple(source.batch_size if rows is None else rows.shape)
    runs = None if rows is None else like(rows.flatten(), source.runs(0)[1])
    old_names = list(picked.names or [None] * (len(size) + len(source.levels)))
    names, level_names = old_names[: len(size)], old_names[len(size) :]
    levels: list[Tensor] = []
    depth, items = 0, (*items, slice(None)) if items[-1] is None else items
    for number, item in enumerate(items):
        offsets, lengths = source.runs(depth)
        lengths = _of_runs(lengths, runs)
        if item is None:  # Before any level it is a batch dimension, and after one, a level whose lengths are all 1.
            size, levels = (size, [*levels, as_tensor(lengths * 0 + 1)]) if levels else ((*size, 1), levels)
            names.append(None)
            continue
        starts, counts = _of_runs(offsets[:-1], runs), None
        if isinstance(item, slice):
            first, *rest = *levels, as_tensor(lengths)
            so_far = Flat(source.values, [shaped(first, size), *rest])
            starts, counts, step = slice_runs(so_far, len(levels), item, starts)
            levels.append(as_tensor(counts))
            names.append(level_names[depth])
            if step != 1:
                steps = steps_in(counts).mul_(step)
                steps.add_(repeated(as_tensor(starts), levels[-1], steps.shape[0]))
                starts, counts = like(steps, offsets), None
        elif makes_views(item):
            starts = starts + _position_in(source, depth, runs, lengths, item)
        elif not (size or levels) and consumed(item) == 1:  # The items of a single run are rows in their turn.
            chosen = torch.arange(int(lengths[0]), device=source.values.device)[item]
            size, names, starts = tuple(chosen.shape), [None] * chosen.ndim, starts + like(chosen.flatten(), offsets)
        else:
            raise IndexError(
                "across rows, a ragged level takes an int or a slice. For a position per row use narrow(), and to "
                "filter use a Ragged mask"
            )
        whole = runs is None and _is_full(item)
        if number < len(items) - 1:
            depth += 1
            if not whole:
                runs = starts if counts is None else like(ranges(starts, counts), offsets)
    return Cut(source, size, levels, [*names, *level_names[depth + 1 :]], depth, starts, counts, whole)


def is_integer(item: Any) -> bool:
    return isinstance(item, (int, np.integer)) and not isinstance(item, bool)
