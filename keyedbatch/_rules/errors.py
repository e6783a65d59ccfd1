"""Errors that name the key path they arose at."""

from collections.abc import Iterable

import torch

MAX_DEPTH = 64


class RefusedError(ValueError, RuntimeError):
    """A value that torch refused, with the key that it is under. It is both a `ValueError` and a `RuntimeError`."""

    __module__ = "keyedbatch"  # Tracebacks name it by this.


class NotNumbersError(ValueError):
    """Nested lists hold a string or another object, so they may be meant as a column."""


_PLAIN = (ValueError, KeyError, IndexError, TypeError, NotImplementedError, RefusedError, NotNumbersError)


def show(path: tuple[str, ...]) -> str:
    """Spell a path as a user would type it."""
    return repr(path[0] if len(path) == 1 else path)


def type_name(value: object) -> str:
    """The name of a value's class, or what the value is to a user if that class is private."""
    kind = type(value)
    if kind.__module__.startswith(("keyedbatch._ops.", "keyedbatch._reading.")):
        return "dict" if isinstance(value, dict) else "sequence of rows"
    return kind.__name__


def listed(items: Iterable[object], most: int = 8) -> str:
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest or "none"


def locate(error: Exception, *keys: str) -> Exception:
    """Return `error` with `keys` put before the path it names. Each level of a recursion adds its own key.

    Other libraries' exception classes, such as out-of-memory errors, pass unchanged.
    """
    kind = RefusedError if type(error) is RuntimeError else type(error)
    if torch.compiler.is_dynamo_compiling() or kind not in _PLAIN:
        return error
    text = str(error.args[0] if len(error.args) == 1 else error)
    path, text = error.__dict__.get("located", ((), text))
    path = (*keys, *path)
    shown = show(path) if len(path) <= 12 else f"{show(path[:6])[:-1]}, ..., {show(path[-2:])[1:]}"
    result = kind(f"key {shown}: {text}" if path else text)
    result.__dict__.update(error.__dict__, located=(path, text))  # With its notes, if it has any.
    return result.with_traceback(error.__traceback__)


def too_deep() -> ValueError:
    return ValueError(f"nesting is deeper than {MAX_DEPTH} levels, or the data contains itself; flatten it")


def missing_key(path: tuple[str, ...], found: Iterable[str]) -> KeyError:
    return KeyError(f"no key {show(path)}; the keys at that level are {listed(map(repr, found))}")


def different_keys(
    expected: Iterable[str],
    found: Iterable[str],
    whose: str,
    *,
    remedy: str = "the keys must be the same, so add it or drop it with select() or exclude()",
) -> Exception:
    """The error for two key sets that should be equal, located at the first key that differs."""
    ours, theirs = dict.fromkeys(expected), dict.fromkeys(found)
    lacking = [key for key in ours if key not in theirs]
    if lacking:
        return locate(KeyError(f"missing from {whose}; {remedy}"), lacking[0])
    return locate(KeyError(f"found only in {whose}; {remedy}"), next(key for key in theirs if key not in ours))
