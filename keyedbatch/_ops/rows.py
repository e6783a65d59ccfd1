"""A container as a dataset of rows, and as minibatches."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import Self

from keyedbatch._core.engine import TensorFn, map_rows
from keyedbatch._core.node import leaves_of
from keyedbatch._core.take import Copies, row_taker
from keyedbatch._ops.index import Index
from keyedbatch._private import is_readable
from keyedbatch._ragged.parse import Nest
from keyedbatch._rules.dims import as_int
from keyedbatch._transfer import CPU

B = TypeVar("B", bound=Index)


class Rows(Dataset[B], Sequence[B]):
    """The rows along a container's first batch dimension: a sequence, and a Dataset that fetches a batch at once."""

    def __init__(self, batch: B) -> None:
        batch._dim(0)
        self.batch = batch

    def __len__(self) -> int:
        return self.batch.batch_size[0]

    def __repr__(self) -> str:
        return f"<the rows of a {type(self.batch).__name__} with batch_size {tuple(self.batch.batch_size)}>"

    @overload
    def __getitem__(self, index: int | list[int] | Tensor) -> B: ...
    @overload
    def __getitem__(self, index: slice) -> "Rows[B]": ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Rows(self.batch[index if (index.step or 1) > 0 else range(len(self))[index]])
        return self.batch[index if isinstance(index, (list, Tensor, np.ndarray)) else as_int(index)]

    def __iter__(self) -> Iterator[B]:
        return (self.batch[row] for row in range(len(self)))

    def __getitems__(self, indices: Sequence[int]) -> "Fetched[B]":
        return Fetched(self.batch, indices)


class Fetched(MutableSequence[B], Generic[B]):
    """The samples of one batch. Our collation takes them in one step; any other `collate_fn` sees a list.

    A row is read when it is first asked for, and is then kept, so that what a `collate_fn` does to it lasts.
    """

    def __init__(self, batch: B, indices: Sequence[int]) -> None:
        self.batch, self.indices = batch, indices
        self._samples: list[Any] | None = None
        self._first: B | None = None  # Torch looks at the first sample, which alone is no reason to list them all.
        self._looks_at_first = 0
        self._rows: dict[int, tuple[B, int, list[Any]]] = {}  # Each row that was read, its index and its leaves, by id.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Collators, such as those of transformers, check for the list that they usually get."""
        return list

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"a collate_fn gets a list of rows, which has no attribute {name!r}; kb.collate(rows) makes the batch"
            )

    def _read(self, index: int) -> B:
        row = self.batch[index]
        self._rows[id(row)] = row, index, list(leaves_of(row))
        return row

    def _list(self, needed: slice = slice(None)) -> list[Any]:
        """The samples. Those that are not `needed` may still be unread."""
        if self._samples is None:
            are_ints = set(map(type, self.indices)) <= {int}
            self._samples = list(map(_Unread, self.indices if are_ints else map(as_int, self.indices)))
            if self._first is not None:
                self._samples[0] = self._first
        for place in range(len(self._samples))[needed]:
            if type(self._samples[place]) is _Unread:
                self._samples[place] = self._read(int(self._samples[place]))
        return self._samples

    def __len__(self) -> int:
        return len(self.indices if self._samples is None else self._samples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            part = Fetched(self.batch, ())
            part._samples, part._rows = self._list(index)[index], self._rows
            return part
        place = range(len(self))[index]
        if place == 0 and self._samples is None:
            if self._first is None:
                self._first = self._read(as_int(self.indices[0]))
            self._looks_at_first += 1
            return self._first
        return self._list(slice(place, place + 1))[place]

    def __setitem__(self, index: Any, sample: Any) -> None:
        self._list(slice(0))[index] = sample

    def __delitem__(self, index: Any) -> None:
        del self._list(slice(0))[index]

    def insert(self, index: int, sample: B) -> None:
        self._list(slice(0)).insert(index, sample)

    def sort(self, *, key: Callable[[B], Any], reverse: bool = False) -> None:
        self._list().sort(key=key, reverse=reverse)

    def copy(self) -> "Fetched[B]":
        return self[:]  # type: ignore[no-any-return]

    def __add__(self, other: Iterable[Any]) -> "Fetched[B]":
        joined = self.copy()
        joined.extend(other)
        return joined

    def __radd__(self, other: Iterable[Any]) -> "Fetched[B]":
        joined = self.copy()
        joined[:0] = other
        return joined

    def __mul__(self, times: SupportsIndex) -> "Fetched[B]":
        repeated = self.copy()
        repeated[:] = self._list() * times
        return repeated

    def __eq__(self, other: object) -> bool:
        return self._list() == (list(other) if isinstance(other, Fetched) else other)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (self._list(),)

    def _index_of(self, sample: Any) -> int | None:
        """The row of the container that a sample, once read, still is."""
        if id(sample) not in self._rows:
            return None
        row, index, before = self._rows[id(sample)]
        now = list(leaves_of(row))
        kept = len(now) == len(before) and all([a[0] == b[0] and a[1] is b[1] for a, b in zip(now, before)])
        return index if kept else None

    def forget_one_look(self) -> None:
        """Torch has looked at the first sample to choose a collation. If nobody else has, it is as it was."""
        if self._looks_at_first == 1:
            self._first, self._looks_at_first = None, 0

    def whole(self) -> B | None:
        """The samples as one batch, unless some are no longer rows of the container."""
        indices: Any = self.indices
        read = {} if self._first is None else {0: self._first}
        if self._samples is not None:
            indices = [int(sample) if type(sample) is _Unread else self._index_of(sample) for sample in self._samples]
            read = {place: sample for place, sample in enumerate(self._samples) if type(sample) is not _Unread}
        if any([self._index_of(row) is None for row in read.values()]):
            return None
        batch = self.batch[Nest(indices).dense(torch.int64, "a batch sampler yields flat lists of integers")]
        for place, row in read.items():
            if row._is_copy:  # A `Buffer` has not seen what was done to it in place.
                batch[place] = row
        return batch


class _Unread(int):
    """The index of a row that nobody has asked for yet."""


class Batches(Index):
    __slots__ = ()

    def rows(self) -> Rows[Self]:
        """The rows along the first batch dimension, as a sequence and a Dataset.

        >>> from torch.utils.data import DataLoader
        >>> b = BatchedDict(x=range(5))
        >>> len(b.rows()), [batch["x"].tolist() for batch in DataLoader(b.rows(), batch_size=2)]
        (5, [[0, 1], [2, 3], [4]])
        """
        return Rows(self)

    def batches(
        self, n: int, shuffle: bool = False, drop_last: bool = False, generator: torch.Generator | None = None
    ) -> Iterator[Self]:
        """Minibatches of `n` rows along the first batch dimension: views, or with `shuffle=True` copies.

        >>> [batch["x"].tolist() for batch in BatchedDict(x=range(5)).batches(2, drop_last=True)]
        [[0, 1], [2, 3]]
        """
        rows, n = self.batch_size[self._dim(0)], as_int(n)
        if n < 1:
            raise ValueError(f"a minibatch needs at least one row, found n={n}")
        starts = range(0, rows - rows % n if drop_last else rows, n)
        if not shuffle:
            return (self[start : start + n] for start in starts)
        order = torch.randperm(rows, generator=generator, device=CPU if generator is None else generator.device)
        return self._in_order(Copies([order]), starts, n)

    def _in_order(self, order: Copies, starts: range, n: int) -> Iterator[Self]:
        """The order goes to each device once, for all minibatches."""
        for start in starts:
            part = slice(start, start + n)
            rows = order.tensors[0][part]
            general = partial(_taking, order, part)
            yield map_rows(self, row_taker(rows, 1, general) if is_readable(rows) else general(), device=rows.device)


def _taking(order: Copies, part: slice) -> TensorFn:
    return lambda leaf: leaf[order.beside(leaf)[0][part]]
