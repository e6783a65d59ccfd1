"""Which tensors lie in the same memory.

Addresses are compared, not storages, since tensors on NumPy arrays and mapped files share memory without sharing one.
"""

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from keyedbatch._packing.mapping import file_aliases, span
from keyedbatch._private import is_eager

_nbytes = operator.attrgetter("nbytes")


def have_addresses(tensors: Sequence[Tensor]) -> bool:
    """False in compiled code, and for subclasses that only wrap other tensors."""
    if not is_eager():
        return False
    kinds: set[Any] = set(map(type, tensors))
    return all([kind.__torch_dispatch__ is Tensor.__torch_dispatch__ for kind in kinds])


def _reach(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    return span(tensor.shape, tensor.stride()) * tensor.itemsize


def _spans(tensors: Sequence[Tensor], *, contiguous: bool = False) -> tuple[list[int], list[int]]:
    """The address where each tensor starts, and the one where it ends."""
    starts = list(map(Tensor.data_ptr, tensors))
    for first, last, shift in file_aliases():  # Two mappings of one file count as one.
        starts = [start + shift if first <= start < last else start for start in starts]
    sizes = map(_nbytes if contiguous or all(map(Tensor.is_contiguous, tensors)) else _reach, tensors)
    return starts, list(map(operator.add, starts, sizes))


def are_apart(tensors: Sequence[Tensor], *, contiguous: bool = False) -> bool:
    """Whether no two spans overlap. Tensors that interleave, such as the columns of a matrix, are not apart.

    `contiguous` says that all are known to be.
    """
    starts, ends = _spans(tensors, contiguous=contiguous)
    starts.sort()
    ends.sort()
    return all(map(operator.le, ends, starts[1:]))


def may_overlap_itself(tensor: Tensor) -> bool:
    """True for expanded tensors and sliding windows."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


class Memory:
    """The memory that some tensors span."""

    __slots__ = ("furthest", "starts")

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        spans = sorted(zip(*_spans(tensors)))
        self.starts = [start for start, _ in spans]
        self.furthest = list(itertools.accumulate([end for _, end in spans], max))  # Among the spans so far.

    def holds(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those of these tensors that may have an element here, each once."""
        found = {}
        for tensor, start, end in zip(tensors, *_spans(tensors)):
            before = bisect.bisect_left(self.starts, end)
            if before > 0 and self.furthest[before - 1] > start:
                found[id(tensor)] = tensor
        return list(found.values())
