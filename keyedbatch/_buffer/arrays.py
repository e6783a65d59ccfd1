"""Arrays of equally wide entries of bytes, on a device or in host memory, which may be a mapped file.

Arrays are read as rings: a position past the end, by less than one lap, counts from the start.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from keyedbatch._buffer.layout import Spec
from keyedbatch._packing.buffers import Bytes
from keyedbatch._ragged.levels import host_offsets, host_ranges
from keyedbatch._rules.dims import Shape
from keyedbatch._transfer import beside

Numbers: TypeAlias = NDArray[np.int64]

# Records are gathered about this many bytes at a time, so that they are still in the cache when they are split.
GATHER_BYTES = 1 << 18
# Moving a run whole costs about as much as indexing this many entries.
LONG_RUN = 48


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's own for `dtype`, or where it has none, unsigned integers of that size."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return np.dtype(f"u{dtype.itemsize}")


def has_numpy_dtype(dtype: torch.dtype) -> bool:
    return numpy_dtype(dtype).kind != "u" or not (dtype.is_floating_point or dtype.is_complex)


def as_entries(tensor: Tensor, width: int) -> Tensor:
    """A tensor's bytes, in the shape `(entries, width)`."""
    if tensor.numel() == 0:
        return torch.empty((0, width), dtype=torch.uint8, device=tensor.device)
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).view(-1, width)


def laps(position: int, count: int, size: int) -> list[tuple[int, int, int]]:
    """`count` entries from `position` in a ring of `size`, as one or two `(place, entries before, entries)`."""
    place = position % size
    first = min(count, size - place)
    return [(place, 0, first)] if first == count else [(place, 0, first), (0, first, count - first)]


class Array:
    """Entries in a tensor of bytes of shape `(size, width)`. No call costs a launch for each field."""

    def __init__(self, spec: Spec, tensor: Tensor) -> None:
        self.spec, self.tensor = spec, tensor
        self.size, self.width = tensor.shape

    def put(self, place: int, data: bytes) -> None:
        """Write whole entries, which do not pass the end."""
        entries = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, self.width)
        self.tensor[place : place + len(entries)].copy_(entries)

    def write(self, position: int, entries: Tensor) -> None:
        for place, before, count in laps(position, len(entries), self.size):
            self.tensor[place : place + count].copy_(entries[before : before + count])

    def patch(self, places: Numbers, offset: int, parts: Tensor) -> None:
        """Write `parts` from byte `offset` of the entries at `places`, which are distinct and before the end."""
        target = self.tensor[:, offset : offset + parts.shape[1]]
        target.index_copy_(0, beside(from_numpy(places), target), beside(parts, target))

    def take(self, places: Numbers, names: Sequence[str], shape: Shape) -> dict[str, Tensor]:
        """A new tensor for each field of these names, at least, whose shape starts with `shape`."""
        device, fields = self.tensor.device, self.spec.fields
        entries = self.tensor.index_select(0, beside(from_numpy(places % max(self.size, 1)), self.tensor))
        if len(fields) == 1 and len(places):
            return {names[0]: entries.view(fields[0].dtype).view(shape + fields[0].shape)}
        tensors = {field.name: torch.empty(shape + field.shape, dtype=field.dtype, device=device) for field in fields}
        if len(places):
            parts = [as_entries(tensors[field.name], field.width) for field in fields]
            torch.split_with_sizes_copy(entries, [field.width for field in fields], 1, out=parts)
        return tensors

    def take_runs(self, starts: Numbers, counts: Numbers) -> Tensor:
        """The values of these runs, end to end."""
        positions, name = host_ranges(starts % max(self.size, 1), counts), self.spec.fields[0].name
        return self.take(positions, [name], (len(positions),))[name]


class HostArray(Array):
    """NumPy and memoryviews take a fraction of torch's time for each call."""

    def __init__(self, spec: Spec, data: Bytes) -> None:
        with torch.inference_mode(False):  # It must take writes outside that mode too.
            super().__init__(spec, from_numpy(data))
        self.data, self.memory = data, data.reshape(-1).data
        self._entry = np.dtype([(field.name, numpy_dtype(field.dtype), field.shape) for field in spec.fields])
        self._stood_in = {field.name: field.dtype for field in spec.fields if not has_numpy_dtype(field.dtype)}
        self._step = max(GATHER_BYTES // self.width, 1)

    def put(self, place: int, data: bytes) -> None:
        start = place * self.width
        self.memory[start : start + len(data)] = data

    def take(self, places: Numbers, names: Sequence[str], shape: Shape) -> dict[str, Tensor]:
        if len(self.spec.fields) == 1:
            entries = ndarray(shape, self._entry, self.data.take(places, 0, None, "wrap"))
            tensors = {names[0]: from_numpy(entries[names[0]])}
        elif len(places) <= self._step:
            entries = ndarray(shape, self._entry, self.data.take(places, 0, None, "wrap"))
            tensors = {name: from_numpy(entries[name].copy()) for name in names}
        else:
            tensors = self._take_many(places, names, shape)
        if self._stood_in:
            tensors |= {name: tensors[name].view(dtype) for name, dtype in self._stood_in.items() if name in tensors}
        return tensors

    def _take_many(self, places: Numbers, names: Sequence[str], shape: Shape) -> dict[str, Tensor]:
        """Each field goes as one opaque element, which NumPy moves faster than a row of several."""
        opaque = np.dtype([(field.name, f"V{field.width}") for field in self.spec.fields])
        parts = {name: np.empty(len(places), opaque[name]) for name in names}
        for start in range(0, len(places), self._step):
            some = slice(start, start + self._step)
            entries = np.frombuffer(self.data.take(places[some], 0, None, "wrap"), opaque)
            for name, part in parts.items():
                part[some] = entries[name]
        return {name: from_numpy(ndarray(shape, self._entry[name], part)) for name, part in parts.items()}

    def take_runs(self, starts: Numbers, counts: Numbers) -> Tensor:
        entries = self.run_entries(starts, counts)[0]
        values = from_numpy(ndarray(len(entries), self._entry[0], entries))
        return values.view(self.spec.fields[0].dtype) if self._stood_in else values

    def run_entries(self, starts: Numbers, counts: Numbers) -> tuple[Bytes, Numbers]:
        """The entries of these runs, end to end, and where each run starts among them."""
        places, offsets = starts % max(self.size, 1), host_offsets(counts)
        firsts, total = offsets[:-1], offsets.item(-1)
        if total <= LONG_RUN * len(counts):
            return self.data.take(host_ranges(places, counts), 0, None, "wrap"), firsts
        memory, size, bounds = self.memory, len(self.memory), places * self.width
        runs = [
            memory[start:stop] if stop <= size else b"".join([memory[start:], memory[: stop - size]])
            for start, stop in zip(bounds.tolist(), (bounds + counts * self.width).tolist())
        ]
        return np.frombuffer(bytearray().join(runs), np.uint8).reshape(-1, self.width), firsts


def new_array(spec: Spec, size: int, device: torch.device) -> Array:
    """An array of zeros. On the host, a large one takes memory only as its pages are written."""
    if spec.on_host or device.type == "cpu":
        return HostArray(spec, np.zeros((size, spec.width), np.uint8))
    with torch.inference_mode(False):
        return Array(spec, torch.zeros((size, spec.width), dtype=torch.uint8, device=device))


def copy_ring(source: Array, target: Array, start: int, stop: int) -> None:
    """Copy the entries at these positions between rings of different sizes."""
    if stop > start:
        for place, before, count in laps(start, stop - start, source.size):
            target.write(start + before, source.tensor[place : place + count])
