"""The one reader of foreign values. Every way in passes what it does not know through here.

`unwrap(value)` gives one of the forms below, or else the value itself, for which `objects.check_constant` decides.

- a tensor or an array, from the array and DLPack protocols and Arrow's numbers;
- a list, from any `Sequence`, or a `Column` where the items are known to be objects;
- `Runs`, from Arrow's lists;
- a dict, from a table. Its values may need unwrapping in turn.

A record, such as a mapping or a dataclass, stays as it is, for `records.fields_of`.

`_core.values.as_leaf` then makes what a container stores, and `parse.Nest` reads numbers out of nested lists. A sample
differs in two ways: it may be `records.is_labelled_row`, and its tuples that `records.holds_arrays` are `numbered`.
"""

import array
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._reading import arrow
from keyedbatch._reading.objects import WHOLES
from keyedbatch._reading.records import fields_of, is_non_tensor, is_record, non_tensor_leaf
from keyedbatch._reading.runs import Nestable
from keyedbatch._rules.dtypes import NUMBERS

SEQUENCES = (list, tuple, range)
_NATIVE = (np.ndarray, *SEQUENCES, Nestable, *WHOLES, *NUMBERS, np.generic)


def unwrap(value: Any) -> Any:
    # Tensors are tested alone, since Dynamo in torch 2.14 refuses to test one against some of the others.
    if isinstance(value, Tensor) or isinstance(value, _NATIVE) or is_record(value):  # noqa: SIM101
        return value
    if is_non_tensor(value):
        return non_tensor_leaf(value)
    if arrow.is_polars_objects(value):
        return value.to_list()
    value = _as_series(value)
    kind = type(value)
    if hasattr(kind, "columns") and hasattr(kind, "keys"):
        return fields_of(value)
    # Arrow would turn the NaNs of a NumPy-backed column into nulls. In all others, only Arrow shows nulls and lists.
    if arrow.offers_arrow(value) and not isinstance(getattr(value, "dtype", None), np.dtype):
        return _from_arrow(value)
    if hasattr(kind, "__dlpack__"):
        return torch.from_dlpack(value).clone()  # type: ignore[attr-defined]  # Its owner may hold it immutable.
    if isinstance(value, (array.array, memoryview)):
        return np.array(value)
    # An image of PIL has an array interface too. With neither length nor shape, it is an object.
    is_array = hasattr(kind, "__array__") or hasattr(value, "__array_interface__")
    if is_array and (hasattr(kind, "__len__") or hasattr(value, "shape")):
        return np.asanyarray(value)
    return list(value) if isinstance(value, Sequence) else value


def _as_series(value: Any) -> Any:
    """pandas' arrays and indexes show their nulls only as a Series. An index is immutable, so it is copied."""
    pandas = None if torch.compiler.is_dynamo_compiling() else sys.modules.get("pandas")
    if pandas is None or not isinstance(value, (pandas.Index, pandas.api.extensions.ExtensionArray)):
        return value
    flat = value.to_flat_index() if isinstance(value, pandas.MultiIndex) else value
    return pandas.Series(flat, dtype=flat.dtype, copy=True)


def _from_arrow(value: Any) -> Any:
    if not hasattr(value, "dtype"):
        return arrow.read_chunks(arrow.chunks_of(value))
    # A pandas or Polars column can also be read without Arrow, which may be missing, or lack a type for its items.
    chunks = arrow.faithful_chunks(value)
    if chunks is not None:
        return arrow.read_chunks(chunks)
    numbers = np.asarray(value)
    return list(value) if numbers.dtype.kind == "f" and np.isnan(numbers).any() else numbers  # A NaN may be a null.


def array_items(objects: Any) -> Any:
    """An array of anything but numbers, as nested lists. Unlike `tolist`, this keeps dates and records as they are."""
    if objects.dtype.kind in "OUST":
        return objects.tolist()
    if objects.ndim == 0:
        return objects[()]
    return list(objects) if objects.ndim == 1 else [array_items(row) for row in objects]
