"""What a flattened container remembers of itself, so that one rebuilt on the same tensors shares its other leaves.

Torch may keep a structure for long, as in an exported program, so none of this keeps a tensor's memory alive.
"""

import weakref
from collections.abc import Sequence
from typing import Any, SupportsIndex

from torch import Tensor

from keyedbatch._core.derived import storages_of
from keyedbatch._core.engine import copy_object
from keyedbatch._core.links import attach, link_at
from keyedbatch._core.node import Node, data_of
from keyedbatch._private import is_eager
from keyedbatch._ragged.flat import equal_levels
from keyedbatch._ragged.places import Place
from keyedbatch._ragged.ragged import Ragged


class Origin:
    """The memory of a container that has columns, and its links if it views a single row."""

    __slots__ = ("links", "storages")

    def __init__(self, node: Node) -> None:
        self.storages = [weakref.ref(storage) for storage in storages_of(data_of(node))]
        self.links = [link for key in node._links or () if (link := link_at(node, key)) is not None]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return type(None), ()

    def __repr__(self) -> str:
        return "None"

    def settle(self, node: Node) -> None:
        """`node` has our very columns. Keep them if it also has any of our memory, and otherwise copy them."""
        ours = [reference() for reference in self.storages]
        if not is_eager() or (ours and set(map(id, ours)).isdisjoint(map(id, storages_of(data_of(node))))):
            copy_columns(node)
            return
        for link in self.links:
            if dict.__getitem__(node, link.key) is link.value:
                attach(node, link.key, link.derive(link.value, None))


def origin_of(node: Node) -> Origin | None:
    """Outside eager code tensors have no memory to know them by, so there a rebuilt container gets copies."""
    if is_eager() and all([isinstance(tensor, Tensor) for tensor in data_of(node)]):
        return Origin(node)
    return None


def copy_columns(node: Node) -> None:
    """Copy the columns of a new container, and of its children that have no tensors to decide by."""
    for key, value in list(dict.items(node)):
        if not isinstance(value, Node):
            dict.__setitem__(node, key, copy_object(value))
        elif not data_of(value):
            copy_columns(value)


class RaggedContext(tuple[str | None, ...]):
    """The names of a `Ragged`, which are its structure, and the way back to its rows."""

    values: "weakref.ref[Tensor]"
    source: "weakref.ref[Any]"  # Its store.
    place: dict[str, Any] | None  # For a view, all else that its `Place` was made of.

    @classmethod
    def of(cls, names: tuple[str | None, ...], ragged: Ragged) -> "RaggedContext":
        context = cls(names)
        context.values, context.source = weakref.ref(ragged.values), weakref.ref(ragged._store)
        context.place = None if ragged._view is None else ragged._view.place.options()
        return context

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def view_for(self, values: Tensor, levels: Sequence[Tensor]) -> Ragged | None:
        """A view of the rows that were flattened, if these are their very values."""
        store = self.source()
        if store is None or self.values() is not values:
            return None
        if self.place is None:
            return Ragged._of_store(store) if store.flat.values is values else None
        view: Ragged = Ragged._viewing(Place(store, **self.place))
        if view._view is None or not equal_levels(view.lengths, levels):
            return None
        view._view.adopt(values)
        return view
