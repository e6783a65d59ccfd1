"""Copies that stay copies in compiled code.

Inductor drops a `clone` and writes rows in place while it still reads them, so `x[1:] = x[:-1].clone()` gives wrong
values. It cannot see into an operator of our own.
"""

from typing import Any

import torch
from torch import Tensor

from keyedbatch._private import is_plain_compile

_NAME = "keyedbatch::snapshot"


def _pass_gradient(context: Any, gradient: Tensor) -> Tensor:
    return gradient


torch.library.define(_NAME, "(Tensor tensor) -> Tensor")
torch.library.impl(_NAME, "default", lambda tensor: tensor.clone())
torch.library.register_autograd(_NAME, _pass_gradient)


def snapshot(tensor: Tensor) -> Tensor:
    """Exported programs, `torch.func` and subclasses do not know the operator, so they get a `clone`."""
    if is_plain_compile() and type(tensor) is Tensor:
        return torch.ops.keyedbatch.snapshot(tensor)  # type: ignore[no-any-return]
    return tensor.clone()
