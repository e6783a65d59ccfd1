"""Every private torch API that the package uses. `tests/test_private.py` checks each of them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils import _pytree as pytree
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = ["default_collate_fn_map", "pytree"]

CHECKPOINT = "tag_activation_checkpoint"
_DISPATCH_FRAME = "dispatch_torch_function"

F = TypeVar("F", bound=Callable[..., Any])


def _run_while_tracing(fn: F) -> F:
    """What `torch.compiler.assume_constant_result` does, without the second that it takes to import Dynamo."""
    fn.__dict__["_dynamo_marked_constant"] = True
    return fn


def is_eager() -> bool:
    """Whether tensors have values and memory of their own: outside compilers, tracers and `torch.func`."""
    return not (is_compiling() or _are_functorch_transforms_active() or _is_tracing())


def in_forward_ad() -> bool:
    """Whether tensors may have tangents, which `out=` and some functions on lists refuse."""
    return forward_ad._current_level >= 0


def is_unrecorded() -> bool:
    """Whether this is eager code, and no dispatch mode or forward-mode AD is watching the calls that it makes."""
    return is_eager() and not _len_torch_dispatch_stack() and not in_forward_ad()


def is_readable(tensor: Tensor) -> bool:
    """Whether a tensor's values can be looked at for free, and with no mode recording the calls on it."""
    # `is_compiling` is true in all threads while one compiles. These tests cannot change in the middle of an operation.
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and not (
            is_dynamo_compiling() or _are_functorch_transforms_active() or _is_tracing() or _len_torch_dispatch_stack()
        )
    )


def require(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds. A compiled graph checks it each time it runs."""
    if is_compiling():
        torch._assert_async(condition, message)
    elif not condition.is_meta and not condition:
        raise ValueError(message)


def is_part(tensor: Tensor) -> bool:
    """Whether it views a tensor that has more elements or more dimensions, as a row does."""
    base = tensor._base
    return tensor.untyped_storage().nbytes() > tensor.nbytes or (base is not None and base.ndim > tensor.ndim)


def shared_copy(tensor: Tensor) -> Tensor:
    """A copy in shared memory. `clone().share_memory_()` would copy twice."""
    storage = torch.UntypedStorage._new_shared(tensor.nbytes)
    strides = torch.empty_like(tensor, device="meta").stride()
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, strides).copy_(tensor)


def for_lists(name: str) -> Callable[..., Any]:
    """The form of a Tensor method that takes lists of tensors."""
    return getattr(torch, f"_foreach_{name}")  # type: ignore[no-any-return]


clone_all: Callable[[list[Tensor]], Sequence[Tensor]] = getattr(  # Torch 2.11 has no form of `clone` for lists.
    torch, "_foreach_clone", lambda tensors: [tensor.clone() for tensor in tensors]
)


def version_of(tensor: Tensor) -> int | None:
    """A count of the writes in place to a tensor and its views, or None where torch keeps none."""
    return None if tensor.is_inference() else tensor._version


def autograd_refuses_write(tensor: Tensor) -> bool:
    """Whether autograd would refuse to record a write to this tensor."""
    base = tensor._base
    if base is not None and torch._C._autograd._get_creation_meta(tensor).name != "DEFAULT":
        return True
    return tensor.requires_grad and (tensor.is_leaf or (base is not None and base.is_leaf))


def outside_graph(fn: F, reason: str) -> F:
    """Break the graph that Dynamo is tracing, and keep it out of `fn`. With `fullgraph`, it raises with the reason."""
    torch._dynamo.graph_break(msg=reason)
    return torch.compiler.disable(fn)  # type: ignore[no-any-return]


def call_checkpoint(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo sends `checkpoint` to `__torch_function__`, named `CHECKPOINT`. Call it with the operands in a closure."""
    options = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
    rest = {key: value for key, value in kwargs.items() if key not in options}
    return func(lambda: args[0](*args[1:], **rest), **{key: kwargs[key] for key in options if key in kwargs})


@_run_while_tracing
def is_exporting() -> bool:
    """Traced, torch 2.11's own function is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_plain_compile() -> bool:
    """Whether this is `torch.compile`, and neither an export nor inside `torch.func`."""
    return is_dynamo_compiling() and not is_exporting() and not _are_functorch_transforms_active()


@_run_while_tracing
def name_of(func: Callable[..., Any]) -> str:
    """Dynamo cannot trace `__name__` of a Tensor method."""
    return func.__name__


@_run_while_tracing
def traced_operator() -> str | None:
    """The name of the Python operator that Dynamo is dispatching: "" for a plain call, None if it cannot be told.

    Dynamo sends `b += t`, `b + t` and `t + b` to `__torch_function__` as the same call, `Tensor.add(t, b)`. It runs
    this function while it traces, so the operator can be read from its stack.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != _DISPATCH_FRAME:
        frame = frame.f_back
    if frame is None or frame.f_back is None:
        return None
    builtin = getattr(frame.f_back.f_locals.get("self"), "fn", None)
    return builtin.__name__ if builtin is not None and builtin.__module__ == "_operator" else ""
