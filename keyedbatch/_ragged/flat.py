"""`Flat`: values with a tensor of lengths per level, and the moves of whole rows among them."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from keyedbatch._private import is_eager, require
from keyedbatch._ragged.levels import merged, offsets_of, ranges, repeated
from keyedbatch._ragged.parse import promote
from keyedbatch._rules.dims import Names, Shape
from keyedbatch._rules.dtypes import take_any_dtype
from keyedbatch._rules.indices import row_numbers


# FSDP, DDP and Lightning look for tensors in dicts, lists and dataclasses, and nowhere else.
@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class Flat:
    """What a `Ragged` holds at one moment. Its lengths never change, so a reader that has one is safe from writers.

    The first level has the batch's shape, which is `()` for a single row. The others are flat.
    """

    __slots__ = ("_offsets", "levels", "names", "outdated", "values")
    values: Tensor
    levels: tuple[Tensor, ...]
    names: Names

    def __init__(self, values: Tensor, levels: Sequence[Tensor], names: Names = None) -> None:
        self.values, self.levels, self.names = values, tuple(levels), names
        self._offsets: tuple[Tensor, ...] | None = None  # A cache, so that taking a few rows does not cost all of them.
        self.outdated = False  # Set once a write has put another in its place, for views to see.

    @property
    def batch_size(self) -> torch.Size:
        return self.levels[0].shape

    @property
    def batch_dims(self) -> int:
        return self.levels[0].ndim

    @property
    def offsets(self) -> tuple[Tensor, ...]:
        if not is_eager():
            return tuple([offsets_of(level) for level in self.levels])
        if self._offsets is None:
            with torch.inference_mode(False):  # The cache may later serve autograd.
                self._offsets = tuple([offsets_of(level) for level in self.levels])
        return self._offsets

    def with_values(self, values: Tensor) -> "Flat":
        """The same structure on other values, following them to their device."""
        if values.device != self.values.device:
            return Flat(values, [level.to(values.device) for level in self.levels], self.names)
        result = Flat(values, self.levels, self.names)
        if is_eager():
            result._offsets = self._offsets
        return result

    def below(self, depth: int) -> "Flat":
        """The runs of the level at this depth, as rows."""
        if depth == 0:
            return self
        result = Flat(self.values, self.levels[depth:])
        if is_eager():
            result._offsets = self.offsets[depth:]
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

    def find(self, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        """The levels of the rows at these flat positions, and the positions of their values."""
        picks = rows.reshape(-1).to(self.values.device)
        levels = []
        for level, offsets in zip(self.levels, self.offsets):
            levels.append(level.reshape(-1).index_select(0, picks))
            picks = ranges(offsets.index_select(0, picks), levels[-1])
        levels[0] = levels[0].view(rows.shape)
        return levels, picks

    def take(self, rows: Tensor) -> "Flat":
        """A copy of the rows at these flat positions, arranged in the shape of `rows`."""
        levels, picks = self.find(rows)
        return Flat(take_any_dtype(lambda t: t.index_select(0, picks), self.values), levels, self.names_for(rows.ndim))

    def narrow(self, start: int, stop: int, shape: Shape) -> "Flat":
        """A view of some consecutive rows, arranged in `shape`."""
        levels = list(self.levels)
        if stop - start == levels[0].numel():
            start, stop = 0, self.values.shape[0]
        else:
            for number, offsets in enumerate(self.offsets):
                levels[number] = levels[number].flatten()[start:stop]
                start, stop = int(offsets[start]), int(offsets[stop])
        if levels[0].shape != shape:
            levels[0] = levels[0].reshape(shape)
        return Flat(self.values[start:stop], levels, self.names_for(len(shape)))

    def blank(self, size: Shape) -> "Flat":
        """Empty rows like ours, in another batch size."""
        levels = [level.new_zeros(0 if number else size) for number, level in enumerate(self.levels)]
        return Flat(self.values.new_zeros(0, *self.values.shape[1:]), levels, self.names_for(len(size)))

    def per_value(self, rows: Tensor) -> Tensor:
        """Repeat a tensor's rows, which broadcast to our batch, once for each of our values in them."""
        shape = self.batch_size
        features = rows.shape[len(shape) :]
        flat = rows.expand((*shape, *features)).reshape(self.levels[0].numel(), *features)
        return repeated(flat, merged(self.levels, self.offsets).reshape(-1), self.values.shape[0])

    def nests_like(self, other: "Flat") -> bool:
        """Whether both have the same lengths, however many of their levels count as batch dimensions."""
        return equal_levels(self.lowered(0).levels, other.lowered(0).levels)

    def check_lengths(self, other: "Flat") -> None:
        """Refuse an operand whose values do not pair with ours one to one."""
        message = "Ragged operands have different lengths; pad them, or use with_values()"
        if len(self.levels) != len(other.levels) or self.batch_size != other.batch_size:
            raise ValueError(message)
        for ours, theirs in zip(self.levels, other.levels):
            if ours is not theirs:
                if not torch.compiler.is_compiling() and ours.shape != theirs.shape:
                    raise ValueError(message)
                require((ours == theirs).all(), message)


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
