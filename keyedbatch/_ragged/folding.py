"""From a `Ragged` to padded tensors and back."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._private import require
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.layout import Layout, layout_of
from keyedbatch._ragged.levels import merged
from keyedbatch._ragged.masks import MAX_ELEMENTS, Side, check_side
from keyedbatch._ragged.pad import Lengths
from keyedbatch._ragged.storage import Storage
from keyedbatch._rules.dims import Dim, as_int, as_names, resolve_dim
from keyedbatch._rules.dtypes import cast, from_array, take_any_dtype


def _fold(flat: Flat, dims: Sequence[Dim] | None) -> Flat:
    """The same values, once each level that is missing from `dims` has merged into the next."""
    if dims is None:
        return flat
    batch_dims, ndim = flat.batch_dims, flat.ndim
    kept = [resolve_dim(dim, ndim, flat.names) for dim in ([dims] if isinstance(dims, (int, str)) else dims)]
    if not kept or kept != sorted(set(kept)) or kept[-1] != ndim - 1:
        raise ValueError(f"dims must list levels in order and end with the last, {ndim - 1}; found {dims}")
    if len(kept) == 1:  # All values are a single row.
        return Flat(flat.values, [flat.levels[0].new_full((), flat.values.shape[0])])
    while kept[:batch_dims] != list(range(batch_dims)) and batch_dims > 1:
        batch_dims -= 1
    lowered = flat.lowered(batch_dims)
    levels, offsets = lowered.levels, lowered.offsets  # `levels[k]` counts the items of level `batch_dims + k`.
    cuts = [dim - batch_dims + 1 for dim in kept[batch_dims - 1 :]]
    return Flat(flat.values, [merged(levels[a:b], offsets[a:b]) for a, b in itertools.pairwise(cuts)])


class Folding(Storage):
    __slots__ = ()

    @classmethod
    def from_padded(
        cls, padded: Tensor, mask: Tensor, *, batch_dims: int | None = None, names: Sequence[str | None] | None = None
    ) -> Self:
        """The places of `padded` where `mask` is True, or 1. The dimensions that the mask lacks are features.

        Args:
            padded: A tensor whose shape starts with the mask's.
            mask: True at real data, which may lie anywhere in a row.
            batch_dims: By default, all of the mask's dimensions but the last. With fewer, the others become levels,
                and a run that holds no True counts as padding.
            names: One name, or None, for each of the mask's dimensions.

        >>> kb.Ragged.from_padded(torch.tensor([[1, 2], [0, 3]]), torch.tensor([[1, 1], [0, 1]])).tolist()
        [[1, 2], [3]]
        """
        padded = torch.as_tensor(padded)
        mask = torch.as_tensor(mask, device=padded.device)
        if mask.ndim < 2 or padded.shape[: mask.ndim] != mask.shape:
            raise ValueError(
                f"expected a mask of 2 or more dimensions that {tuple(padded.shape)} starts with, found "
                f"{tuple(mask.shape)}; expand or reshape it"
            )
        batch_dims = mask.ndim - 1 if batch_dims is None else as_int(batch_dims)
        if not 0 < batch_dims < mask.ndim:
            raise ValueError(f"batch_dims is 1 to {mask.ndim - 1} for this mask, found {batch_dims}")
        try:
            real = cast(mask, torch.bool)
        except ValueError:
            raise ValueError("a mask holds only 0 and 1; to keep all that is not 0, pass mask != 0") from None
        values, levels = take_any_dtype(lambda t: t[real], padded), [real.sum(-1)]
        while levels[0].ndim > batch_dims:
            filled = levels[0] > 0
            levels = [filled.sum(-1), levels[0][filled], *levels[1:]]
        return cls._make(values, levels, as_names(names, mask.ndim))

    def padded(
        self,
        value: complex = 0,
        *,
        dims: Sequence[Dim] | None = None,
        side: Side = "right",
        length: Lengths = None,
        multiple_of: Lengths = None,
        max_elements: int = MAX_ELEMENTS,
    ) -> Tensor:
        """Pad into a tensor.

        Args:
            value: What to pad with. The dtype must be able to hold it.
            dims: The levels that keep an axis, which end with the innermost. The others merge into the next kept one.
            side: Where the padding goes.
            length: The size of the innermost level, or a tuple for the last few. It never truncates.
            multiple_of: Round the same levels up to a multiple of this.
            max_elements: Refuse a larger result.

        >>> docs = kb.Ragged([[[1, 2], [3]], [[4, 5, 6, 7]]], names=["doc", "line", "word"])
        >>> docs.padded(dims=("doc", "word"))
        tensor([[1, 2, 3, 0],
                [4, 5, 6, 7]])
        >>> docs.padded(dims=(1, 2)).shape, docs.padded().shape, docs.padded(multiple_of=8).shape
        (torch.Size([3, 4]), torch.Size([2, 2, 4]), torch.Size([2, 2, 8]))
        """
        flat = _fold(self._flat, dims)
        layout = layout_of(flat, side=side, length=length, multiple_of=multiple_of)
        return layout.scatter(flat.values, value, max_elements=max_elements)

    def mask(
        self,
        dims: Sequence[Dim] | None = None,
        side: Side = "right",
        *,
        length: Lengths = None,
        multiple_of: Lengths = None,
        max_elements: int = MAX_ELEMENTS,
    ) -> Tensor:
        """True where `padded` with the same arguments has real data.

        >>> kb.Ragged([[1, 2], [3]]).mask(side="left")
        tensor([[ True,  True],
                [False,  True]])
        """
        layout = layout_of(_fold(self._flat, dims), side=side, length=length, multiple_of=multiple_of)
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
        levels = _fold(flat, dims).levels
        size = levels[0].shape
        widths = padded.shape[len(size) : len(size) + len(levels)]
        message = "the tensor is not laid out like padded(dims=dims); pass the dims that made it"
        if padded.shape[: len(size)] != size or len(widths) != len(levels):
            expected = layout_of(Flat(flat.values, levels), side=side).shape
            raise ValueError(f"expected a shape like {tuple(expected)}, found {tuple(padded.shape)}: {message}")
        for level, width in zip(levels, widths):
            require((level <= width).all(), message)
        layout = Layout([level.to(padded.device) for level in levels], side, widths)
        return self.with_values(layout.gather(padded, flat.values.shape[0]))
