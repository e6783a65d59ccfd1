"""From a `Ragged` to padded tensors and back, and pooling."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._private import require
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.levels import Layout, merged, pool
from keyedbatch._ragged.masks import MAX_ELEMENTS, Side, check_side
from keyedbatch._ragged.storage import Storage
from keyedbatch._rules.dims import Dim, resolve_dim
from keyedbatch._rules.dtypes import fill_value, from_array


def _fold(flat: Flat, dims: Sequence[Dim] | None) -> Sequence[Tensor]:
    """The levels that remain when each one missing from `dims` merges into the next."""
    if dims is None:
        return flat.levels
    batch_dims = flat.batch_dims
    ndim = batch_dims + len(flat.levels)
    kept = [resolve_dim(dim, ndim, flat.names) for dim in ([dims] if isinstance(dims, (int, str)) else dims)]
    if not kept or kept != sorted(set(kept)) or kept[-1] != ndim - 1:
        raise ValueError(f"dims must list levels in order and end with the last, {ndim - 1}; found {dims}")
    while kept[:batch_dims] != list(range(batch_dims)) and batch_dims > 1:
        batch_dims -= 1
    lowered = flat.lowered(batch_dims)
    levels, offsets = lowered.levels, lowered.offsets  # `levels[k]` counts the items of level `batch_dims + k`.
    cuts = [dim - batch_dims + 1 for dim in kept[batch_dims - 1 :]]
    return [merged(levels[start:stop], offsets[start:stop]) for start, stop in itertools.pairwise(cuts)]


class Folding(Storage):
    __slots__ = ()

    def padded(
        self,
        value: complex = 0,
        *,
        dims: Sequence[Dim] | None = None,
        side: Side = "right",
        max_elements: int = MAX_ELEMENTS,
    ) -> Tensor:
        """Pad into a tensor with one axis for each level in `dims`. The other levels merge into the next kept one.

        >>> docs = kb.Ragged([[[1, 2], [3]], [[4, 5, 6, 7]]], names=["doc", "line", "word"])
        >>> docs.padded(dims=("doc", "word"))
        tensor([[1, 2, 3, 0],
                [4, 5, 6, 7]])
        >>> docs.padded(dims=(1, 2)).shape, docs.padded().shape
        (torch.Size([3, 4]), torch.Size([2, 2, 4]))
        """
        check_side(side)
        flat = self._flat
        value, levels = fill_value(value, self.dtype), _fold(flat, dims)
        if not levels:
            return flat.values.clone()
        layout = Layout(levels, side)
        layout.check_size(flat.values.shape[1:], max_elements)
        return layout.scatter(flat.values, value)

    def mask(
        self, dims: Sequence[Dim] | None = None, side: Side = "right", *, max_elements: int = MAX_ELEMENTS
    ) -> Tensor:
        """True where `padded` with the same arguments has real data.

        >>> kb.Ragged([[1, 2], [3]]).mask(side="left")
        tensor([[ True,  True],
                [False,  True]])
        """
        check_side(side)
        flat = self._flat
        levels = _fold(flat, dims)
        if not levels:
            return flat.values.new_ones(flat.values.shape[0], dtype=torch.bool)
        layout = Layout(levels, side)
        layout.check_size((), max_elements)
        return layout.mask()

    def with_values(self, values: Tensor) -> Self:
        """The same structure on other values, of shape `(total, *any_features)`.

        >>> words = kb.Ragged([[1, 2], [3]])
        >>> words.with_values(torch.nn.Embedding(9, 4)(words.values))
        Ragged([2, *, 4], 3 values, float32, cpu)
        """
        flat = self._flat
        values = from_array(values) if isinstance(values, np.ndarray) else torch.as_tensor(values)
        if values.shape[:1] != flat.values.shape[:1]:
            raise ValueError(
                f"expected {flat.values.shape[0]} values, found shape {tuple(values.shape)}; "
                "for a padded tensor use with_padded()"
            )
        return self._of(flat.with_values(values))

    def with_padded(self, padded: Tensor, dims: Sequence[Dim] | None = None, *, side: Side = "right") -> Self:
        """The same structure on the real places of a tensor laid out like `padded(dims=dims, side=side)`.

        >>> words = kb.Ragged([[1, 2], [3]])
        >>> words.with_padded(words.padded().cumsum(1)).tolist()
        [[1, 3], [3]]
        """
        check_side(side)
        flat = self._flat
        levels = _fold(flat, dims)
        if not levels:
            return self.with_values(padded)
        size = levels[0].shape
        widths = padded.shape[len(size) : len(size) + len(levels)]
        message = "the tensor is not laid out like padded(dims=dims); pass the dims that made it"
        if padded.shape[: len(size)] != size or len(widths) != len(levels):
            raise ValueError(
                f"expected a shape like {tuple(Layout(levels, side).shape)}, found {tuple(padded.shape)}: {message}"
            )
        for level, width in zip(levels, widths):
            require((level <= width).all(), message)
        layout = Layout([level.to(padded.device) for level in levels], side, widths)
        return self.with_values(layout.gather(padded, flat.values.shape[0]))

    def pool(self, how: Literal["sum", "mean", "max"]) -> Any:
        """Reduce the innermost level. An empty run gives 0. Without another ragged level, the result is a tensor.

        >>> docs = kb.Ragged([[[1, 2], [3]], [[4, 5, 6]]])
        >>> docs.pool("sum").tolist(), docs.pool("sum").pool("max")
        ([[3, 3], [15]], tensor([ 3, 15]))
        """
        flat = self._flat
        values = pool(flat.values, flat.levels[-1], how)
        return self._make(values, flat.levels[:-1], flat.names and flat.names[:-1]) if flat.levels[1:] else values
