"""Values with named fields, which become nested containers."""

import dataclasses
import functools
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
    if type(value) is dict:
        return True
    if type(value) in _NO_FIELDS or is_non_tensor(value):
        return False
    if isinstance(value, (dict, Mapping)) or field_names(value) is not None:
        return True
    return dataclasses.is_dataclass(value) and not isinstance(value, (type, Nestable, Tensor, Constant))


def is_non_tensor(value: object) -> bool:
    """Whether this is one of tensordict's wrappers of objects. They look like records, but have no fields."""
    if torch.compiler.is_dynamo_compiling() or not str(type(value).__module__).startswith("tensordict."):
        return False
    return bool(sys.modules["tensordict"].is_non_tensor(value))


def non_tensor_leaf(stored: Any) -> Any:
    """The column or constant in what `is_non_tensor`."""
    if isinstance(stored, sys.modules["tensordict"].NonTensorStack):
        return Column(stored.tolist())
    return stored.data if isinstance(stored.data, (str, bytes, type(None), Constant)) else Constant(stored.data)


def describes_tensor(record: Any) -> bool:
    """Whether a dataclass is a shape and a dtype. accelerate rebuilds a batch around these, as placeholders."""
    # In torch 2.11, Dynamo cannot ask a subclass of dict or tuple whether it is a dataclass.
    if isinstance(record, (dict, tuple)) or not dataclasses.is_dataclass(record):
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
    if not isinstance(record, Mapping) and dataclasses.is_dataclass(record):
        fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        if not torch.compiler.is_dynamo_compiling() and own_size(record) is None:
            _check_attributes(record, fields)
        return fields
    if own_size(record) is not None:
        _check_stacked_keys(record)
    keys = list(record.keys())  # A `TensorDict` iterates over rows.
    fields = {key: record[key] for key in keys}
    check_distinct(keys)
    return fields | named_index(record)


def _check_attributes(record: Any, fields: dict[str, Any]) -> None:
    """A cached property can be computed again, and a private attribute without tensors is the class's own affair."""
    for name, value in getattr(record, "__dict__", {}).items():
        if name in fields or isinstance(getattr(type(record), name, None), functools.cached_property):
            continue
        if not name.startswith("_") or holds_arrays([value]):
            raise ValueError(
                f"{type(record).__name__}.{name} is not a field, so it would be lost; declare it with "
                "dataclasses.field(init=False), or pass a dict"
            )


def _check_stacked_keys(record: Any) -> None:
    """A lazy stack of tensordict lists only the keys that all its members have."""
    library = sys.modules.get("tensordict")
    if library is None or not isinstance(record, library.LazyStackedTensorDict):
        return
    shared = set(record.keys())
    for member in record.tensordicts:
        _check_stacked_keys(member)
        extra = set(member.keys()) - shared
        if extra:
            error = ValueError("only some members of this lazy stack have this key; give it to all, or exclude() it")
            raise locate(error, min(extra))


def named_index(table: Any) -> dict[str, Any]:
    """The levels of a pandas frame's index that have a name, and are not among its columns already."""
    if not (hasattr(type(table), "columns") and hasattr(type(table), "iloc")):
        return {}
    levels = [(name, table.index.get_level_values(at)) for at, name in enumerate(table.index.names) if name is not None]
    check_distinct([name for name, _ in levels])
    for name, level in levels:
        if name in table.columns and not level.equals(sys.modules["pandas"].Index(table[name])):
            raise locate(ValueError("the index and a column have this name, but differ; rename one"), str(name))
    return {str(name): level for name, level in levels if name not in table.columns}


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
        if isinstance(stored, library.UnbatchedTensor):
            fields[key] = Constant(_payload(stored))
        elif library.is_non_tensor(stored):
            fields[key] = non_tensor_leaf(stored)
    return fields


def _payload(unbatched: Any) -> Tensor:
    """The plain tensor of an `UnbatchedTensor`, which wraps one or is one, depending on the version of torch."""
    if hasattr(unbatched, "__tensor_flatten__"):
        return getattr(unbatched, unbatched.__tensor_flatten__()[0][0])  # type: ignore[no-any-return]
    return unbatched.as_subclass(Tensor)  # type: ignore[no-any-return]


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
