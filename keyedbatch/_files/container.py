"""`save`, `load` and `create`."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._core.node import Node, bind_to_file, holder, leaves_of
from keyedbatch._core.outline import VERSION, Outline, check_version, rebuild
from keyedbatch._files.objects import objects_as_tensors
from keyedbatch._files.tensors import Progress, TensorFile, write_tensors
from keyedbatch._packing.buffers import is_dense
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.records import own_size
from keyedbatch._rules.errors import locate, type_name
from keyedbatch._rules.keys import Key, Path, as_path


def _contents(node: Node, *, blank: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The named tensors and the metadata of a container's file. Only if it is `blank` may tensors lack values."""
    outline = Outline(node)
    tensors: dict[str, Tensor] = {}

    def add(key: Path, tensor: Tensor) -> int:
        name = ".".join(key).encode(errors="replace").decode()
        while name in tensors or name == "__metadata__":
            name += f"#{len(tensors)}"
        tensors[name] = tensor
        return len(tensors) - 1

    for key, tensor in zip(outline.paths, outline.tensors):
        if not is_dense(tensor) or (tensor.is_meta and not blank):
            raise locate(ValueError("a file holds dense tensors with values only; convert or exclude() this one"), *key)
        add(key, tensor)
    # A leaf can be reshaped behind its container's back. What `load` would refuse must not replace a good file.
    rebuild(outline.root, outline.tensors)
    root = objects_as_tensors(outline.root, add)
    description = json.dumps({"version": VERSION, "tensors": list(tensors), "root": root})
    return tensors, {"format": "pt", "keyedbatch": description}


def _check_fillable(node: Node) -> None:
    for key, leaf in leaves_of(node):
        if isinstance(leaf, Ragged) or (isinstance(leaf, list) and holder(node, key)._ndim):
            remedy = "save it padded()" if isinstance(leaf, Ragged) else "save its items as numbers"
            message = (
                "rows written to a column or a Ragged would not reach the file; leave this key out, "
                f"{remedy}, or keep the rows in a kb.Buffer"
            )
            raise locate(ValueError(message), *key)


def save(batch: Mapping[str, Any], path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
    """Write one safetensors file, without pickle. A file at `path` is replaced only once the new one is whole.

    `progress`, if given, is called with the bytes written so far and their total.

    >>> kb.save(BatchedDict(x=[1, 2], id=["a", "b"]), folder / "batch.safetensors")
    >>> kb.load(folder / "batch.safetensors")[1].to_dict()
    {'x': tensor(2), 'id': 'b'}
    """
    if not isinstance(batch, Mapping):
        raise ValueError(f"expected a BatchedDict and then a path, found a {type_name(batch)} first")
    tensors, metadata = _contents(batch if isinstance(batch, Node) else BatchedDict(batch), blank=False)
    write_tensors(os.path.realpath(path), tensors, metadata, overwrite=True, progress=progress)


def load(
    path: str | os.PathLike[str], *, device: Device = None, keys: Iterable[Key] | None = None, writable: bool = False
) -> BatchedDict:
    """Memory-map a safetensors file, ours or another program's. Values are read as they are used.

    Args:
        path: The file.
        device: Where to copy the tensors.
        keys: The keys or paths to keep. The others are not read.
        writable: Whether writes to the tensors reach the file. Otherwise they stay in this process.
    """
    if writable and device is not None and torch.device(device).type != "cpu":
        raise ValueError("a writable file stays on the CPU; move the rows that you read from it")
    real_path = os.path.realpath(path)
    kept = None if keys is None else [as_path(key) for key in ([keys] if isinstance(keys, str) else keys)]
    try:
        file = TensorFile(real_path, writable=writable)
        batch = _read_ours(file, kept) if "keyedbatch" in file.metadata else _read_foreign(file, kept)
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None
    if kept is not None:
        batch = batch.select(*kept)
    if writable:
        _check_fillable(batch)
        bind_to_file(batch, real_path)
    return batch if device is None or writable else batch.to(device)


def _read_foreign(file: TensorFile, kept: list[Path] | None) -> BatchedDict:
    """A tensor that is not kept stays on the meta device, where its shape still has a say in the batch size."""
    wanted = file.entries.keys() if kept is None else {path[0] for path in kept}
    return BatchedDict(
        {
            name: file.tensor(name) if name in wanted else torch.empty(file.spec(name)[1], device="meta")
            for name in file.entries
        }
    )


class _ByPosition:
    def __init__(self, file: TensorFile, names: list[str]) -> None:
        if sorted(names) != sorted(file.entries):
            raise ValueError("its description and its tensors disagree")
        self._file, self._names = file, names
        self._made: dict[int, Tensor] = {}

    def __getitem__(self, position: int) -> Tensor:
        if position not in self._made:
            self._made[position] = self._file.tensor(self._names[position])
        return self._made[position]


def _pruned(outline: Any, kept: list[Path]) -> Any:
    """The outline with None for each value that is not kept. Its key stays, for the error about a misspelt one."""
    if () in kept or type(outline) is int or "entries" not in outline:
        return outline
    below: dict[str, list[Path]] = {}
    for path in kept:
        below.setdefault(path[0], []).append(path[1:])
    entries = outline["entries"].items()
    return outline | {"entries": {k: _pruned(v, below[k]) if k in below else {"object": None} for k, v in entries}}


def _read_ours(file: TensorFile, kept: list[Path] | None) -> BatchedDict:
    try:
        description = json.loads(file.metadata["keyedbatch"])
        check_version(description["version"])
        root = description["root"] if kept is None else _pruned(description["root"], kept)
        batch = rebuild(root, _ByPosition(file, description["tensors"]))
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
        like: A container or `TensorDict` whose batch size is to be replaced, or one row as a plain mapping.
        batch_size: The file's batch size.
        overwrite: Whether to replace a file that has contents. One that is open for writing is never replaced.

    >>> buffer = kb.create(folder / "buffer.safetensors", {"obs": torch.zeros(3), "done": False}, [1000])
    >>> buffer[7] = {"obs": [1, 2, 3], "done": True}
    >>> kb.load(folder / "buffer.safetensors")[7].to_dict()
    {'obs': tensor([1., 2., 3.]), 'done': tensor(True)}
    """
    model = like if isinstance(like, BatchedDict) else BatchedDict(like, batch_size=own_size(like) or ())
    blank = model.new_empty(batch_size, device="meta")
    _check_fillable(blank)
    tensors, metadata = _contents(blank, blank=True)
    write_tensors(os.path.realpath(path), tensors, metadata, overwrite=overwrite, progress=None)
    return load(path, writable=True)
