"""Reducing and scanning runs of values. No sum is ever taken across runs, so one run's values cannot reach another."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from keyedbatch._private import is_readable
from keyedbatch._ragged.levels import longest, offsets_of, runs_of, surely
from keyedbatch._ragged.runs import LONG_RUN, NUMPY_DTYPES, on_host, repeated, steps_in, widened
from keyedbatch._rules.dims import widen
from keyedbatch._rules.dtypes import is_inexact

Reduction: TypeAlias = Literal["sum", "mean", "amax", "amin", "argmax", "argmin", "any", "all", "logsumexp"]

_UFUNCS: dict[str, Any] = {"sum": np.add, "mean": np.add, "amax": np.maximum, "amin": np.minimum}
_DOUBLES = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def as_inexact(values: Tensor) -> Tensor:
    return values if is_inexact(values.dtype) else values.to(torch.get_default_dtype())


def _accumulator(values: Tensor) -> Tensor:
    return widened(values) if is_inexact(values.dtype) else values.long()


def _has_doubles(values: Tensor) -> bool:
    return values.is_cpu or values.is_cuda


def _terms(values: Tensor, counts: Tensor) -> Tensor:
    """The values in a dtype in which adding them one by one does not drift over a long run."""
    if values.dtype not in _DOUBLES or not _has_doubles(values):
        return values
    # With features the copy is far larger than the index, so it is spared where all runs are known to be short.
    if values.ndim > 1 and is_readable(counts) and longest(counts) <= LONG_RUN:
        return values
    return values.to(_DOUBLES[values.dtype])


def _on_host(values: Tensor, counts: Tensor, how: str) -> Tensor:
    """NumPy reduces a run at a time, several times faster than an index with an entry for each value."""
    sizes, array = counts.numpy(), values.numpy()
    filled = sizes if np.count_nonzero(sizes) == len(sizes) else sizes[sizes > 0]  # `reduceat` misreads empty runs.
    with np.errstate(all="ignore"):  # Torch does not warn of overflow either.
        folded = _UFUNCS[how].reduceat(array, np.add.accumulate(filled) - filled)
        if how == "mean":
            folded /= filled
    if filled is sizes:
        return torch.from_numpy(folded)
    result = np.zeros(len(sizes), array.dtype)
    result[sizes > 0] = folded
    return torch.from_numpy(result)


def _fold(values: Tensor, counts: Tensor, how: str) -> Tensor:
    """The "sum", "mean", "amax" or "amin" of each run, and 0 for an empty one. `values` come from `_accumulator`."""
    if values.ndim == 1 and values.dtype in NUMPY_DTYPES and on_host(values):
        return _on_host(values, counts, how)
    if how == "mean":
        return _fold(values, counts, "sum") / widen(counts, values.ndim, 1).clamp(min=1)
    # The result has a spare row, since inductor fails to compile a scatter into a single one.
    runs, shape = runs_of(counts, values.shape[0]), (counts.shape[0] + 1, *values.shape[1:])
    if how == "sum":
        terms = _terms(values, counts)
        return terms.new_zeros(shape).index_add(0, runs, terms)[:-1].to(values.dtype)
    # A start that equals the result takes a share of its gradient, and NaN alone equals nothing.
    start = values.new_full(shape, math.nan if values.is_floating_point() else 0)
    index = widen(runs, values.ndim, 1).expand_as(values)
    result = start.scatter_reduce(0, index, values, how, include_self=False)[:-1]
    return result.masked_fill(widen(counts, values.ndim, 1) == 0, 0)


def _position_of(values: Tensor, counts: Tensor, how: str) -> Tensor:
    """Where each run first has its "amax" or "amin". As in torch, a NaN counts as both."""
    total = values.shape[0]
    found = (values == repeated(_fold(values, counts, how), counts, total)) | values.isnan()
    return _fold(torch.where(found, widen(steps_in(counts, total), values.ndim, 1), total), counts, "amin")


def _log_sum_exp(values: Tensor, counts: Tensor) -> Tensor:
    # The shift cancels, so it needs no gradient. An infinite one would turn the run into NaN.
    shift = _fold(values.detach().real, counts, "amax").nan_to_num(0, 0, 0)
    return _fold((values - repeated(shift, counts, values.shape[0])).exp(), counts, "sum").log() + shift


def reduce_runs(values: Tensor, counts: Tensor, how: Reduction) -> Tensor:
    """One result for each run, in the dtype that torch's function of this name gives."""
    if how == "any":
        return _fold(values.bool().long(), counts, "sum") > 0
    if how == "all":
        return _fold(values.bool().logical_not().long(), counts, "sum") == 0
    if how == "logsumexp":
        values = as_inexact(values)
        return _log_sum_exp(widened(values), counts).to(values.dtype)
    if how == "argmax" or how == "argmin":
        return _position_of(_accumulator(values.detach()), counts, "amax" if how == "argmax" else "amin")
    if how == "amax" or how == "amin":
        return _fold(_accumulator(values), counts, how).to(values.dtype)
    if how == "mean" and not is_inexact(values.dtype):  # Their sum as integers could wrap.
        floats = values.double() if _has_doubles(values) else as_inexact(values)
        return reduce_runs(floats, counts, how).to(torch.get_default_dtype())
    result = _fold(_accumulator(values), counts, how)
    return result.to(values.dtype) if is_inexact(values.dtype) else result


def softmax_runs(values: Tensor, counts: Tensor, *, log: bool) -> Tensor:
    if not values.is_floating_point():
        raise ValueError(f"softmax takes floats, found {values.dtype}; convert them with float(), or pass dtype=")
    wide, total = widened(values), values.shape[0]
    shifted = wide - repeated(_fold(wide.detach(), counts, "amax"), counts, total)
    powers = shifted.exp()
    sums = _fold(powers, counts, "sum")
    result = shifted - repeated(sums.log(), counts, total) if log else powers / repeated(sums, counts, total)
    return result.to(values.dtype)


def cumsum_runs(values: Tensor, counts: Tensor) -> Tensor:
    sums, total = _accumulator(values), values.shape[0]
    if not is_inexact(values.dtype):  # Integers wrap, so taking off what earlier runs added is exact.
        sums = torch.cat([sums.new_zeros(1, *sums.shape[1:]), sums]).cumsum(0)
        return sums[1:] - repeated(sums.index_select(0, offsets_of(counts)[:-1]), counts, total)
    if is_readable(counts) and total > LONG_RUN * counts.shape[0]:
        return torch.cat([run.cumsum(0) for run in sums.split_with_sizes(counts.tolist())]).to(values.dtype)
    # After each pass, a value holds the sum of twice as many of those before it in its run.
    steps, reach = widen(steps_in(counts, total), values.ndim, 1), 1
    limit = longest(counts) if is_readable(counts) else total
    sums, numbers = sums.clone(), torch.arange(total, device=values.device)
    while reach < 2**32 and not surely(reach >= limit):
        sums = sums + torch.where(steps >= reach, sums.index_select(0, (numbers - reach).clamp(min=0)), 0)
        reach *= 2
    return sums.to(values.dtype)
