"""A container as plain data plus a list of tensors: the form in which it is pickled, saved and sent.

The outline of a tensor is its position in the list. Any other value's is a dict, as docs/format.md describes.
"""

import json
from typing import Any, Protocol

from torch import Tensor

from keyedbatch._columns.items import as_lists
from keyedbatch._constant import Constant
from keyedbatch._core.fitting import check_tensor, fit_leaf
from keyedbatch._core.node import Node, has_shape, make
from keyedbatch._ragged.places import Place
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import as_names, as_size
from keyedbatch._rules.errors import MAX_DEPTH, locate, too_deep
from keyedbatch._rules.keys import Path

VERSION = 2


class Tensors(Protocol):
    """Tensors by position: a list, or a file that reads only those that are asked for."""

    def __getitem__(self, position: int, /) -> Tensor: ...


def check_version(version: Any) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"the data has format version {version!r}, but this keyedbatch reads 1 to {VERSION}; upgrade it"
        )


def class_name(cls: type) -> str | None:
    return None if cls is Node._plain else f"{cls.__module__}.{cls.__qualname__}"


def class_named(name: str | None) -> Any:
    """A subclass that the program has already defined. Nothing is imported, so stored data cannot run code."""
    classes = [] if name is None else Node._plain.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
    return next((cls for cls in reversed(classes) if class_name(cls) == name), Node._plain)


def _items(value: object) -> list[Any] | None:
    """The items of a list, or of a dict with string keys. These are searched for tensors in a `Constant`."""
    if type(value) is dict and all([type(key) is str for key in value]):
        return list(value.values())
    return value if type(value) is list else None


def _holds_tensors(value: object, depth: int = 0) -> bool:
    if depth > MAX_DEPTH:
        raise too_deep()
    return isinstance(value, Tensor) or any([_holds_tensors(item, depth + 1) for item in _items(value) or ()])


class Outline:
    """Takes a container or `Ragged` apart. A tensor that is stored twice is listed once, under its first path.

    With `keep_views`, scattered rows of a `Ragged` in shared memory stay a view of it. That is never stored.
    """

    def __init__(self, value: Any, *, classes_as_objects: bool = False, keep_views: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.paths: list[Path] = []
        self.files: dict[Path, str] = {}  # The containers that stand for a writable file.
        self._positions: dict[int, int] = {}
        self._as_objects, self._keep_views = classes_as_objects, keep_views
        self.root = self._outline(value, ())

    def _outline(self, value: Any, path: Path) -> Any:
        if isinstance(value, Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
                self.paths.append(path)
            return position
        if isinstance(value, Node):
            cls = value._classes[0] if type(value) is value._classes[value._ndim] else type(value)
            by_name = not self._as_objects or "<locals>" in cls.__qualname__  # Pickle cannot find a local class.
            if value._file is not None:
                self.files[path] = value._file
            return {
                "class": class_name(value._classes[0]) if by_name else cls,
                "batch_size": list(value.batch_size),
                "names": value._names and list(value._names),
                "entries": {key: self._outline(leaf, (*path, key)) for key, leaf in dict.items(value)},
            }
        if isinstance(value, Ragged) and self._keep_views and value._store.in_shared_memory and value._is_copy():
            place = value._place().options()
            positions = self._outline(place.pop("positions"), (*path, "positions"))
            whole = self._outline(Ragged._of_store(value._store), path)
            return {"view of": whole, "positions": positions, "place": place | {"strided": False}}
        if isinstance(value, Ragged):
            flat = value._flat
            return {
                "values": self._outline(flat.values, (*path, "values")),
                "lengths": [self._outline(level, (*path, f"lengths{i}")) for i, level in enumerate(flat.levels)],
                "names": flat.names and list(flat.names),
            }
        if isinstance(value, Constant):
            return {"constant": self._constant(value.value, path)}
        return {"object": as_lists(value)}  # Plain lists, so that stored data names no class of ours.

    def _constant(self, value: Any, path: Path) -> Any:
        if not _holds_tensors(value):
            return {"object": value}
        if isinstance(value, Tensor):
            return self._outline(value, path)
        if isinstance(value, list):
            return {"list": [self._constant(item, (*path, str(i))) for i, item in enumerate(value)]}
        return {"dict": {key: self._constant(item, (*path, key)) for key, item in value.items()}}


def rebuild(outline: Any, tensors: Tensors, depth: int = 0) -> Any:
    """The value that an outline describes, checked, since it may come from a file."""
    if type(outline) is int:
        return tensors[outline]
    if "object" in outline:
        return outline["object"]
    if "lengths" in outline:
        lengths = [tensors[level] for level in outline["lengths"]]
        return Ragged.from_lengths(tensors[outline["values"]], *lengths, names=outline["names"])
    if "view of" in outline:
        store = rebuild(outline["view of"], tensors)._store
        return Ragged._viewing(Place(store, tensors[outline["positions"]], **outline["place"]))
    if "entries" in outline:
        return _rebuild_node(outline, tensors, depth)
    if "json" in outline:
        return json.loads(str(tensors[outline["json"]].numpy().data, "utf-8", "surrogatepass"))
    if "list" in outline:
        return [rebuild(item, tensors) for item in outline["list"]]
    if "dict" in outline:
        return {key: rebuild(item, tensors) for key, item in outline["dict"].items()}
    return Constant(rebuild(outline["constant"], tensors))


def _rebuild_node(outline: dict[str, Any], tensors: Tensors, depth: int) -> Node:
    if depth >= MAX_DEPTH:
        raise too_deep()
    size = as_size(outline["batch_size"])
    ndim = len(size)
    entries = {}
    for key, entry in outline["entries"].items():
        try:
            value = check_tensor(tensors[entry], size) if type(entry) is int else rebuild(entry, tensors, depth + 1)
            if isinstance(value, Node) and value.batch_size[:ndim] != size:
                raise ValueError(f"expected a batch_size that starts with {size}, found {tuple(value.batch_size)}")
            if isinstance(value, (Ragged, list)):
                value = fit_leaf(value, size)
        except Exception as error:
            raise locate(error, key) from None
        entries[key] = value
    cls: Any = outline["class"] if isinstance(outline["class"], type) else class_named(outline["class"])
    cls = cls if all([field in entries for field in cls._fields]) else Node._plain
    names = as_names(outline["names"], ndim)
    node: Node = make(cls, entries, ndim=ndim, size=None if has_shape(entries) else size, names=names, depth=depth)
    if cls._rank > 1 and ndim == 0:
        node._class = cls
    return node
