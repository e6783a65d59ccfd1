"""Copy chosen rows out of a leaf. On the CPU, whole rows of memory move far faster than torch's general indexing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from keyedbatch._core.engine import TensorFn
from keyedbatch._rules.dims import Shape


def flat_rows(coordinates: Sequence[Tensor], size: Shape) -> Tensor:
    """Flat row numbers for coordinates that are known to be in range. Any other would name a neighbour's row."""
    rows = coordinates[0]
    for coordinate, length in zip(coordinates[1:], size[1:]):
        rows = torch.add(coordinate, rows, alpha=length)
    return rows


def row_taker(rows: Tensor, ndim: int, otherwise: TensorFn) -> TensorFn:
    """A function that takes `rows` from a tensor's first `ndim` dimensions, counted as one.

    Leaves on other devices go to `otherwise`, as do those whose rows are scattered in memory.
    """
    shape = rows.shape
    if len(shape) == 1 and ndim == 1:
        return lambda t: (
            t.index_select(0, rows)
            if t.is_cpu and (t.is_contiguous() or t.ndim == 1 or t.stride(-1) == 1)
            else otherwise(t)
        )
    flat = rows.flatten()

    def take(t: Tensor) -> Tensor:
        if not (t.is_cpu and t.is_contiguous()):
            return otherwise(t)
        taken = (torch.flatten(t, 0, ndim - 1) if ndim > 1 else t).index_select(0, flat)
        return taken if len(shape) == 1 else torch.unflatten(taken, 0, shape)

    return take
