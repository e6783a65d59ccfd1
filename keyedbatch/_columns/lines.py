"""How an item that is assigned in one list reaches every list that shares it.

A column is a real list, which C code reads without asking us. So a view holds the items itself, and a write is pushed
to it. A *line* is one of a column's lists. When a view is first taken of a line, each of its places gets an id, and
the view's places get the same ids. Ids are filed by *page*, so that a write finds the views that it touches without
looking at the others.
"""

import bisect
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from keyedbatch._sharing import Convert, Link, refresh_links

# Items of these types hold no tensor, and cannot be changed in place.
ATOMS = frozenset([str, bytes, int, float, bool, type(None)])

_PAGE = 512  # ids
_WATCHED_TOGETHER = 16  # places


class Line(list[Any]):
    """A list and what it knows of its sharers. Most lines never have any, and keep these defaults."""

    _window: "Window | None" = None
    _ids: Sequence[int] = ()
    _watchers: dict[int, set[weakref.ref[Link]]] | None = None  # Links of single rows, by group of places.
    _refusal: str | None = None  # Why its items may not change, if they may not.
    _only_atoms: bool = False  # True only if that is known.
    _numbers: Tensor | None = None  # A cache of row numbers, so that reading a few rows does not cost all of them.

    def _set_own(self, place: int, item: Any) -> None:
        """`list.__setitem__`, in a form that Dynamo can trace."""
        super().__setitem__(place, item)


class _Page:
    """The windows that have an id in one range. They keep it alive."""

    __slots__ = ("__weakref__", "windows")

    def __init__(self) -> None:
        self.windows: set[weakref.ref[Window]] = set()


_pages: weakref.WeakValueDictionary[int, _Page] = weakref.WeakValueDictionary()
_next_id = 0


def _page_numbers(ids: Iterable[int]) -> Iterable[int]:
    if isinstance(ids, range) and ids and 0 < ids.step <= _PAGE:
        return range(ids[0] // _PAGE, ids[-1] // _PAGE + 1)
    return {number // _PAGE for number in ids}


class Run(Mapping[int, Any]):
    """New items for consecutive ids."""

    def __init__(self, ids: range, new: list[Any]) -> None:
        self.ids, self.new = ids, new

    def __getitem__(self, number: int) -> Any:
        return self.new[number - self.ids.start]

    def __contains__(self, number: object) -> bool:
        return number in self.ids

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)


class Window:
    """Lines of one length, with an id for each of their places. They keep it alive. Make one under the lock.

    `convert` is applied to each item that arrives.
    """

    __slots__ = ("__weakref__", "_order", "convert", "ids", "lines", "pages", "width")

    def __init__(self, lines: Sequence[Line], ids: Sequence[int], convert: Convert | None = None) -> None:
        self.ids, self.convert, self.width = ids, convert, len(lines[0])
        self.lines = list(map(weakref.ref, lines))
        self._order: list[int] | None = None
        for number, line in enumerate(lines):
            line._window = self
            line._ids = ids if len(lines) == 1 else ids[number * self.width : (number + 1) * self.width]
        self.pages = [_pages.get(number) or _pages.setdefault(number, _Page()) for number in _page_numbers(ids)]
        for page in self.pages:
            page.windows.add(weakref.ref(self, page.windows.discard))

    def _places_of(self, number: int) -> Sequence[int]:
        """Where an id stands. In an expanded view, that is several places."""
        ids = self.ids
        if isinstance(ids, range):
            return [ids.index(number)] if number in ids else []
        if self._order is None:
            self._order = sorted(range(len(ids)), key=ids.__getitem__)
        start = bisect.bisect_left(self._order, number, key=ids.__getitem__)
        return self._order[start : bisect.bisect_right(self._order, number, start, key=ids.__getitem__)]

    def receive(self, changes: Mapping[int, Any]) -> None:
        ids = self.ids
        if isinstance(changes, Run) and is_consecutive(ids) and len(self.lines) == 1 and self.convert is None:
            start, stop, line = max(ids[0], changes.ids.start), min(ids[-1] + 1, changes.ids.stop), self.lines[0]()
            if start < stop and line is not None:
                put_run(line, start - ids[0], changes.new[start - changes.ids.start : stop - changes.ids.start])
            return
        if len(changes) * 8 < len(ids):
            places: Iterable[int] = itertools.chain.from_iterable(map(self._places_of, changes))
        else:
            places = [place for place, number in enumerate(ids) if number in changes]
        for place in places:
            line, item = self.lines[place // self.width](), changes[ids[place]]
            if line is not None:
                put_run(line, place % self.width, [item if self.convert is None else self.convert(item)])


def is_consecutive(numbers: Sequence[int]) -> bool:
    return isinstance(numbers, range) and numbers.step == 1


def give_ids(lines: Iterable[Line]) -> None:
    """Give ids to those of some equally long lines that have none. They get pages of their own."""
    global _next_id
    bare = list({id(line): line for line in lines if line._window is None}.values())
    if bare:
        ids = range(_next_id, _next_id + len(bare) * len(bare[0]))
        _next_id = (ids.stop // _PAGE + 1) * _PAGE
        Window(bare, ids)


def publish(changes: Mapping[int, Any]) -> None:
    """Put new items, by id, into every line that has these ids."""
    windows: set[weakref.ref[Window]] = set()
    for number in _page_numbers(changes.ids if isinstance(changes, Run) else changes):
        windows |= _pages[number].windows
    for reference in windows:
        window = reference()
        if window is not None:
            window.receive(changes)


def put_run(line: Line, start: int, items: list[Any]) -> None:
    """Put items into this line alone, and into the single rows that view it."""
    list.__setitem__(line, slice(start, start + len(items)), items)
    if line._only_atoms and not ATOMS.issuperset(map(type, items)):
        line._only_atoms = False
    if line._watchers:
        for group in range(start // _WATCHED_TOGETHER, (start + len(items) - 1) // _WATCHED_TOGETHER + 1):
            if line._watchers.get(group):
                refresh_links(line._watchers[group])


def watchers_of(line: Line, place: int) -> set[weakref.ref[Link]]:
    if line._watchers is None:
        line._watchers = {}
    return line._watchers.setdefault(place // _WATCHED_TOGETHER, set())


def has_sharers(line: Line) -> bool:
    if line._watchers is not None and any([len(group) > 0 for group in line._watchers.values()]):
        return True
    return line._window is not None and any([len(page.windows) > 1 for page in line._window.pages])
