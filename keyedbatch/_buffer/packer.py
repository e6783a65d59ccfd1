"""One row straight to bytes, without a tensor for each value, which is tens of times quicker than a block of one row.

It has no errors of its own. A row that it cannot take goes to `blocks`, which stores it or says what is wrong.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from keyedbatch._buffer import values
from keyedbatch._buffer.arrays import has_numpy_dtype, numpy_dtype
from keyedbatch._buffer.blocks import ragged_runs
from keyedbatch._buffer.layout import RECORDS, Branch, Dense, Field, Layout, Leaf, Objects, Uneven
from keyedbatch._buffer.objects import encode
from keyedbatch._packing.buffers import materialized
from keyedbatch._rules.dims import Shape

# `struct` refuses a number that these codes cannot hold, and rounds floats as torch does.
_CODES = {
    **dict(zip([torch.int8, torch.int16, torch.int32, torch.int64], "bhiq")),
    **dict(zip([torch.uint8, torch.uint16, torch.uint32, torch.uint64], "BHIQ")),
    torch.float32: "f",
    torch.float64: "d",
}
_INTEGERS: frozenset[type] = frozenset([bool, int, *[np.dtype(code).type for code in "bhilqBHILQ"]])
_REALS = _INTEGERS | {float, np.float32, np.float64}
_BOOLS: frozenset[type] = frozenset([bool, np.bool_])

# The fields of the record, the entries of the other tables, and the runs.
Packed: TypeAlias = tuple[list[Any], list[bytes], list[bytes]]
Adder: TypeAlias = Callable[[Any, Packed], None]


class _Step(NamedTuple):
    """What to do with a key's value. The most usual ones go into the record as they are, without a call."""

    key: str
    numbers: frozenset[type]
    shape: Shape | None
    dtype: np.dtype[Any] | None
    add: Adder


class _UnusualError(Exception):
    pass


class Packer:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self._add_row = _branch_adder(layout.root, to_device=device.type != "cpu")
        fields = [leaf.field for leaf in layout.leaves if isinstance(leaf, Dense) and leaf.table == RECORDS]
        self._record = struct.Struct("<" + "".join([_code(field) or f"{field.width}s" for field in fields])).pack

    def pack(self, row: Any) -> tuple[list[bytes], list[bytes]] | None:
        """An entry for each table and a run for each log, or None."""
        packed: Packed = [], [], []
        try:
            self._add_row(row, packed)
            fields, entries, runs = packed
            return [self._record(*fields), *entries] if fields else entries, runs
        except Exception:
            return None


def _code(field: Field) -> str | None:
    """The code for a field that is a single number."""
    if field.shape:
        return None
    return "?" if field.dtype is torch.bool else _CODES.get(field.dtype)


def _own_dtype(field: Field) -> np.dtype[Any] | None:
    """The dtype of arrays whose bytes are already right, if NumPy has one."""
    return numpy_dtype(field.dtype) if has_numpy_dtype(field.dtype) else None


def _branch_adder(branch: Branch, *, to_device: bool) -> Adder:
    # Python unpacks plain tuples faster than named ones.
    steps: list[Any] = [tuple(_step(key, entry, to_device=to_device)) for key, entry in branch.entries.items()]

    def add(record: Any, packed: Packed) -> None:
        if type(record) is not dict:
            record = values.fields_in(record, is_row=True)
        if len(record) != len(steps):
            raise _UnusualError
        fields = packed[0]
        for key, numbers, shape, dtype, add_other in steps:
            value = record[key]
            if type(value) in numbers:
                fields.append(value)
            elif type(value) is ndarray and value.shape == shape and value.dtype == dtype:
                fields.append(value.tobytes())
            else:
                add_other(value, packed)

    return add


def _step(key: str, entry: Branch | Leaf, *, to_device: bool) -> _Step:
    if isinstance(entry, Branch):
        return _Step(key, frozenset(), None, None, _branch_adder(entry, to_device=to_device))
    if not isinstance(entry, Dense):
        return _Step(key, frozenset(), None, None, _other_adder(entry, to_device=to_device))
    field, add = entry.field, _dense_adder(entry, to_device=to_device)
    code, dtype = _code(field), _own_dtype(field)
    if code is not None:
        return _Step(key, _BOOLS if code == "?" else _REALS if code in "fd" else _INTEGERS, None, None, add)
    return _Step(key, frozenset(), field.shape if entry.table == RECORDS and dtype is not None else None, dtype, add)


def _bytes_of(tensor: Tensor, *, to_device: bool) -> bytes:
    # What goes from device to device should not pass through the host, and `string_at` takes its size as a C int.
    if (to_device and not tensor.is_cpu) or tensor.nbytes >= 2**31:
        raise _UnusualError
    source = materialized(tensor)
    return ctypes.string_at(source.data_ptr(), source.nbytes)


def _sequence_reader(field: Field, *, to_device: bool) -> Callable[[Any], bytes | None]:
    """A function for the bytes of any number of values of this dtype and shape, if they come in a usual form."""
    dtype, code, shape = _own_dtype(field), None if field.shape else _CODES.get(field.dtype), field.shape
    rank = 1 + len(shape)

    def read(value: Any) -> bytes | None:
        kind = type(value)
        if kind is ndarray and value.ndim == rank and value.shape[1:] == shape:
            return value.tobytes() if dtype is not None and value.dtype == dtype else None
        if kind is Tensor and value.dtype is field.dtype and value.ndim == rank and value.shape[1:] == shape:
            return _bytes_of(values.storable(value), to_device=to_device)
        if (kind is list or kind is tuple) and (code is not None or not value) and _REALS.issuperset(map(type, value)):
            return struct.pack(f"<{len(value)}{code or 'x'}", *value)
        return None

    return read


def _dense_adder(leaf: Dense, *, to_device: bool) -> Adder:
    field, place, is_number = leaf.field, int(leaf.table != RECORDS), _code(leaf.field) is not None
    read = _sequence_reader(field._replace(shape=field.shape[1:]), to_device=to_device)

    def add_number(value: Any, packed: Packed) -> None:
        if not (type(value) is Tensor and value.dtype is field.dtype and value.ndim == 0):
            value = values.dense_item(leaf, value)
        if to_device and not value.is_cpu:
            raise _UnusualError
        packed[0].append(value.item())

    def add_bytes(value: Any, packed: Packed) -> None:
        data = read(value) if field.shape and field.width else None
        if data is None or len(data) != field.width:
            data = _bytes_of(values.dense_item(leaf, value), to_device=to_device)
        if leaf.table is not None:
            packed[place].append(data)

    return add_number if is_number and leaf.table == RECORDS else add_bytes


def _other_adder(leaf: Leaf, *, to_device: bool) -> Adder:
    if isinstance(leaf, Objects):
        return lambda value, packed: packed[2].append(encode(values.object_item(leaf, value)))
    if isinstance(leaf, Uneven):
        return _ragged_adder(leaf, to_device=to_device)
    return lambda value, packed: values.check_fixed(leaf, [value])  # type: ignore[arg-type]


def _ragged_adder(leaf: Uneven, *, to_device: bool) -> Adder:
    read = _sequence_reader(leaf.values, to_device=to_device)

    def add(value: Any, packed: Packed) -> None:
        if not leaf.is_settled:
            raise _UnusualError
        data = None if leaf.lengths else read(value)
        if data is not None:
            packed[2].append(data)
            return
        flat = values.fit_levels(leaf, values.ragged_column([value], like=leaf, dtype=None))
        packed[2].extend([_bytes_of(run.entries, to_device=to_device) for run in ragged_runs(leaf, flat)])

    return add
