"""Reading and writing rows."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn, overload

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from keyedbatch._columns.items import same
from keyedbatch._core.elementwise import pass_through, pointwise
from keyedbatch._core.engine import TensorFn, map_rows
from keyedbatch._core.node import SHAPED, Node, first_device, has_columns, holder, no_batch
from keyedbatch._core.operands import align
from keyedbatch._core.pairs import draw_items, zip_rows
from keyedbatch._core.take import Copies, flat_rows, indexer, row_taker
from keyedbatch._ops.access import Access
from keyedbatch._private import is_eager, is_readable
from keyedbatch._rules import temporaries
from keyedbatch._rules.dims import Dim, as_int, widen
from keyedbatch._rules.dtypes import NUMBERS, cast, fill_value, is_number
from keyedbatch._rules.errors import missing_key
from keyedbatch._rules.indices import (
    as_index_tensor,
    check_mask,
    device_of,
    getter,
    in_range,
    makes_views,
    resolve_index,
)
from keyedbatch._rules.keys import as_path, is_key
from keyedbatch._transfer import CPU, move_all
from keyedbatch._writes.maths import pointwise_in_place
from keyedbatch._writes.rows import write_rows

_ALL = slice(None)


def as_mask(mask: Any, node: Node) -> Tensor:
    """A mask of bools where the leaves of `node` are. Comparing a column gives one on the host."""
    tensor = mask if isinstance(mask, Tensor) else as_index_tensor(mask)
    if tensor.dtype is not torch.bool:
        raise ValueError(f"expected a mask of bools, found {tensor.dtype}; convert it with bool()")
    device = first_device(node) if tensor.is_cpu else None
    return tensor if device is None or device.type == "cpu" else move_all([tensor], device)[0]


class Index(Access):
    __slots__ = ()

    @overload
    def __getitem__(self, index: str | tuple[str, ...], /) -> Any: ...
    @overload
    def __getitem__(self, index: object, /) -> Self: ...
    def __getitem__(self, index: Any, /) -> Any:
        """The value at a key or path, or the rows at any index that a tensor of shape `batch_size` accepts.

        >>> b = BatchedDict(x=torch.arange(4), id=["a", "b", "c", "d"])
        >>> b[1]["id"], b[2:]["id"], b[b["x"] % 2 == 0]["id"], b[[3, 0]]["x"]
        ('b', ['c', 'd'], ['a', 'c'], tensor([3, 0]))
        """
        kind = type(index)
        if kind is str:
            try:
                return dict.__getitem__(self, index)
            except KeyError:
                raise missing_key((index,), self) from None
        if kind is int and self._ndim:
            return map_rows(self, itemgetter(index), shift=-1, views=True, pick=index)
        if kind is slice and self._ndim:
            return map_rows(self, getter(index), views=True, pick=index)
        if kind is list or (kind is np.ndarray and index.ndim):
            index = as_index_tensor(index)
        if isinstance(index, Tensor):
            if 0 < index.ndim <= self._ndim and is_readable(index):
                if index.dtype is torch.bool:
                    return self._masked(index)
                if index.dtype is torch.long and index.ndim == 1:
                    try:
                        return map_rows(self, row_taker(index, 1, partial(self._indexer, (index,))))
                    except (IndexError, RuntimeError):  # A negative index, or an error that is worded better below.
                        pass
        elif is_key(index):
            path = as_path(index)
            return dict.__getitem__(holder(self, path), path[-1])
        return self._indexed(index)

    def _masked(self, mask: Tensor) -> Self:
        ndim = mask.ndim
        check_mask(mask, self.batch_size[:ndim])
        rows = (mask if ndim == 1 else mask.reshape(-1)).nonzero().view(-1)
        taker = row_taker(rows, ndim, lambda: self._indexer((rows,) if ndim == 1 else mask.nonzero().unbind(1)))
        return map_rows(self, taker) if ndim == 1 else map_rows(self, taker, shift=1 - ndim, origin=(None,))

    def _indexer(self, items: tuple[Any, ...]) -> TensorFn:
        return indexer(items, lambda: self.batch_size)

    def _resolve(self, index: Any) -> tuple[tuple[Any, ...], Any]:
        if device_of(index) is not None and is_eager():
            index = self._read_where_needed(index if isinstance(index, tuple) else (index,))
        try:
            return resolve_index(index, self.batch_size)
        except IndexError as error:
            if self._ndim == 0 and str(error).startswith("too many"):
                raise no_batch(self) from None
            raise

    def _read_where_needed(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        """Bring the parts of an index that the host will read anyway to the host, in one wait.

        Those are scalars, and masks if there is a column, which would otherwise wait again for the rows that they pick.
        """
        slots = [
            slot
            for slot, item in enumerate(items)
            if isinstance(item, Tensor) and (item.ndim == 0 or (item.dtype is torch.bool and has_columns(self)))
        ]
        moved = dict(zip(slots, move_all([items[slot] for slot in slots], CPU)))
        return tuple([moved.get(slot, item) for slot, item in enumerate(items)])

    def _indexed(self, index: Any) -> Self:
        items, origin = self._resolve(index)
        tensors = [item for item in items if isinstance(item, Tensor)]
        fn, views = None, makes_views(items)
        if 0 < len(tensors) == len(items) <= self._ndim:
            size = self.batch_size
            if all([is_readable(item) and item.ndim > 0 and in_range(item, n) for item, n in zip(items, size)]):
                try:
                    fn = row_taker(flat_rows(items, size), len(items), partial(self._indexer, items))
                except RuntimeError:
                    raise IndexError(f"index shapes {[tuple(item.shape) for item in items]} do not broadcast") from None
        if fn is None:
            fn = getter(items) if views else self._indexer(items)
        return map_rows(self, fn, shift=len(origin) - self._ndim, origin=origin, views=views, device=device_of(items))

    def __setitem__(self, index: Any, value: Any, /) -> None:
        """Store a value at a key or path, or write rows in place from a mapping with the same keys, or a number.

        >>> b = BatchedDict(x=torch.zeros(3), id=["a", "b", "c"])
        >>> b[0] = {"x": 7, "id": "z"}
        >>> b["y"] = [1, 2, 3]
        >>> b[1:] = -1
        >>> b.to_dict()
        {'x': tensor([ 7., -1., -1.]), 'id': ['z', 'b', 'c'], 'y': tensor([ 1, -1, -1])}
        """
        kind = type(index)
        is_rows = kind is int or kind is slice or (kind is Tensor and index.dtype is torch.long and index.ndim > 0)
        if is_rows and self._ndim:
            write_rows(self, index, value)
        elif kind is str or is_key(index):
            may_be_lost = not is_dynamo_compiling() and sys.getrefcount(self) <= temporaries.IN_ITEM
            # `b[0]["x"] += 1` changes the leaf in place, and then assigns that same leaf. Only a view passes it on.
            if (
                may_be_lost
                and temporaries.is_lost(self, statement="STORE_SUBSCR")
                and (self._is_copy or self.get(index, self) is not value)
            ):
                raise temporaries.lost_key(index, is_nested=self._depth > 0)
            self._set(index, value)
        elif kind is Tensor and index.dtype is torch.bool and not index.is_cpu and is_number(value):
            self._fill_by_mask(index, value)
        else:
            items, _ = self._resolve(index)
            lone = len(items) == 1 and isinstance(items[0], Tensor) and items[0].dtype is torch.long
            write_rows(self, items[0] if lone else items, value)

    def _fill_by_mask(self, mask: Tensor, number: Any) -> None:
        """Finding the rows of a mask would wait for its device. A fill has no need to."""
        check_mask(mask, self.batch_size[: mask.ndim])
        fill = _filler(number)
        fill_ = _filler(number, Tensor.masked_fill_)
        pointwise_in_place(self, fill, fill_, (self, widen(mask, self._ndim, mask.ndim)), {})

    def __getitems__(self, indices: Any) -> NoReturn:
        raise TypeError("len() of a BatchedDict counts its keys, so it is not a Dataset; give DataLoader b.rows()")

    def index_select(self, dim: Dim, index: Tensor) -> Self:
        """The rows at `index` along `dim`."""
        position, index = self._dim(dim), as_index_tensor(index)
        if index.ndim > 1 or index.dtype is torch.bool:
            raise IndexError(
                f"expected a 1-D index of integers, found {index.dtype} {tuple(index.shape)}; index with [] instead"
            )
        self._check_range(index, position)
        copies = Copies([index])
        return map_rows(self, lambda t: t.index_select(position, copies.beside(t)[0]), device=index.device)

    def _check_range(self, index: Tensor, dim: int) -> None:
        length = self.batch_size[dim]
        if is_readable(index) and not in_range(index, length):
            wrong = index[(index < 0) | (index >= length)][0]
            raise IndexError(f"index {wrong} is out of range for dim {dim}: expected 0 to {length - 1}") from None

    def narrow(self, dim: Dim, start: int, length: int) -> Self:
        """A view of `length` rows from `start` along `dim`."""
        position, start, length = self._dim(dim), as_int(start), as_int(length)
        rows = self.batch_size[position]
        first = start + rows if start < 0 else start
        if first < 0 or length < 0 or first + length > rows:
            raise IndexError(f"start {start} and length {length} are out of range for dim {position}, of size {rows}")
        pick = slice(first, first + length)
        index = (_ALL,) * position + (pick,) if position else pick
        return map_rows(self, getter(index), views=True, pick=None if position else pick)

    def masked_select(self, mask: Tensor) -> Self:
        """The rows where `mask`, broadcast against the batch size, is True, in one batch dimension."""
        node, mask = align([self, as_mask(mask, self)])
        return node[mask if mask.shape == node.batch_size else mask.expand(node.batch_size)]  # type: ignore[no-any-return]

    def masked_fill(self, mask: Tensor | Node, value: complex | Tensor) -> Self:
        """A copy with `value` throughout the rows where `mask` is True. Columns and constants pass through.

        >>> BatchedDict(x=torch.ones(2, 2)).masked_fill(torch.tensor([True, False]), 0)["x"]
        tensor([[0., 0.],
                [1., 1.]])
        """
        return pointwise(self, _filler(value), (self, mask if isinstance(mask, Node) else as_mask(mask, self)), {})

    def where(self, condition: Any, other: Any) -> Self:
        """Our rows where `condition` is True, and those of `other`, a container or a number, elsewhere.

        A container of masks as `condition` chooses element by element.

        >>> a, b = BatchedDict(x=[1, 2], id=["a", "b"]), BatchedDict(x=[8, 9], id=["y", "z"])
        >>> torch.where(torch.tensor([True, False]), a, b).to_dict()
        {'x': tensor([1, 9]), 'id': ['a', 'z']}
        """
        return where(condition, self, other)  # type: ignore[no-any-return]


def _filler(value: Any, fill: Callable[..., Tensor] = Tensor.masked_fill) -> Callable[[Tensor, Tensor], Tensor]:
    """A function that fills a tensor where a mask is True, if its dtype can hold `value`."""
    by_dtype: dict[torch.dtype, Any] = {}

    def fill_one(tensor: Tensor, mask: Tensor) -> Tensor:
        dtype = tensor.dtype
        if dtype not in by_dtype:
            by_dtype[dtype] = cast(value, dtype) if isinstance(value, Tensor) else fill_value(value, dtype)
        number = by_dtype[dtype]
        if isinstance(number, Tensor) and not number.is_cpu:  # `masked_fill` would read it on the host.
            result = torch.where(mask, number, tensor)
            return result if fill is Tensor.masked_fill else tensor.copy_(result)
        return fill(tensor, mask, number)

    return fill_one


def where(condition: Any, input: Any, other: Any) -> Any:
    lead = next(operand for operand in (input, other, condition) if isinstance(operand, Node))
    condition = condition if isinstance(condition, Node) else as_mask(condition, lead)
    if isinstance(condition, Tensor) and isinstance(input, Node) and isinstance(other, Node):
        first, second, rows = align([input, other, condition])
        copies = Copies([rows])
        by_rank: dict[tuple[int, torch.device], Tensor] = {}

        def choose(pair: Any) -> Tensor:
            a, b = pair
            if not isinstance(b, Tensor) or a.shape != b.shape:
                raise ValueError(f"expected shape {tuple(a.shape)} in both operands, found {tuple(b.shape)}")
            kind = a.ndim, a.device
            if kind not in by_rank:
                by_rank[kind] = widen(copies.beside(a)[0], a.ndim, rows.ndim)
            return torch.where(by_rank[kind], a, b)

        return zip_rows([first, second], choose, device=rows.device)

    def select(a: Any, b: Any, mask: Tensor) -> Tensor:
        # A number takes the leaf's dtype if it fits, so that masks and ids stay what they are.
        if isinstance(b, NUMBERS) and isinstance(a, Tensor):
            b = _like(b, a)
        elif isinstance(a, NUMBERS) and isinstance(b, Tensor):
            a = _like(a, b)
        return torch.where(mask, a, b)

    return pointwise(lead, select, (input, other, condition), {}, objects=_choose_items)


def _choose_items(node: Node, group: Sequence[Any]) -> Any:
    """Where comparing two columns gave a mask, that chooses between their items."""
    if len(group) < 3 or isinstance(group[0], SHAPED) or isinstance(group[1], SHAPED) or same(group[0], group[1]):
        return pass_through(node, group)
    mask, size = group[2], node.batch_size
    if not (isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.shape == size):
        return pass_through(node, group)
    return draw_items(group[:2], [size, size], lambda rows: torch.where(mask, rows[0], rows[1]), mask.device)


def _like(number: Any, tensor: Tensor) -> Tensor:
    return tensor.new_full((), fill_value(number, tensor.dtype))
