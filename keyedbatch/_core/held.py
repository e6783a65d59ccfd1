"""Tensors that are held inside other objects: the items of a column, and the value of a `Constant`."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keyedbatch._columns.column import Column
from keyedbatch._columns.lines import ATOMS
from keyedbatch._constant import Constant
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.errors import MAX_DEPTH, too_deep


def _may_hold_tensors(leaf: Any, ndim: int) -> bool:
    """Under batch size `()` any value may be an item that came from a column. Elsewhere bare constants are opaque."""
    if isinstance(leaf, Column):
        return not leaf._only_atoms
    return isinstance(leaf, Constant) or (ndim == 0 and type(leaf) not in ATOMS)


def _parts(value: Any) -> Any:
    """What `value` holds directly, if it is a kind of object that is looked into."""
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Constant):
        return (value.value,)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def _with_parts(value: Any, parts: list[Any]) -> Any:
    """Another object like `value`, with these in place of its `_parts`."""
    if type(value) is dict:
        return dict(zip(value, parts))
    if type(value) in (list, tuple, Column):
        return type(value)(parts)
    if isinstance(value, Constant):
        return Constant(parts[0])
    if isinstance(value, tuple):
        return type(value)._make(parts) if hasattr(value, "_make") else type(value)(parts)
    result = copy.copy(value)
    if isinstance(value, dict):
        dict.update(result, zip(value, parts))
    elif isinstance(value, list):
        result[:] = parts
    else:
        for field, part in zip(dataclasses.fields(value), parts):
            object.__setattr__(result, field.name, part)  # It may be frozen.
    return result


def held_tensors(leaf: Any, *, ndim: int) -> list[Tensor]:
    """The tensors inside a leaf of a container of `ndim` batch dimensions."""
    tensors: list[Tensor] = []
    if _may_hold_tensors(leaf, ndim):
        _collect(leaf, tensors, depth=0)
    return tensors


def _collect(value: Any, tensors: list[Tensor], *, depth: int) -> None:
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    only_atoms = True
    for part in _parts(value):
        if type(part) in ATOMS:
            continue
        only_atoms = False
        if isinstance(part, Tensor):
            tensors.append(part)
        elif not (isinstance(part, Column) and part._only_atoms):
            _collect(part, tensors, depth=depth + 1)
    if only_atoms and isinstance(value, Column) and not is_dynamo_compiling():
        value._only_atoms = True


def map_held(leaf: Any, fn: Callable[[Tensor], Tensor], *, ndim: int, own_items: bool = False) -> Any:
    """A leaf with `fn` applied to the tensors inside. A column is always a new one.

    Objects in which nothing changes are kept, unless `own_items` asks for copies of all that are mutable.
    """
    if _may_hold_tensors(leaf, ndim) or isinstance(leaf, Column):
        return _mapped(leaf, fn, own_items, 0)
    return leaf


def detach_held(item: Any) -> Any:
    """Any value of a single row, outside autograd."""
    return item.detach() if isinstance(item, Ragged) else map_held(item, lambda tensor: tensor.detach(), ndim=0)


def _mapped(value: Any, fn: Callable[[Tensor], Tensor], own_items: bool, depth: int) -> Any:
    if depth > 2 * MAX_DEPTH:
        raise too_deep()
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, Ragged):
        return value._map(fn)
    if isinstance(value, Column) and value._only_atoms:
        return value.__copy__()
    if own_items and isinstance(value, (np.ndarray, set, bytearray)):
        return value.copy()
    old = _parts(value)
    new = [part if type(part) in ATOMS else _mapped(part, fn, own_items, depth + 1) for part in old]
    is_copied = isinstance(value, Column) or (own_items and (bool(new) or isinstance(value, (list, dict))))
    return _with_parts(value, new) if is_copied or any([a is not b for a, b in zip(old, new)]) else value
