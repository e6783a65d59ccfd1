"""Sending torch functions to the methods of the same name."""

from typing import Any

from keyedbatch._core.node import Node
from keyedbatch._ops.combine import cat, stack
from keyedbatch._ops.index import where
from keyedbatch._ops.maths import Maths
from keyedbatch._pointwise import FUNCTIONS, Function, dispatch_pointwise
from keyedbatch._private import CHECKPOINT, name_of
from keyedbatch._writes.rows import write_out

_SAME_NAME = """
    index_select narrow masked_select masked_fill split chunk tensor_split unbind gather scatter take_along_dim
    reshape flatten unflatten squeeze unsqueeze permute transpose movedim repeat_interleave flip roll numel
    sum mean prod std var norm amax amin argmax argmin all any equal allclose clone detach
"""
METHODS = {name: name for name in _SAME_NAME.split()} | {
    "split_with_sizes": "split",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "moveaxis": "movedim",
    "broadcast_to": "expand",
}
# Torch's other names for arguments, and ours.
_ARGUMENTS = {
    "axis": "dim",
    "axis0": "dim0",
    "axis1": "dim1",
    "keepdims": "keepdim",
    "split_size_or_sections": "split_size",
    "split_sizes": "split_size",
    "sections": "indices_or_sections",
    "tensor_indices_or_sections": "indices_or_sections",
}
_ARGUMENTS_OF = {"tensor_split": {"indices": "indices_or_sections"}, "scatter": {"value": "src"}}


def dispatch(
    cls: type, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    name = name_of(func)
    if not kwargs:
        if args and isinstance(args[0], Node):  # The usual call.
            if name in METHODS:
                return getattr(args[0], METHODS[name])(*args[1:])
            if name in FUNCTIONS and name != "eq" and name != "ne":
                return args[0]._pointwise(func, args, {})  # type: ignore[attr-defined]
        kwargs = {}
    elif name != CHECKPOINT:
        own = _ARGUMENTS_OF.get(name, {})
        kwargs = {own.get(key) or _ARGUMENTS.get(key, key): value for key, value in kwargs.items()}
        if kwargs.get("sparse_grad") is False:
            del kwargs["sparse_grad"]
    if name in ("cat", "concat", "concatenate"):
        return cat(*args, **kwargs)
    if name == "stack":
        return stack(*args, **kwargs)
    if name == "where" and len(args) + len(kwargs) == 3 + ("out" in kwargs):
        out = kwargs.pop("out", None)
        return where(*args, **kwargs) if out is None else write_out(where(*args, **kwargs), out)
    if name in METHODS:
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if args and isinstance(args[0], Node):
            out = kwargs.pop("out", None)
            result = getattr(args[0], METHODS[name])(*args[1:], **kwargs)
            return result if out is None else write_out(result, out)
    else:
        result = dispatch_pointwise(Maths, func, args, kwargs)
        if result is not NotImplemented:
            return result
    raise TypeError(
        f"{name}() does not take a BatchedDict here. Pass one of its leaves, or run it on each leaf with apply()"
    )
