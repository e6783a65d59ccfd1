"""Comparing and assigning the items of a column."""

import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keyedbatch._columns.lines import Line, Run, has_sharers, is_consecutive, publish, put_run, watchers_of
from keyedbatch._sharing import SHARED_OUTSIDE_COMPILED_CODE, Edit, Link, RowSource, locked

# A line, some places in it, and a new item for each.
Segment: TypeAlias = tuple[Line, Sequence[int], list[Any]]


def same(a: Any, b: Any) -> bool:
    """Equality as one bool, for objects that may be or hold tensors and arrays."""
    if a is b:
        return True
    if isinstance(a, (Tensor, np.ndarray)) or isinstance(b, (Tensor, np.ndarray)):
        return type(a) is type(b) and a.shape == b.shape and bool((a == b).all())
    if isinstance(a, list) != isinstance(b, list):  # A column would answer a string with a mask.
        return False
    try:
        return bool(a == b)
    except (ValueError, RuntimeError, TypeError):
        if isinstance(a, dict) and isinstance(b, dict):
            return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
        sequences = isinstance(a, list) or (isinstance(a, tuple) and type(a) is type(b))
        return sequences and len(a) == len(b) and all(map(same, a, b))


def types_of(items: Sequence[Any]) -> set[type]:
    return {type(item) for item in items} if is_dynamo_compiling() else set(map(type, items))


def has_lines(types: set[type]) -> bool:
    return any([issubclass(kind, Line) for kind in types])


def as_lists(value: Any) -> Any:
    """A column as new plain lists, which share nothing with it. Any other value as it is."""
    if not isinstance(value, Line):
        return value
    return list(value) if value._only_atoms else [as_lists(item) for item in value]


class ItemWrite(Edit):
    """New items for places in lines.

    A place that holds a line is written into, as a row of a tensor is, because other columns may hold that very line.
    """

    __slots__ = ("segments",)

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments: list[Segment] = []
        for line, places, items in segments:
            self._add(line, places, items)

    def _add(self, line: Line, places: Sequence[int], items: list[Any]) -> None:
        if not line._only_atoms and any([isinstance(line[place], Line) for place in places]):
            pairs = list(zip(places, items))
            for place, item in pairs:
                if isinstance(line[place], Line):
                    self._add_whole(line[place], item)
            pairs = [(place, item) for place, item in pairs if not isinstance(line[place], Line)]
            places, items = [place for place, _ in pairs], [item for _, item in pairs]
        if has_lines(types_of(items)):
            items = [as_lists(item) for item in items]
        segment = line, places, items
        if line._refusal is not None and _changes(segment):
            raise ValueError(line._refusal)
        if is_dynamo_compiling() and has_sharers(line):
            raise ValueError(SHARED_OUTSIDE_COMPILED_CODE)
        self.segments.append(segment)

    def _add_whole(self, line: Line, items: Any) -> None:
        if not isinstance(items, (list, tuple)) or len(items) != len(line):
            raise ValueError(
                f"this place of the column holds a batch dimension, so it takes a list of {len(line)} items; "
                f"found {items!r:.60}"
            )
        self._add(line, range(len(line)), list(items))

    def target(self) -> object:
        cells = [(line, places) for line, places, _ in self.segments[:1] + self.segments[-1:] if places]
        return tuple([_cell_key(line, places[end]) for line, places in cells for end in (0, -1)])

    def contradicts(self, other: Any) -> bool:
        theirs = other._by_cell() if isinstance(other, ItemWrite) else {}
        return any([not same(item, theirs.get(cell, item)) for cell, item in self._by_cell().items()])

    def _by_cell(self) -> dict[object, Any]:
        return {_cell_key(line, at): item for line, places, items in self.segments for at, item in zip(places, items)}

    def stays_in_process(self) -> bool:
        return any([_changes(segment) for segment in self.segments])

    def commit(self) -> None:
        commit_segments(self.segments)


def _cell_key(line: Line, place: int) -> object:
    return (id(line), place) if line._window is None else line._ids[place]


def _changes(segment: Segment) -> bool:
    line, places, items = segment
    return not all([same(line[place], item) for place, item in zip(places, items)])


def commit_segments(segments: Sequence[Segment]) -> None:
    if is_dynamo_compiling():
        _commit_traced(segments)
        return
    changes: dict[int, Any] = {}
    with locked():
        for line, places, items in segments:
            if not items:
                continue
            if line._window is None and is_consecutive(places):
                put_run(line, places[0], items)
            elif line._window is None:
                for place, item in zip(places, items):
                    put_run(line, place, [item])
            elif len(segments) == 1 and is_consecutive(places) and is_consecutive(line._ids):
                publish(Run(range(line._ids[places[0]], line._ids[places[-1]] + 1), items))
            else:
                changes.update(zip(map(line._ids.__getitem__, places), items))
        if changes:
            publish(changes)


def _commit_traced(segments: Sequence[Segment]) -> None:
    for line, places, items in segments:
        # After a graph break, Dynamo may trace the commit of a write that was planned outside it.
        if has_sharers(line):
            raise ValueError(SHARED_OUTSIDE_COMPILED_CODE)
        for place, item in zip(places, items):
            line._set_own(place, item)
        line._only_atoms = False


class Cell(RowSource):
    """One place in a line."""

    __slots__ = ("line", "place")

    def __init__(self, line: Line, place: int) -> None:
        self.line, self.place = line, place

    def row(self) -> Any:
        return self.line[self.place]

    def plan_row(self, value: Any) -> Edit:
        return ItemWrite([(self.line, [self.place], [value])])

    def watchers(self) -> set[weakref.ref[Link]]:
        return watchers_of(self.line, self.place)
