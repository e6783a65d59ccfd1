"""What mapped files need from the operating system. Only Linux is tested; other systems get Python's own calls."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import platform
import sys
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from keyedbatch._packing.buffers import Bytes, bytes_at

# Python names MAP_NORESERVE only in its latest versions. These architectures differ from Linux's generic value.
_NO_RESERVE = {"ppc": 0x40, "sparc": 0x40, "mips": 0x400, "xtensa": 0x400, "alpha": 0x10000}
_PAGES_AT_ONCE = 1 << 16


@functools.cache
def _libc(name: str, result: type, *arguments: type) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(result, *arguments, use_errno=True)((name, ctypes.CDLL(None)))


def _last_error(path: str) -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


class Pages:
    """A whole file, mapped for as long as this object lives. Unless it is `writable`, writes stay in this process."""

    def __init__(self, descriptor: int, path: str, *, writable: bool) -> None:
        self.size = os.fstat(descriptor).st_size
        self._array: Callable[[], Bytes | None] = lambda: None
        if sys.platform == "linux":
            self.address = self._map_without_descriptor(descriptor, path, writable)
        else:
            self._map = mmap.mmap(descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_COPY)
            self.address = np.frombuffer(self._map, np.uint8).ctypes.data

    def _map_without_descriptor(self, descriptor: int, path: str, writable: bool) -> int:
        """Python's `mmap` keeps a descriptor open, which Linux does not need."""
        # Without MAP_NORESERVE, Linux refuses a copy-on-write mapping that is larger than memory.
        no_reserve = next((flag for name, flag in _NO_RESERVE.items() if platform.machine().startswith(name)), 0x4000)
        flags = mmap.MAP_SHARED if writable else mmap.MAP_PRIVATE | no_reserve
        pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        call = _libc("mmap", pointer, pointer, size, integer, integer, integer, ctypes.c_long)
        address = call(None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == pointer(-1).value:
            raise _last_error(path)
        unmap = weakref.finalize(self, _libc("munmap", integer, pointer, size), address, self.size)
        unmap.atexit = False  # Other exit handlers may still read tensors.
        return address

    def bytes(self) -> Bytes:
        """The file's contents, as an array that keeps them mapped."""
        array = self._array()
        if array is None:
            array = bytes_at(self.address, self.size, owner=self)
            self._array = weakref.ref(array)  # A cycle would delay the unmapping, and with it the end of a lock.
        return array


def claim_space(descriptor: int, path: str) -> None:
    """Give a sparse file its disk space, since a write to a mapped page that finds no room kills the process."""
    if sys.platform != "linux":
        return
    file, disk = os.fstat(descriptor), os.fstatvfs(descriptor)
    # A claim that fails keeps what it got, and leaves the disk full. Some file systems report no size at all.
    if disk.f_blocks and file.st_size - 512 * file.st_blocks > disk.f_bfree * disk.f_frsize:
        raise OSError(errno.ENOSPC, f"the disk has no room for all {file.st_size:,} bytes of the file; free some", path)
    # Where the file system has no such call, `posix_fallocate` writes zeros, which could undo another process's writes.
    call = _libc("fallocate", ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long)
    while call(descriptor, 0, 0, file.st_size) and ctypes.get_errno() not in (errno.EOPNOTSUPP, errno.ENOSYS):
        if ctypes.get_errno() != errno.EINTR:
            raise _last_error(path)


def flush_to_disk(descriptor: int) -> None:
    if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's cache.
        import fcntl

        with contextlib.suppress(OSError):  # Not every file system offers it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    os.fsync(descriptor)


@functools.cache
def tells_written_pages() -> bool:
    """Whether `written_pages` works here. Some sandboxes lack the page table, or fill it with zeros."""
    with contextlib.suppress(OSError):
        written = np.ones(1, np.uint8)
        return sys.platform == "linux" and len(written_pages(written.ctypes.data, written.ctypes.data + 1)) == 1
    return False


def written_pages(start: int, end: int) -> NDArray[np.int64]:
    """The numbers of the pages between two addresses that are this process's own, and no longer a file's."""
    first, last = start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE)
    found = []
    with open("/proc/self/pagemap", "rb") as table:
        table.seek(8 * first)
        for page in range(first, last, _PAGES_AT_ONCE):
            # From the top, an entry's bits say: in memory, swapped out, and a page of a file.
            bits = np.frombuffer(table.read(8 * min(_PAGES_AT_ONCE, last - page)), np.uint64) >> np.uint64(61)
            found.append(page + np.flatnonzero((bits == 0b100) | (bits == 0b010)))
    return np.concatenate(found)
