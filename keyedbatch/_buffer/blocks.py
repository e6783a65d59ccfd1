"""From rows in any form to checked bytes. Nothing is stored here, so a refusal changes nothing."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._buffer import inference, values
from keyedbatch._buffer.arrays import as_entries
from keyedbatch._buffer.layout import Branch, Dense, Fixed, Layout, Leaf, Objects, Uneven
from keyedbatch._buffer.objects import encode_all
from keyedbatch._buffer.settings import Settings
from keyedbatch._buffer.store import Block, Patch, Run
from keyedbatch._core.node import Node, make
from keyedbatch._ragged.flat import Flat
from keyedbatch._reading.records import own_size
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.errors import locate, show
from keyedbatch._writes.rows import write_rows


def read_rows(rows: list[Any], layout: Layout | None, settings: Settings) -> tuple[Layout, Block]:
    """One or more rows as a block, and the layout that it is for: `layout`, unless the rows add to it."""
    if layout is None:
        layout, record = inference.layout_of_rows(rows, settings)
        return _block(layout, values.leaf_values(layout.root, record, is_row=False), len(rows), settings)
    groups = zip(*[values.leaf_values(layout.root, row, is_row=True) for row in rows])
    columns = []
    for leaf, group in zip(layout.leaves, groups):
        try:
            columns.append(_as_column(leaf, list(group)))
        except Exception as error:
            raise locate(error, *leaf.path) from error.__cause__
    return _block(layout, columns, len(rows), settings)


def _as_column(leaf: Leaf, group: list[Any]) -> Any:
    if isinstance(leaf, Fixed):
        values.check_fixed(leaf, group)
        return group[0]
    return values.dense_item(leaf, group[0])[None] if isinstance(leaf, Dense) and len(group) == 1 else group


def read_columns(record: Any, layout: Layout | None, settings: Settings) -> tuple[Layout, Block]:
    """`read_rows`, for a container or a mapping of columns."""
    size = own_size(record)
    if size is not None and len(size) == 0:
        raise ValueError("extend() takes a container with a batch dimension, but this has none; use append()")
    if layout is None:
        layout, record = inference.layout_of_columns(record, settings)
    columns = values.leaf_values(layout.root, record, is_row=False)
    return _block(layout, columns, None if size is None else size[0], settings)


def _block(layout: Layout, columns: list[Any], rows: int | None, settings: Settings) -> tuple[Layout, Block]:
    layout = inference.settled(layout, columns, settings)
    tables: dict[str, list[Tensor]] = {spec.name: [] for spec in layout.tables}
    runs: list[Run] = []
    checked = [_checked(leaf, column) for leaf, column in zip(layout.leaves, columns)]
    rows = _count_rows(layout, checked, rows)
    for leaf, column in zip(layout.leaves, checked):
        if isinstance(leaf, Dense) and leaf.table is not None:
            tables[leaf.table].append(as_entries(column, leaf.field.width))
        elif isinstance(leaf, Uneven):
            runs += ragged_runs(leaf, column)
        elif isinstance(leaf, Objects):
            runs.append(_object_run(leaf, column if isinstance(column, list) else [column] * rows))
    return layout, Block(rows, list(tables.values()), runs)


def _checked(leaf: Leaf, column: Any) -> Any:
    try:
        if isinstance(leaf, Dense):
            return values.dense_column(leaf, column)
        if isinstance(leaf, Uneven):
            return values.fit_levels(leaf, values.ragged_column(column, like=leaf, dtype=None))
        if isinstance(leaf, Objects):
            return values.object_column(column)
        return values.check_fixed(leaf, [column])
    except Exception as error:
        raise locate(error, *leaf.path) from error.__cause__


def _count_rows(layout: Layout, checked: list[Any], rows: int | None) -> int:
    whose = "the batch size"
    for leaf, column in zip(layout.leaves, checked):
        if isinstance(column, (Tensor, Flat, list)):
            own = len(column.levels[0] if isinstance(column, Flat) else column)
            if rows is None:
                rows, whose = own, show(leaf.path)
            if own != rows:
                message = f"expected {rows} rows, like {whose}; found {own}. append() takes a single row"
                raise locate(ValueError(message), *leaf.path)
    if rows is None:
        raise ValueError("no key has a value for each row; append() takes a single row")
    return rows


def ragged_runs(leaf: Uneven, flat: Flat) -> list[Run]:
    """A run for each of the leaf's logs, from rows that fit it."""
    counts, runs = np.array(flat.levels[0].tolist(), np.int64), []
    for level in flat.levels[1:]:
        runs.append(Run(as_entries(level, 8), counts))
        ends = np.concatenate([[0], level.cumsum(0).numpy()])[counts.cumsum()]
        counts = np.diff(ends, prepend=0)
    return [*runs, Run(as_entries(flat.values, leaf.values.width), counts)] if leaf.is_settled else runs


def _object_run(leaf: Objects, items: list[Any]) -> Run:
    try:
        data, counts = encode_all([values.object_item(leaf, item) for item in items] if leaf.inner else items)
    except Exception as error:
        raise locate(error, *leaf.path) from error.__cause__
    return Run(torch.from_numpy(data.reshape(-1, 1)), counts)


def read_patches(root: Branch, record: Any, shape: Shape, device: torch.device) -> list[Patch]:
    """What `rows[...] = record` would write to the keys that it has, if `rows` were a container of this shape."""
    written: list[tuple[Dense, Tensor]] = []

    def stand_in(branch: Branch, given: Any) -> tuple[Node, Any]:
        entries: dict[str, Any] = {}
        try:
            fields = values.fields_in(given, is_row=not shape)
        except Exception as error:
            raise locate(error, *branch.path) from error.__cause__
        for key, value in fields.items():
            entry = root.at((*branch.path, key))
            if isinstance(entry, Branch):
                entries[key], fields[key] = stand_in(entry, value)
            elif isinstance(entry, Dense):
                entries[key] = torch.empty(shape + entry.field.shape, dtype=entry.field.dtype, device=device)
                written.append((entry, entries[key]))
            else:
                message = "only tensors can be rewritten, since other values vary in size; leave this key out"
                raise locate(ValueError(message), *entry.path)
        size = shape + branch.inner
        node = make(Node._plain, entries, ndim=len(size), size=size, names=None, depth=len(branch.path))
        return node, given if isinstance(given, Node) else fields

    target, source = stand_in(root, record)
    with torch.no_grad():
        write_rows(target, (), source)
    return [Patch(a.table, a.field.offset, as_entries(tensor, a.field.width)) for a, tensor in written if a.table]
