"""The trusted ways to change a container's keys, and to copy it without its leaves."""

from collections.abc import Container, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling

from keyedbatch._core.links import carry_links
from keyedbatch._core.node import SHAPED, N, Node, has_shape, make, make_like, set_depth
from keyedbatch._rules.errors import locate


def with_keys(like: N, entries: dict[str, Any], *, depth: int, renamed: Mapping[str, str] | None = None) -> N:
    """A container of some values of `like`. It may lack a declared field, or any value with a shape."""
    kind: Any = like._plain if like._fields and not all([field in entries for field in like._fields]) else like
    size = None if has_shape(entries) else tuple(like.batch_size)
    result: N = make(kind, entries, ndim=like._ndim, size=size, names=like._names, depth=depth)
    if like._links is not None:
        carry_links(like, result, renamed=renamed)
    return result


def copied_entries(node: Node, *, depth: int, spare: Container[str] = ()) -> dict[str, Any]:
    """The entries for a copy of `node` at this depth: the same leaves, and copies of the containers not spared."""
    entries = dict(dict.items(node)) if is_dynamo_compiling() else dict.copy(node)
    for key, value in dict.items(node):
        if isinstance(value, Node) and key not in spare:
            entries[key] = copy_nodes(value, depth=depth + 1)
    return entries


def copy_nodes(node: N, *, depth: int = 0) -> N:
    """New containers around the same leaves."""
    result = make_like(node, copied_entries(node, depth=depth), depth=depth)
    if node._links is not None:
        carry_links(node, result)
    return result


def check_keys_can_change(node: Node, *keys: str) -> None:
    if node._file is not None:
        message = (
            f"this container is the writable file {node._file}, which a new, replaced or removed leaf would not "
            "reach; write into the existing leaves, as b[key].copy_(value) does, or change a copy()"
        )
        raise locate(ValueError(message), *keys)


def put(node: Node, key: str, leaf: Any) -> None:
    """Store a value that is known to fit."""
    old = dict.get(node, key)
    if node._file is not None and (old is not leaf or not dict.__contains__(node, key)):
        check_keys_can_change(node, key)
    if isinstance(leaf, SHAPED):
        if node._size is not None:
            node._size = None
    elif isinstance(old, SHAPED):
        _keep_size(node, leaving=key)
    if isinstance(old, Node):
        set_depth(old, 0)
    if isinstance(leaf, Node):
        set_depth(leaf, node._depth + 1)
    dict.__setitem__(node, key, leaf)


def remove(node: Node, key: str) -> Any:
    check_keys_can_change(node, key)
    if key in node._fields:
        raise locate(ValueError(f"{type(node).__name__} requires this field; exclude() gives a copy without it"), key)
    if isinstance(dict.__getitem__(node, key), SHAPED):
        _keep_size(node, leaving=key)
    old = dict.pop(node, key)
    if isinstance(old, Node):
        set_depth(old, 0)
    return old


def _keep_size(node: Node, *, leaving: str) -> None:
    """Store the batch size if the last value that shows it is about to go."""
    if node._size is not None:
        return
    for key, value in dict.items(node):
        if key != leaving and isinstance(value, SHAPED):
            return
    node._size = tuple(node.batch_size)
