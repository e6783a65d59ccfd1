"""Rows of every kind of leaf, each of which follows from its number, so that a torn or stale one shows."""

import contextlib
import os
import signal
import traceback
import warnings

import numpy as np

import keyedbatch as kb

RAGGED = ["tokens", "lines", ("next", "boxes")]


def row(n, length=None):
    length = n * 7 % 11 if length is None else length
    return {
        "n": n,
        "obs": np.full(3, n % 1000, np.float32),
        "image": np.full(600, n % 251, np.uint8),
        "text": f"строка {n} " * length,
        "tokens": list(range(n, n + length * 20)),
        "lines": [[n] * (n % 3), [n]][: n % 4],
        "extra": [None, b"\0\xff" * (n % 3), {"k": [n, 0.5]}, "a\0b"][n % 4],
        "next": {"boxes": np.full((length, 2), n % 1000, np.float32), "done": n % 2 == 0},
    }


def plain(value):
    """Nested dicts and lists, from a row as it is given or as it is read."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def rows_of(batch):
    return [plain(batch[i]) for i in range(batch.batch_size[0])]


def new(capacity=None, **options):
    return kb.Buffer(capacity, ragged=RAGGED, dtypes={"extra": object}, **options)


def whole_numbers(batch):
    """The numbers of a batch's rows, each of which must be whole."""
    numbers = batch["n"].tolist() if batch.numel() else []
    assert rows_of(batch) == [plain(row(n)) for n in numbers]
    return numbers


@contextlib.contextmanager
def forked(fn):
    """Run `fn` in a child. Yields a function that waits for its exit code, after killing it if asked."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Newer Pythons warn of forking with threads.
        pid = os.fork()
    if pid == 0:
        try:
            fn()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    codes = []

    def finish(kill=False):
        if kill:
            os.kill(pid, signal.SIGKILL)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return codes[0]

    try:
        yield finish
    finally:
        if not codes:
            finish(kill=True)
