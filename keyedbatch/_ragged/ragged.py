"""`Ragged`: nested rows of uneven length, without padding."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Device
from typing_extensions import Self

from keyedbatch._moves import Casts, Move
from keyedbatch._pointwise import Function, Pointwise, dispatch_pointwise
from keyedbatch._private import is_eager, name_of, require
from keyedbatch._ragged.build import read_nested
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.folding import Folding
from keyedbatch._ragged.parse import Nestable
from keyedbatch._ragged.places import Store
from keyedbatch._ragged.rows import Rows
from keyedbatch._rules.dims import as_names
from keyedbatch._rules.dtypes import NUMBERS
from keyedbatch._rules.indices import as_index_tensor
from keyedbatch._sharing import locked


# A dataclass of one field, so that trainers find the tensors in it.
@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class Ragged(Pointwise, Casts, Nestable, Rows, Folding):
    """Nested rows of uneven length, held as flat values and the lengths of each level.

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
        """Cut `values` into runs, without a copy. `lengths` go from the outermost level, which has the batch's shape.

        >>> kb.Ragged.from_lengths(torch.arange(5), [1, 2], [2, 0, 3]).tolist()
        [[[0, 1]], [[], [2, 3, 4]]]
        """
        if not lengths or not isinstance(values, Tensor) or values.ndim == 0:
            raise ValueError("from_lengths takes a tensor of values, then the lengths of at least one level")
        try:
            levels = [
                as_index_tensor(level.long() if getattr(level, "dtype", None) is torch.uint8 else level).to(
                    values.device
                )
                for level in lengths
            ]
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
            raise TypeError("== compares two Ragged as wholes; use eq() to compare elements")
        if not isinstance(other, Ragged):
            return NotImplemented
        ours, theirs = self._flat, other._flat
        return ours.nests_like(theirs) and torch.equal(ours.values, theirs.values.to(self.device))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Ragged({self._describe()}, {str(self.dtype).removeprefix('torch.')}, {self.device})"

    def _describe(self) -> str:
        flat = self._flat
        sizes = [*map(str, flat.batch_size), *"*" * len(flat.levels)]
        parts = [size if name is None else f"{name}={size}" for name, size in zip(self.names, sizes)]
        return f"[{', '.join([*parts, *map(str, flat.values.shape[1:])])}], {flat.values.shape[0]} values"

    def tolist(self) -> list[Any]:
        """The data as nested lists of Python numbers."""
        return self._nested(lambda values: values.tolist())

    def _as_lists(self) -> list[Any]:
        return self._nested(lambda values: values)

    def _nested(self, convert: Callable[[Tensor], Any]) -> list[Any]:
        """Convert the values to anything sliceable, and cut that as they are cut."""
        flat = self._flat.lowered(1)
        items = convert(flat.values)
        for level in reversed(flat.levels):
            ends = list(itertools.accumulate(level.tolist(), initial=0))
            items = [items[start:stop] for start, stop in itertools.pairwise(ends)]
        return items  # type: ignore[no-any-return]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the values, with the arguments of `Tensor.to`. If nothing changes, this is the same `Ragged`."""
        flat = self._flat
        values = Move(args, kwargs, spare_integers=False)(flat.values)
        return self if values is flat.values else self._of(flat.with_values(values))

    def clone(self) -> Self:
        return self._map(lambda values: values.clone())

    def detach(self) -> Self:
        if not is_eager():
            return self._map(lambda values: values.detach())
        return self._viewing(self._place().outside_autograd())  # type: ignore[no-any-return]

    def pin_memory(self) -> Self:
        flat = self._flat
        values = flat.values.pin_memory()
        return self if values is flat.values else self._make(values, [t.pin_memory() for t in flat.levels], flat.names)

    def _operands(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        if any([isinstance(arg, Pointwise) and not isinstance(arg, Ragged) for arg in args]):
            raise TypeError("a Ragged cannot be combined with a container; pick one of its keys")
        return [self._operand(arg) for arg in args], {name: self._operand(option) for name, option in kwargs.items()}

    def _pointwise(self, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        with locked():  # All operands must be read at one moment.
            flat, (operands, options) = self._flat, self._operands(args, kwargs)
        result = fn(*operands, **options)
        return self if result is flat.values else self._of(flat.with_values(result))

    def _pointwise_in_place(self, fn: Function, fn_: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with locked():
            operands, options = self._operands(args, kwargs)
            with_grad = any([getattr(operand, "requires_grad", False) for operand in (*operands, *options.values())])
            finish = self._plan_values_write(operands[0], with_grad=with_grad)
            fn_(*operands, **options)
            finish.commit()

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = name_of(func)
        if name in ("cat", "concat", "concatenate", "stack"):
            return (cls.stack if name == "stack" else cls.cat)(*args, **(kwargs or {}))
        if name in ("clone", "detach"):
            ragged = args[0] if args else (kwargs or {})["input"]
            return ragged.detach() if name == "detach" else ragged._pointwise(func, args, kwargs or {})
        result = dispatch_pointwise(Ragged, func, args, kwargs or {})
        if result is NotImplemented:
            raise TypeError(f"{name} does not take a Ragged; run it on values and use with_values()")
        return result


def values_of(leaf: Tensor | Ragged) -> Tensor:
    return leaf.values if isinstance(leaf, Ragged) else leaf
