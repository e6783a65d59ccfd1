"""Construction, and the methods of `dict`, validated and extended to paths."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor
from torch.types import Device
from typing_extensions import Self

from keyedbatch._core.engine import map_values
from keyedbatch._core.entry import Entry, as_dict, infer_size, leading_shapes, own_size, regroup, size_of_rank
from keyedbatch._core.node import Node, copy_nodes, find, holder, make, put, remove
from keyedbatch._moves import once
from keyedbatch._rules.dims import Dim, Shape, as_int, as_names, as_size
from keyedbatch._rules.errors import listed
from keyedbatch._rules.keys import Key, as_path, is_key

_MISSING: Any = object()


def _as_mapping(data: Any) -> Any:
    if isinstance(data, (dict, Mapping)):
        return data
    if isinstance(data, (Tensor, str)):
        raise ValueError(f"expected a mapping or (key, value) pairs, found a {type(data).__name__}; give it a key")
    try:
        pairs = data if hasattr(data, "keys") else list(data)
        if isinstance(pairs, list) and pairs and isinstance(pairs[0], Mapping):
            raise ValueError("found a sequence of mappings; kb.collate turns samples into a batch")
        return dict(pairs)
    except (TypeError, ValueError) as error:
        raise ValueError(f"expected a mapping or (key, value) pairs: {error}") from None


def store(node: Node, first: Any, second: Any = None) -> None:
    """Store all items of one or two mappings, or none."""
    size = node.batch_size
    entry = Entry(node)
    try:
        for source in (first, second) if second else (first,):
            for key, value in list(as_dict(source).items()):
                if type(key) is str and type(value) is Tensor and value.shape[: len(size)] == size:
                    entry.put(node, key, value)
                else:
                    entry.assign(node, as_path(key), value, size, is_leaf=isinstance(source, Node))
    except Exception:
        entry.undo()
        raise


class Access(Node):
    __slots__ = ()

    def __init__(
        self,
        data: Any = (),
        /,
        batch_size: Sequence[int] | int | None = None,
        *,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
        device: Device = None,
        **leaves: Any,
    ) -> None:
        if len(self):  # Dynamo in torch 2.11 takes any dict subclass for true.
            raise ValueError("a container is initialised once; use update(), or build another")
        size: Shape | None = None if batch_size is None else as_size(batch_size)
        entries = data
        if type(data) is not dict:
            source = _as_mapping(data) if not isinstance(data, tuple) or data else {}
            entries, own = as_dict(source), own_size(source)
            if own is not None:
                if size is None and (batch_dims is None or 0 <= batch_dims <= len(own)):
                    size = own[:batch_dims]
                if names is None and size is not None and size == own[: len(size)]:
                    names = getattr(source, "names", [None] * len(own))[: len(size)]
        merged = ({**entries, **leaves} if len(entries) else leaves) if leaves else entries
        if size is None:
            size = infer_size(merged, self._rank) if batch_dims is None else size_of_rank(merged, as_int(batch_dims))
        elif batch_dims is not None and batch_dims != len(size):
            raise ValueError(f"batch_size {tuple(size)} does not have batch_dims={batch_dims}; pass only one of them")

        cls, entry = type(self), Entry(self)
        try:
            if isinstance(entries, Node):
                copied = regroup(entries, size)
                copied.names = copied.names if names is None else names
                self._become(copied)
                for key, value in leaves.items():
                    entry.assign(self, (key,), value)
            else:
                entry.fill(self, merged, size, None if names is None else as_names(names, len(size)), 0)
            for field in cls._fields:
                if not dict.__contains__(self, field):
                    raise KeyError(f"{type(self).__name__} requires key {field!r}; found {listed(map(repr, self))}")
            if device is not None:
                target = torch.device(device)
                moved = map_values(self, once(lambda tensor: tensor.to(target)))
                entry.stored.clear()
                entry.undo()  # The given children are replaced by moved ones, so they are free again.
                for key, value in dict.items(moved):
                    put(self, key, value)
        except Exception:
            entry.undo()
            raise
        # Without any shape to go by, the class keeps its rank for the next rebuild.
        if cls is not cls._classes[len(size)] and (size or leading_shapes(self, 1)):
            self._class = cls._classes[len(size)]

    def _become(self, other: Node) -> None:
        """Take over the contents of a container that nobody else holds."""
        dict.update(self, dict.items(other))
        self._ndim, self._size, self._names, self._depth = other._ndim, other._size, other._names, 0
        self._view, self._file = other._view, None

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: Dim) -> int: ...
    def size(self, dim: Dim | None = None) -> Any:
        """`batch_size`, or the size of one batch dimension."""
        return self.batch_size if dim is None else self.batch_size[self._dim(dim)]

    def with_batch_dims(self, batch_dims: int) -> Self:
        """The same leaves, with this many of their leading dimensions as the batch.

        >>> BatchedDict(x=torch.ones(4, 3, 2)).with_batch_dims(2).batch_size
        torch.Size([4, 3])
        """
        batch_dims = as_int(batch_dims)
        return regroup(
            self, self.batch_size[:batch_dims] if 0 <= batch_dims <= self._ndim else size_of_rank(self, batch_dims)
        )

    def _set(self, key: Key, value: Any) -> None:
        node = self if isinstance(key, str) else find(self, as_path(key))
        if node is not None and isinstance(value, Tensor):
            last = key if isinstance(key, str) else key[-1]
            old, shape = dict.get(node, last), value.shape
            if (type(old) is Tensor and old.shape == shape) or shape[: node._ndim] == node.batch_size:
                return put(node, last, value)
        store(self, {key: value})

    if not TYPE_CHECKING:  # Hidden, so that type checkers reject a misspelt method.

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and dict.__contains__(self, name):
                return dict.__getitem__(self, name)
            raise AttributeError(f"{type(self).__name__} has no attribute or key {name!r}")

    def __contains__(self, key: object) -> bool:
        if isinstance(key, tuple):
            return is_key(key) and find(self, key) is not None
        return dict.__contains__(self, key)

    def __delitem__(self, key: Key) -> None:
        self.pop(key)

    def get(self, key: Key, default: Any = None) -> Any:
        """The value at a key or path, or `default`."""
        if not isinstance(key, tuple):
            return dict.get(self, key, default)
        node = find(self, key) if is_key(key) else None
        return default if node is None else dict.__getitem__(node, key[-1])

    def pop(self, key: Key, default: Any = _MISSING) -> Any:
        """Remove and return the value at a key or path."""
        if default is not _MISSING and key not in self:
            return default
        if not is_key(key):
            raise KeyError(f"no key {key!r}; rows cannot be removed, so index the ones to keep")
        path = as_path(key)
        return remove(holder(self, path), path[-1])

    def popitem(self) -> tuple[str, Any]:
        """Remove and return the last key and its value."""
        if len(self) == 0:
            raise KeyError("popitem(): the container has no keys")
        key = next(dict.__reversed__(self))
        return key, remove(self, key)

    def clear(self) -> None:
        """Remove all keys. The batch size stays."""
        for key in [*self._fields, *reversed(list(dict.keys(self)))]:
            remove(self, key)

    def setdefault(self, key: Key, default: Any = None) -> Any:
        """Store `default` at a key or path that is missing, and return what is stored there."""
        if key not in self:
            self._set(key, default)
        return self.get(key)

    def update(self, data: Any = (), /, **leaves: Any) -> None:
        """Store all of these values, or none. As in any dict, a key's new value replaces the old one whole.

        >>> b = BatchedDict(next={"obs": torch.ones(2)})
        >>> b.update({("next", "done"): [True, False]}, reward=[0.5, 1.0])
        >>> list(b.flatten_keys())
        ['next.obs', 'next.done', 'reward']
        """
        store(self, _as_mapping(data), leaves)

    @classmethod
    def fromkeys(cls, keys: Iterable[Key], value: Any = None) -> Self:  # type: ignore[override]
        """A container with the same value under each key."""
        return cls(dict.fromkeys(keys, value))

    def copy(self) -> Self:
        """New containers, at every level, around the same leaves."""
        return copy_nodes(self)

    __copy__ = copy

    def __or__(self, other: Mapping[Any, Any]) -> Self:  # type: ignore[override]
        if not isinstance(other, Mapping):
            return NotImplemented
        result = copy_nodes(self)
        store(result, other)
        return result

    def __ror__(self, other: Mapping[Any, Any]) -> Self:  # type: ignore[override]
        if not isinstance(other, Mapping):
            return NotImplemented
        kept = {key: None if key in self else value for key, value in as_dict(other).items()}
        result = self._plain(kept, self.batch_size, names=self._names)  # type: ignore[call-overload]
        store(result, self)
        return make(self, dict.items(result), self._ndim, result._size, self._names, 0, self._view)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self
