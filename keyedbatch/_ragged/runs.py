"""Copying and repeating runs of values.

Every function has a general form, which takes an index with an entry for each value, and so works on any device, in
autograd and in compiled code. For long runs that is several times slower than moving each run whole, and the index is
larger than most data. So plain CPU memory, which nothing needs to trace, is moved through NumPy instead.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._private import in_forward_ad, is_readable
from keyedbatch._ragged.levels import longest, ranges, repeat_interleave
from keyedbatch._rules.dtypes import signed, take_any_dtype
from keyedbatch._rules.integers import Array, Integers, as_integers

# Moving a run whole costs about as much as indexing this many values.
LONG_RUN = 96
# A mask over the whole result for each part is quicker than an index only while the parts are few.
_FEW_PARTS = 8

# The dtypes that reductions accumulate in, which NumPy has too.
NUMPY_DTYPES = (torch.float32, torch.float64, torch.int64)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_HALVES = (torch.float16, torch.bfloat16)


def on_host(values: Tensor) -> bool:
    """Whether NumPy may stand in for torch on these values."""
    return (
        is_readable(values)
        and not (values.requires_grad and torch.is_grad_enabled())
        and not (in_forward_ad() or values.is_conj() or values.is_neg())
    )


def widened(values: Tensor) -> Tensor:
    """Half precision as float32, in which torch's own reductions accumulate it."""
    return values.float() if values.dtype in _HALVES else values


def _bits(values: Tensor) -> Any:
    """The same memory as an array. NumPy lacks some dtypes, but has one of each size."""
    return (values if values.dtype in NUMPY_DTYPES else values.view(_BITS[values.itemsize])).numpy()


def _from_bits(array: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _elements(bits: Any, width: int) -> Any:
    """A contiguous array as flat elements of `width` bytes. Only a flat array is masked without making an index."""
    return bits.ravel() if width == bits.itemsize else np.frombuffer(bits, f"V{width}")


def elements(values: Tensor) -> Any:
    """A block as a flat array, in which the features of a value are one opaque element."""
    bits = _bits(values)
    return _elements(bits, bits.nbytes // len(bits))


def is_block(values: Tensor) -> bool:
    """Whether the values are one block of memory that NumPy may move."""
    return on_host(values) and values.numel() > 0 and values.is_contiguous()


def _slices(values: Tensor, starts: Array, stops: Array) -> list[memoryview]:
    """The memory of each run of a block. Python slices these ten times faster than tensors."""
    memory = _bits(values).data
    return [memory[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]


def _end_to_end(slices: Iterable[memoryview], like: Tensor) -> Tensor:
    flat = torch.frombuffer(bytearray().join(slices), dtype=like.dtype)
    return flat if like.ndim == 1 else flat.view(-1, *like.shape[1:])


def _are_long(counts: Array, total: int | None) -> bool:
    if total is None:
        total = np.add.accumulate(counts).item(-1) if len(counts) else 0  # `sum` takes longer to call.
    return total > LONG_RUN * len(counts)


def copy_runs(values: Tensor, starts: Any, counts: Integers, total: int | None = None) -> Tensor:
    """`values[start : start + count]` for each pair, end to end. `total` is the sum of `counts`, if it is known.

    `starts` are of the type of `counts`.
    """
    if not isinstance(counts, Tensor) and _are_long(counts, total) and is_block(values):
        return _end_to_end(_slices(values, starts, starts + counts), values)
    return take_values(values, ranges(starts, counts, total))


def steps_in(counts: Integers, total: int | None = None) -> Tensor:
    """Each item's position in its run."""
    counts = as_integers(counts)
    if isinstance(counts, Tensor) or not _are_long(counts, total):
        return ranges(0, counts, total)
    steps = np.arange(longest(counts))
    memory = steps.data
    return _end_to_end([memory[:count] for count in counts.tolist()], torch.from_numpy(steps))


def take_values(values: Tensor, picks: Tensor) -> Tensor:
    return take_any_dtype(lambda t: t.index_select(0, picks), values)


def interleave(parts: Sequence[Tensor], offsets: Sequence[Any]) -> Tensor:
    """The first run of each part, then the second of each, and so on. The parts share their dtype and features.

    `offsets` are `Integers` of one type.
    """
    total, runs = sum([part.shape[0] for part in parts]), offsets[0].shape[0] - 1
    are_blocks = not isinstance(offsets[0], Tensor) and all([is_block(part) for part in parts])
    if are_blocks and total > LONG_RUN * runs * len(parts):
        slices = [_slices(part, ends[:-1], ends[1:]) for part, ends in zip(parts, offsets)]
        return _end_to_end(itertools.chain.from_iterable(zip(*slices)), parts[0])
    result, counts = parts[0].new_empty((total, *parts[0].shape[1:])), [ends[1:] - ends[:-1] for ends in offsets]
    if are_blocks and len(parts) <= _FEW_PARTS:
        numbers = np.frombuffer(bytes(range(len(parts))) * runs, np.uint8)
        owners, target = numbers.repeat(np.array(counts).ravel("F")), elements(result)
        for number, part in enumerate(parts):
            target[owners == number] = elements(part)
        return result
    places = sum(offsets[1:], offsets[0])[:-1]
    for part, lengths in zip(parts, counts):
        put_values(result, ranges(places, lengths, part.shape[0]), part)
        places = places + lengths
    return result


def spread_block(mask: Any, values: Tensor, fill: Any) -> Tensor:
    """The values of a block in order where the array `mask` is True, and `fill` elsewhere."""
    bits = _bits(values)
    shape, width = mask.shape + bits.shape[1:], bits.nbytes // len(bits)
    if type(fill) is int and (fill == 0 or values.dtype is torch.int64):  # NumPy's own bits are then the right ones.
        padded = np.full(shape, fill, bits.dtype) if fill else np.zeros(shape, bits.dtype)
    else:
        padded = _bits(values.new_full(shape, fill))
    _elements(padded, width)[mask.ravel()] = _elements(bits, width)
    return _from_bits(padded, values.dtype)


def put_values(target: Tensor, places: Tensor, values: Tensor) -> None:
    signed(target).index_copy_(0, places, signed(values))


def picks_of(mask: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The positions where `mask` is True, and how many of them each run has."""
    picks = mask.nonzero().view(-1)
    return picks, torch.searchsorted(picks, offsets).diff()


def keep(values: Tensor, offsets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The values where `mask` is True, and how many of them each run has."""
    if not (is_block(values) and values.shape[0] > LONG_RUN * (offsets.shape[0] - 1)):
        picks, counts = picks_of(mask, offsets)
        return take_values(values, picks), counts
    chosen = mask.numpy()
    kept = [np.count_nonzero(chosen[start:stop]) for start, stop in itertools.pairwise(offsets.tolist())]
    taken = elements(values)[chosen].view(_bits(values).dtype).reshape(-1, *values.shape[1:])
    return _from_bits(taken, values.dtype), offsets.new_tensor(kept)


def repeated(rows: Tensor, counts: Tensor, total: int | None = None) -> Tensor:
    """Each of `rows`, as many times as its count says."""
    if on_host(rows) and is_readable(counts):
        return _from_bits(_bits(rows).repeat(counts.numpy(), 0), rows.dtype)
    if rows.requires_grad:  # The gradient is a sum over each run.
        return repeat_interleave(widened(rows), counts, total).to(rows.dtype)
    return take_any_dtype(lambda t: repeat_interleave(t, counts, total), rows)
