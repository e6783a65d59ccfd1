"""Where each leaf of a row is kept, worked out from a description that JSON can hold.

A table has one entry for each row. Small tensors lie side by side in the table of records, so that a random row costs
one cache miss, and each large tensor has a table of its own. A log holds one run for each row, of any length.
"""

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias

import torch

from keyedbatch._rules.dims import Names, Shape, as_names, as_size
from keyedbatch._rules.errors import MAX_DEPTH, missing_key, too_deep
from keyedbatch._rules.keys import Path

Description: TypeAlias = dict[str, Any]

RECORDS = "records"


class Field(NamedTuple):
    """A tensor's place in each entry of an array."""

    name: str
    dtype: torch.dtype
    shape: Shape
    offset: int
    width: int


class Spec(NamedTuple):
    """What each entry of an array holds. One that Python itself reads is `on_host`, wherever the others are."""

    name: str
    fields: tuple[Field, ...]
    on_host: bool

    @property
    def width(self) -> int:
        return self.fields[-1].offset + self.fields[-1].width


def field_of(name: str, dtype: torch.dtype, shape: Shape, offset: int = 0) -> Field:
    return Field(name, dtype, shape, offset, math.prod(shape) * dtype.itemsize)


def plain_spec(name: str, dtype: torch.dtype, shape: Shape = (), *, on_host: bool) -> Spec:
    return Spec(name, (field_of(name, dtype, shape),), on_host)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name!r}")
    return dtype


@dataclasses.dataclass(frozen=True, slots=True)
class Dense:
    """A tensor. One without elements is in no table."""

    path: Path
    table: str | None
    field: Field


@dataclasses.dataclass(frozen=True, slots=True)
class Uneven:
    """A `Ragged`. Each level but the first has a log of lengths, and the values have one once there have been any."""

    path: Path
    inner: Shape  # The batch dimensions after the first. They are stored as levels.
    names: Names
    lengths: tuple[str, ...]
    values: Field
    is_settled: bool


@dataclasses.dataclass(frozen=True, slots=True)
class Objects:
    """A column."""

    path: Path
    inner: Shape
    log: str


@dataclasses.dataclass(frozen=True, slots=True)
class Fixed:
    """A `Constant`, whose value is in the description."""

    path: Path
    value: Any


Leaf: TypeAlias = Dense | Uneven | Objects | Fixed


@dataclasses.dataclass(frozen=True, slots=True)
class Branch:
    """A container."""

    path: Path
    inner: Shape
    names: Names
    class_name: str | None
    entries: dict[str, "Branch | Leaf"]

    def leaves(self) -> list[Leaf]:
        groups = [entry.leaves() if isinstance(entry, Branch) else [entry] for entry in self.entries.values()]
        return [leaf for group in groups for leaf in group]

    def at(self, path: Path) -> "Branch | Leaf":
        entry: Branch | Leaf = self
        for key in path:
            below = entry.entries if isinstance(entry, Branch) else {}
            if key not in below:
                raise missing_key(path, below)
            entry = below[key]
        return entry

    def select(self, paths: tuple[Path, ...]) -> "Branch":
        """Only these paths, which start from here, and in their order."""
        if () in paths:
            return self
        below: dict[str, list[Path]] = {}
        for path in paths:
            self.at(path)
            below.setdefault(path[0], []).append(path[1:])
        kept = {key: self.entries[key] for key in below}
        entries = {k: v.select(tuple(below[k])) if isinstance(v, Branch) else v for k, v in kept.items()}
        return dataclasses.replace(self, entries=entries)


class Layout:
    """The tree of a row, and the arrays that hold it. Arrays are named by their leaf's number, never by its key."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.tables: list[Spec] = []
        self.logs: list[Spec] = []
        self._record: list[Field] = []
        self._count = 0
        self.root = self._branch(description, ())
        self.leaves = self.root.leaves()
        if self._record:
            self.tables.insert(0, Spec(RECORDS, tuple(self._record), on_host=False))

    def _branch(self, description: Description, path: Path) -> Branch:
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        inner = as_size(description["inner"])
        entries = {
            key: self._branch(entry, (*path, key)) if "entries" in entry else self._leaf(entry, (*path, key), inner)
            for key, entry in description["entries"].items()
        }
        return Branch(path, inner, as_names(description["names"], 1 + len(inner)), description["class"], entries)

    def _leaf(self, description: Description, path: Path, inner: Shape) -> Leaf:
        name, kind = f"leaf{self._count}", description["kind"]
        self._count += 1
        if kind == "constant":
            return Fixed(path, description["value"])
        if kind == "objects":
            self.logs.append(plain_spec(f"{name}.objects", torch.uint8, on_host=True))
            return Objects(path, inner, f"{name}.objects")
        dtype, shape = dtype_named(description["dtype"]), as_size(description["shape"])
        if kind == "tensor":
            return self._dense(path, field_of(name, dtype, shape), in_record=description["in_record"])
        if kind != "ragged":
            raise ValueError(f"{kind!r} is not a kind of leaf")
        levels, values = description["levels"], field_of(f"{name}.values", dtype, shape)
        lengths = tuple([f"{name}.lengths{level}" for level in range(1, min(levels, MAX_DEPTH))])
        self.logs += [plain_spec(log, torch.int64, on_host=True) for log in lengths]
        if description["settled"]:
            self.logs.append(Spec(values.name, (values,), on_host=False))
        return Uneven(path, inner, as_names(description["names"], 1 + levels), lengths, values, description["settled"])

    def _dense(self, path: Path, field: Field, *, in_record: bool) -> Dense:
        if field.width == 0:
            return Dense(path, None, field)
        if not in_record:
            self.tables.append(Spec(field.name, (field,), on_host=False))
            return Dense(path, field.name, field)
        offset = self._record[-1].offset + self._record[-1].width if self._record else 0
        self._record.append(field._replace(offset=offset))
        return Dense(path, RECORDS, self._record[-1])
