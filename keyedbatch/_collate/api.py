"""`collate`, and its place in torch's default collation."""

from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._collate.fetched import padded_whole
from keyedbatch._collate.options import Options
from keyedbatch._collate.samples import Collation
from keyedbatch._ops.rows import Fetched
from keyedbatch._private import default_collate_fn_map
from keyedbatch._ragged.masks import MAX_ELEMENTS, Side
from keyedbatch._ragged.pad import Lengths
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._reading.records import is_record
from keyedbatch._rules.dims import as_int
from keyedbatch._rules.keys import Key


def collate(
    samples: Iterable[Any],
    *,
    pad: Mapping[Any, complex | None] | bool | None = None,
    masks: Mapping[Any, Key] | None = None,
    ragged: Iterable[Key | EllipsisType] = (),
    side: Side | Mapping[Any, Side] = "right",
    length: Lengths | Mapping[Any, Lengths] = None,
    multiple_of: Lengths | Mapping[Any, Lengths] = None,
    dtypes: Mapping[Any, Any] | None = None,
    defaults: Mapping[Any, Any] | None = None,
    batch_dims: int = 1,
    ragged_dims: int | Mapping[Any, int] = 1,
    max_elements: int = MAX_ELEMENTS,
) -> Any:
    """Turn samples into one `BatchedDict` with a row for each. Tuples, such as `(features, label)`, go item by item.

    Wherever an option takes a key it takes a path, a subtree for all the leaves below, and `...` for the other keys.

    Args:
        samples: Mappings, dataclasses or pandas rows with the same keys.
        pad: The padding value of each key to pad, or True to pad every numeric key with 0. `None` exempts a key.
        masks: For padded keys, the new key for a mask that is True at real data.
        ragged: The keys to keep unpadded, as `Ragged`.
        side: Where the padding goes, for all padded keys or by key.
        length: The size to pad to, for all padded keys or by key. As in `kb.pad`, it never truncates.
        multiple_of: As in `kb.pad`, for all padded keys or by key.
        dtypes: The dtypes of some keys, masks included. `object` keeps a key's values as they are, in a column.
        defaults: Values for the samples that lack a key, or hold `None` under it.
        batch_dims: How many leading dimensions of the result form its batch size.
        ragged_dims: As in `kb.pad`, for all padded keys or by key.
        max_elements: Refuse a larger padded leaf.

    >>> samples = [{"ids": [5, 6, 7], "label": 1, "text": "a b c"}, {"ids": [8], "label": 0, "text": "d"}]
    >>> kb.collate(samples, pad={"ids": 0}, masks={"ids": "mask"})
    BatchedDict[2]
      ids    [2, 3] int64 cpu
      label  [2] int64 cpu
      text   ['a b c', 'd']
      mask   [2, 3] bool cpu
    """
    whole = samples.whole() if type(samples) is Fetched and not (dtypes or defaults or batch_dims != 1) else None
    if whole is not None and not (pad or masks or ragged):
        return whole
    options = Options(
        pad=pad,
        masks=masks,
        ragged=ragged,
        side=side,
        length=length,
        multiple_of=multiple_of,
        dtypes=dtypes,
        defaults=defaults,
        batch_dims=as_int(batch_dims),
        ragged_dims=ragged_dims,
        max_elements=max_elements,
    )
    padded = padded_whole(whole, options) if whole is not None and whole.batch_size[0] else None
    if padded is not None:
        return padded
    samples = samples if type(samples) is list else _as_list(samples)
    if not samples:
        raise ValueError("there are no samples, so the keys are unknown; skip an empty batch")
    collation = Collation(options)
    result = collation.samples(samples)
    options.check_used()
    collation.check_padded()
    return result


def _as_list(samples: Iterable[Any]) -> list[Any]:
    name = type(samples).__name__
    if isinstance(samples, str) or (is_record(samples) and not isinstance(samples, tuple)):
        raise ValueError(f"expected a sequence of samples, found one {name}; put it in a list")
    if hasattr(type(samples), "columns"):  # A table iterates over its columns, or their names.
        raise ValueError(f"expected a sequence of samples, found a {name}; BatchedDict and kb.from_arrow take tables")
    return list(samples)


def _default_collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if type(samples) is Fetched:
        samples.forget_one_look()
    return collate(samples)


default_collate_fn_map[BatchedDict] = _default_collate
default_collate_fn_map[Ragged] = _default_collate
