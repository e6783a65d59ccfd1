"""Tensors on memory-mapped files, and which file an address belongs to."""

import bisect
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, UntypedStorage
from typing_extensions import Self

from keyedbatch._packing.buffers import is_dense
from keyedbatch._packing.locks import open_as_writer
from keyedbatch._packing.system import Pages, claim_space

Identity: TypeAlias = tuple[int, int, int]


def identity_of(file: int | str) -> Identity:
    status = os.stat(file)
    return status.st_dev, status.st_ino, status.st_size


class MappedFile(Pages):
    """A whole file in memory. It is unmapped when the last tensor on it goes."""

    def __init__(self, descriptor: int, path: str, *, writable: bool) -> None:
        super().__init__(descriptor, path, writable=writable)
        self.path, self.identity, self.writable = path, identity_of(descriptor), writable
        _live.add(self)

    def is_in_place(self) -> bool:
        """Whether the file's path still leads to it."""
        with contextlib.suppress(OSError):
            return identity_of(self.path) == self.identity
        return False

    def tensor(
        self, dtype: torch.dtype, shape: Sequence[int], offset: int, strides: Sequence[int] | None = None
    ) -> Tensor:
        """A tensor, with a storage of its own, on the bytes from `offset`."""
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        count = math.prod(shape) if strides is None else span(shape, strides)
        flat = torch.frombuffer(self.bytes(), dtype=dtype, count=count, offset=offset)
        if self.writable:
            flat.untyped_storage().__class__ = FileStorage
        sizes: Any = shape or [()]  # Torch reads separate sizes faster than a tuple of them.
        return (flat.view(*sizes) if strides is None else flat.as_strided(shape, strides)).detach()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between a tensor's first and last, both included."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides)])


class _Entry(NamedTuple):
    address: int
    identity: Identity
    file: "weakref.ref[MappedFile]"


class _Live:
    """This process's mappings. The lists are replaced and never changed, so reading them needs no lock."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []  # In order of address.
        self.aliases: list[tuple[_Entry, _Entry]] = []  # A mapping, and the writable one of the same file.
        self.renew_lock()

    def renew_lock(self) -> None:
        self.lock = threading.RLock()

    def add(self, file: MappedFile) -> None:
        with self.lock:
            # The dead must go first, since the new mapping may lie where they lay.
            entries = [entry for entry in self.entries if entry.file() is not None]
            new = _Entry(file.address, file.identity, weakref.ref(file))
            same = [entry for entry in entries if entry.identity == file.identity]
            if file.writable:
                pairs = [(entry, new) for entry in same]
            else:
                pairs = [(new, entry) for entry in same if getattr(entry.file(), "writable", False)]
            bisect.insort(entries, new)
            self.entries = entries
            self.aliases = [pair for pair in self.aliases if pair[0].file() and pair[1].file()] + pairs

    def at(self, address: int) -> MappedFile | None:
        entries = self.entries
        position = bisect.bisect_left(entries, (address + 1,))
        file = entries[position - 1].file() if position else None
        return file if file is not None and address < file.address + file.size else None

    def writable(self, identity: Identity) -> MappedFile | None:
        files = [entry.file() for entry in self.entries if entry.identity == identity]
        return next((file for file in files if file is not None and file.writable), None)


_live = _Live()
if hasattr(os, "register_at_fork"):  # A thread that holds the lock does not exist in the child.
    os.register_at_fork(after_in_child=_live.renew_lock)


def map_file(path: str, *, writable: bool) -> MappedFile:
    """Each read-only mapping is new, since it keeps its own writes. A file has one writable mapping in a process."""
    if not writable:
        with open(path, "rb") as file:
            return MappedFile(file.fileno(), path, writable=False)
    with open_as_writer(path) as file:
        claim_space(file.fileno(), path)
        with _live.lock:
            mapped = _live.writable(identity_of(file.fileno())) or MappedFile(file.fileno(), path, writable=True)
    mapped.path = path
    return mapped


def is_mapped_writable(path: str) -> bool:
    """Whether this process writes to the file at `path`."""
    return _live.writable(identity_of(path)) is not None


def file_of(tensor: Tensor) -> MappedFile | None:
    """The mapping that a tensor's memory is in."""
    return _live.at(tensor.data_ptr()) if _live.entries and tensor.is_cpu and is_dense(tensor) else None


def writable_file_of(tensor: Tensor) -> MappedFile | None:
    """The file that writes to this tensor reach."""
    file = file_of(tensor)
    return file if file is not None and file.writable else None


def file_aliases() -> Sequence[tuple[int, int, int]]:
    """`(start, end, shift)` for each other mapping of a file that is also mapped writable in this process.

    An address from `start` up to `end` shows the byte that the writable mapping has at `address + shift`.
    """
    if not _live.aliases:
        return ()
    pairs = [(alias.file(), writable.file()) for alias, writable in _live.aliases]
    return [(a.address, a.address + a.size, w.address - a.address) for a, w in pairs if a and w]


class FileStorage(UntypedStorage):
    """A storage on a writable file. Torch would share it by moving it, which would cut it off from the file."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Torch makes copies with `type(storage)(...)`, and those are on no file."""
        return UntypedStorage(*args, **kwargs)

    def share_memory_(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return UntypedStorage.clone(self).__reduce__()


def _moved(path: str) -> OSError:
    return OSError(
        f"the writable file {path} was moved, replaced or deleted, so another process cannot write to it; "
        "load it from where it is now, or send a clone()"
    )


def _reduce_storage(storage: FileStorage) -> tuple[Any, ...]:
    file = _live.at(storage.data_ptr())
    if file is None:
        raise ValueError("this storage has been taken off its file; send a clone() of the tensor")
    # A queue pickles in a thread whose errors reach nobody, so there the receiver raises.
    if get_spawning_popen() is not None and not file.is_in_place():
        raise _moved(file.path)
    return _reopen_storage, (file.path, file.identity, storage.data_ptr() - file.address, storage.nbytes())


def _reopen_storage(path: str, identity: Identity, offset: int, size: int) -> UntypedStorage:
    file = _live.writable(identity)
    if file is None and os.path.exists(path) and identity_of(path) == identity:
        file = map_file(path, writable=True)
    if file is None or file.identity != identity:
        raise _moved(path)
    return file.tensor(torch.uint8, [size], offset).untyped_storage()


ForkingPickler.register(FileStorage, _reduce_storage)
