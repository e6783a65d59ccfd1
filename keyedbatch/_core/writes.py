"""Write into existing leaves. Every leaf is checked before the first one is written."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from keyedbatch._core import columns
from keyedbatch._core.elementwise import pointwise
from keyedbatch._core.engine import describe, stand_in
from keyedbatch._core.entry import as_leaf
from keyedbatch._core.node import SHAPED, Node
from keyedbatch._pointwise import Function
from keyedbatch._private import base_of, is_eager
from keyedbatch._ragged.parse import SEQUENCES, Nest
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape, broadcast
from keyedbatch._rules.dtypes import NUMBERS, cast, fill_value, kind_of
from keyedbatch._rules.errors import different_keys, locate


def check_writable(tensor: Tensor) -> None:
    """Refuse now what torch would refuse after other leaves have changed, or would write to several rows at once."""
    if tensor.requires_grad and torch.is_grad_enabled():
        base, node = base_of(tensor), tensor.grad_fn
        if base.is_leaf or (base is not tensor and node is not None and node.name().startswith(("Split", "Unbind"))):
            raise ValueError("autograd forbids writing to this tensor; use torch.no_grad(), or clone() it first")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("a tensor made in inference mode cannot be written outside it; clone() it first")
    if tensor.layout is not torch.strided:
        raise ValueError(f"a tensor of layout {tensor.layout} cannot be written in place; make it dense first")
    if not tensor.is_contiguous() and any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape)):
        raise ValueError("the tensor is expanded, so its elements share memory; clone() it first")


def _check_rows(rows: Shape, size: Shape) -> None:
    if len(rows) > len(size) or any([n != 1 and n != full for n, full in zip(rows[::-1], size[::-1])]):
        raise ValueError(f"expected rows of shape {tuple(size)}, found {tuple(rows)}; reshape them to match")


class Write:
    """The plan for `node[index] = rows`, where the indexed rows have shape `size`. An index of `()` is all rows."""

    __slots__ = ("index", "later", "ndim", "size", "sources", "targets", "traced")

    def __init__(self, index: Any, size: Shape, ndim: int) -> None:
        self.index, self.size, self.ndim = index, size, ndim
        self.traced = torch.compiler.is_compiling()
        self.targets: list[Tensor] = []
        self.sources: list[Any] = []
        self.later: list[Callable[[], Any]] = []

    def add(self, node: Node, rows: Any) -> None:
        """Check `rows`, a mapping or a number, against `node`, and note what to write."""
        keyed = isinstance(rows, (dict, Mapping))
        if keyed:
            source = rows if isinstance(rows, dict) else dict(rows.items())
            if dict.keys(source) != dict.keys(node):
                raise different_keys(node, source, "the assigned rows")
        elif not isinstance(rows, NUMBERS) and not (isinstance(rows, Tensor) and rows.ndim == 0):
            raise ValueError(f"expected a mapping with the container's keys, or a number; found {describe(rows)}")
        size, ndim, traced = tuple(self.size), self.ndim, self.traced
        try:
            for key, target in dict.items(node):
                value = dict.__getitem__(source, key) if keyed else rows
                if isinstance(target, Tensor):
                    if not traced and (target.requires_grad or target.is_inference() or not target.is_contiguous()):
                        check_writable(target)
                    if not (
                        isinstance(value, Tensor)
                        and value.dtype is target.dtype
                        and value.shape == (*size, *target.shape[ndim:])
                        and value.device == target.device
                    ):
                        value = self._convert(node, target, value, rows) if keyed else fill_value(value, target.dtype)
                    self.targets.append(target)
                    self.sources.append(value)
                elif isinstance(target, Node):
                    self.add(target, value)
                elif keyed:
                    self._add_other(node, key, target, value, rows)
                elif isinstance(target, Ragged):
                    if not traced:
                        check_writable(target.values)
                    number = fill_value(value, target.dtype)
                    self.later.append(functools.partial(target.__setitem__, self._items(), number))
        except Exception as error:
            raise locate(error, key) from None

    def _items(self) -> tuple[Any, ...]:
        return self.index if isinstance(self.index, tuple) else (self.index,)

    def _rank(self, node: Node, rows: Any) -> int:
        """How many batch dimensions the values of `rows` have, as far as they are written into `node`."""
        full = len(self.size) + node._ndim - self.ndim
        return min(rows._ndim, full) if isinstance(rows, Node) else full

    def _convert(self, node: Node, target: Tensor, value: Any, rows: Any) -> Any:
        """Rows broadcast against the indexed batch size. Features must match."""
        if isinstance(value, NUMBERS):
            return fill_value(value, target.dtype)
        if isinstance(value, SEQUENCES) and not self.traced:
            value = Nest(value).dense(target.dtype, "pad it with kb.pad")
        value = as_leaf(value)
        if not isinstance(value, Tensor):
            raise ValueError(f"expected a tensor, found {describe(value)}")
        features = target.shape[self.ndim :]
        rank = value.ndim - len(features)
        own = rows._ndim - (node._ndim - self.ndim) if isinstance(rows, Node) else -1
        if rank < 0 or value.shape[rank:] != features or (0 < own <= len(self.size) and rank < own):
            raise ValueError(
                f"expected shape {(*self.size, *features)}, found {tuple(value.shape)}; reshape it to match"
            )
        _check_rows(value.shape[:rank], self.size)
        return cast(value, target.dtype).to(target.device)

    def _add_other(self, node: Node, key: str, target: Any, value: Any, rows: Any) -> None:
        size = (*self.size, *node.batch_size[self.ndim :])
        rank = self._rank(node, rows)
        if isinstance(target, Ragged):
            value = target._as_rows(value, rank)
            new = target._lower(node._ndim)._assigned(self._items(), rank, value)._fit(target.batch_size)
            self.later.append(functools.partial(target._become, new))
            return
        if isinstance(value, SHAPED) and rank:
            raise ValueError(f"expected {describe(target)}, found {describe(value)}")
        if node._ndim == 0:
            self.later.append(functools.partial(dict.__setitem__, node, key, value))
        elif isinstance(target, list):
            self._add_column(
                node.batch_size,
                target,
                size,
                value if isinstance(rows, Node) or not rank else as_leaf(value),
                rank,
                rows,
            )
        elif not all(
            [
                columns.same(target, item)
                for item in (columns.items_of(value, size[len(size) - rank :]) if isinstance(value, list) else [value])
            ]
        ):
            raise ValueError(
                f"the constant is {target!r:.60} for all rows, but these bring {value!r:.60}; "
                "store a list with an item for each row"
            )

    def _add_column(self, full: Shape, column: list[Any], size: Shape, value: Any, rank: int, rows: Any) -> None:
        if isinstance(value, Tensor) and rank:
            value = value.tolist()
        own = rows.batch_size[:rank] if isinstance(rows, Node) else size
        items = columns.items_of(value, own)
        if own != size:
            _check_rows(own, size)
            items = [items[row] for row in columns.row_numbers(own).expand(size).reshape(-1).tolist()]
        if len(full) > 1 or len(column) != full[0]:
            columns.items_of(column, full[:1] if len(column) == full[0] else full)
        index = self.index
        if len(full) == 1 and isinstance(index, (int, slice)):
            self.later.append(
                functools.partial(column.__setitem__, index, items if isinstance(index, slice) else items[0])
            )
            return
        if len(full) == 1 and isinstance(index, Tensor):
            positions = [index.reshape(-1).tolist()]
        else:
            picks = tuple([item.cpu() if isinstance(item, Tensor) else item for item in self._items()])
            grids = torch.meshgrid([torch.arange(n) for n in full], indexing="ij")
            positions = [grid[picks].reshape(-1).tolist() for grid in grids]
        self.later.append(functools.partial(columns.assign, column, positions, items))

    def commit(self) -> None:
        index, targets, sources = self.index, self.targets, self.sources
        if not is_eager():
            sources = [source.clone() if isinstance(source, Tensor) else source for source in sources]
        else:
            # What is read or used as an index may be about to be overwritten.
            written = {target.untyped_storage() for target in targets}
            if len(written) < len(targets):
                _check_twins(targets, sources)
            sources = [s.clone() if isinstance(s, Tensor) and s.untyped_storage() in written else s for s in sources]
            if isinstance(index, (tuple, Tensor)):
                index = tuple(
                    [
                        i.clone() if isinstance(i, Tensor) and i.untyped_storage() in written else i
                        for i in self._items()
                    ]
                )
        for action in self.later:
            action()
        if isinstance(index, tuple) and not index:
            for target, source in zip(targets, sources):
                target.copy_(source) if isinstance(source, Tensor) else target.fill_(source)
        else:
            for target, source in zip(targets, sources):
                target[index] = source


def _check_twins(targets: list[Tensor], sources: list[Any]) -> None:
    """One tensor under two keys cannot take two different values."""
    seen: dict[Any, Any] = {}
    for target, source in zip(targets, sources):
        if target.numel() and not target.is_meta:
            other = seen.setdefault((target.data_ptr(), target.shape, target.stride()), source)
            if (
                other is not source
                and not torch.as_tensor((other == source) | ((other != other) & (source != source))).all()
            ):
                raise ValueError("two keys hold the same tensor but are given different values; clone() the container")


def write_rows(node: Node, index: Any, rows: Any) -> None:
    """`node[index] = rows`, for an int, a slice, or an index that `resolve_index` returned."""
    size: Shape = node.batch_size
    if type(index) is int and -size[0] <= index < size[0]:
        size = size[1:]
    elif not isinstance(index, tuple) or index:
        items = index if isinstance(index, tuple) else (index,)
        devices = [item.device for item in items if isinstance(item, Tensor) and not item.is_cpu]
        size = stand_in(size, devices[0] if devices else None)[index].shape  # This checks the bounds, too.
    write = Write(index, size, node._ndim)
    write.add(node, rows)
    write.commit()


def pointwise_in_place(node: Node, fn: Function, fn_: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write `fn(*args, **kwargs)` into `node`, which is `args[0]`. `fn_` is the in-place form of `fn`."""
    calls: list[tuple[Tensor, tuple[Any, ...], dict[str, Any]]] = []
    traced = torch.compiler.is_compiling()

    def note(target: Tensor, *rest: Any, **options: Any) -> Tensor:
        if not traced and (target.requires_grad or target.is_inference() or not target.is_contiguous()):
            check_writable(target)
        calls.append((target, rest, options))
        return target

    def compute(target: Tensor, *rest: Any, **options: Any) -> Tensor:
        # Autograd may save the operand, which must then outlive the write.
        result: Tensor = fn(target.clone() if torch.is_grad_enabled() else target, *rest, **options)
        if result.shape != target.shape or kind_of(result.dtype) > kind_of(target.dtype):
            raise ValueError(
                f"a result of {result.dtype} {tuple(result.shape)} cannot be written into {target.dtype} "
                f"{tuple(target.shape)}; use the operation that is not in place, or select() the keys"
            )
        write.targets.append(target)
        write.sources.append(result)
        return result

    size = node.batch_size
    for operand in (*args[1:], *kwargs.values()):
        if isinstance(operand, (Node, Tensor)) and operand.shape != size and broadcast(size, operand.shape) != size:
            raise ValueError(
                f"an operand of shape {tuple(operand.shape)} does not fit batch_size {tuple(size)}; use apply()"
            )
    pointwise(node, note, args, kwargs)
    if is_eager() and _cannot_fail_midway(calls):
        for target, rest, options in calls:
            fn_(target, *rest, **options)
    else:
        write = Write((), size, node._ndim)
        pointwise(node, compute, args, kwargs)
        write.commit()


def _cannot_fail_midway(calls: list[tuple[Tensor, tuple[Any, ...], dict[str, Any]]]) -> bool:
    """Whether the calls are so alike, and so separate, that only the first can fail and none affects another."""
    written = {call[0].untyped_storage() for call in calls}
    if len(written) < len(calls):
        return False
    for target, rest, options in calls:
        if target.dtype is not calls[0][0].dtype or not target.is_floating_point():
            return False
        for operand in (*rest, *options.values()) if options else rest:
            if isinstance(operand, Tensor) and not (
                operand.dtype is target.dtype
                and operand.device == target.device
                and (operand.shape == target.shape or broadcast(target.shape, operand.shape) == target.shape)
                and operand.untyped_storage() not in written
            ):
                return False
    return True
