"""Take nested lists apart, one level at a time, and turn their numbers into a tensor."""

import bisect
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._ragged.masks import Side, too_large
from keyedbatch._rules.dtypes import NUMBERS, cast, check_dtype, from_array, is_numeric_array, promoted
from keyedbatch._rules.errors import MAX_DEPTH, NotNumbersError, too_deep

SEQUENCES = (list, tuple, range)
_SEQUENCE_TYPES = frozenset(SEQUENCES)
_TENSOR_TYPES = frozenset([Tensor])
_CODES = {torch.float32: "f", torch.float64: "d"}


class Nestable:
    """Something, such as a `Ragged`, that can stand among nested lists."""

    __slots__ = ()

    def _as_lists(self) -> list[Any]:
        raise NotImplementedError


class Nest:
    """Nested lists as their lengths, level by level, and their innermost parts.

    `lengths[0]` is `[len(nested)]`, and `lengths[k]` has one entry for each item that `lengths[k - 1]` counts. The
    innermost parts are either `rows`, the last level's lists, or `tensors`, the items of those lists.
    """

    __slots__ = ("lengths", "of_samples", "rows", "tensors", "widths")

    def __init__(self, nested: Any, *, of_samples: bool = False, max_elements: int | None = None) -> None:
        self.of_samples = of_samples
        self.tensors: list[Tensor] | None = None
        self.lengths: list[list[int]] = []
        self.widths: list[int] = []
        if type(nested) not in _SEQUENCE_TYPES:
            nested = _as_sequence(nested)
        rows: list[Any] = [nested]
        lengths, width = [len(nested)], len(nested)
        padded = 1
        above: set[int] = set()
        while True:
            self.rows = rows
            self.lengths.append(lengths)
            self.widths.append(width)
            padded *= width
            if max_elements is not None and padded > max_elements:
                raise too_large(self.widths, max_elements)
            if len(self.lengths) > MAX_DEPTH:
                raise too_deep()
            if width == 0:
                return
            first = (rows[0] or next(filter(None, rows)))[0]
            if type(first) is int or type(first) is float:
                return  # The usual case. `numbers` looks at the other items.
            if len(self.lengths) > 1:  # A list seen at two levels may contain itself, and then levels never end.
                above.add(id(nested))
                if not above.isdisjoint(map(id, filter(None, rows))):
                    check_nesting(nested)
                above.update(map(id, rows))
            items = flatten(rows)
            types = set(map(type, items))
            if types == _TENSOR_TYPES:
                self.tensors = items
                return
            if not types <= _SEQUENCE_TYPES:
                sequences = self._sort_out(items, types)
                if sequences is None:
                    return
                items = sequences
            rows, lengths = items, list(map(len, items))
            width = max(lengths)

    def _sort_out(self, items: list[Any], types: set[type]) -> list[Any] | None:
        """Return mixed items as the lists of a further level, or None if this is the last one."""
        if all(issubclass(kind, NUMBERS) for kind in types):
            return None
        for position, item in enumerate(items):
            if isinstance(item, np.ndarray) and item.dtype == object and item.ndim:
                items[position] = list(item)
            elif isinstance(item, Nestable):
                items[position] = item._as_lists()
            elif not (isinstance(item, (*SEQUENCES, *NUMBERS, Tensor)) or is_numeric_array(item)):
                raise NotNumbersError(f"{self.where(position)} is {item!r:.60}, expected a number, list or tensor")
        nested = [isinstance(item, SEQUENCES) or getattr(item, "ndim", 0) > 0 for item in items]
        if any(nested) and not all(nested):
            raise ValueError(
                f"mixed depths: {self.where(nested.index(False))} is a number, but {self.where(nested.index(True))} "
                "is a sequence; nest every number equally deep"
            )
        lists = [item for item in items if isinstance(item, SEQUENCES)]
        if len(lists) == len(items) or any(lists):
            return [item if isinstance(item, SEQUENCES) else list(item) for item in items]
        tensors: list[Any] = [item if isinstance(item, (Tensor, *SEQUENCES)) else _as_tensor(item) for item in items]
        like = next(item for item in tensors if isinstance(item, Tensor))
        if any(type(item) is float for item in items) and promoted(t.dtype for t in tensors) is torch.float64:
            tensors = [torch.tensor(a, dtype=torch.float64) if type(a) is float else b for a, b in zip(items, tensors)]
        self.tensors = [like.detach()[:0] if isinstance(item, SEQUENCES) else item for item in tensors]
        return None

    def where(self, position: int, level: int = -1) -> str:
        """Name the `position`-th of all the items that `lengths[level]` counts."""
        path: list[int] = []
        for lengths in reversed(self.lengths[: level % len(self.lengths) + 1]):
            ends = list(itertools.accumulate(lengths))
            parent = bisect.bisect_right(ends, position)
            path.insert(0, position - ends[parent] + lengths[parent])
            position = parent
        item = "".join(f"[{i}]" for i in path[self.of_samples :])
        return f"sample {path[0]}{item and ', item '}{item}" if self.of_samples else f"item {item}"

    def numbers(self, dtype: torch.dtype | None) -> Tensor:
        """The numbers in the innermost lists, in one flat tensor."""
        plain = self.plain_numbers(dtype)
        if plain is None:
            return self._mixed_numbers(dtype) if self.widths[-1] else torch.zeros(0, dtype=dtype)
        return torch.from_numpy(plain) if dtype is None else cast(torch.from_numpy(plain), dtype)

    def plain_numbers(self, dtype: torch.dtype | None, width: int | None = None, side: Side = "right") -> Any:
        """The same as an array, if all are plain ints and floats, or else None. `width` pads each row with 0."""
        check_dtype(dtype)
        if self.widths[-1] == 0:
            return None
        rows = self.rows
        first = type((rows[0] or next(filter(None, rows)))[0])
        if width is None and len(rows) > 1 and self.widths[-1] < 64:  # Short rows are quicker joined, a few at a time.
            rows = [flatten(rows[start : start + 256]) for start in range(0, len(rows), 256)]
        if first is int:
            try:
                return _pack(rows, "q", width, side)
            except (struct.error, TypeError):
                pass
        target = dtype or torch.get_default_dtype()
        if (first is int or first is float) and target.is_floating_point and (dtype or target in _CODES):
            try:
                values = _pack(rows, _CODES.get(target, "d"), width, side)
                # `struct` takes whatever has `__float__`. A sum is a plain float only if its terms are plain.
                if (dtype is not None and first is float) or type(sum(map(sum, rows))) is float:
                    return values
            except (struct.error, TypeError, OverflowError, RuntimeError, ValueError):
                pass
        return None

    def _mixed_numbers(self, dtype: torch.dtype | None) -> Tensor:
        """The careful way, for bools, NumPy scalars, complex numbers, and anything that should be an error."""
        items = flatten(self.rows)
        types = set(map(type, items))
        self._sort_out(items, types)
        if self.tensors is not None:
            return torch.stack(promote(self.tensors, dtype))
        examples = dict(zip(map(type, items), items)).values()
        own = promoted(_as_tensor(0 if type(item) is int else item).dtype for item in examples)
        if (dtype is not None and dtype.is_floating_point and not own.is_complex) or own.is_floating_point:
            own, dtype = torch.float64, dtype or own
        try:
            values = from_array(np.array(items, dtype=torch.zeros(0, dtype=own).numpy().dtype))
        except OverflowError:
            position = next(i for i, item in enumerate(items) if isinstance(item, int) and not -(2**63) <= item < 2**63)
            raise ValueError(f"{self.where(position)} is beyond int64; store it as a float or a string") from None
        return values if dtype is None else cast(values, dtype)

    def shapes(self) -> list[torch.Size]:
        """The shapes of `tensors`, which must have one rank."""
        shapes = [tensor.shape for tensor in self.tensors or ()]
        if len(set(map(len, shapes))) > 1:
            raise self.different(shapes, "mixed depths", "give every item the same number of dimensions", key=len)
        return shapes

    def different(
        self, shapes: Sequence[Any], problem: str, remedy: str, *, key: Callable[[Any], Any] = tuple, level: int = -1
    ) -> ValueError:
        """The error for items whose `shapes` should agree under `key`."""
        other = next(i for i, shape in enumerate(shapes) if key(shape) != key(shapes[0]))
        return ValueError(
            f"{problem}: {self.where(0, level)} has shape {tuple(shapes[0])}, "
            f"but {self.where(other, level)} has {tuple(shapes[other])}; {remedy}"
        )

    def dense(self, dtype: torch.dtype | None, remedy: str) -> Tensor:
        """All the data as one tensor, if it is rectangular."""
        values = self.numbers(dtype) if self.tensors is None else None
        for level, lengths in enumerate(self.lengths):
            if lengths.count(self.widths[level]) != len(lengths):
                raise self.different([(n,) for n in lengths], "uneven lengths", remedy, level=level - 1)
        if values is not None:
            return values if len(self.widths) == 1 else values.view(self.widths)
        shapes = self.shapes()
        if shapes.count(shapes[0]) != len(shapes):
            raise self.different(shapes, "uneven shapes", remedy)
        return torch.stack(promote(self.tensors or [], dtype)).view(*self.widths, *shapes[0])


def _as_sequence(nested: Any) -> Sequence[Any]:
    if isinstance(nested, SEQUENCES):
        return nested
    if isinstance(nested, Nestable):
        return nested._as_lists()
    if isinstance(nested, (Tensor, np.ndarray)) and nested.ndim:
        return list(nested)
    raise ValueError(f"expected nested lists or tuples, found {type(nested).__name__}; pass list(...) of it")


def _as_tensor(item: Any) -> Tensor:
    return from_array(item) if isinstance(item, (np.ndarray, np.generic)) else torch.tensor(item)


def promote(tensors: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    """Give tensors one dtype. Empty ones have no say, since `torch.tensor([])` is a float by accident."""
    dtypes = {tensor.dtype for tensor in tensors}
    if dtype is None:
        if len(dtypes) == 1:
            return tensors
        dtype = promoted({tensor.dtype for tensor in tensors if tensor.numel()} or dtypes)
    return tensors if dtypes == {dtype} else [cast(tensor, dtype) for tensor in tensors]


def flatten(rows: Sequence[Any]) -> list[Any]:
    items: list[Any] = []
    for row in rows:
        items += row
    return items


@functools.lru_cache(maxsize=64)
def _packers(code: str, width: int | None, side: Side) -> dict[int, Callable[..., bytes]]:
    """The `struct` packers made so far for rows of this layout, by length."""
    return {}


def _pack(rows: list[Any], code: str, width: int | None, side: Side) -> Any:
    """`struct` reads Python numbers several times faster than torch or NumPy, and writes the padding for free."""
    packers = _packers(code, width, side)
    try:
        parts = [packers[len(row)](*row) for row in rows]
    except KeyError:
        if len(packers) > 2048:
            _packers.cache_clear()
        for length in set(map(len, rows)).difference(packers):
            gap = f"{0 if width is None else (width - length) * struct.calcsize(code)}x"
            packers[length] = struct.Struct(f"{length}{code}{gap}" if side == "right" else f"{gap}{length}{code}").pack
        parts = [packers[len(row)](*row) for row in rows]
    return np.frombuffer(bytearray().join(parts), np.int64 if code == "q" else code)


def check_nesting(nested: Any) -> None:
    """Refuse lists that are nested too deep, as those that contain themselves are."""
    level = [nested]
    for _ in range(MAX_DEPTH):
        items = flatten(level)
        if not any(issubclass(kind, (list, tuple)) for kind in set(map(type, items))):
            return
        level = list({id(item): item for item in items if isinstance(item, (list, tuple))}.values())
    raise too_deep()
