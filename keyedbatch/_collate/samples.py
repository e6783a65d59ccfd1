"""Walk the samples together: tuples item by item, and records key by key."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import get_worker_info

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._collate.batch_dims import check_aligned, with_batch_dims
from keyedbatch._collate.groups import groups_of
from keyedbatch._collate.leaves import as_column, make_leaf, stack_alike
from keyedbatch._collate.options import Options, Rule
from keyedbatch._columns.column import Column
from keyedbatch._columns.lines import ATOMS
from keyedbatch._core.fitting import regroup
from keyedbatch._core.node import Node, has_shape, make, set_depth
from keyedbatch._core.values import read_item
from keyedbatch._ops.combine import stack
from keyedbatch._reading.records import (
    field_names,
    holds_arrays,
    is_labelled_row,
    is_record,
    numbered,
    own_size,
    sample_fields,
)
from keyedbatch._rules.by_key import mask_path
from keyedbatch._rules.dtypes import NUMBERS
from keyedbatch._rules.errors import MAX_DEPTH, listed, locate, too_deep
from keyedbatch._rules.keys import Path, as_path
from keyedbatch._transfer import beside

# Values of these types need no reading, and have no fields.
_LEAVES = ATOMS | {list, np.ndarray}


class Collation:
    """One call of `collate`."""

    def __init__(self, options: Options) -> None:
        self.options, self.in_worker = options, get_worker_info() is not None
        self.masks: list[tuple[Path, Tensor]] = []  # Those made so far for the container in hand.
        self.groups: dict[Path, Sequence[Any]] = {}  # The samples' values for its leaves, if `batch_dims` needs them.
        self.has_padded = False  # Whether `pad` has reached any sequence of numbers.
        self.has_kept_records = False  # Whether lists of records outside any key were left as they are.

    def check_padded(self) -> None:
        if self.has_kept_records and not self.has_padded and self.options.rule(()).pad is not None:
            raise ValueError(
                "pad= has nothing to pad, since a list of records stays with its sample; put the records in a tuple "
                "to collate them item by item, or drop pad="
            )

    def samples(self, samples: Sequence[Any]) -> Any:
        kinds = set(map(type, samples))
        if kinds == {dict}:
            return self._container(samples)
        if kinds == {tuple}:
            return self._items(samples, 0)
        sequences = [isinstance(sample, (tuple, list)) for sample in samples]
        if not any(sequences):
            return self._item([sample_fields(sample) if _is_pandas_row(sample) else sample for sample in samples], 0)
        numbers = kinds == {list} and all(isinstance(item, NUMBERS) for sample in samples for item in sample)
        if numbers and self.options.rule(()).pad is not None:
            raise ValueError("samples that are lists collate item by item; to pad sequences of numbers, use kb.pad")
        if not all(sequences):
            other = sequences.index(False)
            raise ValueError(
                f"sample {sequences.index(True)} is a tuple or list, but sample {other} is {samples[other]!r:.60}; "
                "give all samples one form, or drop this one"
            )
        return self._items(samples, 0)

    def _items(self, tuples: Sequence[Any], depth: int) -> tuple[Any, ...]:
        if depth >= MAX_DEPTH:
            raise too_deep()
        _check_lengths(tuples, "to pad sequences, use kb.pad, or a list inside each sample's tuple")
        _check_field_names(tuples)
        items = [self._item(group, depth + 1) for group in zip(*tuples)]
        is_named = hasattr(tuples[0], "_fields") and len(set(map(type, tuples))) == 1
        return type(tuples[0])(*items) if is_named else tuple(items)

    def _item(self, group: Sequence[Any], depth: int) -> Any:
        """What stands outside any key. Tuples stay tuples here, since the loop that gets the batch unpacks them."""
        if isinstance(group[0], tuple) and all(isinstance(value, tuple) for value in group):
            has_records = any(is_record(item) for value in group for item in value)
            if has_records or all(map(field_names, group)) or holds_arrays(group):
                return self._items(group, depth)
        elif all(map(is_record, group)):
            return self._container(group)
        leaf = self._value(group, (), None)
        if not isinstance(leaf, Column):
            return leaf
        self.has_kept_records |= any(is_record(item) for value in group if type(value) is list for item in value)
        return list(leaf)

    def _container(self, records: Sequence[Any]) -> Node:
        options, self.masks, self.groups = self.options, [], {}
        node: Any = self._node(records, ())
        if options.batch_dims > 1 and options.pad.entries:
            check_aligned(node, self.groups, options)
        for path, mask in self.masks:
            if path in node:
                raise locate(ValueError("the samples already have this key; choose another for the mask"), *path)
            source = options.dtypes.source(path)  # `...` is about the data.
            node[path] = mask.to(options.dtypes.entries[source]) if source else mask
        if options.batch_dims == 1:
            return node  # type: ignore[no-any-return]
        result, size = with_batch_dims(node, options), own_size(records[0])
        if size is not None and len(size) == options.batch_dims - 1:
            result.names = [None, *getattr(records[0], "names", [None] * len(size))]
        return result

    def _node(self, records: Sequence[Any], path: Path) -> Node:
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        first, rows = records[0], len(records)
        entries: dict[Any, Any] = {}
        has_paths = False
        for key, group in groups_of(records, path, self.options).items():
            inner = (*path, key) if type(key) is str else (*path, *as_path(key))
            has_paths = has_paths or not isinstance(key, str)
            try:
                entries[key] = self._value(group, inner, first)
            except Exception as error:
                raise locate(error, *inner[len(path) :]) from error.__cause__
        if has_paths:
            return regroup(BatchedDict(entries, [rows]), (rows,), depth=len(path))
        like: Any = first if isinstance(first, Node) else BatchedDict
        size = None if has_shape(entries) else (rows,)
        return make(like, entries, ndim=1, size=size, names=None, depth=len(path))  # type: ignore[no-any-return]

    def _value(self, group: Sequence[Any], path: Path, parent: Any) -> Any:
        """`parent` is the record of the first sample that this group's first value came from."""
        rule = self.options.rule(path)
        is_plain = rule.pad is None and rule.dtype is None and not (rule.ragged or rule.is_named)
        if is_plain and isinstance(group[0], (Tensor, np.ndarray)):
            stacked = stack_alike(group, in_worker=self.in_worker)
            if stacked is not None:
                return stacked
        if rule.dtype is object and path in self.options.dtypes.entries:
            return as_column(group)
        kinds = set(map(type, group))
        if kinds == {dict}:
            return self._node(group, path)
        if not kinds <= _LEAVES and not (kinds == {Tensor} and not group[0].is_nested):
            _check_labels(group, kinds, rule)
            group = [read_item(value) for value in group]
            kinds = set(map(type, group))
            if all(map(is_record, group)):
                return self._child(group, path, parent)
            if kinds == {tuple} and holds_arrays(group) and self.options.takes_fields(path):
                _check_lengths(group, f"to read tuples as sequences, {self.options.remedies.uneven}")
                return self._node([numbered(value) for value in group], path)
        return self._leaf(group, kinds, path, rule)

    def _child(self, group: Sequence[Any], path: Path, parent: Any) -> Node:
        """A nested container keeps the batch dimensions that it has beyond its parent's, unless options change them."""
        extra = isinstance(group[0], Node) and group[0]._ndim > (parent._ndim if isinstance(parent, Node) else 0)
        if extra and not self.options.reaches(path):
            with contextlib.suppress(ValueError, KeyError):  # `_node` names the samples that differ.
                stacked: Node = stack(group)
                set_depth(stacked, len(path))
                return stacked
        return self._node(group, path)

    def _leaf(self, group: Sequence[Any], kinds: set[type], path: Path, rule: Rule) -> Any:
        masks = self.options.masks
        if path in masks.entries and path and rule.pad is None:
            raise ValueError("a mask needs a padded key; add the key to pad=, or use the mask() of its Ragged")
        target = mask_path(masks, path) if masks.entries and path else None
        leaf, mask = make_leaf(group, kinds, path, rule, self.options, with_mask=target is not None)
        if rule.pad is not None and isinstance(leaf, Tensor) and leaf.ndim > 1:
            self.has_padded = True
        if self.options.batch_dims > 1:
            self.groups[path] = group
        if mask is not None and target is not None:
            self.masks.append((target, beside(mask, leaf)))
        return leaf


def _is_pandas_row(sample: Any) -> bool:
    return not is_record(sample) and is_labelled_row(sample)


def _check_labels(group: Sequence[Any], kinds: set[type], rule: Rule) -> None:
    """pandas rows inside a sample are read by position. Only sequences may then have labels of their own."""
    if rule.dtype is object or not any(hasattr(kind, "iloc") and not hasattr(kind, "columns") for kind in kinds):
        return
    rows = [(number, list(value.keys())) for number, value in enumerate(group) if _is_pandas_row(value)]
    are_sequences = rule.pad is not None or rule.ragged
    orders: dict[frozenset[str], tuple[int, list[str]]] = {}
    for number, labels in rows:
        first, expected = orders.setdefault(frozenset(labels if are_sequences else ()), (number, labels))
        if labels != expected:
            raise ValueError(
                f"sample {first} has the labels {listed(map(repr, expected))}, but sample {number} has "
                f"{listed(map(repr, labels))}; pass to_dict() of each to match by label, or to_numpy() by position"
            )


def _check_field_names(tuples: Sequence[Any]) -> None:
    if len(set(map(type, tuples))) == 1:
        return
    named = [(number, tuple(names)) for number, names in enumerate(map(field_names, tuples)) if names]
    for number, names in named:
        if names != named[0][1]:
            raise ValueError(
                f"sample {named[0][0]} has the fields {named[0][1]}, but sample {number} has {names}; give all "
                "samples the same fields in the same order, or pass dicts"
            )


def _check_lengths(tuples: Sequence[Any], remedy: str) -> None:
    lengths = list(map(len, tuples))
    if lengths.count(lengths[0]) != len(lengths):
        other = [length == lengths[0] for length in lengths].index(False)
        raise ValueError(f"sample 0 has {lengths[0]} items, but sample {other} has {lengths[other]}; {remedy}")
