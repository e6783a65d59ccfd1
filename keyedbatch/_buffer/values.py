"""Hold given values to a layout, by the rules of a row write. A column here is one leaf's values for several rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._buffer.layout import Branch, Dense, Fixed, Objects, Uneven
from keyedbatch._columns import nesting
from keyedbatch._constant import Constant
from keyedbatch._core.node import Node
from keyedbatch._core.pairs import describe
from keyedbatch._core.values import as_leaf, read_item
from keyedbatch._packing.buffers import is_dense
from keyedbatch._packing.subclasses import bare
from keyedbatch._ragged.build import read_nested, read_rows
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.parse import Nest
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.protocols import SEQUENCES, array_items
from keyedbatch._reading.records import fields_of, is_labelled_row, is_record, numbered, sample_fields
from keyedbatch._rules.dtypes import NUMBERS, cast, fill_value, is_numeric_array
from keyedbatch._rules.errors import different_keys, locate
from keyedbatch._rules.keys import as_path
from keyedbatch._writes.objects import check_constant

_UNEVEN = "give all rows one shape, or name this key in ragged= when the Buffer is made"


def fields_in(record: Any, *, is_row: bool) -> dict[str, Any]:
    """A record's values by string keys: a key that is a path becomes a nested dict."""
    if isinstance(record, Node):
        return dict(dict.items(record))
    if is_row and type(record) is tuple:
        return numbered(record)
    if not (is_record(record) or is_labelled_row(record)):
        raise ValueError(f"expected a mapping of keys to values, found {describe(record)}")
    fields: dict[str, Any] = {}
    for key, value in (sample_fields(record) if is_row else fields_of(record)).items():
        first, *rest = as_path(key)
        value = {tuple(rest): value} if rest else value
        if first in fields:
            value = fields_in(fields[first], is_row=is_row) | _as_paths(fields[first], value, is_row=is_row)
        fields[first] = value
    return fields


def _as_paths(earlier: Any, later: Any, *, is_row: bool) -> dict[Any, Any]:
    """The fields of `later`, under keys that differ from those of `earlier`, so that a merge drops nothing."""
    taken = fields_in(earlier, is_row=is_row)
    return {(key,) if key in taken else key: value for key, value in fields_in(later, is_row=is_row).items()}


def leaf_values(branch: Branch, record: Any, *, is_row: bool) -> list[Any]:
    """The record's value for each leaf, in order."""
    try:
        fields = fields_in(record, is_row=is_row)
        if fields.keys() != branch.entries.keys():
            remedy = "every row has the keys of the Buffer's first"
            raise different_keys(branch.entries, fields, "the given row" + "s" * (not is_row), remedy=remedy)
    except Exception as error:
        raise locate(error, *branch.path) from error.__cause__
    values = []
    for key, entry in branch.entries.items():
        values += leaf_values(entry, fields[key], is_row=is_row) if isinstance(entry, Branch) else [fields[key]]
    return values


def storable(tensor: Tensor) -> Tensor:
    if not is_dense(tensor) or tensor.is_meta:
        raise ValueError("a Buffer holds dense tensors with values only; convert this one, or leave its key out")
    return bare(tensor)


def _as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    value = read_item(value)
    if isinstance(value, np.ndarray) and value.dtype == object:  # This is how pandas holds a column of lists.
        value = value.tolist()
    if not isinstance(value, NUMBERS):
        value = Nest(value).dense(dtype, _UNEVEN) if isinstance(value, SEQUENCES) else as_leaf(value)
        if not isinstance(value, Tensor):
            raise ValueError(f"expected numbers, as in the Buffer's first row; found {describe(value)}")
        value = storable(value)
    try:
        if isinstance(value, Tensor):
            return cast(value, dtype)
        return torch.tensor(fill_value(value, dtype), dtype=dtype, device="cpu")
    except ValueError as error:
        raise ValueError(f"{error}. A Buffer's dtypes are those of its first row, unless dtypes= gives them") from None


def dense_item(leaf: Dense, value: Any) -> Tensor:
    """One row's tensor. Unlike a write to rows that exist, this does not spread a number over features."""
    tensor = _as_tensor(value, leaf.field.dtype)
    if tensor.shape != leaf.field.shape:
        raise ValueError(f"expected shape {leaf.field.shape}, found {tuple(tensor.shape)}; {_UNEVEN}")
    return tensor


def dense_column(leaf: Dense, value: Any) -> Tensor:
    tensor = _as_tensor(value, leaf.field.dtype)
    if tensor.ndim == 0:
        raise ValueError("expected a value for each row, found one number; append() takes a single row")
    if tensor.shape[1:] != leaf.field.shape and tensor.shape != (0,):
        found = tuple(tensor.shape[1:])
        raise ValueError(f"expected rows of shape {leaf.field.shape}, found {found}; {_UNEVEN}")
    return tensor


def ragged_column(value: Any, *, like: Uneven | None, dtype: torch.dtype | None) -> Flat:
    """Rows with one batch dimension. Innermost lists are features if `like` has those."""
    value = read_item(value)
    if isinstance(value, Ragged):
        return value._flat.lowered(1)
    value = as_leaf(value) if is_numeric_array(value) else value
    if isinstance(value, Tensor) and value.ndim > 1:
        return Flat(storable(value).flatten(0, 1), [torch.full([len(value)], value.shape[1], device="cpu")])
    if not isinstance(value, (*SEQUENCES, np.ndarray)):
        raise ValueError(f"expected a sequence in each row, found {describe(value)}")
    if like is None or not like.is_settled:
        return read_nested(value, dtype=dtype)
    nothing = torch.empty((0, *like.values.shape), dtype=like.values.dtype, device="cpu")
    model = Flat(nothing, [torch.zeros(0, dtype=torch.long, device="cpu")] * (1 + len(like.lengths)))
    rows = read_rows(value, model, batch_dims=0, inner_dims=1)
    if len(rows.levels) == 1:
        raise ValueError("expected a sequence in each row, found a number; put it in a list")
    return Flat(rows.values, rows.levels[1:])


def fit_levels(leaf: Uneven, flat: Flat) -> Flat:
    """The rows with the leaf's levels and dtype. Rows that hold nothing cannot show their depth or their features."""
    levels, depth, values = list(flat.levels), 1 + len(leaf.lengths), storable(flat.values)
    while len(levels) < depth and values.ndim > 1 + len(leaf.values.shape):  # An array, where lists came first.
        levels.append(torch.full([len(values)], values.shape[1], device="cpu"))
        values = values.flatten(0, 1)
    is_empty = len(values) == 0
    if is_empty and not any(map(len, levels[depth:])):
        levels = (levels + [levels[0].new_zeros(0)] * depth)[:depth]
    if len(levels) != depth or not (is_empty or values.shape[1:] == leaf.values.shape):
        raise ValueError(
            f"expected {depth} ragged levels over values of shape {leaf.values.shape}, as in the Buffer's earlier "
            f"rows; found {len(levels)} over {tuple(values.shape[1:])}"
        )
    fitted = Flat(cast(values, leaf.values.dtype), [level.cpu() for level in levels])
    fitted.raised((len(levels[0]), *leaf.inner))  # This refuses rows that are uneven within batch dimensions.
    return fitted


def object_item(leaf: Objects, value: Any) -> Any:
    """One row's item: nested lists, if its container has further batch dimensions."""
    return nesting.nest(nesting.items_of(value, leaf.inner), leaf.inner) if leaf.inner else value


def object_column(value: Any) -> Any:
    """A list with an item for each row, or else one value for them all."""
    value = read_item(value)
    if isinstance(value, np.ndarray):
        return value.tolist() if is_numeric_array(value) else array_items(value)
    if isinstance(value, (Tensor, Ragged)):
        return value.tolist()
    if is_record(value):
        raise ValueError(f"this key holds objects, so give a list with one for each row; found {describe(value)}")
    return list(value) if isinstance(value, SEQUENCES) else value


def check_fixed(leaf: Fixed, values: list[Any]) -> None:
    check_constant(Constant(leaf.value), values)
