"""`Ragged`: nested rows of uneven length, without padding."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.types import Device
from typing_extensions import Self

from keyedbatch._pointwise import Function, Pointwise, dispatch_pointwise
from keyedbatch._private import is_eager, is_readable, name_of, require
from keyedbatch._ragged.levels import Layout, merged, pool
from keyedbatch._ragged.masks import MAX_ELEMENTS, Side, check_side, lengths_tensor
from keyedbatch._ragged.parse import Nest, Nestable, promote
from keyedbatch._ragged.storage import Storage
from keyedbatch._rules.dims import Dim, Names, as_names, resolve_dim
from keyedbatch._rules.dtypes import NUMBERS, fill_value, from_array
from keyedbatch._rules.indices import as_index_tensor, resolve_index
from keyedbatch._rules.moves import Casts, Move


# FSDP, DDP and Lightning look for tensors in dicts, lists and dataclasses, and nowhere else.
@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class Ragged(Pointwise, Casts, Nestable, Storage):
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
    _values: Tensor
    _levels: tuple[Tensor, ...]
    _names: Names

    def __init__(
        self,
        nested: Any = None,
        *,
        names: Sequence[str | None] | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
        **_fields: Any,
    ) -> None:
        self._offsets = None
        if _fields:  # From `dataclasses.replace`.
            if set(_fields) != {"_values", "_levels", "_names"}:
                raise TypeError(f"Ragged() got an unexpected keyword argument {next(iter(_fields))!r}")
            self._values, self._levels, self._names = _fields["_values"], _fields["_levels"], _fields["_names"]
            return
        nest = nested if isinstance(nested, Nest) else Nest(nested)
        lengths = nest.lengths[1:]
        if nest.tensors is None:
            values = nest.numbers(dtype)
            if nest.widths[-1] == 0:  # Lists that hold nothing cannot show how deep they are, but names can.
                lengths += [[]] * (max(len(names or ()), 2) - len(nest.lengths))
        elif nest.tensors[0].ndim == 0:
            values = torch.stack(promote(nest.tensors, dtype))
        else:
            shapes = nest.shapes()
            if len(shapes[0]) > 1 and len({shape[1:] for shape in shapes}) > 1:
                remedy = "a Ragged's tensors differ in their first dimension only, so use kb.pad"
                raise nest.different(shapes, "uneven features", remedy, key=lambda shape: shape[1:])
            lengths.append([shape[0] for shape in shapes])
            values = torch.cat(promote(nest.tensors, dtype))
        if not lengths:
            raise ValueError("a Ragged needs a sequence in each row, found numbers; use a tensor")
        self._values = values if device is None else values.to(device)
        self._levels = tuple([lengths_tensor(level).to(self._values.device) for level in lengths])
        self._names = as_names(names, len(lengths) + 1)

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
        return torch.nested.nested_tensor_from_jagged(self._values, self.offsets[0])

    @property
    def values(self) -> Tensor:
        """All values in order, of shape `(total, *features)`."""
        return self._values

    @property
    def lengths(self) -> tuple[Tensor, ...]:
        """For each ragged level, the length of each of its runs."""
        return self._levels

    @property
    def batch_size(self) -> torch.Size:
        """The shape that the rows are arranged in."""
        return self._levels[0].shape

    @property
    def ndim(self) -> int:
        """The number of levels: the batch dimensions and then the ragged ones. Features do not count."""
        return self._levels[0].ndim + len(self._levels)

    @property
    def names(self) -> list[str | None]:
        """The name of each level."""
        return list(self._names or (None,) * self.ndim)

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    def __len__(self) -> int:
        return self._levels[0].shape[0]

    def __bool__(self) -> bool:
        raise ValueError("the truth of a Ragged is ambiguous; use len(), or values.any() or values.all()")

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Pick rows as from a tensor of shape `batch_size`. Integers can go on into the row that they pick."""
        first = self._levels[0]
        if isinstance(index, tuple) and len(index) > first.ndim and isinstance(index[0], (int, np.integer)):
            return self[int(index[0])][index[1:]]
        if first.ndim == 1 and is_eager():
            rows = first.shape[0]
            if type(index) is int and -rows <= index < rows:
                row = self._narrow(index % rows, index % rows + 1)
                return self._make(row._values, [row._levels[0][0], *row._levels[1:]], self._names_for(0))._settle()
            if isinstance(index, slice) and index.step is None:
                start, stop, _ = index.indices(rows)
                return self._narrow(start, max(start, stop))
            if is_readable(index) and index.dtype is torch.long and index.numel():
                low, high = torch.aminmax(index)
                if low.item() >= 0 and high.item() < rows:
                    return self._take(index)._settle()
        items, _ = resolve_index(index, first.shape)
        return self._take(self._numbers(device=first.device)[items])._settle()

    def __setitem__(self, index: Any, rows: Any) -> None:
        """Replace rows by others of any length. This rebuilds the values, so it costs all of them."""
        items, origin = resolve_index(index, self.batch_size)
        if isinstance(rows, NUMBERS):
            chosen = torch.zeros_like(self._levels[0], dtype=torch.bool)
            chosen[items] = True
            self._values[self._per_value(chosen)] = fill_value(rows, self.dtype)
        else:
            self._become(self._assigned(items, len(origin), self._as_rows(rows, len(origin))))

    def _as_rows(self, rows: Any, ndim: int) -> Any:
        """Read lists or an array as rows with `ndim` batch dimensions."""
        if not isinstance(rows, (list, tuple, range, np.ndarray)):
            return rows
        whole = type(self)([rows], dtype=self.dtype)
        values, levels, depth = whole._values, whole._levels, len(self._levels) + ndim
        features = self._values.shape[1:]
        if depth < len(levels) == depth + len(features) - values.ndim + 1:  # The innermost lists are features.
            if any([(level != size).any() for level, size in zip(levels[depth:], features)]):
                raise ValueError(f"expected innermost lists of shape {tuple(features)}, like the Ragged's features")
            whole = self._make(
                values.view(levels[depth].shape[0], *features[: len(levels) - depth], *values.shape[1:]), levels[:depth]
            )
        row = whole[0]
        return row._fit(tuple(Nest(rows).widths[:ndim])) if ndim > 1 and isinstance(row, Ragged) else row

    def __eq__(self, other: object) -> bool:
        """Whether lengths and values are all equal."""
        if isinstance(other, (Tensor, np.ndarray, *NUMBERS)):
            raise TypeError("== compares two Ragged as wholes; use eq() to compare elements")
        if not isinstance(other, Ragged):
            return NotImplemented
        ours, theirs = self._lower(0), other._lower(0)
        return len(ours._levels) == len(theirs._levels) and all(
            torch.equal(a, b.to(a.device))
            for a, b in zip((*ours._levels, ours._values), (*theirs._levels, theirs._values))
        )

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Ragged({self._describe()}, {str(self.dtype).removeprefix('torch.')}, {self.device})"

    def _describe(self) -> str:
        sizes = [*map(str, self.batch_size), *"*" * len(self._levels)]
        parts = [size if name is None else f"{name}={size}" for name, size in zip(self.names, sizes)]
        return f"[{', '.join([*parts, *map(str, self._values.shape[1:])])}], {self._values.shape[0]} values"

    def tolist(self) -> list[Any]:
        """The data as nested lists of Python numbers."""
        return self._nested(self._values.tolist())

    def _as_lists(self) -> list[Any]:
        return self._nested(self._values)

    def _nested(self, flat: Any) -> list[Any]:
        """Cut anything sliceable as the values are cut."""
        for level in reversed(self._lower(1)._levels):
            ends = list(itertools.accumulate(level.tolist(), initial=0))
            flat = [flat[start:stop] for start, stop in itertools.pairwise(ends)]
        return flat  # type: ignore[no-any-return]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the values, with the arguments of `Tensor.to`."""
        return self._map(Move(args, kwargs, spare_integers=False))

    def clone(self) -> Self:
        return self._map(torch.clone)

    def detach(self) -> Self:
        return self._map(torch.detach)

    def pin_memory(self) -> Self:
        return self._make(self._values.pin_memory(), [level.pin_memory() for level in self._levels], self._names)

    def _fold(self, dims: Sequence[Dim] | None) -> Sequence[Tensor]:
        """The levels that remain when each one missing from `dims` merges into the next."""
        if dims is None:
            return self._levels
        kept = [resolve_dim(dim, self.ndim, self._names) for dim in ([dims] if isinstance(dims, (int, str)) else dims)]
        if not kept or kept != sorted(set(kept)) or kept[-1] != self.ndim - 1:
            raise ValueError(f"dims must list levels in order and end with the last, {self.ndim - 1}; found {dims}")
        ndim = self._levels[0].ndim
        while kept[:ndim] != list(range(ndim)) and ndim > 1:
            ndim -= 1
        lowered = self._lower(ndim)
        levels, offsets = lowered._levels, lowered.offsets  # `levels[k]` counts the items of level `ndim + k`.
        cuts = [dim - ndim + 1 for dim in kept[ndim - 1 :]]
        return [merged(levels[start:stop], offsets[start:stop]) for start, stop in itertools.pairwise(cuts)]

    def padded(
        self,
        value: complex = 0,
        *,
        dims: Sequence[Dim] | None = None,
        side: Side = "right",
        max_elements: int = MAX_ELEMENTS,
    ) -> Tensor:
        """Pad into a tensor with one axis for each level in `dims`. The other levels merge into the next kept one.

        >>> docs = kb.Ragged([[[1, 2], [3]], [[4, 5, 6, 7]]], names=["doc", "line", "word"])
        >>> docs.padded(dims=("doc", "word"))
        tensor([[1, 2, 3, 0],
                [4, 5, 6, 7]])
        >>> docs.padded(dims=(1, 2)).shape, docs.padded().shape
        (torch.Size([3, 4]), torch.Size([2, 2, 4]))
        """
        check_side(side)
        value, levels = fill_value(value, self.dtype), self._fold(dims)
        if not levels:
            return self._values.clone()
        layout = Layout(levels, side)
        layout.check_size(self._values.shape[1:], max_elements)
        return layout.scatter(self._values, value)

    def mask(
        self, dims: Sequence[Dim] | None = None, side: Side = "right", *, max_elements: int = MAX_ELEMENTS
    ) -> Tensor:
        """True where `padded` with the same arguments has real data.

        >>> kb.Ragged([[1, 2], [3]]).mask(side="left")
        tensor([[ True,  True],
                [False,  True]])
        """
        check_side(side)
        levels = self._fold(dims)
        if not levels:
            return self._values.new_ones(self._values.shape[0], dtype=torch.bool)
        layout = Layout(levels, side)
        layout.check_size((), max_elements)
        return layout.mask()

    def with_values(self, values: Tensor) -> Self:
        """The same structure on other values, of shape `(total, *any_features)`.

        >>> words = kb.Ragged([[1, 2], [3]])
        >>> words.with_values(torch.nn.Embedding(9, 4)(words.values))
        Ragged([2, *, 4], 3 values, float32, cpu)
        """
        values = from_array(values) if isinstance(values, np.ndarray) else torch.as_tensor(values)
        if values.shape[:1] != self._values.shape[:1]:
            raise ValueError(
                f"expected {self._values.shape[0]} values, found shape {tuple(values.shape)}; "
                "for a padded tensor use with_padded()"
            )
        return self._map(lambda _: values)

    def with_padded(self, padded: Tensor, dims: Sequence[Dim] | None = None, *, side: Side = "right") -> Self:
        """The same structure on the real places of a tensor laid out like `padded(dims=dims, side=side)`.

        >>> words = kb.Ragged([[1, 2], [3]])
        >>> words.with_padded(words.padded().cumsum(1)).tolist()
        [[1, 3], [3]]
        """
        check_side(side)
        levels = self._fold(dims)
        if not levels:
            return self.with_values(padded)
        size = levels[0].shape
        widths = padded.shape[len(size) : len(size) + len(levels)]
        message = "the tensor is not laid out like padded(dims=dims); pass the dims that made it"
        if padded.shape[: len(size)] != size or len(widths) != len(levels):
            raise ValueError(
                f"expected a shape like {tuple(Layout(levels, side).shape)}, found {tuple(padded.shape)}: {message}"
            )
        for level, width in zip(levels, widths):
            require((level <= width).all(), message)
        layout = Layout([level.to(padded.device) for level in levels], side, widths)
        return self.with_values(layout.gather(padded, self._values.shape[0]))

    def pool(self, how: Literal["sum", "mean", "max"]) -> Any:
        """Reduce the innermost level. An empty run gives 0. Without another ragged level, the result is a tensor.

        >>> docs = kb.Ragged([[[1, 2], [3]], [[4, 5, 6]]])
        >>> docs.pool("sum").tolist(), docs.pool("sum").pool("max")
        ([[3, 3], [15]], tensor([ 3, 15]))
        """
        values = pool(self._values, self._levels[-1], how)
        return self._make(values, self._levels[:-1], self._names and self._names[:-1]) if self._levels[1:] else values

    def _operand(self, operand: Any) -> Any:
        """Another `Ragged` pairs with us value by value, and a tensor broadcasts against the features."""
        if isinstance(operand, Ragged):
            ndim = min(self._levels[0].ndim, operand._levels[0].ndim)
            self._lower(ndim)._check_lengths(operand._lower(ndim))
            if operand._values.ndim == self._values.ndim:
                return operand._values
            raise ValueError("Ragged operands need equally many feature dimensions; add some with with_values()")
        if isinstance(operand, np.ndarray):
            operand = torch.tensor(operand)
        if isinstance(operand, Tensor) and operand.ndim >= self._values.ndim:
            raise ValueError(
                f"a tensor broadcasts against a Ragged's features, {tuple(self._values.shape[1:])}, but has shape "
                f"{tuple(operand.shape)}; compute on values and use with_values()"
            )
        return operand

    def _pointwise(self, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        if any([isinstance(arg, Pointwise) and not isinstance(arg, Ragged) for arg in args]):
            raise TypeError("a Ragged cannot be combined with a container; pick one of its keys")
        options = {name: self._operand(option) for name, option in kwargs.items()}
        return self._map(lambda _: fn(*[self._operand(arg) for arg in args], **options))

    def _pointwise_in_place(self, fn: Function, fn_: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._pointwise(fn_, args, kwargs)

    @classmethod
    def cat(cls, tensors: Sequence["Ragged"], dim: Dim = 0) -> Self:
        """Concatenate along a batch dimension. `torch.cat` and `kb.cat` do the same.

        >>> torch.cat([kb.Ragged([[1, 2]]), kb.Ragged([[3], []])]).tolist()
        [[1, 2], [3], []]
        """
        return cls._concatenate(tensors, torch.cat, dim, 0)

    @classmethod
    def stack(cls, tensors: Sequence["Ragged"], dim: Dim = 0) -> Self:
        """Stack along a new batch dimension. `torch.stack` and `kb.stack` do the same."""
        return cls._concatenate(tensors, torch.stack, dim, 1)

    @classmethod
    def _concatenate(cls, parts: Sequence["Ragged"], join: Callable[..., Tensor], dim: Dim, added: int) -> Self:
        if not parts or not all([isinstance(part, Ragged) for part in parts]):
            raise ValueError("expected one or more Ragged and nothing else; convert the others with kb.Ragged")
        ndim = min([part._levels[0].ndim for part in parts])
        dim = resolve_dim(dim, ndim + added, parts[0]._names and parts[0]._names[:ndim])
        parts = [part._lower(ndim) for part in parts]
        return cls._join(parts, join) if dim == 0 else cls._combine(parts, lambda numbers: join(numbers, dim))

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = name_of(func)
        if name in ("cat", "concat", "concatenate", "stack"):
            return (cls.stack if name == "stack" else cls.cat)(*args, **(kwargs or {}))
        result = dispatch_pointwise(Ragged, func, args, kwargs or {})
        if result is NotImplemented:
            raise TypeError(f"{name} does not take a Ragged; run it on values and use with_values()")
        return result
