"""Run a function on tensors over a whole tree.

A batch operation is defined once, as a function that acts on the leading dimensions of a tensor. These engines give
it tensors directly, and give it row numbers on behalf of columns and `Ragged` leaves. Their options are:

- `shift`: the number of batch dimensions that the function adds;
- `origin`: where the leading ones came from, so that names can follow;
- `views`: whether it makes views, so that columns and `Ragged` leaves must be shared too;
- `device`: where its index is, if that is not on the host. It takes tensors on any device;
- `depth`: how many containers will lie above the result.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from keyedbatch._columns import rows as column_rows
from keyedbatch._columns.column import Column
from keyedbatch._columns.nesting import build, items_of
from keyedbatch._core.links import attach, carry_links
from keyedbatch._core.node import N, Node, make
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Origin, Shape, moved_names
from keyedbatch._rules.dtypes import take_any_dtype
from keyedbatch._rules.errors import locate
from keyedbatch._sharing import Link

TensorFn: TypeAlias = Callable[[Tensor], Tensor]


def stand_in(size: Shape, device: torch.device | None = None) -> Tensor:
    """A tensor of this shape that takes no memory, to learn what an operation does to a batch size."""
    return torch.empty_strided(size, (0,) * len(size), dtype=torch.bool, device=device)


def size_after(fn: Callable[[Any], Tensor], stand_ins: Any) -> Shape:
    try:
        return fn(stand_ins).shape
    except RuntimeError as error:
        raise locate(error) from error.__cause__


def copy_object(leaf: Any, ndim: int = 0) -> Any:
    """A column or constant for a result whose tensors are new."""
    return leaf.__copy__() if isinstance(leaf, Column) else leaf


def map_values(
    node: N,
    fn: TensorFn,
    *,
    objects: Callable[[Any, int], Any] = copy_object,
    lengths: TensorFn | None = None,
    raggeds: dict[int, Ragged] | None = None,
    depth: int = 0,
) -> N:
    """Apply a function that keeps shapes to every tensor. The result shares no leaf with `node`.

    `objects` gets each column and constant, with its container's number of batch dimensions. `lengths` gets those of
    each `Ragged`, which otherwise follow its values. With `raggeds`, a record of results by id, one that is stored
    twice stays one.
    """
    entries: dict[str, Any] = {}
    try:
        for key, value in dict.items(node):
            if isinstance(value, Tensor):
                new = fn(value)
                entries[key] = value.clone() if new is value else new  # As for `+b`, or dropout in eval mode.
            elif isinstance(value, Node):
                entries[key] = map_values(value, fn, objects=objects, lengths=lengths, raggeds=raggeds, depth=depth + 1)
            elif isinstance(value, Ragged):
                ragged = value._map(lambda values: _new(fn, values), lengths=lengths)
                entries[key] = ragged if raggeds is None else raggeds.setdefault(id(value), ragged)
            else:
                entries[key] = objects(value, node._ndim)
    except Exception as error:
        raise locate(error, key) from error.__cause__
    return make(node, entries, ndim=node._ndim, size=node._size, names=node._names, depth=depth)


def _new(fn: TensorFn, tensor: Tensor) -> Tensor:
    new = fn(tensor)
    return tensor.clone() if new is tensor else new


def map_tensors(
    node: N, fn: Callable[[Any], Any], resize: Callable[[Shape], Shape], origin: Origin | None, *, depth: int = 0
) -> N:
    """Apply a function that makes new rows to every tensor and `Ragged`. Columns become blank; constants stay.

    `resize` gives each container's new batch size. Without an `origin`, no name survives.
    """
    size = resize(node.batch_size)
    entries: dict[str, Any] = {}
    try:
        for key, value in dict.items(node):
            if isinstance(value, (Tensor, Ragged)):
                value = fn(value)
            elif isinstance(value, Node):
                value = map_tensors(value, fn, resize, origin, depth=depth + 1)
            elif isinstance(value, list) and (size or node._ndim):
                value = build(items_of(None, size), size)
            entries[key] = copy_object(value) if not size else value
    except Exception as error:
        raise locate(error, key) from error.__cause__
    names = None if origin is None else node._names and moved_names(node._names, origin, len(size) - node._ndim)
    return make(node, entries, ndim=len(size), size=None if node._size is None else size, names=names, depth=depth)


def map_rows(
    node: N,
    fn: TensorFn,
    *,
    shift: int = 0,
    origin: Origin = (),
    views: bool = False,
    pick: int | slice | None = None,
    device: torch.device | None = None,
    depth: int = 0,
) -> N:
    """Apply a function that moves rows. If it only indexes the first dimension by an int or a slice, that is `pick`."""
    entries: dict[str, Any] = {}
    mover = None
    try:
        for key, value in dict.items(node):
            if isinstance(value, Tensor):
                try:
                    entries[key] = fn(value)
                except NotImplementedError:
                    entries[key] = take_any_dtype(fn, value)
            elif isinstance(value, Node):
                entries[key] = map_rows(
                    value, fn, shift=shift, origin=origin, views=views, pick=pick, device=device, depth=depth + 1
                )
            else:
                if mover is None:
                    mover = Mover(node.batch_size, fn, views=views, pick=pick)
                entries[key] = mover.move(value)
    except Exception as error:
        raise locate(error, key) from error.__cause__
    size, names = node._size, node._names
    if size is not None:
        size = size_after(fn, stand_in(size, device))
    if names is not None:
        names = moved_names(names, origin, shift)
    result = make(node, entries, ndim=node._ndim + shift, size=size, names=names, depth=depth, is_copy=not views)
    if views and mover is not None:
        _attach_links(result)
    if node._links is not None and views:
        carry_links(node, result, convert=_viewer(node.batch_size, fn))
    return result


class Mover:
    """Moves the rows of values that are not tensors, of batch size `size`, as `fn` moves a tensor's."""

    __slots__ = ("fn", "pick", "rows", "size", "views")

    def __init__(self, size: Shape, fn: TensorFn, *, views: bool = False, pick: int | slice | None = None) -> None:
        self.size, self.fn, self.views, self.pick = size, fn, views, pick
        self.rows: Tensor | None = None  # What `fn` makes of row numbers on the host, which all copies there share.

    def move(self, value: Any) -> Any:
        """A view of one row is a `Link`."""
        size = self.size
        if isinstance(value, Ragged):
            if self.views or not value._has_own_rows(len(size)):
                device = None if self.views else value.device
                return value._moved(self.fn, batch_dims=len(size), views=self.views, device=device)
            if self.rows is None:
                self.rows = self.fn(value._store.all_rows().positions)
            return value._settled(value._flat.take(self.rows))
        if not isinstance(value, list):
            return value
        if isinstance(self.pick, (int, slice)):
            return column_rows.select(value, size, self.pick)
        if self.views:
            return column_rows.view(value, size, self.fn(column_rows.numbers_of(value, size)))
        if self.rows is None:
            self.rows = self.fn(column_rows.numbers_of(value, size))
        return column_rows.take(value, size, self.rows)


def _viewer(size: Shape, fn: TensorFn) -> Callable[[Any], Any]:
    """The view that `fn` makes, of any kind of leaf."""

    def move(value: Any) -> Any:
        moved = fn(value) if isinstance(value, Tensor) else Mover(size, fn, views=True).move(value)
        return moved.value if isinstance(moved, Link) else moved

    return move


def _attach_links(node: Node) -> None:
    """Replace each `Link` among the values of a new container by the row that it stands for."""
    if node._ndim == 0:
        for key, link in [item for item in dict.items(node) if isinstance(item[1], Link)]:
            dict.__setitem__(node, key, link.value)
            attach(node, key, link)


def fan_rows(
    node: N,
    fn: Callable[[Tensor], Sequence[Tensor]],
    picks: Sequence[int | slice],
    *,
    dim: int,
    shift: int = 0,
    depth: int = 0,
) -> list[N]:
    """Apply a function that cuts a tensor into the views that `picks` index along `dim`."""
    pieces: list[Sequence[Any]] = []
    size = None
    try:
        for key, value in dict.items(node):  # noqa: B007
            if isinstance(value, Tensor):
                pieces.append(fn(value))
            elif isinstance(value, Node):
                pieces.append(fan_rows(value, fn, picks, dim=dim, shift=shift, depth=depth + 1))
            else:
                size = node.batch_size if size is None else size
                pieces.append(_pieces(value, size, fn, picks, dim=dim))
    except Exception as error:
        raise locate(error, key) from error.__cause__
    keys, ndim = list(dict.keys(node)), node._ndim + shift
    names = node._names and moved_names(node._names, range(dim), shift)
    if node._size is None:
        parts = [make(node, zip(keys, row), ndim=ndim, size=None, names=names, depth=depth) for row in zip(*pieces)]
    else:
        rows = zip(fn(stand_in(node._size)), *pieces)
        parts = [make(node, zip(keys, row), ndim=ndim, size=t.shape, names=names, depth=depth) for t, *row in rows]
    for part in parts if size is not None else ():
        _attach_links(part)
    if node._links is not None:
        for number, part in enumerate(parts):
            carry_links(node, part, convert=_viewer(node.batch_size, lambda t, number=number: fn(t)[number]))  # type: ignore[misc]
    return parts


def _pieces(
    value: Any, size: Shape, fn: Callable[[Tensor], Sequence[Tensor]], picks: Sequence[int | slice], *, dim: int
) -> list[Any]:
    if isinstance(value, Ragged):
        return value._pieces(fn, batch_dims=len(size))
    if isinstance(value, list):
        return [column_rows.select(value, size, pick, dim) for pick in picks]
    return [value] * len(picks)
