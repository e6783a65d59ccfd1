"""Take nested lists apart, one level at a time, and turn their numbers into a tensor."""

import bisect
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._columns.column import Column
from keyedbatch._ragged.masks import Side, too_large
from keyedbatch._ragged.numbers import first_rounded, may_be_rounded, pack, plain_type
from keyedbatch._reading.protocols import SEQUENCES as SEQUENCES
from keyedbatch._reading.protocols import array_items, unwrap
from keyedbatch._reading.runs import Nestable as Nestable
from keyedbatch._rules.dtypes import NUMBERS, cast, check_dtype, from_array, is_inexact, is_numeric_array, promoted
from keyedbatch._rules.errors import MAX_DEPTH, NotNumbersError, too_deep

_SEQUENCE_TYPES = frozenset(SEQUENCES)
_TENSOR_TYPES = frozenset([Tensor])
_CODES = {torch.float32: "f", torch.float64: "d"}


class Nest:
    """Nested lists as their lengths, level by level, and their innermost parts.

    `lengths[0]` is `[len(nested)]`, and `lengths[k]` has one entry for each item that `lengths[k - 1]` counts. The
    innermost parts are either `rows`, the last level's lists, or `tensors`, the items of those lists.
    """

    __slots__ = ("_beside_tensors", "keeps_columns", "lengths", "of_samples", "rows", "tensors", "widths")

    def __init__(
        self, nested: Any, *, of_samples: bool = False, keeps_columns: bool = False, max_elements: int | None = None
    ) -> None:
        self.of_samples = of_samples
        self.keeps_columns = keeps_columns  # Whether a `Column` among the lists counts as objects, whatever it holds.
        self.tensors: list[Tensor] | None = None
        self._beside_tensors: list[Any] = []  # The items as given, if some of `tensors` were numbers.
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
            if types == _TENSOR_TYPES and not first.is_nested:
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
        if self.keeps_columns and Column in types:
            raise NotNumbersError(
                f"{self.where(list(map(type, items)).index(Column))} is a kb.Column, expected numbers"
            )
        for position, item in enumerate(items):
            if not isinstance(item, SEQUENCES):
                items[position] = self._known(item, position)
        nested = [isinstance(item, SEQUENCES) or getattr(item, "ndim", 0) > 0 for item in items]
        if any(nested) and not all(nested):
            raise ValueError(
                f"mixed depths: {self.where(nested.index(False))} is a number, but {self.where(nested.index(True))} "
                "is a sequence; nest every number equally deep"
            )
        lists = [item for item in items if isinstance(item, SEQUENCES)]
        if len(lists) == len(items) or any(lists):
            return [item if isinstance(item, SEQUENCES) else list(item) for item in items]
        # What is left is tensors and arrays, beside either numbers or empty lists.
        like = next(_as_tensor(item) for item in items if isinstance(item, (Tensor, np.ndarray)))
        self.tensors = [like.detach()[:0] if isinstance(item, SEQUENCES) else _as_tensor(item) for item in items]
        if not any(nested):
            self._beside_tensors = items
        return None

    def _known(self, item: Any, position: int) -> Any:
        """An item as a number, a list, a tensor or a numeric array."""
        known = _as_lists(item)
        if isinstance(known, np.ndarray) and not is_numeric_array(known):
            known = array_items(known)
        if isinstance(known, (*SEQUENCES, *NUMBERS, Tensor, np.ndarray)):
            return known
        kind = NotNumbersError if self.keeps_columns or self.of_samples else ValueError  # Only those callers catch it.
        raise kind(f"{self.where(position)} is {item!r:.60}, expected a number, list or tensor")

    def has_sequences(self) -> bool:
        """Whether the outermost items are more than single numbers."""
        return len(self.lengths) > 1 or (self.tensors is not None and self.tensors[0].ndim > 0)

    def promoted_tensors(self, dtype: torch.dtype | None) -> list[Tensor]:
        """`tensors` in one dtype. Numbers among them go to it directly, and to their device."""
        tensors, items = self.tensors or [], self._beside_tensors
        if not items:
            return promote(tensors, dtype)
        if dtype is None:
            dtype = promoted(tensor.dtype for tensor in tensors)
            if is_inexact(dtype):
                self._check_exact(list(map(_as_integer, items)), dtype)
        device = next((item.device for item in items if isinstance(item, Tensor)), None)
        return [
            cast(tensor, dtype) if isinstance(item, Tensor) else cast(_as_exact_tensor(item), dtype).to(device)
            for item, tensor in zip(items, tensors)
        ]

    def _check_exact(self, items: list[Any], dtype: torch.dtype) -> None:
        position = first_rounded(items, dtype)
        if position is not None:
            place = "" if self.widths == [1] and not self.of_samples else f" ({self.where(position)})"
            remedy = (
                "name this key in dtypes=" if self.of_samples else "pass dtype= to torch.tensor, kb.pad or kb.Ragged"
            )
            raise ValueError(
                f"{dtype} would round {items[position]!r}{place}; {remedy}: torch.float64 keeps it, and {dtype} "
                "accepts the loss"
            )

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
        kind = plain_type(rows) if first is int or first is float else None
        target, floats = dtype or torch.get_default_dtype(), None
        try:
            if kind is int:
                return pack(rows, "q", width, side)
            if kind is float and target.is_floating_point and (dtype or target in _CODES):
                floats = pack(rows, _CODES.get(target, "d"), width, side)
        except (struct.error, TypeError, OverflowError):
            return None
        if floats is not None and dtype is None and may_be_rounded(floats):
            self._check_exact(flatten(self.rows), target)
        return floats

    def _mixed_numbers(self, dtype: torch.dtype | None) -> Tensor:
        """The careful way, for bools, NumPy scalars, complex numbers, and anything that should be an error."""
        items = flatten(self.rows)
        types = set(map(type, items))
        self._sort_out(items, types)
        if self.tensors is not None:
            return torch.stack(self.promoted_tensors(dtype))
        examples = dict(zip(map(type, items), items)).values()
        own = promoted(_as_tensor(0 if type(item) is int else item).dtype for item in examples)
        if dtype is None:
            self._check_exact(items, own)
        elif own.is_floating_point and not is_inexact(dtype) and all(map(_is_whole, items)):
            items, own = list(map(int, items)), torch.int64  # On the way through float64, large ints would round.
        if (dtype is not None and dtype.is_floating_point and not own.is_complex) or own.is_floating_point:
            own, dtype = torch.float64, dtype or own
        elif dtype is torch.uint64 and own is torch.int64:
            own = dtype
        try:
            values = from_array(np.array(items, dtype=torch.zeros(0, dtype=own, device="cpu").numpy().dtype))
        except OverflowError:
            low, high = (0, 2**64) if own is torch.uint64 else (-(2**63), 2**63)
            fits = [not isinstance(item, (int, np.integer)) or low <= int(item) < high for item in items]
            raise ValueError(
                f"{self.where(fits.index(False))} is beyond {str(own).removeprefix('torch.')}; ask for a dtype that "
                "holds it, or store it as a string"
            ) from None
        return values if dtype is None else cast(values, dtype)

    def shapes(self) -> list[torch.Size]:
        """The shapes of `tensors`, which must have one rank. Those of shape `(0,)` take the others' features."""
        tensors = self.tensors or []
        shapes = [tensor.shape for tensor in tensors]
        if len(set(map(len, shapes))) <= 1:
            return shapes
        empty = max(tensors, key=Tensor.dim).detach()[:0]
        self.tensors = [empty if shape == (0,) else tensor for tensor, shape in zip(tensors, shapes)]
        shapes = [tensor.shape for tensor in self.tensors]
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
        return torch.stack(self.promoted_tensors(dtype)).view(*self.widths, *shapes[0])


def _as_lists(value: Any) -> Any:
    """A value unwrapped. Uneven data becomes lists of tensors."""
    value = unwrap(value)
    if isinstance(value, Nestable):
        return value._as_lists()
    return list(value.unbind()) if isinstance(value, Tensor) and value.is_nested else value


def _as_sequence(nested: Any) -> Sequence[Any]:
    rows = _as_lists(nested)
    if isinstance(rows, SEQUENCES):
        return rows
    if isinstance(rows, (Tensor, np.ndarray)) and rows.ndim:
        return list(rows)
    raise ValueError(f"expected nested lists or tuples, found {type(nested).__name__}; pass list(...) of it")


def _as_tensor(item: Any) -> Tensor:
    if isinstance(item, Tensor):
        return item
    if type(item) is int and not -(2**63) <= item < 2**63:
        raise ValueError(f"{item} is beyond int64; store it as a float or a string")
    return from_array(item) if isinstance(item, (np.ndarray, np.generic)) else torch.tensor(item)


def _as_integer(item: Any) -> Any:
    """A 0-d tensor or array of wide integers as a number. Anything else as it is."""
    if isinstance(item, Tensor):
        is_wide = item.dtype.itemsize >= 4 and not is_inexact(item.dtype)
        return item.item() if is_wide and not item.is_meta else item
    return item[()] if isinstance(item, np.ndarray) else item


def _as_exact_tensor(item: Any) -> Tensor:
    return _as_tensor(np.array(item) if type(item) in (float, complex) else item)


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


def check_nesting(nested: Any) -> None:
    """Refuse lists that are nested too deep, as those that contain themselves are."""
    level = [nested]
    for _ in range(MAX_DEPTH):
        items = flatten(level)
        if not any(issubclass(kind, (list, tuple)) for kind in set(map(type, items))):
            return
        level = list({id(item): item for item in items if isinstance(item, (list, tuple))}.values())
    raise too_deep()


def _is_whole(number: Any) -> bool:
    return not isinstance(number, (float, np.floating)) or float(number).is_integer()
