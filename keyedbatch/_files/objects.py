"""Columns and constants as JSON text, in tensors of bytes."""

import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keyedbatch._rules.errors import MAX_DEPTH, locate, too_deep, type_name
from keyedbatch._rules.keys import Path

_EXACT = frozenset([str, int, bool, type(None)])
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))
# A string takes up to four bytes a character, so a long column is never made into one.
_ROWS_AT_ONCE = 4096


def _check(value: object, depth: int = 0) -> None:
    """Refuse what would not come back equal. A subclass of `str`, such as NumPy's, comes back as a `str`."""
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    if isinstance(value, list):
        items = value
    elif type(value) is dict and all([isinstance(key, str) for key in value]):
        items = list(value.values())
    elif type(value) in _EXACT or isinstance(value, str) or (type(value) is float and math.isfinite(value)):
        return
    else:
        raise ValueError(
            f"objects are stored as JSON, which cannot hold the {type_name(value)} {value!r:.60} exactly; "
            "convert it, or exclude() the key"
        )
    if not _EXACT.issuperset(map(type, items)):
        for item in items:
            _check(item, depth + 1)


def as_json(value: object) -> bytes:
    _check(value)
    return _ENCODER.encode(value).encode("utf-8", "surrogatepass")


def _as_tensor(value: object) -> Tensor:
    if isinstance(value, list) and value:
        text = bytearray(b"[")
        for start in range(0, len(value), _ROWS_AT_ONCE):
            text += memoryview(as_json(value[start : start + _ROWS_AT_ONCE]))[1:-1]
            text += b","
        text[-1:] = b"]"
    else:
        text = bytearray(as_json(value))
    return torch.frombuffer(text, dtype=torch.uint8)


def objects_as_tensors(outline: Any, add: Callable[[Path, Tensor], int], path: Path = ()) -> Any:
    """The outline with each object replaced by a tensor of its text, which `add` stores and gives a position."""
    if type(outline) is int or "lengths" in outline:
        return outline
    if "object" in outline:
        try:
            return {"json": add(path, _as_tensor(outline["object"]))}
        except ValueError as error:
            raise locate(error, *path) from None
    if "constant" in outline:
        return {"constant": objects_as_tensors(outline["constant"], add, path)}
    if "list" in outline:
        return {"list": [objects_as_tensors(item, add, (*path, str(i))) for i, item in enumerate(outline["list"])]}
    field = "dict" if "dict" in outline else "entries"
    return outline | {field: {key: objects_as_tensors(item, add, (*path, key)) for key, item in outline[field].items()}}
