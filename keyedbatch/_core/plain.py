"""The quick way to write: when all leaves are plain, separate tensors, one call does it and cannot fail midway."""

from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any

from torch import Tensor, UntypedStorage

from keyedbatch._core.node import Node
from keyedbatch._private import copy_all


class Memory:
    """The memory of the tensors about to be written.

    Tensors on NumPy arrays and mapped files can share memory without sharing a storage. Theirs are not resizable.
    """

    __slots__ = ("borrowed", "overlaps", "storages")

    def __init__(self, tensors: list[Tensor]) -> None:
        self.storages = {tensor.untyped_storage() for tensor in tensors}
        self.borrowed = [(s.data_ptr(), s.nbytes()) for s in self.storages if not s.resizable()]
        self.overlaps = len(self.storages) < len(tensors) or (
            len(self.borrowed) > 1 and any(a + size > b for (a, size), (b, _) in pairwise(sorted(self.borrowed)))
        )

    def may_hold(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage in self.storages or (bool(self.borrowed) and not storage.resizable())

    def apart(self, values: Any) -> list[Any]:
        return [value.clone() if isinstance(value, Tensor) and self.may_hold(value) else value for value in values]


def pair_plain(node: Node, rows: Any, targets: list[Tensor], sources: list[Tensor]) -> bool:
    """List the leaves of both, if all are plain tensors of matching dtypes outside autograd."""
    if not isinstance(rows, dict) or len(rows) != len(node) or node._view:
        return False
    for key, target in dict.items(node):
        source = dict.get(rows, key)
        if type(target) is not Tensor or type(source) is not Tensor:
            if not (isinstance(target, Node) and pair_plain(target, source, targets, sources)):
                return False
        elif (
            target.dtype is not source.dtype
            or target.requires_grad
            or source.requires_grad
            or target.is_inference()
            or source.is_meta
        ):
            return False
        else:
            targets.append(target)
            sources.append(source)
    return True


def copy_plain(node: Node, parts: Sequence[tuple[Any, Any]], non_blocking: bool = False) -> bool:
    """Write each `(index, rows)` in one call, if all leaves are separate, contiguous and need no conversion."""
    views: list[Tensor] = []
    sources: list[Tensor] = []
    try:
        for index, rows in parts:
            targets: list[Tensor] = []
            if not (pair_plain(node, rows, targets, sources) and targets):
                return False
            views += targets if type(index) is tuple and not index else map(itemgetter(index), targets)
        if not are_apart(targets, views, sources):
            return False
    except (IndexError, ValueError, RuntimeError):  # The full plan words these.
        return False
    copy_all(views, sources, non_blocking)
    return True


def are_apart(targets: list[Tensor], views: list[Tensor], sources: list[Tensor]) -> bool:
    """Whether each source fits its view of a target, and no write can affect another or its source."""
    if not (all(map(Tensor.is_contiguous, targets)) and all(map(Tensor.is_same_size, views, sources))):
        return False
    written = set(map(Tensor.untyped_storage, targets))
    if all(map(UntypedStorage.resizable, written)):
        return len(written) == len(targets) and written.isdisjoint(map(Tensor.untyped_storage, sources))
    memory = Memory(targets)
    return not (memory.overlaps or any(map(memory.may_hold, sources)))
