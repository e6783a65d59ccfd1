"""Reductions: over batch dimensions, over each leaf whole, or over all leaves together."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol, TypeVar, cast, overload

import torch
from torch import Tensor

from keyedbatch._core.engine import map_tensors
from keyedbatch._core.node import Node, data_of, no_batch
from keyedbatch._core.pairs import describe
from keyedbatch._ops.blocks import reduce_together
from keyedbatch._ops.shape import Shapes
from keyedbatch._pointwise import named
from keyedbatch._ragged.ragged import Ragged, values_of
from keyedbatch._rules.dims import Dims, Shape
from keyedbatch._rules.errors import locate
from keyedbatch._transfer import all_true

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")
_DOC = "The {} over a batch `dim`, of each leaf whole, or with `reduce=True` over all leaves."


class _Bound(Protocol[T_co]):
    @overload
    def __call__(self, *args: Any, reduce: Literal[True], **options: Any) -> Tensor: ...
    @overload
    def __call__(self, *args: Any, **options: Any) -> T_co: ...


class _BoundTest(Protocol[T_co]):
    @overload
    def __call__(self) -> bool: ...
    @overload
    def __call__(self, *args: Any, reduce: Literal[True], **options: Any) -> Tensor: ...
    @overload
    def __call__(self, *args: Any, **options: Any) -> T_co: ...


class _Test(Protocol):
    def __get__(self, instance: T, owner: Any = None, /) -> _BoundTest[T]: ...


class _Reduction(Protocol):
    """Tells type checkers what a reduction returns."""

    def __get__(self, instance: T, owner: Any = None, /) -> _Bound[T]: ...


def _typed(method: object) -> _Reduction:
    return cast(_Reduction, method)


def _typed_test(method: Callable[..., Any]) -> _Test:
    return cast(_Test, method)


def _reduction(fn: Callable[..., Tensor], what: str) -> _Reduction:
    def method(
        self: "Reduce", dim: Dims | None = None, keepdim: bool = False, *, reduce: bool = False, **options: Any
    ) -> Any:
        return self._reduce(fn, dim, keepdim, reduce, options)

    return _typed(named(method, fn.__name__, _DOC.format(what)))


def _spread(fn: Callable[..., Tensor], what: str) -> _Reduction:
    def method(
        self: "Reduce",
        dim: Dims | None = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        reduce: bool = False,
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        elif unbiased is not None:
            raise ValueError("pass either unbiased= or correction=")
        return self._reduce(fn, dim, keepdim, reduce, {"correction": correction})

    return _typed(named(method, fn.__name__, _DOC.format(what)))


def _refuse_rows(node: Node, kinds: Any) -> None:
    for key, value in dict.items(node):
        try:
            if type(value) is Tensor:
                continue
            if isinstance(value, Node):
                _refuse_rows(value, kinds)
            elif node._ndim and isinstance(value, kinds):
                raise ValueError(f"{describe(value)} cannot be reduced over its rows; exclude() it first")
        except ValueError as error:
            raise locate(error, key) from None


class Reduce(Shapes):
    __slots__ = ()

    def _reduce(
        self, fn: Callable[..., Tensor], dim: Dims | None, keepdim: bool, reduce: bool, options: dict[str, Any]
    ) -> Any:
        if dim is None and reduce:
            return self._together(fn, 0, options).view([1] * (self._ndim if keepdim else 0))
        _refuse_rows(self, list if dim is None else (list, Ragged))
        if dim is None:
            if not keepdim:
                return map_tensors(self, lambda t: fn(values_of(t), **options), lambda old: (), None)
            return map_tensors(
                self, lambda t: fn(values_of(t), **options).view([1] * t.ndim), lambda old: (1,) * len(old), ()
            )
        dims = [self._dim(dim)] if type(dim) is int else self._dims(dim) or list(range(self._ndim))
        if not dims:
            raise no_batch(self)
        kept = [d for d in range(self._ndim) if d not in dims]

        def resize(old: Shape) -> Shape:
            return tuple([1 if d in dims else n for d, n in enumerate(old) if keepdim or d not in dims])

        if reduce:
            return self._permute(kept + dims)._together(fn, len(kept), options).view(resize(self.shape))
        target = dims[0] if len(dims) == 1 else dims
        call = partial(fn, dim=target, keepdim=True, **options) if keepdim else partial(fn, dim=target, **options)
        return map_tensors(self, call, resize, () if keepdim else kept)

    def _together(self, fn: Callable[..., Tensor], ndim: int, options: dict[str, Any]) -> Tensor:
        """Reduce all elements of all leaves, for each position in the first `ndim` dimensions."""
        tensors = data_of(self) or [torch.zeros(*self.batch_size[:ndim], 0)]
        return reduce_together(fn, tensors, ndim, options)

    sum = _reduction(torch.sum, "sum")
    mean = _reduction(torch.mean, "mean")
    prod = _reduction(torch.prod, "product")
    amax = _reduction(torch.amax, "maximum")
    amin = _reduction(torch.amin, "minimum")
    argmax = _reduction(torch.argmax, "position of the maximum")
    argmin = _reduction(torch.argmin, "position of the minimum")
    std = _spread(torch.std, "standard deviation")
    var = _spread(torch.var, "variance")

    @_typed
    def norm(
        self,
        p: float | str | None = 2,
        dim: Dims | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: bool = False,
    ) -> Any:
        """The vector `p`-norm over a batch `dim`, of each leaf whole, or with `reduce=True` over all leaves.

        >>> BatchedDict(a=[3.0], b=[4.0]).norm(reduce=True)
        tensor(5.)
        """
        options = {"ord": 2 if p is None or p == "fro" else p, "dtype": dtype}
        return self._reduce(torch.linalg.vector_norm, dim, keepdim, reduce, options)

    @_typed_test
    def all(self, dim: Dims | None = None, keepdim: bool = False, *, reduce: bool = False) -> Any:
        """Whether all elements are true: one bool, or over a batch `dim`, or with `reduce=True` as a tensor.

        >>> b = BatchedDict(x=[[1, 2], [3, 0]], batch_dims=2)
        >>> b.all(), b.all(1)["x"]
        (False, tensor([ True, False]))
        """
        if dim is None and not (reduce or keepdim):
            return all_true(tensor.all() for tensor in data_of(self))
        return self._reduce(torch.all, dim, keepdim, reduce, {})

    @_typed_test
    def any(self, dim: Dims | None = None, keepdim: bool = False, *, reduce: bool = False) -> Any:
        """Whether any element is true: one bool, or over a batch `dim`, or with `reduce=True` as a tensor."""
        if dim is None and not (reduce or keepdim):
            return not all_true(tensor.any().logical_not() for tensor in data_of(self))
        return self._reduce(torch.any, dim, keepdim, reduce, {})
