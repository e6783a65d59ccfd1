"""Copy chosen rows out of a leaf, on whichever device it is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keyedbatch._core.engine import TensorFn, stand_in
from keyedbatch._private import is_eager
from keyedbatch._rules.dims import Shape
from keyedbatch._rules.indices import device_of, getter, with_tensors
from keyedbatch._transfer import CPU, move_all


class Copies:
    """An index on each device that needs it. It is copied there once, however many leaves there are.

    `check` runs before an index leaves the host. There a bad one is an exception; on a GPU it would end the context.
    """

    __slots__ = ("by_device", "check", "tensors")

    def __init__(self, tensors: Sequence[Tensor], check: Callable[[], object] | None = None) -> None:
        self.tensors, self.check = list(tensors), check
        self.by_device: dict[torch.device, list[Tensor]] = {}

    def beside(self, leaf: Tensor) -> list[Tensor]:
        return self.on(leaf.device)

    def on(self, device: torch.device) -> list[Tensor]:
        if not is_eager():
            return [tensor.to(device) for tensor in self.tensors]
        if device not in self.by_device:
            is_there = all([tensor.device == device for tensor in self.tensors])
            if self.check is not None and not is_there and all([tensor.is_cpu for tensor in self.tensors]):
                self.check()
            self.by_device[device] = self.tensors if is_there else move_all(self.tensors, device)
        return self.by_device[device]


def indexer(index: tuple[Any, ...], size: Callable[[], Shape]) -> TensorFn:
    """`leaf[index]`, for a resolved index into the batch size that `size` gives."""
    tensors = [item for item in index if isinstance(item, Tensor)]
    if not tensors or (device_of(index) is None and not is_eager()):
        return getter(index)  # type: ignore[no-any-return]
    copies = Copies(tensors, lambda: stand_in(size(), CPU)[index])
    return lambda leaf: leaf[with_tensors(index, copies.beside(leaf))]


def flat_rows(coordinates: Sequence[Tensor], size: Shape) -> Tensor:
    """Flat row numbers for coordinates that are known to be in range. Any other would name a neighbour's row."""
    rows = coordinates[0]
    for coordinate, length in zip(coordinates[1:], size[1:]):
        rows = torch.add(coordinate, rows, alpha=length)
    return rows


def row_taker(rows: Tensor, ndim: int, general: Callable[[], TensorFn]) -> TensorFn:
    """A function that takes `rows`, which are on the host, from a tensor's first `ndim` dimensions, counted as one.

    On the CPU, whole rows of memory move far faster than by torch's general indexing. Leaves on other devices, and
    those whose rows are scattered in memory, go to the function that `general` makes when the first is met.
    """
    shape = rows.shape
    made: list[TensorFn] = []

    def otherwise(t: Tensor) -> Tensor:
        if not made:
            made.append(general())
        return made[0](t)

    if len(shape) == 1 and ndim == 1:
        return lambda t: (
            t.index_select(0, rows)
            if t.is_cpu and (t.is_contiguous() or t.ndim == 1 or t.stride(-1) == 1)
            else otherwise(t)
        )
    flat = rows.flatten()

    def take(t: Tensor) -> Tensor:
        if not (t.is_cpu and t.is_contiguous()):
            return otherwise(t)
        taken = (torch.flatten(t, 0, ndim - 1) if ndim > 1 else t).index_select(0, flat)
        return taken if len(shape) == 1 else torch.unflatten(taken, 0, shape)

    return take
