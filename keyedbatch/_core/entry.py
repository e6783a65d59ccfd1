"""The way in: everything a user stores is converted and checked here."""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from keyedbatch._columns.column import Column
from keyedbatch._core.fitting import check_child, fit_leaf, regroup
from keyedbatch._core.node import SHAPED, N, Node, nodes_of, set_depth, set_state
from keyedbatch._core.structure import copy_nodes, put, remove
from keyedbatch._core.values import as_leaf
from keyedbatch._reading.records import own_size
from keyedbatch._rules.dims import Names, Shape, as_names, merge_names
from keyedbatch._rules.dtypes import is_blank
from keyedbatch._rules.errors import MAX_DEPTH, locate, too_deep
from keyedbatch._rules.keys import Path, as_path

_MISSING = object()


class Entry:
    """One attempt to store values under `target`. If any is refused, `undo` takes back all that happened."""

    __slots__ = ("adopted", "stored", "target")

    def __init__(self, target: Node) -> None:
        self.target = target
        self.adopted: list[tuple[Node, list[tuple[Node, Names]]]] = []
        self.stored: list[tuple[Node, str, Any]] = []

    def undo(self) -> None:
        for child, names in self.adopted:
            set_depth(child, 0)
            for node, old_names in names:
                node._names = old_names
        for node, key, old in reversed(self.stored):
            if old is not _MISSING:
                put(node, key, old)
            elif key not in node._fields:
                remove(node, key)

    def fill(self, node: N, entries: Any, size: Shape, names: Names, depth: int) -> N:
        """Set up a new container from a mapping of users' values."""
        if depth >= MAX_DEPTH:
            raise too_deep()
        ndim = len(size)
        rows = size[0] if ndim == 1 else -1
        shaped = False
        converted: dict[str, Any] = {}
        for key, value in entries.items():
            if not isinstance(key, str):
                set_state(node, ndim=ndim, size=size, names=names, depth=depth)
                return self._fill_by_path(node, entries, converted)
            if type(value) is Tensor or type(value) is Parameter:
                try:
                    shape = value.shape
                    if (shape and shape[0] == rows) or shape[:ndim] == size:
                        shaped = True
                        continue
                except RuntimeError:  # A strided nested tensor has no shape. Asking `is_nested` would slow all others.
                    pass
            try:
                converted[key] = value = self.admit(value, size, names, depth)
            except Exception as error:
                raise locate(error, key) from error.__cause__
            shaped = shaped or isinstance(value, SHAPED)
        dict.update(node, entries)
        if converted:
            dict.update(node, converted)
        set_state(node, ndim=ndim, size=None if shaped else size, names=names, depth=depth)
        return node

    def _fill_by_path(self, node: N, entries: Any, converted: dict[str, Any]) -> N:
        size = node._size
        for key, value in entries.items():
            if isinstance(key, str) and dict.__contains__(node, key):
                raise locate(ValueError("a path already stored values under this key; give the key first"), key)
            if key in converted:
                put(node, key, converted[key])
            else:
                self.assign(node, as_path(key), value, size)
        return node

    def admit(self, value: Any, size: Shape, names: Names, depth: int) -> Any:
        """Return `value` as it is to be stored in a container of this size, names and depth."""
        if type(value) is dict:
            return self.fill(dict.__new__(self.target._plain._classes[len(size)]), value, size, names, depth + 1)
        if isinstance(value, Node):
            return self._admit_node(value, size, names, depth + 1)
        given, value = value, as_leaf(value)
        if type(given) is list and is_blank(value) and value.ndim < len(size):
            value = given  # Empty lists show fewer dimensions than a tensor needs, but they suit a column.
        if not isinstance(value, dict):
            return fit_leaf(value, size)
        own = own_size(value)
        if own is not None and len(own) > len(size):
            check_child(own, size)
            size, names = own, names and names + (None,) * (len(own) - len(size))
        if own is not None and len(own) == len(size):
            names = merge_names(names, as_names(getattr(value, "names", None), len(own)))
        return self.fill(dict.__new__(self.target._plain._classes[len(size)]), value, size, names, depth + 1)

    def _admit_node(self, child: Node, size: Shape, names: Names, depth: int) -> Node:
        nodes = nodes_of(child)
        for node in nodes:
            if node is self.target:
                raise ValueError("a container cannot contain itself; store a copy()")
            if node._depth - child._depth + depth >= MAX_DEPTH:
                raise too_deep()
        check_child(child.batch_size, size)
        if child._depth or child._ndim < len(size):
            child = regroup(child, size) if child._ndim < len(size) else copy_nodes(child, depth=depth)
        else:
            self.adopted.append((child, [(node, node._names) for node in nodes]))
        set_depth(child, depth)
        if names is not None:
            child.names = merge_names(names + (None,) * (child._ndim - len(size)), child._names)
        return child

    def assign(self, node: Node, path: Path, value: Any, size: Shape | None = None, *, is_leaf: bool = False) -> None:
        """Store `value` at `path`, making missing containers. `size` is that of `node`. A leaf is not converted."""
        level = 0
        while level < len(path) - 1 and isinstance(dict.get(node, path[level]), Node):
            node, level = dict.__getitem__(node, path[level]), level + 1
        key = path[level]
        old = dict.get(node, key, _MISSING)
        if level < len(path) - 1 and old is not _MISSING:
            error = ValueError(f"this is a leaf, so it cannot hold {path[level + 1]!r}; delete it first")
            raise locate(error, *path[: level + 1])
        if old is value and isinstance(value, (*SHAPED, Column)):
            return
        size = node.batch_size if level or size is None else size
        is_leaf = (is_leaf or (old is value and type(value) is list)) and not isinstance(value, Node)
        for inner in reversed(path[level + 1 :]):
            value = {inner: value}
        target, self.target = self.target, node
        try:
            leaf = fit_leaf(value, size) if is_leaf else self.admit(value, size, node._names, node._depth)
        except Exception as error:
            raise locate(error, *path[: level + 1]) from error.__cause__
        self.target = target
        self.put(node, key, leaf)

    def put(self, node: Node, key: str, leaf: Any) -> None:
        old = dict.get(node, key, _MISSING)
        put(node, key, leaf)
        self.stored.append((node, key, old))
