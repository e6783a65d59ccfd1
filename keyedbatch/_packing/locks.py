"""Keep a file from being replaced while any process has it mapped for writing.

A writer holds a shared `flock`, and whoever replaces the file holds an exclusive one for that moment. On Linux a lock
lasts as long as a mapping that was made through its descriptor, so it needs no open file and ends with the process.
"""

import contextlib
import errno
import gc
import os
import sys
import time
from collections.abc import Iterator
from typing import BinaryIO

_PAUSE = 0.005
# Another save holds its exclusive lock for one rename. A lock that lasts this many pauses is some other program's.
_PATIENCE = 400
# Another save that is looking for writers holds a shared lock for an instant, so one sighting proves nothing.
_SIGHTINGS = 10


def has_writer(path: str) -> ValueError:
    return ValueError(
        f"{path} is open for writing, here or in another process. Those writes already reach the file, and would be "
        "lost if it were replaced; delete the writable container and its views first, or choose another path"
    )


def _try_lock(file: BinaryIO, kind: str) -> bool:
    """False if a lock stands in the way. Where the system or the file system has no locks, none does."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, getattr(fcntl, kind) | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True


def _is_at(file: BinaryIO, path: str) -> bool:
    return os.path.samestat(os.fstat(file.fileno()), os.stat(path))


@contextlib.contextmanager
def open_as_writer(path: str) -> Iterator[BinaryIO]:
    """The file at `path`, which stays there for as long as a mapping of it lives."""
    for _ in range(_PATIENCE):
        with open(path, "r+b") as file:
            if _try_lock(file, "LOCK_SH") and _is_at(file, path):
                yield file
                return
        time.sleep(_PAUSE)
    raise BlockingIOError(errno.EAGAIN, "another program has locked the file; release that lock first", path)


@contextlib.contextmanager
def without_writers(path: str, *, only_if_empty: bool) -> Iterator[None]:
    """Keep writers away from the file at `path`, so that it can be replaced. Refuses if it has one."""
    sightings = 0
    for _ in range(_PATIENCE):
        with open(path, "r+b") as file:
            if only_if_empty and os.fstat(file.fileno()).st_size:
                raise FileExistsError(f"{path} exists; open it with load(writable=True), or pass overwrite=True")
            if sys.platform == "win32":  # It replaces no file that is open or mapped, by us or by a writer.
                break
            if _try_lock(file, "LOCK_EX"):
                try:
                    if _is_at(file, path):
                        yield
                        return
                finally:
                    _try_lock(file, "LOCK_UN")  # A process forked meanwhile would keep it.
            elif _try_lock(file, "LOCK_SH") and _is_at(file, path):
                sightings += 1
        if sightings == 2:
            gc.collect()  # The writer may be garbage in a cycle.
        if sightings == _SIGHTINGS:
            raise has_writer(path)
        time.sleep(_PAUSE)
    yield  # Under another program's exclusive lock, there can be no writer.
