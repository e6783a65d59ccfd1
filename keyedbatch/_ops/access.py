"""The methods of `dict`, validated and extended to paths."""

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from keyedbatch._columns.column import Column
from keyedbatch._core.entry import Entry
from keyedbatch._core.fitting import regroup
from keyedbatch._core.links import carry_links
from keyedbatch._core.node import SHAPED, Node, data_of, find, holder, leaves_of, make
from keyedbatch._core.structure import copy_nodes, put, remove
from keyedbatch._core.values import as_dict, size_of_rank
from keyedbatch._ops.construct import Construct, as_mapping
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules import temporaries
from keyedbatch._rules.dims import Dim, as_int
from keyedbatch._rules.keys import Key, as_path, is_key

_MISSING: Any = object()


def store(node: Node, first: Any, second: Any = None) -> None:
    """Store all items of one or two mappings, or none."""
    size = node.batch_size
    entry = Entry(node)
    try:
        for source in (first, second) if second else (first,):
            for key, value in list(as_dict(source).items()):
                if (
                    type(key) is str
                    and type(value) is Tensor
                    and not value.is_nested
                    and value.shape[: len(size)] == size
                ):
                    entry.put(node, key, value)
                else:
                    entry.assign(node, as_path(key), value, size, is_leaf=isinstance(source, Node))
    except Exception:
        entry.undo()
        raise
    if isinstance(first, Node) and first._links is not None and node._ndim == first._ndim:
        carry_links(first, node, without={as_path(key)[0] for key in second or ()})


def _is_mask(node: Node) -> bool:
    for value in dict.values(node):
        if isinstance(value, (Tensor, Ragged)) and value.dtype is not torch.bool:
            return False
        if isinstance(value, Node) and not _is_mask(value):
            return False
    return True


def _refuse_two_masks(node: Node, other: object) -> None:
    """`|` merges keys. Between two masks it would return the right one, which is never what was meant."""
    if not (isinstance(other, Node) and len(node) == len(other) and _is_mask(other) and _is_mask(node)):
        return
    if data_of(node) and {path for path, _ in leaves_of(node)} == {path for path, _ in leaves_of(other)}:
        raise ValueError("| merges keys, as for any dict; combine masks with logical_or(), or replace them by update()")


class Access(Construct):
    __slots__ = ()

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
        node: Node | None = self
        last = key
        if not isinstance(last, str):
            path = as_path(key)
            node, last = find(self, path), path[-1]
        if node is not None and isinstance(value, Tensor) and not value.is_nested:
            old, shape = dict.get(node, last), value.shape
            if (type(old) is Tensor and old.shape == shape) or shape[: node._ndim] == node.batch_size:
                return put(node, last, value)
        store(self, {key: value})

    if not TYPE_CHECKING:  # Hidden, so that type checkers reject a misspelt method.

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and dict.__contains__(self, name):
                return dict.__getitem__(self, name)
            raise AttributeError(f"{type(self).__name__} has no attribute or key {name!r}")

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "names":  # Dynamo in torch 2.11 would skip a property's setter below.
                self._name_dims(value)
            elif name[0] == "_" or not self._is_key_attribute(name, value):
                object.__setattr__(self, name, value)
            elif dict.__getitem__(self, name) is not value or (not is_dynamo_compiling() and self._is_copy):
                may_be_lost = not is_dynamo_compiling() and sys.getrefcount(self) <= temporaries.IN_ATTRIBUTE
                if may_be_lost and temporaries.is_lost(self, statement="STORE_ATTR"):
                    raise temporaries.lost_key(name, is_nested=self._depth > 0)
                self._set(name, value)

    def _is_key_attribute(self, name: str, value: object) -> bool:
        """Whether assigning this attribute sets a key. A subclass's instances can have others, but not with rows."""
        if hasattr(type(self), name):
            return name in self._fields and dict.__contains__(self, name)
        is_scalar = isinstance(value, Tensor) and value.ndim == 0 < self._ndim and hasattr(self, "__dict__")
        if not (dict.__contains__(self, name) or is_scalar) and isinstance(value, (*SHAPED, Column)):
            raise AttributeError(
                f"there is no key {name!r}, and an attribute would not follow its rows; "
                f"add it as b[{name!r}] = value, in a kb.Constant if it belongs to the whole batch"
            )
        return dict.__contains__(self, name)

    def __contains__(self, key: object) -> bool:
        if isinstance(key, tuple):
            return is_key(key) and find(self, as_path(key)) is not None
        return dict.__contains__(self, key)

    def __delitem__(self, key: Key) -> None:
        self.pop(key)

    def get(self, key: Key, default: Any = None) -> Any:
        """The value at a key or path, or `default`."""
        if not isinstance(key, tuple):
            return dict.get(self, key, default)
        if not is_key(key):
            return default
        path = as_path(key)
        node = find(self, path)
        return default if node is None else dict.__getitem__(node, path[-1])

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
        if not is_dynamo_compiling() and sys.getrefcount(self) <= temporaries.IN_METHOD and temporaries.is_lost(self):
            raise temporaries.lost_key(next(iter({**as_mapping(data), **leaves}), "..."), is_nested=self._depth > 0)
        store(self, as_mapping(data), leaves)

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
        _refuse_two_masks(self, other)
        result = copy_nodes(self)
        store(result, other)
        return result

    def __ror__(self, other: Mapping[Any, Any]) -> Self:  # type: ignore[override]
        if not isinstance(other, Mapping):
            return NotImplemented
        kept = {key: None if key in self else value for key, value in as_dict(other).items()}
        result = self._plain(kept, self.batch_size, names=self._names)  # type: ignore[call-overload]
        store(result, self)
        merged = make(self, dict.items(result), ndim=self._ndim, size=result._size, names=self._names, depth=0)
        carry_links(result, merged)
        return merged

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        _refuse_two_masks(self, other)
        store(self, as_mapping(other))
        return self
