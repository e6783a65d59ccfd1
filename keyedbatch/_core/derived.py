"""Whether a container that a user's function made, leaf by leaf, shares its columns with the original.

It does if any of its tensors is one of the original's, or a view of one. A row written to either then reaches the
other's tensors, so it has to reach the other's columns too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keyedbatch._core.engine import copy_object
from keyedbatch._core.held import detach_held
from keyedbatch._core.links import carry_link, link_at
from keyedbatch._core.node import SHAPED, Node, data_of
from keyedbatch._private import is_eager, version_of
from keyedbatch._ragged.ragged import Ragged

_PLAIN = (Tensor, torch.nn.Parameter)


def storages_of(tensors: Sequence[Tensor]) -> list[object]:
    """For each tensor, an object that it has in common with its views."""
    return [tensor.untyped_storage() if tensor.layout is torch.strided else tensor for tensor in tensors]


def shares_memory(source: Node, result: Node) -> bool:
    ours, theirs = data_of(source), data_of(result)
    if not ours:
        return True
    if not is_eager():
        return any([a is b for a, b in zip(ours, theirs)])
    stored = storages_of(ours)
    return not set(map(id, stored)).isdisjoint(map(id, storages_of(theirs)))


def is_alias(old: Any, new: Any) -> bool:
    """Whether `new` is the value `old`, or holds the very same elements."""
    if old is new or not is_eager():
        return old is new
    if isinstance(old, Ragged) and isinstance(new, Ragged):
        return len(old.lengths) == len(new.lengths) and all(
            map(is_alias, (old.values, *old.lengths), (new.values, *new.lengths))
        )
    if not (type(old) in _PLAIN and type(new) in _PLAIN and old.layout is new.layout is torch.strided):
        return False
    alike = (old.dtype, old.shape, old.stride(), old.storage_offset()) == (
        new.dtype,
        new.shape,
        new.stride(),
        new.storage_offset(),
    )
    return alike and old.untyped_storage() is new.untyped_storage()


def settle_objects(source: Node, result: Node, *, shared: bool) -> None:
    """`result` has the very columns of `source`. Tie its other leaves too if it is `shared`, or else copy those."""
    for key, old in dict.items(source):
        new = dict.__getitem__(result, key)
        if isinstance(old, Node):
            settle_objects(old, new, shared=shared)
        elif not shared:
            dict.__setitem__(result, key, new if isinstance(old, SHAPED) else copy_object(new))
        elif link_at(source, key) is not None:
            if result._ndim == source._ndim and is_alias(old, new):
                carry_link(source, key, result, key, convert=None if old is new else detach_held)
        elif isinstance(old, Ragged) and is_alias(old, new) and old._store is not new._store:
            dict.__setitem__(result, key, Ragged._holding(old._place(), new.values, version_of(new.values)))
