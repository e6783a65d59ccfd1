"""Masks from lengths."""

import struct
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from keyedbatch._ragged.runs import is_block, spread_block
from keyedbatch._rules.dims import widen
from keyedbatch._rules.dtypes import signed

Side: TypeAlias = Literal["left", "right"]

MAX_ELEMENTS = 2**32


def length_mask(lengths: Tensor, width: int, side: Side) -> Tensor:
    """True at the first, or for `side="left"` the last, `lengths` of `width` places."""
    steps = torch.arange(width, device=lengths.device)
    return (steps if side == "right" else steps.flip(0)) < lengths.unsqueeze(-1)


def host_mask(levels: Sequence[Any], widths: Sequence[int], side: Side) -> Any:
    """The mask of nested lengths, given as arrays. NumPy takes these small steps in a fraction of torch's time."""
    mask = None
    for lengths, width in zip(levels, widths):
        if mask is not None:
            placed = np.zeros(mask.shape, np.int64)
            placed[mask] = lengths
            lengths = placed
        rows = _mask_rows(width, side)
        # `take` is the quicker, but it first copies all of `rows`.
        mask = rows.take(lengths, 0) if lengths.size > width else rows[lengths]
    return mask


def _mask_rows(width: int, side: Side) -> Any:
    """The mask of a row of each length, as windows onto one strip of True and False."""
    if side == "right":
        return np.ndarray((width + 1, width), np.bool_, b"\1" * width + b"\0" * width, width, (-1, 1))
    return np.ndarray((width + 1, width), np.bool_, b"\0" * width + b"\1" * width, 0, (1, 1))


def lengths_array(lengths: list[int]) -> Any:
    return np.frombuffer(struct.Struct(f"{len(lengths)}q").pack(*lengths), np.int64)


def spread_over(mask: Tensor, values: Tensor, fill: Any) -> Tensor:
    """`values` in order where `mask` is True, and `fill` elsewhere."""
    if is_block(values):
        return spread_block(mask.numpy(), values, fill)
    padded = values.new_full((*mask.shape, *values.shape[1:]), fill)
    signed(padded).masked_scatter_(widen(mask, padded.ndim, mask.ndim), signed(values))
    return padded


def lengths_tensor(lengths: list[int]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.tensor(lengths, dtype=torch.int64)
    return torch.from_numpy(lengths_array(lengths).copy())


def check_side(side: str) -> None:
    if side != "right" and side != "left":
        raise ValueError(f"side is 'right' or 'left', found {side!r}")


def too_large(shape: Sequence[int], max_elements: int) -> ValueError:
    return ValueError(
        f"padding to shape {tuple(shape)} exceeds the limit of {max_elements} elements; "
        "keep the data in a kb.Ragged, or raise max_elements="
    )


def mask_of(lengths: list[int], width: int, side: Side) -> Tensor:
    if torch.compiler.is_compiling():
        return length_mask(lengths_tensor(lengths), width, side)
    return torch.from_numpy(host_mask([lengths_array(lengths)], [width], side))
