"""Between flat lists of items and lists nested to a batch size."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch.compiler import is_dynamo_compiling

from keyedbatch._columns.column import Column
from keyedbatch._columns.items import Cell, as_lists, commit_segments, has_lines, types_of
from keyedbatch._columns.lines import ATOMS
from keyedbatch._rules.dims import Shape
from keyedbatch._sharing import MADE_IN_COMPILED_CODE

_LISTS = frozenset([list, tuple, Column])


def check_row(row: Any, length: int, size: Shape) -> None:
    if not isinstance(row, (list, tuple)) or len(row) != length:
        found = f"a list of {len(row)}" if isinstance(row, (list, tuple)) else f"{row!r:.60}"
        raise ValueError(
            f"a list needs one item per row, nested to batch_size {tuple(size)}, but where a list of {length} "
            f"belongs there is {found}. A list for the whole batch belongs in a kb.Constant"
        )


def _check_rows(rows: list[Any], length: int, size: Shape) -> None:
    if is_dynamo_compiling() or not (_LISTS.issuperset(map(type, rows)) and {length}.issuperset(map(len, rows))):
        for row in rows:
            check_row(row, length, size)


def _chained(rows: Sequence[Any]) -> list[Any]:
    return list(rows[0]) if len(rows) == 1 else list(chain.from_iterable(rows))


def items_of(column: Any, size: Shape) -> list[Any]:
    """A column's items in one new flat list. Anything but a list is a constant, and is repeated."""
    if not isinstance(column, list):
        return [column] * math.prod(size)
    items = [column]
    for length in size:
        _check_rows(items, length, size)
        items = _chained(items)
    return items


def nest(items: list[Any], size: Shape) -> Any:
    """Arrange items in plain lists of a batch size. For `()`, that is the one item."""
    for dim in range(len(size) - 1, 0, -1):
        length = size[dim]
        items = [items[row * length : (row + 1) * length] for row in range(math.prod(size[:dim]))]
    return items if size else items[0]


def cut_lines(items: list[Any], size: Shape, *, only_atoms: bool) -> list[Column]:
    """The innermost lists of a column of this size, which is not `()`."""
    width = size[-1]
    if len(size) == 1:
        lines = [Column(items)]
    else:
        lines = [Column(items[row * width : (row + 1) * width]) for row in range(math.prod(size[:-1]))]
    if only_atoms:
        for line in lines:
            line._only_atoms = True
    return lines


def stack_lines(lines: list[Column], size: Shape) -> Column:
    """The column of this size that has these innermost lists."""
    for dim in range(len(size) - 2, -1, -1):
        lines = cut_lines(lines, size[: dim + 1], only_atoms=False)
    return lines[0]


def build(items: list[Any], size: Shape, *, only_atoms: bool = False) -> Any:
    """A new column of these items, which shares no list with another. For `()`, that is the one item.

    `only_atoms` spares the look at each item's type.
    """
    if not size:
        return as_lists(items[0])
    if not only_atoms:
        types = types_of(items)
        only_atoms = all([kind in ATOMS for kind in types])
        if not only_atoms and has_lines(types):
            items = [as_lists(item) for item in items]
    return stack_lines(cut_lines(items, size, only_atoms=only_atoms), size)


def read_only(items: list[Any], size: Shape, refusal: str) -> Any:
    """A column for a view that cannot be tied to its source, and so refuses writes with this message."""
    lines = cut_lines(items, size, only_atoms=False)
    for line in lines:
        line._refusal = refusal
    return stack_lines(lines, size)


def fit(value: Any, size: Shape) -> Any:
    """`value` as a column of this size. A `Column` is kept, so that it stays shared; other lists are copied."""
    if not size:
        return value
    if not isinstance(value, Column):
        return build(items_of(value, size), size)
    levels = [[value]]  # The lists at each depth. All are checked before any is replaced.
    for length in size[:-1]:
        _check_rows(levels[-1], length, size)
        levels.append(_chained(levels[-1]))
    _check_rows(levels[-1], size[-1], size)
    if any([kind is not Column for lists in levels[1:] for kind in types_of(lists)]):
        if is_dynamo_compiling():
            return read_only(items_of(value, size), size, MADE_IN_COMPILED_CODE)
        _deepen(value, size)
    return value


def _deepen(column: Column, size: Shape) -> None:
    """Turn items that are plain lists into lines, for all who share them, since they now hold a batch dimension."""
    places = [place for place, item in enumerate(column) if not isinstance(item, Column)]
    commit_segments([(column, places, [fit(list(column[place]), size[1:]) for place in places])])
    for line in column:
        line._refusal = line._refusal or column._refusal
        if len(size) > 2:
            _deepen(line, size[1:])


def fit_item(cell: Cell, size: Shape) -> Any:
    """`fit` for the item of a single row, whose lists now hold batch dimensions, and so become lines in its column."""
    line = fit(cell.row(), size)
    if not is_dynamo_compiling():
        commit_segments([(cell.line, [cell.place], [line])])
    return line


def lines_of(column: Column) -> list[Column]:
    """Every list of a column, at every depth."""
    lines = [column]
    for line in lines:
        if not line._only_atoms:
            lines += [item for item in line if isinstance(item, Column)]
    return lines


def join(parts: Sequence[Any], sizes: Sequence[Shape], dim: int, *, stack: bool) -> Any:
    """`torch.stack` or `torch.cat` for columns and constants, of these batch sizes."""
    first = tuple(sizes[0])
    length, rest = (len(parts), first[dim:]) if stack else (sum([size[dim] for size in sizes]), first[dim + 1 :])
    for size in sizes:
        if (*size[:dim], *size[dim + (not stack) :]) != (*first[:dim], *rest):
            raise ValueError(f"batch sizes {first} and {tuple(size)} differ in a dimension that is not joined")
    flat = [items_of(part, size) for part, size in zip(parts, sizes)]
    steps = [math.prod(size[dim:]) for size in sizes]
    items: list[Any] = []
    for outer in range(math.prod(first[:dim])):
        for part, step in zip(flat, steps):
            items += part[outer * step : (outer + 1) * step]
    return build(items, (*first[:dim], length, *rest))
