"""The options of `collate`, checked, and what they say about one leaf."""

from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, NamedTuple

from keyedbatch._ragged.masks import Side, check_side
from keyedbatch._ragged.pad import Lengths
from keyedbatch._rules.by_key import ByKey, check_used
from keyedbatch._rules.errors import MAX_DEPTH, locate, too_deep
from keyedbatch._rules.keys import Key, Path, as_path

# An option without entries notes no uses, so all calls can share it.
_UNSET: ByKey[Any] = ByKey({}, None)

_PAD_USAGE = "pad= is True, or maps keys to padding values, as in {'ids': 1} or {...: 1}"


class Rule(NamedTuple):
    pad: complex | None  # None if the leaf is not padded.
    ragged: bool
    dtype: Any
    side: Side
    length: Lengths
    multiple_of: Lengths
    ragged_dims: int
    # A subtree or `...` reaches leaves of every kind. One that is named itself must be of the kind that is asked for.
    is_named: bool


class Remedies(NamedTuple):
    """The parts of errors that name options, of which a `Buffer` has fewer than `collate`."""

    uneven: str = "name this key in pad= or ragged="
    missing: str = "give it to every sample, or name it in defaults="
    objects: str = "to fill in for None, use defaults=, or to keep Python objects, map the key to object in dtypes="


_OF_COLLATE = Remedies()


class Options:
    def __init__(
        self,
        *,
        pad: Mapping[Any, complex | None] | bool | None,
        masks: Mapping[Any, Key] | None,
        ragged: Iterable[Key | EllipsisType],
        side: Side | Mapping[Any, Side],
        length: Lengths | Mapping[Any, Lengths],
        multiple_of: Lengths | Mapping[Any, Lengths],
        dtypes: Mapping[Any, Any] | None,
        defaults: Mapping[Any, Any] | None,
        batch_dims: int,
        ragged_dims: int | Mapping[Any, int],
        max_elements: int,
        remedies: Remedies = _OF_COLLATE,
    ) -> None:
        if batch_dims < 1:
            raise ValueError(f"batch_dims counts the dimension of the samples, so it is at least 1; found {batch_dims}")
        if isinstance(ragged, (bool, EllipsisType)):
            raise ValueError("ragged= lists keys, or is [...] for all that hold sequences")
        self.batch_dims, self.max_elements, self.remedies = batch_dims, max_elements, remedies
        self.pad: ByKey[complex | None] = _mapping({...: 0} if pad is True else pad, _PAD_USAGE)
        self.ragged = ByKey(dict.fromkeys([ragged] if isinstance(ragged, str) else ragged), None) if ragged else _UNSET
        self.masks = _mapping(masks, "masks= maps padded keys to new keys, as in {'ids': 'mask'}")
        self.dtypes = _mapping(dtypes, "dtypes= maps keys to dtypes, as in {'time': torch.float64} or {...: dtype}")
        self.defaults = _mapping(defaults, "defaults= maps keys to values, as in {'weight': 1.0}")
        self.side: ByKey[Side] = ByKey(side, "right")
        self.length: ByKey[Lengths] = ByKey(length, None)
        self.multiple_of: ByKey[Lengths] = ByKey(multiple_of, None)
        self.ragged_dims = ByKey(ragged_dims, 1)
        for choice in (self.side.default, *self.side.entries.values()):
            check_side(choice)
        if length is not None:
            self._check_lengths_are_padded()
        for path, value in list(self.defaults.entries.items()):
            self._spell_out(path, value)
        shapes = self.side, self.length, self.multiple_of, self.ragged_dims
        self._by_leaf = self.pad, self.ragged, self.masks, self.dtypes, *shapes
        self.named = [path for option in self._by_leaf for path in option.entries if path]
        self._named_tops = {path[0] for path in self.named}
        self._for_others: Rule | None = None

    def _check_lengths_are_padded(self) -> None:
        padded = [path for path, value in self.pad.entries.items() if value is not None]
        for path in self.length.entries or [()]:
            if not any([path[: len(other)] == other[: len(path)] for other in padded]):
                raise locate(ValueError("length= needs a padded key; add the key to pad="), *path)

    def _spell_out(self, path: Path, default: Any) -> None:
        """A mapping of defaults also serves the samples that lack only some of its keys."""
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        if isinstance(default, Mapping) and self.dtypes.entries.get(path) is not object:
            self.defaults.entries.pop(path, None)
            for key, value in default.items():
                self.defaults.entries.setdefault((*path, *as_path(key)), value)
                self._spell_out((*path, *as_path(key)), value)

    def rule(self, path: Path) -> Rule:
        if path and path[0] in self._named_tops:
            return self._rule(path)
        if self._for_others is None:
            self._for_others = self._rule(())
        return self._for_others

    def _rule(self, path: Path) -> Rule:
        padding, keeping = self.pad.source(path), self.ragged.source(path)
        pad = None if padding is None else self.pad.entries[padding]
        if pad is not None and padding == keeping:
            raise ValueError("a key is either padded or ragged; a Ragged has its own mask()")
        ragged = keeping is not None and (padding is None or len(padding) <= len(keeping))
        sources = None if pad is None else padding, keeping, self.masks.source(path)
        is_named = bool(path) and (path in sources or path in self.dtypes.entries)
        return Rule(
            None if ragged else pad,
            ragged,
            self.dtypes.get(path),
            self.side.get(path),
            self.length.get(path),
            self.multiple_of.get(path),
            self.ragged_dims.get(path),
            is_named,
        )

    def names_below(self, path: Path) -> bool:
        return any(is_below(named, path) for named in self.named)

    def takes_fields(self, path: Path) -> bool:
        """Whether tuples of tensors here are records. They are not if they are to be padded or kept ragged whole."""
        rule = self.rule(path)
        return (rule.pad is None and not rule.ragged) or self.names_below(path)

    def reaches(self, path: Path) -> bool:
        """Whether an option may change some leaf of this subtree."""
        options = self.pad, self.ragged, self.dtypes, self.defaults
        return self.names_below(path) or any(
            named == path[: len(named)] or is_below(named, path) for option in options for named in option.entries
        )

    def check_used(self) -> None:
        if self.named:
            check_used(self._by_leaf, "those of the samples")


def is_below(path: Path, subtree: Path) -> bool:
    return len(path) > len(subtree) and path[: len(subtree)] == subtree


def _mapping(option: Any, usage: str) -> ByKey[Any]:
    if option is None or option is False:
        return _UNSET
    if not isinstance(option, (dict, Mapping)):
        raise ValueError(f"{usage}; found {option!r:.60}")
    return ByKey(option, None)
