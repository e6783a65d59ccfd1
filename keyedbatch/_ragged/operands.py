"""Line up tensors and other `Ragged` operands with the values of one `Ragged`, by the dims of their padded forms."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._ragged.flat import Flat
from keyedbatch._rules.dims import fits, widen


def paired(lead: Flat, operand: Any) -> Any:
    """What stands for `operand` in a pointwise call on `lead.values`."""
    if isinstance(operand, Flat):
        return lead.values if operand is lead else _paired_flat(lead, operand)
    if isinstance(operand, np.ndarray):
        operand = torch.tensor(operand, device=lead.values.device)
    if not isinstance(operand, Tensor) or operand.ndim < lead.values.ndim:  # It broadcasts against the features.
        return operand
    rows, batch_dims = widen(operand, lead.rank, 0), lead.batch_dims
    if not is_per_row(lead, rows, len(lead.levels)):
        features = tuple(lead.values.shape[1:])
        per_row = (*lead.batch_size, *[1] * len(lead.levels))
        vector = f", and for a vector {(*per_row, *features)}" if features else ""
        raise ValueError(
            f"a tensor of shape {tuple(operand.shape)} does not broadcast against a Ragged {lead.describe()}. For a "
            f"number per row give it shape {(*per_row, *[1] * len(features))}{vector}; for one per value, use "
            "with_values() or with_padded()"
        )
    return lead.per_value(rows.squeeze(tuple(range(batch_dims, lead.ndim))))


def is_per_row(lead: Flat, tensor: Tensor, depth: int) -> bool:
    """Whether a tensor broadcasts to the batch size of `lead`, and has size 1 in its first `depth` levels."""
    return tensor.ndim == lead.rank and fits(tensor.shape[: lead.batch_dims + depth], (*lead.batch_size, *[1] * depth))


def _paired_flat(lead: Flat, other: Flat) -> Tensor:
    batch_dims = min(lead.batch_dims, other.batch_dims)
    ours, theirs = lead.lowered(batch_dims), other.lowered(batch_dims)
    depth, missing = len(theirs.levels), lead.ndim - other.ndim
    # `keepdim` leaves a feature of size 1 in the place of each level that it reduces.
    if missing > 0 and lead.rank == other.rank and all([size == 1 for size in other.values.shape[1 : 1 + missing]]):
        ours.check_lengths(theirs, depth=depth)
        return ours.below(depth).per_value(other.values.flatten(0, missing))
    if missing > 0:
        raise ValueError(
            f"Ragged operands have different numbers of levels: {lead.describe()} and {other.describe()}; if one comes "
            "from a reduction, pass keepdim=True to it"
        )
    ours.check_lengths(theirs)
    if lead.rank != other.rank:
        raise ValueError(
            f"Ragged operands need equally many feature dimensions, found {lead.describe()} and {other.describe()}; "
            "add some, as r[..., None] does"
        )
    return other.values


def dense_rows(tensor: Tensor, batch_dims: int, depth: int) -> Flat:
    """A tensor as rows with `depth` levels of equal lengths."""
    size, rest = tensor.shape[:batch_dims], tensor.shape[batch_dims:]
    lengths = tensor.new_full(size, rest[0], dtype=torch.long)
    return deepened(Flat(tensor.reshape(math.prod(size) * rest[0], *rest[1:]), [lengths]), depth)


def deepened(flat: Flat, depth: int) -> Flat:
    """The same data with `depth` levels: leading features become levels of equal lengths."""
    if len(flat.levels) == depth:
        return flat
    values, levels = flat.values, list(flat.levels)
    while len(levels) < depth:
        # Lists that hold nothing have no features to give, and need none.
        levels.append(levels[0].new_full(values.shape[:1], values.shape[1] if values.ndim > 1 else 0))
        values = values.flatten(0, 1) if values.ndim > 1 else values
    return Flat(values, levels)
