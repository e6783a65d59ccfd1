"""Operations on containers that give a rectangle with a mask: padded leaves, padded runs of rows, and windows."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._columns import rows as column_rows
from keyedbatch._columns.nesting import items_of
from keyedbatch._core.engine import map_rows
from keyedbatch._core.node import SHAPED, Node, first_device, holder, leaves_of
from keyedbatch._core.pairs import describe, zip_rows
from keyedbatch._core.structure import copy_nodes, put
from keyedbatch._core.take import Copies, row_taker
from keyedbatch._ops.cast import Cast
from keyedbatch._ops.index import Index
from keyedbatch._private import is_readable, require
from keyedbatch._ragged.layout import Layout, check_length, layout_of
from keyedbatch._ragged.levels import longest
from keyedbatch._ragged.masks import MAX_ELEMENTS, Side
from keyedbatch._ragged.pad import Lengths
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._ragged.runs import put_values, take_values
from keyedbatch._rules.by_key import ByKey, check_used, mask_path
from keyedbatch._rules.dims import as_int
from keyedbatch._rules.errors import locate
from keyedbatch._rules.indices import as_lengths, row_numbers
from keyedbatch._rules.integers import as_integers
from keyedbatch._rules.keys import Key, as_path
from keyedbatch._rules.windows import Reader, read_anchors, read_offsets, window_rows
from keyedbatch._transfer import beside, move_all


class Padding(Index, Cast):
    __slots__ = ()

    def padded(
        self,
        pad: complex | Mapping[Any, complex] = 0,
        *,
        masks: Mapping[Any, Key] | None = None,
        side: Side | Mapping[Any, Side] = "right",
        length: Lengths | Mapping[Any, Lengths] = None,
        multiple_of: Lengths | Mapping[Any, Lengths] = None,
        max_elements: int = MAX_ELEMENTS,
    ) -> Self:
        """A container with padded tensors in the place of the `Ragged` leaves. It shares the other leaves.

        Args:
            pad: The padding value, or a mapping from keys, paths and subtrees to values, in which `...` stands for
                the other keys. A leaf that the mapping does not reach stays a `Ragged`. As in `collate`, True is 0.
            masks: For padded keys, the new key or path for a mask that is True at real data.
            side: Where the padding goes, for all keys or as a mapping by key.
            length: The size to pad to, for all keys or as a mapping by key. It never truncates.
            multiple_of: As in `Ragged.padded`, for all keys or as a mapping by key.
            max_elements: Refuse a larger padded leaf.

        >>> b = BatchedDict(ids=kb.Ragged([[5, 6], [7]]), labels=kb.Ragged([[1, 0], [1]]))
        >>> b.padded({...: 0, "labels": -100}, masks={"ids": "mask"}).tolist()[1]
        {'ids': [7, 0], 'labels': [1, -100], 'mask': [True, False]}
        """
        if masks is not None and not isinstance(masks, (dict, Mapping)):
            raise ValueError(f"masks= maps padded keys to new keys, as in {{'ids': 'mask'}}; found {masks!r}")
        values: ByKey[complex | None] = ByKey(0 if pad is True else pad, None)
        sides: ByKey[Side] = ByKey(side, "right")
        lengths: ByKey[Lengths] = ByKey(length, None)
        multiples: ByKey[Lengths] = ByKey(multiple_of, None)
        mask_keys: ByKey[Any] = ByKey(masks or {}, None)
        result, made = copy_nodes(self), []
        for path, leaf in [item for item in leaves_of(self) if isinstance(item[1], Ragged)]:
            value, mask_at, flat = values.get(path), mask_path(mask_keys, path), leaf._flat
            try:
                if value is None:
                    if mask_at is not None:
                        raise ValueError("a mask needs a padded key; give this key a value in pad, as in {...: 0}")
                    continue
                layout = layout_of(
                    flat, side=sides.get(path), length=lengths.get(path), multiple_of=multiples.get(path)
                )
                put(holder(result, path), path[-1], layout.scatter(flat.values, value, max_elements=max_elements))
            except Exception as error:
                raise locate(error, *path) from error.__cause__
            if mask_at is not None:
                made.append((mask_at, layout.mask()))
        check_used([values, sides, lengths, multiples, mask_keys], "the Ragged leaves that are padded")
        for path, mask in made:
            if path in result:
                raise locate(ValueError("this key is taken; choose another for the mask"), *path)
            result._set(path if len(path) > 1 else path[0], mask)
        return result

    def pad_runs(self, lengths: Sequence[int] | Tensor, *, length: int | None = None) -> tuple[Self, Tensor]:
        """Cut the first dimension into runs of these lengths, such as episodes, and pad each to the longest.

        Tensors are padded with zeros, columns with None, and `Ragged` leaves with empty rows. The mask has shape
        `(runs, longest)`, and `padded[mask] == self`. With `length`, which no run may exceed, they are padded to that.

        >>> padded, mask = BatchedDict(x=[1, 2, 3], id=["a", "b", "c"]).pad_runs([2, 1])
        >>> padded["x"].tolist(), padded["id"], mask.tolist()
        ([[1, 2], [3, 0]], [['a', 'b'], ['c', None]], [[True, True], [True, False]])
        """
        rows, *rest = self.batch_size[self._dim(0) :]
        counts = _run_lengths(lengths, rows)
        layout = Layout([as_integers(counts)], "right", [longest(counts) if length is None else _width(counts, length)])
        places, device = Copies([layout.places(1, rows)]), first_device(self) or counts.device

        def spread(pair: Sequence[Tensor]) -> Tensor:
            real, blank = pair
            result = blank.expand(math.prod(layout.shape), *real.shape[1:]).clone(memory_format=torch.contiguous_format)
            put_values(result, places.beside(real)[0], real)
            return result

        def cut(tensor: Tensor) -> Tensor:
            return tensor.view(*layout.shape, *tensor.shape[1:])

        rows_and_blanks = zip_rows([self, self.new_zeros(1, *rest)], spread)
        return map_rows(rows_and_blanks, cut, shift=1, origin=(None, 0)), move_all([layout.mask()], device)[0]

    def windows(
        self, anchors: Any, offsets: Sequence[int] | Tensor, *, within: Key | None = None
    ) -> tuple[Self, Tensor]:
        """The rows `anchors[:, None] + offsets` of the first dimension, and a mask of the result's batch size.

        A row is False in the mask if it lies beyond the ends, or if its value at the key `within` differs from its
        anchor's. In its place stands the window's next good row towards the anchor. Further batch dimensions, such as
        environments, each get their own mask.

        Args:
            anchors: Row numbers, in a list, array or tensor of any shape. Negative ones count from the end.
            offsets: Ascending integers that include 0.
            within: The key of a tensor or a column, such as an episode's number.

        >>> b = BatchedDict(t=torch.arange(5), episode=[0, 0, 0, 1, 1])
        >>> steps, mask = b.windows([1, 3], range(-1, 3), within="episode")
        >>> steps["t"].tolist(), mask.tolist()
        ([[0, 1, 2, 2], [3, 3, 4, 4]], [[True, True, True, False], [False, True, True, False]])
        """
        length, *rest = self.batch_size[self._dim(0) :]
        reader = None if within is None else _reader(self, within)
        if not rest:
            rows, mask = window_rows(anchors, offsets, length, within=reader, device=first_device(self))
            general = partial(self._indexer, (rows,))
            take = row_taker(rows, 1, general) if is_readable(rows) else general()
            return map_rows(self, take, shift=rows.ndim - 1, origin=(None,) * rows.ndim, device=rows.device), mask
        # With all batch dimensions counted as one, a step along the first passes `stride` rows.
        stride, centres = max(math.prod(rest), 1), read_anchors(anchors, length)
        flat = centres.reshape((*centres.shape, *[1] * len(rest))) * stride + row_numbers(
            tuple(rest), device=centres.device
        )
        steps = [step * stride for step in read_offsets(offsets)]
        rows, mask = window_rows(flat, steps, length * stride, within=reader, device=first_device(self))
        index = _coordinates(rows.movedim(-1, centres.ndim), self.batch_size)
        origin = (*[None] * (centres.ndim + 1), *range(1, self._ndim))
        steps_taken = map_rows(self, self._indexer(index), shift=centres.ndim, origin=origin, device=rows.device)
        return steps_taken, mask.movedim(-1, centres.ndim)


def _run_lengths(lengths: Any, rows: int) -> Tensor:
    try:
        counts = as_lengths(lengths)
    except IndexError:
        raise ValueError(f"lengths are a sequence of integers, found {lengths!r:.80}") from None
    if counts.ndim != 1 or counts.dtype is torch.bool:
        raise ValueError(f"lengths are a flat sequence of integers, found {counts.dtype} {tuple(counts.shape)}")
    message = "lengths must not be negative, and must sum to the size of the first dimension"
    found = "" if torch.compiler.is_compiling() else f", {rows}"
    require((counts.sum() == rows) & (counts >= 0).all(), f"{message}{found}; count an unfinished last run too")
    return counts


def _width(counts: Tensor, length: int) -> int:
    check_length(length)
    width = as_int(length)
    require((counts <= width).all(), "length= is below the longest run; cut the long ones into several")
    return width


def _coordinates(rows: Tensor, size: Sequence[int]) -> tuple[Tensor, ...]:
    """The index of these flat row numbers."""
    coordinates = []
    for length in reversed(size[1:]):
        coordinates.append(rows % length)
        rows = rows // length
    return (rows, *reversed(coordinates))


def _reader(node: Node, key: Key) -> Reader:
    path, size = as_path(key), node.batch_size
    leaf = dict.__getitem__(holder(node, path), path[-1])
    if isinstance(leaf, Tensor) and len(size) == 1:
        return lambda rows: take_values(leaf, beside(rows, leaf))
    if isinstance(leaf, Tensor):
        return lambda rows: leaf[_coordinates(beside(rows, leaf), size)]
    if isinstance(leaf, SHAPED) or not isinstance(leaf, list):
        raise locate(ValueError(f"within= names a tensor or a column, found {describe(leaf)}"), *path)
    return lambda rows: items_of(column_rows.take(leaf, size, rows), rows.shape)
