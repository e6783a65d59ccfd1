"""The state of a container, and the trusted ways to make and change one."""

import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Dim, Names, Shape, as_names, resolve_dim
from keyedbatch._rules.errors import listed, locate, missing_key, show
from keyedbatch._rules.indices import as_index_tensor
from keyedbatch._rules.keys import Path

N = TypeVar("N", bound="Node")


class Node(dict[str, Any]):
    """A dict whose values all have shapes that start with one batch size.

    Only the number of batch dimensions is stored. Their sizes are read from the first value that has a shape, so
    operations never compute them, and a compiler sees them as the symbols they are.
    """

    __slots__ = ("_depth", "_file", "_names", "_ndim", "_size", "_view", "_witness")
    _ndim: int
    _size: Shape | None  # The batch size, if no value has a shape to read it from.
    _names: Names
    _depth: int  # How many containers lie above. A container has at most one parent, so that trees stay trees.
    _view: bool  # Whether the tensors are views of another container's, but columns or `Ragged` leaves are copies.
    _file: str | None  # The writable file that this very container stands for. Its keys are then fixed.
    _witness: str  # Set only to spare `batch_size` a long search: a key whose value had a shape.

    # DDP, accelerate and others rebuild a dict as `type(b)(pairs)`. So each number of batch dimensions from 2 up
    # has its own subclass, whose constructor tries that `_rank` first.
    _classes: ClassVar[Sequence[Any]]
    _rank: ClassVar[int] = 1
    _class: Any = object.__dict__["__class__"]  # Dynamo refuses to assign `__class__` under its own name.
    _plain: ClassVar[type["Node"]]  # The class for nested mappings, and for results that lose a declared field.
    _fields: ClassVar[tuple[str, ...]] = ()

    @property
    def batch_size(self) -> torch.Size:
        """The leading dimensions that all leaves share. Also `shape` and `size()`."""
        if self._size is not None:
            return torch.Size(self._size)
        skipped = 0
        for value in dict.values(self):
            if skipped == 8 and not torch.compiler.is_compiling():
                value = dict.get(self, getattr(self, "_witness", ""))
                if not isinstance(value, SHAPED):
                    self._witness, value = next(item for item in dict.items(self) if isinstance(item[1], SHAPED))
            if isinstance(value, Tensor):
                return value.shape[: self._ndim]
            if isinstance(value, (Node, Ragged)):
                return value.batch_size[: self._ndim]
            skipped += 1  # noqa: SIM113 (enumerate would slow every operation)
        raise RuntimeError("the container was emptied through dict's own methods, which bypass its checks")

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

    def _index(self, index: Any) -> Tensor:
        """An index as a tensor. One made from a list or an array goes to our device."""
        return as_index_tensor(index) if isinstance(index, Tensor) else as_index_tensor(index).to(self.device)

    def _dim(self, dim: Dim, added: int = 0) -> int:
        """The position of a batch dimension, among `added` more than we have."""
        ndim = self._ndim + added
        if type(dim) is int and 0 <= dim < ndim:
            return operator.index(dim)  # Pins a dim that Dynamo made symbolic.
        if ndim == 0:
            raise no_batch(self)
        return resolve_dim(dim, ndim, self._names)


SHAPED = (Tensor, Node, Ragged)


def make(like: N, entries: Any, ndim: int, size: Shape | None, names: Names, depth: int, view: bool = False) -> N:
    """A container of the same class as `like`, from values that are known to fit."""
    node: N = dict.__new__(like._classes[ndim])
    dict.update(node, entries)
    node._ndim = ndim
    node._size = size
    node._names = names
    node._depth = depth
    node._view = view
    node._file = None
    return node


def with_keys(like: N, entries: dict[str, Any], depth: int) -> N:
    """Like `make`, for a result with other keys, which may lack a declared field or any value with a shape."""
    kind: Any = like._plain if like._fields and not all([field in entries for field in like._fields]) else like
    size = None if has_shape(entries) else tuple(like.batch_size)
    return make(kind, entries, like._ndim, size, like._names, depth, like._view)  # type: ignore[no-any-return]


def has_shape(entries: dict[str, Any]) -> bool:
    for value in entries.values():  # noqa: SIM110 (a generator would triple the cost)
        if isinstance(value, SHAPED):
            return True
    return False


def copied_entries(node: Node, depth: int, spare: Container[str] = ()) -> dict[str, Any]:
    """The entries for a copy of `node` at this depth: the same leaves, and copies of the containers not spared."""
    entries = dict(dict.items(node)) if is_dynamo_compiling() else dict.copy(node)
    for key, value in dict.items(node):
        if type(value) is not Tensor and isinstance(value, Node) and key not in spare:
            entries[key] = copy_nodes(value, depth + 1)
    return entries


def copy_nodes(node: N, depth: int = 0) -> N:
    """New containers around the same leaves."""
    return make(node, copied_entries(node, depth), node._ndim, node._size, node._names, depth, node._view)


def nodes_of(node: Node) -> list[Node]:
    nodes = [node]
    for value in dict.values(node):
        if type(value) is not Tensor and isinstance(value, Node):
            nodes += nodes_of(value)
    return nodes


def leaves_of(node: Node, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in dict.items(node):
        if type(value) is not Tensor and isinstance(value, Node):
            yield from leaves_of(value, (*path, key))
        else:
            yield path + (key,), value


def tensors_of(node: Node, lengths: bool = True) -> list[Tensor]:
    """Every tensor in the tree, with the values of `Ragged` leaves, and their `lengths`."""
    tensors: list[Tensor] = []
    for value in dict.values(node):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, Node):
            tensors += tensors_of(value, lengths)
        elif isinstance(value, Ragged):
            tensors += [value.values, *value.lengths] if lengths else [value.values]
    return tensors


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


def put(node: Node, key: str, leaf: Any) -> None:
    """Store a value that is known to fit."""
    old = dict.get(node, key)
    if node._file is not None and (old is not leaf or not dict.__contains__(node, key)):
        raise keys_are_fixed(node, key)
    if type(old) is not Tensor or type(leaf) is not Tensor:
        if isinstance(leaf, SHAPED):
            node._size = None
        elif isinstance(old, SHAPED):
            _keep_size(node, key)
        if old is not None and isinstance(old, Node):
            set_depth(old, 0)
        if type(leaf) is not Tensor and isinstance(leaf, Node):
            set_depth(leaf, node._depth + 1)
    dict.__setitem__(node, key, leaf)


def remove(node: Node, key: str) -> Any:
    if node._file is not None:
        raise keys_are_fixed(node, key)
    if key in node._fields:
        raise locate(ValueError(f"{type(node).__name__} requires this field; exclude() gives a copy without it"), key)
    if isinstance(dict.__getitem__(node, key), SHAPED):
        _keep_size(node, key)
    old = dict.pop(node, key)
    if isinstance(old, Node):
        set_depth(old, 0)
    return old


def _keep_size(node: Node, leaving: str) -> None:
    if node._size is not None:
        return
    for key, value in dict.items(node):
        if key != leaving and isinstance(value, SHAPED):
            return
    node._size = tuple(node.batch_size)


def bind_to_file(node: Node, path: str) -> None:
    """Make a container refuse every change of its keys, since none would reach the file that its tensors are on."""
    for part in nodes_of(node):
        part._file = path


def keys_are_fixed(node: Node, *keys: str) -> Exception:
    message = (
        f"this container is the writable file {node._file}, which a new, replaced or removed leaf would not reach; "
        "write into the existing leaves, as b[key].copy_(value) does, or change a copy()"
    )
    return locate(ValueError(message), *keys)


def no_batch(node: Node) -> IndexError:
    """The error for a batch operation on batch size `()`. It shows which keys keep the leaves from sharing one."""
    firsts: dict[str, str] = {}
    for path, leaf in leaves_of(node):
        if isinstance(leaf, (Tensor, Ragged, list)):
            size = "no dimensions" if isinstance(leaf, Tensor) and leaf.ndim == 0 else f"{len(leaf)} rows"
            firsts.setdefault(size, f"{show(path)} has {size}")
    cause = (
        f"The keys disagree: {listed(firsts.values())}" if len(firsts) > 1 else "Use with_batch_dims() or unsqueeze()"
    )
    return IndexError(f"this operation needs a batch dimension, but batch_size is (). {cause}")
