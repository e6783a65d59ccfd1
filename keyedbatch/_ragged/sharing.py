"""Views of the rows of a `Ragged`, and the plans that write to them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._private import is_eager, is_readable
from keyedbatch._ragged.build import read_rows
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.operands import dense_rows
from keyedbatch._ragged.places import Place, RowWrite
from keyedbatch._ragged.storage import Storage, ValuesWrite
from keyedbatch._rules.dtypes import fill_value, is_number
from keyedbatch._rules.indices import device_of, getter
from keyedbatch._sharing import Edit, Link, RowSource, link_to, locked


class OneRow(RowSource):
    """A single row of a store."""

    __slots__ = ("is_copy", "kind", "place")

    def __init__(self, kind: type[Storage], place: Place) -> None:
        place.keep_valid()
        self.kind, self.place, self.is_copy = kind, place, place.span() is None

    def row(self) -> Any:
        return self.kind._viewing(self.place)

    def plan_row(self, value: Any) -> Edit:
        return _plan_rows(self.place, value, 0)

    def plan_values_write(self, values: Tensor, *, with_grad: bool) -> Edit:
        """What must follow a write in place to the row's `values`."""
        return ValuesWrite(self.place, values, is_copy=self.is_copy, with_grad=with_grad)

    def watchers(self) -> set[weakref.ref[Link]]:
        store = self.place.store
        if store.watchers is None:
            store.watchers = set()
        return store.watchers


class _Fill(Edit):
    """One number for all values of some rows."""

    __slots__ = ("number", "place")

    def __init__(self, place: Place, number: Any) -> None:
        self.place, self.number = place, fill_value(number, place.store.flat.values.dtype)
        place.check_writable(with_grad=isinstance(self.number, Tensor) and self.number.requires_grad)

    def memory(self) -> list[Tensor]:
        return [self.place.store.flat.values]

    def stays_in_process(self) -> bool:
        return not self.place.store.in_shared_memory

    def commit(self) -> None:
        with locked():
            values = self.place.store.flat.values
            number = self.number if isinstance(self.number, Tensor) else values.new_full((), self.number)
            self.place.write_values(number)


def _as_rows(place: Place, rows: Any, batch_dims: int) -> Flat:
    """What is assigned to `place`, read as rows with `batch_dims` batch dimensions."""
    if isinstance(rows, (list, tuple, range, np.ndarray)):
        inner_dims = place.positions.ndim - place.batch_dims
        flat = read_rows(rows, place.store.flat.below(place.depth), batch_dims=batch_dims, inner_dims=inner_dims)
    elif isinstance(rows, Tensor) and rows.ndim > batch_dims:
        flat = dense_rows(rows, batch_dims, 1)
    elif isinstance(rows, Storage) and len(rows.batch_size) >= batch_dims:
        flat = rows._flat
    else:
        raise ValueError(f"expected a Ragged with {batch_dims} batch dimensions, found {type(rows).__name__}")
    return flat.lowered(batch_dims)


def _plan_rows(place: Place, rows: Any, batch_dims: int) -> Edit:
    return _Fill(place, rows) if is_number(rows) else RowWrite(place, _as_rows(place, rows, batch_dims))


class Sharing(Storage):
    __slots__ = ()

    def _moved(
        self, fn: Callable[[Tensor], Tensor], *, batch_dims: int, views: bool, device: torch.device | None = None
    ) -> Any:
        """Move the rows as `fn` moves the first `batch_dims` dimensions of a tensor. A view of one row is a `Link`."""
        whole = self._place(device)
        place = whole.at(fn(whole.positions), batch_dims=batch_dims, views=views)
        return self._shared(place) if views else self._settled(place.read(place.store.flat))

    def _has_own_rows(self, batch_dims: int) -> bool:
        """Whether row numbers in this many dimensions, on the host, are positions in our store."""
        first = self._store.flat.levels[0]
        return self._view is None and first.ndim == batch_dims and is_readable(first)

    def _pieces(self, fn: Callable[[Tensor], Sequence[Tensor]], *, batch_dims: int) -> list[Any]:
        """`_moved`, for a function that cuts a tensor into views."""
        whole = self._place()
        places = [whole.at(piece, batch_dims=batch_dims) for piece in fn(whole.positions)]
        if not (places and places[0].positions.ndim == 0 and self.ndim == 2 and self._view is None and is_eager()):
            return [self._shared(place) for place in places]
        with locked():  # Each piece is one run of the values, and one call cuts them all.
            flat = self._flat
            runs = flat.values.split_with_sizes(flat.levels[0].tolist())
            return [Link(OneRow(type(self), place), run) for place, run in zip(places, runs)]

    def _shared(self, place: Place) -> Any:
        return self._viewing(place) if place.batch_dims else link_to(OneRow(type(self), place))

    def _place_at(self, index: Any, *, batch_dims: int, views: bool) -> Place:
        whole = self._place(device_of(index))
        return whole.at(getter(index)(whole.positions), batch_dims=batch_dims, views=views)

    def _plan_rows(self, index: Any, rows: Any, *, batch_dims: int, rows_dims: int | None = None) -> Edit:
        """Check `self[index] = rows`, for a resolved index into our first `batch_dims` dimensions.

        `rows_dims` is the number of batch dimensions of `rows`, where it is known to differ from that of the index.
        """
        place = self._place_at(index, batch_dims=batch_dims, views=True)
        return _plan_rows(place, rows, place.batch_dims if rows_dims is None else rows_dims)

    def _as_one_row(self, rows: Any, *, rows_dims: int) -> Any:
        """What is assigned to all of us as a single row, without the `rows_dims` dimensions of size 1 around it."""
        if is_number(rows):
            return rows
        flat = _as_rows(self._place_at((), batch_dims=0, views=True), rows, rows_dims)
        return self._settled(flat.narrow(0, 1, ())) if flat.levels[0].numel() == 1 else None
