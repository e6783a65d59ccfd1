"""Copy rows out of a store, as a container."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._buffer.arrays import Numbers
from keyedbatch._buffer.layout import Branch, Dense, Field, Fixed, Layout, Objects, Uneven
from keyedbatch._buffer.objects import decode_all, decode_texts
from keyedbatch._buffer.store import Store, on_host
from keyedbatch._columns import nesting
from keyedbatch._constant import Constant
from keyedbatch._core.node import Node, make
from keyedbatch._core.outline import class_named
from keyedbatch._ragged.flat import Flat, moved_level_names
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.indices import as_index_tensor, check_mask
from keyedbatch._rules.keys import Path, is_key
from keyedbatch._transfer import beside


class Reader:
    """Reads the leaves under `root`, which is all or some of a layout's."""

    def __init__(self, layout: Layout, paths: tuple[Path, ...]) -> None:
        self.layout, self.root = layout, layout.root.select(paths)
        self._names: dict[str, list[str]] = {}  # The fields to take from each table.
        for leaf in self.root.leaves():
            if isinstance(leaf, Dense) and leaf.table is not None:
                self._names.setdefault(leaf.table, []).append(leaf.field.name)

    def read(self, store: Store, places: Numbers, shape: Shape) -> Any:
        """The rows at these flat places, which may be up to a lap past the end, arranged in `shape`."""
        tensors: dict[str, Tensor] = {}
        for table, names in self._names.items():
            tensors |= store.tables[table].take(places, names, shape)
        return _container(self.root, tensors, store, places, shape)


def _container(branch: Branch, tensors: dict[str, Tensor], store: Store, places: Numbers, shape: Shape) -> Node:
    entries: dict[str, Any] = {}
    size = shape + branch.inner
    has_shape = False
    for key, entry in branch.entries.items():
        if type(entry) is Dense:
            entries[key] = tensors[entry.field.name] if entry.table else _nothing(entry.field, shape, store)
        elif type(entry) is Branch:
            entries[key] = _container(entry, tensors, store, places, shape)
        elif type(entry) is Uneven:
            entries[key] = _ragged(entry, store, places, shape)
        else:
            entries[key] = _objects(entry, store, places, shape)  # type: ignore[arg-type]
            continue
        has_shape = True
    cls = Node._plain if branch.class_name is None else _class_of(branch)
    names = branch.names and moved_level_names(branch.names, 1, len(shape))
    names = names if names and any(names) else None
    stored_size = None if has_shape else size
    return make(cls, entries, ndim=len(size), size=stored_size, names=names, depth=len(branch.path), is_copy=True)


def _class_of(branch: Branch) -> type[Node]:
    cls: type[Node] = class_named(branch.class_name)
    return cls if all([field in branch.entries for field in cls._fields]) else Node._plain


def _nothing(field: Field, shape: Shape, store: Store) -> Tensor:
    return torch.empty(shape + field.shape, dtype=field.dtype, device=store.device)


def _ragged(leaf: Uneven, store: Store, places: Numbers, shape: Shape) -> Any:
    """The counts in the first log are the first level. Each log of lengths holds the next."""
    logs = [store.logs[name] for name in (*leaf.lengths, *[leaf.values.name] * leaf.is_settled)]
    spans = [log.spans_at(places) for log in logs]
    parts = [log.ring.take_runs(*span) for log, span in zip(logs, spans)]
    values = parts.pop() if leaf.is_settled else _nothing(leaf.values, (0,), store)
    first = spans[0][1] if spans else np.zeros(len(places), np.int64)
    levels = [torch.from_numpy(first.reshape(shape)), *parts]
    if not values.is_cpu:
        levels = [beside(level, values) for level in levels]
    names = moved_level_names(leaf.names, 1, len(shape))
    flat = Flat(values, levels, names if names and any(names) else None)
    return Ragged._settled(flat.raised(shape + leaf.inner) if leaf.inner else flat)


def _objects(leaf: Objects | Fixed, store: Store, places: Numbers, shape: Shape) -> Any:
    if isinstance(leaf, Fixed):
        return Constant(copy.deepcopy(leaf.value))
    log = store.logs[leaf.log]
    entries, firsts = on_host(log.ring).run_entries(*log.spans_at(places))
    texts = decode_texts(entries.ravel(), firsts)
    items = decode_all(entries, firsts) if texts is None else texts
    if leaf.inner:
        items = nesting.items_of(items, (len(items), *leaf.inner))
    return nesting.build(items, shape + leaf.inner, only_atoms=texts is not None)


def row_numbers(index: Any, length: int) -> Numbers:
    """The rows that an index picks, in the shape of the result."""
    if isinstance(index, slice):
        rows = range(length)[index]
        return np.arange(rows.start, rows.stop, rows.step)
    if is_key(index):
        raise IndexError(
            f"a Buffer is indexed by rows; to read one key, use select({index!r}), and to rewrite it, "
            f"buffer[rows] = {{{index!r}: values}}"
        )
    if isinstance(index, (bool, np.bool_, tuple)) or index is None or index is ...:
        raise IndexError(f"cannot index a Buffer with {index!r:.80}: expected an int, a slice, a list, array or tensor")
    if isinstance(index, int) and -length <= index < length:
        return np.array(index % length)
    tensor = as_index_tensor(index)
    if tensor is index or not tensor.is_cpu:  # `numpy` would forbid resizing the caller's tensor for good.
        tensor = tensor.to("cpu", copy=True)
    numbers: Numbers = tensor.numpy()
    if tensor.dtype is torch.bool:
        check_mask(tensor, (length,))
        return np.flatnonzero(numbers)
    if np.count_nonzero(numbers.view(np.uint64) >= length):  # Read as unsigned, a negative number is huge.
        low, high = numbers.min(), numbers.max()
        if low < -length or high >= length:
            raise IndexError(f"index {low if low < -length else high} is out of range for {length} rows")
        return np.asarray(numbers % length)
    return numbers
