"""Collectives on containers, over `torch.distributed`.

A container travels as one buffer, so the number of collectives does not grow with its leaves, and receivers need not
know its structure. Ranks are global ranks, as in torch. Results are outside autograd. As in torch's own collectives
on objects, columns and constants are pickled, so the ranks must trust each other.
"""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._core.node import leaves_of
from keyedbatch._core.outline import Outline, rebuild
from keyedbatch._ops.combine import cat, stack
from keyedbatch._packing.buffers import is_dense, pack, unpack
from keyedbatch._packing.subclasses import is_separable, shell_of, with_values
from keyedbatch._ragged.ragged import Ragged, values_of
from keyedbatch._rules.errors import locate, show, type_name
from keyedbatch._rules.keys import Path
from keyedbatch._transfer import move_all
from keyedbatch._writes.plan import Plan
from keyedbatch._writes.rows import plan_copy

__all__ = ["all_gather", "all_reduce", "broadcast", "recv", "scatter", "send"]

Group = dist.ProcessGroup | None


def _backends(group: Group) -> dict[str, str]:
    """The group's backend for each type of device that it serves."""
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in this group; call collectives on its members only")
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def _wire(group: Group) -> torch.device:
    """The device that the group's backend takes buffers on."""
    backends = _backends(group)
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))


def _checked(batch: Any) -> BatchedDict:
    if not isinstance(batch, BatchedDict):
        raise ValueError(f"expected a BatchedDict, found {type_name(batch)}")
    return batch


def _check_has_values(tensor: Tensor, path: Path) -> None:
    if not is_dense(tensor) or tensor.is_meta:
        raise locate(ValueError("collectives take dense tensors with values only; convert this one"), *path)


def _tensors_to_write(batch: BatchedDict) -> dict[Path, Tensor]:
    tensors = {path: values_of(leaf) for path, leaf in leaves_of(batch) if isinstance(leaf, (Tensor, Ragged))}
    for path, tensor in tensors.items():
        _check_has_values(tensor, path)
    return tensors


def _keeps_its_class(tensor: Tensor) -> bool:
    """Results are outside autograd, so a parameter arrives as a tensor."""
    return type(tensor) is not Tensor and not isinstance(tensor, Parameter) and is_separable(tensor)


def _encode(make: Callable[[], Any]) -> tuple[Tensor, str | None]:
    """What `make` returns, as bytes. If it fails, its error travels instead, so that no rank is left waiting."""
    failure = None
    try:
        outline = Outline(make(), classes_as_objects=True)
        for path, tensor in zip(outline.paths, outline.tensors):
            _check_has_values(tensor, path)
        specs, buffer = pack(outline.tensors)
        devices = {i: tensor.device.type for i, tensor in enumerate(outline.tensors) if not tensor.is_cpu}
        shells = {i: shell_of(tensor) for i, tensor in enumerate(outline.tensors) if _keeps_its_class(tensor)}
        header = pickle.dumps((outline.root, specs, devices, shells))
    except Exception as error:
        failure = f"rank {dist.get_rank()}: {error}"
        header, buffer = pickle.dumps(failure), np.empty(0, np.uint8)
    prefix = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
    return torch.from_numpy(np.concatenate([prefix, buffer])), failure


def _decode(message: Tensor) -> Any:
    data = message.cpu().numpy()
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = pickle.loads(data[8:start].data)
    if isinstance(header, str):
        raise ValueError(header)
    root, specs, devices, shells = header
    tensors = unpack(specs, data[start:])
    for position, shell in shells.items():
        tensors[position] = with_values(shell, tensors[position])
        tensors[position].requires_grad = False
    for kind in set(devices.values()):
        positions = [position for position in devices if devices[position] == kind]
        for position, moved in zip(positions, move_all([tensors[at] for at in positions], torch.device(kind))):
            tensors[position] = moved
    return rebuild(root, tensors)


@contextlib.contextmanager
def _all_or_none(group: Group) -> Iterator[None]:
    """If the block raises on any rank, all ranks raise at its end. It takes one collective, and must hold none."""
    failed = torch.tensor([-1], device=_wire(group))
    try:
        yield
    except Exception:
        dist.all_reduce(failed.fill_(dist.get_rank()), dist.ReduceOp.MAX, group)
        raise
    dist.all_reduce(failed, dist.ReduceOp.MAX, group)
    if (rank := int(failed)) >= 0:
        raise ValueError(f"rank {rank} could not take the container, so no rank did; its own error says why")


def _padded(message: Tensor, size: int, device: torch.device) -> Tensor:
    return (message if len(message) == size else torch.constant_pad_nd(message, (0, size - len(message)))).to(device)


def _exchange(message: Tensor, group: Group) -> list[Tensor]:
    """Each rank's message, in two collectives."""
    device = _wire(group)
    size = torch.tensor([len(message)], device=device)
    dist.all_reduce(size, dist.ReduceOp.MAX, group)
    messages = list(torch.empty(dist.get_world_size(group), int(size), dtype=torch.uint8, device=device))
    dist.all_gather(messages, _padded(message, int(size), device), group)
    return messages


def _layout(batch: BatchedDict, shapes: bool = True) -> dict[Path, str]:
    """What ranks must agree on about each leaf."""
    layout = {}
    for path, leaf in leaves_of(batch):
        if isinstance(leaf, Tensor):
            layout[path] = f"{leaf.dtype} {tuple(leaf.shape)}" if shapes else str(leaf.dtype)
        elif isinstance(leaf, Ragged) and shapes:
            layout[path] = f"{leaf.dtype} {tuple(leaf.values.shape)} in {[level.tolist() for level in leaf.lengths]}"
        else:  # A Ragged without values has its dtype by accident.
            layout[path] = "a Ragged" if isinstance(leaf, Ragged) else "no tensor"
    return layout


def _check_same(layouts: dict[int, dict[Any, Any]]) -> None:
    """Refuse ranks that differ in their keys, or in what they say about a key or an option."""
    (first, ours), *others = layouts.items()
    for rank, theirs in others:
        if ours != theirs:
            path = next(path for path in (*ours, *theirs) if ours.get(path) != theirs.get(path))
            subject = path if isinstance(path, str) else f"key {show(path)}"
            raise ValueError(
                f"{subject}: rank {first} has {ours.get(path, 'no such key')}, but rank {rank} has "
                f"{theirs.get(path, 'no such key')}; give all ranks the same"
            )


def broadcast(batch: BatchedDict | None, src: int = 0, group: Group = None) -> BatchedDict:
    """Return rank `src`'s container on every rank.

    Other ranks pass None to get a new container, or one with the same keys and shapes to have it filled in place.
    """
    device, sending = _wire(group), dist.get_rank() == src
    message, failure = _encode(lambda: _checked(batch)) if sending else (torch.empty(0), None)
    size = torch.tensor([len(message)], device=device)
    dist.broadcast(size, src, group)
    buffer = message.to(device) if sending else torch.empty(int(size), dtype=torch.uint8, device=device)
    dist.broadcast(buffer, src, group)
    with torch.no_grad():
        with _all_or_none(group):
            if failure is not None:
                raise ValueError(failure)
            result = _checked(batch if sending else _decode(buffer))
            write = None
            if not sending and batch is not None and len(_checked(batch)):
                _check_same({src: _layout(result), dist.get_rank(): _layout(batch)})
                _tensors_to_write(batch)
                result, write = batch, plan_copy(batch, result)
        if write is not None:
            write.commit()
    return result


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

    encoded = [_encode(functools.partial(share, rank)) for rank in range(world) if dist.get_rank() == src]
    messages = [message for message, failure in encoded if failure is not None][:1] * world or [m for m, _ in encoded]
    size = torch.tensor([max(map(len, messages), default=0)], device=device)
    dist.broadcast(size, src, group)
    buffer = torch.empty(int(size), dtype=torch.uint8, device=device)
    dist.scatter(buffer, [_padded(message, len(buffer), device) for message in messages] or None, src, group)
    with _all_or_none(group):
        return _checked(_decode(buffer))


def all_gather(batch: BatchedDict | None, group: Group = None) -> BatchedDict:
    """Return all ranks' rows, concatenated in rank order. Containers of batch size `()` are stacked.

    Ranks may hold different numbers of rows. One that has none may pass None.
    """
    messages = _exchange(_encode(lambda: None if batch is None else _checked(batch))[0], group)
    with _all_or_none(group):
        return _joined([_decode(message) for message in messages])


def _joined(parts: list[BatchedDict | None]) -> BatchedDict:
    shards = {rank: part for rank, part in enumerate(parts) if part is not None}
    if not shards:
        raise ValueError("every rank passed None, so the keys are unknown")
    _check_same({rank: {path: "it" for path, _ in leaves_of(shard)} for rank, shard in shards.items()})
    filled = {rank: shard for rank, shard in shards.items() if shard.batch_size[:1] != (0,)} or dict(
        [min(shards.items())]
    )
    _check_same({rank: _layout(shard, shapes=False) for rank, shard in filled.items()})
    first, *others = filled.values()
    result: BatchedDict = (cat if first.batch_dims else stack)([first, *others])
    paths: dict[tuple[int, ...], Path] = {}
    for path, leaf in leaves_of(first):  # A tensor that every rank stores under two keys stays one tensor.
        if isinstance(leaf, Tensor):
            twin = paths.setdefault((id(leaf), *[id(other[path]) for other in others]), path)
            if twin != path:
                result[path] = result[twin]
    return result


def _reducible(batch: BatchedDict, group: Group) -> dict[Path, Tensor]:
    """The tensors that `all_reduce` will write to, checked, in an order that all ranks share."""
    tensors = dict(sorted(_tensors_to_write(batch).items()))
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) > 1:
        raise ValueError(f"expected all tensors on one device, found {sorted(map(str, devices))}; move them")
    for device in devices:
        if device.type not in _backends(group):
            raise ValueError(f"this group cannot reduce tensors on {device.type}; move them to {_wire(group)}")
    return tensors


def _terms(batch: BatchedDict, tensors: dict[Path, Tensor], op: Any) -> dict[Path | str, str]:
    """All that ranks must agree on before they reduce."""
    terms: dict[Path | str, str] = {"op": str(getattr(op, "op", op))}
    terms.update(_layout(batch).items())
    first_paths: dict[int, Path] = {}
    for path, tensor in tensors.items():
        terms.setdefault("device", tensor.device.type)
        twin = first_paths.setdefault(id(tensor), path)
        if twin != path:
            terms[path] = f"the same tensor as at {show(twin)}"
    return terms


def _plan_from_flats(batch: BatchedDict, tensors: dict[Path, Tensor], flats: list[Tensor]) -> Plan:
    """Add to `flats` a copy of all tensors of each dtype, and plan to write those copies back."""
    plan = Plan(batch)
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors.values():
        by_dtype.setdefault(tensor.dtype, []).append(tensor)
    for members in by_dtype.values():
        flats.append(torch.cat([tensor.reshape(-1) for tensor in members]))
        parts = flats[-1].split_with_sizes([tensor.numel() for tensor in members])
        plan.targets += members
        plan.sources += [part.view_as(tensor) for part, tensor in zip(parts, members)]
    for path, leaf in leaves_of(batch):
        if isinstance(leaf, Ragged):
            plan.followers.append(leaf._plan_values_write(tensors[path], with_grad=False))
    return plan.checked()


def all_reduce(batch: BatchedDict, op: Any = dist.ReduceOp.SUM, group: Group = None) -> BatchedDict:
    """Reduce every tensor across ranks, in place, with one collective for each dtype. Columns and constants stay."""
    flats: list[Tensor] = []
    plans: list[Plan] = []

    def prepare() -> dict[Path | str, str]:
        tensors = _reducible(_checked(batch), group)
        plans.append(_plan_from_flats(batch, tensors, flats))
        return _terms(batch, tensors, op)

    with torch.no_grad():
        # Ranks compare a digest of their terms, and only to explain a mismatch the terms themselves.
        device, (message, failure) = _wire(group), _encode(prepare)
        digest = 0 if failure else int.from_bytes(hashlib.sha256(message.numpy().data).digest()[:7], "little")
        digests = torch.empty(dist.get_world_size(group), dtype=torch.long, device=device)
        dist.all_gather(list(digests.split(1)), torch.tensor([digest], device=device), group)
        if failure or set(digests.tolist()) != {digest}:
            _check_same(dict(enumerate(map(_decode, _exchange(message, group)))))
        # The backend may refuse a dtype, so no leaf is written until all are reduced.
        for flat in flats:
            dist.all_reduce(flat, op, group)
        plans[0].commit()
    return batch


def _check_addressable(peer: int | None, group: Group, tag: int) -> None:
    if _backends(group)[_wire(group).type] == "nccl" and (peer is None or tag):
        raise ValueError("NCCL has no tags, and cannot receive from any rank; pass src and no tag, or use a gloo group")


def send(batch: BatchedDict, dst: int, group: Group = None, tag: int = 0) -> None:
    """Send a container to the `recv` of rank `dst`. NCCL has no tags."""
    _check_addressable(dst, group, tag)
    device, (message, failure) = _wire(group), _encode(lambda: _checked(batch))
    dist.send(torch.tensor([len(message)], device=device), dst, group, tag)
    dist.send(message.to(device), dst, group, tag)
    if failure is not None:
        raise ValueError(failure)


def recv(src: int | None = None, group: Group = None, tag: int = 0) -> BatchedDict:
    """Return the container that rank `src`, or any rank, sends. NCCL needs `src`, and has no tags."""
    _check_addressable(src, group, tag)
    size = torch.zeros(1, dtype=torch.long, device=_wire(group))
    sender = dist.recv(size, src, group, tag)
    buffer = torch.empty(int(size), dtype=torch.uint8, device=size.device)
    dist.recv(buffer, sender, group, tag)
    return _checked(_decode(buffer))
