"""Reduce the elements of several tensors together. Large ones are read in blocks, so a mapped file is never copied."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from keyedbatch._private import is_eager

Reduction: TypeAlias = Callable[..., Tensor]

# In elements. Up to the first size, one copy of everything is quicker.
_MOST_AT_ONCE = 1 << 22
_BLOCK = 1 << 18


def reduce_together(fn: Reduction, tensors: list[Tensor], ndim: int, options: dict[str, Any]) -> Tensor:
    """`fn` over all elements of all tensors, for each position in the first `ndim` dimensions, which they share."""
    if not _suits_blocks(tensors):
        return fn(_side_by_side(tensors, ndim), dim=-1, **options)
    # Samples show how torch would promote the dtypes, what it would return, and what it would refuse.
    sample = _side_by_side([tensor.new_ones(1) for tensor in tensors], 0)
    result = fn(sample, dim=-1, **{name: 0 if name == "correction" else option for name, option in options.items()})
    return _in_blocks(fn, tensors, ndim, options.get("dtype") or sample.dtype, options).to(result.dtype)


def _suits_blocks(tensors: list[Tensor]) -> bool:
    # Autograd would keep every block, and other devices may lack the 64 bits that the merging is done in.
    return (
        is_eager()
        and sum([tensor.numel() for tensor in tensors]) > _MOST_AT_ONCE
        and all([tensor.is_cpu and not (tensor.requires_grad and torch.is_grad_enabled()) for tensor in tensors])
    )


def _flat(tensor: Tensor, ndim: int) -> Tensor:
    return tensor.flatten(ndim) if tensor.ndim > ndim else tensor.unsqueeze(-1)


def _side_by_side(tensors: list[Tensor], ndim: int) -> Tensor:
    """All elements along one last dimension, after the first `ndim`."""
    if len({t.dtype for t in tensors}) > 1:  # Half precision would round integers.
        tensors = [t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for t in tensors]
    return torch.cat([_flat(tensor, ndim) for tensor in tensors], -1)


def _in_blocks(fn: Reduction, tensors: list[Tensor], ndim: int, dtype: torch.dtype, options: dict[str, Any]) -> Tensor:
    kept = tensors[0].shape[:ndim]
    # A block has elements for each kept position. With many positions it would be too large, or too thin to be quick.
    if math.prod(kept) > _BLOCK // 64:
        dim = next(dim for dim, size in enumerate(kept) if size > 1)
        halves = zip(*[tensor.chunk(2, dim) for tensor in tensors])
        return torch.cat([_in_blocks(fn, list(half), ndim, dtype, options) for half in halves], dim)
    blocks = (block.to(dtype) for tensor in tensors if tensor.numel() for block in _blocks(tensor, ndim, ndim))
    if fn in (torch.amax, torch.amin, torch.all, torch.any):
        return _fold(fn, (fn(block, -1) for block in blocks))
    if fn in (torch.argmax, torch.argmin):
        return _position(fn, blocks)
    # Rounding errors would otherwise grow with the number of blocks.
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    blocks = (block.to(wide) for block in blocks)
    if fn in (torch.sum, torch.prod):
        return _fold(fn, (fn(block, -1) for block in blocks))
    if fn is torch.linalg.vector_norm:
        norm = functools.partial(fn, ord=options["ord"])
        return _fold(torch.sum if options["ord"] == 0 else norm, (norm(block, dim=-1) for block in blocks))
    count = sum([tensor.numel() for tensor in tensors]) // math.prod(kept)
    if fn is torch.mean:
        return _fold(torch.sum, (block.sum(-1) for block in blocks)) / count
    variance = functools.reduce(_merged, map(_moments, blocks)).squares / max(0, count - options["correction"])
    return variance.sqrt() if fn is torch.std else variance


def _blocks(tensor: Tensor, ndim: int, dim: int) -> Iterator[Tensor]:
    """The elements after the first `ndim` dimensions, flat and in order. Those from `ndim` to `dim` have size 1."""
    if tensor.numel() <= _BLOCK:
        yield _flat(tensor, ndim)
        return
    step = max(1, _BLOCK * tensor.shape[dim] // tensor.numel())
    for start in range(0, tensor.shape[dim], step):
        yield from _blocks(tensor.narrow(dim, start, min(step, tensor.shape[dim] - start)), ndim, dim + 1)


def _fold(fn: Reduction, results: Iterator[Tensor]) -> Tensor:
    return functools.reduce(lambda a, b: fn(torch.stack([a, b]), dim=0), results)


def _position(fn: Reduction, blocks: Iterator[Tensor]) -> Tensor:
    def candidates() -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for block in blocks:
            position = fn(block, -1, keepdim=True)
            yield block.gather(-1, position), position + start
            start += block.shape[-1]

    def better(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        later = fn(torch.stack([a[0], b[0]]), 0).bool()  # Torch picks the first of equals, and NaN over all else.
        return torch.where(later, b[0], a[0]), torch.where(later, b[1], a[1])

    return functools.reduce(better, candidates())[1].squeeze(-1)


class _Moments(NamedTuple):
    size: int
    mean: Tensor
    squares: Tensor  # The sum of the squared distances from the mean.


def _moments(block: Tensor) -> _Moments:
    mean = block.mean(-1, keepdim=True)
    return _Moments(block.shape[-1], mean.squeeze(-1), torch.linalg.vector_norm(block - mean, dim=-1).square())


def _merged(a: _Moments, b: _Moments) -> _Moments:
    size, shift = a.size + b.size, b.mean - a.mean
    between = shift.abs().square() * (a.size * b.size / size)
    return _Moments(size, a.mean + shift * (b.size / size), a.squares + b.squares + between)
