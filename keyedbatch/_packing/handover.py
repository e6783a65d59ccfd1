"""Memory for another process: copies in shared memory, and read-only files that it maps for itself."""

import mmap
import multiprocessing.reduction
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from keyedbatch._packing.buffers import LARGE_BYTES, Bytes, bytes_at
from keyedbatch._packing.mapping import Identity, MappedFile, identity_of, span
from keyedbatch._packing.system import tells_written_pages, written_pages
from keyedbatch._private import shared_copy

# A fork server takes about 250 descriptors for one process, and the program has some of its own to pass.
_MOST_AT_LAUNCH = 128


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, fn: Callable[..., object], *args: object) -> None:
        self.fn, self.args = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.fn, self.args


class _Launch(threading.local):
    """What the process that this thread is starting will inherit.

    Pickling for a new process notes only the numbers of descriptors, so their owners must outlive the pickler. They
    are kept until the thread starts its next process, or this one's `Process` object goes.
    """

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()

    def kept(self) -> list[object]:
        popen = get_spawning_popen()
        if popen is None:  # A queue or a pipe duplicates each descriptor at once.
            return []
        if popen not in self._kept:
            self._kept.clear()
        return self._kept.setdefault(popen, [])


_launch = _Launch()


def copy_for_process(tensor: Tensor) -> Tensor | None:
    """A copy in shared memory, or None if the tensor should go through the pipe."""
    if tensor.nbytes < LARGE_BYTES or len(kept := _launch.kept()) >= _MOST_AT_LAUNCH:
        return None
    copy = shared_copy(tensor)
    kept.append(copy)
    return copy


class _OpenFile:
    """Unpickles as a descriptor of the same file, even if its path leads elsewhere by then."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_descriptor, (multiprocessing.reduction.DupFd(self.descriptor),)


def _receive_descriptor(duplicate: Any) -> int:
    return int(duplicate.detach())


def map_in_process(file: MappedFile, tensors: Sequence[Tensor]) -> list[Call] | None:
    """Stand-ins for tensors on a read-only file, or None if they should be copied.

    The receiver maps the file anew, and takes over the pages that this process has written to.
    """
    size = sum([tensor.nbytes for tensor in tensors])
    if size < LARGE_BYTES or not tells_written_pages():
        return None
    try:
        opened = _OpenFile(file.path)
        ranges = [(t.data_ptr(), t.data_ptr() + t.itemsize * span(t.shape, t.stride())) for t in tensors]
        pages = np.unique(np.concatenate([written_pages(start, end) for start, end in ranges]))
    except OSError:
        return None
    if identity_of(opened.descriptor) != file.identity or len(pages) * mmap.PAGESIZE >= size:
        return None
    pages -= file.address // mmap.PAGESIZE
    written = _by_page(file)[pages]
    shared = copy_for_process(torch.from_numpy(written))
    contents = written if shared is None else Call(Tensor.numpy, shared)
    kept = _launch.kept()
    has_room = len(kept) < _MOST_AT_LAUNCH
    if has_room:
        kept.append(opened)
    mapped = Call(_map_again, opened if has_room else None, file.path, file.identity, pages, contents)
    return [
        Call(MappedFile.tensor, mapped, t.dtype, tuple(t.shape), t.data_ptr() - file.address, t.stride())
        for t in tensors
    ]


def _by_page(file: MappedFile) -> Bytes:
    """A mapping covers the whole of its last page."""
    pages = -(-file.size // mmap.PAGESIZE)
    return bytes_at(file.address, pages * mmap.PAGESIZE, owner=file).reshape(pages, mmap.PAGESIZE)


def _map_again(
    descriptor: int | None, path: str, identity: Identity, pages: NDArray[np.int64], contents: Bytes
) -> MappedFile:
    with open(path if descriptor is None else descriptor, "rb") as opened:
        if identity_of(opened.fileno()) != identity:
            raise OSError(f"{path} was replaced while its tensors were on their way to this process; load it again")
        file = MappedFile(opened.fileno(), path, writable=False)
    _by_page(file)[pages] = contents
    return file
