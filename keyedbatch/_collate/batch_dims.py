"""Make further dimensions of collated samples, such as time, batch dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from keyedbatch._collate.options import Options
from keyedbatch._columns import nesting
from keyedbatch._core.fitting import regroup
from keyedbatch._core.node import Node, holder, leaves_of
from keyedbatch._core.values import size_of_rank
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.levels import longest
from keyedbatch._ragged.masks import Side, length_mask
from keyedbatch._ragged.parse import flatten
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.protocols import SEQUENCES, unwrap
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.errors import locate, show
from keyedbatch._rules.keys import Path


def check_aligned(node: Node, groups: dict[Path, Sequence[Any]], options: Options) -> None:
    """Refuse padding that would put the items of one step at different places.

    `groups` has the samples' values for the leaves that may have lost their lengths to padding.
    """
    depth, sides = options.batch_dims - 1, {}
    tensors: dict[Path, list[Any]] = {}
    others: dict[Path, list[Any]] = {}
    for path, leaf in leaves_of(node):
        if not isinstance(leaf, (Tensor, Ragged, list)):
            continue
        steps = [_steps(value, depth) for value in (leaf if isinstance(leaf, list) else groups.get(path, leaf))]
        if steps.count(None) == len(steps):
            continue
        (tensors if isinstance(leaf, Tensor) else others)[path] = steps
        if not isinstance(leaf, Tensor) or options.rule(path).pad is not None:
            sides[options.side.get(path)] = path
    if len(sides) > 1:
        raise ValueError(
            f"key {show(sides['left'])} is padded on the left and key {show(sides['right'])} on the right, so their "
            "rows would not line up under batch_dims; give side= one value for all keys"
        )
    models = tensors or dict(list(others.items())[:1])
    for path, steps in others.items():
        if not any(_agree(steps, model) for model in models.values()):
            name, model = next(iter(models.items()))
            number = list(map(_agree, steps, model)).index(False)
            error = ValueError(
                f"sample {number} has length {steps[number]} here, but {model[number]} under {show(name)}; "
                "give it an item for each row, or use fewer batch_dims"
            )
            raise locate(error, *path)


def _steps(value: Any, depth: int) -> Any:
    """The length of a sequence, or for a greater `depth` a list of those of its items. None for a single value."""
    value = unwrap(value)
    if not (isinstance(value, SEQUENCES) or (isinstance(value, (Tensor, np.ndarray, Ragged)) and value.ndim)):
        return None
    return len(value) if depth == 1 else [_steps(item, depth - 1) for item in value]


def _agree(a: Any, b: Any) -> bool:
    """A single value is repeated, so it suits any length."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_agree, a, b))
    return a is None or b is None or a == b


def with_batch_dims(node: Node, options: Options) -> Node:
    """If any key is padded, columns are padded to match with `None`, and `Ragged` leaves with empty rows."""
    leaves = dict(leaves_of(node))
    is_padded = bool(options.pad.entries)
    size = _size(node, leaves, options.batch_dims)
    for path, leaf in leaves.items():
        side = options.side.get(path) if is_padded else None
        if isinstance(leaf, list):
            dict.__setitem__(holder(node, path), path[-1], _spread(leaf, size, side))
        elif isinstance(leaf, Ragged) and side is not None:
            dict.__setitem__(holder(node, path), path[-1], _with_empty_rows(leaf._flat, size, side))
    return regroup(node, size)


def _size(node: Node, leaves: dict[Path, Any], ndim: int) -> Shape:
    """Tensors decide, since `length` or `multiple_of` may have made them longer than any sample."""
    for leaf in leaves.values():
        if isinstance(leaf, Tensor) and leaf.ndim >= ndim:
            return leaf.shape[:ndim]
    shapes = [_longest(leaf, ndim) for leaf in leaves.values() if isinstance(leaf, (list, Ragged))]
    full = [shape for shape in shapes if len(shape) == ndim]
    return tuple(map(max, zip(*full))) if full else size_of_rank(node, ndim)


def _longest(leaf: list[Any] | Ragged, ndim: int) -> list[int]:
    if isinstance(leaf, Ragged):
        levels = leaf._flat.lowered(0).levels[:ndim]
        return [longest(level) for level in levels]
    shape: list[int] = []
    rows: list[Any] = [leaf]
    while rows and len(shape) < ndim:
        shape.append(max(map(len, rows)))
        rows = [item for item in flatten(rows) if isinstance(item, (list, tuple))]
    return shape


def _spread(value: Any, size: Shape, side: Side | None) -> Any:
    """Lists nested to `size`. What is not a list is one value for the rest of its sample, and is repeated."""
    if not size:
        return value
    if not isinstance(value, (list, tuple)):
        return nesting.nest(nesting.items_of(value, size), size)
    gap = [] if side is None else [None] * (size[0] - len(value))
    return [_spread(item, size[1:], side) for item in ([*gap, *value] if side == "left" else [*value, *gap])]


def _with_empty_rows(flat: Flat, size: Shape, side: Side) -> Ragged:
    """What does not fit `size` is left for `regroup` to refuse."""
    levels = flat.levels
    for width in size[flat.batch_dims :]:
        if len(levels) == 1 or (levels[0] > width).any():
            break
        real = length_mask(levels[0], width, side)
        levels = (levels[1].new_zeros(real.shape).masked_scatter_(real, levels[1]), *levels[2:])
    return Ragged._make(flat.values, levels, flat.names)
