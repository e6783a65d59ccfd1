"""From the samples' fields to a group for each key: the samples' values under it."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from keyedbatch._collate.options import Options, is_below
from keyedbatch._core.node import Node
from keyedbatch._reading.records import holds_arrays, is_record, numbered, sample_fields
from keyedbatch._rules.dtypes import NUMBERS
from keyedbatch._rules.errors import different_keys, locate
from keyedbatch._rules.keys import Path, as_path

_MISSING = object()


def groups_of(records: Sequence[Any], path: Path, options: Options) -> dict[Any, list[Any]]:
    """`path` is where the records stand in the samples."""
    only_dicts = set(map(type, records)) == {dict}
    if not only_dicts:
        records = [record if isinstance(record, Node) else sample_fields(record) for record in records]
    if options.defaults.entries:
        return _with_defaults(records, path, options)
    keys = list(records[0])
    if sum(map(len, records)) == len(keys) * len(records):
        try:
            if only_dicts:
                return {key: [record[key] for record in records] for key in keys}
            return {key: list(map(dict.__getitem__, records, itertools.repeat(key))) for key in keys}
        except KeyError:
            pass
    number = [dict.keys(record) == set(keys) for record in records].index(False)
    raise different_keys(keys, records[number], f"sample {number}, unlike sample 0", remedy=options.remedies.missing)


def _with_defaults(records: Sequence[Any], path: Path, options: Options) -> dict[Any, list[Any]]:
    """A key with a default is there even if no sample has it, so that all batches have the same keys."""
    keys = dict.fromkeys(itertools.chain.from_iterable(records))
    given = {as_path(key)[0] for key in keys}
    named = [named[len(path)] for named in options.defaults.entries if is_below(named, path)]
    groups = {}
    for key in [*keys, *[name for name in named if name not in given]]:
        group = [dict.get(record, key, _MISSING) for record in records]
        inner = (*path, *as_path(key))
        if _has_numbered_fields(group, inner, options):
            group = [numbered(value) if type(value) is tuple else value for value in group]
        default = _default(group, inner, options)
        lacking = [value is _MISSING for value in group]
        if default is _MISSING and any(lacking):
            raise locate(
                KeyError(f"missing from sample {lacking.index(True)}; {options.remedies.missing}"), *as_path(key)
            )
        is_filled = default is not _MISSING
        groups[key] = [default if is_filled and _is_absent(value, default) else value for value in group]
    return groups


def _is_absent(value: Any, default: Any) -> bool:
    """pandas marks a missing string with NaN. Where the default is a number, NaN is one too."""
    if value is None or value is _MISSING:
        return True
    if isinstance(value, (float, np.floating)):
        return math.isnan(value) and not (default is None or isinstance(default, (*NUMBERS, Tensor, np.ndarray)))
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _has_numbered_fields(group: list[Any], path: Path, options: Options) -> bool:
    """Whether tuples stand for a subtree here, whose leaves the defaults are to fill one by one."""
    tuples = [value for value in group if type(value) is tuple]
    if not tuples or options.dtypes.entries.get(path) is object:
        return False
    if any(is_below(named, path) for named in options.defaults.entries):
        return True
    are_fields = options.takes_fields(path)
    is_absent = any(value is None or value is _MISSING for value in group)
    return is_absent and are_fields and isinstance(options.defaults.get(path), NUMBERS) and holds_arrays(tuples)


def _default(group: list[Any], path: Path, options: Options) -> Any:
    """An absent subtree is an empty one, whose leaves then get their own defaults."""
    defaults = options.defaults
    source = defaults.source(path)
    if any(is_below(named, path) for named in defaults.entries):
        return {}
    if source is None:
        return _MISSING
    default = defaults.entries[source]
    is_whole = options.dtypes.entries.get(path) is object or is_record(default)
    return {} if not is_whole and any(map(is_record, group)) else default
