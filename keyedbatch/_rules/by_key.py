"""Options that may differ from key to key."""

from collections.abc import Iterable, Mapping
from types import NoneType
from typing import Any, Generic, TypeVar

from keyedbatch._rules.errors import listed, show
from keyedbatch._rules.keys import Path, as_path

T = TypeVar("T")

_SINGLE = (int, str, NoneType)  # These are told from a mapping far sooner than `Mapping` can.


class ByKey(Generic[T]):
    """One value for all keys, or a mapping from keys and paths to values, in which `...` stands for the other keys.

    A key reaches every leaf below it, and the longest that reaches a leaf wins. `default` is for leaves that none does.

    >>> pad = ByKey({...: 0, "text": 1, ("text", "labels"): -100}, None)
    >>> pad.get(("x",)), pad.get(("text", "ids")), pad.get(("text", "labels"))
    (0, 1, -100)
    """

    __slots__ = ("default", "entries", "used")

    def __init__(self, option: T | Mapping[Any, T], default: T) -> None:
        self.used: set[Path] = set()
        self.entries: dict[Path, T] = {}  # `...` is the empty path, which every other starts with.
        if isinstance(option, _SINGLE) or not isinstance(option, (dict, Mapping)):
            self.default: T = option
            return
        self.default = default
        for key, value in option.items():
            self.entries[() if key is ... else as_path(key)] = value

    def source(self, path: Path) -> Path | None:
        """The entry that decides for `path`: `path` itself, a subtree above it, `()` for `...`, or None."""
        found: Path | None = () if () in self.entries else None
        while path and self.entries:
            if path in self.entries:
                self.used.add(path)
                found = found or path
            path = path[:-1]
        return found

    def get(self, path: Path) -> T:
        source = self.source(path) if self.entries else None
        return self.default if source is None else self.entries[source]


def check_used(options: Iterable[ByKey[Any]], whose: str) -> None:
    """Refuse misspelt keys, once every leaf has been looked up in every option."""
    unused = [path for option in options for path in option.entries if path and path not in option.used]
    if unused:
        raise KeyError(
            f"the options name keys that are not among {whose}: {listed(map(show, dict.fromkeys(unused)))}. A nested "
            "key is one tuple, as in [('obs', 'ids')] or {('obs', 'ids'): 0}"
        )


def mask_path(masks: ByKey[Any], path: Path) -> Path | None:
    """Where the mask of a leaf goes. The masks of a subtree form a subtree of the same keys."""
    source = masks.source(path)
    return None if source is None else (*as_path(masks.entries[source]), *path[len(source) :])
