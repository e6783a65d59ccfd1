"""Where the values of a `Ragged` lie in its padded form."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.levels import longest, ranges
from keyedbatch._ragged.masks import Side, check_side, host_mask, length_mask, spread_over, too_large
from keyedbatch._ragged.pad import Lengths, grow
from keyedbatch._ragged.runs import is_block, put_values, spread_block
from keyedbatch._rules.dims import as_int
from keyedbatch._rules.dtypes import fill_value
from keyedbatch._rules.integers import Flags, Integers, alike, as_tensor


def layout_of(flat: Flat, *, side: Side, length: Lengths = None, multiple_of: Lengths = None) -> "Layout":
    """A level whose `length` is given gets a size that does not depend on the data."""
    check_side(side)
    levels = alike(flat.levels)
    widths = [-1] * len(levels)
    if length is not None:
        check_length(length)
        widths = grow(widths, len(levels), 0, length, None)
    for depth, level in enumerate(levels):
        if widths[depth] < 0:
            widths[depth] = longest(level) if level.ndim or len(levels) > 1 else flat.values.shape[0]
        else:
            cause, remedy = "length= is below the longest", "truncate first, as r[:, :n] does"
            flat.check_runs(depth, level <= widths[depth], error=ValueError, cause=cause, remedy=remedy)
    return Layout(levels, side, widths if multiple_of is None else grow(widths, len(levels), 0, None, multiple_of))


def check_length(length: Lengths) -> None:
    for given in length if isinstance(length, Sequence) else [length]:
        if given is not None and as_int(given) < 0:
            raise ValueError(f"length= must not be negative, found {length}; leave it out to pad to the longest")


class Layout:
    """Where the values under `levels` lie in a padded tensor that has these `widths` after its batch dimensions."""

    def __init__(self, levels: Sequence[Integers], side: Side, widths: Sequence[int]) -> None:
        self.levels, self.side, self.widths = levels, side, widths
        self.shape = [*levels[0].shape, *widths]
        self._mask: Flags | None = None

    def check_size(self, features: Sequence[int], max_elements: int) -> None:
        if not torch.compiler.is_compiling() and math.prod(self.shape) * math.prod(features) > max_elements:
            raise too_large([*self.shape, *features], max_elements)

    def places(self, depth: int, total: int) -> Tensor:
        """The flat positions of the `total` items that the first `depth` levels lead to."""
        levels = [as_tensor(level) for level in self.levels]
        places = torch.arange(levels[0].numel(), device=levels[0].device)
        for level in range(depth):
            counts, width = levels[level].reshape(-1), self.widths[level]
            starts = places * width if self.side == "right" else (places + 1) * width - counts
            places = ranges(starts, counts, total if level == depth - 1 else levels[level + 1].shape[0])
        return places

    def mask(self) -> Tensor:
        """True at real data."""
        return as_tensor(self._flags())

    def _flags(self) -> Flags:
        """The mask is made once, for the padding and for the caller."""
        if self._mask is None:
            lengths = self.levels[-1]
            is_tensor = isinstance(lengths, Tensor)
            self._mask = self._torch_mask(lengths) if is_tensor else host_mask(self.levels, self.widths, self.side)
        return self._mask

    def _torch_mask(self, lengths: Any) -> Tensor:
        if len(self.levels) > 1:
            places = self.places(len(self.levels) - 1, lengths.shape[0])
            lengths = (
                lengths.new_zeros(math.prod(self.shape[:-1])).index_copy_(0, places, lengths).view(self.shape[:-1])
            )
        return length_mask(lengths, self.widths[-1], self.side)

    def scatter(self, values: Tensor, fill: Any, *, max_elements: int) -> Tensor:
        features, fill = values.shape[1:], fill_value(fill, values.dtype)
        self.check_size(features, max_elements)
        if is_block(values):
            return spread_block(self._flags(), values, fill)
        # Torch's own masked scatter would spread the mask over the features.
        if not (features or torch.compiler.is_compiling()):
            return spread_over(self.mask(), values, fill)
        padded = values.new_full((math.prod(self.shape), *features), fill)
        put_values(padded, self.places(len(self.levels), values.shape[0]), values)
        return padded.view(*self.shape, *features)

    def gather(self, padded: Tensor, total: int) -> Tensor:
        return padded.flatten(0, len(self.shape) - 1).index_select(0, self.places(len(self.levels), total))
