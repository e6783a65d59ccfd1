"""Plan `node[index] = rows`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from typing_extensions import Self

from keyedbatch._columns import rows as column_rows
from keyedbatch._columns.column import Column
from keyedbatch._columns.lines import has_sharers
from keyedbatch._columns.nesting import lines_of
from keyedbatch._core.engine import stand_in
from keyedbatch._core.links import link_at
from keyedbatch._core.node import N, Node
from keyedbatch._core.pairs import describe
from keyedbatch._core.take import Copies
from keyedbatch._core.values import as_dict, as_leaf, read_item
from keyedbatch._private import is_eager, is_readable, outside_graph
from keyedbatch._ragged.parse import SEQUENCES, Nest
from keyedbatch._ragged.ragged import Ragged, values_of
from keyedbatch._ragged.sharing import OneRow
from keyedbatch._reading.records import is_labelled_row, is_record
from keyedbatch._rules.dims import Shape, check_rows
from keyedbatch._rules.dtypes import NUMBERS, cast, fill_value, is_number, try_cast
from keyedbatch._rules.errors import different_keys, locate
from keyedbatch._rules.indices import device_of, in_range, is_whole, makes_views, with_fixed_bounds, with_tensors
from keyedbatch._rules.keys import Path
from keyedbatch._rules.writable import check_writable
from keyedbatch._sharing import SHARED_OUTSIDE_COMPILED_CODE, Edit, Link
from keyedbatch._transfer import CPU, all_true
from keyedbatch._writes.objects import check_constant, plan_single, plan_single_ragged, read_items
from keyedbatch._writes.plan import Plan

# A source of another dtype is converted as it is written if it is larger than this, so that memory stays flat.
LARGE_BYTES = 1 << 22


class RowPlan(Plan):
    """A write to rows of shape `size`, which `index` picks from the first `ndim` dimensions."""

    __slots__ = ("copies", "doubts", "ndim", "size")

    def __init__(self, node: Node, size: Shape) -> None:
        Plan.__init__(self, node)
        self.size, self.ndim = tuple(size), node._ndim
        # For each cast on a device: whether it was exact, its source and its target.
        self.doubts: list[tuple[Tensor, Tensor, Tensor]] = []
        self.copies: Copies | None = None

    def add(self, node: Node, rows: Any) -> None:
        """Plan for one container, from a mapping or a number."""
        if is_record(rows) or is_labelled_row(rows):
            self._add_rows(node, rows)
        elif is_number(rows):
            self._add_fill(node, rows)
        else:
            raise ValueError(f"expected a mapping with the container's keys, or a number; found {describe(rows)}")

    def _add_rows(self, node: Node, rows: Any) -> None:
        source = _current(rows) if isinstance(rows, Node) and rows._links is not None else as_dict(rows)
        if dict.keys(source) != dict.keys(node):
            raise different_keys(node, source, "the assigned rows")
        size, ndim, has_links = self.size, self.ndim, node._links is not None
        targets, sources = self.targets, self.sources
        try:
            for key, target in dict.items(node):
                value = dict.get(source, key)
                if has_links and self._add_linked(node, key, value):
                    continue
                if isinstance(target, Tensor):
                    if not (
                        isinstance(value, Tensor)
                        and value.dtype is target.dtype
                        and value.shape == size + tuple(target.shape)[ndim:]
                        and not value.is_meta
                        and value.layout is torch.strided
                    ):
                        value = self._convert(node, target, value, rows)
                    targets.append(target)
                    sources.append(value)
                elif isinstance(target, Node):
                    self.add(target, value)
                else:
                    self._add_other(node, key, value, rows)
        except Exception as error:
            raise locate(error, key) from error.__cause__

    def _add_fill(self, node: Node, number: Any) -> None:
        """A number fills tensors and the values of each `Ragged`, and leaves other leaves as they are."""
        by_dtype: dict[torch.dtype, Any] = {}
        try:
            for key, target in dict.items(node):
                link = link_at(node, key)
                if link is not None and isinstance(link.source, OneRow):
                    self.edits.append(link.source.plan_row(number))
                elif isinstance(target, Tensor):
                    self.sources.append(self._number_for(target, number, by_dtype))
                    self.targets.append(target)
                elif isinstance(target, Node):
                    self._add_fill(target, number)
                elif isinstance(target, Ragged):
                    self.edits.append(
                        target._plan_rows(
                            self.index, self._number_for(target.values, number, by_dtype), batch_dims=node._ndim
                        )
                    )
        except Exception as error:
            raise locate(error, key) from error.__cause__

    def _number_for(self, target: Tensor, number: Any, by_dtype: dict[torch.dtype, Any]) -> Any:
        dtype = target.dtype
        if dtype not in by_dtype:
            on_device = isinstance(number, Tensor) and not number.is_cpu
            by_dtype[dtype] = self._cast(number, target) if on_device else fill_value(number, dtype)
        return by_dtype[dtype]

    def _cast(self, value: Tensor, target: Tensor) -> Tensor:
        """`cast`. A device is asked only once, by `checked`, whether all its casts were exact."""
        if value.is_cpu or not is_eager():
            return cast(value, target.dtype)
        result, changed = try_cast(value, target.dtype)
        if changed is not None:
            self.doubts.append((changed.any().logical_not(), value, target))
        return result

    def checked(self) -> Self:
        if self.doubts and not all_true([exact for exact, _, _ in self.doubts]):
            for _, value, target in self.doubts:
                try:
                    cast(value, target.dtype)
                except ValueError as error:
                    raise self.located(error, target) from None
        return Plan.checked(self)

    def _host_index(self) -> Any:
        """The index, for columns. One that is on a device is fetched once for all of them."""
        index = self.index
        if device_of(index) is None:
            return index
        items = index if isinstance(index, tuple) else (index,)
        self.copies = self.copies or Copies([item for item in items if isinstance(item, Tensor)])
        return with_tensors(items, self.copies.on(CPU))

    def _add_linked(self, node: Node, key: str, value: Any) -> bool:
        """Plan for a key of a view of a single row. False if the value is yet to be planned for as any other."""
        link = link_at(node, key)
        if link is None:
            return False
        if node._ndim == 0:
            self.edits.append(_LinkedWrite(node, link, link.source.plan_row(value)))
            return True
        if isinstance(link.source, OneRow):
            self.followers.append(link.source.plan_values_write(values_of(link.value), with_grad=False))
        return False

    def _convert(self, node: Node, target: Tensor, value: Any, rows: Any) -> Any:
        """Rows broadcast against the indexed batch size. Features must match."""
        if isinstance(value, NUMBERS):
            return fill_value(value, target.dtype)
        value = read_item(value)
        if isinstance(value, SEQUENCES) and not is_compiling():
            value = Nest(value).dense(target.dtype, "pad it with kb.pad")
        value = as_leaf(value)
        if not isinstance(value, Tensor):
            raise ValueError(f"expected a tensor, found {describe(value)}")
        features = target.shape[self.ndim :]
        rank = value.ndim - len(features)
        # A container's batch dimensions may not be taken for features.
        own_rank = rows._ndim - (node._ndim - self.ndim) if isinstance(rows, Node) else -1
        if rank < 0 or value.shape[rank:] != features or rank < own_rank <= len(self.size):
            raise ValueError(f"expected shape {(*self.size, *features)}, found {tuple(value.shape)}; reshape it")
        check_rows(value.shape[:rank], self.size)
        return self.converted(value, target)

    def converted(self, value: Tensor, target: Tensor) -> Tensor:
        """`value`, fit to be written to `target`. `copy_` converts a large one by itself, but checks nothing."""
        if value.layout is not torch.strided and target.layout is torch.strided:
            raise ValueError(f"a tensor of layout {value.layout} cannot be written into rows; make it dense first")
        if is_eager() and makes_views(self.index) and value.numel() * value.itemsize > LARGE_BYTES:
            for block in value.tensor_split(value.numel() * value.itemsize // LARGE_BYTES):
                self._cast(block, target)
        else:
            value = self._cast(value, target)
        return value.to(target.device) if value.is_meta else value

    def add_parts(self, path: Path, leaf: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Plan for the leaf at `path`, from pairs of a view of it and a tensor of that view's shape."""
        try:
            check_writable(leaf, with_grad=any([part.requires_grad for _, part in pairs]))
            self.sources += [self.converted(part, slot) for slot, part in pairs]
        except Exception as error:
            raise locate(error, *path) from error.__cause__
        self.targets += [slot for slot, _ in pairs]

    def _add_other(self, node: Node, key: str, value: Any, rows: Any) -> None:
        """Plan for a `Ragged`, a column or a constant. `value` comes from the mapping `rows`."""
        target = dict.__getitem__(node, key)
        size = (*self.size, *node.batch_size[self.ndim :])
        own_size = rows.batch_size[: len(size)] if isinstance(rows, Node) else None
        rows_dims = len(size if own_size is None else own_size)
        value = read_item(value) if isinstance(target, Ragged) else value
        if isinstance(target, Ragged) and node._ndim == 0:
            self.edits.append(plan_single_ragged(node, key, self.index, value, rows_dims=rows_dims))
        elif isinstance(target, Ragged):
            self.edits.append(target._plan_rows(self.index, value, batch_dims=node._ndim, rows_dims=rows_dims))
        elif node._ndim == 0:
            self.edits.append(plan_single(node, key, value))
        elif isinstance(target, Column):
            items = read_items(target, value, size=size, own_size=own_size)
            self.edits.append(column_rows.plan_write(target, node.batch_size, self._host_index(), items))
        else:
            check_constant(target, read_items(target, value, size=size, own_size=own_size))


class _LinkedWrite(Edit):
    """A write through a view of a single row. The view is refreshed here, since one from compiled code is not told."""

    __slots__ = ("edit", "link", "node")

    def __init__(self, node: Node, link: Link, edit: Edit) -> None:
        self.node, self.link, self.edit = node, link, edit

    def memory(self) -> list[Tensor]:
        return self.edit.memory()

    def strays(self) -> list[Tensor]:
        return self.edit.strays()

    def receive(self, tensors: list[Tensor]) -> None:
        self.edit.receive(tensors)

    def target(self) -> object:
        return self.edit.target()

    def contradicts(self, other: Any) -> bool:
        return self.edit.contradicts(other.edit if isinstance(other, _LinkedWrite) else other)

    def stays_in_process(self) -> bool:
        return self.edit.stays_in_process()

    def commit(self) -> None:
        self.edit.commit()
        if self.link.holder is None:
            self.link.refresh(self.node)


def _current(rows: Node) -> dict[str, Any]:
    """The values of `rows`. Those that view a single row in compiled code are read anew, as nothing refreshes them."""
    links = [(key, link_at(rows, key)) for key in rows._links or ()]
    untold = {key: link.current() for key, link in links if link is not None and link.holder is None}
    return dict(dict.items(rows)) | untold


def _indexed_size(size: Shape, index: Any) -> Shape:
    """The shape of the rows at `index`. This checks its bounds, too."""
    if type(index) is int and -size[0] <= index < size[0]:
        return tuple(size)[1:]
    if type(index) is Tensor and is_readable(index) and in_range(index, size[0]):
        return (*index.shape, *tuple(size)[1:])
    return size if is_whole(index) else stand_in(size, device_of(index) or CPU)[index].shape


def _has_views_to_tell(node: Node) -> bool:
    """Whether a write would have to be pushed to a column's views or to single rows, or must keep lengths.

    No graph can do the one or check the other.
    """
    for value in dict.values(node):
        if isinstance(value, Node) and _has_views_to_tell(value):
            return True
        if isinstance(value, Column) and any([has_sharers(line) for line in lines_of(value)]):
            return True
        if isinstance(value, Ragged) and (value._store.is_watched() or value._store.in_shared_memory):
            return True
    return node._links is not None and any([link.holder is not None for link in node._links.values()])


def write_rows(node: Node, index: Any, rows: Any, *, non_blocking: bool = False) -> None:
    """`node[index] = rows`, for an int, a slice, or an index that `resolve_index` returned. `()` is all rows."""
    if is_dynamo_compiling() and _has_views_to_tell(node):
        outside_graph(write_rows, SHARED_OUTSIDE_COMPILED_CODE)(node, index, rows, non_blocking=non_blocking)
        return
    if type(index) is not int and is_eager():
        index = with_fixed_bounds(index)
    plan = RowPlan(node, _indexed_size(node.batch_size, index))
    plan.index, plan.non_blocking = index, non_blocking  # Dynamo would pin a slice's bounds as an argument of a class.
    plan.add(node, rows)
    plan.checked().commit()


def plan_copy(node: Node, rows: Any) -> Plan:
    """Check `node.copy_(rows)`. Nothing changes until the plan's `commit()`."""
    plan = RowPlan(node, node.batch_size)
    plan.add(node, rows)
    return plan.checked()


def check_out(result: Node, out: Any) -> None:
    if not isinstance(out, Node) or out.batch_size != result.batch_size:
        found = tuple(out.batch_size) if isinstance(out, Node) else describe(out)
        raise ValueError(f"out= needs batch_size {tuple(result.batch_size)}, found {found}; make one with new_empty()")


def write_out(result: N, out: Any) -> N:
    """Copy `result` into the leaves of `out`."""
    check_out(result, out)
    write_rows(out, (), result)
    return out  # type: ignore[no-any-return]
