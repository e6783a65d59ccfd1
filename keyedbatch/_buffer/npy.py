"""Arrays as files in NumPy's .npy format, with a header whose length stays the same as the array grows."""

import os
import struct
from typing import Any

from keyedbatch._buffer.arrays import HostArray, numpy_dtype
from keyedbatch._buffer.layout import RECORDS, Spec
from keyedbatch._packing.system import Pages, claim_space

_DIGITS = 20


def _header(spec: Spec) -> tuple[bytes, bytes]:
    """The header before and after the number of entries."""
    descr: Any = numpy_dtype(spec.fields[0].dtype).str
    features = spec.fields[0].shape
    if spec.name == RECORDS:
        descr, features = [(field.name, numpy_dtype(field.dtype).str, field.shape) for field in spec.fields], ()
    before = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': (".encode()
    after = f",{''.join([f' {size},' for size in features])})}}".encode()
    after += b" " * (-(12 + len(before) + _DIGITS + len(after) + 1) % 64) + b"\n"
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(before) + _DIGITS + len(after)) + before, after


def write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """A write that is cut short reports no error, but the next one does."""
    left = memoryview(data).cast("B")
    while left:
        written = os.pwrite(descriptor, left, offset)
        left, offset = left[written:], offset + written


def resize(descriptor: int, path: str, spec: Spec, size: int) -> None:
    """Lengthen a file to `size` entries, with disk space for each, or else leave it as it was."""
    before, after = _header(spec)
    header, old = before + b"%*d" % (_DIGITS, size) + after, os.fstat(descriptor).st_size
    try:
        os.ftruncate(descriptor, len(header) + size * spec.width)
        claim_space(descriptor, path)
    except OSError:
        os.ftruncate(descriptor, old)
        raise
    write_all(descriptor, header, 0)


def map_array(descriptor: int, path: str, spec: Spec, *, writable: bool) -> tuple[HostArray, int]:
    """The file's entries, and how many its header promises. Its length decides, since that changes in one step."""
    before, after = _header(spec)
    start = len(before) + _DIGITS + len(after)
    header = os.pread(descriptor, start, 0)
    promised = header[len(before) : len(before) + _DIGITS].strip()
    if not (len(header) == start and header.startswith(before) and header.endswith(after) and promised.isdigit()):
        raise ValueError(f"{os.path.basename(path)} is cut short, or is not the array that the description names")
    contents = Pages(descriptor, path, writable=writable).bytes()[start:]
    size = len(contents) // spec.width
    return HostArray(spec, contents[: size * spec.width].reshape(size, spec.width)), int(promised)
