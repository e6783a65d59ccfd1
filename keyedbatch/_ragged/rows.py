"""Reading and writing a `Ragged` by index."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._ragged.build import read_rows
from keyedbatch._ragged.cuts import with_runs
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.indexing import Index, Picked, cut, inside_features, is_integer, split_index
from keyedbatch._ragged.operands import dense_rows, is_per_row, paired
from keyedbatch._ragged.places import Place
from keyedbatch._ragged.runs import keep, picks_of, take_values
from keyedbatch._ragged.sharing import Sharing
from keyedbatch._ragged.storage import Storage, ValuesWrite
from keyedbatch._rules.dtypes import cast, fill_value, signed
from keyedbatch._rules.indices import getter, makes_views, resolve_index, row_numbers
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

        Across rows, a level takes an int or a slice. The bounds of the slice may be tensors with a number for each
        row. A `Ragged` of bools keeps the values where it is True. An index that reaches a level or a feature of
        several rows gives a copy.

        >>> r = kb.Ragged([[1, 2, 3], [4]])
        >>> r[:, :2].tolist(), r[:, -1], r[r > 2].tolist()
        ([[1, 2], [4]], tensor([3, 4]), [[3], [4]])
        """
        if isinstance(index, Storage):
            return self._of(_filter(self._flat, index._flat))
        if not isinstance(index, tuple):
            return self._rows(index)
        if len(index) > len(self.batch_size) and is_integer(index[0]):
            row = self[int(index[0])]
            try:
                return row[index[1:]]
            except IndexError as error:
                raise self._with_our_row(error, index) from None
        parts = split_index(index, self._layout())
        if not (parts.levels or parts.features):
            return self._rows(parts.rows)
        if not parts.levels:
            return self._features(parts)
        picked = _picked(self._place_of(parts.rows)) if parts.rows else _all_of(self._flat)
        try:
            found = cut(picked, parts.levels)
        except IndexError as error:
            raise self._with_our_row(error, index) from None
        result = found.read()
        if isinstance(result, Tensor):
            return result[inside_features(result, len(found.size), parts.features)] if parts.features else result
        if parts.features:
            result = result.with_values(result.values[inside_features(result.values, 1, parts.features)])
        return self._settled(result)

    def _features(self, index: Index) -> Any:
        """A copy of some features. A view could reach our values only where the rows happen to be consecutive."""
        place = self._place_of(index.rows) if index.rows else None
        flat = self._flat if place is None else place.read(place.store.flat)
        values = flat.values[inside_features(flat.values, 1, index.features)]
        if makes_views(index.features):
            values = values.clone(memory_format=torch.contiguous_format)
        return self._settled(flat.with_values(values))

    def _with_our_row(self, error: IndexError, index: Any) -> IndexError:
        """If `error` is about a short run, one that names it among our rows, not those of a store or of one row."""
        flat = self._flat
        try:
            parts = split_index(index, flat)
            rows = getter(resolve_index(parts.rows, flat.batch_size)[0])(
                row_numbers(flat.batch_size, device=flat.values.device)
            )
        except IndexError:
            return error
        if parts.levels and makes_views(parts.levels):
            try:
                cut(Picked(flat, rows, None), parts.levels)
            except IndexError as ours:
                return ours
        return error

    def _rows(self, index: Any) -> Any:
        place = self._place_of(index)
        return self._viewing(place) if place.views else self._settled(place.read(place.store.flat))

    def _place_of(self, index: Any) -> Place:
        items = resolve_index(index, self.batch_size)[0]
        return self._place_at(items, batch_dims=len(self.batch_size), views=makes_views(items))

    def _rows_to_write(self, index: Index, *, with_grad: bool) -> tuple[Picked, Edit]:
        """The rows that `index` picks, and what must follow a write in place to the values of their source."""
        if not index.rows:
            flat = self._flat
            return _all_of(flat), self._plan_values_write(flat.values, with_grad=with_grad)
        place = self._place_of(index.rows)
        picked = _picked(place) if index.levels else _all_of(place.read(place.store.flat))
        if picked.rows is not None:
            place.check_writable(with_grad=with_grad)
        is_copy = picked.rows is None and place.span() is None
        return picked, ValuesWrite(place, picked.source.values, is_copy=is_copy, with_grad=with_grad)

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
            picked, finish = self._rows_to_write(parts, with_grad=with_grad)
            flat = picked.source
            if not torch.compiler.is_compiling():
                check_writable(flat.values, with_grad=with_grad)
            if mask is not None:
                _write_at(flat.values, _places_of(flat, mask._flat), (), value)
            elif parts.levels:
                try:
                    found = cut(picked, parts.levels)
                except IndexError as error:
                    raise self._with_our_row(error, index) from None
                _write_at(flat.values, found.places(), parts.features, value)
            else:
                _assign(flat, parts.features, value)
            finish.commit()


def _all_of(flat: Flat) -> Picked:
    return Picked(flat, None, flat.names)


def _picked(place: Place) -> Picked:
    whole = place.store.flat
    if place.positions.ndim > place.batch_dims:  # Some of its levels are batch dimensions of the store.
        return _all_of(place.read(whole))
    runs = whole.below(place.depth)
    return Picked(runs.with_values(runs.values.detach()) if place.detached else runs, place.positions, place.names)


def _check_mask(flat: Flat, mask: Flat) -> None:
    if mask.values.dtype is not torch.bool or mask.values.ndim != 1:
        raise IndexError(f"a Ragged index holds one bool for each value, found {mask.values.dtype} {mask.describe()}")
    flat.check_lengths(mask)


def _filter(flat: Flat, mask: Flat) -> Flat:
    _check_mask(flat, mask)
    values, counts = keep(flat.values, flat.offsets[-1], mask.values)
    return with_runs(flat, len(flat.levels) - 1, counts, ([], values))


def _places_of(flat: Flat, mask: Flat) -> Flat:
    """What `_filter` gives, with the position of each value in its place."""
    _check_mask(flat, mask)
    picks, counts = picks_of(mask.values, flat.offsets[-1])
    return with_runs(flat, len(flat.levels) - 1, counts, ([], picks))


def _write_at(values: Tensor, found: Flat | Tensor, features: tuple[Any, ...], value: Any) -> None:
    """Write to these features of the values whose positions `found` holds. The work is done on a copy of them."""
    places = found if isinstance(found, Tensor) else found.values
    part = take_values(values, places.flatten())
    if isinstance(found, Tensor):
        dense = part.view((*places.shape, *part.shape[1:]))
        dense[inside_features(dense, places.ndim, features)] = _as_values(value, part)
    else:
        _assign(found.with_values(part), features, value)
    signed(values).index_put_((places.flatten(),), signed(part))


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
