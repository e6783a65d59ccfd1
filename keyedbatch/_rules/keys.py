"""Keys are strings; paths are tuples of strings."""

from typing import Any, TypeAlias

Path: TypeAlias = tuple[str, ...]
Key: TypeAlias = str | Path


def is_key(key: Any) -> bool:
    """A path may be made of paths, as `("next", key)` is if `key` is one."""
    if not isinstance(key, tuple):
        return isinstance(key, str)
    for part in key:
        if not (isinstance(part, str) or (isinstance(part, tuple) and is_key(part))):
            return False
    return len(key) > 0


def as_path(key: Any) -> Path:
    if isinstance(key, str):
        return (key,)
    if not is_key(key):
        raise ValueError(f"a key is a string or a tuple of strings, found {key!r}; convert it with str()")
    for part in key:
        if not isinstance(part, str):
            return tuple([name for inner in key for name in as_path(inner)])
    return tuple(key)
