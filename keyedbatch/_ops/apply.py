"""Running a user's function on each leaf."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Self

from keyedbatch._core.derived import settle_objects, shares_memory
from keyedbatch._core.entry import Entry
from keyedbatch._core.fitting import fit_leaf
from keyedbatch._core.node import N, Node, has_shape, make
from keyedbatch._core.pairs import describe
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Names, Shape, as_size
from keyedbatch._rules.errors import different_keys, locate
from keyedbatch._rules.keys import Path


class _Application:
    """One call of `apply`. If the batch size is `fixed`, children get it too. If `named`, `fn` takes a path first."""

    __slots__ = ("fixed", "fn", "has_objects", "named")

    def __init__(self, fn: Callable[..., Any], *, fixed: bool, named: bool) -> None:
        self.fn, self.fixed, self.named, self.has_objects = fn, fixed, named, False

    def run(self, node: N, others: Sequence[Any], batch_size: Sequence[int] | None) -> N:
        result = self._visit(node, others, node.batch_size if batch_size is None else as_size(batch_size), ())
        if self.has_objects:
            settle_objects(node, result, shared=shares_memory(node, result))
        return result

    def _visit(self, node: N, others: Sequence[Any], size: Shape, path: Path) -> N:
        if others:
            _check_keys(node, others)
        fn, named, ndim = self.fn, self.named, len(size)
        names = node._names if ndim == node._ndim else None
        self.has_objects = self.has_objects or node._links is not None
        entries: dict[str, Any] = {}
        try:
            for key, value in dict.items(node):
                rest = [other[key] for other in others] if others else ()
                if isinstance(value, (Tensor, Ragged)):
                    value = fn((*path, key), value, *rest) if named else fn(value, *rest)
                    if not (isinstance(value, Tensor) and value.shape[:ndim] == size):
                        self.has_objects = True
                        value = _admit(node, value, size, names, len(path))
                elif isinstance(value, Node):
                    own = size if self.fixed or value._ndim == ndim else value.batch_size
                    value = self._visit(value, rest, own, (*path, key))
                else:
                    self.has_objects = True
                    value = _carried(value, size)
                entries[key] = value
        except Exception as error:
            raise locate(error, key) from error.__cause__
        return make(node, entries, ndim=ndim, size=None if has_shape(entries) else size, names=names, depth=len(path))


def _check_keys(node: Node, others: Sequence[Any]) -> None:
    for number, other in enumerate(others, 1):
        if not isinstance(other, (dict, Mapping)):
            raise ValueError(f"operand {number} is {describe(other)}, expected a mapping; close over other arguments")
        if dict.keys(node) != (dict.keys(other) if isinstance(other, Node) else set(other.keys())):
            raise different_keys(node, other.keys(), f"operand {number}")


def _carried(leaf: Any, size: Shape) -> Any:
    """A column or constant, which the function does not see, under the result's batch size."""
    try:
        return fit_leaf(leaf, size)
    except ValueError:
        raise ValueError(
            f"the function does not see a column, so it cannot follow to batch_size {tuple(size)}; "
            "exclude() it, or use the container's own operations"
        ) from None


def _admit(node: Node, value: Any, size: Shape, names: Names, depth: int) -> Any:
    try:
        return Entry(node).admit(value, size, names, depth)
    except ValueError as error:
        raise ValueError(
            f"{error}. If the function changes the batch size, exclude() any columns and pass batch_size="
        ) from None


class Apply(Node):
    __slots__ = ()

    def apply(
        self, fn: Callable[..., Any], *others: Mapping[str, Any], batch_size: Sequence[int] | None = None
    ) -> Self:
        """Call `fn` on each tensor and `Ragged`, with the leaves of `others` at the same key, and check the results.

        Columns and constants pass through, so `fn` must not reorder rows that have a column. With `batch_size`, the
        result and all its children have that batch size.

        >>> b = BatchedDict(x=torch.ones(4, 3), y=torch.ones(4, 2))
        >>> b.apply(lambda t: t.sum(-1))["x"], b.apply(lambda t: t.sum(), batch_size=[])["y"]
        (tensor([3., 3., 3., 3.]), tensor(8.))
        """
        return _Application(fn, fixed=batch_size is not None, named=False).run(self, others, batch_size)

    def named_apply(
        self, fn: Callable[..., Any], *others: Mapping[str, Any], batch_size: Sequence[int] | None = None
    ) -> Self:
        """Like `apply`, but `fn` gets each leaf's path first.

        >>> BatchedDict(a=[1], b=[1]).named_apply(lambda path, t: -t if path == ("a",) else t).to_dict()
        {'a': tensor([-1]), 'b': tensor([1])}
        """
        return _Application(fn, fixed=batch_size is not None, named=True).run(self, others, batch_size)
