"""One leaf from the samples' values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from keyedbatch._collate.options import Options, Rule
from keyedbatch._columns import nesting
from keyedbatch._columns.column import Column
from keyedbatch._columns.lines import ATOMS
from keyedbatch._constant import Constant
from keyedbatch._core.pairs import the_constant
from keyedbatch._packing.buffers import LARGE_BYTES, is_dense
from keyedbatch._ragged.flat import join
from keyedbatch._ragged.pad import pad_nest
from keyedbatch._ragged.parse import Nest, check_nesting, flatten
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.protocols import SEQUENCES, array_items
from keyedbatch._reading.records import is_record
from keyedbatch._rules.dtypes import NUMBERS, cast, from_array, is_blank, is_numeric_array
from keyedbatch._rules.errors import NotNumbersError, listed, show
from keyedbatch._rules.keys import Path


def stack_alike(group: Sequence[Any], *, in_worker: bool) -> Tensor | None:
    """The quick way for a group that starts with a tensor or an array. None unless all are alike."""
    first = group[0]
    if isinstance(first, Tensor) and first.is_nested:
        return None
    is_shareable = in_worker and (not isinstance(first, Tensor) or is_dense(first))
    shared = is_shareable and first.nbytes * len(group) >= LARGE_BYTES
    if shared or isinstance(first, np.ndarray):
        kind, dtype, shape = type(first), first.dtype, first.shape
        if not all([type(item) is kind and item.dtype == dtype and item.shape == shape for item in group]):
            return None
        if kind is np.ndarray and is_numeric_array(first):
            return default_collate(list(map(from_array, group))) if shared else from_array(np.array(group))
        return default_collate(list(group)) if kind is Tensor and first.is_cpu else None
    try:
        return torch.stack(group)  # type: ignore[arg-type]
    except (RuntimeError, TypeError, ValueError):  # The careful way names the samples that differ.
        return None


def as_column(group: Sequence[Any]) -> Any:
    return nesting.build(list(group), (len(group),))


def make_leaf(
    group: Sequence[Any], kinds: set[type], path: Path, rule: Rule, options: Options, *, with_mask: bool
) -> tuple[Any, Tensor | None]:
    """The leaf, and its mask if it is padded numbers and one is wanted. `kinds` are the types in `group`."""
    if Constant in kinds:
        return the_constant(group, "sample"), None
    if rule.dtype is object or (not rule.is_named and (kinds == {str} or Column in kinds)):
        return as_column(group), None
    try:
        return _numbers(group, kinds, path, rule, options, with_mask=with_mask)
    except NotNumbersError as error:
        check_nesting(group)
        _check_no_records(group, kinds, options)
        if rule.is_named:
            raise ValueError(str(error)) from None
        if _has_numbers(group):
            raise ValueError(f"{error}; {options.remedies.objects}") from None
    if kinds == {type(None)}:
        return None, None
    return as_column(group if kinds <= ATOMS else [_as_item(value) for value in group]), None


def _numbers(
    group: Sequence[Any], kinds: set[type], path: Path, rule: Rule, options: Options, *, with_mask: bool
) -> tuple[Any, Tensor | None]:
    # Padding to further batch dimensions adds rows to a `Ragged`, and leaves the rows themselves as they are.
    stays_ragged = Ragged in kinds and (rule.pad is None or (options.batch_dims > 1 and not rule.is_named))
    if stays_ragged and kinds == {Ragged}:
        ragged = Ragged._of(join([value._flat.lowered(0) for value in group], torch.stack))
        return ragged if rule.dtype is None else ragged._map(lambda values: cast(values, rule.dtype)), None
    is_padded = rule.pad is not None and not stays_ragged
    limit = options.max_elements if is_padded else None
    nest = Nest(group, of_samples=True, keeps_columns=not rule.is_named, max_elements=limit)
    if stays_ragged or (rule.ragged and (rule.is_named or nest.has_sequences())):
        return Ragged(nest, dtype=rule.dtype), None
    if is_padded:
        return pad_nest(
            nest,
            rule.pad,
            side=rule.side,
            length=rule.length,
            multiple_of=rule.multiple_of,
            dtype=rule.dtype,
            with_mask=with_mask,
            ragged_dims=rule.ragged_dims,
            max_elements=options.max_elements,
        )
    return nest.dense(rule.dtype, _how_to_pad(path, options) if nest.has_sequences() else ""), None


def _how_to_pad(path: Path, options: Options) -> str:
    given = f" (the options name {listed(map(show, dict.fromkeys(options.named)))})" if options.named else ""
    return f"{options.remedies.uneven}{given}" if path else "pass pad=True"


def _check_no_records(group: Sequence[Any], kinds: set[type], options: Options) -> None:
    records = [is_record(value) for value in group] if not kinds <= ATOMS else []
    if any(records) and not all(records):
        other = records.index(False)
        raise ValueError(
            f"sample {records.index(True)} has fields here, but sample {other} has {group[other]!r:.60}; drop that "
            f"sample, or {options.remedies.objects}"
        ) from None


def _has_numbers(items: Sequence[Any]) -> bool:
    """A `Column` is objects on purpose, and an empty tensor holds nothing."""
    while items:
        kinds = set(map(type, items))
        if any(issubclass(kind, (*NUMBERS, Ragged)) for kind in kinds):
            return True
        if any(issubclass(kind, (Tensor, np.ndarray)) for kind in kinds) and any(map(_is_data, items)):
            return True
        if kinds <= ATOMS:
            return False
        items = flatten([item for item in items if isinstance(item, SEQUENCES) and not isinstance(item, Column)])
    return False


def _is_data(item: Any) -> bool:
    return (isinstance(item, Tensor) and not is_blank(item)) or (is_numeric_array(item) and item.size > 0)


def _as_item(value: Any) -> Any:
    """Arrays of objects, and empty tensors, stand for lists."""
    if isinstance(value, np.ndarray):
        return array_items(value)
    return value.tolist() if is_blank(value) else value
