"""Named tensors in a safetensors file.

The safetensors library checks each file that is read. It cannot map one for writing, reserve one without data, or
report progress, so the header's few lines are written here.
"""

import contextlib
import ctypes
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeAlias

import safetensors
import torch
from torch import Tensor

from keyedbatch._packing.buffers import LARGE_BYTES, materialized, pack, unpack
from keyedbatch._packing.mapping import map_file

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
        raise ValueError("columns, constants and keys exceed a safetensors header's 100 MB; save them in parts")
    return len(text).to_bytes(8, "little") + text, total


def _chunks(tensors: list[Tensor]) -> Iterator[Any]:
    """The tensors' bytes in order: small ones packed together, large ones in pieces, so that memory stays flat."""
    small: list[Tensor] = []
    for tensor in tensors:
        if tensor.nbytes < LARGE_BYTES and len(small) < _CHUNK // LARGE_BYTES:
            small.append(tensor)
            continue
        yield pack(small)[1]
        small = []
        yield from _pieces(tensor.detach())
    yield pack(small)[1]


def _pieces(tensor: Tensor) -> Iterator[Any]:
    if tensor.nbytes <= _CHUNK:
        source = materialized(tensor)
        yield (ctypes.c_char * source.nbytes).from_address(source.data_ptr())
    else:
        for part in tensor.chunk(-(-tensor.nbytes // _CHUNK)) if len(tensor) > 1 else tensor:
            yield from _pieces(part)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole."""
    temporary = os.path.join(os.path.dirname(path), f".{os.path.basename(path)[:40]}.{os.urandom(6).hex()}.tmp")
    replaces = os.path.exists(path)
    if replaces and not (os.path.isfile(path) and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is not a regular file that may be written; choose another path")
    try:
        with open(temporary, "xb") as file:
            if replaces:
                shutil.copymode(path, temporary)
            yield file
            if replaces:  # Without this, a power cut could take the old contents and leave no new ones.
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)
        raise


def write_tensors(
    path: str, tensors: dict[str, Tensor], metadata: dict[str, str], progress: Progress | None, *, blank: bool
) -> None:
    """Write the tensors' values, or if `blank`, zeros in their shapes."""
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # This keeps each one aligned.
    header, total = _header(tensors, metadata)
    with _replacing(path) as file:
        file.write(header)
        if blank:
            file.truncate(len(header) + total)
            if sys.platform == "linux":  # A write to a mapped page that the disk has no room for kills the process.
                os.posix_fallocate(file.fileno(), 0, len(header) + total)
            return
        done = 0
        for chunk in _chunks(list(tensors.values())):
            done += file.write(chunk)
            if progress is not None:
                progress(done, total)


def read_tensors(path: str, writable: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "numpy", backend="pread"):
            mapped = map_file(path, writable)
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short, damaged, or not a safetensors file ({error})") from None
    start = 8 + int.from_bytes(mapped[:8], "little")
    header = json.loads(mapped[8:start])
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        dtype, shape = _DTYPES.get(entry["dtype"]), entry["shape"]
        if _DTYPE_PREFIX + name in metadata:
            dtype = vars(torch).get(metadata[_DTYPE_PREFIX + name])
            if not isinstance(dtype, torch.dtype) or entry["dtype"] != "U8" or shape[-1:] != [dtype.itemsize]:
                dtype = None
            shape = shape[:-1]
        if dtype is None:
            raise ValueError(f"tensor {name!r} has a dtype that this torch lacks")
        offset = start + entry["data_offsets"][0]
        if offset % dtype.itemsize == 0 or 0 in shape:
            tensors[name] = mapped.tensor(dtype, shape, offset)
        elif writable:
            raise ValueError(f"tensor {name!r} is not aligned, so it cannot be mapped for writing; save it anew first")
        else:
            tensors[name] = unpack([(dtype, shape)], memoryview(mapped)[offset:])[0]
    return tensors, metadata
