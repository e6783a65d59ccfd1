"""Put a new file at a path, whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import BinaryIO

from keyedbatch._packing.locks import has_writer, without_writers
from keyedbatch._packing.mapping import is_mapped_writable
from keyedbatch._packing.system import flush_to_disk


def temporary_beside(path: str) -> str:
    """A new hidden name in the same folder, from which a rename can reach `path`."""
    parent, name = os.path.split(path)
    return os.path.join(parent, f".{name[:40]}.{os.urandom(6).hex()}.tmp")


@contextlib.contextmanager
def new_file(path: str, *, overwrite: bool) -> Iterator[BinaryIO]:
    """A file to write, which appears at `path` once it is whole. Without `overwrite`, it replaces only an empty one."""
    temporary = temporary_beside(path)
    replaces = os.path.exists(path)
    if replaces:
        if not (os.path.isfile(path) and os.access(path, os.W_OK)):
            raise PermissionError(f"{path} is not a regular file that may be written; choose another path")
        # Refuse before the work, as well as after it. Where there are no locks, only our own writers can be seen.
        with without_writers(path, only_if_empty=not overwrite):
            if is_mapped_writable(path):
                raise has_writer(path)
    try:
        with open(temporary, "xb") as file:
            if replaces:
                shutil.copymode(path, temporary)
            yield file
            if replaces:  # Without this, a power cut could take the old contents and leave no new ones.
                file.flush()
                flush_to_disk(file.fileno())
        _publish(temporary, path, overwrite=overwrite)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)


def _publish(temporary: str, path: str, *, overwrite: bool) -> None:
    try:
        os.link(temporary, path)  # Unlike a rename, this fails if another process got there first.
    except OSError:
        # If the file system has no links, an empty file gives those who compete for the path something to lock.
        with open(path, "ab"):
            pass
        with without_writers(path, only_if_empty=not overwrite):
            os.replace(temporary, path)
