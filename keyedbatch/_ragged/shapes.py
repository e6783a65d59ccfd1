"""The methods of a `Ragged` that cut, join and number its items along any dim."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._ragged import joins
from keyedbatch._ragged.cuts import flipped, narrowed
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.levels import runs_of
from keyedbatch._ragged.operands import paired
from keyedbatch._ragged.rows import Rows
from keyedbatch._ragged.runs import steps_in
from keyedbatch._ragged.storage import Storage
from keyedbatch._rules.dims import Dim, Dims, as_int, split_sizes, spread
from keyedbatch._rules.dtypes import take_any_dtype
from keyedbatch._rules.errors import type_name
from keyedbatch._rules.indices import row_numbers
from keyedbatch._sharing import locked


def _parts(tensors: Sequence[Any]) -> list[Flat | Tensor]:
    if not (
        any([isinstance(part, Storage) for part in tensors])
        and all([isinstance(part, (Storage, Tensor)) for part in tensors])
    ):
        raise ValueError("expected one or more Ragged, and perhaps tensors; convert anything else with kb.Ragged")
    with locked():  # All operands must be read at one moment.
        return [part if isinstance(part, Tensor) else part._flat for part in tensors]


class Shapes(Rows):
    __slots__ = ()

    @classmethod
    def cat(cls, tensors: Sequence[Storage | Tensor], dim: Dim = 0) -> Self:
        """Concatenate along any dim. `torch.cat` and `kb.cat` do the same.

        Along a level or a feature, a tensor counts as rows of equal length. If it has size 1 in all dims before
        `dim`, all rows get it.

        >>> a, b = kb.Ragged([[1, 2], [3]]), kb.Ragged([[4], []])
        >>> torch.cat([a, b]).tolist(), torch.cat([a, b, torch.tensor([[0]])], 1).tolist()
        ([[1, 2], [3], [4], []], [[1, 2, 4, 0], [3, 0]])
        """
        return cls._of(joins.cat(_parts(tensors), dim))

    @classmethod
    def stack(cls, tensors: Sequence[Storage | Tensor], dim: Dim = 0) -> Self:
        """Stack along a new dim. `torch.stack` and `kb.stack` do the same.

        Up to the first level, that is a batch dimension. After the last, it is a feature.
        """
        return cls._of(joins.stack(_parts(tensors), dim))

    def narrow(self, dim: Dim, start: int | Tensor, length: int | Tensor) -> Self:
        """`length` items from `start` along `dim`, which every row must have.

        Along a level, either may be a tensor with a number for each row, and the result is a copy.

        >>> kb.Ragged([[1, 2, 3], [4, 5]]).narrow(1, torch.tensor([1, 0]), 2).tolist()
        [[2, 3], [4, 5]]
        """
        flat = self._flat
        position = flat.dim(dim)
        if flat.batch_dims <= position < flat.ndim:
            return self._of(narrowed(flat, position - flat.batch_dims, start, length))
        if getattr(start, "ndim", 0) or getattr(length, "ndim", 0):
            raise ValueError(f"dim {position} of a Ragged {flat.describe()} is not ragged, so it takes integers only")
        size, first, count = self._size_of(position), as_int(start), as_int(length)
        first = first + size if first < 0 else first
        if first < 0 or count < 0 or first + count > size:
            raise IndexError(f"start {start} and length {length} are out of range for dim {position}, of size {size}")
        return self._along(position, slice(first, first + count))  # type: ignore[no-any-return]

    def flip(self, *dim: Dims, dims: Dims | None = None) -> Self:
        """A copy with the order reversed along these dims.

        >>> kb.Ragged([[1, 2, 3], [4]]).flip(1).tolist()
        [[3, 2, 1], [4]]
        """
        flat = self._flat
        positions = flat.dims(spread(dim) if dims is None else dims)
        for position in positions:
            flat = _flip(flat, position)
        return self._of(flat if positions else flat.with_values(flat.values.clone()))

    def unsqueeze(self, dim: Dim) -> Self:
        """The index with `None` at `dim`. Among the levels or features, that is a copy."""
        return self._along(self._layout().dim(dim, added=1), None)  # type: ignore[no-any-return]

    def squeeze(self, dim: Dims | None = None) -> Any:
        """The index with 0 at these dims, or at all but the levels, where they have size 1. For features, a copy."""
        flat = self._layout()
        even = [*range(flat.batch_dims), *range(flat.ndim, flat.rank)]
        chosen = even if dim is None else [self._even_dim(position, "squeeze") for position in flat.dims(dim)]
        return self[tuple([0 if n in chosen and self._size_of(n) == 1 else slice(None) for n in range(flat.rank)])]

    def unbind(self, dim: Dim = 0) -> tuple[Any, ...]:
        """Each index along a batch dimension or a feature.

        >>> kb.Ragged([[1, 2], [3]]).unbind()
        (tensor([1, 2]), tensor([3]))
        """
        position = self._even_dim(dim, "unbind")
        return tuple([self._along(position, index) for index in range(self._size_of(position))])

    def split(self, split_size: int | Sequence[int] | Tensor, dim: Dim = 0) -> tuple[Self, ...]:
        """Slices of `split_size` each, or of the listed sizes, along a batch dimension or a feature."""
        position = self._even_dim(dim, "split")
        bounds = itertools.accumulate(split_sizes(split_size, self._size_of(position)), initial=0)
        return tuple([self._along(position, slice(start, stop)) for start, stop in itertools.pairwise(bounds)])

    def gather(self, dim: Dim, index: Storage) -> Self:
        """`torch.gather` along a feature, for each value. `index` has our lengths, and as many feature dimensions.

        >>> scores = kb.Ragged([torch.tensor([[1, 2], [3, 4]]), torch.tensor([[5, 6]])])
        >>> scores.gather(-1, kb.Ragged([[1, 0], [1]]).unsqueeze(-1)).squeeze(-1).tolist()
        [[2, 3], [6]]
        """
        if not isinstance(index, Storage):
            raise ValueError(f"the index is a Ragged of the same lengths, found {type_name(index)}; use with_values()")
        with locked():  # Both must be read at one moment.
            flat, picks = self._flat, index._flat
        position = flat.dim(dim)
        if position < flat.ndim or picks.ndim != flat.ndim:
            raise ValueError(
                f"gather goes along a feature, with an index of the same levels; found dim {dim} of {flat.describe()} "
                f"and {picks.describe()}. For rows use r[rows], and for a position in each row narrow()"
            )
        axis, places = position - flat.ndim + 1, paired(flat, picks)
        return self._of(flat.with_values(take_any_dtype(lambda t: t.gather(axis, places), flat.values)))

    def _along(self, position: int, item: Any) -> Any:
        return self[(*[slice(None)] * position, item)]

    def _size_of(self, position: int) -> int:
        """The size of a batch dimension or a feature."""
        flat = self._layout()
        return (*flat.batch_size, *[0] * len(flat.levels), *flat.values.shape[1:])[position]

    def _even_dim(self, dim: Dim, operation: str) -> int:
        flat = self._layout()
        position = flat.dim(dim)
        if flat.batch_dims <= position < flat.ndim:
            raise ValueError(
                f"dim {position} of a Ragged {flat.describe()} is ragged, so it has no size to {operation}; index it, "
                "as in r[:, 0] or r[:, :n]"
            )
        return position

    def positions(self, dim: Dim | None = None) -> Self:
        """For each value, its index along a level, which by default is the innermost. The result has no features.

        >>> kb.Ragged([[7, 8, 9], [7]]).positions().tolist()
        [[0, 1, 2], [0]]
        """
        flat = self._flat
        depth = (flat.ndim - 1 if dim is None else flat.dim(dim)) - flat.batch_dims
        if not 0 <= depth < len(flat.levels):
            raise ValueError(f"dim {dim} of a Ragged {flat.describe()} is not a ragged level; for rows, use row_ids()")
        steps = steps_in(flat.runs(depth)[1], (*flat.levels, flat.values)[depth + 1].shape[0])
        return self._of(flat.with_values(flat.below(depth + 1).per_value(steps) if flat.levels[depth + 1 :] else steps))

    def row_ids(self) -> Self:
        """For each value, the number of its row, with all batch dimensions counted as one. The result has no features.

        >>> kb.Ragged([[7, 8, 9], [], [7]]).row_ids().tolist()
        [[0, 0, 0], [], [2]]
        """
        flat = self._flat
        return self._of(flat.with_values(runs_of(flat.counts(), flat.values.shape[0])))


def _flip(flat: Flat, dim: int) -> Flat:
    if dim >= flat.ndim:
        return flat.with_values(take_any_dtype(lambda t: t.flip(dim - flat.ndim + 1), flat.values))
    if dim >= flat.batch_dims:
        return flipped(flat, dim - flat.batch_dims)
    taken = flat.take(torch.flip(row_numbers(flat.batch_size, device=flat.values.device), [dim]), whole=True)
    return Flat(taken.values, taken.levels, flat.names)
