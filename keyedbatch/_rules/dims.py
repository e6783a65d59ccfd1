"""Batch sizes, dimensions and their names."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

Dim: TypeAlias = int | str
Dims: TypeAlias = Dim | Sequence[Dim]
Shape: TypeAlias = tuple[int, ...]
# None stands for "no dimension has a name", so that unnamed containers pay nothing for names.
Names: TypeAlias = tuple[str | None, ...] | None
# For each leading dimension of a result, the operand's dimension that it came from, or None for a new one.
Origin: TypeAlias = Sequence[int | None]


def as_int(value: Any) -> int:
    """Convert to an int, leaving a symbolic size symbolic."""
    if isinstance(value, bool):
        raise TypeError(f"expected an integer, found {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def spread(args: Sequence[Any]) -> tuple[Any, ...]:
    """Read both `f(2, 3)` and `f((2, 3))`."""
    return tuple(args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args)


def split_sizes(split_size: Any, total: int) -> list[int]:
    """The size of each part, as `torch.split` reads its argument."""
    if getattr(split_size, "ndim", 0):
        split_size = split_size.tolist()
    if isinstance(split_size, (list, tuple)):
        sizes = [as_int(size) for size in split_size]
        if sum(sizes) != total or any([size < 0 for size in sizes]):
            raise ValueError(f"split sizes must be non-negative and sum to {total}, found {sizes}")
        return sizes
    step = as_int(split_size)
    if step < 0 or (step == 0 and total != 0):
        raise ValueError(f"split_size must be positive, found {step}")
    if total == 0:
        return [0]
    return [step] * (total // step) + ([total % step] if total % step else [])


def as_size(size: Any) -> Shape:
    if type(size) is torch.Size:
        return size
    if (type(size) is list or type(size) is tuple) and len(size) == 1 and type(size[0]) is int and size[0] >= 0:
        return (size[0],)
    try:
        many = isinstance(size, (list, tuple)) or getattr(size, "ndim", 0) > 0
        sizes = [n if type(n) is int else as_int(n) for n in (size if many else [size])]
    except TypeError:
        raise ValueError(f"a batch size is a sequence of integers, such as [32]; found {size!r}") from None
    if len(sizes) > 64:
        raise ValueError(f"a batch size has at most 64 dimensions, found {len(sizes)}")
    for n in sizes:
        if n < 0:
            raise ValueError(f"a batch size cannot be negative, found {tuple(sizes)}")
    return tuple(sizes)


def as_names(names: Iterable[str | None] | None, ndim: int) -> Names:
    if names is None:
        return None
    result = (names,) if isinstance(names, str) else tuple(names)
    given = [name for name in result if name is not None]
    if len(result) != ndim:
        raise ValueError(f"expected {ndim} names, one per dimension, found {list(result)}; use None for no name")
    if not all(isinstance(name, str) for name in given) or len(set(given)) != len(given):
        raise ValueError(f"names must be distinct strings or None, found {list(result)}")
    return result if given else None


def merge_names(ours: Names, theirs: Names) -> Names:
    """The names of a result whose two operands have the same rank."""
    if ours is None or theirs is None or ours == theirs:
        return ours or theirs
    if any(a is not None and b is not None and a != b for a, b in zip(ours, theirs)):
        raise ValueError(f"names {list(ours)} and {list(theirs)} disagree; permute one operand or assign its names")
    return as_names([b if a is None else a for a, b in zip(ours, theirs)], len(ours))


def moved_names(names: tuple[str | None, ...], origin: Origin, shift: int) -> Names:
    """The names after an operation that adds `shift` dimensions and arranges the leading ones as `origin` says."""
    result = tuple([None if dim is None else names[dim] for dim in origin]) + names[len(origin) - shift :]
    return result if any([name is not None for name in result]) else None


def resolve_dim(dim: Dim, ndim: int, names: Names) -> int:
    """Turn a name or a possibly negative number into a position."""
    if isinstance(dim, str):
        if names is None or dim not in names:
            raise IndexError(f"no dimension is named {dim!r}; the names are {list(names or ())}")
        return names.index(dim)
    # Dynamo may have made either symbolic, and it gets `in` and `sorted` wrong on symbols. `index` pins them.
    dim, ndim = operator.index(as_int(dim)), operator.index(ndim)
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"dim {dim} is out of range: expected {-ndim} to {ndim - 1}. Dims count batch dimensions only; "
            "reach the others with apply() or with_batch_dims()"
        )
    return dim + ndim if dim < 0 else dim


def resolve_shape(shape: Sequence[Any], size: Shape) -> Shape:
    """Fill in the -1 of a shape that must hold as many rows as `size`."""
    rows, known, free = math.prod(size), 1, -1
    result = [n if type(n) is int else as_int(n) for n in shape]
    for position, n in enumerate(result):
        if n >= 0:
            known *= n
        elif n == -1 and free < 0:
            free = position
        else:
            raise ValueError(f"shape {tuple(result)} is invalid: sizes are non-negative, and at most one is -1")
    if free >= 0 and known != 0 and rows % known == 0:
        result[free] = rows // known
    elif free >= 0 or known != rows:
        raise ValueError(f"shape {tuple(result)} does not fit the {rows} rows of {tuple(size)}; it omits feature dims")
    return tuple(result)


def reshaped_origin(old: Shape, new: Shape) -> Origin:
    """A dimension survives a reshape if it is neither split nor merged."""
    origin: list[int | None] = [None] * len(new)
    start = 0
    for dim in range(len(old)):
        for position in range(start, len(new)):
            if new[position] == old[dim] and math.prod(new[:position]) == math.prod(old[:dim]):
                origin[position], start = dim, position + 1
                break
    return origin


def fits(shape: Shape, size: Shape) -> bool:
    """Whether `shape` broadcasts to `size`."""
    return shape == size or (
        len(shape) <= len(size) and all([n == full or n == 1 for n, full in zip(shape[::-1], size[::-1])])
    )


def check_rows(rows: Shape, size: Shape) -> None:
    if not fits(rows, size):
        raise ValueError(f"expected rows of shape {tuple(size)}, found {tuple(rows)}; reshape them to match")


def broadcast(a: Shape, b: Shape) -> Shape:
    long, short = (a, b) if len(a) >= len(b) else (b, a)
    result = list(long)
    for position, n in enumerate(short, len(long) - len(short)):
        if result[position] != n and n != 1:
            if result[position] != 1:
                raise ValueError(
                    f"shapes {tuple(a)} and {tuple(b)} do not broadcast. Operands broadcast against batch_size; "
                    "use apply() to work on feature dimensions"
                )
            result[position] = n
    return tuple(result)


def widen(tensor: torch.Tensor, ndim: int, at: int) -> torch.Tensor:
    """Insert dimensions of size 1 at position `at` until `tensor` has `ndim`."""
    missing = ndim - tensor.ndim
    if missing <= 0:
        return tensor
    return tensor.unsqueeze(at) if missing == 1 else tensor[(slice(None),) * at + (None,) * missing]
