"""The options that a buffer was made with."""

from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, NamedTuple

import torch

from keyedbatch._buffer.layout import Description, dtype_name, dtype_named
from keyedbatch._rules.dims import as_int
from keyedbatch._rules.keys import Key, Path, as_path


class Settings(NamedTuple):
    """The keys of `ragged` and `dtypes` are paths, or `...`, as `collate` takes them."""

    capacity: int | None
    ragged: tuple[Path | EllipsisType, ...]
    dtypes: dict[Path | EllipsisType, Any]

    def describe(self) -> Description:
        """`...` is the empty path."""
        return {
            "capacity": self.capacity,
            "ragged": [_spelt(path) for path in self.ragged],
            "dtypes": [[_spelt(p), "object" if d is object else dtype_name(d)] for p, d in self.dtypes.items()],
        }


def _spelt(path: Path | EllipsisType) -> list[str]:
    return [] if path is ... else list(path)


def _path(key: Key | EllipsisType) -> Path | EllipsisType:
    return key if key is ... else as_path(key)


def read_settings(capacity: Any, ragged: Iterable[Key | EllipsisType], dtypes: Mapping[Any, Any] | None) -> Settings:
    if capacity is not None:
        try:
            capacity = as_int(capacity)
        except TypeError:
            raise TypeError(f"capacity is an int, or None to grow; found {capacity!r:.60}") from None
        if capacity < 1:
            raise ValueError(f"capacity is at least 1, or None to grow; found {capacity}")
    if not isinstance(ragged, Iterable):
        raise TypeError(f"ragged= lists keys, as in ['tokens']; found {ragged!r:.60}")
    if dtypes is not None and not isinstance(dtypes, Mapping):
        raise TypeError(f"dtypes= maps keys to dtypes, as in {{'time': torch.float64}}; found {dtypes!r:.60}")
    for dtype in (dtypes or {}).values():
        if dtype is not object and not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtypes= takes torch dtypes, such as torch.float32, or object; found {dtype!r:.60}")
    paths = tuple([_path(key) for key in ([ragged] if isinstance(ragged, str) else ragged)])
    return Settings(capacity, paths, {_path(key): dtype for key, dtype in (dtypes or {}).items()})


def described_settings(description: Description) -> Settings:
    dtypes = {tuple(p) or ...: object if d == "object" else dtype_named(d) for p, d in description["dtypes"]}
    return read_settings(description["capacity"], [tuple(path) or ... for path in description["ragged"]], dtypes)
