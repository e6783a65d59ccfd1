"""Write into existing leaves. Every leaf is checked before the first one is written."""

from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from keyedbatch._core.bulk import Memory, are_apart, pair_up, plain_kinds
from keyedbatch._core.edits import check_rows, check_values_shared, plan_edit
from keyedbatch._core.engine import describe, stand_in
from keyedbatch._core.entry import as_dict, as_leaf
from keyedbatch._core.node import N, Node
from keyedbatch._private import autograd_refuses_write, for_lists, is_eager, is_readable
from keyedbatch._ragged.parse import SEQUENCES, Nest
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.dtypes import NUMBERS, STAND_INS, cast, fill_value, signed
from keyedbatch._rules.errors import different_keys, locate
from keyedbatch._rules.indices import in_range, with_fixed_bounds

_copy_all, _zero_all = for_lists("copy_"), for_lists("zero_")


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
        try:
            for key, target in dict.items(node):
                value = dict.get(source, key) if keyed else rows
                if isinstance(target, Tensor):
                    value = self._convert(node, target, value, rows) if keyed else fill_value(value, target.dtype)
                    if not traced:
                        with_grad = isinstance(value, Tensor) and value.requires_grad
                        if with_grad or target.requires_grad or target.is_inference() or not target.is_contiguous():
                            check_writable(target, with_grad)
                        check_values_shared(node, target)
                    self.targets.append(target)
                    self.sources.append(value)
                elif isinstance(target, Node):
                    self.add(target, value, traced)
                else:
                    self.add_other(node, key, value, rows if keyed else None)
        except Exception as error:
            raise locate(error, key) from None

    def _convert(self, node: Node, target: Tensor, value: Any, rows: Any) -> Any:
        """Rows broadcast against the indexed batch size. Features must match."""
        if isinstance(value, Tensor) and value.dtype is target.dtype and value.device == target.device:
            if value.shape == self.size + tuple(target.shape)[self.ndim :]:
                return value
        elif isinstance(value, NUMBERS):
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
        return value if _is_whole(self.index) and not value.is_meta else value.to(target.device)

    def add_other(self, node: Node, key: str, value: Any, rows: Any) -> None:
        """Plan for a column, a constant or a `Ragged`. `value` comes from the mapping `rows`, or is a fill."""
        target = dict.__getitem__(node, key)
        if isinstance(target, Ragged) and (rows is None or isinstance(value, NUMBERS)):
            if not torch.compiler.is_compiling():
                check_values_shared(node, target)
                check_writable(target.values)
            number = fill_value(value, target.dtype)
            self.edits.append((None, None, lambda: target.__setitem__(self.index, number)))
            return
        if rows is None:
            return
        size = (*self.size, *node.batch_size[self.ndim :])
        own = rows.batch_size[: len(size)] if isinstance(rows, Node) else None
        new, edit = plan_edit(node, key, self.index, size, value, own)
        if isinstance(target, Ragged) and any([leaf is target and other != new for leaf, other, _ in self.edits]):
            raise _twins()
        self.edits.append((target, new, edit))

    def commit(self, non_blocking: bool = False) -> None:
        index, targets, sources = self.index, self.targets, self.sources
        eager = is_eager()
        if not eager:
            sources = [source.clone() if isinstance(source, Tensor) else source for source in sources]
        else:
            # What is read or used as an index may be about to be overwritten.
            memory = Memory(targets)
            if memory.overlaps:
                _check_twins(targets, sources)
            sources = memory.apart(sources)
            if type(index) is not int and type(index) is not slice:
                index = tuple(memory.apart(index)) if isinstance(index, tuple) else memory.apart([index])[0]
        self.edit()
        for number, target in enumerate(targets):
            if target.dtype in STAND_INS and not _is_whole(index):
                source = torch.as_tensor(sources[number], dtype=target.dtype)
                targets[number], sources[number] = signed(target), signed(source)
        _store(map(_refreshed, targets) if eager else targets, index, sources, non_blocking)

    def edit(self) -> None:
        for _, _, edit in self.edits:
            edit()


def _refreshed(target: Tensor) -> Tensor:
    """Once an earlier write has put its base in a graph, torch takes a view for a leaf until `grad_fn` is read."""
    _ = target.grad_fn
    return target


def _is_whole(index: Any) -> bool:
    return isinstance(index, tuple) and len(index) == 0


def _store(targets: Iterable[Tensor], index: Any, sources: list[Any], non_blocking: bool) -> None:
    whole = _is_whole(index)
    for target, source in zip(targets, sources):
        if not whole:
            target[index] = source
        elif isinstance(source, Tensor):
            target.copy_(source, non_blocking)
        else:
            target.fill_(source)


def _twins() -> ValueError:
    return ValueError("two keys hold the same tensor or Ragged but are given different values; clone() the container")


def _check_twins(targets: list[Tensor], sources: list[Any]) -> None:
    seen: dict[Any, Any] = {}
    for target, new in zip(targets, sources):
        if target.numel() and not target.is_meta:
            old = seen.setdefault((target.data_ptr(), target.shape, target.stride()), new)
            if old is not new and not torch.as_tensor((old == new) | ((old != old) & (new != new))).all():
                raise _twins()


def _write_plain(node: Node, index: Any, size: Shape, rows: Any, non_blocking: bool) -> bool:
    """Write without a plan for the tensors, if they are plain."""
    targets: list[Tensor] = []
    sources: list[Any] = []
    rest: list[Any] = []
    keyed = type(rows) not in (int, float, bool)
    if not pair_up(node, rows if keyed else node, targets, sources, rest):
        return False
    sources = sources if keyed else []
    items = index if type(index) is tuple else (index,)
    picks = [] if type(index) is int or not items else [item for item in items if isinstance(item, Tensor)]
    kinds = plain_kinds(targets, sources, (size,) if keyed else (), node._ndim)
    if not (kinds and are_apart(targets, sources + picks if picks else sources)):
        return False
    if rest or not keyed:
        write = Write(index, size, node._ndim)
        try:
            numbers = {} if keyed else {dtype: fill_value(rows, dtype) for dtype, _ in kinds}
            for parent, key, other in rest:
                write.add_other(parent, key, dict.__getitem__(other, key) if keyed else rows, other if keyed else None)
        except Exception:  # The full plan names the key.
            return False
        write.edit()
    if not (keyed or items) and type(rows) is int and rows == 0:
        _zero_all(targets)
    elif keyed and len(targets) > 2 and not picks and bool not in map(type, items):  # The index makes views.
        _copy_all(list(map(itemgetter(index), targets)) if items else targets, sources, non_blocking)
    else:
        _store(targets, index, sources if keyed else [numbers[target.dtype] for target in targets], non_blocking)
    return True


def write_rows(node: Node, index: Any, rows: Any, non_blocking: bool = False) -> None:
    """`node[index] = rows`, for an int, a slice, or an index that `resolve_index` returned."""
    kind, eager = type(index), is_eager()
    size: Shape = node.batch_size
    if eager and (kind is slice or kind is tuple):
        index = with_fixed_bounds(index)
    if kind is int and -size[0] <= index < size[0]:
        size = tuple(size)[1:]
    elif eager and kind is slice and index.step is None and type(size[0]) is int:
        size = (len(range(size[0])[index]), *tuple(size)[1:])
    elif kind is Tensor and is_readable(index) and in_range(index, size[0]):
        size = (*index.shape, *tuple(size)[1:])
    elif not _is_whole(index):
        items = index if isinstance(index, tuple) else (index,)
        devices = [item.device for item in items if isinstance(item, Tensor) and not item.is_cpu]
        size = stand_in(size, devices[0] if devices else None)[index].shape  # This checks the bounds, too.
    if eager and _write_plain(node, index, size, rows, non_blocking):
        return
    write = Write((), size, node._ndim)
    write.index = index  # As an argument of a class, a slice would have its symbolic bounds pinned.
    write.add(node, rows, torch.compiler.is_compiling())
    write.commit(non_blocking)


def plan_copy(node: Node, rows: Any) -> Write:
    """Check `node.copy_(rows)`. Nothing changes until the plan's `commit()`."""
    write = Write((), node.batch_size, node._ndim)
    write.add(node, rows, traced=False)
    return write


def write_out(result: N, out: Any) -> N:
    """Copy `result` into the tensors of `out`."""
    if not isinstance(out, Node) or out.batch_size != result.batch_size:
        found = tuple(out.batch_size) if isinstance(out, Node) else describe(out)
        raise ValueError(f"out= needs batch_size {tuple(result.batch_size)}, found {found}; make one with new_empty()")
    write_rows(out, (), result)
    return out  # type: ignore[return-value]
