"""Plan a row write to a column or a constant."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from keyedbatch._columns import rows as column_rows
from keyedbatch._columns.column import Column
from keyedbatch._columns.items import as_lists, same
from keyedbatch._columns.nesting import items_of
from keyedbatch._constant import Constant
from keyedbatch._core.node import SHAPED, Node
from keyedbatch._core.pairs import describe
from keyedbatch._core.structure import check_keys_can_change, put
from keyedbatch._private import is_part
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.protocols import SEQUENCES, array_items, unwrap
from keyedbatch._rules.dims import Shape, check_rows
from keyedbatch._rules.dtypes import cast, is_numeric_array
from keyedbatch._rules.errors import locate
from keyedbatch._rules.indices import row_numbers
from keyedbatch._sharing import Edit


class Replacement(Edit):
    """Another value for a key of a single row that views nothing."""

    __slots__ = ("key", "node", "value")

    def __init__(self, node: Node, key: str, value: Any) -> None:
        self.node, self.key, self.value = node, key, value
        if node._file is not None and self.stays_in_process():
            check_keys_can_change(node)

    def check_beside(self, targets: list[Tensor]) -> None:
        if any(map(is_part, targets)) and self.stays_in_process():
            message = (
                "this row's tensors are parts of larger ones, but this value is a copy, so the write would reach "
                "only a part of the row there; assign it there, as in b[i] = row, or write to a clone()"
            )
            raise locate(ValueError(message), self.key)

    def stays_in_process(self) -> bool:
        return not same(dict.__getitem__(self.node, self.key), self.value)

    def commit(self) -> None:
        if self.node._file is None:
            put(self.node, self.key, self.value)


def plan_single(node: Node, key: str, value: Any) -> Edit:
    """Check a write to a column or constant under batch size `()`, where it is one item."""
    target = dict.__getitem__(node, key)
    if isinstance(value, SHAPED):
        raise ValueError(f"expected {describe(target)}, found {describe(value)}")
    if isinstance(target, Column) and isinstance(value, (list, tuple)) and len(value) == len(target):
        return column_rows.plan_write(target, (len(target),), (), list(value))
    return Replacement(node, key, as_lists(value))


def plan_single_ragged(node: Node, key: str, index: Any, value: Any, *, rows_dims: int) -> Edit:
    """Check a write to a `Ragged` under batch size `()`, where it is one row, which may get another length."""
    target = dict.__getitem__(node, key)
    row = target._as_one_row(value, rows_dims=rows_dims)
    if not isinstance(row, Ragged) or len(row) == len(target) or row_numbers(())[index].numel() == 0:
        return target._plan_rows(index, value, batch_dims=0, rows_dims=rows_dims)  # type: ignore[no-any-return]
    target._store.check_resizable()
    features, values = target.values.shape[1:], row.values
    if values.shape[0] == 0:  # Rows that hold nothing cannot show their depth or their features.
        values = values.new_zeros(0, *features)
    elif row.ndim != target.ndim or values.shape[1:] != features:
        raise ValueError(f"expected the levels and features of {target!r}, found {row!r}")
    return Replacement(node, key, row.with_values(cast(values, target.dtype).to(target.device, copy=True)))


def read_items(target: Any, value: Any, *, size: Shape, own_size: Shape | None) -> list[Any]:
    """An item for each row of `size`, from what is assigned to `target`. A container gives that its `own_size`."""
    given = size if own_size is None else own_size
    if isinstance(value, Constant) and isinstance(target, list):
        return [value.value] * math.prod(size)
    if given and own_size is None:
        rows = unwrap(value)
        if isinstance(rows, np.ndarray):
            value = rows.tolist() if is_numeric_array(rows) else array_items(rows)
        elif isinstance(rows, (*SEQUENCES, Tensor)):
            value = rows if isinstance(rows, (list, Tensor)) else list(rows)
    if given and isinstance(value, SHAPED):
        remedy = "; kb.Column keeps numbers from becoming a tensor" if isinstance(target, list) else ""
        raise ValueError(f"expected {describe(target)}, found {describe(value)}{remedy}")
    if not isinstance(value, list) and not isinstance(target, list):  # Repeating it would pin a compiled batch size.
        return [value]
    items = items_of(value, given)
    if given == size:
        return items
    check_rows(given, size)
    return [items[row] for row in row_numbers(given).expand(size).reshape(-1).tolist()]


def check_constant(target: Any, items: list[Any]) -> None:
    for item in items:
        if not same(target, item):
            raise ValueError(
                f"the constant is {target!r:.60} for all rows, but these bring {item!r:.60}; "
                "store a list with an item for each row"
            )
