"""What a flattened container remembers of itself, so that one rebuilt on the same tensors shares its other leaves.

Torch may keep a structure for long, as in an exported program, so none of this keeps a tensor's memory alive.
"""

import weakref
from collections.abc import Sequence
from typing import Any, SupportsIndex

from torch import Tensor

from keyedbatch._core.derived import is_alias, storages_of
from keyedbatch._core.engine import copy_object
from keyedbatch._core.held import detach_held
from keyedbatch._core.links import attach, link_at
from keyedbatch._core.node import Node, data_of
from keyedbatch._private import is_eager, version_of
from keyedbatch._ragged.flat import Flat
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
            value = dict.__getitem__(node, link.key)
            if is_alias(link.value, value):
                attach(node, link.key, link.derive(value, None if value is link.value else detach_held))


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

    tensors: "list[weakref.ref[Tensor]]"  # Its values and lengths.
    total: int
    version: int | None  # That of its values.
    source: "weakref.ref[Any]"  # Its store.
    place: dict[str, Any] | None  # For a view, all else that its `Place` was made of.

    @classmethod
    def of(cls, names: tuple[str | None, ...], ragged: Ragged, flat: Flat) -> "RaggedContext":
        context = cls(names)
        context.tensors = [weakref.ref(tensor) for tensor in (flat.values, *flat.levels)]
        context.version, context.source = version_of(flat.values), weakref.ref(ragged._store)
        context.total = flat.values.shape[0]
        context.place = None if ragged._view is None else ragged._view.place.options()
        return context

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def has_lengths(self, values: Tensor, levels: Sequence[Tensor]) -> bool:
        """Whether these are the lengths that were flattened, and as many values."""
        pairs = zip([reference() for reference in self.tensors[1:]], levels)
        # The size comes last: export rebuilds on fake tensors, whose dynamic size a comparison would pin.
        return is_eager() and all([is_alias(old, new) for old, new in pairs]) and values.shape[:1] == (self.total,)

    def is_on(self, values: Tensor, levels: Sequence[Tensor]) -> bool:
        """Whether these are the memory that was flattened."""
        return self.has_lengths(values, levels) and is_alias(self.tensors[0](), values)

    def view_for(self, values: Tensor) -> Ragged | None:
        """The rows that were flattened, on `values`, which `is_on` has passed. None if their store has gone."""
        store = self.source()
        if store is None or (self.place is None and store.flat.values is not self.tensors[0]()):
            return None
        if self.place is None and values is store.flat.values:
            return Ragged._of_store(store)
        return Ragged._holding(
            store.all_rows() if self.place is None else Place(store, **self.place), values, self.version
        )
