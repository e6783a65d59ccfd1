"""The state of a `Ragged`: a store, and for a view, which of its rows."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from keyedbatch._private import is_eager, is_exporting, version_of
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.places import Place, Store, modes_of
from keyedbatch._rules.dims import Names, Shape
from keyedbatch._sharing import Edit, locked


def _alive() -> bool:
    """Stands in for a weak reference in compiled code, which cannot make one."""
    return True


class View:
    """The rows of a place, as last read. Consecutive rows are views of the store's values; others have to be copies."""

    __slots__ = ("flat", "grad", "is_copy", "place", "read_from", "versions")

    def __init__(self, place: Place) -> None:
        place.keep_valid()
        self.place, self.grad = place, torch.is_grad_enabled()
        self._read()

    def _read(self) -> None:
        whole, is_copy = self.place.store.flat, self.place.span() is None
        # The version comes first, so that a write by another thread during the read makes the result stale.
        before = version_of(whole.values) if is_copy and is_eager() else None
        flat = self.place.read(whole)
        self.versions = (before, None if before is None else version_of(flat.values))
        self.flat, self.is_copy, self.read_from = flat, is_copy, whole

    def adopt(self, values: Tensor) -> None:
        """Hold `values`, which another view of these rows read, so that autograd finds the tensor that it knows."""
        self.flat = self.flat.with_values(values)
        self.versions = (self.versions[0], None if self.versions[1] is None else version_of(values))

    def _missed_a_write(self) -> bool:
        """Whether the store's values may have been written as bare tensors, which only torch's counter tells."""
        before = self.versions[0]
        return before is None or self.place.store.in_shared_memory or before != version_of(self.read_from.values)

    def flush(self) -> None:
        """Pass on what was written to a copy's values as a bare tensor."""
        if self.is_copy and is_eager() and self.versions[1] not in (None, version_of(self.flat.values)):
            with locked():
                if not self.read_from.outdated:
                    self.place.write_values(self.flat.values)

    def current(self) -> Flat:
        self.flush()
        if not (self.read_from.outdated or (self.is_copy and is_eager() and self._missed_a_write())):
            return self.flat
        with locked():
            whole = self.place.store.flat
            if not self.is_copy and whole.values is self.read_from.values:  # The write went into the viewed memory.
                self.read_from = whole
            else:
                with modes_of(whole.values, grad=self.grad):
                    self._read()
            return self.flat


class ValuesWrite(Edit):
    """Finishes a write in place to `values`, which hold the rows of `place` or a copy of them."""

    __slots__ = ("is_copy", "place", "values")

    def __init__(self, place: Place, values: Tensor, *, is_copy: bool, with_grad: bool) -> None:
        if is_copy:
            place.check_writable(with_grad=with_grad)
        self.place, self.values, self.is_copy = place, values, is_copy

    def commit(self) -> None:
        if self.is_copy:
            self.place.write_values(self.values)
        else:
            self.place.store.note_new_values()


class Storage:
    """What all of `Ragged`'s mixins stand on. Each operation reads `_flat` once, and so sees one moment."""

    __slots__ = ("_store", "_view")
    _store: Store
    _view: View | None

    @classmethod
    def _of_store(cls, store: Store) -> Self:
        result = object.__new__(cls)
        result._store, result._view = store, None
        return result

    @classmethod
    def _of(cls, flat: Flat) -> Self:
        return cls._of_store(Store(flat))

    @classmethod
    def _make(cls, values: Tensor, levels: Sequence[Tensor], names: Names = None) -> Self:
        return cls._of(Flat(values, levels, names))

    @classmethod
    def _settled(cls, flat: Flat) -> Any:
        """What users see of `flat`: a single row is a tensor, or has a level less."""
        if flat.batch_dims:
            return cls._of(flat)
        return cls._make(flat.values, flat.levels[1:], flat.names) if len(flat.levels) > 1 else flat.values

    @classmethod
    def _viewing(cls, place: Place) -> Any:
        """A view of the rows at `place`. A single row shares values only, so it cannot change its lengths."""
        if place.batch_dims and not is_exporting():
            result = object.__new__(cls)
            result._store, result._view = place.store, View(place)
            return result
        row = cls._settled(place.read(place.store.flat))
        if isinstance(row, Storage):
            row._store.row_of = _alive if is_dynamo_compiling() else weakref.ref(place.store)
        return row

    @property
    def _flat(self) -> Flat:
        return self._store.flat if self._view is None else self._view.current()

    @_flat.setter
    def _flat(self, flat: Flat) -> None:
        self._store, self._view = Store(flat), None

    def _place(self, device: torch.device | None = None) -> Place:
        """All our rows. `device` is where an operation needs their positions."""
        if self._view is None:
            return self._store.all_rows(device)
        self._view.flush()
        place = self._view.place
        if device is None or place.positions.device == device:
            return place
        return place.at(place.positions.to(device), batch_dims=place.batch_dims)

    def _layout(self) -> Flat:
        """Enough for what no write changes: the batch size, the levels' number and names, the dtype and the device."""
        return self._store.flat if self._view is None else self._view.flat

    @property
    def values(self) -> Tensor:
        """All values in order, of shape `(total, *features)`."""
        return self._flat.values

    @property
    def lengths(self) -> tuple[Tensor, ...]:
        """For each ragged level, the length of each of its runs."""
        return self._flat.levels

    @property
    def offsets(self) -> tuple[Tensor, ...]:
        """For each ragged level, where its runs start, followed by where the last one ends."""
        return self._flat.offsets

    @property
    def batch_size(self) -> torch.Size:
        """The shape that the rows are arranged in."""
        return self._layout().batch_size

    @property
    def ndim(self) -> int:
        """The number of levels: the batch dimensions and then the ragged ones. Features do not count."""
        flat = self._layout()
        return flat.batch_dims + len(flat.levels)

    @property
    def _names(self) -> Names:
        return self._layout().names

    @property
    def names(self) -> list[str | None]:
        """The name of each level."""
        return list(self._names or (None,) * self.ndim)

    @property
    def dtype(self) -> torch.dtype:
        return self._layout().values.dtype

    @property
    def device(self) -> torch.device:
        return self._layout().values.device

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Self:
        """A new `Ragged` of the same structure on `fn(values)`."""
        flat = self._flat
        return self._of(flat.with_values(fn(flat.values)))

    def _fit(self, size: Shape) -> Self:
        """A view with a batch shape that starts with `size`; levels of equal lengths can supply dimensions."""
        if self.batch_size[: len(size)] == size:
            return self
        raised = self._flat.raised(size)
        return self._viewing(self._place().raised(size)) if is_eager() else self._of(raised)

    def _plan_values_write(self, values: Tensor, *, with_grad: bool) -> Edit:
        """What must follow a write in place to `values`, which are ours, so that every sharer sees it."""
        is_copy = self._view is not None and self._view.is_copy
        return ValuesWrite(self._place(), values, is_copy=is_copy, with_grad=with_grad)
