"""`Flat`: values with a tensor of lengths per level, and the moves of whole rows among them."""

import dataclasses
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from keyedbatch._private import is_eager, is_readable, require
from keyedbatch._ragged.levels import host_offsets, merged, offsets_of, ranges
from keyedbatch._ragged.parse import promote
from keyedbatch._ragged.runs import copy_runs, repeated
from keyedbatch._rules.dims import Dim, Dims, Names, Shape, as_int, resolve_dim
from keyedbatch._rules.indices import row_numbers
from keyedbatch._rules.integers import Array, Flags, Integers, as_tensor, pick
from keyedbatch._transfer import CPU, beside, is_capturing, move_all


# FSDP, DDP and Lightning look for tensors in dicts, lists and dataclasses, and nowhere else.
@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class Flat:
    """What a `Ragged` holds at one moment. Its lengths never change, so a reader that has one is safe from writers.

    The first level has the batch's shape, which is `()` for a single row. The others are flat. A `depth` counts
    levels, and a `dim` the dimensions of the padded form: batch dimensions, then levels, then features.
    """

    __slots__ = ("_arrays", "_host", "_offsets", "levels", "names", "outdated", "values")
    values: Tensor
    levels: tuple[Tensor, ...]
    names: Names

    def __init__(self, values: Tensor, levels: Sequence[Tensor], names: Names = None) -> None:
        self.values, self.levels, self.names = values, tuple(levels), names
        self._offsets: tuple[Tensor, ...] | None = None  # A cache, so that taking a few rows does not cost all of them.
        self._arrays: list[tuple[Array, Array]] | None = None  # A cache for `runs`.
        self._host: Flat | None = None  # A cache for `on_host`.
        self.outdated = False  # Set once a write has put another in its place, for views to see.

    @property
    def batch_size(self) -> torch.Size:
        return self.levels[0].shape

    @property
    def batch_dims(self) -> int:
        return self.levels[0].ndim

    @property
    def ndim(self) -> int:
        """The number of dims before the features."""
        return self.levels[0].ndim + len(self.levels)

    @property
    def rank(self) -> int:
        """The number of dims, features included."""
        return self.levels[0].ndim + len(self.levels) + self.values.ndim - 1

    def describe(self) -> str:
        """The padded shape, with `*` for each level."""
        sizes = [*map(str, self.batch_size), *"*" * len(self.levels)]
        parts = [size if name is None else f"{name}={size}" for name, size in zip(self.all_names(), sizes)]
        return f"[{', '.join([*parts, *map(str, self.values.shape[1:])])}]"

    def all_names(self) -> tuple[str | None, ...]:
        return self.names or (None,) * self.ndim

    def dim(self, dim: Dim, *, added: int = 0) -> int:
        """The position of a dim, among `added` more than we have."""
        rank = self.rank + added
        if type(dim) is int and -rank <= dim < rank:
            return operator.index(dim) % rank  # `index` pins a dim that Dynamo made symbolic.
        if not isinstance(dim, str) and not -rank <= as_int(dim) < rank:
            raise IndexError(
                f"dim {dim} is out of range for a Ragged {self.describe()}: expected {-rank} to {rank - 1}"
            )
        return resolve_dim(dim, rank, self.names)

    def dims(self, dims: Dims) -> list[int]:
        """The positions of one or more dims, in ascending order."""
        positions = sorted([self.dim(dim) for dim in (dims if isinstance(dims, (list, tuple)) else [dims])])  # type: ignore[arg-type]
        if len(set(positions)) != len(positions):
            raise ValueError(f"dims {dims} name a dimension twice; list each once")
        return positions

    @property
    def offsets(self) -> tuple[Tensor, ...]:
        if not is_eager() or (self._offsets is None and is_capturing(self.values.device)):
            return tuple([offsets_of(level) for level in self.levels])
        if self._offsets is None:
            with torch.inference_mode(False):  # The cache may later serve autograd.
                self._offsets = tuple([offsets_of(level) for level in self.levels])
        return self._offsets

    def runs(self, depth: int) -> tuple[Integers, Integers]:
        """The offsets and the lengths of a level, both flat, to be read only. They are arrays where they can be."""
        if not is_readable(self.levels[0]):
            return self.offsets[depth], self.levels[depth].flatten()
        if self._arrays is None:
            # These are copies, since an array would dangle once its tensor had moved to shared memory.
            levels = [level.numpy().flatten() for level in self.levels]
            self._arrays = [(host_offsets(lengths), lengths) for lengths in levels]
        return self._arrays[depth]

    def on_host(self) -> "Flat":
        """The same structure where Python can read it. A device is waited for once, and values stay behind."""
        if self.values.is_cpu or not is_eager():
            return self
        if self._host is None:
            self._host = self._outline(move_all(self.levels, CPU))
        return self._host

    def _outline(self, levels: Sequence[Tensor]) -> "Flat":
        return Flat(torch.empty((self.values.shape[0], 0), device=CPU), levels)

    def moved(self, values: Tensor, levels: Sequence[Tensor]) -> "Flat":
        """The same structure on copies of our tensors. Lengths that leave the host stay known there."""
        result = Flat(values, levels, self.names)
        if is_eager():
            # Pinned memory may be the target of a copy that is still on its way.
            can_read = self._host is None and self.values.is_cpu and not self.levels[0].is_pinned()
            result._host = self._outline([level.clone() for level in self.levels]) if can_read else self._host
        return result

    def with_values(self, values: Tensor) -> "Flat":
        """The same structure on other values, following them to their device."""
        if values.device != self.values.device:
            return self.moved(values, move_all(self.levels, values.device))
        result = Flat(values, self.levels, self.names)
        if is_eager():
            result._offsets, result._arrays, result._host = self._offsets, self._arrays, self._host
        return result

    def below(self, depth: int) -> "Flat":
        """The runs of the level at this depth, as rows."""
        if depth == 0:
            return self
        result = Flat(self.values, self.levels[depth:])
        if is_eager():
            self.runs(depth)  # This fills a cache here, where it lasts.
            result._offsets = self._offsets and self._offsets[depth:]
            result._arrays = self._arrays and self._arrays[depth:]
            result._host = None if self._host is None else self._host.below(depth)
        return result

    def lowered(self, batch_dims: int) -> "Flat":
        """The same data with fewer batch dimensions; the others become levels of equal lengths."""
        first = self.levels[0]
        if first.ndim == batch_dims:
            return self
        added = [first.new_full(first.shape[:dim], first.shape[dim]) for dim in range(batch_dims, first.ndim)]
        rest = [level.reshape(-1) for level in (*added[1:], first)]
        return Flat(self.values, [added[0], *rest, *self.levels[1:]], self.names)

    def raised(self, size: Shape) -> "Flat":
        """The same data with a batch shape that starts with `size`; levels of equal lengths can supply dimensions."""
        levels = self.levels
        while levels[0].ndim < len(size) and len(levels) > 1 and levels[0].shape == size[: levels[0].ndim]:
            length = size[levels[0].ndim]
            require((levels[0] == length).all(), "a Ragged is uneven within the batch dimensions; use fewer of them")
            levels = (levels[1].view(*levels[0].shape, length), *levels[2:])
        if levels[0].shape[: len(size)] != size:
            raise ValueError(f"expected rows of shape {tuple(size)}, found a Ragged with {tuple(levels[0].shape)}")
        return self if len(levels) == len(self.levels) else Flat(self.values, levels, self.names)

    def names_for(self, batch_dims: int) -> Names:
        return moved_level_names(self.names, self.batch_dims, batch_dims)

    def above(self, depth: int, values: Tensor) -> "Flat":
        """The levels before this depth, with one of `values` for each run of the level there."""
        return Flat(values, self.levels[:depth], named(self.all_names()[: self.batch_dims + depth]))

    def _descend(
        self, depth: int, starts: Integers, counts: Integers, *, whole: bool
    ) -> tuple[list[Tensor], Integers, Integers]:
        """Follow ranges of the items that the level at `depth` counts down to ranges of values, copying the levels."""
        levels = []
        for below in range(depth + 1, len(self.levels)):
            level, offsets = self.levels[below], self.runs(below)[0]
            levels.append(copy_runs(level, starts, counts, level.shape[0] if whole else None))
            starts, stops = pick(offsets, starts), pick(offsets, starts + counts)
            counts = stops - starts
        return levels, starts, counts

    def copy_items(
        self, depth: int, starts: Integers, counts: Integers, *, whole: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """The lower levels and the values of some ranges of the items that the level at `depth` counts.

        The ranges are of the type that `runs` gives. `whole` says that they hold each item once, so that the sizes of
        the results are known.
        """
        levels, starts, counts = self._descend(depth, starts, counts, whole=whole)
        return levels, copy_runs(self.values, starts, counts, self.values.shape[0] if whole else None)

    def _ranges_of(self, rows: Tensor) -> tuple[Integers, Integers]:
        offsets, lengths = self.runs(0)
        rows = beside(rows.flatten(), self.values)
        picks = rows if isinstance(lengths, Tensor) else rows.numpy()
        return pick(offsets, picks), pick(lengths, picks)

    def find(self, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        """The levels of the rows at these flat positions, and the positions of their values, beside `rows`."""
        source = self.on_host() if rows.is_cpu else self
        starts, lengths = source._ranges_of(rows)
        levels, starts, counts = source._descend(0, starts, lengths, whole=False)
        return [shaped(as_tensor(lengths), rows.shape), *levels], ranges(starts, counts)

    def take(self, rows: Tensor, *, whole: bool = False) -> "Flat":
        """A copy of the rows at these flat positions, arranged in the shape of `rows`. See `copy_items` for `whole`."""
        starts, lengths = self._ranges_of(rows)
        levels, values = self.copy_items(0, starts, lengths, whole=whole)
        return Flat(values, [shaped(as_tensor(lengths), rows.shape), *levels], self.names_for(rows.ndim))

    def narrow(self, start: int, stop: int, shape: Shape) -> "Flat":
        """A view of some consecutive rows, arranged in `shape`."""
        levels = list(self.levels)
        if stop - start == levels[0].numel():
            start, stop = 0, self.values.shape[0]
        else:
            host = self.on_host()
            for depth, level in enumerate(levels):
                levels[depth], offsets = level.flatten()[start:stop], host.runs(depth)[0]
                start, stop = int(offsets[start]), int(offsets[stop])
        if levels[0].shape != shape:
            levels[0] = levels[0].reshape(shape)
        return Flat(self.values[start:stop], levels, self.names_for(len(shape)))

    def blank(self, size: Shape) -> "Flat":
        """Empty rows like ours, in another batch size."""
        levels = [level.new_zeros(0 if number else size) for number, level in enumerate(self.levels)]
        return Flat(self.values.new_zeros(0, *self.values.shape[1:]), levels, self.names_for(len(size)))

    def counts(self) -> Tensor:
        """How many values each row has, as a flat tensor."""
        return (merged(self.levels, self.offsets) if len(self.levels) > 1 else self.levels[0]).flatten()

    def per_value(self, rows: Tensor) -> Tensor:
        """Repeat a tensor's rows, which broadcast to our batch, once for each of our values in them."""
        shape = self.batch_size
        features = rows.shape[len(shape) :]
        if len(shape) != 1 or rows.shape[0] != shape[0]:
            rows = rows.expand((*shape, *features)).reshape(self.levels[0].numel(), *features)
        return repeated(rows, self.counts(), self.values.shape[0])

    def nests_like(self, other: "Flat") -> bool:
        """Whether both have the same lengths, however many of their levels count as batch dimensions."""
        return equal_levels(self.lowered(0).levels, other.lowered(0).levels)

    def check_lengths(self, other: "Flat", *, depth: int | None = None) -> None:
        """Refuse an operand whose lengths are not ours: in all levels, or in those before `depth`."""
        cause, remedy = "Ragged operands have different lengths", "cut them alike, pad them, or use with_values()"
        if len(self.levels[:depth]) != len(other.levels[:depth]) or self.batch_size != other.batch_size:
            raise ValueError(f"{cause}: {self.describe()} and {other.describe()}; {remedy}")
        # Once a level is known to be equal, the next has equally many entries in both.
        for number, (ours, theirs) in enumerate(zip(self.levels[:depth], other.levels)):
            run = None if ours is theirs else first_failure(ours == theirs, f"{cause}; {remedy}")
            if run is not None:
                found = f"{self.describe_run(number, run)} in one and {int(theirs.flatten()[run])} in the other"
                raise ValueError(f"{cause}: {found}; {remedy}")

    def check_runs(self, depth: int, good: Flags, *, error: type[Exception], cause: str, remedy: str) -> None:
        """Raise unless each run of the level at `depth` is `good`, naming the first that is not."""
        run = first_failure(good, f"{cause}; {remedy}")
        if run is not None:
            raise error(f"{cause}: {self.describe_run(depth, run)}; {remedy}")

    def describe_run(self, depth: int, run: int) -> str:
        length, path = int(self.levels[depth].flatten()[run]), ""
        for offsets in reversed(self.offsets[:depth]):
            parent = int(torch.searchsorted(offsets, run, right=True)) - 1
            run, path = parent, f"[{run - int(offsets[parent])}]{path}"
        place = tuple(map(int, np.unravel_index(run, self.batch_size)))
        row = f"row {place[0] if len(place) == 1 else place}" if place else "the row"
        return f"item {path} of {row} has length {length}" if path else f"{row} has length {length}"


def first_failure(good: Flags, message: str) -> int | None:
    """The flat position of the first False. Compiled code cannot look, so it raises `message` when it runs."""
    if not isinstance(good, Tensor):
        return None if np.count_nonzero(good) == good.size else int(good.argmin())
    if torch.compiler.is_compiling():
        require(good.all(), message)
        return None
    return None if good.is_meta or good.all() else int(good.flatten().logical_not().nonzero()[0])


def shaped(flat: Tensor, size: Shape) -> Tensor:
    """Arrange a tensor's first dimension in this batch size."""
    return flat if len(size) == 1 else flat.view((*size, *flat.shape[1:]))


def named(names: Sequence[str | None]) -> Names:
    return tuple(names) if any([name is not None for name in names]) else None


def moved_level_names(names: Names, old: int, new: int) -> Names:
    """The names once `old` batch dimensions have become `new` ones. Only a lone one keeps its name."""
    if names is None or old == new == 1:
        return names
    return (None,) * new + names[old:]


def equal_levels(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    return len(ours) == len(theirs) and all([torch.equal(a, b.to(a.device)) for a, b in zip(ours, theirs)])


def end_to_end(levels: list[Tensor]) -> Tensor:
    return torch.cat([level.reshape(-1) for level in levels])


def join(parts: Sequence[Flat], join_first: Callable[[list[Tensor]], Tensor]) -> Flat:
    """The rows of `parts`, one part after another. `join_first` makes the first level from theirs."""
    depth = max([len(part.levels) for part in parts])
    for part in parts:
        # Rows that hold nothing cannot show how deep they are.
        if len(part.levels) != depth and part.values.shape[0]:
            raise ValueError(f"expected {depth} ragged levels in every operand, found {len(part.levels)}")
    levels = [join_first([part.levels[0] for part in parts])]
    for level in range(1, depth):
        levels.append(torch.cat([part.levels[level] for part in parts if level < len(part.levels)]))
    deepest = next(part for part in parts if len(part.levels) == depth)
    values = torch.cat(promote([part.values for part in parts], None))
    return Flat(values, levels, deepest.names_for(levels[0].ndim))


def draw(parts: Sequence[Flat], fn: Callable[[list[Tensor]], Tensor], device: torch.device | None = None) -> Flat:
    """Run `fn`, which picks rows from several tensors, on the rows of `parts`."""
    numbers, start = [], 0
    for part in parts:
        numbers.append(row_numbers(part.batch_size, start=start, device=device))
        start += part.levels[0].numel()
    rows = fn(numbers)
    return join(parts, end_to_end).take(rows)
