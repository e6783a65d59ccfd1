"""Split an index into a `Ragged` by the dims that it reaches, and apply the part that goes inside the rows."""

from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from keyedbatch._ragged.cuts import picked, sliced, unsqueezed
from keyedbatch._ragged.flat import Flat
from keyedbatch._rules.dims import as_int
from keyedbatch._rules.indices import consumed, convert, makes_views, resolve_index


class Index(NamedTuple):
    """The items of an index for the batch dimensions, the levels and the features. Each may be empty."""

    rows: tuple[Any, ...]
    levels: tuple[Any, ...]
    features: tuple[Any, ...]


def _is_full(item: Any) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def _trimmed(items: list[Any]) -> tuple[Any, ...]:
    while items and _is_full(items[-1]):
        items = items[:-1]
    return tuple(items)


def split_index(index: Any, flat: Flat) -> Index:
    items = [convert(item) for item in (index if isinstance(index, tuple) else (index,))]
    free = flat.rank - sum([consumed(item) for item in items])
    if free < 0:
        raise IndexError(f"too many indices for a Ragged {flat.describe()}: found {flat.rank - free}")
    if sum([isinstance(item, EllipsisType) for item in items]) > 1:
        raise IndexError("an index can hold only one '...'")
    parts: tuple[list[Any], list[Any], list[Any]] = [], [], []
    dim, batch_dims, ndim = 0, flat.batch_dims, flat.ndim
    for given in items:
        for item in [slice(None)] * free if isinstance(given, EllipsisType) else [given]:
            # A new dim just before the levels is a batch dimension, and one just after them is a feature.
            in_batch = dim + consumed(item) <= batch_dims
            parts[0 if in_batch else 1 if dim < ndim else 2].append(item)
            dim += consumed(item)
    rows, levels, features = parts
    if not makes_views(tuple(rows)) and not makes_views(tuple(features)):
        raise IndexError("a Ragged cannot pair a tensor index of rows with one of features; index it in two steps")
    return Index(_trimmed(rows), _trimmed(levels), _trimmed(features))


def inside_features(values: Tensor, leading: int, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """The index that applies `items` after the first `leading` dimensions of `values`."""
    resolved, origin = resolve_index((*[slice(None)] * leading, *items), values.shape)
    if leading and origin[0] != 0:
        raise IndexError("tensor indices that a slice separates would move before the rows; index in two steps")
    return resolved


def cut(flat: Flat, items: tuple[Any, ...]) -> Flat | Tensor:
    """Apply an item to each level in turn, from the outermost."""
    depth = 0
    for item in items:
        if item is None:
            flat, depth = unsqueezed(flat, flat.batch_dims + depth), depth + 1 if depth else 0
        elif isinstance(item, slice):
            flat, depth = flat if _is_full(item) else sliced(flat, depth, item), depth + 1
        elif makes_views(item):
            result = picked(flat, depth, as_int(item))
            if isinstance(result, Tensor):  # It was the last level, so this was the last item.
                return result
            flat = result
        else:
            raise IndexError(
                "across rows, a ragged level takes an int or a slice. For a position per row use narrow(), and to "
                "filter use a Ragged mask"
            )
    return flat


def is_integer(item: Any) -> bool:
    return isinstance(item, (int, np.integer)) and not isinstance(item, bool)
