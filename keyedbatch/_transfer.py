"""Many small tensors between the host and an accelerator, in one copy for each dtype.

The copy goes through pinned memory from torch's own allocator. A copy that does not wait records its stream on that
memory's storage, so the allocator reuses it only once the copy is done. On arrival each tensor gets memory of its own.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from keyedbatch._private import for_lists, is_unrecorded

# For a larger tensor, copying it once more costs about as much as a transfer of its own.
SMALL_BYTES = 1 << 16

CPU = torch.device("cpu")
_Layout: TypeAlias = tuple[Sequence[int], Sequence[int], int]  # A shape, strides and an offset in a buffer.
_copy_all = for_lists("copy_")
# CUDA's copy of a list has a kernel for these. It refuses some others.
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is being recorded in a CUDA graph, and so is not done yet."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _takes_packs(device: torch.device) -> bool:
    """MPS does not keep a source alive for a copy that does not wait, and a CUDA graph would replay stale memory."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or device.type != accelerator.type or device.type == "mps":
        return False
    return not is_capturing(device)


def _is_small(tensor: Tensor) -> bool:
    """Whether it is small, and no more than its values."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return 0 < tensor.nbytes <= SMALL_BYTES and not (tensor.is_conj() or tensor.is_neg())


def _dense_strides(tensor: Tensor) -> Sequence[int]:
    """The strides that `to` would give."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def _layouts(tensors: Sequence[Tensor]) -> tuple[list[_Layout], int]:
    """Places end to end, and their total size."""
    layouts: list[_Layout] = []
    total = 0
    for tensor in tensors:
        layouts.append((tensor.shape, _dense_strides(tensor), total))
        total += tensor.numel()
    return layouts, total


def _packed(tensors: Sequence[Tensor], dtype: torch.dtype, *, pinned: bool) -> tuple[Tensor, list[_Layout]]:
    """A buffer with these tensors, on their device."""
    layouts, total = _layouts(tensors)
    buffer = torch.empty(total, dtype=dtype, device=tensors[0].device)
    buffer = buffer.pin_memory() if pinned else buffer
    _copy_all([buffer.as_strided(*layout) for layout in layouts], tensors)
    return buffer, layouts


def _unpacked(buffer: Tensor, layouts: list[_Layout]) -> list[Tensor]:
    tensors = [buffer.new_empty_strided(shape, strides) for shape, strides, _ in layouts]
    _copy_all(tensors, [buffer.as_strided(*layout) for layout in layouts])
    return tensors


def _placed_on(buffer: Tensor, layouts: list[_Layout]) -> list[Tensor]:
    """Tensors on the buffer's memory. They are no views of it, so autograd keeps a write to one from the others."""
    storage = buffer.untyped_storage()
    return [buffer.new_empty(0).set_(storage, offset, shape, strides) for shape, strides, offset in layouts]


def _lying_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[_Layout]] | None:
    """The buffer that these tensors were placed on, if they are still most of it."""
    storage = tensors[0].untyped_storage()
    alike = all(
        [t.untyped_storage() is storage and t.dtype is dtype and t.stride() == _dense_strides(t) for t in tensors]
    )
    if not (alike and storage.nbytes() <= 2 * sum([t.nbytes for t in tensors])):
        return None
    layouts: list[_Layout] = [(t.shape, t.stride(), int(t.storage_offset())) for t in tensors]
    return tensors[0].new_empty(0).set_(storage), layouts


def _groups(
    tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], wanted: Callable[[Tensor], bool]
) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    """The positions of the small tensors that are wanted, by their device and their dtype to be."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(tensors if is_unrecorded() else ()):
        if wanted(tensor) and _is_small(tensor) and tensor.dtype in _DTYPES and dtypes[position] in _DTYPES:
            groups.setdefault((tensor.device, dtypes[position]), []).append(position)
    return groups


def _upload(
    tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], device: torch.device, *, wait_for_pinned: bool
) -> dict[int, Tensor]:
    """Pinned tensors are never read on the host: an earlier copy on the stream may still be filling them."""
    moved: dict[int, Tensor] = {}
    pinned: dict[torch.dtype, list[int]] = {}
    for (_, dtype), group in _groups(tensors, dtypes, lambda tensor: tensor.is_cpu).items():
        positions: list[int] = []
        for position in group:
            (pinned.setdefault(dtype, []) if tensors[position].is_pinned() else positions).append(position)
        if positions:
            buffer, layouts = _packed([tensors[position] for position in positions], dtype, pinned=True)
            take = _placed_on if len(positions) == 1 else _unpacked
            moved.update(zip(positions, take(buffer.to(device, non_blocking=True), layouts)))
    for dtype, positions in pinned.items():
        members = [tensors[position] for position in positions]
        together = _lying_together(members, dtype)
        if together is None:
            moved.update(zip(positions, [member.to(device, dtype, non_blocking=True) for member in members]))
        else:
            moved.update(zip(positions, _unpacked(together[0].to(device, non_blocking=True), together[1])))
    if pinned and wait_for_pinned:  # These are read where they lie, so they must not change yet.
        torch.accelerator.current_stream(device).synchronize()
    return moved


def _download(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], *, wait: bool) -> dict[int, Tensor]:
    groups = _groups(tensors, dtypes, lambda tensor: _takes_packs(tensor.device))
    arriving = []
    for (_, dtype), positions in groups.items():
        buffer, layouts = _packed([tensors[position] for position in positions], dtype, pinned=False)
        arriving.append((positions, buffer.to(CPU, non_blocking=True), layouts))
    for device in {device for device, _ in groups} if wait else ():
        torch.accelerator.current_stream(device).synchronize()
    # Until the copy is done the buffer cannot be read, so without a wait the tensors have to stay on it.
    take = _unpacked if wait else _placed_on
    return {at: new for positions, buffer, layouts in arriving for at, new in zip(positions, take(buffer, layouts))}


def move_small(
    tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], device: torch.device, *, non_blocking: bool
) -> dict[int, Tensor]:
    """`tensor.to(device, dtype, non_blocking)` by position, for those tensors that can travel together."""
    if device.type == "cpu":
        return _download(tensors, dtypes, wait=not non_blocking)
    moved = _upload(tensors, dtypes, device, wait_for_pinned=False) if _takes_packs(device) else {}
    if moved and not non_blocking:
        torch.accelerator.current_stream(device).synchronize()
    return moved


def move_all(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The tensors on `device`, for work on its current stream. The caller may change the originals at once.

    Small ones reach an accelerator without a wait, unless they are pinned, and the host with one.
    """
    if torch.compiler.is_compiling():
        return [tensor.to(device) for tensor in tensors]
    dtypes = [tensor.dtype for tensor in tensors]
    if device.type == "cpu":
        moved = _download(tensors, dtypes, wait=True) if len(tensors) > 1 else {}
    else:
        moved = _upload(tensors, dtypes, device, wait_for_pinned=True) if _takes_packs(device) else {}
    return [moved[position] if position in moved else tensor.to(device) for position, tensor in enumerate(tensors)]


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    """`tensor` on the device of `other`, as `move_all` brings it there."""
    return tensor if tensor.device == other.device else move_all([tensor], other.device)[0]


def pin_small(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """Pinned copies of the small tensors, by position. Those of one dtype lie in one buffer, and so move as one."""
    pinned: dict[int, Tensor] = {}
    for (_, dtype), positions in _groups(tensors, [t.dtype for t in tensors], lambda tensor: tensor.is_cpu).items():
        pinned.update(zip(positions, _placed_on(*_packed([tensors[at] for at in positions], dtype, pinned=True))))
    return pinned


def all_true(flags: Iterable[Tensor]) -> bool:
    """Whether each of these 0-d tensors of bools is True, with one wait for each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for flag in flags:
        if not flag.is_cpu:
            by_device.setdefault(flag.device, []).append(flag)
        elif not flag:
            return False
    return all([bool(torch.stack(group).all()) for group in by_device.values()])
