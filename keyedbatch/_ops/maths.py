"""Pointwise maths on containers, and comparing them as wholes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._columns.items import same
from keyedbatch._columns.nesting import items_of
from keyedbatch._core.elementwise import ObjectsFn, pass_through, pointwise
from keyedbatch._core.node import SHAPED, Node, data_of, first_device
from keyedbatch._core.pairs import describe
from keyedbatch._core.values import as_leaf
from keyedbatch._pointwise import Function, Pointwise
from keyedbatch._private import name_of
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dtypes import NUMBERS, is_inexact
from keyedbatch._rules.errors import show
from keyedbatch._rules.keys import Path
from keyedbatch._transfer import all_true
from keyedbatch._writes.maths import pointwise_in_place
from keyedbatch._writes.rows import write_out

# Says how two tensors differ, or returns None if they do not.
Compare = Callable[[Tensor, Tensor], str | None]


def _difference(ours: Any, theirs: Any, compare: Compare, compare_lengths: Compare, path: Path = ()) -> str | None:
    """Describe the first difference between two containers, or between two of their values."""
    found: str | None
    if isinstance(ours, Node) and isinstance(theirs, Mapping):
        if isinstance(theirs, Node) and ours.batch_size != theirs.batch_size:
            found = f"batch sizes {tuple(ours.batch_size)} and {tuple(theirs.batch_size)} differ"
        elif set(ours) != set(theirs.keys()):
            found = f"keys {sorted(set(ours) ^ set(theirs.keys()), key=str)} are in only one of them"
        else:
            for key, value in dict.items(ours):
                other = theirs[key]
                if isinstance(value, Tensor) and not isinstance(theirs, Node) and not isinstance(other, Mapping):
                    try:
                        other = as_leaf(other)
                    except ValueError:  # Such as uneven lists, which equal no tensor.
                        other = None
                found = _difference(value, other, compare, compare_lengths, (*path, key))
                if found is not None:
                    return found
            return None
    elif isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        found = compare(ours, theirs)
    elif isinstance(ours, Ragged) and isinstance(theirs, Ragged):
        found = _ragged_difference(ours._flat, theirs._flat, compare, compare_lengths)
    elif isinstance(ours, SHAPED) or isinstance(theirs, SHAPED):
        found = f"one is {describe(ours)} and the other {describe(theirs)}"
    else:
        found = None if same(ours, theirs) else f"{ours!r:.80} and {theirs!r:.80} differ"
    return f"key {show(path)}: {found}" if found is not None and path else found


def _ragged_difference(ours: Flat, theirs: Flat, compare: Compare, compare_lengths: Compare) -> str | None:
    """It makes no difference how many levels count as batch dimensions."""
    batch_dims = min(ours.batch_dims, theirs.batch_dims)
    a, b = ours.lowered(batch_dims).levels, theirs.lowered(batch_dims).levels
    if len(a) != len(b) or any([compare_lengths(*pair) is not None for pair in zip(a, b)]):
        return "the lengths differ"
    return compare(ours.values, theirs.values)


def _agree(ours: Node, theirs: Any, close: Callable[[Tensor, Tensor], Tensor] | None = None) -> bool:
    """Whether two containers are equal, or have `close` elements. A device is asked once, about all its tensors."""
    flags: list[Tensor] = []

    def compare(a: Tensor, b: Tensor, *, exact: bool = close is None) -> str | None:
        if a is b and exact:  # As for the items of any dict, even if they hold NaN.
            return None
        if a.shape != b.shape:
            return ""
        if a.is_cpu and exact:
            return None if torch.equal(a, b.cpu()) else ""
        flags.append((torch.eq if exact or close is None else close)(a, b.to(a.device)).all())
        return None

    return _difference(ours, theirs, compare, partial(compare, exact=True)) is None and all_true(flags)


def _unequal(a: Tensor, b: Tensor) -> str | None:
    return None if torch.equal(a, b.to(a.device)) else ""


def assert_close(actual: Mapping[str, Any], expected: Mapping[str, Any], **options: Any) -> None:
    """Raise `AssertionError`, naming the key, unless batch sizes and keys agree and all leaves are close.

    One of the two may be a plain mapping. `options`, such as `rtol` and `atol`, go to `torch.testing.assert_close`.

    >>> kb.assert_close(BatchedDict(x=[0.1]) * 3, {"x": [0.3]})
    """
    swapped = not isinstance(actual, Node)
    if swapped and not isinstance(expected, Node):
        raise TypeError("assert_close needs a BatchedDict; for tensors, use torch.testing.assert_close")

    def compare(a: Tensor, b: Tensor) -> str | None:
        try:
            torch.testing.assert_close(*((b, a) if swapped else (a, b)), **options)
        except AssertionError as error:
            return str(error)
        return None

    found = _difference(*((expected, actual) if swapped else (actual, expected)), compare, _unequal)
    if found is not None:
        raise AssertionError(found)


def _equal_items(node: Node, group: Sequence[Any]) -> Any:
    """Compare two columns or constants, row by row."""
    if len(group) != 2 or any([isinstance(value, SHAPED) for value in group]):
        return pass_through(node, group)
    size = node.batch_size
    device = first_device(node)
    if not any([isinstance(value, list) for value in group]):
        return torch.full(size, same(*group), device=device)
    matches = [same(a, b) for a, b in zip(items_of(group[0], size), items_of(group[1], size))]
    return torch.tensor(matches, dtype=torch.bool, device=device).view(size)


def _different_items(node: Node, group: Sequence[Any]) -> Any:
    equal = _equal_items(node, group)
    return ~equal if isinstance(equal, Tensor) else equal


_COMPARISONS: dict[str, ObjectsFn] = {
    "eq": _equal_items,
    "isclose": _equal_items,
    "ne": _different_items,
    "not_equal": _different_items,
}


def _sparing_integers(lerp: Function) -> Function:
    """A module's buffers include counters, which have no point between them. Casts spare them too."""
    return lambda *args, **kwargs: lerp(*args, **kwargs) if is_inexact(args[0].dtype) else args[0].clone()


class Maths(Pointwise, Node):
    __slots__ = ()

    def _pointwise(self, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        if "out" in kwargs:
            result = self._pointwise(fn, args, {name: value for name, value in kwargs.items() if name != "out"})
            return result if kwargs["out"] is None else write_out(result, kwargs["out"])
        name = name_of(fn)
        if name in _COMPARISONS:
            return pointwise(self, fn, args, kwargs, objects=_COMPARISONS[name])
        if name == "lerp" and args and not all([is_inexact(tensor.dtype) for tensor in data_of(self)]):
            fn = _sparing_integers(fn)
        return pointwise(self, fn, args, kwargs)

    _pointwise_in_place = pointwise_in_place

    def __eq__(self, other: object) -> bool:
        """One bool: whether batch sizes, keys and all leaves are equal. `eq` compares elements."""
        if isinstance(other, (Tensor, np.ndarray, *NUMBERS)):
            raise TypeError("== compares two containers as wholes; use eq() or ne() to compare elements")
        return self.equal(other) if isinstance(other, Mapping) else NotImplemented

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def equal(self, other: Mapping[str, Any]) -> bool:
        """The same as `==`."""
        return _agree(self, other)

    def allclose(
        self, other: Mapping[str, Any], rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> bool:
        """Whether batch sizes, keys, shapes, columns and constants are equal, and all tensors are close.

        >>> b = BatchedDict(x=[0.1, 0.2])
        >>> b == b + 1e-7, b.allclose(b + 1e-7)
        (False, True)
        """
        if not isinstance(other, Mapping):
            raise TypeError("allclose compares two containers; use isclose(other).all() for a tensor")

        def are_close(a: Tensor, b: Tensor) -> Tensor:
            dtype = torch.promote_types(a.dtype, b.dtype)
            return a.to(dtype).isclose(b.to(dtype), rtol, atol, equal_nan)

        return _agree(self, other, are_close)
