"""Many tensors as one buffer of bytes. Unpacked, each has memory of its own, so nothing shows that it was packed."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from keyedbatch._transfer import CPU, move_all

Spec: TypeAlias = tuple[torch.dtype, tuple[int, ...]]
Bytes: TypeAlias = NDArray[np.uint8]

# Between processes, a tensor of this size is cheaper in shared memory, at a descriptor each, than in the pipe.
LARGE_BYTES = 1 << 18


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's values are elements in memory, and nothing else."""
    plain = type(tensor) is Tensor or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def materialized(tensor: Tensor) -> Tensor:
    """A dense tensor's values in order, in CPU memory."""
    # Autograd makes tensors of zeros that have no memory.
    if tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor.detach())


class _Memory:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
        self.owner = owner


def bytes_at(address: int, size: int, *, owner: object) -> Bytes:
    """An array on memory that `owner` keeps alive. `Tensor.numpy()` would forbid resizing the tensor for good."""
    return np.asarray(_Memory(address, size, owner))


def pack(tensors: Sequence[Tensor]) -> tuple[list[Spec], Bytes]:
    """The dtypes and shapes of dense tensors, and an array of their bytes."""
    if not all([tensor.is_cpu for tensor in tensors]):
        tensors = move_all([tensor.detach() for tensor in tensors], CPU)
    buffer = np.empty(sum([tensor.nbytes for tensor in tensors]), np.uint8)
    address = buffer.ctypes.data
    for tensor in tensors:
        source, size = materialized(tensor), tensor.nbytes
        ctypes.memmove(address, source.data_ptr(), size)
        address += size
    return [(tensor.dtype, tuple(tensor.shape)) for tensor in tensors], buffer


def unpack(specs: Sequence[Spec], buffer: Any) -> list[Tensor]:
    array = np.frombuffer(buffer, np.uint8)
    address = array.ctypes.data
    end = address + array.size
    tensors = []
    for dtype, shape in specs:
        tensor = torch.empty(*shape or [()], dtype=dtype, device=CPU)
        size = tensor.nbytes
        if address + size > end:
            raise ValueError("the packed tensors are cut short")
        ctypes.memmove(tensor.data_ptr(), address, size)
        address += size
        tensors.append(tensor)
    return tensors


def pack_rest(tensors: Sequence[Tensor], loose: list[Any]) -> tuple[list[Any], list[Spec], bytes]:
    """Pack the tensors for which `loose` has a None. Its other items travel by themselves, and arrive as tensors."""
    specs, buffer = pack([tensor for tensor, item in zip(tensors, loose) if item is None])
    return loose, specs, buffer.tobytes()


def unpack_rest(loose: Sequence[Tensor | None], specs: Sequence[Spec], buffer: bytes) -> list[Tensor]:
    packed = iter(unpack(specs, buffer))
    return [next(packed) if tensor is None else tensor for tensor in loose]
