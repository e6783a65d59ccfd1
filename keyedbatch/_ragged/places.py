"""Which rows of which data a `Ragged` stands for, and how they are read and written there.

A `Ragged` and all its views have one `Store`. A write that keeps lengths goes into the store's values, as for a
tensor. One that changes them has to build new values. Either way the store gets a new `Flat`, and views, which see
that their old one is outdated, read their rows again.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keyedbatch._private import is_eager, is_exporting
from keyedbatch._ragged.flat import Flat, draw, end_to_end, equal_levels, join, moved_level_names
from keyedbatch._rules.dims import Names, Shape, check_rows
from keyedbatch._rules.dtypes import cast, signed
from keyedbatch._rules.indices import cached_numbers, row_numbers
from keyedbatch._rules.writable import check_writable
from keyedbatch._sharing import OTHER_PROCESSES, SHARED_OUTSIDE_COMPILED_CODE, Edit, Link, locked, refresh_links
from keyedbatch._transfer import beside, move_all

_ONE_ROW = (
    "this is one row of a Ragged, so a write through it must keep its lengths; assign the whole row, as in "
    "r[i] = row, or write to a clone()"
)
_HOLDS_BATCH_DIMS = (
    "a container with more batch dimensions shares this Ragged, and these rows would change its batch size; write "
    "through that container, or to a clone()"
)


class Store:
    """The data that a `Ragged` and its views share. Most stores keep these defaults."""

    in_shared_memory: bool = False
    row_of: Callable[[], object] | None = None  # A weak reference to the store that its values are one row of.
    numbers: Tensor | None = None  # A cache of row numbers.
    watchers: set[weakref.ref[Link]] | None = None  # Links of single rows, which are views of the present values.
    # The places that count runs of an inner level as rows, and the greatest depth that any has had.
    inner_places: "weakref.WeakSet[Place] | None" = None
    deepest: int = 0

    def __init__(self, flat: Flat) -> None:
        self.flat = flat

    def replace(self, flat: Flat) -> None:
        old, self.flat = self.flat, flat
        old.outdated = True

    def note_new_values(self) -> None:
        """Tell views that the values were written in place."""
        self.replace(self.flat.with_values(self.flat.values))

    def is_watched(self) -> bool:
        return self.watchers is not None and len(self.watchers) > 0

    def share_memory(self) -> None:
        """Move all the data to shared memory, as a view of a tensor moves its whole storage."""
        for tensor in (self.flat.values, *self.flat.levels):
            tensor.share_memory_()
        self.in_shared_memory = True

    def check_resizable(self) -> None:
        if self.in_shared_memory:
            raise ValueError(OTHER_PROCESSES)
        if self.row_of is not None and self.row_of() is not None:
            raise ValueError(_ONE_ROW)

    def all_rows(self, device: torch.device | None = None) -> "Place":
        flat = self.flat
        if is_eager():
            numbers = self.numbers = cached_numbers(self.numbers, flat.batch_size, device)
        else:
            numbers = row_numbers(flat.batch_size, device=device)
        return Place(self, numbers, batch_dims=flat.batch_dims, names=flat.names)


class Place:
    """Some rows of a store.

    Attributes:
        positions: Their flat positions among the runs of the store's level at `depth`.
        batch_dims: How many dimensions of `positions` are batch dimensions. The others act as levels of equal lengths.
        views: Whether reading may give views of the store, which a copy must not.
        strided: Whether `positions` is a view of all row numbers, so that being contiguous means being consecutive.
        detached: Whether reads and writes stay outside autograd.
    """

    __slots__ = ("__weakref__", "batch_dims", "depth", "detached", "names", "positions", "store", "strided", "views")

    def __init__(
        self,
        store: Store,
        positions: Tensor,
        *,
        batch_dims: int,
        names: Names,
        depth: int = 0,
        views: bool = True,
        strided: bool = True,
        detached: bool = False,
    ) -> None:
        self.store, self.positions, self.batch_dims, self.names = store, positions, batch_dims, names
        self.depth, self.views, self.strided, self.detached = depth, views, strided and is_eager(), detached

    def at(self, positions: Tensor, *, batch_dims: int, views: bool = True) -> "Place":
        """Other rows, whose `positions` an operation made from ours by acting on our first `batch_dims` dimensions."""
        new_dims = positions.ndim - (self.positions.ndim - batch_dims)
        strided = views and self.strided and is_eager()
        return Place(
            self.store,
            positions,
            batch_dims=new_dims,
            names=moved_level_names(self.names, batch_dims, new_dims),
            depth=self.depth,
            views=views,
            strided=strided and positions.untyped_storage() is self.positions.untyped_storage(),
            detached=self.detached,
        )

    def options(self) -> dict[str, Any]:
        """The arguments, after the store, that make this place again."""
        return {
            "positions": self.positions,
            "batch_dims": self.batch_dims,
            "names": self.names,
            "depth": self.depth,
            "strided": self.strided,
            "detached": self.detached,
        }

    def outside_autograd(self) -> "Place":
        return Place(self.store, **{**self.options(), "detached": True})

    def raised(self, size: Shape) -> "Place":
        """The same data in this batch size, which the caller has found that its levels of equal lengths supply."""
        extra, options = len(size) - self.positions.ndim, self.options()
        options["batch_dims"] = len(size)
        if extra > 0:
            # Number the runs of the level that becomes the first, and take those that lie in our rows.
            levels = self.store.flat.levels[self.depth :]
            numbers = cached_numbers(None, levels[extra].shape, None)
            inner = self._rows_of(Flat(numbers, [level.cpu() for level in levels[:extra]])).values
            options |= {"positions": inner.view(size), "depth": self.depth + extra, "strided": self.span() is not None}
        return Place(self.store, **options)

    def keep_valid(self) -> None:
        """From now on, refuse the writes that would renumber the runs which our positions count."""
        if self.depth and not is_dynamo_compiling():
            with locked():
                if self.store.inner_places is None:
                    self.store.inner_places = weakref.WeakSet()
                self.store.inner_places.add(self)
                self.store.deepest = max(self.store.deepest, self.depth)

    def span(self) -> tuple[int, int] | None:
        """Where the rows start and stop, if they are consecutive, so that their values can be viewed."""
        positions = self.positions
        if not (self.views and is_eager() and positions.numel()):
            return None
        if self.strided and positions.is_contiguous():
            return int(positions.storage_offset()), int(positions.storage_offset()) + positions.numel()
        return (int(positions), int(positions) + 1) if positions.numel() == 1 else None

    def _rows_of(self, runs: Flat) -> Flat:
        span = self.span()
        return runs.take(self.positions) if span is None else runs.narrow(*span, self.positions.shape)

    def read(self, whole: Flat) -> Flat:
        """Our rows of `whole`, which the store holds or held."""
        rows = self._rows_of(whole.below(self.depth)).lowered(self.batch_dims)
        return Flat(rows.values.detach() if self.detached else rows.values, rows.levels, self.names)

    def is_same(self, other: "Place") -> bool:
        """Whether both are the same rows of one store."""
        alike = self.store is other.store and self.depth == other.depth
        return alike and torch.equal(self.positions, other.positions.to(self.positions.device))

    def check_writable(self, *, with_grad: bool) -> None:
        if torch.compiler.is_compiling():
            return
        values = self.store.flat.values
        check_writable(values.detach() if self.detached else values, with_grad=with_grad and not self.detached)
        check_writable(self.positions)  # Rows that are expanded would be written several times.

    def write_values(self, values: Tensor) -> None:
        """Overwrite the values of our rows."""
        runs, span = self.store.flat.below(self.depth), self.span()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.detached):
            if span is None:
                signed(runs.values)[beside(runs.find(self.positions)[1], runs.values)] = signed(values)
            else:
                runs.narrow(*span, self.positions.shape).values.copy_(values)
        self.store.note_new_values()

    def levels(self) -> list[Tensor]:
        """The present lengths of our rows, on the host."""
        runs, span = self.store.flat.on_host().below(self.depth), self.span()
        return runs.find(self.positions)[0] if span is None else list(runs.narrow(*span, self.positions.shape).levels)


class RowWrite(Edit):
    """New rows, of any lengths, for a place."""

    __slots__ = ("place", "rows")

    def __init__(self, place: Place, rows: Flat) -> None:
        if is_exporting():
            raise ValueError("an exported program cannot replace rows of a Ragged; return torch.where or scatter of it")
        self.place, self.rows = place, _fitted(rows, place)
        place.check_writable(with_grad=rows.values.requires_grad)
        self._check_new_lengths()

    def _keeps_lengths(self) -> bool:
        """Compiled code cannot look, so there every write counts as one that changes them."""
        return is_eager() and equal_levels(self.place.levels(), self.rows.on_host().levels)

    def _check_new_lengths(self) -> None:
        place, store = self.place, self.place.store
        if (store.in_shared_memory or store.row_of is not None) and not self._keeps_lengths():
            store.check_resizable()
        if is_dynamo_compiling() and store.is_watched():
            raise ValueError(SHARED_OUTSIDE_COMPILED_CODE)
        if store.deepest > place.depth:
            fixed = max([inner.depth for inner in store.inner_places or ()], default=0) - place.depth
            if fixed > 0 and not equal_levels(place.levels()[:fixed], self.rows.levels[:fixed]):
                raise ValueError(_HOLDS_BATCH_DIMS)

    def memory(self) -> list[Tensor]:
        return [self.place.store.flat.values]

    def strays(self) -> list[Tensor]:
        rows = self.rows
        return [] if rows.values.device == self.place.store.flat.values.device else [rows.values, *rows.levels]

    def receive(self, tensors: list[Tensor]) -> None:
        self.rows = self.rows.moved(tensors[0], tensors[1:])

    def target(self) -> object:
        return id(self.place.store)

    def contradicts(self, other: Any) -> bool:
        if not (isinstance(other, RowWrite) and self.place.is_same(other.place)):
            return False
        ours, theirs = self.rows, other.rows
        same_shape = equal_levels(ours.levels, theirs.levels) and ours.values.shape == theirs.values.shape
        others = beside(theirs.values, ours.values)
        return not (same_shape and torch.allclose(ours.values, others, 0, 0, equal_nan=True))

    def stays_in_process(self) -> bool:
        return not (self.place.store.in_shared_memory and self._keeps_lengths())

    def commit(self) -> None:
        # The plan holds no copy of the other rows, so what other threads have written since then stays.
        place, store = self.place, self.place.store
        if self.strays():  # No plan has moved them, as in a write to a bare Ragged.
            self.receive(move_all(self.strays(), store.flat.values.device))
        with locked():
            if not self._keeps_lengths():
                store.replace(self._rebuilt(store.flat))
                if store.is_watched():
                    refresh_links(store.watchers or set())
            elif self.rows.values.shape[0]:
                place.write_values(self.rows.values)

    def _rebuilt(self, whole: Flat) -> Flat:
        """`whole` with our rows in it. Its values take the place of the old ones, in autograd too."""
        old, rows, depth = whole.values, self.rows, self.place.depth
        recorded = torch.is_grad_enabled() and not self.place.detached
        with modes_of(old, grad=recorded or old.requires_grad):
            rows = rows if recorded else rows.with_values(rows.values.detach())
            runs = _spliced(whole.below(depth), self.place, rows)
            values = runs.values
            if not recorded and old.requires_grad and old.is_leaf:
                values = values.detach().requires_grad_()
        return Flat(values, [*whole.levels[:depth], *runs.levels], whole.names)


@contextlib.contextmanager
def modes_of(values: Tensor, *, grad: bool) -> Iterator[None]:
    """Make tensors that stand in for `values`, so are inference tensors only if those are."""
    if is_dynamo_compiling():
        yield
    else:
        with torch.inference_mode(values.is_inference()), torch.set_grad_enabled(grad and not values.is_inference()):
            yield


def _fitted(rows: Flat, place: Place) -> Flat:
    """A copy of `rows` with the shape, levels and dtype of the rows that they replace."""
    runs, shape = place.store.flat.below(place.depth), place.positions.shape
    size = shape[: place.batch_dims]
    if rows.batch_size != size:
        check_rows(rows.batch_size, size)
        rows = rows.take(row_numbers(rows.batch_size).expand(size))
    rows = rows.raised(shape)
    missing = len(runs.levels) - len(rows.levels)
    if missing < 0 or (missing > 0 and rows.values.shape[0]):  # Rows that hold nothing cannot show how deep they are.
        raise ValueError(f"expected rows with {len(runs.levels)} ragged levels, found {len(rows.levels)}")
    ours, theirs = runs.values.shape, rows.values.shape
    if ours[1:] != theirs[1:] and (0,) not in (ours, theirs):  # Nor can empty lists show their features.
        raise ValueError(f"expected values with features {tuple(ours[1:])}, found {tuple(theirs[1:])}")
    # The rows may be a view of something that is written first. Those on another device are copied by their move.
    values = cast(rows.values, runs.values.dtype)
    rows = rows.with_values(values.clone() if values.device == runs.values.device else values)
    if not missing:
        return rows
    return Flat(rows.values, [*rows.levels, *[rows.levels[0].new_zeros(0) for _ in range(missing)]])


def _spliced(runs: Flat, place: Place, rows: Flat) -> Flat:
    span, size, count = place.span(), runs.batch_size, runs.levels[0].numel()
    if span is None:
        return draw([runs, rows], _overwriting(place.positions), runs.values.device)
    start, stop = span
    parts = [runs.narrow(0, start, (start,)), rows, runs.narrow(stop, count, (count - stop,))]
    return join(parts, lambda levels: end_to_end(levels).view(size))


def _overwriting(positions: Tensor) -> Callable[[list[Tensor]], Tensor]:
    def overwrite(numbers: list[Tensor]) -> Tensor:
        old, new = numbers
        return old.reshape(-1).index_put((beside(positions.reshape(-1), old),), new.reshape(-1)).view(old.shape)

    return overwrite
