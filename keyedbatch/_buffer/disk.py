"""A store in a folder of mapped files, with one writer and any number of readers.

What a process writes to a shared mapping outlives the process, so a kill loses no row that `end` has passed. A power
cut may lose any page that was not flushed. Rows before `flushed` need no proof, and the others have checks.
"""

import contextlib
import json
import os
import platform
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from keyedbatch._buffer import journal, npy
from keyedbatch._buffer.arrays import Array, HostArray, Numbers, as_entries, copy_ring
from keyedbatch._buffer.checks import CHECKS, MASK, checks_of, surviving, table_terms, witness
from keyedbatch._buffer.folder import DESCRIPTION, Folder, new_folder
from keyedbatch._buffer.layout import Description, Layout, Spec, plain_spec
from keyedbatch._buffer.settings import Settings, described_settings
from keyedbatch._buffer.store import (
    END,
    FLOOR,
    NEVER,
    SMALLEST_BYTES,
    WRITE_BYTES,
    Log,
    Patch,
    Store,
    on_host,
    spans_spec,
)

FORMAT, VERSION = "keyedbatch.Buffer", 1

STATE = plain_spec("state", torch.int64, on_host=True)
# Further places in the state: the serial before which rows are safe on the disk, a count of the changes after which
# readers must map the files anew, the seal of the journal while a rewrite is under way, and the writer's witness.
FLUSHED, EPOCH, PENDING, WITNESS = 2, 3, 4, 5
_STATE_SIZE = 6

# These processors show one core's writes to the others in order. On the rest, only a lock puts a row before `end`.
_WRITES_IN_ORDER = platform.machine().lower() in ("x86_64", "amd64")
_CHECKED_AT_ONCE = 1 << 16
_SMALL_JOURNAL_BYTES = 1 << 16  # A journal up to this size keeps its disk space for the next rewrite.


def create_store(path: str, settings: Settings) -> "DiskStore":
    def fill(folder: Folder) -> None:
        folder.create(STATE, _STATE_SIZE)
        folder.create(CHECKS, 0)
        with folder.file(journal.JOURNAL, os.O_CREAT):
            pass
        identity = {"format": FORMAT, "version": VERSION, "id": os.urandom(16).hex()}
        folder.describe(identity | settings.describe() | {"slots": None, "root": None})

    return DiskStore(new_folder(path, fill), writable=True)


class DiskStore(Store):
    def __init__(self, folder: Folder, *, writable: bool) -> None:
        self.folder = folder
        self._seen: tuple[int, int] | None = None  # The epoch and the seal under which a reader mapped the files.
        self._survivors: tuple[int, int] | None = None  # The bounds, if a reader has found rows damaged.
        self._released = 0  # The state on the disk no longer counts the rows before this serial.
        self._resized = False
        try:
            with self._explaining():
                self.description = self._read_description()
                super().__init__(described_settings(self.description), torch.device("cpu"))
                if writable and not folder.writable:
                    folder.become_writer()
                self.state = folder.map(STATE)[0].memory.cast("q")
                if len(self.state) != _STATE_SIZE:
                    raise ValueError("state.npy is cut short")
                with self.lock, folder.locked():
                    self._load()
                    if writable:
                        self._take_over()
        except BaseException:
            folder.close()
            raise

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        failure = f"cannot open {self.folder.path} as a Buffer"
        try:
            yield
        except FileNotFoundError as error:
            raise ValueError(f"{failure}: it has no {os.path.basename(error.filename)}") from None
        except (LookupError, TypeError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeError) as error:
            raise ValueError(f"{failure}: its {DESCRIPTION} is damaged ({error!r})") from None
        except ValueError as error:
            raise ValueError(f"{failure}: {error}") from None

    def _read_description(self) -> Description:
        description = json.loads(self.folder.read(DESCRIPTION))
        if not isinstance(description, dict) or description.get("format") != FORMAT:
            raise ValueError(f"its {DESCRIPTION} is some other program's")
        if description["version"] != VERSION:
            raise ValueError(f"it has layout {description['version']!r}, but this keyedbatch reads {VERSION}; upgrade")
        return description

    def _load(self) -> None:
        """Map the files, and see in them what the last writer left. The folder is locked."""
        self.description, self._survivors = self._read_description(), None
        root = self.description["root"]
        if root is not None and (self.layout is None or self.layout.description != root):
            self.layout, self.slots = Layout(root), self.description["slots"] or NEVER
        first, end = self.bounds()
        flushed = self.state[FLUSHED]
        if not 0 <= first <= end <= first + self.slots or flushed > end or (end and root is None):
            raise ValueError(f"state.npy does not fit {DESCRIPTION}")
        is_sure = self.state[WITNESS] == witness(self.folder.identity()) != 0
        self._map_arrays(first, end if is_sure else flushed, is_sure=is_sure)
        if self.state[PENDING]:  # A reader's mappings are private, so it finishes the rewrite for itself alone.
            data = self.folder.read(journal.JOURNAL)
            if journal.seal(data) == self.state[PENDING]:
                self._apply(*journal.decode(data))
        damaged = [] if is_sure else self._damaged(max(first, flushed), end)
        if damaged:
            self._survivors = surviving(first, flushed, end, damaged)
        for log in self.logs.values():
            log.head = self._extent(log, *self.bounds())[1]
        self._seen = self.state[EPOCH], self.state[PENDING]

    def _map_arrays(self, first: int, sure: int, *, is_sure: bool) -> None:
        """A power cut can undo a file's growth, so unless `is_sure`, only the rows before `sure` must be there."""

        def mapped(spec: Spec, needed: int, needed_if_short: int = 0) -> HostArray:
            array, promised = self.folder.map(spec)
            if array.size < needed or (array.size < promised and (is_sure or array.size < needed_if_short)):
                raise ValueError(f"{spec.name}.npy is cut short")
            return array

        rows = min(sure, self.slots) if first < sure else 0
        self._use_checks(mapped(CHECKS, rows))
        if self.layout is not None:
            self.tables, logs = {spec.name: mapped(spec, rows) for spec in self.layout.tables}, {}
            for spec in self.layout.logs:
                spans = mapped(spans_spec(spec), rows)
                log = logs[spec.name] = Log(spans, spans)
                tail, head = self._extent(log, first, sure)
                log.ring = mapped(spec, head - tail, head)  # One that has wrapped is read modulo its whole size.
            self.logs = logs

    def _extent(self, log: Log, first: int, end: int) -> tuple[int, int]:
        """The positions between which these rows' runs lie."""
        return (log.span(first % self.slots)[0], sum(log.span((end - 1) % self.slots))) if first < end else (0, 0)

    def _use_checks(self, checks: HostArray) -> None:
        self.checks, self._check_words = checks, checks.memory.cast("I")

    def _checks_of(self, serials: Numbers) -> Numbers:
        return checks_of(serials, self.slots, map(on_host, self.tables.values()), self.logs.values())

    def _stored_checks(self) -> Any:
        return self.checks.data.view(np.uint32)[:, 0]

    def _damaged(self, start: int, stop: int) -> list[int]:
        size = min([array.size for array in (self.checks, *self.tables.values(), *self._spans())])
        damaged: list[int] = []
        for some in range(start, stop, _CHECKED_AT_ONCE):
            serials = np.arange(some, min(some + _CHECKED_AT_ONCE, stop))
            whole = serials % self.slots < size
            whole[whole] = self._checks_of(serials[whole]) == self._stored_checks()[serials[whole] % self.slots]
            damaged += serials[~whole].tolist()
        return damaged

    def _spans(self) -> list[Array]:
        return [log.spans for log in self.logs.values()]

    def _take_over(self) -> None:
        """Make what `_load` saw the state of the folder, and carry on from there."""
        state, (first, end) = self.state, self.bounds()
        state[EPOCH] += 1
        if self._survivors is not None:
            state[FLOOR] = first
            state[END] = end
            self._survivors = None
        ours = witness(self.folder.identity())
        if state[WITNESS] != ours or not ours:
            rings = [log.ring for log in self.logs.values()]
            for array in self._arrays():  # Bring each header into line with its file, and each table with `end`.
                self.folder.grow(array.spec, array.size if array in rings else max(array.size, min(end, self.slots)))
            self._map_again()
            self.flush()
        state[PENDING], state[WITNESS] = 0, ours

    def _arrays(self) -> list[Array]:
        return [self.checks, *self.tables.values(), *self._spans(), *[log.ring for log in self.logs.values()]]

    def bounds(self) -> tuple[int, int]:
        return self._survivors or super().bounds()

    def reading(self) -> contextlib.AbstractContextManager[Any]:
        return self.turn() if self.folder.writable else self._reading_beside_writer()

    @contextlib.contextmanager
    def _reading_beside_writer(self) -> Iterator[None]:
        with self.turn():
            self.check_open()
            with self.folder.locked():
                if self._seen != (self.state[EPOCH], self.state[PENDING]):
                    with self._explaining():
                        self._load()
                yield

    def check_writable(self) -> None:
        self.check_open()
        if not self.folder.writable:
            raise ValueError(
                "this Buffer is open for reading only, as it always is in a worker; one process at a time can write "
                "to it, after kb.Buffer.open(path, writable=True)"
            )

    def rewrite(self, serials: Numbers, patches: list[Patch]) -> None:
        if serials.max() >= self.state[FLUSHED]:
            patches = [*patches, self._new_checks(serials, patches)]
        data = journal.encode(serials, patches)
        with self.folder.file(journal.JOURNAL) as descriptor:
            npy.write_all(descriptor, data, 0)
            os.ftruncate(descriptor, len(data))
            with self.folder.locked():
                try:
                    self.state[PENDING] = journal.seal(data)
                    super().rewrite(serials, patches)
                finally:
                    self.state[PENDING] = 0
            if len(data) > _SMALL_JOURNAL_BYTES:
                os.ftruncate(descriptor, 0)

    def _new_checks(self, serials: Numbers, patches: list[Patch]) -> Patch:
        places = serials % self.slots
        checks = self._stored_checks()[places].astype(np.int64)
        for name in {patch.table for patch in patches}:
            table = on_host(self.tables[name])
            step = max(WRITE_BYTES // table.width, 1)
            for start in range(0, len(places), step):
                some = slice(start, start + step)
                entries = table.data[places[some]]
                for patch in [patch for patch in patches if patch.table == name]:
                    entries[:, patch.offset : patch.offset + patch.parts.shape[1]] = patch.parts.numpy()[some]
                checks[some] += table_terms(entries.reshape(-1).data, np.arange(len(entries)), table.width)
                checks[some] -= table_terms(table.memory, places[some], table.width)
        return Patch(CHECKS.name, 0, as_entries(torch.from_numpy(checks.astype(np.uint32)), CHECKS.width))

    def _table(self, name: str) -> Array:
        return self.checks if name == CHECKS.name else self.tables[name]

    def flush(self) -> None:
        self.check_open()
        if self.folder.writable:
            end = self.state[END]
            for array in self._arrays():
                self.folder.sync(array.spec)
            self.folder.sync_names()
            self.state[FLUSHED] = end
            self.folder.sync(STATE)

    def close(self) -> None:
        if self.is_closed:
            return
        try:
            with contextlib.suppress(FileNotFoundError):  # A folder that was deleted has nothing to keep.
                self.flush()
        finally:
            super().close()
            self._use_checks(HostArray(CHECKS, np.zeros((1, CHECKS.width), np.uint8)))
            self.state = list(self.state)
            self.folder.close()

    def _adopt(self, layout: Layout, rows: int, counts: list[int]) -> None:
        try:
            super()._adopt(layout, rows, counts)
        except BaseException:  # The description may or may not have been replaced. The folder tells.
            with self.folder.locked():
                self._load()
            raise

    def _create(self, spec: Spec) -> Array:
        """The spans of a log that is added late are zeros, which stand for empty runs."""
        return self.folder.create(spec, min(self.state[END], self.slots) if spec.name.endswith(".spans") else 0)

    def _grown(self, array: Array, needed: int, most: int) -> Array:
        if needed <= array.size:
            return array
        self._note_resize()
        roomy = min(max(needed, array.size + array.size // 8, SMALLEST_BYTES // array.width), most)
        try:
            return self.folder.grow(array.spec, roomy)
        except OSError:
            return self.folder.grow(array.spec, needed)

    def _moved(self, array: Array, size: int, start: int, stop: int) -> Array:
        self._note_resize()
        return self.folder.create(array.spec, size, lambda moved: copy_ring(array, moved, start, stop))

    def _note_resize(self) -> None:
        """Readers are told first, in case of a kill. If the resize fails half way, we too must map the files anew."""
        self.state[EPOCH] += 1
        self._resized = True

    def _grow_others(self, needed: int) -> list[int]:
        self._use_checks(on_host(self._grown(self.checks, needed, self.slots)))
        return [self.checks.size]

    @contextlib.contextmanager
    def _without_readers(self, first: int) -> Iterator[None]:
        if self._released < min(first, self.state[FLUSHED]):
            self.folder.sync(STATE)  # Flushed rows are taken on trust, so the disk must know that these are gone.
            self._released = first
        with self.folder.locked():
            self.state[PENDING] = 0  # In case an interrupt left it set. The journal must not be applied to new rows.
            if self._resized:
                self._map_again()
            yield
            self._resized = False

    def _map_again(self) -> None:
        """A file's length is its ring's size, and a KeyboardInterrupt may have come between the two."""
        self.tables = {name: self.folder.map(table.spec)[0] for name, table in self.tables.items()}
        self._use_checks(self.folder.map(CHECKS)[0])
        for log in self.logs.values():
            log.ring, log.spans = self.folder.map(log.ring.spec)[0], self.folder.map(log.spans.spec)[0]

    def _publish(self, layout: Layout) -> None:
        description = self.description | {"slots": self.settings.capacity and self.slots, "root": layout.description}
        self.folder.sync_names()  # The description must not reach the disk before the files that it names.
        with self.folder.locked():
            self.state[EPOCH] += 1
            self.folder.describe(description)
        self.folder.sync_names()
        self.description = description

    def _commit_row(self, serial: int, entries: list[bytes], runs: list[bytes]) -> None:
        """The same sum as in `checks_of`, from the bytes in hand."""
        check = serial + 1
        for entry in entries:
            check += zlib.crc32(entry)
        if runs:
            for log, run in zip(self.logs.values(), runs):
                check += zlib.crc32(run, (log.head - len(run) // log.ring.width) & MASK)
        self._check_words[serial % self.slots] = check & MASK
        self._show(serial + 1)

    def _commit_rows(self, start: int, stop: int) -> None:
        serials = np.arange(start, stop)
        self._stored_checks()[serials % self.slots] = self._checks_of(serials)
        self._show(stop)

    def _show(self, end: int) -> None:
        if _WRITES_IN_ORDER:
            self.state[END] = end
        else:
            with self.folder.locked():
                self.state[END] = end

    def after_fork(self) -> None:
        """The child of the writer is a reader."""
        super().after_fork()
        if self.folder.writable:
            self.folder.stop_writing()
            self.limit, self._seen = 0, None
