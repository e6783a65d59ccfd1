"""A buffer's folder: its files and its locks. Files are found through a descriptor, so the folder may be moved."""

import contextlib
import errno
import json
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator

from keyedbatch._buffer import npy
from keyedbatch._buffer.arrays import HostArray
from keyedbatch._buffer.layout import Description, Spec
from keyedbatch._files.publishing import temporary_beside
from keyedbatch._packing.system import claim_space, flush_to_disk

if sys.platform != "win32":
    import fcntl

DESCRIPTION = "buffer.json"
# The one writer holds the first. Readers share the second, which the writer takes alone to reuse or rewrite rows.
# Both pass the third on their way to it, so that readers who overlap cannot keep the writer waiting for ever.
_WRITER, _ROWS, _GATE = "writer.lock", "rows.lock", "gate.lock"
# Only the writer makes this file, and only one at a time. What a killed writer leaves of it, the next one removes.
_TEMPORARY = "new.tmp"


class Folder:
    def __init__(self, path: str) -> None:
        if sys.platform == "win32" or sys.byteorder != "little":
            raise NotImplementedError("a Buffer with a path needs flock and a little-endian machine; use kb.save")
        self.path, self.writable = path, False
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # Other exit handlers may still append or flush.
        self._writer: weakref.finalize[..., Folder] | None = None

    @contextlib.contextmanager
    def file(self, name: str, flags: int = 0) -> Iterator[int]:
        descriptor = self._open(name, flags)
        try:
            yield descriptor
        except OSError as error:
            error.filename = error.filename or os.path.join(self.path, name)
            raise
        finally:
            os.close(descriptor)

    def _open(self, name: str, flags: int = 0) -> int:
        try:
            return os.open(name, flags | (os.O_RDWR if self.writable else os.O_RDONLY), 0o666, dir_fd=self._descriptor)
        except OSError as error:
            error.filename = os.path.join(self.path, name)
            raise

    def become_writer(self) -> None:
        self.writable = True
        descriptor = self._open(_WRITER)
        self._writer = weakref.finalize(self, _release, descriptor, os.getpid())
        self._writer.atexit = False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = "the Buffer is open for writing, here or in another process; close that one, or open it to read"
            raise BlockingIOError(errno.EAGAIN, message, self.path) from None
        self._remove_temporary()

    def stop_writing(self) -> None:
        self.writable = False
        if self._writer is not None:
            self._writer()

    def close(self) -> None:
        self.stop_writing()
        self._close()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The writer is alone while it holds this. The system releases the locks of a process that dies."""
        kind = fcntl.LOCK_EX if self.writable else fcntl.LOCK_SH
        rows = self._open(_ROWS)
        try:
            gate = self._open(_GATE)
            try:
                fcntl.flock(gate, kind)
                fcntl.flock(rows, kind)
            finally:
                os.close(gate)
            yield
        finally:
            os.close(rows)

    def read(self, name: str) -> bytes:
        with self.file(name) as descriptor, open(descriptor, "rb", closefd=False) as file:
            return file.read()

    def describe(self, description: Description) -> None:
        with self.replacing(DESCRIPTION) as descriptor:
            npy.write_all(descriptor, json.dumps(description, indent=1).encode(), 0)

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[int]:
        """A file to write, which takes the place of `name` once it is whole on the disk."""
        try:
            with self.file(_TEMPORARY, os.O_CREAT | os.O_EXCL) as descriptor:
                yield descriptor
                flush_to_disk(descriptor)
            os.replace(_TEMPORARY, name, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)
        finally:
            self._remove_temporary()

    def _remove_temporary(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(_TEMPORARY, dir_fd=self._descriptor)

    def map(self, spec: Spec) -> tuple[HostArray, int]:
        """An array, and how many entries its header promises."""
        path = os.path.join(self.path, f"{spec.name}.npy")
        with self.file(f"{spec.name}.npy") as descriptor:
            if self.writable:  # A copy of the folder may be sparse.
                claim_space(descriptor, path)
            return npy.map_array(descriptor, path, spec, writable=self.writable)

    def grow(self, spec: Spec, size: int) -> HostArray:
        with self.file(f"{spec.name}.npy") as descriptor:
            return self._resized(descriptor, spec, size)

    def create(self, spec: Spec, size: int, fill: Callable[[HostArray], object] = bool) -> HostArray:
        """A new array, in the place of any old one. Readers who have mapped that keep it."""
        with self.replacing(f"{spec.name}.npy") as descriptor:
            array = self._resized(descriptor, spec, size)
            fill(array)
        return array

    def _resized(self, descriptor: int, spec: Spec, size: int) -> HostArray:
        path = os.path.join(self.path, f"{spec.name}.npy")
        npy.resize(descriptor, path, spec, size)
        return npy.map_array(descriptor, path, spec, writable=True)[0]

    def sync(self, spec: Spec) -> None:
        """On Linux this writes out what was changed through a mapping, too."""
        with self.file(f"{spec.name}.npy") as descriptor:
            flush_to_disk(descriptor)

    def sync_names(self) -> None:
        flush_to_disk(self._descriptor)

    def identity(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_dev, status.st_ino


def _release(descriptor: int, owner: int) -> None:
    """A lock belongs to all copies of its descriptor, so a forked child only closes its own, and the owner unlocks."""
    if os.getpid() == owner:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def new_folder(path: str, fill: Callable[[Folder], None]) -> Folder:
    """A folder, with its writer's lock, that appears at `path` once `fill` has made it whole."""
    exists = FileExistsError(errno.EEXIST, "the path exists; resume it with kb.Buffer.open(path, writable=True)", path)
    if os.path.lexists(path):
        raise exists
    parent, temporary = os.path.dirname(path), temporary_beside(path)
    os.makedirs(temporary)
    with contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, temporary, ignore_errors=True)
        folder = undo.enter_context(contextlib.closing(Folder(temporary)))
        for lock in (_WRITER, _ROWS, _GATE):
            with folder.file(lock, os.O_CREAT):
                pass
        folder.become_writer()
        fill(folder)
        folder.sync_names()
        try:
            os.rename(temporary, path)  # It fails if another process got there first, whose folder is not empty.
        except OSError as error:
            raise exists if os.path.lexists(path) else error from None
        with contextlib.suppress(PermissionError), contextlib.closing(Folder(parent)) as above:
            above.sync_names()
        undo.pop_all()
    folder.path = path
    return folder
