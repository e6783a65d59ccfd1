"""The way in: everything a user stores is converted and checked here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._core import columns
from keyedbatch._core.node import SHAPED, N, Node, copy_nodes, has_shape, make, nodes_of, put, remove, set_depth
from keyedbatch._ragged.parse import SEQUENCES, Nest, check_nesting
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Names, Shape, as_names, merge_names
from keyedbatch._rules.dtypes import NUMBERS, from_array, is_numeric_array
from keyedbatch._rules.errors import MAX_DEPTH, NotNumbersError, locate, too_deep
from keyedbatch._rules.keys import Path, as_path

_MISSING = object()


def as_leaf(value: Any) -> Any:
    """Convert anything but a mapping to a tensor, a list (a column) or a constant."""
    if isinstance(value, (Tensor, Ragged, str)) or value is None:
        return value
    if is_numeric_array(value):
        return from_array(value)
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "OUST" or value.ndim == 0 else _array_items(value)
    if isinstance(value, NUMBERS):
        return torch.tensor(value) if torch.compiler.is_compiling() else Nest([value]).numbers(None)[0].clone()
    if not isinstance(value, SEQUENCES):
        return value
    if torch.compiler.is_dynamo_compiling():
        return _traced_list(value)
    try:
        return Nest(value).dense(None, "pad it with kb.pad, or keep it unpadded as a kb.Ragged")
    except NotNumbersError:
        check_nesting(value)
        return value if type(value) is list else list(value)


def _array_items(array: Any) -> list[Any]:
    """Unlike `tolist`, this keeps dates and records as what they are."""
    return list(array) if array.ndim == 1 else [_array_items(row) for row in array]


def _traced_list(value: Any) -> Any:
    """Convert nested lists without `struct`, which Dynamo cannot trace."""
    items = _innermost(value)
    if not all([isinstance(item, (Tensor, np.ndarray, *NUMBERS)) for item in items]):
        return list(value)
    return _stacked(value) if any([isinstance(item, (Tensor, np.ndarray)) for item in items]) else torch.tensor(value)


def _innermost(value: Any) -> list[Any]:
    return [item for row in value for item in _innermost(row)] if isinstance(value, SEQUENCES) else [value]


def _stacked(value: Any) -> Tensor:
    """Unlike `torch.tensor`, this keeps gradients."""
    return torch.stack([_stacked(row) for row in value]) if isinstance(value, SEQUENCES) else torch.as_tensor(value)


def as_dict(mapping: Any) -> dict[Any, Any]:
    if type(mapping) is dict or isinstance(mapping, Node):
        return mapping
    return {key: mapping[key] for key in mapping.keys()}  # noqa: SIM118 (a TensorDict iterates over rows)


def own_size(mapping: Any) -> Shape | None:
    """The batch size that a mapping, such as a `TensorDict`, brings along."""
    size = None if type(mapping) is dict else getattr(mapping, "batch_size", None)
    return size if isinstance(size, torch.Size) else None


def leading_shapes(entries: Any, ndim: int, open_all: bool = False, depth: int = 0) -> list[Shape]:
    """Up to `ndim` leading sizes of every value with a shape, before any is converted."""
    if depth >= MAX_DEPTH:
        raise too_deep()
    shapes: list[Shape] = []
    for value in as_dict(entries).values():
        if isinstance(value, (Tensor, np.ndarray)):
            shapes.append(value.shape[:ndim])
        elif isinstance(value, Ragged):
            shapes.append(value.batch_size[:ndim])
        elif isinstance(value, Mapping):
            size = own_size(value)
            if size is None or (open_all and len(size) < ndim):
                shapes += leading_shapes(value, ndim, open_all, depth + 1)
            elif size or leading_shapes(value, ndim, open_all, depth + 1):  # Constants alone fit any batch size.
                shapes.append(size[:ndim])
        elif isinstance(value, (*SEQUENCES, *NUMBERS)):
            shapes.append(_list_shape(value, ndim))
    return shapes


def _list_shape(value: Any, ndim: int) -> Shape:
    if ndim == 0 or not isinstance(value, SEQUENCES):
        return tuple(value.shape[:ndim]) if isinstance(value, (Tensor, np.ndarray)) else ()
    return (len(value), *(_list_shape(value[0], ndim - 1) if value else ()))


def infer_size(entries: Any, ndim: int) -> Shape:
    """The first `ndim` dimensions if all values share them, or else the first one, or else none."""
    shapes = leading_shapes(entries, ndim)
    if shapes and len(shapes[0]) == ndim and all([shape == shapes[0] for shape in shapes]):
        return shapes[0]
    return infer_size(entries, 1) if ndim > 1 else ()


def size_of_rank(entries: Any, ndim: int) -> Shape:
    """The size that `batch_dims=ndim` asks for. Whether all values have it is checked as they are stored."""
    if ndim < 0:
        raise ValueError(f"batch_dims cannot be negative, found {ndim}")
    shapes = leading_shapes(entries, ndim, open_all=True) if ndim else [()]
    for shape in shapes:
        if len(shape) == ndim:
            return shape
    raise ValueError(f"no leaf has {ndim} dimensions to read a batch size from; pass batch_size= or fewer batch_dims")


def check_tensor(tensor: Tensor, size: Shape) -> Tensor:
    if tensor.shape[: len(size)] != size:
        remedy = (
            "expand it, or keep it in a parent of batch size ()"
            if tensor.ndim == 0
            else "reshape it, or use fewer batch dimensions"
        )
        raise ValueError(
            f"expected a shape that starts with batch_size {tuple(size)}, found {tuple(tensor.shape)}; {remedy}"
        )
    return tensor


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
        node._ndim, node._size, node._names, node._depth, node._view = ndim, size, names, depth, False
        node._file = None
        rows = size[0] if ndim == 1 else -1
        shaped = False
        converted: dict[str, Any] = {}
        for key, value in entries.items():
            if not isinstance(key, str):
                return self._fill_by_path(node, entries, converted)
            if isinstance(value, Tensor):
                shape = value.shape
                if (shape and shape[0] == rows) or shape[:ndim] == size:
                    shaped = True
                    continue
            try:
                converted[key] = value = self.admit(value, size, names, depth)
            except Exception as error:
                raise locate(error, key) from None
            shaped = shaped or isinstance(value, SHAPED)
        dict.update(node, entries)
        if converted:
            dict.update(node, converted)
        node._size = None if shaped else size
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
        if isinstance(value, Tensor):
            return check_tensor(value, size)
        if isinstance(value, Node):
            return self._admit_node(value, size, names, depth + 1)
        if not isinstance(value, Mapping):
            return fit_leaf(as_leaf(value), size)
        own = own_size(value)
        if own is not None and len(own) > len(size):
            _check_child(own, size)
            size, names = own, names and names + (None,) * (len(own) - len(size))
        if own is not None and len(own) == len(size):
            names = merge_names(names, as_names(getattr(value, "names", None), len(own)))
        return self.fill(dict.__new__(self.target._plain._classes[len(size)]), as_dict(value), size, names, depth + 1)

    def _admit_node(self, child: Node, size: Shape, names: Names, depth: int) -> Node:
        nodes = nodes_of(child)
        for node in nodes:
            if node is self.target:
                raise ValueError("a container cannot contain itself; store a copy()")
            if node._depth - child._depth + depth >= MAX_DEPTH:
                raise too_deep()
        _check_child(child.batch_size, size)
        if child._depth or child._ndim < len(size):
            child = regroup(child, size) if child._ndim < len(size) else copy_nodes(child, depth)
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
        if old is value and isinstance(value, SHAPED):
            return
        size = node.batch_size if level or size is None else size
        is_leaf = (is_leaf or (old is value and type(value) is list)) and not isinstance(value, Node)
        for inner in reversed(path[level + 1 :]):
            value = {inner: value}
        target, self.target = self.target, node
        try:
            leaf = fit_leaf(value, size) if is_leaf else self.admit(value, size, node._names, node._depth)
        except Exception as error:
            raise locate(error, *path[: level + 1]) from None
        self.target = target
        self.put(node, key, leaf)

    def put(self, node: Node, key: str, leaf: Any) -> None:
        old = dict.get(node, key, _MISSING)
        put(node, key, leaf)
        self.stored.append((node, key, old))


def fit_leaf(leaf: Any, size: Shape) -> Any:
    if isinstance(leaf, Tensor):
        return check_tensor(leaf, size)
    if isinstance(leaf, Ragged):
        return leaf._fit(size)
    return columns.fit(leaf, size) if isinstance(leaf, list) else leaf


def _check_child(own: Shape, size: Shape) -> None:
    if own[: len(size)] != size[: len(own)]:
        raise ValueError(
            f"expected a batch_size that starts with {tuple(size)}, found {tuple(own)}; "
            "reshape it, or use fewer batch dimensions"
        )


def regroup(node: N, size: Shape, depth: int = 0) -> N:
    """New containers around the same leaves, under another batch size. Children keep extra batch dimensions."""
    ndim = len(size)
    entries: dict[str, Any] = {}
    lowered = False
    for key, value in dict.items(node):
        try:
            if isinstance(value, Tensor):
                entries[key] = check_tensor(value, size)
            elif isinstance(value, Node):
                own = value.batch_size
                _check_child(own, size)
                entries[key] = regroup(value, own if len(own) > max(ndim, node._ndim) else size, depth + 1)
            else:
                lowered = lowered or (ndim < node._ndim and isinstance(value, (list, Ragged)))
                fitted = fit_leaf(value, size)
                if isinstance(value, list):  # Writes to rows of another rank would break a shared column.
                    fitted = value if ndim >= node._ndim else columns.copy(value, node._ndim)
                entries[key] = fitted
        except Exception as error:
            raise locate(error, key) from None
    names = node._names and as_names((node._names + (None,) * ndim)[:ndim], ndim)
    return make(node, entries, ndim, None if has_shape(entries) else size, names, depth, node._view or lowered)
