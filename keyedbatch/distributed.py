"""Collectives on containers, over `torch.distributed`.

A container travels as one buffer, so the number of collectives does not grow with its leaves, and receivers need not
know its structure. Ranks are global ranks, as in torch. Results are outside autograd. As in torch's own collectives
on objects, columns and constants are pickled, so the ranks must trust each other.
"""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._core.node import leaves_of
from keyedbatch._core.outline import Outline, rebuild
from keyedbatch._core.writes import check_writable
from keyedbatch._ops.combine import cat, stack
from keyedbatch._packing.buffers import is_dense, pack, unpack
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.errors import locate, show

__all__ = ["all_gather", "all_reduce", "broadcast", "recv", "scatter", "send"]

Group = dist.ProcessGroup | None


def _wire(group: Group) -> torch.device:
    """The device that the group's backend takes buffers on."""
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in this group; call collectives on its members only")
    devices = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in devices else devices[0])


def _checked(batch: Any) -> BatchedDict:
    if not isinstance(batch, BatchedDict):
        raise ValueError(f"expected a BatchedDict, found {type(batch).__name__}")
    return batch


def _encode(make: Callable[[], Any]) -> Tensor:
    """What `make` returns, as bytes. If it fails, its error travels instead, so that no rank is left waiting."""
    try:
        outline = Outline(make(), classes_as_objects=True)
        for path, tensor in zip(outline.paths, outline.tensors):
            if not is_dense(tensor) or tensor.is_meta:
                raise locate(ValueError("only dense tensors with values can be sent; convert this one"), *path)
        specs, buffer = pack(outline.tensors)
        devices = {i: tensor.device.type for i, tensor in enumerate(outline.tensors) if not tensor.is_cpu}
        header = pickle.dumps((outline.root, specs, devices))
    except Exception as error:
        header, buffer = pickle.dumps(f"rank {dist.get_rank()}: {error}"), np.empty(0, np.uint8)
    return torch.from_numpy(
        np.concatenate([np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8), buffer])
    )


def _header(message: Tensor) -> tuple[Any, Any]:
    """A message's header and the bytes after it. If it holds an error, that is raised."""
    data = message.cpu().numpy()
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = pickle.loads(data[8:start].data)
    if isinstance(header, str):
        raise ValueError(header)
    return header, data[start:]


def _decode(message: Tensor) -> Any:
    (root, specs, devices), buffer = _header(message)
    tensors = unpack(specs, buffer)
    for position, device in devices.items():
        tensors[position] = tensors[position].to(device)
    return rebuild(root, tensors)


def _padded(message: Tensor, size: int, device: torch.device) -> Tensor:
    return (message if len(message) == size else torch.constant_pad_nd(message, (0, size - len(message)))).to(device)


def _exchange(make: Callable[[], Any], group: Group) -> list[Any]:
    """What `make` returns on each rank, in two collectives."""
    device, message = _wire(group), _encode(make)
    size = torch.tensor([len(message)], device=device)
    dist.all_reduce(size, dist.ReduceOp.MAX, group)
    messages = list(torch.empty(dist.get_world_size(group), int(size), dtype=torch.uint8, device=device))
    dist.all_gather(messages, _padded(message, int(size), device), group)
    return [_decode(message) for message in messages]


def _check_same(layouts: dict[int, dict[Any, Any]]) -> None:
    """Refuse ranks that differ in their keys, or in what they say about one."""
    (first, ours), *others = layouts.items()
    for rank, theirs in others:
        if ours != theirs:
            path = next(path for path in (*ours, *theirs) if ours.get(path) != theirs.get(path))
            raise ValueError(
                f"key {show(path)}: rank {first} of the group has {ours.get(path, 'no such key')}, but rank {rank} has "
                f"{theirs.get(path, 'no such key')}; give all ranks the same structure"
            )


def broadcast(batch: BatchedDict | None, src: int = 0, group: Group = None) -> BatchedDict:
    """Return rank `src`'s container on every rank.

    Other ranks pass None to get a new container, or one with the same keys and shapes to have it filled in place.
    """
    device, sending = _wire(group), dist.get_rank() == src
    message = _encode(lambda: _checked(batch)) if sending else torch.empty(0)
    size = torch.tensor([len(message)], device=device)
    dist.broadcast(size, src, group)
    buffer = message.to(device) if sending else torch.empty(int(size), dtype=torch.uint8, device=device)
    dist.broadcast(buffer, src, group)
    if sending:
        _header(message)
        return _checked(batch)
    received = _checked(_decode(buffer))
    if not batch:
        return received
    if _checked(batch).batch_size != received.batch_size:
        raise ValueError(f"rank {src} sent batch_size {tuple(received.batch_size)}; pass None to receive any size")
    with torch.no_grad():
        return batch.copy_(received)


def scatter(batch: BatchedDict | Sequence[BatchedDict] | None, src: int = 0, group: Group = None) -> BatchedDict:
    """Return this rank's share of rank `src`'s rows, cut as by `tensor_split`, or its item of a list of containers."""
    device, world = _wire(group), dist.get_world_size(group)
    shares: list[Any] = []

    def share(rank: int) -> BatchedDict:
        if not shares:
            shares.extend(batch if isinstance(batch, (list, tuple)) else _checked(batch).tensor_split(world))
        if len(shares) != world:
            raise ValueError(f"expected {world} containers, one for each rank, found {len(shares)}")
        return _checked(shares[rank])

    messages = [_encode(functools.partial(share, rank)) for rank in range(world) if dist.get_rank() == src]
    for message in messages:
        try:
            _header(message)
        except ValueError:
            messages = [message] * world
            break
    size = torch.tensor([max(map(len, messages), default=0)], device=device)
    dist.broadcast(size, src, group)
    buffer = torch.empty(int(size), dtype=torch.uint8, device=device)
    dist.scatter(buffer, [_padded(message, len(buffer), device) for message in messages] or None, src, group)
    return _checked(_decode(buffer))


def all_gather(batch: BatchedDict | None, group: Group = None) -> BatchedDict:
    """Return all ranks' rows, concatenated in rank order. Containers of batch size `()` are stacked.

    Ranks may hold different numbers of rows. One that has none may pass None.
    """
    parts = _exchange(lambda: None if batch is None else _checked(batch), group)
    shards = {rank: part for rank, part in enumerate(parts) if part is not None}
    if not shards:
        raise ValueError("every rank passed None, so the keys are unknown")
    _check_same({rank: {path: "it" for path, _ in leaves_of(shard)} for rank, shard in shards.items()})
    filled = [shard for shard in shards.values() if shard.batch_size[:1] != (0,)] or [*shards.values()][:1]
    return cat(filled) if filled[0].batch_dims else stack(filled)  # type: ignore[no-any-return]


def all_reduce(batch: BatchedDict, op: Any = dist.ReduceOp.SUM, group: Group = None) -> BatchedDict:
    """Reduce every tensor across ranks, in place, with one collective for each dtype. Columns and constants stay."""
    tensors: list[Tensor] = []

    def layout() -> dict[Any, str]:
        described = {}
        for path, leaf in sorted(leaves_of(_checked(batch)), key=lambda item: item[0]):
            tensor = leaf.values if isinstance(leaf, Ragged) else leaf
            described[path] = "no tensor"
            if isinstance(tensor, Tensor):
                check_writable(tensor)
                lengths = f" in lengths {[level.tolist() for level in leaf.lengths]}" if tensor is not leaf else ""
                described[path] = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device.type}{lengths}"
                tensors.append(tensor)
        return described

    with torch.no_grad():
        _check_same(dict(enumerate(_exchange(layout, group))))
        alike: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            alike.setdefault((tensor.dtype, tensor.device.type), []).append(tensor)
        flats = [torch.cat([tensor.reshape(-1) for tensor in members]) for members in alike.values()]
        for flat in flats:
            dist.all_reduce(flat, op, group)
        for flat, members in zip(flats, alike.values()):
            for tensor, part in zip(members, flat.split_with_sizes([tensor.numel() for tensor in members])):
                tensor.copy_(part.view(tensor.shape))
    return batch


def send(batch: BatchedDict, dst: int, group: Group = None, tag: int = 0) -> None:
    """Send a container to the `recv` of rank `dst`."""
    device, message = _wire(group), _encode(lambda: _checked(batch))
    dist.send(torch.tensor([len(message)], device=device), dst, group, tag)
    dist.send(message.to(device), dst, group, tag)
    _header(message)


def recv(src: int | None = None, group: Group = None, tag: int = 0) -> BatchedDict:
    """Return the container that rank `src`, or any rank, sends."""
    size = torch.zeros(1, dtype=torch.long, device=_wire(group))
    sender = dist.recv(size, src, group, tag)
    buffer = torch.empty(int(size), dtype=torch.uint8, device=size.device)
    dist.recv(buffer, sender, group, tag)
    return _checked(_decode(buffer))
