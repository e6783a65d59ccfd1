"""`Column`, as users meet it."""

import copy
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, SupportsIndex

import torch

from keyedbatch._columns.items import ItemWrite, as_lists
from keyedbatch._columns.lines import Line


class Column(Line):
    """A list of objects with an item for each row. Under more batch dimensions, it is nested to the batch size.

    Its length is fixed, and an item that is assigned shows in every container and view that shares it. Comparing it
    with a string gives a mask. Make one yourself to keep numbers, or an empty list, from becoming a tensor.

    >>> b = BatchedDict(id=["a", "b", "a"], score=kb.Column([123456789, 0.5, None]))
    >>> b[b["id"] != "b"]["score"]
    [123456789, None]
    >>> b[1:]["id"][0] = "z"
    >>> b["id"]
    ['a', 'z', 'a']
    """

    __module__ = "keyedbatch"  # Pickles name it by this.

    def __setitem__(self, index: SupportsIndex | slice, value: Any) -> None:
        if isinstance(index, slice):
            places, items = range(len(self))[index], list(value)
            if len(items) != len(places):
                self._refuse_resizing()
        else:
            place = operator.index(index)
            if not -len(self) <= place < len(self):
                raise IndexError(f"index {place} is out of range for a column of {len(self)} rows")
            places, items = range(place % len(self), place % len(self) + 1), [value]
        ItemWrite([(self, places, items)]).commit()

    def _refuse_resizing(self, *args: object) -> NoReturn:
        raise ValueError(
            "a column has one item for each row, so its length is fixed; join or index the container, or change a "
            "list() of it"
        )

    append = extend = insert = pop = remove = clear = __delitem__ = _refuse_resizing

    def __iadd__(self, other: Iterable[Any]) -> list[Any]:  # type: ignore[override, misc]
        return [*self, *other]

    def __imul__(self, times: SupportsIndex) -> list[Any]:  # type: ignore[override]
        return list(self) * times

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        self[:] = sorted(self, key=key, reverse=reverse)

    def reverse(self) -> None:
        self[:] = self[::-1]

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return torch.tensor(_matches(self, other), dtype=torch.bool, device="cpu")
        return list.__eq__(self, other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else list.__ne__(self, other)

    def __copy__(self) -> "Column":
        duplicate = Column(self if self._only_atoms else [_copied(item) for item in self])
        duplicate._only_atoms = self._only_atoms
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> "Column":
        return Column(self if self._only_atoms else [copy.deepcopy(item, memo) for item in self])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Column, (as_lists(self),)


def _copied(item: Any) -> Any:
    return item.__copy__() if isinstance(item, Column) else item


def _matches(column: Column, text: str) -> list[Any]:
    return [
        _matches(item, text) if isinstance(item, Column) else isinstance(item, str) and item == text for item in column
    ]


torch.serialization.add_safe_globals([Column])
