"""Whether a container that a user's function made, leaf by leaf, shares its columns with the original.

It does if any of its tensors is one of the original's, or a view of one. A row written to either then reaches the
other's tensors, so it has to reach the other's columns too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keyedbatch._core.engine import copy_object
from keyedbatch._core.links import carry_link
from keyedbatch._core.node import SHAPED, Node, data_of
from keyedbatch._private import is_eager
from keyedbatch._ragged.ragged import values_of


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
    if old is new or not (is_eager() and type(old) is type(new) and isinstance(values_of(old), Tensor)):
        return old is new
    return bool(values_of(old).is_set_to(values_of(new)))


def settle_objects(source: Node, result: Node, *, shared: bool) -> None:
    """`result` has the very columns of `source`. Give it the links too if it is `shared`, and otherwise copies."""
    for key, old in dict.items(source):
        new = dict.__getitem__(result, key)
        if isinstance(old, Node):
            settle_objects(old, new, shared=shared)
        elif shared and source._links is not None and is_alias(old, new):
            carry_link(source, key, result, key, convert=None if old is new else _detached)
        elif not shared and not isinstance(old, SHAPED):
            dict.__setitem__(result, key, copy_object(new))


def _detached(row: Any) -> Any:
    return row.detach()
