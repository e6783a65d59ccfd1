"""A container as a `TensorDict`. The way back is `_reading.records`."""

import importlib
from types import ModuleType
from typing import Any

from torch import Tensor

from keyedbatch._constant import Constant
from keyedbatch._core.node import Node
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.errors import locate


def to_tensordict(node: Node) -> Any:
    try:
        library = importlib.import_module("tensordict")
    except ImportError:
        raise ImportError("to_tensordict needs tensordict; run: pip install tensordict") from None
    return _converted(node, library)


def _converted(node: Node, library: ModuleType) -> Any:
    size, entries = node.batch_size, {}
    for key, value in dict.items(node):
        try:
            entries[key] = _converted(value, library) if isinstance(value, Node) else _leaf(value, size, library)
        except Exception as error:
            raise locate(error, key) from error.__cause__
    return library.TensorDict(entries, size, names=node.names if node._names else None)


def _leaf(value: Any, size: Shape, library: ModuleType) -> Any:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Ragged):
        if value.ndim != 2 or len(size) > 1:
            raise ValueError("a TensorDict holds uneven rows of one batch dimension and one level only; pad this leaf")
        return value.to_jagged()
    if isinstance(value, list):
        return _stacked(value, size, library)
    item = value.value if isinstance(value, Constant) else value
    if isinstance(item, Tensor):
        return library.UnbatchedTensor(item)
    return library.NonTensorData(item, batch_size=size)


def _stacked(column: Any, size: Shape, library: ModuleType) -> Any:
    """`NonTensorStack.from_list` would take items that are lists for further dimensions. No stack can be empty."""
    if not size:
        return library.NonTensorData(column, batch_size=size)
    if 0 in size:
        return library.NonTensorData(None, batch_size=size)
    return library.NonTensorStack(*[_stacked(item, size[1:], library) for item in column])
