"""Choosing, renaming and flattening keys, and leaving for plain Python."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Self

from keyedbatch._core import columns
from keyedbatch._core.entry import fit_leaf, regroup
from keyedbatch._core.node import N, Node, copy_nodes, leaves_of, with_keys
from keyedbatch._ops.access import find, holder
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.errors import MAX_DEPTH, locate, show, too_deep
from keyedbatch._rules.keys import Key, Path, as_path


def _paths(node: Node, keys: tuple[Any, ...], strict: bool) -> list[Path]:
    paths = [as_path(key) for key in (keys[0] if len(keys) == 1 and isinstance(keys[0], (list, set)) else keys)]
    return [path for path in paths if (holder(node, path) if strict else find(node, path)) is not None]


def _by_first(paths: list[Path]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(path[0], []).append(path[1:])
    return groups


def _copy(value: Any, depth: int) -> Any:
    return copy_nodes(value, depth) if isinstance(value, Node) else value


def _select(node: N, paths: list[Path], depth: int) -> N:
    entries = {}
    for key, rest in _by_first(paths).items():
        value = dict.__getitem__(node, key)
        entries[key] = _copy(value, depth + 1) if () in rest else _select(value, rest, depth + 1)
    return with_keys(node, entries, depth)


def _exclude(node: N, paths: list[Path], depth: int) -> N:
    groups = _by_first(paths)
    entries = {}
    for key, value in dict.items(node):
        if key not in groups:
            entries[key] = _copy(value, depth + 1)
        elif () not in groups[key]:
            entries[key] = _exclude(value, groups[key], depth + 1)
    return with_keys(node, entries, depth)


def _flat(node: Node, ndim: int, path: Path = ()) -> list[tuple[Path, Any]]:
    """The leaves, and the empty containers, which would otherwise vanish."""
    items = []
    for key, value in dict.items(node):
        if isinstance(value, Node) and value:
            items += _flat(value, ndim, (*path, key))
        else:  # Writes to rows of another rank would break a shared column.
            shared = node._ndim == ndim or not isinstance(value, list)
            items.append(((*path, key), value if shared else columns.copy(value, node._ndim)))
    return items


def _assemble(like: N, items: list[tuple[Path, Any]], depth: int, path: Path = ()) -> N:
    """Build a tree from paths and leaves. Where `like` has a container at the same place, it is the model."""
    if depth >= MAX_DEPTH:
        raise too_deep()
    groups: dict[str, list[tuple[Path, Any]]] = {}
    for inner, value in items:
        groups.setdefault(inner[0], []).append((inner[1:], value))
    entries, size = {}, like.batch_size
    for key, group in groups.items():
        if all([inner for inner, _ in group]):
            model = dict.get(like, key)
            model = model if isinstance(model, Node) else with_keys(like, {}, 0)
            entries[key] = _assemble(model, group, depth + 1, (*path, key))
            continue
        if len(group) > 1:
            raise ValueError(f"two keys would both become {show((*path, key))}; rename one, or use another sep")
        value = group[0][1]
        try:
            if isinstance(value, Node):
                value = regroup(value, value.batch_size if value.batch_size[: len(size)] == size else size, depth + 1)
            elif isinstance(value, list):
                fit_leaf(value, size)
            else:
                value = fit_leaf(value, size)
        except Exception as error:
            raise locate(error, *path, key) from None
        entries[key] = value
    return with_keys(like, entries, depth)


def _rename(node: N, moves: dict[Path, Path], depth: int, path: Path = ()) -> N:
    """Rename keys that stay in their container, which keeps their order."""
    entries: dict[str, Any] = {}
    for key, value in dict.items(node):
        new = moves.get((*path, key), (key,))[-1]
        if new in entries:
            raise ValueError(f"two keys would both become {show((*path, new))}; exclude() one first")
        entries[new] = _rename(value, moves, depth + 1, (*path, key)) if isinstance(value, Node) else value
    return with_keys(node, entries, depth)


def _to_dict(node: Node, convert: Callable[[Any], Any]) -> dict[str, Any]:
    result = {}
    try:
        for key, value in dict.items(node):
            result[key] = _to_dict(value, convert) if isinstance(value, Node) else convert(value)
    except Exception as error:
        raise locate(error, key) from None
    return result


def _as_numpy(leaf: Any) -> Any:
    if isinstance(leaf, Ragged):
        return leaf._nested(leaf.values.numpy(force=True))
    return leaf.numpy(force=True) if isinstance(leaf, Tensor) else leaf


class Keys(Node):
    __slots__ = ()

    def select(self, *keys: Key | list[Key], strict: bool = True) -> Self:
        """A container with only these keys or paths, in this order. Unless `strict`, missing ones are skipped.

        >>> b = BatchedDict(obs=[1], next={"obs": [2], "done": [True]})
        >>> b.select("obs", ("next", "done")).to_dict()
        {'obs': tensor([1]), 'next': {'done': tensor([True])}}
        """
        return _select(self, _paths(self, keys, strict), 0)

    def exclude(self, *keys: Key | list[Key], strict: bool = True) -> Self:
        """A container without these keys or paths. Unless `strict`, missing ones are skipped."""
        return _exclude(self, _paths(self, keys, strict), 0)

    def rename(self, old: Key | Mapping[Any, Key] | None = None, new: Key | None = None, /, **keys: Key) -> Self:
        """A container with keys or paths renamed: `rename(old, new)`, `rename({old: new})` or `rename(old=new)`.

        >>> b = BatchedDict(obs=[1], next={"obs": [2]})
        >>> b.rename({"obs": "before", ("next", "obs"): "after"}).to_dict()
        {'before': tensor([1]), 'next': {}, 'after': tensor([2])}
        """
        pairs = {**(old if isinstance(old, Mapping) else {} if old is None else {old: new}), **keys}
        moves = {as_path(source): as_path(target) for source, target in pairs.items()}
        values = {source: dict.__getitem__(holder(self, source), source[-1]) for source in moves}
        for source in moves:
            if any([source[:length] in moves for length in range(1, len(source))]):
                raise ValueError(f"{show(source)} lies inside another renamed key; rename them in two steps")
        away = [source for source, target in moves.items() if source[:-1] != target[:-1]]
        result = _rename(_exclude(self, away, 0) if away else self, moves, 0)
        for source in away:
            if find(result, moves[source]) is not None:
                raise ValueError(f"two keys would both become {show(moves[source])}; exclude() one first")
            result[moves[source]] = _copy(values[source], 0)  # type: ignore[index]
        return result

    def flatten_keys(self, sep: str = ".") -> Self:
        """A container without nesting, whose keys are the paths joined by `sep`.

        >>> flat = BatchedDict(next={"obs": [2]}).flatten_keys()
        >>> list(flat), flat.unflatten_keys()["next", "obs"]
        (['next.obs'], tensor([2]))
        """
        entries: dict[str, Any] = {}
        for path, value in _flat(self, self._ndim):
            key = sep.join(path)
            if key in entries:
                raise ValueError(f"two keys would both become {key!r}; rename one, or use another sep")
            entries[key] = _copy(value, 1)
        return with_keys(self, entries, 0)

    def unflatten_keys(self, sep: str = ".") -> Self:
        """A container in which each key is split at `sep` into a path."""
        items = [
            (tuple([part for key in path for part in key.split(sep)]), value) for path, value in _flat(self, self._ndim)
        ]
        return _assemble(self, items, 0)

    def leaves(self) -> Iterator[tuple[Path, Any]]:
        """Each leaf with its path, depth first.

        >>> list(BatchedDict(id=["a"], next={"obs": [2]}).leaves())
        [(('id',), ['a']), (('next', 'obs'), tensor([2]))]
        """
        return leaves_of(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain nested dicts around the same leaves."""
        return _to_dict(self, lambda leaf: leaf)

    def numpy(self) -> dict[str, Any]:
        """Plain nested dicts of arrays, detached and on the CPU. A `Ragged` becomes nested lists of arrays."""
        return _to_dict(self, _as_numpy)

    def tolist(self) -> Any:
        """The rows as plain dicts of Python values, in lists nested to the batch size.

        >>> BatchedDict(x=[[1, 2], [3, 4]], id=["a", "b"]).tolist()
        [{'x': [1, 2], 'id': 'a'}, {'x': [3, 4], 'id': 'b'}]
        """
        size = self.batch_size
        lists = [value.tolist() if isinstance(value, (Tensor, Ragged, Keys)) else value for value in dict.values(self)]
        rows = zip(*[columns.items_of(value, size) for value in lists]) if self else columns.items_of((), size)
        return columns.nest([dict(zip(self, row)) for row in rows], size)
