"""The methods of a `Ragged` that reduce or scan it along its dims."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._ragged.flat import Flat, shaped
from keyedbatch._ragged.levels import surely
from keyedbatch._ragged.storage import Storage
from keyedbatch._ragged.totals import Reduction, as_inexact, cumsum_runs, reduce_runs, softmax_runs
from keyedbatch._rules.dims import Dim, Dims
from keyedbatch._rules.dtypes import is_inexact

_POOLS: dict[str, Reduction] = {"sum": "sum", "mean": "mean", "max": "amax"}


def _as(flat: Flat, dtype: torch.dtype | None) -> Flat:
    return flat if dtype is None else flat.with_values(flat.values.to(dtype))


def _uneven(flat: Flat, dim: int, remedy: str) -> ValueError:
    return ValueError(
        f"the items along dim {dim} of a Ragged {flat.describe()} differ in length, so their values do not line up; "
        f"{remedy}, or use padded()"
    )


def _by_torch(values: Tensor, how: Reduction, axes: list[int]) -> Tensor:
    """Reduce some dimensions of the values. `argmax` and `argmin` count them as one."""
    if how == "argmax" or how == "argmin":
        return getattr(torch, how)(_merged(values, axes), axes[0])  # type: ignore[no-any-return]
    return getattr(torch, how)(as_inexact(values) if how == "mean" else values, axes)  # type: ignore[no-any-return]


def _merged(values: Tensor, axes: list[int]) -> Tensor:
    """These dimensions as one, in the place of the first."""
    at = axes[0]
    return values.movedim(axes, list(range(at, at + len(axes)))).flatten(at, at + len(axes) - 1)


def _reduce(flat: Flat, how: Reduction, dim: Dims | None, *, keepdim: bool) -> Flat | Tensor:
    dims = flat.dims(() if dim is None else dim) or list(range(flat.rank))
    first, ndim, values = dims[0], flat.ndim, flat.values
    features = [position - ndim + 1 for position in dims if position >= ndim]
    if first >= ndim:
        result = _by_torch(values, how, features)
        return flat.with_values(_with_dims(result, features) if keepdim else result)
    if dims[: ndim - first] != list(range(first, ndim)):
        raise _uneven(flat, first, f"reduce the levels inside it too, as dim={tuple(range(first, ndim))} does")

    flat = flat.lowered(min(first, flat.batch_dims))
    depth = first - flat.batch_dims
    if first == 0 and surely(values.shape[0] > 0):  # All values are one run.
        result = _by_torch(values, how, [0, *features]).unsqueeze(0)
    else:
        counts = flat.below(depth).counts()
        if features:  # The reduced features of a value count as further values of its run.
            values, counts = _merged(values, [0, *features]), counts * math.prod([values.shape[n] for n in features])
        if how == "argmax" or how == "argmin":
            cause, remedy = f"{how} has no answer for an empty run", "drop the empty ones first"
            if len(dims) > 1:
                cause += ", which here is all the values in the reduced dims"
            runs = Flat(values, [*flat.levels[:depth], shaped(counts, flat.levels[depth].shape)])
            runs.check_runs(depth, counts > 0, error=ValueError, cause=cause, remedy=remedy)
        result = reduce_runs(values, counts, how)
    if keepdim:
        result = _with_dims(result, [position - first + 1 for position in dims])
    return flat.above(depth, result) if depth else shaped(result, flat.batch_size)


def _with_dims(tensor: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        tensor = tensor.unsqueeze(dim)
    return tensor


class Reductions(Storage):
    """A reduction takes the innermost levels, features, or both. If no level is left, its result is a tensor."""

    __slots__ = ()

    def _reduced(self, how: Reduction, dim: Dims | None, *, keepdim: bool, dtype: torch.dtype | None = None) -> Any:
        result = _reduce(_as(self._flat, dtype), how, dim, keepdim=keepdim)
        if isinstance(result, Tensor):
            return result if dtype is None else result.to(dtype)
        return self._of(_as(result, dtype))

    def sum(self, dim: Dims | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        """The sum along `dim`, or of all values. An empty run gives 0. If no level is left, the result is a tensor.

        >>> docs = kb.Ragged([[[1, 2], [3]], [[4, 5, 6]]])
        >>> docs.sum(2).tolist(), docs.sum((1, 2)), docs.sum()
        ([[3, 3], [15]], tensor([ 6, 15]), tensor(21))
        """
        return self._reduced("sum", dim, keepdim=keepdim, dtype=dtype)

    def mean(self, dim: Dims | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        """The mean, with dims as in `sum`. An empty run gives 0, and integers give floats."""
        if dtype is not None and not is_inexact(dtype):
            raise ValueError(f"a mean needs a floating dtype, found {dtype}; leave dtype= out")
        return self._reduced("mean", dim, keepdim=keepdim, dtype=dtype)

    def amax(self, dim: Dims | None = None, keepdim: bool = False) -> Any:
        """The maximum, with dims as in `sum`. An empty run gives 0."""
        return self._reduced("amax", dim, keepdim=keepdim)

    def amin(self, dim: Dims | None = None, keepdim: bool = False) -> Any:
        """The minimum, with dims as in `sum`. An empty run gives 0."""
        return self._reduced("amin", dim, keepdim=keepdim)

    def argmax(self, dim: Dim | None = None, keepdim: bool = False) -> Any:
        """The position of the first maximum along `dim`, or among all values. An empty run is refused."""
        return self._reduced("argmax", dim, keepdim=keepdim)

    def argmin(self, dim: Dim | None = None, keepdim: bool = False) -> Any:
        """The position of the first minimum along `dim`, or among all values. An empty run is refused."""
        return self._reduced("argmin", dim, keepdim=keepdim)

    def any(self, dim: Dims | None = None, keepdim: bool = False) -> Any:
        """Whether some value is not zero, with dims as in `sum`. An empty run gives False."""
        return self._reduced("any", dim, keepdim=keepdim)

    def all(self, dim: Dims | None = None, keepdim: bool = False) -> Any:
        """Whether no value is zero, with dims as in `sum`. An empty run gives True, as in torch."""
        return self._reduced("all", dim, keepdim=keepdim)

    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Any:
        """The log of the sum of exponentials, with dims as in `sum`. An empty run gives `-inf`, as in torch."""
        return self._reduced("logsumexp", dim, keepdim=keepdim)

    def pool(self, how: Literal["sum", "mean", "max"]) -> Any:
        """`sum`, `mean` or `amax` along the innermost level.

        >>> docs = kb.Ragged([[[1, 2], [3]], [[4, 5, 6]]])
        >>> docs.pool("sum").tolist(), docs.pool("sum").pool("max")
        ([[3, 3], [15]], tensor([ 3, 15]))
        """
        if how not in _POOLS:
            raise ValueError(f"pool takes 'sum', 'mean' or 'max', found {how!r}")
        return self._reduced(_POOLS[how], self.ndim - 1, keepdim=False)

    def _scanned(
        self,
        dim: Dim,
        dtype: torch.dtype | None,
        *,
        runs: Callable[[Tensor, Tensor], Tensor],
        features: Callable[[Tensor, int], Tensor],
    ) -> Self:
        flat = _as(self._flat, dtype)
        axis = flat.dim(dim) - flat.ndim + 1
        if axis < 0:
            raise _uneven(flat, flat.dim(dim), f"go along the innermost level, dim {flat.ndim - 1}")
        values = features(flat.values, axis) if axis else runs(flat.values, flat.levels[-1].flatten())
        return self._of(_as(flat.with_values(values), dtype))

    def cumsum(self, dim: Dim, *, dtype: torch.dtype | None = None) -> Self:
        """Running sums along the innermost level, or along a feature.

        >>> kb.Ragged([[1, 2, 3], [4]]).cumsum(1).tolist()
        [[1, 3, 6], [4]]
        """
        return self._scanned(dim, dtype, runs=cumsum_runs, features=torch.cumsum)

    def softmax(self, dim: Dim, dtype: torch.dtype | None = None) -> Self:
        """The softmax along the innermost level, or along a feature."""
        return self._scanned(dim, dtype, runs=lambda *runs: softmax_runs(*runs, log=False), features=torch.softmax)

    def log_softmax(self, dim: Dim, dtype: torch.dtype | None = None) -> Self:
        """The log of `softmax`, without its underflow."""
        return self._scanned(dim, dtype, runs=lambda *runs: softmax_runs(*runs, log=True), features=torch.log_softmax)
