"""`save`, `load` and `create`."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._core.node import Node, holder, leaves_of
from keyedbatch._core.outline import VERSION, Outline, check_version, rebuild
from keyedbatch._files.tensors import Progress, read_tensors, write_tensors
from keyedbatch._packing.buffers import is_dense
from keyedbatch._packing.mapping import is_in_place, writable_file_of
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.errors import MAX_DEPTH, locate, too_deep
from keyedbatch._rules.keys import Key

_EXACT = frozenset([str, int, bool, type(None)])


def _check_json(value: Any, depth: int = 0) -> None:
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    kind = type(value)
    if kind is list or (kind is dict and all(type(key) is str for key in value)):
        items = value if kind is list else value.values()
        if not _EXACT.issuperset(map(type, items)):
            for item in items:
                _check_json(item, depth + 1)
    elif kind not in _EXACT and not (kind is float and math.isfinite(value)):
        raise ValueError(
            f"a file keeps columns and constants as JSON, which cannot hold the {kind.__name__} {value!r:.60} "
            "exactly; convert it, or exclude() the key"
        )


def _write(node: Node, path: str, progress: Progress | None, *, blank: bool) -> None:
    for key, leaf in leaves_of(node):
        if not isinstance(leaf, (Tensor, Ragged)):
            try:
                _check_json(leaf)
            except ValueError as error:
                raise locate(error, *key) from None
    outline = Outline(node)
    tensors: dict[str, Tensor] = {}
    for key, tensor in zip(outline.paths, outline.tensors):
        if not is_dense(tensor) or (tensor.is_meta and not blank):
            raise locate(ValueError("a file holds dense tensors with values only; convert or exclude() this one"), *key)
        mapped = writable_file_of(tensor)
        if mapped is not None and mapped.path == path and is_in_place(mapped):
            raise ValueError("writes to this container already reach that file, and would stop if it were replaced")
        name = ".".join(key).encode(errors="replace").decode()
        while name in tensors or name == "__metadata__":
            name += f"#{len(tensors)}"
        tensors[name] = tensor
    description = json.dumps({"version": VERSION, "tensors": list(tensors), "root": outline.root})
    write_tensors(path, tensors, {"format": "pt", "keyedbatch": description}, progress, blank=blank)


def _check_fillable(node: Node) -> None:
    for key, leaf in leaves_of(node):
        if isinstance(leaf, Ragged) or (isinstance(leaf, list) and holder(node, key)._ndim):
            message = "rows written to a column or a Ragged would not reach the file; leave this key out, or pad it"
            raise locate(ValueError(message), *key)


def save(batch: Mapping[str, Any], path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
    """Write one safetensors file, without pickle. A file at `path` is replaced only once the new one is whole.

    `progress`, if given, is called with the bytes written so far and their total.

    >>> kb.save(BatchedDict(x=[1, 2], id=["a", "b"]), folder / "batch.safetensors")
    >>> kb.load(folder / "batch.safetensors")[1].to_dict()
    {'x': tensor(2), 'id': 'b'}
    """
    if not isinstance(batch, Mapping):
        raise ValueError(f"expected a BatchedDict and then a path, found a {type(batch).__name__} first")
    _write(batch if isinstance(batch, Node) else BatchedDict(batch), os.path.realpath(path), progress, blank=False)


def load(
    path: str | os.PathLike[str], *, device: Device = None, keys: Iterable[Key] | None = None, writable: bool = False
) -> BatchedDict:
    """Memory-map a safetensors file, ours or another program's. Values are read as they are used.

    Args:
        path: The file.
        device: Where to copy the tensors.
        keys: The keys or paths to keep.
        writable: Whether writes to the tensors reach the file. Otherwise they stay in this process.
    """
    if writable and device is not None and torch.device(device).type != "cpu":
        raise ValueError("a writable file stays on the CPU; move the rows that you read from it")
    try:
        tensors, metadata = read_tensors(os.path.realpath(path), writable)
        batch = _restore(tensors, metadata["keyedbatch"]) if "keyedbatch" in metadata else BatchedDict(tensors)
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None
    if keys is not None:
        batch = batch.select([keys] if isinstance(keys, str) else list(keys))
    if writable:
        _check_fillable(batch)
    return batch if device is None or writable else batch.to(device)


def _restore(tensors: dict[str, Tensor], text: str) -> BatchedDict:
    try:
        description = json.loads(text)
        check_version(description["version"])
        if sorted(description["tensors"]) != sorted(tensors):
            raise ValueError("its description and its tensors disagree")
        batch = rebuild(description["root"], [tensors[name] for name in description["tensors"]])
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its description is damaged ({error!r})") from None
    if not isinstance(batch, BatchedDict):
        raise ValueError("its description is not that of a container")
    return batch


def create(
    path: str | os.PathLike[str], like: Mapping[str, Any], batch_size: Sequence[int] | int, *, overwrite: bool = False
) -> BatchedDict:
    """Make a file of zeros and map it writable. It may be larger than memory; its disk space is claimed now.

    Args:
        path: The new file.
        like: A container whose batch size is to be replaced, or one row as a plain mapping.
        batch_size: The file's batch size.
        overwrite: Whether to replace a file that has contents.

    >>> buffer = kb.create(folder / "buffer.safetensors", {"obs": torch.zeros(3), "done": False}, [1000])
    >>> buffer[7] = {"obs": [1, 2, 3], "done": True}
    >>> kb.load(folder / "buffer.safetensors")[7].to_dict()
    {'obs': tensor([1., 2., 3.]), 'done': tensor(True)}
    """
    if not overwrite and os.path.exists(path) and os.path.getsize(path):
        raise FileExistsError(f"{os.fspath(path)} exists; open it with load(writable=True), or pass overwrite=True")
    model = like if isinstance(like, BatchedDict) else BatchedDict(like, batch_size=())
    blank = model.new_empty(batch_size, device="meta")
    _check_fillable(blank)
    _write(blank, os.path.realpath(path), None, blank=True)
    return load(path, writable=True)
