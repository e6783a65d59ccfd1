"""Tell which rows came through a power cut, before which the system wrote out pages in any order it liked.

A row's check is a sum with a term for each table and log, so that rewriting a field costs only that field's table.
"""

import functools
import hashlib
import itertools
import zlib
from collections.abc import Iterable

import numpy as np
import torch

from keyedbatch._buffer.arrays import HostArray, Numbers
from keyedbatch._buffer.layout import plain_spec
from keyedbatch._buffer.store import Log, on_host

CHECKS = plain_spec("checks", torch.uint32, on_host=True)
MASK = 0xFFFFFFFF


def table_terms(entries: memoryview, places: Numbers, width: int) -> Numbers:
    starts = (places * width).tolist()
    return np.array([zlib.crc32(entries[start : start + width]) for start in starts], np.int64)


def _log_terms(log: Log, places: Numbers) -> Numbers:
    """A span that cannot be one gets a term at random, as any other damage does."""
    ring, terms = on_host(log.ring), []
    memory, size, width = ring.memory, len(ring.memory), ring.width
    for position, count in zip(*[part.tolist() for part in log.spans_at(places)]):
        start = position * width % (size or 1)
        stop = start + count * width
        term = zlib.crc32(memory[start:stop], position & MASK)
        terms.append(term if stop <= size else zlib.crc32(memory[: stop - size], term))
    return np.array(terms, np.int64)


def checks_of(serials: Numbers, slots: int, tables: Iterable[HostArray], logs: Iterable[Log]) -> Numbers:
    """The checks of rows as they are stored."""
    places = serials % slots
    terms = [table_terms(table.memory, places, table.width) for table in tables]
    return sum([*terms, *[_log_terms(log, places) for log in logs]], serials + 1) & MASK


def surviving(first: int, flushed: int, end: int, damaged: list[int]) -> tuple[int, int]:
    """Consecutive rows without damage: those that begin with the flushed rows, or if none is left, the most."""
    runs = [(before + 1, after) for before, after in itertools.pairwise([first - 1, *damaged, end])]
    return runs[0] if first < flushed else max(runs, key=lambda run: run[1] - run[0])


@functools.cache
def _boot() -> bytes:
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return file.read()
    except OSError:
        return b""


def witness(identity: tuple[int, int]) -> int:
    """A number for this folder since this machine last started, or 0 if that is unknown.

    While it stays the same, all that a writer wrote is seen, even if it was killed and nothing has reached the disk.
    """
    digest = hashlib.sha256(_boot() + repr(identity).encode()).digest()
    return int.from_bytes(digest[:7], "little") if _boot() else 0
