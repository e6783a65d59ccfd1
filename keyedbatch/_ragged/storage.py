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

_BOTH_WRITTEN = (
    "the values of this view are a copy, since its rows are not consecutive, and both they and their source were "
    "written; the write to the copy is dropped. Write through the Ragged itself, as in r.mul_(2), or to a clone()"
)


def _alive() -> bool:
    """Stands in for a weak reference in compiled code, which cannot make one."""
    return True


class View:
    """The rows of a place, as last read. Consecutive rows are views of the store's values; others have to be copies.

    Either the store's values or the copy may be written as bare tensors, which only torch's version counters tell.
    """

    __slots__ = ("flat", "grad", "is_copy", "own_version", "place", "read_from", "source_version")

    def __init__(self, place: Place) -> None:
        place.keep_valid()
        self.place, self.grad = place, torch.is_grad_enabled()
        self._read()

    def _read(self) -> None:
        whole, is_copy = self.place.store.flat, self.place.span() is None
        counted = is_copy and is_eager()
        # The version comes first, so that a write by another thread during the read makes the result stale.
        self.source_version = version_of(whole.values) if counted else None
        if counted and torch.is_inference_mode_enabled():  # A copy made in that mode would have no counter.
            with torch.inference_mode(False), torch.no_grad():
                flat = self.place.read(whole)
        else:
            flat = self.place.read(whole)
        self.own_version = version_of(flat.values) if counted else None
        self.flat, self.is_copy, self.read_from = flat, is_copy, whole

    def adopt(self, values: Tensor, version: int | None) -> None:
        """Hold `values`, which another view read when they had this version, so that autograd finds what it knows."""
        self.flat = self.flat.with_values(values)
        self.own_version = version if self.is_copy else None

    def _source_was_written(self) -> bool:
        return self.read_from.outdated or self.source_version not in (None, version_of(self.read_from.values))

    def note_written(self) -> None:
        """Our values and the store's have just been made equal."""
        if self.is_copy and is_eager():
            self.read_from = self.place.store.flat
            self.source_version, self.own_version = version_of(self.read_from.values), version_of(self.flat.values)

    def flush(self) -> None:
        """Pass on what was written to a copy's values as a bare tensor."""
        if not (self.is_copy and is_eager()) or self.own_version in (None, version_of(self.flat.values)):
            return
        with locked():
            if self._source_was_written():
                self.own_version = None
                raise ValueError(_BOTH_WRITTEN)
            values = self.flat.values
            with torch.inference_mode(self.read_from.values.is_inference()), torch.no_grad():
                self.place.write_values(values)
            self.note_written()

    def _is_stale(self) -> bool:
        if not (self.is_copy and is_eager()):
            return self.read_from.outdated
        # No counter sees a write to an inference tensor, or one by another process.
        return self.source_version is None or self.place.store.in_shared_memory or self._source_was_written()

    def current(self) -> Flat:
        self.flush()
        if not self._is_stale():
            return self.flat
        with locked():
            whole, old = self.place.store.flat, self.flat
            if not self.is_copy and whole.values is self.read_from.values:  # The write went into the viewed memory.
                self.read_from = whole
                return old
            with modes_of(whole.values, grad=self.grad):
                self._read()
            if is_eager() and self.is_copy and old.values.requires_grad and old.values.is_leaf:
                self._keep_parameter(old.values)
            return self.flat

    def _keep_parameter(self, parameter: Tensor) -> None:
        """An optimiser may hold the old copy, so it takes the new values, if they have its shape."""
        new = self.flat.values
        if new.shape == parameter.shape:
            if not torch.equal(new, parameter):
                parameter.detach().copy_(new.detach())
            self.adopt(parameter, version_of(parameter))


class ValuesWrite(Edit):
    """Finishes a write in place to `values`, which hold the rows of `place` or a copy of them, as `view` may do."""

    __slots__ = ("is_copy", "place", "values", "view")

    def __init__(
        self, place: Place, values: Tensor, *, is_copy: bool, with_grad: bool, view: View | None = None
    ) -> None:
        if is_copy:
            place.check_writable(with_grad=with_grad)
        self.place, self.values, self.is_copy, self.view = place, values, is_copy, view

    def stays_in_process(self) -> bool:
        return not self.place.store.in_shared_memory

    def commit(self) -> None:
        if not self.is_copy:
            self.place.store.note_new_values()
            return
        self.place.write_values(self.values)
        if self.view is not None and is_eager():
            self.view.own_version = None  # The copy has been passed on, and is read anew when it is next needed.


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
        return self._layout().ndim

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

    def _map(self, fn: Callable[[Tensor], Tensor], *, lengths: Callable[[Tensor], Tensor] | None = None) -> Self:
        """A new `Ragged` of the same structure on `fn(values)`. Its lengths follow those, or go through `lengths`."""
        flat = self._flat
        if lengths is None:
            return self._of(flat.with_values(fn(flat.values)))
        return self._of(flat.moved(fn(flat.values), [lengths(level) for level in flat.levels]))

    def _hidden_tensors(self) -> list[Tensor]:
        """What reading our rows may use besides our values and lengths: the store's data, and the caches."""
        flats = self._flat, self._store.flat
        tensors = [tensor for flat in flats for tensor in (flat.values, *flat.levels, *(flat._offsets or ()))]
        return tensors if self._store.numbers is None else [*tensors, self._store.numbers]

    @classmethod
    def _holding(cls, place: Place, values: Tensor, version: int | None) -> Self:
        """A view of `place` whose values are these, which are the same memory as another view's."""
        result = object.__new__(cls)
        is_detached = place.store.flat.values.requires_grad and values.grad_fn is None
        view = View(place.outside_autograd() if is_detached and values is not place.store.flat.values else place)
        view.adopt(values, version)
        view.flush()
        result._store, result._view = place.store, view
        return result

    def _fit(self, size: Shape) -> Self:
        """A view with a batch shape that starts with `size`; levels of equal lengths can supply dimensions."""
        if self.batch_size[: len(size)] == size:
            return self
        raised = self._flat.raised(size)
        return self._viewing(self._place().raised(size)) if is_eager() else self._of(raised)

    def _is_copy(self) -> bool:
        """Whether we view rows that are not consecutive, so that our values are a copy."""
        return self._view is not None and self._view.is_copy

    def _plan_values_write(self, values: Tensor, *, with_grad: bool) -> Edit:
        """What must follow a write in place to `values`, which are ours, so that every sharer sees it."""
        return ValuesWrite(self._place(), values, is_copy=self._is_copy(), with_grad=with_grad, view=self._view)
