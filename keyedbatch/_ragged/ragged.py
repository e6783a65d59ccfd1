"""`Ragged`: nested rows of uneven length, without padding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Device
from typing_extensions import Self

from keyedbatch._moves import Casts, IntegerCasts, Move
from keyedbatch._pointwise import Function, dispatch_pointwise
from keyedbatch._private import is_eager, name_of, require
from keyedbatch._ragged.build import read_nested
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.folding import Folding
from keyedbatch._ragged.maths import Maths
from keyedbatch._ragged.parse import Nestable
from keyedbatch._ragged.places import Store
from keyedbatch._ragged.reductions import Reductions
from keyedbatch._ragged.shapes import Shapes
from keyedbatch._reading.runs import cut_by
from keyedbatch._rules.dims import as_names
from keyedbatch._rules.dtypes import NUMBERS
from keyedbatch._rules.indices import as_lengths

# The torch functions that go to a class method, to the method of their name, and straight to the values.
_JOINS = {"cat": "cat", "concat": "cat", "concatenate": "cat", "stack": "stack"}
_SAME_NAME = """
    narrow flip masked_fill detach cumsum softmax log_softmax sum mean amax amin argmax argmin any all logsumexp
    unsqueeze squeeze unbind split gather
"""
_METHODS = dict.fromkeys(_SAME_NAME.split())
_ON_VALUES = ("clone", "masked_fill", "__and__", "__or__", "__xor__", "__rand__", "__ror__", "__rxor__")
# Torch's other names for arguments, and ours.
_ARGUMENTS = {"axis": "dim", "keepdims": "keepdim"}
# What to use for some things that only tensors have.
_INSTEAD = {
    "max": "use amax() for the values, argmax() for their positions, or maximum() for two operands",
    "min": "use amin() for the values, argmin() for their positions, or minimum() for two operands",
    **dict.fromkeys(["shape", "size", "numel"], "its rows differ in size, so use batch_size, lengths and values.shape"),
}


# A dataclass of one field, so that trainers find the tensors in it.
@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class Ragged(Maths, Casts, IntegerCasts, Nestable, Shapes, Reductions, Folding):
    """Nested rows of uneven length, held as flat values and the lengths of each level.

    It does what the list of its rows would do. Its dims are those of its padded form: the batch dimensions, the ragged
    levels, and then the features.

    Args:
        nested: Lists or tuples at least two deep. Innermost tensors or arrays may differ in their first dimension,
            which is the last level; their other dimensions are features.
        names: One name, or None, for each level, starting with the rows.
        dtype: By default, promoted over all values.
        device: By default, that of the tensors.

    >>> docs = kb.Ragged([[[1, 2], [3]], [[4, 5, 6]]], names=["doc", "line", "word"])
    >>> docs.values, docs.lengths
    (tensor([1, 2, 3, 4, 5, 6]), (tensor([2, 1]), tensor([2, 1, 3])))
    >>> (docs[[1, 0]] * 10).tolist()
    [[[40, 50, 60]], [[10, 20], [30]]]
    """

    __slots__ = ()
    _flat: Flat

    def __init__(
        self,
        nested: Any = None,
        *,
        names: Sequence[str | None] | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
        _flat: Flat | None = None,  # From `dataclasses.replace`.
    ) -> None:
        flat = read_nested(nested, names=names, dtype=dtype, device=device) if _flat is None else _flat
        self._store, self._view = Store(flat), None

    @classmethod
    def from_lengths(cls, values: Tensor, *lengths: Any, names: Sequence[str | None] | None = None) -> Self:
        """Cut `values` into runs, and share them. `lengths` are copied; the first is outermost, in the batch's shape.

        >>> kb.Ragged.from_lengths(torch.arange(5), [1, 2], [2, 0, 3]).tolist()
        [[[0, 1]], [[], [2, 3, 4]]]
        """
        if not lengths or not isinstance(values, Tensor) or values.ndim == 0:
            raise ValueError("from_lengths takes a tensor of values, then the lengths of at least one level")
        try:
            levels = [as_lengths(level).to(values.device, copy=True) for level in lengths]
        except IndexError:
            raise ValueError("lengths must be integers") from None
        for number, (level, below) in enumerate(zip(levels, [*levels[1:], values])):
            if level.dtype is torch.bool or level.ndim == 0 or below.ndim == 0 or (number > 0 and level.ndim > 1):
                raise ValueError("lengths are sequences of integers, flat for all levels but the first")
            message = f"lengths[{number}] must not be negative, and must sum to the size of the level below"
            require((level.sum() == below.shape[0]) & (level >= 0).all(), message)
        return cls._make(values, levels, as_names(names, levels[0].ndim + len(levels)))

    @classmethod
    def from_jagged(cls, jagged: Any) -> Self:
        """Convert one of torch's nested tensors of layout `torch.jagged`."""
        if not (
            isinstance(jagged, Tensor) and jagged.layout == torch.jagged and isinstance(jagged.shape[1], torch.SymInt)
        ):
            raise ValueError("expected a tensor of layout torch.jagged that is uneven in dimension 1")
        packed: Any = jagged.contiguous()
        offsets = packed.offsets().long()
        return cls._make(packed.values()[offsets[0] : offsets[-1]], [offsets.diff()])

    def to_jagged(self) -> Tensor:
        """Convert to a nested tensor of layout `torch.jagged`, which has room for one ragged level.

        >>> kb.Ragged.from_jagged(kb.Ragged([[1.0, 2.0], [3.0]]).to_jagged()).tolist()
        [[1.0, 2.0], [3.0]]
        """
        if self.ndim != 2:
            raise ValueError(f"a jagged tensor has 2 levels, found {self.ndim}; pool or index the others away")
        flat = self._flat
        return torch.nested.nested_tensor_from_jagged(flat.values, flat.offsets[0])

    def __eq__(self, other: object) -> bool:
        """Whether lengths and values are all equal."""
        if isinstance(other, (Tensor, np.ndarray, *NUMBERS)):
            raise TypeError("== and != compare two Ragged as wholes; use eq() or ne() to compare elements")
        if not isinstance(other, Ragged):
            return NotImplemented
        ours, theirs = self._flat, other._flat
        return ours.nests_like(theirs) and torch.equal(ours.values, theirs.values.to(self.device))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Ragged({self._describe()}, {str(self.dtype).removeprefix('torch.')}, {self.device})"

    if not TYPE_CHECKING:  # Hidden, so that type checkers reject a misspelt method.

        def __getattr__(self, name: str) -> Any:
            is_of_tensors = not name.startswith("_") and hasattr(Tensor, name)
            hint = f"; {_INSTEAD.get(name, 'its values and its padded() form are tensors, which have')}"
            raise AttributeError(f"a Ragged has no attribute {name!r}{hint if is_of_tensors else ''}")

    def _describe(self) -> str:
        flat = self._flat
        return f"{flat.describe()}, {flat.values.shape[0]} values"

    def tolist(self) -> list[Any]:
        """The data as nested lists of Python numbers."""
        return self._nested(lambda values: values.tolist())

    def _as_lists(self) -> list[Any]:
        return self._nested(lambda values: values)

    def _nested(self, convert: Callable[[Tensor], Any]) -> list[Any]:
        """Convert the values to anything sliceable, and cut that as they are cut."""
        flat = self._flat.lowered(1)
        return cut_by(convert(flat.values), flat.levels)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the values, with the arguments of `Tensor.to`. If nothing changes, this is the same `Ragged`."""
        flat, move = self._flat, Move(args, kwargs, spare_integers=False)
        values = move(flat.values)
        if values.device == flat.values.device:
            return self if values is flat.values else self._of(flat.with_values(values))
        return self._of(flat.moved(values, [t.to(values.device, non_blocking=move.non_blocking) for t in flat.levels]))

    def clone(self) -> Self:
        return self._map(lambda values: values.clone())

    def detach(self) -> Self:
        if not is_eager():
            return self._map(lambda values: values.detach())
        return self._viewing(self._place().outside_autograd())  # type: ignore[no-any-return]

    def pin_memory(self) -> Self:
        flat = self._flat
        values = flat.values.pin_memory()
        return self if values is flat.values else self._of(flat.moved(values, [t.pin_memory() for t in flat.levels]))

    def share_memory_(self) -> Self:
        """Move the data to shared memory, so that other processes see writes. Those that change lengths are refused."""
        self._store.share_memory()
        return self

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _JOINS or name in _METHODS:
            options = {_ARGUMENTS.get(key, key): value for key, value in kwargs.items() if key != "_stacklevel"}
            if options.pop("out", None) is not None:
                raise TypeError(f"{name} of a Ragged does not take out=; assign its result")
            if name in _JOINS:
                return getattr(cls, _JOINS[name])(*args, **options)
            first, *rest = args or [options.pop("input")]
            if isinstance(first, Ragged):
                return getattr(first, name)(*rest, **options)
        result = dispatch_pointwise(Ragged, func, args, kwargs)
        if result is not NotImplemented:
            return result
        operands = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Ragged)]
        if name in _ON_VALUES or (name == "where" and len(args) + len(kwargs) > 1):
            return operands[0]._pointwise(func, args, kwargs)
        remedy = _INSTEAD.get(name, "run it on values and use with_values()")
        raise TypeError(f"{name} does not take a Ragged; {remedy}")


def values_of(leaf: Tensor | Ragged) -> Tensor:
    return leaf.values if isinstance(leaf, Ragged) else leaf
