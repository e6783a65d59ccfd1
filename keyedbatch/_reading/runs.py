"""Uneven data on its way to becoming a `Ragged`."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Nestable:
    """Something, such as a `Ragged`, that can stand among nested lists."""

    __slots__ = ()

    def _as_lists(self) -> list[Any]:
        raise NotImplementedError


class Runs(Nestable):
    """Flat values, and the lengths that cut them at each level, from the outermost."""

    __slots__ = ("levels", "values")

    def __init__(self, values: Tensor, levels: Sequence[Tensor]) -> None:
        self.values, self.levels = values, levels

    def _as_lists(self) -> list[Any]:
        return cut_by(self.values, self.levels)


def cut_by(items: Any, levels: Sequence[Tensor]) -> list[Any]:
    """Anything sliceable as nested lists, by one or more flat levels of lengths."""
    for level in reversed(levels):
        ends = list(itertools.accumulate(level.tolist(), initial=0))
        items = [items[start:stop] for start, stop in itertools.pairwise(ends)]
    return items  # type: ignore[no-any-return]
