"""Containers and `Ragged` through pickle, `torch.save` and `deepcopy`.

Stored pickles name the three `restore` functions by this module's path, so those must stay where they are.
"""

import copy
import copyreg
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from keyedbatch._core.node import Node, make_like, set_depth
from keyedbatch._core.outline import VERSION, Outline, check_version, rebuild
from keyedbatch._interop.processes import reduce_for_process
from keyedbatch._packing.buffers import LARGE_BYTES, Spec, is_dense, pack_rest, unpack_rest
from keyedbatch._packing.lending import Lent
from keyedbatch._packing.subclasses import bare, is_bare, is_separable, with_values
from keyedbatch._ragged.ragged import Ragged


def restore(version: int, root: Any, tensors: list[Tensor]) -> Any:
    check_version(version)
    return rebuild(root, tensors)


def restore_tensors(loose: list[Tensor | None], specs: list[Spec] | None = None, buffer: bytes = b"") -> list[Tensor]:
    return unpack_rest(loose, specs or [], buffer)


def restore_packed(version: int, root: Any, loose: list[Tensor | None], specs: list[Spec], buffer: bytes) -> Any:
    check_version(version)
    return rebuild(root, unpack_rest(loose, specs, buffer))


def _trimmed(tensor: Tensor) -> Tensor:
    """Torch stores all the memory that a tensor is a view of. Copy the view out if that is more than its own."""
    can_copy = is_separable(tensor) and (tensor.is_cpu or type(tensor) is Tensor)
    if not can_copy or tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    return tensor.clone() if is_bare(tensor) else with_values(tensor, bare(tensor).clone())


def _loose(tensor: Tensor, protocol: int) -> Tensor | Lent | None:
    """What to pickle in a tensor's place, or None to pack it with the others."""
    if not (tensor.is_cpu and is_bare(tensor) and is_dense(tensor)):
        return _trimmed(tensor)
    return Lent(tensor) if protocol >= 5 and tensor.nbytes >= LARGE_BYTES else None


def _needs_tensors(protocol: SupportsIndex) -> bool:
    """`torch.save` uses protocol 2, and needs tensors as tensors, for `map_location` and `mmap`."""
    return int(protocol) <= 2


def _packed(tensors: list[Tensor], protocol: int) -> tuple[Any, ...]:
    return pack_rest(tensors, [_loose(tensor, protocol) for tensor in tensors])


def reduce(value: Node, protocol: SupportsIndex) -> tuple[Any, ...]:
    if _needs_tensors(protocol):
        outline = Outline(value)
        return restore, (VERSION, outline.root, [_trimmed(tensor) for tensor in outline.tensors])
    outline = Outline(value, classes_as_objects=True)
    return restore_packed, (VERSION, outline.root, *_packed(outline.tensors, int(protocol)))


class _Tensors(list[Tensor]):
    """The tensors of a `Ragged`. Its reducer in `copyreg` is not told the protocol, but this list is."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if _needs_tensors(protocol):
            return restore_tensors, ([_trimmed(tensor) for tensor in self],)
        return restore_tensors, _packed(self, int(protocol))


def _reduce_ragged(ragged: Ragged) -> tuple[Any, ...]:
    outline = Outline(ragged)
    return restore, (VERSION, outline.root, _Tensors(outline.tensors))


def deep_copy(value: Any, memo: dict[int, Any], depth: int = 0) -> Any:
    key = id(value)
    if key in memo:
        if isinstance(value, Node):
            set_depth(memo[key], depth)
    elif is_bare(value):
        memo[key] = value.clone()  # Torch would copy all the memory that it is a view of.
    elif isinstance(value, Node):
        entries = {name: deep_copy(leaf, memo, depth + 1) for name, leaf in dict.items(value)}
        memo[key] = make_like(value, entries, depth=depth)
    elif type(value) is Ragged and not value.values.requires_grad:
        flat = value._flat
        memo[key] = value._make(flat.values.clone(), [level.clone() for level in flat.levels], flat.names)
    else:
        return copy.deepcopy(value, memo)
    return memo[key]


def register(cls: type) -> None:
    ForkingPickler.register(cls, reduce_for_process)


torch.serialization.add_safe_globals([restore, restore_tensors])
copyreg.pickle(Ragged, _reduce_ragged)
register(Ragged)
