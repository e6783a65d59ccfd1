"""A tensor's values apart from its class, attributes and `requires_grad`, so that they travel as any others do."""

import copy

import torch
from torch import Tensor
from torch.nn import Parameter

from keyedbatch._packing.buffers import is_dense


def is_bare(value: object) -> bool:
    """Whether this is a tensor that is no more than its values."""
    return type(value) is Tensor and not (value.requires_grad or value.__dict__)


def is_separable(tensor: Tensor) -> bool:
    """Whether `with_values` works. A class that pickles itself in its own way may depend on its values."""
    return is_dense(tensor) and type(tensor).__reduce_ex__ in (Tensor.__reduce_ex__, Parameter.__reduce_ex__)


def bare(tensor: Tensor) -> Tensor:
    """A view of the values alone."""
    return tensor if is_bare(tensor) else tensor.as_subclass(Tensor).detach()


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """A new tensor on the memory of `values`, with all else that pickle would keep of `tensor`."""
    result = copy.copy(tensor)
    result.data = values
    return result


def shell_of(tensor: Tensor) -> Tensor:
    """All but the values, in a CPU tensor of one element. `fill_shell` puts them back."""
    return with_values(tensor, torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape))


def fill_shell(shell: Tensor, values: Tensor) -> Tensor:
    shell.data = values
    return shell
