"""The items of a column as bytes. Each starts with a byte that says whether text, bytes or JSON follows."""

import itertools
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from keyedbatch._files.objects import as_json
from keyedbatch._packing.buffers import Bytes
from keyedbatch._rules.errors import type_name

# Text that holds a NUL is stored as JSON, so a NUL among texts is always a tag, and many can be split in one call.
TEXT, BYTES, JSON = b"\0", b"\1", b"\2"


def encode(item: Any) -> bytes:
    if isinstance(item, str) and "\0" not in item:
        return TEXT + item.encode("utf-8", "surrogatepass")
    if isinstance(item, (bytes, bytearray)):
        return BYTES + item
    # The kind tells a duration from a number, which NumPy's classes do not.
    is_number = isinstance(item, np.generic) and item.dtype.kind in "biufc"
    if is_number or (isinstance(item, np.ndarray) and item.dtype.kind in "OUT"):
        item = item.tolist()
    elif isinstance(item, (np.ndarray, Tensor)):
        raise ValueError(
            f"this key is stored as JSON, which cannot hold this {type_name(item)}; pass tolist(), or if the first row "
            "had an empty list here, name the key in ragged= when the Buffer is made"
        )
    return JSON + as_json(item)


def encode_all(items: list[Any]) -> tuple[Bytes, NDArray[np.int64]]:
    """The items' bytes end to end, and how many each has."""
    parts = list(map(encode, items))
    return np.frombuffer(bytearray().join(parts), np.uint8), np.fromiter(map(len, parts), np.int64, len(parts))


def decode(data: bytes) -> Any:
    tag, rest = data[:1], data[1:]
    if tag == BYTES:
        return rest
    text = rest.decode("utf-8", "surrogatepass")
    return text if tag == TEXT else json.loads(text)


def decode_texts(data: Bytes, firsts: NDArray[np.int64]) -> list[str] | None:
    """The items that start at these places of `data`, if all of them are text."""
    if np.count_nonzero(data[firsts]):
        return None
    return str(data.data, "utf-8", "surrogatepass").split("\0")[1:]


def decode_all(data: Bytes, firsts: NDArray[np.int64]) -> list[Any]:
    whole = data.tobytes()
    return [decode(whole[start:end]) for start, end in itertools.pairwise([*firsts.tolist(), len(whole)])]
