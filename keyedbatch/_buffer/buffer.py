"""`Buffer`, as users meet it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from torch.types import Device
from torch.utils.data import Dataset
from typing_extensions import Self

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._buffer import blocks
from keyedbatch._buffer.arrays import Numbers
from keyedbatch._buffer.disk import DiskStore, create_store
from keyedbatch._buffer.folder import Folder
from keyedbatch._buffer.layout import Dense, Description, Layout, Objects
from keyedbatch._buffer.packer import Packer
from keyedbatch._buffer.reading import Reader, row_numbers
from keyedbatch._buffer.settings import described_settings, read_settings
from keyedbatch._buffer.snapshots import snapshot
from keyedbatch._buffer.store import Store
from keyedbatch._core.pairs import describe
from keyedbatch._ops.rows import Fetched
from keyedbatch._reading.protocols import unwrap
from keyedbatch._reading.records import is_record
from keyedbatch._rules.dims import as_int, widen
from keyedbatch._rules.errors import listed, locate, show
from keyedbatch._rules.keys import Key, Path, as_path
from keyedbatch._rules.windows import read_offsets, window_rows
from keyedbatch._transfer import CPU

_ALL: tuple[Path, ...] = ((),)


class Buffer(Dataset[BatchedDict]):
    """Where rows pile up: a replay buffer, a rollout, a corpus. It owns its memory, and hands out copies.

    The first row sets the keys, dtypes and shapes. Row 0 is the oldest.

    Args:
        capacity: How many rows it holds before the oldest goes. With None it grows.
        path: A new folder to keep the rows in. They may then exceed memory, and `Buffer.open` resumes them.
        device: Where to keep the rows, and so where batches are. By default, in the host's memory.
        ragged: The keys whose length varies from row to row. A `Ragged` value needs no mention.
        dtypes: The dtypes of some keys, as in `collate`. `object` stores a key's values as they are.

    >>> buffer = kb.Buffer(2, ragged=["seen"])
    >>> for step, task in enumerate(["push", "pull", "lift"]):
    ...     buffer.append({"step": step, "task": task, "seen": [7] * step})
    >>> buffer[:].tolist()
    [{'step': 1, 'task': 'pull', 'seen': [7]}, {'step': 2, 'task': 'lift', 'seen': [7, 7]}]
    """

    def __init__(
        self,
        capacity: int | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        device: Device = None,
        ragged: Iterable[Key | EllipsisType] = (),
        dtypes: Mapping[Any, Any] | None = None,
    ) -> None:
        settings = read_settings(capacity, ragged, dtypes)
        if path is not None and device is not None and torch.device(device).type != "cpu":
            raise ValueError(
                "a Buffer is either on disk or on a device; keep path=, and move the batches that you read"
            )
        if path is None:
            self._attach(Store(settings, torch.empty(0, device="cpu" if device is None else device).device), _ALL)
        else:
            self._attach(create_store(os.path.abspath(path), settings), _ALL)

    def _attach(self, store: Store, paths: tuple[Path, ...]) -> Self:
        self._store, self._paths = store, paths
        self._packer: Packer | None = None
        self._last_reader: Reader | None = None
        return self

    @classmethod
    def open(cls, path: str | os.PathLike[str], writable: bool = False) -> Self:
        """Open the folder of a buffer. One process can write to it, while any number read and see its new rows.

        >>> with kb.Buffer(path=folder / "rows") as buffer:
        ...     buffer.append({"x": 1})
        >>> with kb.Buffer.open(folder / "rows", writable=True) as buffer:
        ...     buffer.append({"x": 2})
        >>> kb.Buffer.open(folder / "rows")[:]["x"]
        tensor([1, 2])
        """
        if os.path.isfile(path):
            raise ValueError(f"{os.fspath(path)} is a file, but a Buffer is a folder; kb.load opens files")
        return cls.__new__(cls)._attach(DiskStore(Folder(os.path.abspath(path)), writable=writable), _ALL)

    @property
    def capacity(self) -> int | None:
        """How many rows it holds when it is full, or None if it grows."""
        return self._store.settings.capacity

    def __len__(self) -> int:
        with self._store.reading():
            self._store.check_open()
            first, end = self._store.bounds()
        return end - first

    def append(self, row: Any) -> None:
        """Add a copy of one row: a mapping, or anything else that `collate` takes as a sample with keys."""
        store = self._store
        with store.turn():
            packer = self._packer
            packed = packer.pack(row) if packer is not None and packer.layout is store.layout else None
            if packed is None:
                self._add([row], are_rows=True)
            else:
                store.append(packed[0], packed[1])

    def extend(self, rows: Any) -> None:
        """Add the rows of a container, of a mapping of columns, or of any iterable. If one is refused, none is added.

        >>> buffer = kb.Buffer()
        >>> buffer.extend(BatchedDict(x=[1, 2], id=["a", "b"]))
        >>> buffer.extend([{"x": 3, "id": "c"}])
        >>> buffer[:]["id"]
        ['a', 'b', 'c']
        """
        rows = rows[:] if isinstance(rows, Buffer) else unwrap(rows)
        are_rows = not is_record(rows)
        if are_rows and (isinstance(rows, (str, bytes, Tensor)) or not isinstance(rows, Iterable)):
            raise ValueError(f"extend() takes a container, a mapping of columns, or rows; found {describe(rows)}")
        if are_rows:
            rows = list(rows if isinstance(rows, (list, tuple)) else map(snapshot, rows))
        with self._store.turn():
            self._add(rows, are_rows=are_rows)

    def _add(self, rows: Any, *, are_rows: bool) -> None:
        store = self._store
        store.check_writable()
        if self._paths != _ALL:
            raise ValueError("a selection lacks some keys, so rows cannot be added to it; add them to its Buffer")
        if are_rows and not rows:
            return
        layout, block = (blocks.read_rows if are_rows else blocks.read_columns)(rows, store.layout, store.settings)
        if block.rows:
            store.extend(layout, block)
            if self._packer is None or self._packer.layout is not layout:
                self._packer = Packer(layout, store.device)

    def _reader(self) -> Reader | None:
        """None until the first row. The store is held for reading."""
        layout, reader = self._store.layout, self._last_reader
        if reader is None or reader.layout is not layout:
            self._store.check_open()
            reader = self._last_reader = None if layout is None else Reader(layout, self._paths)
        return reader

    def _read(self, reader: Reader | None, numbers: Numbers, first: int) -> BatchedDict:
        """The rows with these numbers, given the oldest row's serial."""
        if reader is None:
            return BatchedDict({}, numbers.shape)
        places = numbers.reshape(-1) + first % self._store.slots
        return reader.read(self._store, places, numbers.shape)  # type: ignore[no-any-return]

    def __getitem__(self, index: Any) -> BatchedDict:
        """Copy rows out, by an int, a slice, a mask, or a list, array or tensor of any shape."""
        with self._store.reading():
            reader, (first, end) = self._reader(), self._store.bounds()
            return self._read(reader, row_numbers(index, end - first), first)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[BatchedDict]:
        rows: Any = self  # It is indexed as a container is.
        return Fetched(rows, indices)

    def __iter__(self) -> Iterator[BatchedDict]:
        """The rows that are held now, less those that are evicted before their turn."""
        with self._store.reading():
            self._store.check_open()
            return self._rows_between(*self._store.bounds())

    def _rows_between(self, serial: int, stop: int) -> Iterator[BatchedDict]:
        store = self._store
        while True:
            with store.reading():
                reader, (first, _) = self._reader(), store.bounds()
                serial = max(serial, first)
                if serial >= stop:
                    return
                row = self._read(reader, np.array(serial - first), first)
            yield row
            serial += 1

    def __contains__(self, item: object) -> bool:
        raise TypeError("`in` could mean a key or a row of a Buffer; to look for a key, use `key in buffer[:0]`")

    def __setitem__(self, index: Any, rows: Any) -> None:
        """Rewrite some tensor keys of these rows. If an index repeats, its last value wins.

        >>> buffer = kb.Buffer()
        >>> buffer.extend({"id": ["a", "b", "c"], "priority": [1.0, 1.0, 1.0]})
        >>> buffer[[0, 2]] = {"priority": [0.5, 2.0]}
        >>> buffer[:]["priority"]
        tensor([0.5000, 1.0000, 2.0000])
        """
        store = self._store
        with store.turn():
            store.check_writable()
            reader, (first, end) = self._reader(), store.bounds()
            numbers = row_numbers(index, end - first)
            if reader is None:
                raise IndexError("an empty Buffer has no rows to rewrite; add them with append() or extend()")
            patches = blocks.read_patches(reader.root, rows, numbers.shape, store.device)
            if not (patches and numbers.size):
                return
            flat = numbers.reshape(-1)
            last = len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1]
            if len(last) < len(flat):
                flat, kept = flat[last], torch.from_numpy(last).to(store.device)
                patches = [patch._replace(parts=patch.parts.index_select(0, kept)) for patch in patches]
            store.rewrite(flat + first, patches)

    def sample(self, n: int, *, generator: torch.Generator | None = None) -> BatchedDict:
        """`n` rows at random, with replacement. A seed picks the same rows wherever the buffer is kept."""
        if type(n) is not int or n < 0:
            n = as_int(n)
            if n < 0:
                raise ValueError(f"the number of rows cannot be negative, found {n}")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator= takes a torch.Generator, found {type(generator)}")
        store = self._store
        with store.reading():
            reader, (first, end) = self._reader(), store.bounds()
            if reader is None or first == end:
                raise IndexError("cannot sample from an empty Buffer; append some rows first")
            start, device = first % store.slots, CPU if generator is None else generator.device
            places = torch.randint(start, start + end - first, (n,), generator=generator, device=device)
            return reader.read(store, (places if generator is None else places.cpu()).numpy(), (n,))  # type: ignore[no-any-return]

    def windows(
        self, anchors: Any, offsets: Sequence[int] | Tensor, *, within: Key | None = None
    ) -> tuple[BatchedDict, Tensor]:
        """The rows `anchors[:, None] + offsets` and a mask, as `BatchedDict.windows` gives them for `buffer[:]`.

        >>> buffer = kb.Buffer()
        >>> buffer.extend({"t": range(5), "episode": [0, 0, 0, 1, 1]})
        >>> steps, mask = buffer.windows([1, 3], range(3), within="episode")
        >>> steps["t"].tolist(), mask.tolist()
        ([[1, 2, 2], [3, 4, 4]], [[True, True, False], [True, True, False]])
        """
        store = self._store
        with store.reading():
            reader, (first, end) = self._reader(), store.bounds()
            labels = None if within is None or reader is None else _label_reader(reader.layout, as_path(within))
            if reader is not None and reader.root.inner:
                return self._windows_across(reader, anchors, read_offsets(offsets), within, (first, end))

            def read_labels(rows: Tensor) -> Any:
                return self._read(labels, rows.cpu().numpy(), first)[within]

            rows, mask = window_rows(anchors, offsets, end - first, within=read_labels if labels else None)
            return self._read(reader, rows.cpu().numpy(), first), mask.to(store.device)

    def _windows_across(
        self, reader: Reader, anchors: Any, offsets: list[int], within: Key | None, bounds: tuple[int, int]
    ) -> tuple[BatchedDict, Tensor]:
        """Further batch dimensions each get their own mask. The container of the windows' rows works that out."""
        rows, inside = window_rows(anchors, offsets, bounds[1] - bounds[0])
        paths = self._paths if within is None else (*self._paths, as_path(within))
        batch = self._read(Reader(reader.layout, paths), rows.reshape(-1).cpu().numpy(), bounds[0])
        zero, places = offsets.index(0), np.arange(rows.numel()).reshape(rows.shape)
        steps, mask = batch.windows(places[..., zero], range(-zero, len(offsets) - zero), within=within)
        mask = mask & widen(inside.to(mask.device), mask.ndim, inside.ndim)
        return steps if self._paths == _ALL else steps.select(*self._paths), mask

    def select(self, *keys: Key) -> Self:
        """The same buffer, later rows included, of which only these keys and paths are read.

        >>> buffer = kb.Buffer()
        >>> buffer.append({"image": torch.zeros(3, 64, 64), "priority": 0.5})
        >>> buffer.select("priority")[:].to_dict()
        {'priority': tensor([0.5000])}
        """
        paths = tuple([as_path(key) for given in keys for key in (given if isinstance(given, list) else [given])])
        for path in paths:
            if not any([path[: len(ours)] == ours or ours[: len(path)] == path for ours in self._paths]):
                raise KeyError(f"no key {show(path)} in this selection of {listed(map(show, self._paths))}")
        narrowed = [max(a, b, key=len) for a in paths for b in self._paths if a[: len(b)] == b[: len(a)]]
        selection = type(self).__new__(type(self))._attach(self._store, tuple(narrowed))
        with self._store.reading():
            selection._reader()  # This refuses a misspelt key.
        return selection

    def flush(self) -> None:
        """Wait until the rows so far are safe from a power cut. Without a path, this does nothing."""
        with self._store.lock:
            self._store.flush()

    def close(self) -> None:
        """Flush, and let go of the memory or the folder. This closes its selections too."""
        with self._store.lock:
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        store = self._store
        place = f"path={store.folder.path!r}" if isinstance(store, DiskStore) else f"device={str(store.device)!r}"
        if store.is_closed:
            return f"Buffer(closed, {place})"
        with store.reading():
            reader, (first, end) = self._reader(), store.bounds()
        keys = listed([show(leaf.path) for leaf in reader.root.leaves()] if reader else [])
        return f"Buffer({end - first} rows, capacity={self.capacity}, {place}, keys: {keys})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """One on disk travels as its path, and arrives open for reading. Any other travels as its rows."""
        store, extra = self._store, {name: value for name, value in vars(self).items() if name not in _OURS}
        store.check_open()
        if isinstance(store, DiskStore):
            return _reopen, (type(self), store.folder.path, store.description["id"], self._paths), extra or None
        with store.reading():
            layout, (first, end) = store.layout, store.bounds()
            rows = self._read(Reader(layout, _ALL) if layout else None, np.arange(end - first), first)
        description = store.settings.describe() | {"root": layout and layout.description}
        return _refill, (type(self), description, str(store.device), rows, self._paths), extra or None


_OURS = ("_store", "_paths", "_packer", "_last_reader")


def _label_reader(layout: Layout, path: Path) -> Reader:
    if not isinstance(layout.root.at(path), (Dense, Objects)):
        raise locate(ValueError("within= names a tensor or a column, such as an episode's number"), *path)
    return Reader(layout, (path,))


def _reopen(cls: type[Buffer], path: str, identity: str, paths: tuple[Path, ...]) -> Buffer:
    store = DiskStore(Folder(path), writable=False)
    if store.description["id"] != identity:
        store.close()
        raise ValueError(f"{path} now holds another Buffer than the one that was sent; open that one where it is now")
    return cls.__new__(cls)._attach(store, paths)


def _refill(cls: type[Buffer], description: Description, device: str, rows: Any, paths: tuple[Path, ...]) -> Buffer:
    store = Store(described_settings(description), torch.device(device))
    if description["root"] is not None:
        store.extend(*blocks.read_columns(rows, Layout(description["root"]), store.settings))
    return cls.__new__(cls)._attach(store, paths)
