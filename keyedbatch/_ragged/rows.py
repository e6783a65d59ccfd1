"""Reading and writing a `Ragged` by index."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._ragged.build import read_rows
from keyedbatch._ragged.cuts import with_runs
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.indexing import Index, cut, inside_features, is_integer, split_index
from keyedbatch._ragged.operands import dense_rows, is_per_row, paired
from keyedbatch._ragged.places import Place
from keyedbatch._ragged.runs import keep, take_values
from keyedbatch._ragged.sharing import Sharing
from keyedbatch._ragged.storage import Storage, ValuesWrite
from keyedbatch._rules.dtypes import cast, fill_value, signed
from keyedbatch._rules.indices import makes_views, resolve_index
from keyedbatch._rules.writable import check_writable
from keyedbatch._sharing import Edit, locked


class Rows(Sharing):
    __slots__ = ()

    def __len__(self) -> int:
        return self.batch_size[0]

    def __bool__(self) -> bool:
        raise ValueError("the truth of a Ragged is ambiguous; use len(), any() or all()")

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Index as the list of rows would be: first the batch dimensions, then each level, then the features.

        Across rows, a level takes an int or a slice, and the result is a copy. The bounds of the slice may be tensors
        with a number for each row. A `Ragged` of bools keeps the values where it is True.

        >>> r = kb.Ragged([[1, 2, 3], [4]])
        >>> r[:, :2].tolist(), r[:, -1], r[r > 2].tolist()
        ([[1, 2], [4]], tensor([3, 4]), [[3], [4]])
        """
        if isinstance(index, Storage):
            return self._of(_filter(self._flat, index._flat))
        if not isinstance(index, tuple):
            return self._rows(index)
        if len(index) > len(self.batch_size) and is_integer(index[0]):
            return self[int(index[0])][index[1:]]
        parts = split_index(index, self._layout())
        if not (parts.levels or parts.features):
            return self._rows(parts.rows)
        if not parts.rows:
            return self._inside(self._flat, parts)
        place = self._place_of(parts.rows)
        return self._inside(place.read(place.store.flat), parts)

    def _rows(self, index: Any) -> Any:
        place = self._place_of(index)
        return self._viewing(place) if place.views else self._settled(place.read(place.store.flat))

    def _place_of(self, index: Any) -> Place:
        items = resolve_index(index, self.batch_size)[0]
        return self._place_at(items, batch_dims=len(self.batch_size), views=makes_views(items))

    def _rows_to_write(self, index: tuple[Any, ...], *, with_grad: bool) -> tuple[Flat, Edit]:
        """Some rows, and what must follow a write in place to their values."""
        if not index:
            flat = self._flat
            return flat, self._plan_values_write(flat.values, with_grad=with_grad)
        place = self._place_of(index)
        flat = place.read(place.store.flat)
        return flat, ValuesWrite(place, flat.values, is_copy=place.span() is None, with_grad=with_grad)

    def _inside(self, flat: Flat, index: Index) -> Any:
        """Apply the items for levels and features to the rows that the others have picked."""
        try:
            result = cut(flat, index.levels)
        except IndexError as error:
            if not index.rows:
                raise
            raise IndexError(f"among the rows that the index picks, {error}") from None
        if not index.features:
            return result if isinstance(result, Tensor) else self._settled(result)
        if isinstance(result, Tensor):
            return result[inside_features(result, result.ndim - flat.values.ndim + 1, index.features)]
        return self._settled(result.with_values(result.values[inside_features(result.values, 1, index.features)]))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Replace whole rows by others of any lengths, or write inside rows, which keeps their lengths.

        Changing lengths copies all the values.

        >>> r = kb.Ragged([[1, 2, 3], [4]])
        >>> r[1] = [5, 6]
        >>> r[:, -1] = 0
        >>> r.tolist()
        [[1, 2, 0], [5, 0]]
        """
        mask = index if isinstance(index, Storage) else None
        parts = Index((), (), ()) if mask is not None else split_index(index, self._layout())
        if mask is None and not (parts.levels or parts.features):
            size = self.batch_size
            self._plan_rows(resolve_index(parts.rows, size)[0], value, batch_dims=len(size)).commit()
            return
        with locked():
            value = value._flat if isinstance(value, Storage) else value
            with_grad = getattr(value.values if isinstance(value, Flat) else value, "requires_grad", False)
            flat, finish = self._rows_to_write(parts.rows, with_grad=with_grad)
            if not torch.compiler.is_compiling():
                check_writable(flat.values, with_grad=with_grad)
            _write_inside(flat, parts, None if mask is None else mask._flat, value)
            finish.commit()


def _filter(flat: Flat, mask: Flat) -> Flat:
    if mask.values.dtype is not torch.bool or mask.values.ndim != 1:
        raise IndexError(f"a Ragged index holds one bool for each value, found {mask.values.dtype} {mask.describe()}")
    flat.check_lengths(mask)
    values, counts = keep(flat.values, flat.offsets[-1], mask.values)
    return with_runs(flat, len(flat.levels) - 1, counts, ([], values))


def _write_inside(flat: Flat, index: Index, mask: Flat | None, value: Any) -> None:
    """Write to the values that the mask, or else the items for the levels, pick."""
    if mask is None and not index.levels:
        _assign(flat, index.features, value)
        return
    # The same index, applied to the values' numbers, tells where they are. The work is done on a copy of those values.
    numbered = flat.with_values(torch.arange(flat.values.shape[0], device=flat.values.device))
    found = cut(numbered, index.levels) if mask is None else _filter(numbered, mask)
    places = found if isinstance(found, Tensor) else found.values
    part = take_values(flat.values, places.flatten())
    if isinstance(found, Tensor):
        dense = part.view((*places.shape, *part.shape[1:]))
        dense[inside_features(dense, places.ndim, index.features)] = _as_values(value, part)
    else:
        _assign(found.with_values(part), index.features, value)
    signed(flat.values).index_put_((places.flatten(),), signed(part))


def _assign(flat: Flat, features: tuple[Any, ...], value: Any) -> None:
    """Write `value`, which broadcasts as an operand does or has the same lengths, to these features of all values."""
    index = inside_features(flat.values, 1, features)
    target = flat.with_values(flat.values[index])
    if isinstance(value, (list, tuple)):
        value = read_rows(value, target, batch_dims=target.batch_dims, inner_dims=0)
    elif isinstance(value, np.ndarray):
        value = torch.tensor(value, device=flat.values.device)
    if isinstance(value, Tensor) and value.ndim == target.rank and not is_per_row(target, value, len(target.levels)):
        value = dense_rows(value, target.batch_dims, len(target.levels))
    if isinstance(value, Flat):
        value = value.with_values(value.values.to(flat.values.device))
    flat.values[index] = _as_values(paired(target, value), flat.values)


def _as_values(value: Any, like: Tensor) -> Any:
    """A number or a tensor that can be written to `like` without loss."""
    if isinstance(value, Flat):
        raise ValueError(f"the index leaves no ragged level, so assign a tensor or a number; found {value.describe()}")
    if isinstance(value, (list, tuple, np.ndarray)):
        value = torch.tensor(np.array(value), device=like.device)
    return cast(value, like.dtype) if isinstance(value, Tensor) else fill_value(value, like.dtype)
