"""Reshaping, which views every leaf or none.

Torch copies only the tensors whose strides leave it no choice. A row written to such a result would change some leaves
of the source and not others.
"""

import math

import torch
from torch import Tensor

from keyedbatch._core.engine import TensorFn, map_rows
from keyedbatch._core.node import N, Node
from keyedbatch._rules.dims import Origin, Shape
from keyedbatch._rules.errors import locate
from keyedbatch._rules.keys import Path


def _can_view(tensor: Tensor, old: Shape, new: Shape) -> bool:
    """Whether its leading dimensions, `old`, can be viewed as `new`: none of those may span a break in the strides."""
    if tensor.numel() == 0:
        return True
    dims = [dim for dim in range(len(old)) if old[dim] != 1]
    for outer, inner in zip(dims, dims[1:]):  # noqa: RUF007 (Dynamo in torch 2.11 lacks pairwise on lists)
        if tensor.stride(outer) != tensor.stride(inner) * old[inner]:
            rows = math.prod(old[:inner])
            if not any([math.prod(new[:count]) == rows for count in range(len(new) + 1)]):
                return False
    return True


def _needs_copy(node: Node, old: Shape, new: Shape) -> Path | None:
    """The path of a leaf that cannot be viewed, if there is one."""
    for key, value in dict.items(node):
        if isinstance(value, Tensor):
            if not value.is_contiguous() and not _can_view(value, old, new):
                return (key,)
        elif isinstance(value, Node):
            path = _needs_copy(value, old, new)
            if path is not None:
                return (key, *path)
    return None


def reshape_rows(node: N, reshape: TensorFn, size: Shape, *, origin: Origin, may_copy: bool = True) -> N:
    """Apply `reshape`, which gives the batch size `size`."""
    path, shift = _needs_copy(node, node.batch_size, size), len(size) - node._ndim
    if path is None:
        return map_rows(node, reshape, shift=shift, origin=origin, views=True)
    if not may_copy:
        raise locate(RuntimeError("its strides allow no view of this size; use reshape(), which copies"), *path)
    return map_rows(node, lambda t: reshape(t.clone(memory_format=torch.contiguous_format)), shift=shift, origin=origin)
