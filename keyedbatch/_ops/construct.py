"""The constructor."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.types import Device

from keyedbatch._core.casts import move
from keyedbatch._core.entry import Entry
from keyedbatch._core.fitting import regroup
from keyedbatch._core.links import carry_links
from keyedbatch._core.node import Node, set_state
from keyedbatch._core.structure import put
from keyedbatch._core.values import infer_size, leading_shapes, read_all, size_of_rank
from keyedbatch._moves import Move
from keyedbatch._reading.arrow import offers_arrow
from keyedbatch._reading.protocols import unwrap
from keyedbatch._reading.records import fields_of, is_record, own_size
from keyedbatch._rules.dims import Shape, as_int, as_names, as_size
from keyedbatch._rules.errors import listed

_DICT_ITEMS: type[Any] = type({}.items())


def as_mapping(data: Any) -> Any:
    """What the constructor or `update` was given, as a container or a dict."""
    if isinstance(data, Node):
        return data
    if type(data) is _DICT_ITEMS:  # Dynamo in torch 2.11 cannot ask these for any attribute.
        return dict(data)
    if is_record(data):
        return fields_of(data)
    if isinstance(data, (Tensor, str)):
        raise ValueError(f"expected a mapping or (key, value) pairs, found a {type(data).__name__}; give it a key")
    if hasattr(data, "keys"):
        return fields_of(data)
    if offers_arrow(data):
        table = unwrap(data)
        if isinstance(table, dict):
            return table
    try:
        pairs = list(data)
        if pairs and isinstance(pairs[0], Mapping):
            raise ValueError("found a sequence of mappings; kb.collate turns samples into a batch")
        return dict(pairs)
    except (TypeError, ValueError) as error:
        raise ValueError(f"expected a mapping or (key, value) pairs: {error}") from None


class Construct(Node):
    __slots__ = ()

    def __init__(
        self,
        data: Any = (),
        /,
        batch_size: Sequence[int] | int | None = None,
        *,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
        device: Device = None,
        **leaves: Any,
    ) -> None:
        if len(self):  # Dynamo in torch 2.11 takes any dict subclass for true.
            raise ValueError("a container is initialised once; use update(), or build another")
        size: Shape | None = None if batch_size is None else as_size(batch_size)
        entries: Any = data
        if type(data) is not dict:
            entries = as_mapping(data) if not isinstance(data, tuple) or data else {}
            own = own_size(entries)
            if own is not None:
                if size is None and (batch_dims is None or 0 <= batch_dims <= len(own)):
                    size = own[:batch_dims]
                if names is None and size is not None and size == own[: len(size)]:
                    names = (entries.names or [None] * len(own))[: len(size)]
        merged = ({**entries, **leaves} if len(entries) else leaves) if leaves else entries
        if size is None:
            # The values of a container are read already. In a single row they may be any objects.
            merged = {**entries, **read_all(leaves)} if isinstance(entries, Node) else read_all(merged)
            size = infer_size(merged, self._rank) if batch_dims is None else size_of_rank(merged, as_int(batch_dims))
        elif batch_dims is not None and batch_dims != len(size):
            raise ValueError(f"batch_size {tuple(size)} does not have batch_dims={batch_dims}; pass only one of them")

        cls, entry = type(self), Entry(self)
        try:
            if isinstance(entries, Node):
                copied = regroup(entries, size)
                copied.names = copied.names if names is None else names
                self._become(copied)
                for key in leaves:
                    entry.assign(self, (key,), merged[key])
            else:
                entry.fill(self, merged, size, None if names is None else as_names(names, len(size)), 0)
            for field in cls._fields:
                if not dict.__contains__(self, field):
                    raise KeyError(f"{type(self).__name__} requires key {field!r}; found {listed(map(repr, self))}")
            if device is not None:
                moved = move(self, Move((), {"device": device}, spare_integers=True))
                entry.stored.clear()
                entry.undo()  # The given children are replaced by moved ones, so they are free again.
                for key, value in dict.items(moved):
                    put(self, key, value)
                self._links = None
                carry_links(moved, self)
        except Exception:
            entry.undo()
            raise
        # Without any shape to go by, the class keeps its rank for the next rebuild.
        if cls is not cls._classes[len(size)] and (size or leading_shapes(self, 1)):
            self._class = cls._classes[len(size)]

    def _become(self, other: Node) -> None:
        """Take over the contents of a container that nobody else holds."""
        dict.update(self, dict.items(other))
        set_state(self, ndim=other._ndim, size=other._size, names=other._names, depth=0)
        carry_links(other, self)
