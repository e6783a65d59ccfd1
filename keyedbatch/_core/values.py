"""What a user's value becomes, and the batch size that values share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._columns.column import Column
from keyedbatch._core.node import Node
from keyedbatch._ragged.parse import Nest, check_nesting
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.objects import check_constant
from keyedbatch._reading.protocols import SEQUENCES, array_items, unwrap
from keyedbatch._reading.records import Batch, describes_tensor, fields_of, holds_arrays, is_record, own_size
from keyedbatch._reading.runs import Runs
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.dtypes import NUMBERS, from_array, is_numeric_array
from keyedbatch._rules.errors import MAX_DEPTH, NotNumbersError, locate, too_deep
from keyedbatch._rules.keys import as_path


def read(value: Any) -> Any:
    """A value in a form that shows its shape: see `_reading.protocols`. Lists and arrays are not yet converted."""
    if isinstance(value, (Node, Ragged)):
        return value
    if is_record(value) and not describes_tensor(value):
        return fields_of(value)
    if isinstance(value, tuple) and holds_arrays(value):
        raise ValueError(
            "a tuple of tensors or arrays is ambiguous; pass a list if its items are rows, or a dict if they are fields"
        )
    return read_item(value)


def read_item(value: Any) -> Any:
    """`read`, for a value in a sample, where records and tuples are for `collate` to take apart."""
    value = unwrap(value)
    if isinstance(value, Runs):
        return Ragged._make(value.values, value.levels)
    if not isinstance(value, Tensor) or not value.is_nested:
        return value
    is_uneven_first = value.layout is torch.jagged and isinstance(value.shape[1], torch.SymInt)
    return Ragged.from_jagged(value) if is_uneven_first else Ragged(value)


def read_all(entries: dict[Any, Any], depth: int = 0) -> dict[Any, Any]:
    """`read` at every depth, so that each value is read once, though its shape is needed before it is stored."""
    if depth >= MAX_DEPTH:
        raise too_deep()
    changed = {}
    for key, value in entries.items():
        kind = type(value)
        if (kind is Tensor and not value.is_nested) or kind is list or kind is np.ndarray:
            continue
        try:
            result = value if kind is dict else read(value)
            result = read_all(result, depth + 1) if type(result) in (dict, Batch) else result
        except Exception as error:
            raise locate(error, *as_path(key)) from error.__cause__
        if result is not value:
            changed[key] = result
    if not changed:
        return entries
    merged = {**entries, **changed}
    return Batch(merged, entries.batch_size, entries.names) if type(entries) is Batch else merged


def as_leaf(value: Any) -> Any:
    """Convert a value to a tensor, a `Ragged`, a list (a column) or a constant. A record gives a dict of its fields."""
    if type(value) is np.ndarray and is_numeric_array(value):
        return from_array(value)
    if type(value) is not list:
        value = read(value)
        if isinstance(value, (Tensor, Ragged, Column, dict, str)) or value is None:
            return value
        if is_numeric_array(value):
            return from_array(value)
        if isinstance(value, np.ndarray):
            return array_items(value)
        if isinstance(value, NUMBERS):
            return torch.tensor(value) if torch.compiler.is_compiling() else Nest([value]).numbers(None)[0].clone()
        if not isinstance(value, SEQUENCES):
            check_constant(value)
            return value
    if torch.compiler.is_dynamo_compiling():
        return _traced_list(value)
    try:
        return Nest(value, keeps_columns=True).dense(None, "pad it with kb.pad, or keep it unpadded as a kb.Ragged")
    except NotNumbersError:
        check_nesting(value)
        return value if type(value) is list else list(value)


def _traced_list(value: Any) -> Any:
    """Convert nested lists without `struct`, which Dynamo cannot trace."""
    items = _innermost(value)
    if not all([isinstance(item, (Tensor, np.ndarray, *NUMBERS)) for item in items]):
        return list(value)
    return _stacked(value) if any([isinstance(item, (Tensor, np.ndarray)) for item in items]) else torch.tensor(value)


def _innermost(value: Any) -> list[Any]:
    return [item for row in value for item in _innermost(row)] if isinstance(value, SEQUENCES) else [value]


def _stacked(value: Any) -> Tensor:
    """Unlike `torch.tensor`, this keeps gradients."""
    return torch.stack([_stacked(row) for row in value]) if isinstance(value, SEQUENCES) else torch.as_tensor(value)


def as_dict(record: Any) -> dict[Any, Any]:
    return record if type(record) is dict or isinstance(record, Node) else fields_of(record)


def leading_shapes(entries: dict[Any, Any], ndim: int, open_all: bool = False) -> list[Shape]:
    """Up to `ndim` leading sizes of the values, less some repeats, in a container or in what `read_all` gave."""
    shapes: list[Shape] = []
    rows = -1  # The last shape, if it has one dimension. Comparing that is quicker than slicing another.
    for value in dict.values(entries):
        if isinstance(value, (Tensor, np.ndarray)):
            shape = value.shape
            if not (shape and shape[0] == rows):
                shapes.append(shape[:ndim])
                rows = shape[0] if shape and ndim == 1 else -1
        elif isinstance(value, Ragged):
            shapes.append(value.batch_size[:ndim])
        elif isinstance(value, dict):
            size = own_size(value)
            if size is None or (open_all and len(size) < ndim):
                shapes += leading_shapes(value, ndim, open_all)
            elif size or leading_shapes(value, ndim, open_all):  # Constants alone fit any batch size.
                shapes.append(size[:ndim])
        elif isinstance(value, (*SEQUENCES, *NUMBERS)):
            shape = _list_shape(value, ndim)
            if len(shape) == ndim or 0 not in shape:  # An empty list cannot show the dimensions inside it.
                shapes.append(shape)
    return shapes


def _list_shape(value: Any, ndim: int) -> Shape:
    if not isinstance(value, SEQUENCES):
        return tuple(value.shape[:ndim]) if isinstance(value, (Tensor, np.ndarray)) else ()
    if ndim < 2 or not value:
        return (len(value),)[:ndim]
    return (len(value), *_list_shape(unwrap(value[0]), ndim - 1))


def infer_size(entries: Any, ndim: int) -> Shape:
    """The first `ndim` dimensions if all values share them, or else the first one, or else none."""
    shapes = leading_shapes(entries, ndim)
    if shapes and len(shapes[0]) == ndim and all([shape == shapes[0] for shape in shapes]):
        return shapes[0]
    return infer_size(entries, 1) if ndim > 1 else ()


def size_of_rank(entries: Any, ndim: int) -> Shape:
    """The size that `batch_dims=ndim` asks for. Whether all values have it is checked as they are stored."""
    if ndim < 0:
        raise ValueError(f"batch_dims cannot be negative, found {ndim}")
    shapes = leading_shapes(entries, ndim, open_all=True) if ndim else [()]
    for shape in shapes:
        if len(shape) == ndim:
            return shape
    raise ValueError(f"no leaf has {ndim} dimensions to read a batch size from; lower batch_dims, or unsqueeze() first")
