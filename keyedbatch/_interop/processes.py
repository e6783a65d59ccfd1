"""Containers and `Ragged` on their way to another process, through a queue or as it starts.

A leaf in shared memory or on a writable file stays shared. Every other dense CPU leaf arrives as a copy, whatever its
size: torch would share them, and if it shared some leaves and not others, a write would reach a part of a row.
"""

import pickle
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info

from keyedbatch._core.node import Node, bind_to_file, leaves_of
from keyedbatch._core.outline import Outline, rebuild
from keyedbatch._core.shared_memory import any_shared, mark_arrival, refuse_changes, was_handed_over
from keyedbatch._packing.buffers import Spec, is_dense, pack_rest, unpack_rest
from keyedbatch._packing.handover import copy_for_process, map_in_process
from keyedbatch._packing.mapping import MappedFile, file_of
from keyedbatch._packing.subclasses import bare, is_bare, is_separable, shell_of, with_values
from keyedbatch._rules.keys import Path


def reduce_for_process(value: object) -> tuple[Any, ...]:
    outline = Outline(value, classes_as_objects=True, keep_views=True)
    tensors = outline.tensors
    loose: list[object] = list(tensors)  # Torch's own reducers take whatever is left in here.
    shells: dict[int, bytes] = {}
    shared: set[int] = set()  # The tensors that both processes go on using.
    read_only: dict[MappedFile, list[int]] = {}
    for position, tensor in enumerate(tensors):
        if not (tensor.is_cpu and is_dense(tensor)):
            continue
        if not is_bare(tensor):
            # Torch refuses to send a part of an autograd graph, though only in a plain tensor.
            if not is_separable(tensor) or (type(tensor) is Tensor and not tensor.is_leaf):
                continue
            # Plain pickle, since torch's reducers would spend a descriptor on the shell and drop attributes.
            shells[position] = pickle.dumps(shell_of(tensor))
            tensors[position] = tensor = bare(tensor)
        file = file_of(tensor)
        if tensor.is_conj() or tensor.is_neg() or not tensor.numel():  # Only a copy resolves those marks.
            loose[position] = copy_for_process(tensor)
        elif file is None:
            stays = tensor.untyped_storage().is_shared() and not was_handed_over(tensor)
            loose[position] = tensor if stays else copy_for_process(tensor)
            # What else a DataLoader's worker has in shared memory is a batch that it collated there, and drops.
            if stays and (any_shared([tensor]) or get_worker_info() is None):
                shared.add(position)
        elif file.writable:
            loose[position] = file.tensor(tensor.dtype, tensor.shape, tensor.data_ptr() - file.address, tensor.stride())
        else:
            read_only.setdefault(file, []).append(position)
    # A file's leaves are all mapped or all copied, or else the rows that a writer changes would change in part.
    for file, positions in read_only.items():
        leaves = [tensors[position] for position in positions]
        for position, item in zip(positions, map_in_process(file, leaves) or map(copy_for_process, leaves)):
            loose[position] = item
    return _receive, (outline.root, *pack_rest(tensors, loose), shells, shared, outline.files)


def _receive(
    root: Any,
    loose: list[Tensor | None],
    specs: list[Spec],
    buffer: bytes,
    shells: dict[int, bytes],
    shared: set[int],
    files: dict[Path, str],
) -> Any:
    tensors = unpack_rest(loose, specs, buffer)
    for position, tensor in enumerate(loose):
        if tensor is not None and tensor.is_cpu and is_dense(tensor) and file_of(tensor) is None:
            mark_arrival(tensor, shared=position in shared)
    for position, shell in shells.items():
        tensors[position] = with_values(pickle.loads(shell), tensors[position])
    value = rebuild(root, tensors)
    if shared:
        for _, leaf in leaves_of(value) if isinstance(value, Node) else [((), value)]:
            refuse_changes(leaf)
    for path, file in files.items():
        bind_to_file(value[path] if path else value, file)
    return value
