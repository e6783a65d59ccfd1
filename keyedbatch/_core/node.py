"""The state of a container, and the trusted ways to make one."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keyedbatch._core.held import held_tensors
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Dim, Names, Shape, as_names, resolve_dim
from keyedbatch._rules.errors import listed, missing_key, show
from keyedbatch._rules.keys import Path
from keyedbatch._sharing import Link

N = TypeVar("N", bound="Node")

_FEW_KEYS = 8
_CLASS = object.__dict__["__class__"]


class Node(dict[str, Any]):
    """A dict whose values all have shapes that start with one batch size.

    Only the number of batch dimensions is stored. Their sizes are read from the first value that has a shape, so
    operations never compute them, and a compiler sees them as the symbols they are.
    """

    __slots__ = ("__weakref__", "_depth", "_file", "_is_copy", "_links", "_names", "_ndim", "_shaped_key", "_size")
    _ndim: int
    _size: Shape | None  # The batch size, if no value has a shape to read it from.
    _names: Names
    _depth: int  # How many containers lie above. A container has at most one parent, so that trees stay trees.
    _links: dict[str, Link] | None  # In a view of a single row: the keys that came from a column or a `Ragged`.
    _file: str | None  # The writable file that this very container stands for. Its keys are then fixed.
    _is_copy: bool  # Whether it was made as a copy of some rows, which a write to it never reaches.
    _shaped_key: str  # Set only to spare `batch_size` a long search: a key whose value had a shape.

    # DDP, accelerate and others rebuild a dict as `type(b)(pairs)`. So each number of batch dimensions from 2 up
    # has its own subclass, whose constructor tries that `_rank` first.
    _classes: ClassVar[Sequence[Any]]
    _rank: ClassVar[int] = 1
    _class: Any = _CLASS  # Dynamo refuses to assign `__class__` under its own name.
    _blank: ClassVar[Any]  # A subclass without our `__init__` and `__setattr__`, which would slow every operation.
    _plain: ClassVar[type["Node"]]  # The class for nested mappings, and for results that lose a declared field.
    _fields: ClassVar[tuple[str, ...]] = ()

    @property
    def batch_size(self) -> torch.Size:
        """The leading dimensions that all leaves share. Also `shape` and `size()`."""
        if self._size is not None:
            return torch.Size(self._size)
        skipped = 0
        for value in dict.values(self):
            if skipped == _FEW_KEYS and not torch.compiler.is_compiling():
                value = self._shaped_value()
            if isinstance(value, Tensor):
                return value.shape[: self._ndim]
            if isinstance(value, (Node, Ragged)):
                return value.batch_size[: self._ndim]
            skipped += 1  # noqa: SIM113 (enumerate would slow every operation)
        if self._ndim == 0:  # The one tensor of a single row may have been an item of a column, since replaced.
            return torch.Size()
        raise RuntimeError("the container was emptied through dict's own methods, which bypass its checks")

    def _shaped_value(self) -> Any:
        value = dict.get(self, getattr(self, "_shaped_key", ""))
        if not isinstance(value, SHAPED):
            self._shaped_key, value = next((i for i in dict.items(self) if isinstance(i[1], SHAPED)), ("", None))
        return value

    @property
    def batch_dims(self) -> int:
        """The number of batch dimensions. Also `ndim`."""
        return self._ndim

    shape = batch_size
    ndim = batch_dims

    @property
    def names(self) -> list[str | None]:
        """One name, or None, for each batch dimension. Assignable."""
        return list(self._names or (None,) * self._ndim)

    @names.setter
    def names(self, names: Sequence[str | None] | None) -> None:
        self._name_dims(names)

    def _name_dims(self, names: Sequence[str | None] | None) -> None:
        shared = as_names(names, self._ndim) or (None,) * self._ndim
        renamed = [(node, as_names([*shared, *node.names[self._ndim :]], node._ndim)) for node in nodes_of(self)]
        for node, new in renamed:
            node._names = new

    @property
    def device(self) -> torch.device | None:
        """The device that all tensors are on, or None if there is no such device."""
        devices = [tensor.device for tensor in tensors_of(self)]
        return devices[0] if devices and devices.count(devices[0]) == len(devices) else None

    def _dim(self, dim: Dim, added: int = 0) -> int:
        """The position of a batch dimension, among `added` more than we have."""
        ndim = self._ndim + added
        if type(dim) is int and 0 <= dim < ndim:
            return operator.index(dim)  # Pins a dim that Dynamo made symbolic.
        if ndim == 0:
            raise no_batch(self)
        return resolve_dim(dim, ndim, self._names)


SHAPED = (Tensor, Node, Ragged)


def make(
    like: N | type[N], entries: Any, *, ndim: int, size: Shape | None, names: Names, depth: int, is_copy: bool = False
) -> N:
    """A container of the same class as `like`, from values that are known to fit."""
    node: N
    if is_dynamo_compiling():  # It cannot follow a change of class.
        node = dict.__new__(like._classes[ndim])
        dict.update(node, entries)
        set_state(node, ndim=ndim, size=size, names=names, depth=depth)
        return node
    node = like._blank(entries)
    node._ndim, node._size, node._names = ndim, size, names
    node._depth, node._links, node._file = depth, None, None
    node._is_copy = is_copy
    node.__class__ = like._classes[ndim]
    return node


def make_like(node: N, entries: Any, *, depth: int) -> N:
    """`make`, for other values under the same keys and batch size."""
    return make(node, entries, ndim=node._ndim, size=node._size, names=node._names, depth=depth)


def set_state(node: Node, *, ndim: int, size: Shape | None, names: Names, depth: int) -> None:
    """Set up a container that its class has made."""
    cls, traced = type(node), is_dynamo_compiling()
    if not traced:
        _CLASS.__set__(node, cls._blank)
    node._ndim, node._size, node._names = ndim, size, names
    node._depth, node._links, node._file = depth, None, None
    node._is_copy = False
    if not traced:
        node.__class__ = cls


def has_shape(entries: dict[str, Any]) -> bool:
    for value in entries.values():  # noqa: SIM110 (a generator would triple the cost)
        if isinstance(value, SHAPED):
            return True
    return False


def nodes_of(node: Node) -> list[Node]:
    nodes = [node]
    for value in dict.values(node):
        if isinstance(value, Node):
            nodes += nodes_of(value)
    return nodes


def leaves_of(node: Node, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in dict.items(node):
        if isinstance(value, Node):
            yield from leaves_of(value, (*path, key))
        else:
            yield path + (key,), value


def tensors_of(node: Node) -> list[Tensor]:
    """Every tensor in the tree: leaves, the values and lengths of each `Ragged`, and those inside columns' items."""
    tensors: list[Tensor] = []
    for value in dict.values(node):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, Node):
            tensors += tensors_of(value)
        elif isinstance(value, Ragged):
            tensors += [value.values, *value.lengths]
        else:
            tensors += held_tensors(value, ndim=node._ndim)
    return tensors


def data_of(node: Node) -> list[Tensor]:
    """The tensors that maths acts on: leaves, and the values of each `Ragged`."""
    tensors: list[Tensor] = []
    for value in dict.values(node):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, Node):
            tensors += data_of(value)
        elif isinstance(value, Ragged):
            tensors.append(value.values)
    return tensors


def first_device(node: Node) -> torch.device | None:
    """The device of the first tensor or `Ragged`, if there is one. Unlike `device`, this does not read every leaf."""
    for value in dict.values(node):
        if isinstance(value, (Tensor, Ragged)):
            return value.device
        device = first_device(value) if isinstance(value, Node) else None
        if device is not None:
            return device
    return None


def has_columns(node: Node) -> bool:
    return any([isinstance(v, list) or (isinstance(v, Node) and has_columns(v)) for v in dict.values(node)])


def find(node: Node, path: Path) -> Node | None:
    """The container that holds the last key of `path`, if the path exists."""
    for key in path[:-1]:
        child = dict.get(node, key)
        if not isinstance(child, Node):
            return None
        node = child
    return node if dict.__contains__(node, path[-1]) else None


def holder(node: Node, path: Path) -> Node:
    """Like `find`, for a path that must exist."""
    found = find(node, path)
    if found is None:
        for key in path:
            if not isinstance(dict.get(node, key), Node):
                break
            node = dict.__getitem__(node, key)
        raise missing_key(path, node)
    return found


def set_depth(node: Node, depth: int) -> None:
    if node._depth != depth:
        node._depth = depth
        for value in dict.values(node):
            if isinstance(value, Node):
                set_depth(value, depth + 1)


def bind_to_file(node: Node, path: str) -> None:
    """Make a container refuse every change of its keys, since none would reach the file that its tensors are on."""
    for part in nodes_of(node):
        part._file = path


def no_batch(node: Node) -> IndexError:
    """The error for a batch operation on batch size `()`. It shows which keys keep the leaves from sharing one."""
    firsts: dict[str, str] = {}
    for path, leaf in leaves_of(node):
        if isinstance(leaf, (Tensor, Ragged, list)):
            size = "no dimensions" if isinstance(leaf, Tensor) and leaf.ndim == 0 else f"{len(leaf)} rows"
            firsts.setdefault(size, f"{show(path)} has {size}")
    cause = (
        f"The keys disagree: {listed(firsts.values())}"
        if len(firsts) > 1
        else "Use unsqueeze(0), or with_batch_dims() if the leaves have rows"
    )
    return IndexError(f"this operation needs a batch dimension, but batch_size is (). {cause}")
