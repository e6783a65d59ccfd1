"""Which tensors can be written in place."""

import torch
from torch import Tensor

from keyedbatch._private import autograd_refuses_write


def check_writable(tensor: Tensor, *, with_grad: bool = False) -> None:
    """Refuse now what torch would refuse after other leaves have changed, or would write to several rows at once.

    `with_grad` says whether the new values require grad.
    """
    if (with_grad or tensor.requires_grad) and torch.is_grad_enabled() and autograd_refuses_write(tensor):
        raise ValueError("autograd forbids writing to this tensor; use torch.no_grad(), or clone() it first")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("a tensor made in inference mode cannot be written outside it; clone() it first")
    if tensor.layout is not torch.strided:
        raise ValueError(f"a tensor of layout {tensor.layout} cannot be written in place; make it dense first")
    if not tensor.is_contiguous() and any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape)):
        raise ValueError("the tensor is expanded, so its elements share memory; clone() it first")
