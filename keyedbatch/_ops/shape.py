"""Rearranging the batch dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._core.engine import TensorFn, map_rows
from keyedbatch._core.node import Node, no_batch
from keyedbatch._core.operands import expand
from keyedbatch._core.reshaping import reshape_rows
from keyedbatch._core.structure import copy_nodes
from keyedbatch._core.take import Copies
from keyedbatch._rules.dims import Dim, Dims, as_int, reshaped_origin, resolve_shape, spread
from keyedbatch._rules.indices import as_index_tensor


class Shapes(Node):
    __slots__ = ()

    def _dims(self, dims: Dims) -> list[int]:
        positions = [self._dim(dim) for dim in (dims if isinstance(dims, (list, tuple, range)) else [dims])]  # type: ignore[arg-type]
        if len(set(positions)) != len(positions):
            raise IndexError(f"dims {dims} name a dimension twice")
        return positions

    def numel(self) -> int:
        """The number of rows: the product of the batch size."""
        return math.prod(self.batch_size)

    def _reshape(self, shape: Sequence[Any], *, may_copy: bool) -> Self:
        old, ndim = self.batch_size, self._ndim
        if ndim == 0 and any([size not in (1, -1) for size in shape]):
            raise ValueError(*no_batch(self).args)
        new = resolve_shape(shape, old)
        shift, origin = len(new) - ndim, reshaped_origin(old, new) if self._names else (None,) * len(new)
        if ndim == 1 and new:
            return map_rows(self, lambda t: torch.unflatten(t, 0, new), shift=shift, origin=origin, views=True)
        fn: TensorFn = lambda t: torch.reshape(t, (*new, *t.shape[ndim:]))  # noqa: E731
        if ndim and len(new) == 1:
            fn = lambda t: torch.flatten(t, 0, ndim - 1)  # noqa: E731
        return reshape_rows(self, fn, new, origin=origin, may_copy=may_copy)

    def reshape(self, *sizes: int | Sequence[int], shape: Sequence[int] | None = None) -> Self:
        """The same rows in another batch size, as views where possible. One size may be -1.

        >>> BatchedDict(obs=torch.ones(6, 5)).reshape(2, -1)["obs"].shape
        torch.Size([2, 3, 5])
        """
        return self._reshape(spread(sizes) if shape is None else shape, may_copy=True)

    def view(self, *sizes: int | Sequence[int], size: Sequence[int] | None = None) -> Self:
        """Like `reshape`, but refuses to copy."""
        return self._reshape(spread(sizes) if size is None else size, may_copy=False)

    def flatten(self, start_dim: Dim = 0, end_dim: Dim = -1) -> Self:
        """Merge the batch dimensions from `start_dim` to `end_dim`.

        >>> BatchedDict(obs=torch.ones(4, 3, 5), batch_dims=2).flatten()["obs"].shape
        torch.Size([12, 5])
        """
        if self._ndim == 0 and start_dim in (0, -1) and end_dim in (0, -1):
            return self.unsqueeze(0)
        start, end = self._dim(start_dim), self._dim(end_dim)
        if start > end:
            raise IndexError(f"start_dim {start_dim} comes after end_dim {end_dim}")
        origin = (*range(start), start if start == end else None)
        old = self.batch_size
        new = (*old[:start], math.prod(old[start : end + 1]), *old[end + 1 :])
        return reshape_rows(self, lambda t: torch.flatten(t, start, end), new, origin=origin)

    def unflatten(self, dim: Dim, sizes: Sequence[int]) -> Self:
        """Split a batch dimension into `sizes`."""
        position = self._dim(dim)
        new = resolve_shape(sizes, self.batch_size[position : position + 1])
        if not new:
            raise ValueError("unflatten needs at least one size; use squeeze() to drop a dimension")
        origin = (*range(position), *([position] if len(new) == 1 else [None] * len(new)))
        return map_rows(
            self, lambda t: torch.unflatten(t, position, new), shift=len(new) - 1, origin=origin, views=True
        )

    def squeeze(self, dim: Dims | None = None) -> Self:
        """Drop the batch dimensions of size 1, or those of them that `dim` names."""
        size = self.batch_size
        dropped = [d for d in (range(len(size)) if dim is None else self._dims(dim)) if size[d] == 1]
        if not dropped:
            return copy_nodes(self)
        origin = [d for d in range(len(size)) if d not in dropped]
        target: Any = dropped[0] if len(dropped) == 1 else dropped
        return map_rows(self, lambda t: t.squeeze(target), shift=-len(dropped), origin=origin, views=True)

    def unsqueeze(self, dim: Dim) -> Self:
        """Insert a batch dimension of size 1."""
        position = self._dim(dim, 1)
        return map_rows(self, lambda t: t.unsqueeze(position), shift=1, origin=(*range(position), None), views=True)

    def _permute(self, order: list[int]) -> Self:
        ndim = len(order)
        return map_rows(
            self, lambda t: t.permute(*order, *range(ndim, t.ndim)) if ndim else t, origin=order, views=True
        )

    def permute(self, *order: Dims, dims: Sequence[Dim] | None = None) -> Self:
        """Reorder the batch dimensions.

        >>> b = BatchedDict(obs=torch.ones(4, 3, 5), batch_dims=2, names=["time", "env"]).permute("env", "time")
        >>> b.names, b["obs"].shape
        (['env', 'time'], torch.Size([3, 4, 5]))
        """
        positions = self._dims(spread(order) if dims is None else dims)
        if len(positions) != self._ndim:
            raise IndexError(f"expected an order of all {self._ndim} batch dimensions, found {positions}")
        return self._permute(positions)

    def transpose(self, dim0: Dim, dim1: Dim) -> Self:
        """Swap two batch dimensions."""
        a, b = self._dim(dim0), self._dim(dim1)
        order = list(range(self._ndim))
        order[a], order[b] = b, a
        return map_rows(self, lambda t: t.transpose(a, b), origin=order, views=True)

    def movedim(self, source: Dims, destination: Dims) -> Self:
        """Move batch dimensions to other positions."""
        sources, destinations = self._dims(source), self._dims(destination)
        if len(sources) != len(destinations):
            raise IndexError(f"source {source} and destination {destination} must name equally many dimensions")
        order = [dim for dim in range(self._ndim) if dim not in sources]
        for position, dim in sorted(zip(destinations, sources)):
            order.insert(position, dim)
        return self._permute(order)

    def expand(self, *sizes: int | Sequence[int], size: Sequence[int] | None = None) -> Self:
        """Broadcast to a batch size without copying. -1 keeps a dimension.

        >>> BatchedDict(state=torch.zeros(8), batch_size=[]).expand(4)["state"].shape
        torch.Size([4, 8])
        """
        wanted = spread(sizes) if size is None else size
        old, new = self.batch_size, [as_int(n) for n in wanted]
        added = len(new) - len(old)
        new = [old[dim - added] if n == -1 and 0 <= added <= dim else n for dim, n in enumerate(new)]
        if added < 0 or any([n < 0 for n in new]) or any([a != 1 and a != b for a, b in zip(old, new[added:])]):
            raise ValueError(f"batch_size {tuple(old)} cannot expand to {wanted}; only sizes of 1 can grow")
        return expand(self, tuple(new))

    def repeat(self, *sizes: int | Sequence[int], repeats: Sequence[int] | None = None) -> Self:
        """Tile the batch, this many times along each dimension."""
        counts, ndim = [as_int(count) for count in (spread(sizes) if repeats is None else repeats)], self._ndim
        added = len(counts) - ndim
        if added < 0 or any([count < 0 for count in counts]):
            raise ValueError(f"expected at least {ndim} repeats, none negative, found {counts}")
        return map_rows(self, lambda t: t.repeat(counts + [1] * (t.ndim - ndim)), shift=added, origin=(None,) * added)

    def repeat_interleave(
        self, repeats: int | Tensor, dim: Dim | None = None, *, output_size: int | None = None
    ) -> Self:
        """Repeat each row along `dim`, or each row of the flattened batch.

        >>> BatchedDict(id=["a", "b"]).repeat_interleave(2)["id"]
        ['a', 'a', 'b', 'b']
        """
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0, output_size=output_size)
        position = self._dim(dim)
        if not isinstance(repeats, (Tensor, list, tuple)):
            count = as_int(repeats)
            return map_rows(self, lambda t: t.repeat_interleave(count, position, output_size=output_size))
        counts = as_index_tensor(repeats)
        try:
            rows = torch.arange(self.batch_size[position], device=counts.device)
            rows = rows.repeat_interleave(counts, output_size=output_size)
        except RuntimeError as error:
            raise ValueError(f"expected a non-negative count for each row of dim {position}: {error}") from None
        copies = Copies([rows])
        return map_rows(self, lambda t: t.index_select(position, copies.beside(t)[0]), device=rows.device)

    def flip(self, *which: Dims, dims: Dims | None = None) -> Self:
        """Reverse the rows along these batch dimensions."""
        positions = self._dims(spread(which) if dims is None else dims)
        return map_rows(self, lambda t: t.flip(positions))

    def roll(self, shifts: int | Sequence[int], dims: Dims | None = None) -> Self:
        """Rotate the rows along `dims`, or along the flattened batch.

        >>> BatchedDict(id=["a", "b", "c"]).roll(1, 0)["id"]
        ['c', 'a', 'b']
        """
        steps = [as_int(step) for step in spread([shifts])]
        positions = [self._dim(dim) for dim in (() if dims is None else spread([dims]))]
        if len(steps) != max(len(positions), 1):
            raise ValueError(f"expected one shift for each of dims {dims}, found {shifts}")
        if positions:
            return map_rows(self, lambda t: t.roll(steps, positions))
        rows, ndim = self.numel(), self._ndim
        return map_rows(self, lambda t: t.reshape(rows, *t.shape[ndim:]).roll(steps, 0).view(t.shape))
