"""From nested lists, tensors or arrays to values and lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.masks import lengths_tensor
from keyedbatch._ragged.parse import Nest
from keyedbatch._reading.protocols import unwrap
from keyedbatch._reading.runs import Runs
from keyedbatch._rules.dims import as_names
from keyedbatch._rules.dtypes import cast
from keyedbatch._transfer import beside


def read_nested(
    nested: Any, *, names: Sequence[str | None] | None = None, dtype: torch.dtype | None = None, device: Device = None
) -> Flat:
    """What `Ragged(nested)` holds."""
    source = nested if isinstance(nested, Nest) else unwrap(nested)
    if isinstance(source, Runs):
        values, levels = source.values if dtype is None else cast(source.values, dtype), source.levels
    else:
        values, levels = _read_nest(source if isinstance(source, Nest) else Nest(source), dtype, len(names or ()))
    if device is not None:
        values = values.to(device)
    return Flat(values, [beside(level, values) for level in levels], as_names(names, len(levels) + 1))


def _read_nest(nest: Nest, dtype: torch.dtype | None, named_levels: int) -> tuple[Tensor, Sequence[Tensor]]:
    lengths = nest.lengths[1:]
    if nest.tensors is None:
        values = nest.numbers(dtype)
        if nest.widths[-1] == 0:  # Lists that hold nothing cannot show how deep they are, but names can.
            lengths += [[]] * (max(named_levels, 2) - len(nest.lengths))
    elif nest.tensors[0].ndim == 0:
        values = torch.stack(nest.promoted_tensors(dtype))
    else:
        shapes = nest.shapes()
        if len(shapes[0]) > 1 and len({shape[1:] for shape in shapes}) > 1:
            remedy = "a Ragged's tensors differ in their first dimension only, so use kb.pad"
            raise nest.different(shapes, "uneven features", remedy, key=lambda shape: shape[1:])
        lengths.append([shape[0] for shape in shapes])
        values = torch.cat(nest.promoted_tensors(dtype))
    if not lengths:
        raise ValueError("a Ragged needs a sequence in each row, found numbers; use a tensor")
    return values, [lengths_tensor(level) for level in lengths]


def read_rows(nested: Any, like: Flat, *, batch_dims: int, inner_dims: int) -> Flat:
    """Read lists or an array as rows with `batch_dims` batch dimensions, to be written among those of `like`.

    Each row stands for `inner_dims` further batch dimensions of `like`.
    """
    whole = read_nested([nested], dtype=like.values.dtype)
    values, levels = whole.values, whole.levels
    depth, features = len(like.levels) + batch_dims + inner_dims, like.values.shape[1:]
    if depth < len(levels) == depth + len(features) - values.ndim + 1:  # The innermost lists are features.
        if any([(level != size).any() for level, size in zip(levels[depth:], features)]):
            raise ValueError(f"expected innermost lists of shape {tuple(features)}, like the Ragged's features")
        values = values.view(levels[depth].shape[0], *features[: len(levels) - depth], *values.shape[1:])
        levels = levels[:depth]
    missing = 0 if values.shape[0] else depth - len(levels)  # Lists that hold nothing cannot show how deep they are.
    levels = (*levels, *[levels[0].new_zeros(0) for _ in range(missing)])
    rows = Flat(values, [levels[0][0], *levels[1:]])
    return rows.raised(tuple(Nest(nested).widths[:batch_dims])) if batch_dims else rows
