"""Large tensors as the out-of-band buffers of pickle protocol 5, which are neither copied out nor copied in."""

import pickle
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyedbatch._packing.buffers import Bytes, bytes_at, materialized, unpack


class _Claim:
    """Lives for as long as memory at some address is lent by a tensor, or has been adopted by one."""


_claims: "weakref.WeakValueDictionary[int, _Claim]" = weakref.WeakValueDictionary()


def _claimed(address: int, size: int, owner: object) -> Bytes:
    return bytes_at(address, size, owner=(owner, _claims.setdefault(address, _Claim())))


class Lent:
    """Pickles a dense CPU tensor's memory as it is."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = materialized(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self.tensor
        memory = _claimed(tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage())
        return adopt, (pickle.PickleBuffer(memory.data), tensor.dtype, tuple(tensor.shape))


def adopt(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """A tensor on the buffer's memory, or a copy where that is not safe. Stored pickles name this function."""
    array = np.frombuffer(buffer, np.uint8)
    address = array.ctypes.data
    if array.size != torch.Size(shape).numel() * dtype.itemsize:
        raise ValueError(f"{array.size} bytes are no {dtype} tensor of shape {shape}; pass the buffers in their order")
    # Torch has no read-only tensors. And small leaves are always copies, so two containers that shared their large
    # ones would each see a part of the other's row writes.
    if not array.flags.writeable or address % dtype.itemsize or address in _claims:
        return unpack([(dtype, shape)], array)[0]
    return torch.frombuffer(_claimed(address, array.size, array), dtype=dtype).view(shape).detach()
