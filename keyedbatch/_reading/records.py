"""Values with named fields, which become nested containers."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._columns.column import Column
from keyedbatch._columns.items import types_of
from keyedbatch._columns.lines import ATOMS
from keyedbatch._constant import Constant
from keyedbatch._reading.runs import Nestable
from keyedbatch._rules.errors import MAX_DEPTH, locate, too_deep

# Asking a value whether it is a `Mapping` or a dataclass takes longer than storing it.
_NO_FIELDS = ATOMS | {Tensor, np.ndarray, list, tuple, Column}


class Batch(dict[str, Any]):
    """The fields of a record that has a batch size of its own, as a `TensorDict` does."""

    def __init__(self, fields: Mapping[str, Any], batch_size: torch.Size, names: Sequence[str | None] | None) -> None:
        super().__init__(fields)
        self.batch_size, self.names = batch_size, names


def own_size(record: object) -> torch.Size | None:
    """The batch size that a record, such as a `TensorDict`, brings along."""
    size = None if type(record) is dict else getattr(record, "batch_size", None)
    return size if isinstance(size, torch.Size) else None


def field_names(value: object) -> Sequence[str] | None:
    """The names of a namedtuple's items. The results of `torch.max` and the like have them too."""
    if not isinstance(value, tuple) or type(value) is tuple:
        return None
    return getattr(value, "_fields", None) or getattr(value, "__match_args__", None)


def is_record(value: object) -> bool:
    if type(value) in _NO_FIELDS:
        return False
    if isinstance(value, (dict, Mapping)) or field_names(value) is not None:
        return True
    return dataclasses.is_dataclass(value) and not isinstance(value, (type, Nestable, Tensor, Constant))


def describes_tensor(record: Any) -> bool:
    """Whether a dataclass is a shape and a dtype. accelerate rebuilds a batch around these, as placeholders."""
    if not dataclasses.is_dataclass(record):
        return False
    parts = [getattr(record, field.name) for field in dataclasses.fields(record)]
    return {torch.Size, torch.dtype} <= types_of(parts) and not holds_arrays(parts)


def fields_of(record: Any) -> dict[Any, Any]:
    """The fields of what `is_record` accepts, or of anything with `keys()`. Their values are not yet read."""
    if type(record) is dict or type(record) is Batch:
        return record
    size = own_size(record)
    if size is not None:
        return Batch(_batch_fields(record), size, getattr(record, "names", None))
    return _plain_fields(record)


def _plain_fields(record: Any) -> dict[Any, Any]:
    names = field_names(record)
    if names is not None:
        return dict(zip(names, record))
    if dataclasses.is_dataclass(record) and not isinstance(record, Mapping):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    keys = list(record.keys())  # A `TensorDict` iterates over rows.
    fields = {key: record[key] for key in keys}
    check_distinct(keys)
    return fields


def check_distinct(names: Sequence[Any]) -> None:
    """Unlike a mapping, a table can repeat a name."""
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise locate(ValueError("several columns have this name; rename them"), repeated)


def _batch_fields(record: Any) -> dict[Any, Any]:
    """Indexing a `TensorDict` unwraps its objects, and then one list for the whole batch looks like rows."""
    fields = _plain_fields(record)
    library = sys.modules.get("tensordict")  # It is loaded if the record comes from it.
    if library is None or not library.is_tensor_collection(record):
        return fields
    for key, stored in record.items():
        if isinstance(stored, library.NonTensorStack):
            fields[key] = Column(stored.tolist())
        elif isinstance(stored, library.UnbatchedTensor):
            fields[key] = Constant(stored.as_subclass(Tensor))
        elif library.is_non_tensor(stored):
            is_bare = isinstance(stored.data, (str, bytes, type(None), Constant))
            fields[key] = stored.data if is_bare else Constant(stored.data)
    return fields


def is_labelled_row(sample: Any) -> bool:
    """Whether a sample has a string for a label on each item, as a pandas row does."""
    kind = type(sample)
    return hasattr(kind, "keys") and hasattr(kind, "__getitem__") and types_of(list(sample.keys())) == {str}


def sample_fields(sample: Any) -> dict[Any, Any]:
    """`fields_of`, for a sample. The objects in one row of a `TensorDict` belong to that row, not to the batch."""
    return _plain_fields(sample) if own_size(sample) == () else fields_of(sample)


def holds_arrays(items: Sequence[Any]) -> bool:
    """Whether there is a tensor or an array at any depth. A tuple of those may be meant as rows or as fields."""
    for _ in range(MAX_DEPTH):
        kinds = types_of(items)
        if any([issubclass(kind, (Tensor, np.ndarray, Nestable)) for kind in kinds]):
            return True
        if not any([issubclass(kind, (tuple, list, Mapping)) for kind in kinds]):
            return False
        inner = [item for item in items if isinstance(item, (tuple, list, Mapping))]
        if not torch.compiler.is_dynamo_compiling():  # A list that contains itself would double at each level.
            inner = list({id(item): item for item in inner}.values())
        items = [part for item in inner for part in (item.values() if isinstance(item, Mapping) else item)]
    raise too_deep()


def numbered(items: Sequence[Any]) -> dict[str, Any]:
    """The fields of a plain tuple in a sample."""
    return {str(position): item for position, item in enumerate(items)}
