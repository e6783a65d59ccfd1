"""Reading, writing and joining the rows of a `Ragged`."""

from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._ragged.flat import draw, join
from keyedbatch._ragged.levels import pool
from keyedbatch._ragged.sharing import Sharing
from keyedbatch._ragged.storage import Storage
from keyedbatch._rules.dims import Dim, resolve_dim
from keyedbatch._rules.dtypes import cast, fill_value
from keyedbatch._rules.indices import makes_views, resolve_index
from keyedbatch._sharing import locked


class Rows(Sharing):
    __slots__ = ()

    def __len__(self) -> int:
        return self.batch_size[0]

    def __bool__(self) -> bool:
        raise ValueError("the truth of a Ragged is ambiguous; use len(), or values.any() or values.all()")

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Pick rows as from a tensor of shape `batch_size`. Integers can go on into the row that they pick.

        `r[..., i]` indexes the features, and a `Ragged` of bools keeps the values where it is True.

        >>> boxes = kb.Ragged([torch.tensor([[0, 4], [1, 9]]), torch.tensor([[2, 3]])])
        >>> boxes[boxes[..., 1] - boxes[..., 0] > 3].tolist()
        [[[0, 4], [1, 9]], []]
        """
        if isinstance(index, Storage):
            return self._filtered(index)
        features = self._feature_index(index)
        if features is not None:
            return self._map(lambda values: values[features])
        if isinstance(index, tuple) and len(index) > len(self.batch_size) and isinstance(index[0], (int, np.integer)):
            return self[int(index[0])][index[1:]]
        items = self._resolve(index)
        views = makes_views(items)
        place = self._place_at(items, batch_dims=len(self.batch_size), views=views)
        return self._viewing(place) if views else self._settled(place.read(place.store.flat))

    def _resolve(self, index: Any) -> tuple[Any, ...]:
        items, size = index if isinstance(index, tuple) else (index,), self.batch_size
        if sum([isinstance(item, (int, slice)) and not isinstance(item, bool) for item in items]) > len(size):
            raise IndexError("the ragged levels cannot be indexed across rows; index padded(), or use a Ragged mask")
        return resolve_index(items, size)[0]

    def _feature_index(self, index: Any) -> tuple[Any, ...] | None:
        """The index into `values`, if this one is `...` followed by more."""
        if not (isinstance(index, tuple) and len(index) > 1 and isinstance(index[0], EllipsisType)):
            return None
        features = self.values.shape[1:]
        try:
            return (slice(None), *resolve_index(index, features)[0])
        except IndexError:
            raise IndexError(f"after '...', a Ragged is indexed in its features, {tuple(features)}") from None

    def _filtered(self, mask: Storage) -> Self:
        flat, kept = self._flat, mask._flat
        if kept.values.dtype is not torch.bool or kept.values.ndim != 1:
            raise IndexError(f"a Ragged index holds one bool for each value, found {mask!r}")
        flat.check_lengths(kept)
        lengths = pool(kept.values, flat.levels[-1], "sum")
        return self._make(flat.values[kept.values], [*flat.levels[:-1], lengths], flat.names)

    def __setitem__(self, index: Any, rows: Any) -> None:
        """Replace rows by others, or fill them with a number. Changing their lengths copies all the values."""
        features = self._feature_index(index)
        if features is None:
            self._plan_rows(self._resolve(index), rows, batch_dims=len(self.batch_size)).commit()
            return
        value = self[index]._operand(rows)
        value = cast(value, self.dtype) if isinstance(value, Tensor) else fill_value(value, self.dtype)
        with locked():
            values = self.values
            finish = self._plan_values_write(values, with_grad=isinstance(value, Tensor) and value.requires_grad)
            values[features] = value
            finish.commit()

    def _operand(self, operand: Any) -> Any:
        """Another `Ragged` pairs with us value by value, and a tensor broadcasts against the features."""
        ours = self._flat
        if isinstance(operand, Storage):
            theirs = operand._flat
            batch_dims = min(ours.batch_dims, theirs.batch_dims)
            ours.lowered(batch_dims).check_lengths(theirs.lowered(batch_dims))
            if theirs.values.ndim == ours.values.ndim:
                return theirs.values
            raise ValueError("Ragged operands need equally many feature dimensions; add some with with_values()")
        if isinstance(operand, np.ndarray):
            operand = torch.tensor(operand)
        if isinstance(operand, Tensor) and operand.ndim >= ours.values.ndim:
            raise ValueError(
                f"a tensor broadcasts against a Ragged's features, {tuple(ours.values.shape[1:])}, but has shape "
                f"{tuple(operand.shape)}; compute on values and use with_values()"
            )
        return operand

    @classmethod
    def cat(cls, tensors: Sequence[Storage], dim: Dim = 0) -> Self:
        """Concatenate along a batch dimension. `torch.cat` and `kb.cat` do the same.

        >>> torch.cat([kb.Ragged([[1, 2]]), kb.Ragged([[3], []])]).tolist()
        [[1, 2], [3], []]
        """
        return cls._concatenate(tensors, torch.cat, dim, added=0)

    @classmethod
    def stack(cls, tensors: Sequence[Storage], dim: Dim = 0) -> Self:
        """Stack along a new batch dimension. `torch.stack` and `kb.stack` do the same."""
        return cls._concatenate(tensors, torch.stack, dim, added=1)

    @classmethod
    def _concatenate(cls, parts: Sequence[Storage], fn: Callable[..., Tensor], dim: Dim, *, added: int) -> Self:
        if not parts or not all([isinstance(part, Storage) for part in parts]):
            raise ValueError("expected one or more Ragged and nothing else; convert the others with kb.Ragged")
        flats = [part._flat for part in parts]
        batch_dims, names = min([flat.batch_dims for flat in flats]), flats[0].names
        position = resolve_dim(dim, batch_dims + added, names and names[:batch_dims])
        flats = [flat.lowered(batch_dims) for flat in flats]
        return cls._of(join(flats, fn) if position == 0 else draw(flats, lambda numbers: fn(numbers, position)))
