"""Turn a sequence of samples into one container."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._columns import nesting
from keyedbatch._core.fitting import regroup
from keyedbatch._core.node import Node, has_shape, make, nodes_of, set_depth
from keyedbatch._core.values import size_of_rank
from keyedbatch._ops.combine import stack
from keyedbatch._ops.rows import Fetched
from keyedbatch._packing.buffers import LARGE_BYTES, is_dense
from keyedbatch._private import default_collate_fn_map
from keyedbatch._ragged.flat import join
from keyedbatch._ragged.masks import MAX_ELEMENTS, Side, check_side
from keyedbatch._ragged.pad import Lengths, pad_nest
from keyedbatch._ragged.parse import SEQUENCES, Nest, check_nesting, flatten
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape, as_int
from keyedbatch._rules.dtypes import NUMBERS, cast, from_array, is_numeric_array
from keyedbatch._rules.errors import MAX_DEPTH, NotNumbersError, different_keys, listed, locate, show, too_deep
from keyedbatch._rules.keys import Key, Path, as_path


def collate(
    samples: Iterable[Any],
    *,
    pad: Mapping[Any, complex] | bool | None = None,
    masks: Mapping[Any, Key] | None = None,
    ragged: Iterable[Key] = (),
    side: Side = "right",
    multiple_of: Lengths | Mapping[Any, Lengths] = None,
    dtypes: Mapping[Any, Any] | None = None,
    batch_dims: int = 1,
    ragged_dims: int | Mapping[Any, int] = 1,
    max_elements: int = MAX_ELEMENTS,
) -> Any:
    """Turn mappings into one `BatchedDict` with a row for each. Tuples, such as `(features, label)`, go item by item.

    Args:
        samples: Mappings with the same keys, holding tensors, arrays, numbers, lists, strings or further mappings.
        pad: The padding value of each key or path to pad, or True to pad every numeric key with 0.
        masks: For padded keys, the new key or path for a mask that is True at real data.
        ragged: The keys or paths to keep unpadded, as `Ragged`.
        side: Where the padding goes.
        multiple_of: As in `kb.pad`, for all padded keys, or as a mapping by key.
        dtypes: The dtypes of some keys, masks included. `object` keeps a key's values as they are, in a column.
        batch_dims: How many leading dimensions of the result form its batch size.
        ragged_dims: As in `kb.pad`, for all padded keys, or as a mapping by key.
        max_elements: Refuse a larger padded leaf.

    >>> samples = [{"ids": [5, 6, 7], "label": 1, "text": "a b c"}, {"ids": [8], "label": 0, "text": "d"}]
    >>> kb.collate(samples, pad={"ids": 0}, masks={"ids": "mask"})
    BatchedDict[2]
      ids    [2, 3] int64 cpu
      label  [2] int64 cpu
      text   ['a b c', 'd']
      mask   [2, 3] bool cpu
    """
    has_options = pad or masks or ragged or dtypes or batch_dims != 1
    whole = samples.whole() if type(samples) is Fetched and not has_options else None
    if whole is not None:
        return whole
    if type(samples) is not list and isinstance(samples, (Mapping, str)):
        raise ValueError(f"expected a sequence of samples, found one {type(samples).__name__}; put it in a list")
    samples = samples if type(samples) is list else list(samples)
    if not samples:
        raise ValueError("there are no samples, so the keys are unknown; skip an empty batch")
    plan = _Plan(pad, masks, ragged, side, multiple_of, dtypes, as_int(batch_dims), ragged_dims, max_elements)
    result = plan.collate(samples, 0)
    if plan.unused:
        raise KeyError(f"the options name keys that are not leaves of the samples: {listed(map(show, plan.unused))}")
    return result


def _by_path(option: Mapping[Any, Any] | None) -> dict[Path, Any]:
    return {as_path(key): value for key, value in option.items()} if option else {}


def _per_key(option: Any, default: Any) -> tuple[dict[Path, Any], Any]:
    """An option's values by path, and its value for all other keys."""
    return (
        ({}, option)
        if option is None or type(option) is int or not isinstance(option, Mapping)
        else (_by_path(option), default)
    )


def _has_numbers(items: Sequence[Any]) -> bool:
    while items:
        kinds = set(map(type, items))
        if any(issubclass(kind, (*NUMBERS, Tensor)) for kind in kinds):
            return True
        if np.ndarray in kinds and any(map(is_numeric_array, items)):
            return True
        items = flatten([item for item in items if isinstance(item, SEQUENCES)]) if kinds != {str} else []
    return False


def _repeated(column: Any, size: Shape) -> Any:
    """Repeat each sample's constant over the sample's own batch dimensions."""
    if isinstance(column, list) and size:
        return [_repeated(item, size[1:]) for item in column]
    return nesting.nest(nesting.items_of(column, size), size)


def _groups(samples: Sequence[Any], keys: list[Any]) -> list[list[Any]]:
    """For each key, the samples' values."""
    kinds = set(map(type, samples))
    if all(kind is dict or issubclass(kind, Node) for kind in kinds) and sum(map(len, samples)) == len(keys) * len(
        samples
    ):
        try:
            if kinds == {dict}:
                return [[sample[key] for sample in samples] for key in keys]
            return [list(map(dict.__getitem__, samples, itertools.repeat(key))) for key in keys]
        except KeyError:
            pass
    for number, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise ValueError(f"sample 0 has a mapping here, but sample {number} has {sample!r:.60}")
        if set(sample.keys()) != set(keys):
            raise different_keys(keys, sample.keys(), f"sample {number}, unlike sample 0")
    return [[sample[key] for sample in samples] for key in keys]


class _Plan:
    """The options of one call, by path, and the masks made so far."""

    def __init__(
        self,
        pad: Mapping[Any, complex] | bool | None,
        masks: Mapping[Any, Key] | None,
        ragged: Iterable[Key],
        side: Side,
        multiple_of: Lengths | Mapping[Any, Lengths],
        dtypes: Mapping[Any, Any] | None,
        batch_dims: int,
        ragged_dims: int | Mapping[Any, int],
        max_elements: int,
    ) -> None:
        check_side(side)
        if batch_dims < 1:
            raise ValueError(f"batch_dims counts the dimension of the samples, so it is at least 1; found {batch_dims}")
        if pad is not None and not isinstance(pad, (bool, Mapping)):
            raise ValueError(f"pad= is True, or maps keys to padding values as in {{'ids': 0}}; found {pad!r}")
        if (masks and not isinstance(masks, Mapping)) or isinstance(ragged, bool):
            raise ValueError("masks= maps padded keys to new keys, as in {'ids': 'mask'}, and ragged= lists keys")
        self.side, self.batch_dims, self.max_elements = side, batch_dims, max_elements
        self.multiples, self.multiple = _per_key(multiple_of, None)
        self.ranks, self.rank = _per_key(ragged_dims, 1)
        self.pad_all = pad is True
        self.pad = {} if isinstance(pad, bool) else _by_path(pad)
        self.masks = {path: as_path(key) for path, key in _by_path(masks).items()} if masks else {}
        self.ragged = {as_path(key) for key in ([ragged] if isinstance(ragged, str) else ragged)} if ragged else set()
        self.dtypes = _by_path(dtypes)
        self.unused = dict.fromkeys([*self.pad, *self.masks, *self.ragged, *self.dtypes, *self.multiples, *self.ranks])
        self.named = frozenset(self.unused)
        self.made: list[tuple[Path, Tensor]] = []
        self.in_worker = get_worker_info() is not None
        for path in self.unused:
            if path in self.ragged and (path in self.pad or path in self.masks):
                raise locate(ValueError("a key is either padded or ragged; a Ragged has its own mask()"), *path)
            if path in self.masks and path not in self.pad and not self.pad_all:
                raise locate(ValueError("a mask needs a padded key; add the key to pad="), *path)

    def collate(self, samples: Sequence[Any], depth: int) -> Any:
        first = samples[0]
        if isinstance(first, (dict, Mapping)):
            return self._container(samples)
        if depth >= MAX_DEPTH:
            raise too_deep()
        if not isinstance(first, (tuple, list)) or (depth and not any(isinstance(item, Mapping) for item in first)):
            return self._leaf(samples, ())
        if self.pad_all and isinstance(first, list) and all(isinstance(item, NUMBERS) for item in first):
            raise ValueError("samples that are lists collate item by item; to pad sequences of numbers, use kb.pad")
        for number, sample in enumerate(samples):
            if not isinstance(sample, (tuple, list)) or len(sample) != len(first):
                raise ValueError(
                    f"sample 0 has {len(first)} items, but sample {number} does not; to pad sequences, use kb.pad"
                )
        items = [self.collate(group, depth + 1) for group in zip(*samples)]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)

    def _container(self, samples: Sequence[Any]) -> Any:
        self.made = []
        node: Any = self._node(samples, ())
        for path, mask in self.made:
            if path in node:
                raise locate(ValueError("the samples already have this key; choose another for the mask"), *path)
            self.unused.pop(path, None)
            node[path] = mask.to(self.dtypes.get(path, torch.bool))
        if self.batch_dims == 1:
            return node
        size = size_of_rank(node, self.batch_dims)
        for child in nodes_of(node):
            dict.update(child, {key: _repeated(leaf, size) for key, leaf in child.items() if isinstance(leaf, list)})
        node = regroup(node, size)
        if isinstance(samples[0], Node) and samples[0]._ndim == self.batch_dims - 1 and samples[0]._names:
            node.names = [None, *samples[0].names]
        return node

    def _node(self, samples: Sequence[Any], path: Path) -> Node:
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        first = samples[0]
        keys = list(first.keys())
        entries: dict[Any, Any] = {}
        nested = False
        for key, group in zip(keys, _groups(samples, keys)):
            inner = (*path, key) if type(key) is str else (*path, *as_path(key))
            nested = nested or not isinstance(key, str)
            try:
                is_mapping = not isinstance(group[0], Tensor) and isinstance(group[0], Mapping)
                entries[key] = self._child(group, inner, first) if is_mapping else self._leaf(group, inner)
            except Exception as error:
                raise locate(error, *inner[len(path) :]) from error.__cause__
        like: Any = first if isinstance(first, Node) else BatchedDict
        if nested:
            return regroup(BatchedDict(entries, [len(samples)]), (len(samples),), depth=len(path))
        size = None if has_shape(entries) else (len(samples),)
        return make(like, entries, ndim=1, size=size, names=None, depth=len(path))  # type: ignore[no-any-return]

    def _child(self, group: Sequence[Any], path: Path, parent: Any) -> Node:
        """A nested container keeps the batch dimensions that it has beyond its parent's, unless options change them."""
        extra = isinstance(group[0], Node) and group[0]._ndim > (parent._ndim if isinstance(parent, Node) else 0)
        if extra and not self.pad_all and not any(named[: len(path)] == path for named in self.named):
            with contextlib.suppress(ValueError, KeyError):  # `_node` names the samples that differ.
                stacked: Node = stack(group)
                set_depth(stacked, len(path))
                return stacked
        return self._node(group, path)

    def _leaf(self, group: Sequence[Any], path: Path) -> Any:
        first = group[0]
        if isinstance(first, (Tensor, np.ndarray)) and not self.pad_all and path not in self.named:
            stacked = self._stack(group)
            if stacked is not None:
                return stacked
        self.unused.pop(path, None)
        dtype = self.dtypes.get(path)
        if dtype is object:
            return nesting.build(list(group), (len(group),)) if path else list(group)
        padded = path in self.pad or (self.pad_all and path not in self.ragged)
        if not padded and all(isinstance(value, Ragged) for value in group):
            ragged = Ragged._of(join([value._flat.lowered(0) for value in group], torch.stack))
            return ragged if dtype is None else ragged._map(lambda values: cast(values, dtype))
        try:
            nest = Nest(group, of_samples=True, max_elements=self.max_elements if padded else None)
            if path in self.ragged:
                return Ragged(nest, dtype=dtype)
            if not padded:
                given = f" (the options name {listed(map(show, self.named))})" if self.named else ""
                return nest.dense(dtype, f"name this key in pad= or ragged={given}" if path else "pass pad=True")
            value, masked = self.pad.get(path, 0), path in self.masks
            multiple, rank = self.multiples.get(path, self.multiple), self.ranks.get(path, self.rank)
            tensor, mask = pad_nest(nest, value, self.side, None, multiple, dtype, masked, rank, self.max_elements)
        except NotNumbersError as error:
            check_nesting(group)
            if path in self.pad or path in self.ragged or path in self.masks or dtype is not None:
                raise
            if _has_numbers(group):
                raise ValueError(f"{error}; to keep Python objects, map the key to object in dtypes=") from None
            if all(value is None for value in group):
                return None
            return nesting.build(list(group), (len(group),)) if path else list(group)
        if mask is not None:
            self.made.append((self.masks[path], mask.to(tensor.device)))
        return tensor

    def _stack(self, group: Sequence[Any]) -> Tensor | None:
        """The quick way for tensors or arrays that are all alike."""
        first = group[0]
        dense = not isinstance(first, Tensor) or is_dense(first)
        shared = self.in_worker and dense and first.nbytes * len(group) >= LARGE_BYTES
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


def _default_collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return collate(samples)


default_collate_fn_map[BatchedDict] = _default_collate
default_collate_fn_map[Ragged] = _default_collate
