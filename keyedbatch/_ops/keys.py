"""Choosing, renaming and flattening keys, and leaving for plain Python."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Self

from keyedbatch._columns.items import as_lists
from keyedbatch._columns.nesting import items_of, nest
from keyedbatch._core.entry import Entry
from keyedbatch._core.links import carry_link
from keyedbatch._core.node import N, Node, find, has_shape, holder, leaves_of, make
from keyedbatch._core.structure import copied_entries, copy_nodes, with_keys
from keyedbatch._ops.access import store
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.errors import MAX_DEPTH, locate, show, too_deep
from keyedbatch._rules.keys import Key, Path, as_path


def _chosen(node: Node, keys: tuple[Any, ...], strict: bool) -> dict[str, Any]:
    """Keys and paths as a tree, with None where a whole value is chosen."""
    tree: dict[str, Any] = {}
    for key in keys[0] if len(keys) == 1 and isinstance(keys[0], (list, set)) else keys:
        if type(key) is str and dict.__contains__(node, key):
            tree[key] = None
            continue
        path, branch = as_path(key), tree
        if (holder(node, path) if strict else find(node, path)) is not None:
            for part in path[:-1]:
                branch = {} if branch.setdefault(part, {}) is None else branch[part]
            branch[path[-1]] = None
    return tree


def _copy(value: Any, depth: int) -> Any:
    return copy_nodes(value, depth=depth) if isinstance(value, Node) else value


def _select(node: N, tree: dict[str, Any], depth: int) -> N:
    entries = {}
    for key, branch in tree.items():
        value = dict.__getitem__(node, key)
        entries[key] = _copy(value, depth + 1) if branch is None else _select(value, branch, depth + 1)
    return with_keys(node, entries, depth=depth)


def _exclude(node: N, tree: dict[str, Any], depth: int) -> N:
    entries = copied_entries(node, depth=depth, spare=tree)
    for key, branch in tree.items():
        if branch is None:
            del entries[key]
        else:
            entries[key] = _exclude(entries[key], branch, depth + 1)
    return with_keys(node, entries, depth=depth)


def _flatten(node: Node, prefix: str, sep: str, entries: dict[str, Any], linked: list[tuple[Node, str, str]]) -> None:
    """Add the leaves to `entries`. `linked` gets the container, key and new key of those that may have a link."""
    for key, value in dict.items(node):
        name = prefix + key
        if isinstance(value, Node):
            if len(value):
                _flatten(value, name + sep, sep, entries, linked)
                continue
            value = copy_nodes(value, depth=1)  # An empty container stays, since it would otherwise vanish.
        if name in entries:
            raise ValueError(f"two keys would both become {name!r}; rename one, or use another sep")
        entries[name] = value
        if node._links is not None:
            linked.append((node, key, name))


def _unflatten(node: N, sep: str, depth: int) -> N:
    if depth >= MAX_DEPTH:
        raise too_deep()
    entries: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for key, value in dict.items(node):
        if sep in key:
            head, rest = key.split(sep, 1)
            entries.setdefault(head, None)
            groups.setdefault(head, {})[rest] = value
        else:
            entries[key] = _unflatten(value, sep, depth + 1) if isinstance(value, Node) else value
    for head, group in groups.items():
        if dict.__contains__(node, head):  # The keys join a container that is already there.
            child = dict.__getitem__(node, head)
            if not isinstance(child, Node) or not group.keys().isdisjoint(child):
                raise ValueError(f"two keys would both become {head!r} or a key in it; rename one, or use another sep")
            child = child | {key: _copy(value, 0) for key, value in group.items()}
        else:
            size = None if has_shape(group) else node.batch_size
            child = make(node._plain, group, ndim=node._ndim, size=size, names=node._names, depth=0)
        for key in group if node._links is not None else ():
            carry_link(node, head + sep + key, child, key)
        entries[head] = _unflatten(child, sep, depth + 1)
    return with_keys(node, entries, depth=depth)


def _rename(node: N, moves: dict[Path, dict[str, str]], path: Path) -> N:
    """Rename keys that stay in their container, which keeps their order. `moves` has them by that one's path."""
    here = moves.get(path, {})
    entries: dict[str, Any] = {}
    for key, value in dict.items(node):
        new = here.get(key, key)
        if new in entries:
            raise ValueError(f"two keys would both become {show((*path, new))}; exclude() one first")
        entries[new] = _rename(value, moves, (*path, key)) if isinstance(value, Node) else value
    return with_keys(node, entries, depth=len(path), renamed=here)


def _to_dict(node: Node, convert: Callable[[Any], Any] | None) -> dict[str, Any]:
    result: dict[str, Any] = {}
    try:
        for key, value in dict.items(node):
            if isinstance(value, Node):
                result[key] = _to_dict(value, convert)
            else:
                result[key] = value if convert is None else convert(value)
    except Exception as error:
        raise locate(error, key) from error.__cause__
    return result


def _as_numpy(leaf: Any) -> Any:
    if isinstance(leaf, Ragged):
        return leaf._nested(lambda values: values.numpy(force=True))
    return leaf.numpy(force=True) if isinstance(leaf, Tensor) else as_lists(leaf)


class Keys(Node):
    __slots__ = ()

    def select(self, *keys: Key | list[Key], strict: bool = True) -> Self:
        """A container with only these keys or paths, in this order. Unless `strict`, missing ones are skipped.

        >>> b = BatchedDict(obs=[1], next={"obs": [2], "done": [True]})
        >>> b.select("obs", ("next", "done")).to_dict()
        {'obs': tensor([1]), 'next': {'done': tensor([True])}}
        """
        return _select(self, _chosen(self, keys, strict), 0)

    def exclude(self, *keys: Key | list[Key], strict: bool = True) -> Self:
        """A container without these keys or paths. Unless `strict`, missing ones are skipped."""
        return _exclude(self, _chosen(self, keys, strict), 0)

    def rename(self, old: Key | Mapping[Any, Key] | None = None, new: Key | None = None, /, **keys: Key) -> Self:
        """A container with keys or paths renamed: `rename(old, new)`, `rename({old: new})` or `rename(old=new)`.

        >>> b = BatchedDict(obs=[1], next={"obs": [2]})
        >>> b.rename({"obs": "before", ("next", "obs"): "after"}).to_dict()
        {'before': tensor([1]), 'next': {}, 'after': tensor([2])}
        """
        if new is None and not (old is None or isinstance(old, Mapping)):
            raise TypeError(f"rename({old!r}) needs a new key too; to name dimensions, assign b.names")
        pairs = {**(old if isinstance(old, Mapping) else {} if old is None else {old: new}), **keys}
        moves = {as_path(source): as_path(target) for source, target in pairs.items()}
        values = {source: dict.__getitem__(holder(self, source), source[-1]) for source in moves}
        for source in moves:
            if any([source[:length] in moves for length in range(1, len(source))]):
                raise ValueError(f"{show(source)} lies inside another renamed key; rename them in two steps")
        away = [source for source, target in moves.items() if source[:-1] != target[:-1]]
        staying: dict[Path, dict[str, str]] = {}
        for source, target in moves.items():
            if source[:-1] == target[:-1]:
                staying.setdefault(source[:-1], {})[source[-1]] = target[-1]
        result = _rename(_exclude(self, _chosen(self, (away,), True), 0) if away else self, staying, ())
        for source in away:
            if find(result, moves[source]) is not None:
                raise ValueError(f"two keys would both become {show(moves[source])}; exclude() one first")
            target, value = moves[source], _copy(values[source], 0)
            store(result, {target: None})
            parent = holder(result, target)
            Entry(parent).assign(parent, target[-1:], value, is_leaf=True)
            if parent._ndim == holder(self, source)._ndim:
                carry_link(holder(self, source), source[-1], parent, target[-1])
        return result

    def flatten_keys(self, sep: str = ".") -> Self:
        """A container without nesting, whose keys are the paths joined by `sep`.

        >>> flat = BatchedDict(next={"obs": [2]}).flatten_keys()
        >>> list(flat), flat.unflatten_keys()["next", "obs"]
        (['next.obs'], tensor([2]))
        """
        entries: dict[str, Any] = {}
        linked: list[tuple[Node, str, str]] = []
        _flatten(self, "", sep, entries, linked)
        result = with_keys(self, entries, depth=0)
        for node, key, name in linked:
            carry_link(node, key, result, name)
        return result

    def unflatten_keys(self, sep: str = ".") -> Self:
        """A container in which each key is split at `sep` into a path."""
        return _unflatten(self, sep, 0)

    def leaves(self) -> Iterator[tuple[Path, Any]]:
        """Each leaf with its path, depth first.

        >>> list(BatchedDict(id=["a"], next={"obs": [2]}).leaves())
        [(('id',), ['a']), (('next', 'obs'), tensor([2]))]
        """
        return leaves_of(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain nested dicts around the same leaves."""
        return _to_dict(self, None)

    def numpy(self) -> dict[str, Any]:
        """Plain nested dicts of arrays, detached and on the CPU. A `Ragged` becomes nested lists of arrays."""
        return _to_dict(self, _as_numpy)

    def tolist(self) -> Any:
        """The rows as plain dicts of Python values, in lists nested to the batch size.

        >>> BatchedDict(x=[[1, 2], [3, 4]], id=["a", "b"]).tolist()
        [{'x': [1, 2], 'id': 'a'}, {'x': [3, 4], 'id': 'b'}]
        """
        size = self.batch_size
        lists = [
            value.tolist() if isinstance(value, (Tensor, Ragged, Keys)) else as_lists(value)
            for value in dict.values(self)
        ]
        rows = zip(*[items_of(value, size) for value in lists]) if len(self) else items_of((), size)
        return nest([dict(zip(self, row)) for row in rows], size)
