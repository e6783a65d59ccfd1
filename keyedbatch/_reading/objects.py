"""Objects that are neither rows nor fields: which of them may stay as constants."""

import enum
import types
from collections import UserString
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._constant import Constant

# Some of these have a length, but nobody means their parts as rows.
_TEXTS = (str, bytes, bytearray, UserString)
WHOLES = (*_TEXTS, type(None), enum.Enum, type, Constant, torch.dtype, torch.device, np.dtype)
_CODE = (types.FunctionType, types.MethodType, types.ModuleType)
# A distribution keeps its tensors two or three objects down, and a network further. The limit keeps a logger cheap.
_SEARCH_DEPTH = 6


def why_not_constant(value: object) -> str | None:
    """What suggests that an object has rows, which would stay put while the others move."""
    if isinstance(value, WHOLES):
        return None
    if isinstance(value, Sized):
        return "has a length"
    if isinstance(value, Iterator):
        return "yields items"
    if not torch.compiler.is_dynamo_compiling() and _reaches_tensor(value):
        return "holds tensors or arrays"
    return None


def check_constant(value: object) -> None:
    reason = why_not_constant(value)
    if reason is not None:
        raise ValueError(
            f"this {type(value).__name__} {reason}, but cannot be read as rows or fields; wrap it in kb.Constant if it "
            "belongs to the whole batch, or pass a list or a kb.Column with an item for each row"
        )


def _reaches_tensor(value: object) -> bool:
    level, seen = [value], {id(value)}
    for _ in range(_SEARCH_DEPTH):
        parts = {id(part): part for item in level for part in _parts(item) if id(part) not in seen}
        if any(isinstance(part, (Tensor, np.ndarray)) for part in parts.values()):
            return True
        seen.update(parts)
        level = list(parts.values())
    return False


def _parts(value: Any) -> list[Any]:
    if isinstance(value, (*WHOLES, *_CODE, int, float)):
        return []
    if isinstance(value, (dict, list, tuple)):
        return list(value.values() if isinstance(value, dict) else value)
    slots = [slot.__name__ for slot in _class_members(type(value)) if isinstance(slot, types.MemberDescriptorType)]
    return [*getattr(value, "__dict__", {}).values(), *[getattr(value, name, None) for name in slots]]


def _class_members(kind: type) -> list[Any]:
    return [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
