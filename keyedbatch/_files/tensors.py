"""Named tensors in a safetensors file.

The safetensors library checks each file that is read. It cannot map one for writing, reserve one without data, or
report progress, so the header's few lines are written here.
"""

import itertools
import json
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import safetensors
import torch
from torch import Tensor

from keyedbatch._files.publishing import new_file
from keyedbatch._packing.buffers import LARGE_BYTES, Bytes, bytes_at, materialized, pack, unpack
from keyedbatch._packing.mapping import map_file
from keyedbatch._packing.subclasses import bare
from keyedbatch._packing.system import claim_space

Progress: TypeAlias = Callable[[int, int], object]

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# A dtype without a code is stored as bytes, in one more dimension, and named under this prefix in the metadata.
_DTYPE_PREFIX = "keyedbatch.dtype."
_MAX_HEADER = 100_000_000  # The most that the safetensors library reads.
_CHUNK = 1 << 26


def _header(tensors: dict[str, Tensor], metadata: dict[str, str]) -> tuple[bytes, int]:
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    total = 0
    for name, tensor in tensors.items():
        code, shape, start = _CODES.get(tensor.dtype), list(tensor.shape), total
        if code is None:
            header["__metadata__"][_DTYPE_PREFIX + name] = str(tensor.dtype).removeprefix("torch.")
            code, shape = "U8", [*shape, tensor.itemsize]
        total += tensor.nbytes
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, total]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    if len(text) > _MAX_HEADER:
        raise ValueError("the keys exceed a safetensors header's 100 MB; save them in parts")
    return len(text).to_bytes(8, "little") + text, total


def _chunks(tensors: list[Tensor]) -> Iterator[Bytes]:
    """The tensors' bytes in order: small ones packed together, large ones in pieces, so that memory stays flat."""
    small: list[Tensor] = []
    for tensor in tensors:
        is_large = tensor.nbytes >= LARGE_BYTES
        if is_large or len(small) >= _CHUNK // LARGE_BYTES:
            yield pack(small)[1]
            small = []
        if is_large:
            yield from _pieces(bare(tensor))
        else:
            small.append(tensor)
    yield pack(small)[1]


def _pieces(tensor: Tensor) -> Iterator[Bytes]:
    if tensor.nbytes <= _CHUNK:
        source = materialized(tensor)
        yield bytes_at(source.data_ptr(), source.nbytes, owner=source)
    else:
        for part in tensor.chunk(-(-tensor.nbytes // _CHUNK)) if len(tensor) > 1 else tensor:
            yield from _pieces(part)


def write_tensors(
    path: str, tensors: dict[str, Tensor], metadata: dict[str, str], *, overwrite: bool, progress: Progress | None
) -> None:
    """Write the tensors' values. A meta tensor becomes zeros, for which disk space is claimed but nothing written."""
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # This keeps each one aligned.
    header, total = _header(tensors, metadata)
    with new_file(path, overwrite=overwrite) as file:
        file.write(header)
        done = 0
        for blank, run in itertools.groupby(tensors.values(), lambda tensor: tensor.is_meta):
            if blank:
                file.truncate(file.seek(sum([tensor.nbytes for tensor in run]), os.SEEK_CUR))
                claim_space(file.fileno(), path)
                continue
            for chunk in _chunks(list(run)):
                done += file.write(chunk.data)
                if progress is not None:
                    progress(done, total)


class TensorFile:
    """A mapped safetensors file, whose tensors are made as they are asked for."""

    def __init__(self, path: str, *, writable: bool) -> None:
        mode = os.stat(path).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise ValueError("it is not a regular file, so it cannot be mapped; copy it to one")
        # Python opens it first, because the library misreports why it cannot.
        try:
            with open(path, "rb"), safetensors.safe_open(path, "numpy", backend="pread"):
                self._mapped = map_file(path, writable=writable)
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is cut short, damaged, or not a safetensors file ({error})") from None
        contents = self._mapped.bytes()
        self._start = 8 + int.from_bytes(contents[:8].tobytes(), "little")
        self.entries: dict[str, Any] = json.loads(contents[8 : self._start].tobytes())
        self.metadata: dict[str, str] = self.entries.pop("__metadata__", None) or {}

    def spec(self, name: str) -> tuple[torch.dtype | None, tuple[int, ...]]:
        """A tensor's dtype, or None if torch cannot hold it, and its shape."""
        code, shape = self.entries[name]["dtype"], tuple(self.entries[name]["shape"])
        if _DTYPE_PREFIX + name in self.metadata:
            dtype = vars(torch).get(self.metadata[_DTYPE_PREFIX + name])
            fits = isinstance(dtype, torch.dtype) and code == "U8" and shape[-1:] == (dtype.itemsize,)
            return dtype if fits else None, shape[:-1]
        if code == "F4" and shape and shape[-1] % 2 == 0:  # An element of torch's holds two of these.
            return torch.float4_e2m1fn_x2, (*shape[:-1], shape[-1] // 2)
        return _DTYPES.get(code), shape

    def tensor(self, name: str) -> Tensor:
        dtype, shape = self.spec(name)
        if dtype is None:
            raise ValueError(f"tensor {name!r} has a dtype that this torch lacks; leave it out with keys=")
        offset = self._start + self.entries[name]["data_offsets"][0]
        if offset % dtype.itemsize == 0 or 0 in shape:
            return self._mapped.tensor(dtype, shape, offset)
        if self._mapped.writable:
            raise ValueError(f"tensor {name!r} is not aligned, so it cannot be mapped for writing; save it anew first")
        return unpack([(dtype, shape)], self._mapped.bytes()[offset:])[0]
