"""Joining containers and cutting them apart."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._core.engine import fan_rows
from keyedbatch._core.node import Node, leaves_of
from keyedbatch._core.pairs import JoinFn, describe, zip_rows
from keyedbatch._private import is_eager
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Dim, as_int, split_sizes
from keyedbatch._writes.rows import LARGE_BYTES, RowPlan, check_out

Joinable = TypeVar("Joinable", bound=Node | Ragged)


def _join(nodes: Sequence[Any], dim: int, *, stack: bool) -> Any:
    join = torch.stack if stack else torch.cat
    fn: JoinFn = (lambda group: join(group, dim)) if dim else join
    if stack:
        return zip_rows(nodes, fn, shift=1, origin=(*range(dim), None) if dim else (None,), along=dim)
    return zip_rows(nodes, fn, along=dim)


def _slots(target: Tensor, parts: list[Any], dim: int, *, stack: bool) -> list[Tensor] | None:
    """The views of `target` that joining `parts` would fill, if they fit."""
    if dim >= target.ndim or not all([isinstance(part, Tensor) and part.ndim + stack == target.ndim for part in parts]):
        return None
    lengths = [1 if stack else part.shape[dim] for part in parts]
    if sum(lengths) != target.shape[dim]:
        return None
    starts = itertools.accumulate(lengths, initial=0)
    slots = [target.select(dim, at) if stack else target.narrow(dim, at, n) for at, n in zip(starts, lengths)]
    return slots if all([slot.shape == part.shape for slot, part in zip(slots, parts)]) else None


def _join_into(out: Any, nodes: Sequence[Any], dim: int, *, stack: bool) -> Any:
    """Small leaves are joined and then copied. Large ones are copied part by part, so that memory stays flat."""
    large = {}
    if is_eager() and all([isinstance(node, Node) for node in (out, *nodes)]):
        for path, leaf in leaves_of(out):
            if isinstance(leaf, Tensor) and leaf.numel() * leaf.itemsize > LARGE_BYTES:
                parts = [node.get(path) for node in nodes]
                slots = _slots(leaf, parts, dim, stack=stack)
                if slots is not None:
                    large[path] = list(zip(slots, parts))
    small_out, *small = [node.exclude(list(large)) for node in (out, *nodes)] if large else [out, *nodes]
    result = _join(small, dim, stack=stack)
    check_out(result, small_out)
    plan = RowPlan(out, out.batch_size)
    plan.add(small_out, result)
    for path, pairs in large.items():
        plan.add_parts(path, out[path], pairs)
    plan.checked().commit()
    return out


def _operands(tensors: Any, out: Any) -> Any:
    if type(tensors) is not list and type(tensors) is not tuple:
        if isinstance(tensors, (dict, Ragged)):
            raise ValueError("expected a sequence of containers, found a single one; put it in a list")
        tensors = list(tensors)
    if not tensors:
        raise ValueError("expected at least one container, found none")
    if not isinstance(tensors[0], Node) and not (out is None and any([isinstance(t, Ragged) for t in tensors])):
        raise ValueError(f"operand 0 is {describe(tensors[0])}, expected a BatchedDict; kb.collate takes plain dicts")
    return tensors


def cat(tensors: Sequence[Joinable], dim: Dim = 0, *, out: Joinable | None = None) -> Joinable:
    """Concatenate containers along a batch dimension, like `torch.cat`, which calls this. `dim` may be a name.

    >>> kb.cat([BatchedDict(x=[1, 2], id=["a", "b"]), BatchedDict(id=["c"], x=[3])]).to_dict()
    {'x': tensor([1, 2, 3]), 'id': ['a', 'b', 'c']}
    """
    nodes = _operands(tensors, out)
    if not isinstance(nodes[0], Node):
        return Ragged.cat(nodes, dim)  # type: ignore[return-value]
    position = nodes[0]._dim(dim)
    if out is None:
        return _join(nodes, position, stack=False)  # type: ignore[no-any-return]
    return _join_into(out, nodes, position, stack=False)  # type: ignore[no-any-return]


def stack(tensors: Sequence[Joinable], dim: Dim = 0, *, out: Joinable | None = None) -> Joinable:
    """Stack containers along a new batch dimension, like `torch.stack`, which calls this. Constants become columns.

    >>> steps = [BatchedDict(obs=torch.ones(4, 3)) for _ in range(10)]
    >>> kb.stack(steps).batch_size, kb.stack(steps, 1).batch_size
    (torch.Size([10, 4]), torch.Size([4, 10]))
    """
    nodes = _operands(tensors, out)
    if not isinstance(nodes[0], Node):
        return Ragged.stack(nodes, dim)  # type: ignore[return-value]
    position = nodes[0]._dim(dim, 1)
    if out is None:
        return _join(nodes, position, stack=True)  # type: ignore[no-any-return]
    return _join_into(out, nodes, position, stack=True)  # type: ignore[no-any-return]


class Combine(Node):
    __slots__ = ()

    def _cut(self, sizes: list[int], dim: int) -> tuple[Self, ...]:
        picks, start = [], 0
        for size in sizes:
            picks.append(slice(start, start + size))
            start += size
        return tuple(fan_rows(self, lambda t: t.split_with_sizes(sizes, dim), picks, dim=dim))

    def split(self, split_size: int | Sequence[int] | Tensor, dim: Dim = 0) -> tuple[Self, ...]:
        """Views of `split_size` rows each along `dim`, or of the listed sizes.

        >>> [part["x"].tolist() for part in BatchedDict(x=range(5)).split(2)]
        [[0, 1], [2, 3], [4]]
        """
        position = self._dim(dim)
        return self._cut(split_sizes(split_size, self.batch_size[position]), position)

    def chunk(self, chunks: int, dim: Dim = 0) -> tuple[Self, ...]:
        """At most `chunks` views of equal size along `dim`, the last possibly smaller."""
        position, chunks = self._dim(dim), as_int(chunks)
        rows = self.batch_size[position]
        if chunks < 1:
            raise ValueError(f"chunks must be positive, found {chunks}")
        return self.split((rows + chunks - 1) // chunks, position) if rows else self._cut([0] * chunks, position)

    def tensor_split(self, indices_or_sections: int | Sequence[int] | Tensor, dim: Dim = 0) -> tuple[Self, ...]:
        """Exactly that many views of nearly equal size along `dim`, or views cut at the listed indices."""
        position = self._dim(dim)
        cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
        if isinstance(cuts, Sequence):
            indices = [as_int(cut) for cut in cuts]
            picks = [slice(start, stop) for start, stop in itertools.pairwise([0, *indices, None])]
            return tuple(fan_rows(self, lambda t: t.tensor_split(indices, position), picks, dim=position))
        rows, sections = self.batch_size[position], as_int(cuts)
        if sections < 1:
            raise ValueError(f"the number of sections must be positive, found {sections}")
        return self._cut([(rows + sections - 1 - section) // sections for section in range(sections)], position)

    def unbind(self, dim: Dim = 0) -> tuple[Self, ...]:
        """A view of each row along `dim`.

        >>> [row["id"] for row in BatchedDict(x=[1, 2], id=["a", "b"]).unbind()]
        ['a', 'b']
        """
        position = self._dim(dim)
        return tuple(
            fan_rows(self, lambda t: t.unbind(position), range(self.batch_size[position]), dim=position, shift=-1)
        )
