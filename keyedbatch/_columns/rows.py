"""Copying, viewing and writing rows of a column.

A column knows no operation. The operation runs on a tensor of row numbers, and these functions take those rows, at a
cost that does not grow with the rows left out.
"""

import math
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keyedbatch._columns.column import Column
from keyedbatch._columns.items import Cell, ItemWrite, Segment
from keyedbatch._columns.lines import Window, give_ids
from keyedbatch._columns.nesting import build, check_row, cut_lines, items_of, read_only, stack_lines
from keyedbatch._private import is_eager
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.indices import cached_numbers, getter, is_whole, row_numbers
from keyedbatch._sharing import MADE_IN_COMPILED_CODE, Convert, link_to, locked

_ONE_ITEM = "this column repeats an item of a container of batch size (); write through that one, or to a clone()"


def numbers_of(column: list[Any], size: Shape) -> Tensor:
    if not (isinstance(column, Column) and is_eager()):
        return row_numbers(size, device=torch.device("cpu"))
    column._numbers = cached_numbers(column._numbers, size, None)
    return column._numbers


def _locate(column: list[Any], size: Shape, rows: Tensor) -> tuple[list[Any], list[int]]:
    """The innermost list of each of these rows, and its place there."""
    check_row(column, size[0], size)
    places: list[int] = rows.reshape(-1).tolist()
    lines = [column] * len(places)
    for dim in range(1, len(size)):
        step = math.prod(size[dim:])
        lines = [line[place // step] for line, place in zip(lines, places)]
        places = [place % step for place in places]
    return lines, places


def _items(column: list[Any], size: Shape, rows: Tensor) -> list[Any]:
    if not size:
        return [column] * rows.numel()
    return [line[place] for line, place in zip(*_locate(column, size, rows))]


def take(column: list[Any], size: Shape, rows: Tensor) -> Any:
    """A copy of these rows, in the shape of `rows`."""
    only_atoms = len(size) == 1 and isinstance(column, Column) and not is_dynamo_compiling() and column._only_atoms
    return build(_items(column, size, rows), rows.shape, only_atoms=only_atoms)


def view(column: list[Any], size: Shape, rows: Tensor, convert: Convert | None = None) -> Any:
    """A column that shares these rows, with `convert` applied to its items. A single row is a `Link` to its item."""
    shape = rows.shape
    if not size and not shape:
        return column
    if not size and not isinstance(column, Column):  # A plain list is one item, which no write could replace there.
        return read_only([column] * rows.numel(), shape, _ONE_ITEM)
    if not size or not rows.numel():
        return stack_lines(cut_lines([column] * rows.numel(), shape, only_atoms=False), shape)
    if convert is None and rows.numel() > 1 and 2 * rows.numel() > math.prod(size) and is_eager():
        return _view_of_most(column, size, rows)
    lines, places = _locate(column, size, rows)
    if not shape:
        return _single(lines[0], places[0])
    if is_dynamo_compiling():
        items = [line[place] for line, place in zip(lines, places)]
        return read_only(items if convert is None else [convert(item) for item in items], shape, MADE_IN_COMPILED_CODE)
    sources = [next(group) for _, group in groupby(lines, id)]
    with locked():
        give_ids(sources)
        items = list(map(list.__getitem__, lines, places))
        ids = [line._ids[place] for line, place in zip(lines, places)]
        return _linked(items if convert is None else list(map(convert, items)), ids, shape, sources, convert)


def _view_of_most(column: list[Any], size: Shape, rows: Tensor) -> Column:
    """To list all rows at once is several times quicker than to find each, as a `flatten` would otherwise do."""
    lines, pick = items_of(column, size[:-1]), itemgetter(*rows.reshape(-1).tolist())
    with locked():
        give_ids(lines)
        ids = list(chain.from_iterable([line._ids for line in lines]))
        return _linked(list(pick(items_of(column, size))), pick(ids), rows.shape, lines)


def _single(line: Column, place: int) -> Any:
    """An item that is itself a line is never replaced, so it needs no link."""
    return line[place] if isinstance(line[place], Column) else link_to(Cell(line, place))


def _linked(items: list[Any], ids: Any, size: Shape, sources: list[Any], convert: Convert | None = None) -> Column:
    lines = cut_lines(items, size, only_atoms=all([source._only_atoms for source in sources]))
    refusal = next((source._refusal for source in sources if source._refusal is not None), None)
    for line in lines if refusal is not None else ():
        line._refusal = refusal
    Window(lines, ids, convert or sources[0]._window.convert)
    return stack_lines(lines, size)


def select(column: list[Any], size: Shape, index: int | slice, dim: int = 0) -> Any:
    """`view` for an int or a slice in one dimension. This needs no tensor, so it also compiles."""
    check_row(column, size[0], size)
    if dim and is_eager():
        return view(column, size, numbers_of(column, size)[(slice(None),) * dim + (index,)])
    if dim:
        parts = [select(row, size[1:], index, dim - 1) for row in column]
        if isinstance(index, slice) or len(size) > 2:
            return Column(parts)
        return read_only([row[index] for row in column], size[:1], MADE_IN_COMPILED_CODE)
    if not isinstance(index, slice):
        if not -size[0] <= index < size[0]:
            raise IndexError(f"index {index} is out of bounds for dimension 0 with size {size[0]}")
        return _single(column, index % len(column))  # type: ignore[arg-type]
    if len(size) > 1:  # The view holds the very same lines.
        return Column(column[index])
    if is_dynamo_compiling():
        items = list(column)[index]
        return read_only(items, (len(items),), MADE_IN_COMPILED_CODE)
    with locked():
        give_ids([column])  # type: ignore[list-item]
        items = column[index]
        return _linked(items, column._ids[index], (len(items),), [column])  # type: ignore[attr-defined]


def plan_write(column: Column, size: Shape, index: Any, items: list[Any]) -> ItemWrite:
    """Check `column[index] = items`, for a flat list of items. The index is on the host, and suits `size`."""
    check_row(column, size[0], size)
    if is_whole(index):
        index = slice(None)
    if not isinstance(index, (int, slice)) or isinstance(index, bool):
        return ItemWrite(_segments(*_locate(column, size, getter(index)(numbers_of(column, size))), items))
    rows = range(len(column))
    places = rows[index] if isinstance(index, slice) else range(rows[index], rows[index] + 1)
    if len(size) == 1:
        return ItemWrite([(column, places, items)])
    lines = items_of([column[place] for place in places], (len(places), *size[1:-1]))
    width = size[-1]
    return ItemWrite([(line, range(width), items[n * width : (n + 1) * width]) for n, line in enumerate(lines)])


def _segments(lines: list[Any], places: list[int], items: list[Any]) -> list[Segment]:
    segments: list[Any] = []
    for line, place, item in zip(lines, places, items):
        if not segments or segments[-1][0] is not line:
            segments.append((line, [], []))
        segments[-1][1].append(place)
        segments[-1][2].append(item)
    return segments
