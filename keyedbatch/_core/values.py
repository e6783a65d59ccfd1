"""What a user's value becomes, and the batch size that values share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._columns.column import Column
from keyedbatch._core.node import Node
from keyedbatch._ragged.parse import SEQUENCES, Nest, check_nesting
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.dtypes import NUMBERS, from_array, is_numeric_array
from keyedbatch._rules.errors import MAX_DEPTH, NotNumbersError, too_deep


def as_leaf(value: Any) -> Any:
    """Convert anything but a mapping to a tensor, a list (a column) or a constant."""
    if isinstance(value, (Tensor, Ragged, Column, str)) or value is None:
        return value
    if is_numeric_array(value):
        return from_array(value)
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "OUST" or value.ndim == 0 else _array_items(value)
    if isinstance(value, NUMBERS):
        return torch.tensor(value) if torch.compiler.is_compiling() else Nest([value]).numbers(None)[0].clone()
    if not isinstance(value, SEQUENCES):
        return value
    if torch.compiler.is_dynamo_compiling():
        return _traced_list(value)
    try:
        return Nest(value).dense(None, "pad it with kb.pad, or keep it unpadded as a kb.Ragged")
    except NotNumbersError:
        check_nesting(value)
        return value if type(value) is list else list(value)


def _array_items(array: Any) -> list[Any]:
    """Unlike `tolist`, this keeps dates and records as what they are."""
    return list(array) if array.ndim == 1 else [_array_items(row) for row in array]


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


def as_dict(mapping: Any) -> dict[Any, Any]:
    if type(mapping) is dict or isinstance(mapping, Node):
        return mapping
    return {key: mapping[key] for key in mapping.keys()}  # noqa: SIM118 (a TensorDict iterates over rows)


def own_size(mapping: Any) -> Shape | None:
    """The batch size that a mapping, such as a `TensorDict`, brings along."""
    size = None if type(mapping) is dict else getattr(mapping, "batch_size", None)
    return size if isinstance(size, torch.Size) else None


def leading_shapes(entries: Any, ndim: int, open_all: bool = False, depth: int = 0) -> list[Shape]:
    """Up to `ndim` leading sizes of every value with a shape, before any is converted."""
    if depth >= MAX_DEPTH:
        raise too_deep()
    shapes: list[Shape] = []
    for value in as_dict(entries).values():
        if isinstance(value, (Tensor, np.ndarray)):
            shapes.append(value.shape[:ndim])
        elif isinstance(value, Ragged):
            shapes.append(value.batch_size[:ndim])
        elif isinstance(value, Mapping):
            size = own_size(value)
            if size is None or (open_all and len(size) < ndim):
                shapes += leading_shapes(value, ndim, open_all, depth + 1)
            elif size or leading_shapes(value, ndim, open_all, depth + 1):  # Constants alone fit any batch size.
                shapes.append(size[:ndim])
        elif isinstance(value, (*SEQUENCES, *NUMBERS)):
            shapes.append(_list_shape(value, ndim))
    return shapes


def _list_shape(value: Any, ndim: int) -> Shape:
    if ndim == 0 or not isinstance(value, SEQUENCES):
        return tuple(value.shape[:ndim]) if isinstance(value, (Tensor, np.ndarray)) else ()
    return (len(value), *(_list_shape(value[0], ndim - 1) if value else ()))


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
    raise ValueError(f"no leaf has {ndim} dimensions to read a batch size from; pass batch_size= or fewer batch_dims")
