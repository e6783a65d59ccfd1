"""A container as an Arrow table."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._columns.items import as_lists, types_of
from keyedbatch._constant import Constant
from keyedbatch._core.node import Node
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.arrow import pyarrow
from keyedbatch._rules.errors import locate


def to_arrow(node: Node) -> Any:
    if node._ndim != 1:
        raise ValueError(
            f"a table has one batch dimension, found batch_size {tuple(node.batch_size)}; use reshape(-1), or "
            "from more dimensions with_batch_dims(1), which makes the others lists"
        )
    return pyarrow().Table.from_batches([pyarrow().RecordBatch.from_struct_array(_struct(node, node.batch_size[0]))])


def _struct(node: Node, rows: int) -> Any:
    pa, arrays = pyarrow(), {}
    for key, value in dict.items(node):
        try:
            arrays[key] = _array(value, rows)
        except Exception as error:
            raise locate(error, key) from error.__cause__
    kind = pa.struct([(key, array.type) for key, array in arrays.items()])
    return pa.Array.from_buffers(kind, rows, [None], children=list(arrays.values()))


def _array(value: Any, rows: int) -> Any:
    pa = pyarrow()
    if isinstance(value, Node):
        return _struct(value, rows)
    if isinstance(value, Tensor):
        return _numbers(value)
    if isinstance(value, Ragged):
        flat = value._flat.lowered(1)
        array = _numbers(flat.values)
        for offsets in reversed(flat.offsets):
            array = pa.LargeListArray.from_arrays(_numbers(offsets), array)
        return array
    if isinstance(value, list):
        return _objects(as_lists(value))
    item = value.value if isinstance(value, Constant) else value
    single = _numbers(item[None]) if isinstance(item, Tensor) else _objects([item])
    return single.take(pa.repeat(0, rows))


def _numbers(tensor: Tensor) -> Any:
    """A copy, since those who hold an Arrow array count on it never changing."""
    pa = pyarrow()
    try:
        own = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        array = pa.array(own.view(-1).numpy(force=True))
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"Arrow cannot hold this tensor of {tensor.dtype} ({error}); cast or exclude() it") from None
    for dim in range(tensor.ndim - 1, 0, -1):
        kind = pa.list_(array.type, tensor.shape[dim])
        array = pa.Array.from_buffers(kind, math.prod(tensor.shape[:dim]), [None], children=[array])
    return array


def _objects(items: list[Any]) -> Any:
    pa = pyarrow()
    try:
        array = _exact_array(items)
        if isinstance(array, pa.ChunkedArray):  # Strings beyond 2 GB come in chunks, which a struct cannot hold.
            large = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
            return array.cast(large.get(array.type, array.type)).combine_chunks()
        return array
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise ValueError(f"Arrow has no one type for these items ({error}); convert or exclude() them") from None


def _exact_array(items: list[Any]) -> Any:
    """pyarrow picks a type by some of the items, and bends the others to it."""
    pa = pyarrow()
    array, kinds = pa.array(items), types_of(items) - {type(None)}
    if len(kinds) <= 1 and kinds <= {str, bytes, int, float, bool}:
        return array
    kept = array.to_pylist()
    if not _is_kept(items, kept) and _in_nanoseconds(array.type) != array.type:
        array = pa.array(items, _in_nanoseconds(array.type))
        kept = array.to_pylist()
    for item, stored in zip(items, kept):
        if not _is_kept(item, stored):
            raise TypeError(f"{item!r:.60} would become {stored!r:.60}")
    return array


def _in_nanoseconds(kind: Any) -> Any:
    """pyarrow infers microseconds even for pandas' times."""
    pa = pyarrow()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("ns", kind.tz)
    if pa.types.is_duration(kind):
        return pa.duration("ns")
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _in_nanoseconds(field.type)) for field in kind])
    return pa.list_(_in_nanoseconds(kind.value_type)) if pa.types.is_list(kind) else kind


def _is_kept(item: Any, stored: Any) -> bool:
    if isinstance(stored, list):
        return len(item) == len(stored) and all(map(_is_kept, item, stored))
    if isinstance(stored, dict):
        is_alike = isinstance(item, dict) and item.keys() == stored.keys()
        return is_alike and all(_is_kept(item[key], stored[key]) for key in stored)
    if isinstance(item, (bool, np.bool_)) != isinstance(stored, bool):
        return False
    return bool(item == stored or (item != item and (stored is None or stored != stored)))
