"""A tensor's values apart from its class, attributes and `requires_grad`, so that they travel as any others do."""

import torch
from torch import Tensor
from torch.nn import Parameter

from keyedbatch._packing.buffers import is_dense


def is_bare(value: object) -> bool:
    """Whether this is a tensor that is no more than its values."""
    return type(value) is Tensor and not (value.requires_grad or value.__dict__)


def is_separable(tensor: Tensor) -> bool:
    """Whether `with_values` keeps all of it. A class that pickles itself in its own way may depend on its values."""
    cls = type(tensor)
    usual = cls.__reduce_ex__ in (Tensor.__reduce_ex__, Parameter.__reduce_ex__) and not getattr(cls, "__slots__", ())
    return usual and is_dense(tensor)


def bare(tensor: Tensor) -> Tensor:
    """A view of the values alone."""
    return tensor if is_bare(tensor) else tensor.as_subclass(Tensor).detach()


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """A new autograd leaf on the memory of `values`, with the class, attributes and `requires_grad` of `tensor`.

    For a subclass, `values` must be on the CPU.
    """
    # `as_subclass` would make the result a view in autograd's eyes.
    result = values.detach() if type(tensor) is Tensor else Tensor.__new__(type(tensor))
    vars(result).update(vars(tensor))
    result.data = values
    result.requires_grad = tensor.requires_grad
    return result


def shell_of(tensor: Tensor) -> Tensor:
    """All but the values, in a CPU tensor of one element. `with_values` puts them back."""
    return with_values(tensor, torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape))
