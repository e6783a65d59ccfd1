"""Tensors on memory-mapped files."""

import math
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

# MAP_NORESERVE. Without it, Linux refuses a copy-on-write mapping that is larger than memory.
_COPY_ON_WRITE: dict[str, Any] = (
    {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}
)


class MappedFile(mmap.mmap):
    """A whole file in memory. It is unmapped when the last tensor on it goes."""

    path: str
    identity: tuple[int, int]
    address: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.identity)

    def tensor(self, dtype: torch.dtype, shape: Any, offset: int) -> Tensor:
        """A tensor, with a storage of its own, on the bytes from `offset`."""
        count = math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self, dtype=dtype, count=count, offset=offset).view(*shape or [()]).detach()


_writable: "weakref.WeakValueDictionary[int, MappedFile]" = weakref.WeakValueDictionary()


def _identity(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def map_file(path: str, writable: bool) -> MappedFile:
    with open(path, "r+b" if writable else "rb") as file:
        mapped = MappedFile(file.fileno(), 0, **({} if writable else _COPY_ON_WRITE))
        mapped.path, mapped.identity = path, _identity(file.fileno())
    if writable:
        mapped.address = np.frombuffer(mapped, np.uint8).ctypes.data
        _writable[mapped.address] = mapped
    return mapped


def _reopen(path: str, identity: tuple[int, int]) -> MappedFile:
    mapped = next((mapped for mapped in _writable.values() if mapped.identity == identity), None) or map_file(
        path, True
    )
    if mapped.identity != identity:
        raise OSError(f"{path} was replaced while its tensors were on their way to this process")
    return mapped


def writable_file_of(tensor: Tensor) -> MappedFile | None:
    """The file that writes to this tensor reach. Moving the tensor to shared memory would cut it off from that."""
    if _writable and tensor.is_cpu and tensor.layout is torch.strided:
        address = tensor.data_ptr()
        for mapped in _writable.values():
            if mapped.address <= address < mapped.address + len(mapped):
                return mapped
    return None


class MappedTensor:
    """Unpickles, in another process, as the same tensor on the same file."""

    def __init__(self, tensor: Tensor, file: MappedFile) -> None:
        self.arguments = (file, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() - file.address)

    def __reduce__(self) -> tuple[Any, ...]:
        return _strided, self.arguments


def _strided(file: MappedFile, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return file.tensor(dtype, [span], offset).as_strided(shape, strides).detach()


def is_in_place(file: MappedFile) -> bool:
    """Whether the file's path still leads to it."""
    return os.path.exists(file.path) and _identity(file.path) == file.identity
