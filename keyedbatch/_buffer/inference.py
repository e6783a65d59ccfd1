"""Describe the rows that come first, as `collate` reads them. A `Ragged` leaf is described anew until it has values."""

import copy
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._buffer.layout import Dense, Description, Layout, Uneven, dtype_name
from keyedbatch._buffer.settings import Settings
from keyedbatch._buffer.values import fields_in, leaf_values, object_column, ragged_column, storable
from keyedbatch._collate.leaves import make_leaf
from keyedbatch._collate.options import Options, Remedies
from keyedbatch._collate.samples import Collation
from keyedbatch._columns.column import Column
from keyedbatch._constant import Constant
from keyedbatch._core.node import Node
from keyedbatch._core.outline import class_name
from keyedbatch._core.pairs import describe
from keyedbatch._core.values import as_leaf, read
from keyedbatch._files.objects import as_json
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.masks import MAX_ELEMENTS
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.protocols import SEQUENCES, array_items
from keyedbatch._reading.records import is_labelled_row, is_record, own_size
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.dtypes import is_blank, is_numeric_array
from keyedbatch._rules.errors import MAX_DEPTH, locate, too_deep
from keyedbatch._rules.keys import Path

# A tensor of more bytes than this for a row has its own table, since a record's fields are copied twice when read.
RECORD_FIELD_BYTES = 512

_REMEDIES = Remedies(
    uneven="name this key in ragged= when the Buffer is made",
    missing="give it to every sample",
    objects="to keep Python objects, map the key to object in dtypes=",
)


def layout_of_rows(rows: list[Any], settings: Settings) -> tuple[Layout, Any]:
    """The layout of these rows, and their columns."""
    for row in rows:
        if not (is_record(row) or is_labelled_row(row)):
            raise ValueError(f"a row is a mapping of keys to values, found {describe(row)}; give it a key")
    samples = [fields_in(row, is_row=True) if isinstance(row, tuple) else row for row in rows]
    options = _options(settings)
    batch = Collation(options).samples(samples)
    options.check_used()
    layout, columns = layout_of_columns(batch, settings)
    # An empty list shows no kind of item, and as a tensor it could never hold any. A column can hold any list later.
    firsts = zip(layout.leaves, leaf_values(layout.root, rows[0], is_row=True))
    lists = [a.path for a, first in firsts if isinstance(a, Dense) and a.field.shape == (0,) and type(first) is list]
    if any([path not in settings.dtypes for path in lists]):
        return layout_of_rows(rows, settings._replace(dtypes=dict.fromkeys(lists, object) | settings.dtypes))
    return layout, columns


def layout_of_columns(record: Any, settings: Settings) -> tuple[Layout, Any]:
    """The layout of a container or a mapping of columns, and those columns as they were read."""
    options = _options(settings)
    description, columns = _describe_branch(record, (), (), options)
    options.check_used()
    layout = Layout(description)
    if not layout.leaves:
        raise ValueError("a row needs at least one value, but these have none")
    return layout, columns


def _options(settings: Settings) -> Options:
    return Options(
        pad=None,
        masks=None,
        ragged=settings.ragged,
        side="right",
        length=None,
        multiple_of=None,
        dtypes=settings.dtypes,
        defaults=None,
        batch_dims=1,
        ragged_dims=1,
        max_elements=MAX_ELEMENTS,
        remedies=_REMEDIES,
    )


def _describe_branch(record: Any, path: Path, inner: Shape, options: Options) -> tuple[Description, dict[str, Any]]:
    if len(path) >= MAX_DEPTH:
        raise too_deep()
    size, names = own_size(record), None
    if size is not None and len(size) > len(inner):
        inner, names = tuple(size[1:]), list(record.names or ())
    entries, columns = {}, {}
    for key, value in fields_in(record, is_row=False).items():
        try:
            value = read(value)
            is_branch = isinstance(value, dict) and options.dtypes.entries.get((*path, key)) is not object
            describer = _describe_branch if is_branch else _describe_leaf
            entries[key], columns[key] = describer(value, (*path, key), inner, options)
        except Exception as error:
            raise locate(error, key) from error.__cause__
    cls = class_name(record._classes[0]) if isinstance(record, Node) else None
    return {
        "class": cls,
        "inner": list(inner),
        "names": names if any(names or ()) else None,
        "entries": entries,
    }, columns


def _describe_leaf(value: Any, path: Path, inner: Shape, options: Options) -> tuple[Description, Any]:
    rule = options.rule(path)
    if isinstance(value, Constant):
        return {"kind": "constant", "value": json.loads(str(as_json(value.value), "utf-8", "surrogatepass"))}, value
    if rule.dtype is object:
        return {"kind": "objects"}, object_column(value)
    if rule.is_named and isinstance(value, np.ndarray) and not is_numeric_array(value):
        value = array_items(value)
    if not (rule.is_named or rule.ragged) and _are_empty_lists(value):
        return {"kind": "objects"}, value
    if isinstance(value, SEQUENCES) and len(value) and (rule.is_named or not isinstance(value, Column)):
        leaf = make_leaf(value, set(map(type, value)), path, rule, options, with_mask=False)[0]
        value = list(value) if leaf is None else leaf
    value = as_leaf(value)
    if isinstance(value, Ragged) or (isinstance(value, Tensor) and rule.ragged and (rule.is_named or value.ndim > 1)):
        flat = ragged_column(value, like=None, dtype=rule.dtype)
        return _describe_ragged(flat, rule.dtype, len(flat.levels)), value
    if not isinstance(value, Tensor):
        if rule.is_named and not isinstance(value, SEQUENCES):
            raise ValueError(f"ragged= or dtypes= names this key, so it holds numbers; found {describe(value)}")
        return {"kind": "objects"}, value
    dtype, shape = rule.dtype or storable(value).dtype, value.shape[1:]
    in_record = shape.numel() * dtype.itemsize <= RECORD_FIELD_BYTES
    return {"kind": "tensor", "dtype": dtype_name(dtype), "shape": list(shape), "in_record": in_record}, value


def _are_empty_lists(value: Any) -> bool:
    return type(value) is list and len(value) > 0 and all(type(item) is list and not item for item in value)


def _describe_ragged(flat: Flat, dtype: torch.dtype | None, levels: int) -> Description:
    values = flat.values
    if len(values) and not values.numel():
        raise ValueError(f"ragged values of shape {tuple(values.shape[1:])} hold nothing; store their number instead")
    return {
        "kind": "ragged",
        "dtype": dtype_name(dtype or values.dtype),
        "shape": [] if is_blank(values) else list(values.shape[1:]),
        "levels": levels,
        "names": list(flat.names) if flat.names and len(flat.levels) == levels else None,
        "settled": not is_blank(values) and 0 not in values.shape[1:],
    }


def settled(layout: Layout, columns: list[Any], settings: Settings) -> Layout:
    """The layout after what these columns show of the `Ragged` leaves that have held nothing so far."""
    description = layout.description
    for leaf, column in zip(layout.leaves, columns):
        if isinstance(leaf, Uneven) and not leaf.is_settled:
            dtype, levels = _options(settings).rule(leaf.path).dtype, 1 + len(leaf.lengths)
            try:
                flat = ragged_column(column, like=None, dtype=dtype)
                entry = _describe_ragged(flat, dtype, max(levels, len(flat.levels)))
            except Exception as error:
                raise locate(error, *leaf.path) from error.__cause__
            if entry["names"] is None and leaf.names and entry["levels"] == levels:
                entry["names"] = list(leaf.names)
            if entry["settled"] or entry["levels"] > levels:
                branch = description = copy.deepcopy(description)
                for key in leaf.path[:-1]:
                    branch = branch["entries"][key]
                branch["entries"][leaf.path[-1]] = entry
    return layout if description is layout.description else Layout(description)
