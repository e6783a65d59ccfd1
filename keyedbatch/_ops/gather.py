"""Gather and scatter: one index per row, with the features coming along."""

import math

import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._core.engine import Mover, TensorFn, map_rows, stand_in
from keyedbatch._core.node import Node, data_of, nodes_of
from keyedbatch._core.operands import expand
from keyedbatch._core.pairs import zip_rows
from keyedbatch._core.structure import check_keys_can_change
from keyedbatch._core.take import Copies, flat_rows, row_taker
from keyedbatch._ops.index import Index
from keyedbatch._private import is_readable
from keyedbatch._rules.dims import Dim, Shape, broadcast, widen
from keyedbatch._rules.dtypes import take_any_dtype
from keyedbatch._rules.indices import as_index_tensor, in_range, row_numbers
from keyedbatch._writes.rows import write_out

_FEW_ELEMENTS = 2048


def _over_features(index: Tensor, leaf: Tensor) -> Tensor:
    ndim = index.ndim
    return index if leaf.ndim == ndim else widen(index, leaf.ndim, ndim).expand(*index.shape, *leaf.shape[ndim:])


class Gather(Index):
    __slots__ = ()

    def _check_index(self, dim: int, index: Tensor) -> Shape:
        """Check an index for `gather` or `scatter`, and return the batch dimensions that it covers."""
        shape, size = index.shape, self.batch_size
        if not dim < len(shape) <= len(size) or index.dtype is torch.bool:
            raise IndexError(
                f"expected an index of integers with {dim + 1} to {len(size)} dimensions for dim {dim} of batch_size "
                f"{tuple(size)}, found {index.dtype} {tuple(shape)}; features come along without being indexed"
            )
        for position in range(len(shape)):
            if position != dim and shape[position] > size[position]:
                raise IndexError(f"an index of shape {tuple(shape)} exceeds batch_size {tuple(size)} outside dim {dim}")
        return size[: len(shape)]

    def gather(self, dim: Dim, index: Tensor, out: Node | None = None, *, inplace: bool = False) -> Self:
        """Pick rows along `dim` as `torch.gather` picks elements. The shape of `index` becomes the batch size.

        An index with fewer dimensions than the batch leaves the rest whole. With `inplace=True`, the leaves are
        replaced one at a time, so that memory peaks at the container plus one leaf.

        >>> b = BatchedDict(x=torch.arange(6).view(2, 3), obs=torch.ones(2, 3, 5), batch_dims=2)
        >>> picked = b.gather(1, torch.tensor([[2], [0]]))
        >>> picked["x"].tolist(), picked["obs"].shape
        ([[2], [3]], torch.Size([2, 1, 5]))
        """
        position, index = self._dim(dim), as_index_tensor(index)
        size = self._check_index(position, index)

        copies = Copies([index], lambda: self._check_range(index, position))
        taker = _gatherer(copies, position, size)
        if inplace:
            self._check_range(index, position)
        if not inplace:
            try:
                result = map_rows(self, taker, device=index.device)
            except (RuntimeError, IndexError):
                self._check_range(index, position)
                raise
            return result if out is None else write_out(result, out)
        if out is not None or index.ndim != self._ndim:
            raise ValueError(f"inplace=True excludes out=, and needs an index with all {self._ndim} batch dimensions")
        if self._depth and index.shape != self.batch_size:
            raise ValueError(
                "a nested container cannot change its batch size in place; gather its parent, or a copy() of it"
            )
        self._swap_leaves(taker, index)
        return self

    def _swap_leaves(self, fn: TensorFn, index: Tensor) -> None:
        if any([t.is_meta != index.is_meta or t.layout is not torch.strided for t in data_of(self)]):
            raise ValueError("gathering in place needs dense tensors with values; convert them")
        # Everything that can be refused, or that reads the old batch size, comes before the first swap.
        nodes = nodes_of(self)
        for node in nodes:
            check_keys_can_change(node)
        sizes = [None if node._size is None else fn(stand_in(node._size, index.device)).shape for node in nodes]
        movers = [Mover(node.batch_size, fn) for node in nodes]
        others = [
            {k: mover.move(v) for k, v in dict.items(node) if not isinstance(v, (Tensor, Node))}
            for node, mover in zip(nodes, movers)
        ]
        for node, size, entries in zip(nodes, sizes, others):
            for key in list(dict.keys(node)):
                if isinstance(dict.__getitem__(node, key), Tensor):
                    dict.__setitem__(node, key, take_any_dtype(fn, dict.__getitem__(node, key)))
            dict.update(node, entries)
            node._size = size

    def take_along_dim(self, indices: Tensor, dim: Dim | None = None) -> Self:
        """Like `gather`, but `indices` broadcasts against the batch size and may be negative, as in torch.

        >>> b = BatchedDict(score=[2.0, 0.5, 1.0], id=["a", "b", "c"])
        >>> b.take_along_dim(b["score"].argsort(), 0)["id"]
        ['b', 'c', 'a']
        """
        indices = as_index_tensor(indices)
        if dim is None:
            flat: Self = self.flatten()  # type: ignore[attr-defined]
            return flat.gather(0, indices.reshape(-1))
        position, size, ndim = self._dim(dim), self.batch_size, indices.ndim
        if not position < ndim <= len(size):
            self._check_index(position, indices)
        length, after = size[position], position + 1
        outer = broadcast(
            (*size[:position], 1, *size[after:ndim]), (*indices.shape[:position], 1, *indices.shape[after:])
        )
        full = (*outer[:position], length, *outer[after:], *size[ndim:])
        indices = torch.where(indices < 0, indices + length, indices)
        indices = indices.expand(*outer[:position], indices.shape[position], *outer[after:])
        return (self if full == size else expand(self, full)).gather(position, indices)

    def scatter(self, dim: Dim, index: Tensor, src: Node | complex) -> Self:
        """A copy with the rows of `src`, a container or a number, written where `gather` would read them.

        >>> b = BatchedDict(x=[0, 0, 0], id=["a", "b", "c"])
        >>> b.scatter(0, torch.tensor([2]), BatchedDict(x=[7], id=["z"])).to_dict()
        {'x': tensor([0, 0, 7]), 'id': ['a', 'b', 'z']}
        """
        position, index = self._dim(dim), as_index_tensor(index)
        size = self._check_index(position, index)
        self._check_range(index, position)
        if not isinstance(src, dict):
            chosen = index.new_zeros(size, dtype=torch.bool).scatter(position, index, True)
            return self.masked_fill(widen(chosen, self._ndim, len(size)), src)
        ndim, copies = index.ndim, Copies([index])

        def fn(pair: list[Tensor]) -> Tensor:
            target, source = pair
            if source.shape[ndim:] != target.shape[ndim:]:
                raise ValueError(
                    f"expected rows of shape {tuple(target.shape[ndim:])}, found {tuple(source.shape[ndim:])}"
                )
            return target.scatter(position, _over_features(copies.beside(target)[0], target), source)

        return zip_rows([self, src], fn, device=index.device)  # type: ignore[return-value, type-var]


def _gatherer(copies: Copies, dim: int, size: Shape) -> TensorFn:
    """`torch.gather` copies element by element, which suits narrow leaves. Wide ones are copied row by row."""
    index = copies.tensors[0]

    def by_element(leaf: Tensor) -> Tensor:
        return leaf.gather(dim, _over_features(copies.beside(leaf)[0], leaf))

    if not is_readable(index):
        return by_element
    ndim, narrow = len(size), max(1, _FEW_ELEMENTS // max(index.numel(), 1))
    expanded: dict[Shape, Tensor] = {}  # By the shape of a narrow leaf.
    by_row: list[TensorFn] = []

    def gather(leaf: Tensor) -> Tensor:
        if not leaf.is_cpu:
            return by_element(leaf)
        shape = leaf.shape
        wide = expanded.get(shape)
        if wide is None and (len(shape) == ndim or math.prod(shape[ndim:]) <= narrow):
            wide = expanded[shape] = _over_features(index, leaf)
        if wide is not None:
            return leaf.gather(dim, wide)
        if not by_row:
            by_row.append(row_taker(index if ndim == 1 else _gathered_rows(index, dim, size), ndim, lambda: by_element))
        return by_row[0](leaf)

    return gather


def _gathered_rows(index: Tensor, dim: int, size: Shape) -> Tensor:
    """The flat row numbers that `gather` reads."""
    if (
        size[dim] <= 8 * index.shape[dim]
        and index.shape[:dim] == size[:dim]
        and index.shape[dim + 1 :] == size[dim + 1 :]
    ):
        # Fewer calls, but it numbers the rows left out, too.
        return row_numbers(size, device=index.device).gather(dim, index)
    if not in_range(index, size[dim]):
        raise IndexError("an index is out of range")
    steps = [
        index if d == dim else widen(torch.arange(n, device=index.device), len(size) - d, 1)
        for d, n in enumerate(index.shape)
    ]
    return flat_rows(steps, size)
