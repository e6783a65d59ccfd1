"""A container as a dataset of rows, and as minibatches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, SupportsIndex, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import Self

from keyedbatch._ops.index import Index
from keyedbatch._ragged.parse import Nest
from keyedbatch._rules.dims import as_int

B = TypeVar("B", bound=Index)


class Rows(Dataset[B], Sequence[B]):
    """The rows along a container's first batch dimension: a sequence, and a Dataset that fetches a batch at once."""

    def __init__(self, batch: B) -> None:
        batch._dim(0)
        self.batch = batch

    def __len__(self) -> int:
        return self.batch.batch_size[0]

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


class Fetched(Sequence[B], Generic[B]):
    """The samples of one batch. Our collation takes them in one step; any other `collate_fn` sees a sequence."""

    def __init__(self, batch: B, indices: Sequence[int]) -> None:
        self.batch, self.indices = batch, indices

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Collators, such as those of transformers, check for the list that they usually get."""
        return list

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Fetched(self.batch, self.indices[index])
        return self.batch[as_int(self.indices[index])]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (list(self),)

    def sort(self, *, key: Callable[[B], Any], reverse: bool = False) -> None:
        self.indices = sorted(self.indices, key=lambda row: key(self.batch[row]), reverse=reverse)

    def whole(self) -> B:
        return self.batch[Nest(self.indices).dense(torch.int64, "a batch sampler yields flat lists of integers")]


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
        order = torch.randperm(rows, generator=generator, device=None if generator is None else generator.device)
        return (self[order[start : start + n]] for start in starts)
