"""Joining `Ragged` operands and tensors along any dim."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from keyedbatch._ragged.cuts import unsqueezed, with_runs
from keyedbatch._ragged.flat import Flat, draw, join
from keyedbatch._ragged.operands import deepened, dense_rows, is_per_row
from keyedbatch._ragged.parse import promote
from keyedbatch._ragged.runs import interleave
from keyedbatch._rules.dims import Dim
from keyedbatch._rules.integers import alike, pick


def cat(parts: Sequence[Flat | Tensor], dim: Dim) -> Flat:
    lead = _lead(parts)
    position = lead.dim(dim)
    # As in torch, `torch.tensor([])` joins anything.
    numbered = [(n, part) for n, part in enumerate(parts) if not (isinstance(part, Tensor) and _is_nothing(part))]
    return _cat(_alike(lead, numbered, position - lead.batch_dims), position)


def stack(parts: Sequence[Flat | Tensor], dim: Dim) -> Flat:
    lead = _lead(parts)
    position = lead.dim(dim, added=1)
    depth = position - lead.batch_dims
    flats = _alike(lead, list(enumerate(parts)), depth if depth > 0 else -1)  # Depth 0 adds a batch dimension.
    if position == 0:
        return join(flats, torch.stack)
    return _cat([unsqueezed(flat, position) for flat in flats], position)


def _is_nothing(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and tensor.shape[0] == 0


def _is_blank(flat: Flat) -> bool:
    """Whether it may have come from lists that hold nothing, which cannot show their depth or their features."""
    return _is_nothing(flat.values)


def _lead(parts: Sequence[Flat | Tensor]) -> Flat:
    """The operand whose dims count: the first with the most levels and features, in the fewest batch dimensions."""
    flats = [part for part in parts if isinstance(part, Flat)]
    lead = flats[0]
    for flat in flats[1:]:
        if (flat.rank, flat.ndim) > (lead.rank, lead.ndim):
            lead = flat
    for part in parts:
        if isinstance(part, Tensor) and part.ndim > lead.rank and _is_blank(lead):
            lead = lead.with_values(lead.values.view(0, *part.shape[lead.ndim :]))
    return lead.lowered(min([flat.batch_dims for flat in flats]))


def _alike(lead: Flat, parts: Sequence[tuple[int, Flat | Tensor]], depth: int) -> list[Flat]:
    """The numbered operands with the batch dimensions, levels and names of `lead`, for a join at this depth."""
    if depth < 0 and any([isinstance(part, Tensor) for _, part in parts]):
        raise ValueError("along a batch dimension a Ragged joins only another; convert tensors with kb.Ragged")
    flats = []
    for number, part in parts:
        device = part.device if isinstance(part, Tensor) else part.values.device
        if device != lead.values.device:
            raise ValueError(f"the operands are on {lead.values.device} and {device}; move them to one with to()")
        rank = part.ndim if isinstance(part, Tensor) else part.rank
        if rank != lead.rank and (isinstance(part, Tensor) or not _is_blank(part)):
            found = f"a tensor of shape {tuple(part.shape)}" if isinstance(part, Tensor) else part.describe()
            raise ValueError(
                f"operand {number} is {found}, but joining it with a Ragged {lead.describe()} takes {lead.rank} "
                "dimensions, levels and features included; add some, as x[:, None] does"
            )
        flat = _from_tensor(lead, part, depth) if isinstance(part, Tensor) else part.lowered(lead.batch_dims)
        if depth >= 0 and flat.batch_size != lead.batch_size:
            raise ValueError(
                f"a join inside rows takes the same number of rows in all operands, found {lead.describe()} and "
                f"{flat.describe()}; pick the same rows of each, or join along dim 0"
            )
        flat = deepened(flat, len(lead.levels))
        flats.append(flat if flat.names == lead.names else Flat(flat.values, flat.levels, lead.names))
    return flats


def _from_tensor(lead: Flat, tensor: Tensor, depth: int) -> Flat:
    """A tensor as rows of equal lengths. Where it has size 1 before the joined dim, it is the same for all."""
    batch_dims, depth = lead.batch_dims, min(depth, len(lead.levels))
    if not is_per_row(lead, tensor, depth):
        return dense_rows(tensor, batch_dims, 1)
    if depth == 0:
        return dense_rows(tensor.expand(*lead.batch_size, *tensor.shape[batch_dims:]), batch_dims, 1)
    upper = lead.above(depth, (*lead.levels, lead.values)[depth])
    return upper.with_values(upper.per_value(tensor.squeeze(tuple(range(batch_dims, batch_dims + depth)))))


def _cat(flats: list[Flat], dim: int) -> Flat:
    first = flats[0]
    depth = dim - first.batch_dims
    if depth < 0:
        return join(flats, torch.cat) if dim == 0 else draw(flats, lambda numbers: torch.cat(numbers, dim))
    for flat in flats[1:]:
        first.check_lengths(flat, depth=depth)
    values = promote([flat.values for flat in flats], None)
    if dim >= first.ndim:
        return first.with_values(torch.cat(values, dim - first.ndim + 1))

    # Each run of the result is one run of every operand in turn, and so are its items at every level below.
    lengths = functools.reduce(operator.add, alike([flat.runs(depth)[1] for flat in flats]))
    offsets, levels = [flat.runs(depth)[0] for flat in flats], []
    for below in range(depth + 1, len(first.levels)):
        levels.append(interleave([flat.levels[below] for flat in flats], alike(offsets)))
        offsets = [pick(flat.runs(below)[0], ends) for flat, ends in zip(flats, offsets)]
    return with_runs(first, depth, lengths, (levels, interleave(_with_same_features(values), alike(offsets))))


def _with_same_features(parts: list[Tensor]) -> list[Tensor]:
    features = next((part for part in parts if part.ndim > 1), parts[0]).shape[1:]
    for part in parts:
        if part.shape[1:] != features and part.shape != (0,):
            raise ValueError(
                f"the operands have features {tuple(features)} and {tuple(part.shape[1:])}; make them alike"
            )
    return [part.view(0, *features) if part.ndim <= len(features) else part for part in parts]
