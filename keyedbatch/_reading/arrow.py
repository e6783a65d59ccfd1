"""Arrow arrays as tensors, runs, columns and dicts of those. pyarrow is imported only when one is met."""

import importlib
import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from keyedbatch._columns.nesting import build
from keyedbatch._reading.records import check_distinct
from keyedbatch._reading.runs import Runs
from keyedbatch._rules.errors import locate

# The pieces of one column, of which there is at least one. They are never joined in Arrow, whose offsets may overflow.
Chunks: TypeAlias = list[Any]


def pyarrow() -> ModuleType:
    try:
        return sys.modules.get("pyarrow") or importlib.import_module("pyarrow")
    except ImportError:
        raise ImportError("Arrow data needs pyarrow; run: pip install 'keyedbatch[arrow]'") from None


def is_dataset(value: object) -> bool:
    """A `datasets.Dataset` has no Arrow stream of its own."""
    return all(hasattr(type(value), name) for name in ("with_format", "column_names", "format", "__len__"))


def offers_arrow(value: object) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") or hasattr(type(value), "__arrow_c_array__") or is_dataset(value)


def is_polars_objects(column: Any) -> bool:
    """Polars hands such a column to Arrow as the addresses of its objects."""
    return _is_from_polars(column) and type(getattr(column, "dtype", None)).__name__ == "Object"


def _is_from_polars(value: object) -> bool:
    return any([str(kind.__module__).startswith("polars.") for kind in type(value).__mro__])


def chunks_of(source: Any) -> Chunks:
    """What `offers_arrow`, as pyarrow's arrays. A table is an array of structs."""
    pa = pyarrow()
    if _is_from_polars(source) and hasattr(source, "get_columns"):
        for column in filter(is_polars_objects, source.get_columns()):
            error = ValueError("Arrow cannot carry Polars' Object columns; use BatchedDict(frame.to_dict())")
            raise locate(error, column.name)
    if is_dataset(source):
        source = _table_of(source)
    if isinstance(source, pa.RecordBatch):
        source = source.to_struct_array()
    if isinstance(source, pa.Array):
        return [source]
    # Memory that passes through the C interface is marked read-only, so pyarrow's own objects go around it.
    if isinstance(source, pa.Table):
        return [batch.to_struct_array() for batch in source.to_batches()] or [pa.nulls(0, pa.struct(source.schema))]
    if not hasattr(source, "__arrow_c_stream__"):
        return [pa.array(source)]
    chunked = source if isinstance(source, pa.ChunkedArray) else pa.chunked_array(source)
    return chunked.chunks or [pa.nulls(0, chunked.type)]


def faithful_chunks(column: Any) -> Chunks | None:
    """`chunks_of`, if pyarrow is there and has a type for the items. Periods would arrive as bare integers."""
    try:
        pa = pyarrow()
    except ImportError:
        return None
    try:
        chunks = chunks_of(column)
    except pa.ArrowException:
        return None
    return None if isinstance(chunks[0].type, pa.BaseExtensionType) else chunks


def _table_of(dataset: Any) -> Any:
    """Its `data` ignores `shuffle`, `select` and `filter`. Indexing does not."""
    chosen = dataset.format
    if chosen["type"] == "custom":
        raise ValueError("this Dataset has a transform, which Arrow would skip; kb.collate its rows, or use map()")
    table = dataset.with_format("arrow")[:]
    if not chosen["output_all_columns"]:
        table = table.select([name for name in table.column_names if name in chosen["columns"]])
    return table.combine_chunks()  # A shuffled one comes in a chunk per row.


def read_chunks(chunks: Chunks, *, share: bool = False) -> Any:
    """A tensor, `Runs`, a column, or for structs a dict. With `share`, tensors may be on Arrow's writable memory."""
    pa = pyarrow()
    if pa.types.is_struct(chunks[0].type) and not _has_nulls(chunks):
        names = [field.name for field in chunks[0].type]
        check_distinct(names)
        fields = {}
        for position, name in enumerate(names):
            try:
                fields[name] = read_chunks([chunk.field(position) for chunk in chunks], share=share)
            except Exception as error:
                raise locate(error, name) from error.__cause__
        return fields
    numbers = _numbers(chunks, share=share)
    if numbers is not None:
        return numbers
    for chunk in chunks:
        _check_times(chunk)
    items = [item for chunk in chunks for item in chunk.to_pylist()]
    return build(items, (len(items),))


def _check_times(array: Any) -> None:
    """`datetime.time` has no nanoseconds, and pyarrow drops them without a word."""
    pa, kind = pyarrow(), array.type
    if "time64[ns]" not in str(kind):
        return
    if pa.types.is_time64(kind):
        try:
            array.cast(pa.time64("us"))
        except pa.ArrowInvalid:
            raise ValueError("Python's times have no nanoseconds; cast to int64, or round to microseconds") from None
    elif pa.types.is_struct(kind):
        for field in array.flatten():
            _check_times(field)
    elif pa.types.is_dictionary(kind):
        _check_times(array.dictionary_decode())
    elif hasattr(array, "values"):
        _check_times(array.values if pa.types.is_map(kind) else array.flatten())


def _has_nulls(chunks: Chunks) -> bool:
    return any([chunk.null_count for chunk in chunks])


def _numbers(chunks: Chunks, *, share: bool) -> Tensor | Runs | None:
    """None unless these are numbers, or lists of them at any depth, without a null."""
    pa, kind = pyarrow(), chunks[0].type
    if _has_nulls(chunks):
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return _flat(chunks, share=share)
    if pa.types.is_dictionary(kind):
        plain = pa.types.is_primitive(kind.value_type) or pa.types.is_nested(kind.value_type)
        return _numbers([chunk.dictionary_decode() for chunk in chunks], share=share) if plain else None
    if isinstance(kind, pa.BaseExtensionType):
        return _tensors(chunks, share=share) if hasattr(kind, "shape") else None
    uneven = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
    if not isinstance(kind, (pa.FixedSizeListType, *uneven)):
        return None
    inner = _numbers([_items(chunk) for chunk in chunks], share=share)
    rows = sum(map(len, chunks))
    if inner is None:
        return None
    if isinstance(kind, uneven):
        lengths = torch.from_numpy(np.concatenate([_lengths(chunk) for chunk in chunks], dtype=np.int64))
    elif isinstance(inner, Runs):
        lengths = torch.full((rows,), kind.list_size, device="cpu")
    else:
        return inner.view(rows, kind.list_size, *inner.shape[1:])
    return Runs(inner.values, [lengths, *inner.levels]) if isinstance(inner, Runs) else Runs(inner, [lengths])


def _items(lists: Any) -> Any:
    """The items of lists without a null, end to end. `flatten` runs a kernel, which costs more than a small table."""
    if hasattr(lists, "sizes") or not len(lists):
        return lists.flatten()
    if not hasattr(lists, "offsets"):
        return lists.values.slice(lists.offset * lists.type.list_size, len(lists) * lists.type.list_size)
    offsets = lists.offsets.to_numpy()
    return lists.values.slice(int(offsets[0]), int(offsets[-1] - offsets[0]))


def _lengths(lists: Any) -> Any:
    """A list view has `sizes`, since its lists may lie anywhere. An empty array need not have any offset."""
    if hasattr(lists, "sizes") or not len(lists):
        return lists.value_lengths().to_numpy()
    offsets = lists.offsets.to_numpy()
    return offsets[1:] - offsets[:-1]


def _flat(chunks: Chunks, *, share: bool) -> Tensor:
    arrays = [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]
    first, dtype = chunks[0], arrays[0].dtype
    # Torch has no read-only tensors, and a write to a read-only mapping would kill the process. Bools are packed bits.
    if share and len(chunks) == 1 and len(first) and dtype.kind != "b" and first.buffers()[1].is_mutable:
        return torch.from_numpy(np.frombuffer(first.buffers()[1], dtype, len(first), first.offset * dtype.itemsize))
    return torch.from_numpy(np.concatenate(arrays))


def _tensors(chunks: Chunks, *, share: bool) -> Tensor | Runs | None:
    """The tensor types of Arrow, Ray Data and datasets store lists, and give the shape of one row."""
    kind = chunks[0].type
    stored = _numbers([chunk.storage for chunk in chunks], share=share)
    if stored is None or None in kind.shape:
        return stored
    values = stored.values if isinstance(stored, Runs) else stored
    tensor = values.view(sum(map(len, chunks)), *kind.shape)
    order = getattr(kind, "permutation", None)
    return tensor.permute(0, *[dim + 1 for dim in order]) if order else tensor
