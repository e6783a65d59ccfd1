"""Read a tensor-style index against a batch size."""

import math
from collections.abc import Sequence
from operator import itemgetter
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._rules.dims import Origin, Shape, as_int


def as_index_tensor(index: Any) -> Tensor:
    """Convert a list, range or array to a tensor of integers or bools."""
    if not isinstance(index, Tensor):
        if isinstance(index, range):
            return torch.arange(index.start, index.start + len(index) * index.step, index.step, device="cpu")
        if isinstance(index, (list, tuple)) and len(index) == 0:
            return torch.zeros(0, dtype=torch.long, device="cpu")
        if isinstance(index, (list, tuple)) and isinstance(index[0], Tensor):
            return as_index_tensor(_stacked(index))
        try:
            index = torch.tensor(index) if torch.compiler.is_compiling() else torch.from_numpy(_as_array(index))
        except (TypeError, ValueError):
            raise IndexError(
                f"cannot index with {index!r:.80}: expected integers or bools. To pick several keys, use select()"
            ) from None
    if index.dtype is torch.long or index.dtype is torch.bool:
        return index  # type: ignore[no-any-return]
    if index.is_floating_point() or index.is_complex() or index.dtype is torch.uint8:
        raise IndexError(f"an index holds integers or bools, found {index.dtype}; convert it with long() or bool()")
    return index.long()  # type: ignore[no-any-return]


def as_lengths(lengths: Any) -> Tensor:
    """`as_index_tensor`, for counts. As an index uint8 might be meant as a mask, but here it cannot."""
    return as_index_tensor(lengths.long() if getattr(lengths, "dtype", None) is torch.uint8 else lengths)


def _stacked(tensors: Sequence[Any]) -> Tensor:
    """They may be on a device, where NumPy cannot read them."""
    try:
        return torch.stack([torch.as_tensor(item, device=tensors[0].device) for item in tensors])
    except (TypeError, RuntimeError):
        raise IndexError("cannot index with a list of tensors of different shapes; join them into one") from None


def _as_array(index: Any) -> Any:
    array = np.array(index)
    # A number that int64 cannot hold stays out of range, instead of wrapping round to count from the end.
    return np.asarray(array.astype(np.uint64).clip(max=2**63 - 1), np.int64) if array.dtype.kind == "u" else array


def in_range(index: Tensor, length: int) -> bool:
    if index.numel() == 0:
        return True
    if index.numel() <= 32:
        values = index.flatten().tolist()
        return bool(min(values) >= 0 and max(values) < length)
    low, high = torch.aminmax(index)
    return low.item() >= 0 and high.item() < length


def row_numbers(size: Shape, *, start: int = 0, device: torch.device | None = None) -> Tensor:
    numbers = torch.arange(start, start + math.prod(size), device=device)
    return numbers if len(size) == 1 else numbers.view(*size or [()])


def cached_numbers(cached: Tensor | None, size: Shape, device: torch.device | None) -> Tensor:
    """Row numbers that are fit to be kept: `cached`, if those are the right ones. No `device` means the CPU."""
    if cached is not None and cached.shape == size and (cached.is_cpu if device is None else cached.device == device):
        return cached
    with torch.inference_mode(False):  # Autograd may later have to save them as an index.
        return row_numbers(size, device=device or torch.device("cpu"))


def device_of(index: Any) -> torch.device | None:
    """The device of a resolved index, unless that is the CPU, whose indices suit tensors anywhere."""
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, Tensor) and not item.is_cpu:
            return item.device
    return None


def with_tensors(items: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """An index with these tensors in place of its own."""
    others = iter(tensors)
    return tuple([next(others) if isinstance(item, Tensor) else item for item in items])


def is_whole(index: Any) -> bool:
    """Whether a resolved index is `()`, which stands for all rows."""
    return isinstance(index, tuple) and len(index) == 0


def makes_views(index: Any) -> bool:
    """Whether a resolved index gives a view of a tensor. Torch reads an integer tensor of rank 0 as an int."""
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, bool) or (isinstance(item, Tensor) and (item.ndim > 0 or item.dtype is torch.bool)):
            return False
    return True


def getter(index: Any) -> Any:
    """`itemgetter`. Dynamo pins a slice's symbolic bounds if it meets it there, in a closure, or beside `is`."""
    if not torch.compiler.is_dynamo_compiling():
        return itemgetter(index)
    items = index if isinstance(index, tuple) else (index,)
    parts = [[item.start, item.stop, item.step] if isinstance(item, slice) else item for item in items]
    return lambda t: t[tuple([slice(*part) if isinstance(part, list) else part for part in parts])]


def with_fixed_bounds(index: Any) -> Any:
    """Read the tensors that bound slices now, since a write may change them."""
    if type(index) is not slice:
        return tuple(map(with_fixed_bounds, index)) if type(index) is tuple and index else index
    if isinstance(index.start, Tensor) or isinstance(index.stop, Tensor) or isinstance(index.step, Tensor):
        return slice(*[n if n is None else as_int(n) for n in (index.start, index.stop, index.step)])
    return index


def convert(item: Any) -> Any:
    if isinstance(item, (slice, bool)) or item is None or item is Ellipsis:
        return item
    if isinstance(item, (Tensor, list, tuple, range, np.ndarray, np.bool_)):
        return as_index_tensor(item)
    try:
        return as_int(item)
    except TypeError:
        raise IndexError(
            f"cannot index with {item!r:.80}: expected an int, slice, None, ..., list, array or tensor. "
            "Keys and rows are indexed in separate steps, as in b['obs'][0]"
        ) from None


def consumed(item: Any) -> int:
    if isinstance(item, Tensor):
        return item.ndim if item.dtype is torch.bool else 1
    return 0 if isinstance(item, (NoneType, EllipsisType, bool)) else 1


def check_mask(mask: Tensor, size: Sequence[int]) -> None:
    if mask.shape != size:
        raise IndexError(
            f"expected a mask of shape {tuple(size)}, the dimensions it indexes, found {tuple(mask.shape)}"
        )


def resolve_index(index: Any, size: Shape) -> tuple[tuple[Any, ...], Origin]:
    """Return an index that means the same on any tensor whose shape starts with `size`, and the result's origin.

    The origin has one entry per batch dimension. Masks become integer tensors here, once for all leaves.
    """
    if type(index) is tuple and len(index) <= len(size) and not torch.compiler.is_dynamo_compiling():
        sliced = [dim for dim, item in enumerate(index) if type(item) is not int]
        if all([type(index[dim]) is slice for dim in sliced]):
            return index, [*sliced, *range(len(index), len(size))]
    items = [convert(item) for item in (index if isinstance(index, tuple) else (index,))]
    free = len(size) - sum([consumed(item) for item in items])
    if free < 0:
        raise IndexError(
            f"too many indices for batch_size {tuple(size)}: found {len(size) - free}. Indices count batch "
            "dimensions only; reach the others through a leaf, as in b[key][:, :n], or with with_batch_dims()"
        )
    if sum([isinstance(item, EllipsisType) for item in items]) > 1:
        raise IndexError("an index can hold only one '...'")

    old = list(range(len(size)))
    resolved: list[Any] = []
    kept: list[int | None] = []
    # One entry per tensor or bool index: where it stands among the result's dimensions, its rank and its dim.
    picks: list[tuple[int, int, int | None]] = []
    dim = 0
    for item in items:
        count = free if isinstance(item, EllipsisType) else consumed(item)
        if isinstance(item, (slice, EllipsisType)):
            resolved += [item] if isinstance(item, slice) else [slice(None)] * count
            kept += old[dim : dim + count]
        elif isinstance(item, Tensor) and item.dtype is torch.bool and count:
            check_mask(item, size[dim : dim + count])
            resolved += item.nonzero().unbind(1)
            picks.append((len(kept), 1, old[dim] if count == 1 else None))
        else:
            resolved.append(item)
            if item is None:
                kept.append(None)
            elif count == 0:
                picks.append((len(kept), 1, None))
            elif isinstance(item, Tensor) and item.ndim:
                picks.append((len(kept), item.ndim, old[dim]))
        dim += count
    kept += old[dim:]

    if picks:
        position, _, source = picks[0]
        rank = max([pick[1] for pick in picks])
        if picks[-1][0] != position:  # Tensor indices that a slice separates put their dimensions first.
            position = 0
        kept = kept[:position] + ([source] if len(picks) == rank == 1 else [None] * rank) + kept[position:]
    return tuple(resolved), kept
