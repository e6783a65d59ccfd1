"""Keep a row as it is now. An iterator may refill the same arrays, lists and dicts for its next row."""

import array
import collections
import copy
import dataclasses
from typing import Any

import numpy as np
from torch import Tensor

from keyedbatch._columns.lines import ATOMS
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.records import is_labelled_row, is_record, own_size, sample_fields
from keyedbatch._rules.errors import MAX_DEPTH, too_deep


def snapshot(value: Any, depth: int = 0) -> Any:
    """A copy that is read as `value` would be. `deepcopy` would copy all that a tensor is a view of, or refuse it."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return copy.deepcopy(value)
    if isinstance(value, (np.ndarray, array.array, bytearray)):
        return copy.copy(value)
    if kind in (list, tuple, collections.deque):
        return kind(value if ATOMS.issuperset(map(type, value)) else [snapshot(item, depth + 1) for item in value])
    if isinstance(value, Ragged) or (is_record(value) and own_size(value) is not None):
        return value.clone()
    if is_record(value) or is_labelled_row(value):
        return _rebuilt(value, {key: snapshot(field, depth + 1) for key, field in sample_fields(value).items()})
    return value


def _rebuilt(record: Any, fields: dict[Any, Any]) -> Any:
    """Named tuples and dataclasses keep their type, since a column refuses them and would take a dict."""
    if isinstance(record, tuple) and hasattr(record, "_make"):
        return record._make(fields.values())
    if not dataclasses.is_dataclass(record) or hasattr(record, "keys"):
        return fields
    result = copy.copy(record)
    for name, field in fields.items():
        object.__setattr__(result, name, field)  # It may be frozen.
    return result
