"""Containers whose tensors other processes share."""

from collections.abc import Sequence

from torch import Tensor

from keyedbatch._columns.column import Column
from keyedbatch._columns.nesting import lines_of
from keyedbatch._core.held import held_tensors
from keyedbatch._core.links import link_at
from keyedbatch._core.node import Node, nodes_of
from keyedbatch._packing.mapping import writable_file_of
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._ragged.sharing import OneRow
from keyedbatch._sharing import OTHER_PROCESSES

# The large leaves of a batch from another process lie in shared memory too, but nobody else has them. So `is_shared()`
# cannot tell, and a storage carries this attribute: True if it was shared on purpose, False if it was handed over.
_MARK = "keyedbatch_shared"


def share_memory(root: Node) -> None:
    """Move the tensors to shared memory, and make what cannot move there refuse to change."""
    for node in nodes_of(root):
        for key in list(dict.keys(node)):
            link, leaf = link_at(node, key), dict.__getitem__(node, key)
            if link is not None and isinstance(link.source, OneRow):
                link.source.place.store.share_memory()
            if isinstance(leaf, Tensor):
                _share(leaf)
            elif isinstance(leaf, Ragged):
                leaf._store.share_memory()
                _share(leaf._store.flat.values)
            elif not isinstance(leaf, Node):
                for tensor in held_tensors(leaf, ndim=node._ndim):
                    tensor.share_memory_()
                refuse_changes(leaf)


def _share(tensor: Tensor) -> None:
    if writable_file_of(tensor) is None:  # Other processes share that one through its file.
        tensor.share_memory_()
    tensor.untyped_storage().__dict__[_MARK] = True


def any_shared(tensors: Sequence[Tensor]) -> bool:
    """Whether the memory of any of these tensors was shared on purpose."""
    return any([tensor.untyped_storage().__dict__.get(_MARK, False) for tensor in tensors])


def mark_arrival(tensor: Tensor, *, shared: bool) -> None:
    """Note whether the process that this tensor came from still shares its memory."""
    tensor.untyped_storage().__dict__.setdefault(_MARK, shared)


def was_handed_over(tensor: Tensor) -> bool:
    return tensor.untyped_storage().__dict__.get(_MARK) is False


def refuse_changes(leaf: object) -> None:
    """Make a column or `Ragged` that lies beside shared tensors refuse what other processes would not see."""
    if isinstance(leaf, Ragged):
        leaf._store.in_shared_memory = any_shared([leaf._store.flat.values])
    for line in lines_of(leaf) if isinstance(leaf, Column) else ():
        line._refusal = OTHER_PROCESSES
