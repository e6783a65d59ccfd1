"""Passing the links of a single row on to the containers that share its leaves."""

from collections.abc import Container, Mapping

from keyedbatch._core.node import Node
from keyedbatch._sharing import Convert, Link, locked


def attach(node: Node, key: str, link: Link) -> None:
    if node._links is None:
        node._links = {}
    node._links[key] = link
    link.attach(node, key)


def link_at(node: Node, key: str) -> Link | None:
    link = None if node._links is None else node._links.get(key)
    return link if link is not None and link.is_held_by(node) else None


def carry_link(source: Node, key: str, result: Node, new_key: str, *, convert: Convert | None = None) -> None:
    """`result[new_key]` is `source[key]`, or what `convert` made of it. If that is linked, link this too."""
    if source._links is None:
        return
    with locked():
        link = link_at(source, key)
        if link is not None and dict.__contains__(result, new_key):
            value = link.value if convert is None else dict.__getitem__(result, new_key)
            attach(result, new_key, link.derive(value, convert))


def carry_links(
    source: Node,
    result: Node,
    *,
    renamed: Mapping[str, str] | None = None,
    convert: Convert | None = None,
    without: Container[str] = (),
) -> None:
    """`carry_link` for every key that `result` has from `source`."""
    for key in [key for key in source._links or () if key not in without]:
        carry_link(source, key, result, key if renamed is None else renamed.get(key, key), convert=convert)
