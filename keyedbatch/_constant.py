"""`Constant`: a value that belongs to the whole batch."""

from typing import Any

from keyedbatch._columns.items import same


class Constant:
    """One number, list, dict or tensor for the whole batch, which no row operation touches."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return same(self.value, other.value) if isinstance(other, Constant) else NotImplemented

    def __repr__(self) -> str:
        return f"Constant({self.value!r})"
