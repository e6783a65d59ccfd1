"""Rows in tables and logs: how they are added, rewritten and given room. This store is in memory or on a device.

Rows are numbered for ever by a serial. A row is written where no reader looks, and appears when `end` passes it, which
is one write of one word. For that, a ring has more slots than its capacity, and a row stays intact for a while after
it has been evicted. Only `_make_room` lets such rows be overwritten, and it first waits for those who are reading.
"""

import contextlib
import os
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyedbatch._buffer.arrays import Array, HostArray, Numbers, copy_ring, laps, new_array
from keyedbatch._buffer.layout import Layout, Spec, plain_spec
from keyedbatch._buffer.settings import Settings

END, FLOOR = 0, 1  # Places in the state: the next row's serial, and the serial below which no row counts.
NEVER = 1 << 62  # More rows than any store will see.
SMALLEST_BYTES = 1 << 16  # No log is smaller, so that a small ring seldom has to make room.
WRITE_BYTES = 1 << 22  # Records are put together about this many bytes at a time.

SPAN = struct.Struct("qq")


class Run(NamedTuple):
    """What some rows add to one log: entries end to end, and how many of them each row has."""

    entries: Tensor
    counts: Numbers


class Block(NamedTuple):
    """Checked rows, as bytes: the fields of each table, and a run for each log, in the layout's order."""

    rows: int
    tables: list[list[Tensor]]
    runs: list[Run]


class Patch(NamedTuple):
    """New bytes for one field of some rows."""

    table: str
    offset: int
    parts: Tensor


class Log:
    """A ring of entries, and a table of each row's span in it: a position that counts on for ever, and a length."""

    __slots__ = ("head", "limit", "ring", "spans")

    def __init__(self, ring: Array, spans: Array) -> None:
        self.ring, self.spans = ring, spans
        self.head = 0  # The position of the next run.
        self.limit = 0  # Entries before this position can be written without harm to any reader.

    def span(self, slot: int) -> tuple[int, int]:
        return SPAN.unpack_from(on_host(self.spans).memory, slot * SPAN.size)

    def spans_at(self, places: Numbers) -> tuple[Numbers, Numbers]:
        spans = on_host(self.spans).data.take(places, 0, mode="wrap").view(np.int64)
        return spans[:, 0], spans[:, 1].copy()

    def put(self, slot: int, data: bytes) -> None:
        ring, head = self.ring, self.head
        count = len(data) // ring.width
        if count:
            for place, before, some in laps(head, count, ring.size):
                ring.put(place, data[before * ring.width : (before + some) * ring.width])
        self.spans.put(slot, SPAN.pack(head, count))
        self.head = head + count

    def write(self, serial: int, slots: int, run: Run) -> None:
        if len(run.entries):
            self.ring.write(self.head, run.entries)
        spans = np.stack([self.head + run.counts.cumsum() - run.counts, run.counts], 1)
        self.spans.write(serial % slots, torch.from_numpy(spans.view(np.uint8)))
        self.head += len(run.entries)


def on_host(array: Array) -> HostArray:
    """An array whose spec is `on_host`, or that is on disk."""
    return array  # type: ignore[return-value]


def spans_spec(log: Spec) -> Spec:
    return plain_spec(f"{log.name}.spans", torch.int64, (2,), on_host=True)


def spare_slots(capacity: int, layout: Layout) -> int:
    """How many rows can be appended between two waits for readers: 3% of the ring, and more in a small one."""
    row_bytes = sum([spec.width for spec in layout.tables])
    return max(capacity // 32, min(256, (1 << 20) // (row_bytes + 1)), 1)


class Store:
    """Every method but `turn` and `reading` expects its caller to hold `lock`."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.lock = threading.RLock()  # A signal handler may call `flush` in the middle of an append.
        self._queue = threading.RLock()
        self.state: Any = [0, 0]
        self.layout: Layout | None = None
        self.slots = NEVER  # The row with a serial is at that serial modulo this.
        self.tables: dict[str, Array] = {}
        self.logs: dict[str, Log] = {}
        self.limit = 0  # Rows before this serial can be written without harm to any reader.
        self.is_closed = False
        with _forking:
            _stores.add(self)

    def bounds(self) -> tuple[int, int]:
        """The serial of the oldest row, and the one after the newest."""
        end = self.state[END]
        return max(end - (self.settings.capacity or NEVER), self.state[FLOOR]), end

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """The lock, once its holder is done. A busy thread would otherwise take it again before another has woken."""
        with self._queue, self.lock:
            return self.lock

    def reading(self) -> contextlib.AbstractContextManager[Any]:
        """While this is held, the rows that `bounds` gives stay as they are."""
        return self.turn()

    def check_open(self) -> None:
        if self.is_closed:
            raise ValueError("this Buffer is closed; one with a path can be opened again with kb.Buffer.open")

    def check_writable(self) -> None:
        self.check_open()

    def append(self, entries: list[bytes], runs: list[bytes]) -> None:
        """Add a row, given as an entry for each table and a run for each log."""
        serial = self.state[END]
        if serial >= self.limit or (runs and not self._fit(runs)):
            self._make_room(1, [len(run) // log.ring.width for run, log in zip(runs, self.logs.values())])
        slot = serial % self.slots
        for table, entry in zip(self.tables.values(), entries):
            table.put(slot, entry)
        if runs:
            for log, run in zip(self.logs.values(), runs):
                log.put(slot, run)
        self._commit_row(serial, entries, runs)

    def _fit(self, runs: list[bytes]) -> bool:
        for log, run in zip(self.logs.values(), runs):  # noqa: SIM110 (a generator would triple the cost)
            if log.head + len(run) // log.ring.width > log.limit:
                return False
        return True

    def extend(self, layout: Layout, block: Block) -> None:
        """Add rows, a few at a time. Room for all of them comes first, so that a lack of it changes nothing."""
        left = [len(run.entries) for run in block.runs]
        if layout is not self.layout:
            self._adopt(layout, block.rows, left)
        at_once = max(WRITE_BYTES // (1 + sum([spec.width for spec in layout.tables])), 1)
        done = 0
        while done < block.rows:
            serial, logs = self.state[END], self.logs.values()
            if serial + block.rows - done > self.limit or any([log.head + n > log.limit for log, n in zip(logs, left)]):
                self._make_room(block.rows - done, left)
            rows = slice(done, min(block.rows, done + self.limit - serial, done + at_once))
            for table, fields in zip(self.tables.values(), block.tables):
                table.write(serial % self.slots, _side_by_side([field[rows] for field in fields], table))
            for number, (log, run) in enumerate(zip(logs, block.runs)):
                start, count = len(run.entries) - left[number], int(run.counts[rows].sum())
                log.write(serial, self.slots, Run(run.entries[start : start + count], run.counts[rows]))
                left[number] -= count
            self._commit_rows(serial, serial + rows.stop - done)
            done = rows.stop

    def rewrite(self, serials: Numbers, patches: list[Patch]) -> None:
        """Change fields of distinct rows."""
        try:
            self._apply(serials, patches)
        except BaseException:  # A KeyboardInterrupt must not leave some fields old and others new.
            self._apply(serials, patches)
            raise

    def _apply(self, serials: Numbers, patches: list[Patch]) -> None:
        places = serials % self.slots
        for patch in patches:
            self._table(patch.table).patch(places, patch.offset, patch.parts)

    def _table(self, name: str) -> Array:
        return self.tables[name]

    def _adopt(self, layout: Layout, rows: int, counts: list[int]) -> None:
        """Change to a layout that has all the arrays of the present one, if there is room for the rows that need it."""
        before = self.layout, self.slots, self.tables, self.logs
        try:
            if self.layout is None and self.settings.capacity is not None:
                self.slots = min(self.settings.capacity + spare_slots(self.settings.capacity, layout), NEVER)
            self.tables = {spec.name: self.tables.get(spec.name) or self._create(spec) for spec in layout.tables}
            self.logs = {
                spec.name: self.logs.get(spec.name) or Log(self._create(spec), self._create(spans_spec(spec)))
                for spec in layout.logs
            }
            self.layout = layout
            self._make_room(rows, counts)
            self._publish(layout)
        except BaseException:
            (self.layout, self.slots, self.tables, self.logs), self.limit = before, 0
            raise

    def _make_room(self, rows: int, counts: Sequence[int]) -> None:
        """Make every array large enough for `rows` more, with `counts` entries in the logs, and move the limits."""
        self.check_writable()
        first, end = self.bounds()
        self.limit = 0
        with self._without_readers(first):
            needed = min(end + rows, self.slots)
            for name, table in self.tables.items():
                self.tables[name] = self._grown(table, needed, self.slots)
            for log, count in zip(self.logs.values(), counts):
                log.spans = self._grown(log.spans, needed, self.slots)
                self._fit_log(log, log.span(first % self.slots)[0] if first < end else log.head, count)
            sizes = self._grow_others(needed) + [table.size for table in self.tables.values()]
            sizes += [log.spans.size for log in self.logs.values()]
        self.limit = min([first + self.slots, *[size for size in sizes if size < self.slots]])

    def _fit_log(self, log: Log, tail: int, count: int) -> None:
        """`tail` is the position of the oldest row's run."""
        ring, needed = log.ring, log.head - tail + count
        smallest = -(-SMALLEST_BYTES // ring.width)
        if tail == 0:  # It has never wrapped, so positions mean the same in a longer ring.
            log.ring = self._grown(ring, needed, NEVER)
        elif needed + needed // 8 > ring.size or ring.size > 4 * max(needed, smallest):
            try:
                log.ring = self._moved(ring, max(needed + needed // 2, smallest), tail, log.head)
            except OSError:
                if needed > ring.size:
                    raise
        log.limit = tail + log.ring.size

    def flush(self) -> None:
        self.check_open()

    def close(self) -> None:
        self.is_closed, self.limit, self.layout, self.tables, self.logs = True, 0, None, {}, {}

    # A store on disk replaces the methods below.

    def _create(self, spec: Spec) -> Array:
        return new_array(spec, 0, self.device)

    def _grown(self, array: Array, needed: int, most: int) -> Array:
        """An array of at least `needed` entries that starts with those of `array`."""
        if needed <= array.size:
            return array
        # The old array lives while it is copied. A ring's last step comes early, so that its peak is near its size.
        size = max(needed, 2 * array.size, SMALLEST_BYTES // array.width)
        return self._moved(array, most if 4 * size > most else size, 0, array.size)

    def _moved(self, array: Array, size: int, start: int, stop: int) -> Array:
        """A ring of another size, with the entries at the positions from `start` to `stop`."""
        moved = new_array(array.spec, size, self.device)
        copy_ring(array, moved, start, stop)
        return moved

    def _grow_others(self, needed: int) -> list[int]:
        """Grow any further tables, and give their sizes."""
        return []

    @contextlib.contextmanager
    def _without_readers(self, first: int) -> Iterator[None]:
        """Arrays may be replaced while this is held, and afterwards rows before the serial `first` overwritten."""
        yield

    def _publish(self, layout: Layout) -> None:
        """Tell readers of a new layout."""

    def _commit_row(self, serial: int, entries: list[bytes], runs: list[bytes]) -> None:
        self.state[END] = serial + 1

    def _commit_rows(self, start: int, stop: int) -> None:
        self.state[END] = stop

    def after_fork(self) -> None:
        """Called in the child, which has its own copy of a store in memory."""
        self._queue = threading.RLock()  # A thread that was waiting in it does not exist here.


def _side_by_side(fields: list[Tensor], table: Array) -> Tensor:
    """Fields that are on one device are joined there, so that they travel in one copy."""
    if len({field.device for field in fields}) > 1:
        fields = [field.to(table.tensor.device) for field in fields]
    return fields[0] if len(fields) == 1 else torch.cat(fields, 1)


# A fork waits for every store's lock, since the child would otherwise inherit another thread's half-made change.
_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_held: list[Store] = []
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    for store in list(_stores):
        store.lock.acquire()
        _held.append(store)


def _after_fork() -> None:
    while _held:
        _held.pop().lock.release()
    _forking.release()


def _in_child() -> None:
    for store in _held:
        store.after_fork()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
