"""Options that may differ from key to key."""

from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from keyedbatch._rules.errors import listed, show
from keyedbatch._rules.keys import Path, as_path

T = TypeVar("T")


class ByKey(Generic[T]):
    """One value for all keys, or a mapping from keys and paths to values, in which `...` stands for the other keys.

    A key reaches every leaf below it, and the longest that reaches a leaf wins. `default` is for leaves that none does.

    >>> pad = ByKey({...: 0, "text": 1, ("text", "labels"): -100}, None)
    >>> pad.get(("x",)), pad.get(("text", "ids")), pad.get(("text", "labels"))
    (0, 1, -100)
    """

    __slots__ = ("default", "entries", "used")

    def __init__(self, option: T | Mapping[Any, T], default: T) -> None:
        self.default = default
        self.used: set[Path] = set()
        # `...` is the empty path, which every other starts with.
        self.entries: dict[Path, T]
        if isinstance(option, dict) or (not isinstance(option, (int, str)) and isinstance(option, Mapping)):
            self.entries = {() if key is ... else as_path(key): value for key, value in option.items()}
        else:
            self.entries = {(): option}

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

    def unused(self) -> list[Path]:
        """The keys and paths that have reached no leaf so far."""
        return [path for path in self.entries if path and path not in self.used]


def check_used(options: Iterable[ByKey[Any]], whose: str) -> None:
    """Refuse misspelt keys, once every leaf has been looked up in every option."""
    unused = {path: None for option in options if option.entries for path in option.unused()}
    if unused:
        raise KeyError(f"the options name keys that are not among {whose}: {listed(map(show, unused))}")


def mask_path(masks: ByKey[Any], path: Path) -> Path | None:
    """Where the mask of a leaf goes. The masks of a subtree form a subtree of the same keys."""
    source = masks.source(path)
    return None if source is None else (*as_path(masks.entries[source]), *path[len(source) :])
