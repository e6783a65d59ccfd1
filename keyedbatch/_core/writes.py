"""Write into existing leaves. Every leaf is checked before the first one is written."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from keyedbatch._core.edits import check_rows, check_values_shared, plan_edit
from keyedbatch._core.engine import describe, stand_in
from keyedbatch._core.entry import as_dict, as_leaf
from keyedbatch._core.node import N, Node
from keyedbatch._core.plain import Memory, copy_plain
from keyedbatch._private import autograd_refuses_write, is_eager, is_readable
from keyedbatch._ragged.parse import SEQUENCES, Nest
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.dtypes import NUMBERS, STAND_INS, cast, fill_value, signed
from keyedbatch._rules.errors import different_keys, locate
from keyedbatch._rules.indices import in_range


def check_writable(tensor: Tensor, with_grad: bool = False) -> None:
    """Refuse now what torch would refuse after other leaves have changed, or would write to several rows at once."""
    if (with_grad or tensor.requires_grad) and torch.is_grad_enabled() and autograd_refuses_write(tensor):
        raise ValueError("autograd forbids writing to this tensor; use torch.no_grad(), or clone() it first")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("a tensor made in inference mode cannot be written outside it; clone() it first")
    if tensor.layout is not torch.strided:
        raise ValueError(f"a tensor of layout {tensor.layout} cannot be written in place; make it dense first")
    if not tensor.is_contiguous() and any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape)):
        raise ValueError("the tensor is expanded, so its elements share memory; clone() it first")


class Write:
    """The plan for `node[index] = rows`, where the indexed rows have shape `size`. An index of `()` is all rows."""

    __slots__ = ("edits", "index", "ndim", "size", "sources", "targets")

    def __init__(self, index: Any, size: Shape, ndim: int) -> None:
        self.index, self.size, self.ndim = index, tuple(size), ndim
        self.targets: list[Tensor] = []
        self.sources: list[Any] = []
        self.edits: list[tuple[Any, Any, Callable[[], Any]]] = []

    def add(self, node: Node, rows: Any, traced: bool) -> None:
        """Check `rows`, a mapping or a number, against `node`, and note what to write."""
        keyed = isinstance(rows, (dict, Mapping))
        if keyed:
            source = as_dict(rows)
            if dict.keys(source) != dict.keys(node):
                raise different_keys(node, source, "the assigned rows")
        elif not isinstance(rows, NUMBERS) and not (isinstance(rows, Tensor) and rows.ndim == 0):
            raise ValueError(f"expected a mapping with the container's keys, or a number; found {describe(rows)}")
        size, ndim, targets, sources = self.size, self.ndim, self.targets, self.sources
        view = not traced and node._view
        try:
            for key, target in dict.items(node):
                value = dict.get(source, key) if keyed else rows
                if isinstance(target, Tensor):
                    if (
                        isinstance(value, Tensor)
                        and value.dtype is target.dtype
                        and value.shape == size + tuple(target.shape)[ndim:]
                        and ((value.is_cpu and target.is_cpu) or value.device == target.device)
                    ):
                        with_grad = value.requires_grad
                    else:
                        value = self._convert(node, target, value, rows) if keyed else fill_value(value, target.dtype)
                        with_grad = isinstance(value, Tensor) and value.requires_grad
                    if not traced and (
                        with_grad or target.requires_grad or target.is_inference() or not target.is_contiguous()
                    ):
                        check_writable(target, with_grad)
                    if view:
                        check_values_shared(node, target)
                    targets.append(target)
                    sources.append(value)
                elif isinstance(target, Node):
                    self.add(target, value, traced)
                elif keyed or isinstance(target, Ragged):
                    self._add_other(node, key, target, value, rows if keyed else None, traced)
        except Exception as error:
            raise locate(error, key) from None

    def _convert(self, node: Node, target: Tensor, value: Any, rows: Any) -> Any:
        """Rows broadcast against the indexed batch size. Features must match."""
        if isinstance(value, NUMBERS):
            return fill_value(value, target.dtype)
        if isinstance(value, SEQUENCES) and not torch.compiler.is_compiling():
            value = Nest(value).dense(target.dtype, "pad it with kb.pad")
        value = as_leaf(value)
        if not isinstance(value, Tensor):
            raise ValueError(f"expected a tensor, found {describe(value)}")
        features = target.shape[self.ndim :]
        rank = value.ndim - len(features)
        own = rows._ndim - (node._ndim - self.ndim) if isinstance(rows, Node) else -1
        if rank < 0 or value.shape[rank:] != features or rank < own <= len(self.size):
            raise ValueError(f"expected shape {(*self.size, *features)}, found {tuple(value.shape)}; reshape it")
        check_rows(value.shape[:rank], self.size)
        value = cast(value, target.dtype)
        return (
            value if isinstance(self.index, tuple) and not self.index and not value.is_meta else value.to(target.device)
        )

    def _add_other(self, node: Node, key: str, target: Any, value: Any, rows: Any, traced: bool) -> None:
        if isinstance(target, Ragged) and isinstance(value, (*NUMBERS, Tensor) if rows is None else NUMBERS):
            if not traced:
                check_values_shared(node, target)
                check_writable(target.values)
            number = fill_value(value, target.dtype)
            self.edits.append((None, None, lambda: target.__setitem__(self.index, number)))
            return
        size = (*self.size, *node.batch_size[self.ndim :])
        own = rows.batch_size[: len(size)] if isinstance(rows, Node) else None
        new, edit = plan_edit(node, key, self.index, size, value, own)
        if isinstance(target, Ragged) and any([leaf is target and other != new for leaf, other, _ in self.edits]):
            raise _twins()
        self.edits.append((target, new, edit))

    def commit(self, non_blocking: bool = False) -> None:
        index, targets, sources = self.index, self.targets, self.sources
        if not is_eager():
            sources = [source.clone() if isinstance(source, Tensor) else source for source in sources]
        else:
            # What is read or used as an index may be about to be overwritten.
            memory = Memory(targets)
            if memory.overlaps:
                _check_twins(targets, sources)
            sources = memory.apart(sources)
            if type(index) is not int and type(index) is not slice:
                index = tuple(memory.apart(index)) if isinstance(index, tuple) else memory.apart([index])[0]
        for _, _, edit in self.edits:
            edit()
        if isinstance(index, tuple) and not index:
            for target, source in zip(targets, sources):
                if isinstance(source, Tensor):
                    target.copy_(source, non_blocking)
                else:
                    target.zero_() if type(source) is int and source == 0 else target.fill_(source)
            return
        for target, source in zip(targets, sources):
            if target.dtype in STAND_INS:
                target, source = signed(target), signed(torch.as_tensor(source, dtype=target.dtype))
            target[index] = source


def _twins() -> ValueError:
    return ValueError("two keys hold the same tensor or Ragged but are given different values; clone() the container")


def _check_twins(targets: list[Tensor], sources: list[Any]) -> None:
    seen: dict[Any, Any] = {}
    for target, new in zip(targets, sources):
        if target.numel() and not target.is_meta:
            old = seen.setdefault((target.data_ptr(), target.shape, target.stride()), new)
            if old is not new and not torch.as_tensor((old == new) | ((old != old) & (new != new))).all():
                raise _twins()


def write_rows(node: Node, index: Any, rows: Any, non_blocking: bool = False) -> None:
    """`node[index] = rows`, for an int, a slice, or an index that `resolve_index` returned."""
    kind = type(index)
    basic = kind is int or kind is slice or (kind is tuple and len(index) == 0)
    if basic and is_eager() and copy_plain(node, [(index, rows)], non_blocking):
        return
    size: Shape = node.batch_size
    if kind is int and -size[0] <= index < size[0]:
        size = tuple(size)[1:]
    elif kind is Tensor and is_readable(index) and in_range(index, size[0]):
        size = (*index.shape, *size[1:])
    elif not isinstance(index, tuple) or index:
        items = index if isinstance(index, tuple) else (index,)
        devices = [item.device for item in items if isinstance(item, Tensor) and not item.is_cpu]
        size = stand_in(size, devices[0] if devices else None)[index].shape  # This checks the bounds, too.
    write = Write((), size, node._ndim)
    write.index = index  # As an argument of a class, a slice would have its symbolic bounds pinned.
    write.add(node, rows, torch.compiler.is_compiling())
    write.commit(non_blocking)


def write_out(result: N, out: Any) -> N:
    """Copy `result` into the tensors of `out`."""
    if not isinstance(out, Node) or out.batch_size != result.batch_size:
        found = tuple(out.batch_size) if isinstance(out, Node) else describe(out)
        raise ValueError(f"out= needs batch_size {tuple(result.batch_size)}, found {found}; make one with new_empty()")
    write_rows(out, (), result)
    return out  # type: ignore[return-value]
