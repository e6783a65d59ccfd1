"""Pad nested lists of numbers, tensors or arrays into one tensor."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from keyedbatch._private import is_eager
from keyedbatch._ragged.masks import (
    MAX_ELEMENTS,
    Side,
    check_side,
    host_mask,
    lengths_array,
    mask_of,
    spread_over,
    too_large,
)
from keyedbatch._ragged.parse import Nest
from keyedbatch._rules.dims import as_int
from keyedbatch._rules.dtypes import cast, fill_value
from keyedbatch._transfer import beside

Lengths: TypeAlias = int | Sequence[int | None] | None

# Up to this many elements a row, scattering through a mask beats copying row by row.
_SHORT_ROW = 256


@overload
def pad(
    nested: Any,
    value: complex = 0,
    *,
    side: Side = "right",
    length: Lengths = None,
    multiple_of: Lengths = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    return_mask: Literal[False] = False,
    ragged_dims: int = 1,
    max_elements: int = MAX_ELEMENTS,
) -> Tensor: ...
@overload
def pad(
    nested: Any,
    value: complex = 0,
    *,
    side: Side = "right",
    length: Lengths = None,
    multiple_of: Lengths = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    return_mask: Literal[True],
    ragged_dims: int = 1,
    max_elements: int = MAX_ELEMENTS,
) -> tuple[Tensor, Tensor]: ...
def pad(
    nested: Any,
    value: complex = 0,
    *,
    side: Side = "right",
    length: Lengths = None,
    multiple_of: Lengths = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    return_mask: bool = False,
    ragged_dims: int = 1,
    max_elements: int = MAX_ELEMENTS,
) -> Tensor | tuple[Tensor, Tensor]:
    """Pad every dimension of nested lists to its longest.

    Args:
        nested: Lists or tuples of any depth, whose innermost items are numbers, tensors or arrays.
        value: What to pad with. The result's dtype must be able to hold it.
        side: Where the padding goes, in every dimension.
        length: The size of the last dimension that the mask covers, or a tuple for the last few. It never truncates.
        multiple_of: Round the same dimensions up to a multiple of this.
        dtype: By default, promoted over all values.
        device: By default, that of the tensors.
        return_mask: Also return a mask that is True at real data.
        ragged_dims: How many dimensions of the innermost tensors the mask covers, after the list levels.
        max_elements: Refuse a larger result.

    >>> kb.pad([[1, 2, 3], [4]], -1)
    tensor([[ 1,  2,  3],
            [ 4, -1, -1]])
    >>> images, mask = kb.pad([torch.ones(4, 6, 3), torch.ones(5, 2, 3)], ragged_dims=2, return_mask=True)
    >>> images.shape, mask.shape
    (torch.Size([2, 5, 6, 3]), torch.Size([2, 5, 6]))
    """
    if type(nested) is not list and _has_no_rows(nested):
        # Without rows to look at, only the array knows its rank and dtype. So pad one blank row, and drop it.
        blank = torch.as_tensor(nested).new_zeros(1, *nested.shape[1:])
        both = pad_nest(Nest(blank), value, side, length, multiple_of, dtype, True, ragged_dims, max_elements)
        empty = [tensor[:0].to(device or tensor.device) for tensor in both if tensor is not None]
        return (empty[0], empty[1]) if return_mask else empty[0]
    nest = Nest(nested, max_elements=max_elements)
    padded, mask = pad_nest(nest, value, side, length, multiple_of, dtype, return_mask, ragged_dims, max_elements)
    if device is not None:
        padded = padded.to(device)
    return padded if mask is None else (padded, beside(mask, padded))


def _has_no_rows(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or (isinstance(value, Tensor) and not value.is_nested)
    return is_array and value.shape[:1] == (0,)


def pad_nest(
    nest: Nest,
    value: Any,
    side: Side,
    length: Lengths,
    multiple_of: Lengths,
    dtype: torch.dtype | None,
    with_mask: bool,
    ragged_dims: int = 1,
    max_elements: int = MAX_ELEMENTS,
) -> tuple[Tensor, Tensor | None]:
    check_side(side)
    if ragged_dims < 0:
        raise ValueError(f"ragged_dims cannot be negative, found {ragged_dims}")
    shape, covered = nest.widths, len(nest.widths)
    sizes: list[tuple[int, ...]] = []  # For each dimension of the tensors, their sizes in it.
    if nest.tensors is not None:
        shapes = nest.shapes()
        sizes = list(zip(*shapes))
        shape = shape + list(map(max, sizes))
        covered += min(ragged_dims, len(sizes))
        if (with_mask or length is not None or multiple_of is not None) and any(
            min(size) != max(size) for size in sizes[ragged_dims:]
        ):
            remedy = (
                f"masks, length= and multiple_of= reach their first {ragged_dims} dimensions, so raise ragged_dims="
            )
            raise nest.different(shapes, "a later dimension varies", remedy, key=lambda shape: shape[ragged_dims:])
    if length is not None or multiple_of is not None:
        shape = grow(shape, covered, int(nest.of_samples), length, multiple_of)
    if shape is not nest.widths and math.prod(shape) > max_elements:
        raise too_large(shape, max_elements)
    if nest.tensors is None:
        return _pad_numbers(nest, shape, value, side, dtype, with_mask)

    tensors = nest.promoted_tensors(dtype)
    levels = len(nest.lengths)
    like, item_shape = tensors[0], shape[levels:]
    value = fill_value(value, like.dtype)
    if sizes and all(size.count(n) == len(size) for size, n in zip(sizes[1:], item_shape[1:])):
        lengths = _arrange(list(sizes[0]), nest.lengths, shape, 0, side)
        padded = _pad_sequences(tensors, lengths, item_shape, value, side)
    elif sizes and is_eager() and all([type(t) is Tensor and t.is_cpu and not t.requires_grad for t in tensors]):
        padded = _pad_in_place(_arrange(tensors, nest.lengths, shape, None, side), like, item_shape, value, side)
    else:  # The backward pass of a write into a large tensor costs all of that tensor.
        blocks = [_pad_block(tensor, item_shape, value, side) for tensor in tensors]
        blank = like.new_full((), value).expand(item_shape)
        padded = torch.stack(_arrange(blocks, nest.lengths, shape, blank, side))
    if not with_mask:
        return padded.view(shape), None
    mask = None
    for size, width in zip(sizes[:ragged_dims] or [(1,) * len(tensors)], shape[levels:covered] or [1]):
        along = mask_of(_arrange(list(size), nest.lengths, shape, 0, side), width, side)
        mask = along if mask is None else (mask.unsqueeze(2) & along.unsqueeze(1)).flatten(1)
    return padded.view(shape), None if mask is None else mask.view(shape[:covered])


def grow(shape: list[int], covered: int, fixed: int, length: Lengths, multiple_of: Lengths) -> list[int]:
    """Apply `length` and `multiple_of` to the last of the `covered` dimensions, sparing the first `fixed`."""
    shape = list(shape)
    for name, option in ("length", length), ("multiple_of", multiple_of):
        targets = list(option) if isinstance(option, Sequence) else [option]
        if isinstance(option, Sequence) and len(targets) > covered - fixed:
            remedy = "; for tensors, ragged_dims= says how many those are"
            raise ValueError(f"{name}={option} has more entries than the {covered - fixed} padded dimensions{remedy}")
        for dim, target in enumerate(targets, covered - len(targets)):
            if target is None or dim < fixed:
                continue
            target = as_int(target)
            if name == "length" and target < shape[dim]:
                raise ValueError(f"length={target} is below the longest, {shape[dim]}; truncate the data first")
            if name == "multiple_of" and target < 1:
                raise ValueError(f"multiple_of must be positive, found {target}")
            shape[dim] = target if name == "length" else -(-shape[dim] // target) * target
    return shape


def _arrange(items: list[Any], lengths: list[list[int]], shape: list[int], blank: Any, side: Side) -> list[Any]:
    """Insert `blank` among the items of the last of `lengths` wherever a list above them is short."""
    unit = 1
    for level in range(len(lengths) - 1, -1, -1):
        width = shape[level]
        if lengths[level].count(width) != len(lengths[level]):
            arranged: list[Any] = []
            start = 0
            for count in lengths[level]:
                real, gap = items[start : start + count * unit], [blank] * ((width - count) * unit)
                arranged += real + gap if side == "right" else gap + real
                start += count * unit
            items = arranged
        unit *= width
    return items


def _pad_numbers(
    nest: Nest, shape: list[int], value: Any, side: Side, dtype: torch.dtype | None, with_mask: bool
) -> tuple[Tensor, Tensor | None]:
    zeros = type(value) is int and value == 0
    whole_rows = len(shape) == 1 or (
        len(shape) == 2 and shape[0] == nest.widths[0] and (shape[0] < 32 or shape[1] > 24)
    )
    plain = nest.plain_numbers(dtype, shape[-1] if whole_rows else None, side)
    mask = None
    if plain is None or with_mask or not (zeros and whole_rows):
        mask = host_mask([np.array(nest.widths[0]), *map(lengths_array, nest.lengths[1:])], shape, side)
    if plain is None:
        values = nest.numbers(dtype)
        real = beside(torch.from_numpy(mask), values)
        return spread_over(real, values, fill_value(value, values.dtype)), real if with_mask else None
    if whole_rows:
        array = plain.reshape(shape)
    else:
        array = np.zeros(shape, plain.dtype)
        array[mask] = plain
    padded = torch.from_numpy(array) if dtype is None else cast(torch.from_numpy(array), dtype)
    if not zeros:
        padded = torch.where(torch.from_numpy(mask), padded, padded.new_full((), fill_value(value, padded.dtype)))
    return padded, torch.from_numpy(mask) if with_mask else None


def _pad_sequences(tensors: list[Tensor], lengths: list[int], shape: list[int], value: Any, side: Side) -> Tensor:
    """Pad tensors that differ in their first dimension only. `lengths` also has a 0 for each blank row."""
    like, width = tensors[0], shape[0]
    if len(shape) == 1 and width <= _SHORT_ROW and len(lengths) > 2:
        mask = beside(mask_of(lengths, width, side), like)
        return spread_over(mask, torch.cat(tensors), value)
    # One `cat` of the tensors and their gaps writes each element once.
    filler = like.new_full((width - min(lengths), *shape[1:]), value)
    gaps = {length: filler[: width - length] for length in set(lengths) if length < width}
    real = iter([tensor for tensor in tensors if tensor.shape[0]] if 0 in gaps else tensors)
    parts = []
    for length in lengths:
        if length < width and side == "left":
            parts.append(gaps[length])
        if length:
            parts.append(next(real))
        if length < width and side == "right":
            parts.append(gaps[length])
    return torch.cat(parts or [filler])


def _pad_in_place(slots: list[Tensor | None], like: Tensor, shape: list[int], value: Any, side: Side) -> Tensor:
    """Copy each tensor once, into its corner of the result. `slots` has None for each blank one."""
    padded = like.new_full((len(slots), *shape), value)
    step, *strides = padded.stride()
    for slot, tensor in enumerate(slots):
        if tensor is not None:  # `as_strided` takes a third of the time of an index.
            own = tensor.shape
            gaps = sum([(full - n) * stride for full, n, stride in zip(shape, own, strides)]) if side == "left" else 0
            padded.as_strided(own, strides, slot * step + gaps).copy_(tensor)
    return padded


def _pad_block(tensor: Tensor, shape: list[int], value: Any, side: Side) -> Tensor:
    if list(tensor.shape) == shape:
        return tensor
    block = tensor.new_full(shape, value)
    corner = [slice(n) if side == "right" else slice(full - n, full) for n, full in zip(tensor.shape, shape)]
    block[tuple(corner)] = tensor
    return block
