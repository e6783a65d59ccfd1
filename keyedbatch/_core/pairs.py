"""Run a function on the leaves that several containers have under one key."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keyedbatch._columns import nesting
from keyedbatch._columns.items import same
from keyedbatch._constant import Constant
from keyedbatch._core.engine import size_after, stand_in
from keyedbatch._core.node import SHAPED, N, Node, has_shape, make
from keyedbatch._ragged import flat
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Names, Origin, Shape, merge_names, moved_names
from keyedbatch._rules.dtypes import is_blank
from keyedbatch._rules.errors import different_keys, locate, type_name
from keyedbatch._rules.indices import row_numbers

JoinFn: TypeAlias = Callable[[Any], Tensor]


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list):
        return "a column"
    return "None" if value is None else f"a {type_name(value)}"


def paired(nodes: Sequence[Any]) -> tuple[Iterator[tuple[str, Any]], Names]:
    """Each key of the first operand with all operands' values, and their names. They must have equal ranks."""
    first = nodes[0]
    keys, ndim, names = list(first), first._ndim, None
    rows: list[Any] = []
    for node in nodes:
        if not isinstance(node, Node):
            raise ValueError(f"operand {len(rows)} is {describe(node)}, expected a BatchedDict like operand 0")
        if node._ndim != ndim:
            raise ValueError(
                f"operand 0 has batch_size {tuple(first.batch_size)}, but operand {len(rows)} has "
                f"{tuple(node.batch_size)}; give them equally many dimensions: unsqueeze() adds one, and "
                "with_batch_dims() counts more or fewer of those that the leaves have"
            )
        if node._names is not None:
            names = merge_names(names, node._names)
        if [*node] == keys:
            rows.append(dict.values(node))
        elif len(node) == len(keys) and all([dict.__contains__(node, key) for key in keys]):
            rows.append([dict.__getitem__(node, key) for key in keys])
        else:
            raise different_keys(keys, node, f"operand {len(rows)}")
    return zip(keys, zip(*rows)), names


def zip_rows(
    nodes: Sequence[N],
    fn: JoinFn,
    *,
    shift: int = 0,
    origin: Origin = (),
    along: int | None = None,
    device: torch.device | None = None,
    depth: int = 0,
) -> N:
    """Apply a function that draws its rows from several tensors. Torch checks their shapes. See also `engine`.

    If it is `cat` or `stack`, `along` is the dimension. Lists can then be joined as they are, which also compiles.
    """
    first = nodes[0]
    groups, names = paired(nodes)
    # Only an operand without rows can differ in dtype or features and yet be joined. Any one of its tensors tells.
    may_be_blank = along is not None and not shift
    entries: dict[str, Any] = {}
    try:
        for key, group in groups:
            if isinstance(group[0], Tensor):
                try:
                    may_be_blank = may_be_blank and (is_compiling() or not all(map(Tensor.numel, group)))
                    if not may_be_blank:
                        entries[key] = fn(group)
                        continue
                except (TypeError, ValueError):  # Not all are tensors.
                    pass
            if along is not None:
                group = _with_blanks_settled(group, nodes)
            if isinstance(group[0], Tensor):
                entries[key] = fn(group)
            elif isinstance(group[0], Node):
                entries[key] = zip_rows(
                    group, fn, shift=shift, origin=origin, along=along, device=device, depth=depth + 1
                )
            elif all([isinstance(value, Ragged) for value in group]):
                flats = [value._flat.lowered(first._ndim) for value in group]
                entries[key] = Ragged._settled(flat.join(flats, fn) if along == 0 else flat.draw(flats, fn, device))
            else:
                entries[key] = _join_objects(nodes, group, fn, stack=shift == 1, along=along, device=device)
    except Exception as error:
        raise locate(_explain(group, error), key) from error.__cause__
    size: Shape | None = None
    if first._size is not None or not has_shape(entries):  # An empty tensor may have joined a column.
        size = size_after(fn, [stand_in(node.batch_size, device) for node in nodes])
    if names is not None:
        names = moved_names(names, origin, shift)
    return make(first, entries, ndim=first._ndim + shift, size=size, names=names, depth=depth)


def _with_blanks_settled(group: Sequence[Any], nodes: Sequence[Node]) -> Sequence[Any]:
    """Give the tensors that empty lists became the kind, dtype and features of the data that they are joined with."""
    if all([_are_alike(group[0], value) for value in group]):
        return group
    data = [value for value in group if not is_blank(value)]
    if not data:
        return group
    return [_blank_like(data[0], value, node) if is_blank(value) else value for value, node in zip(group, nodes)]


def _are_alike(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype is b.dtype and a.ndim == b.ndim
    return not isinstance(a, Tensor) and not isinstance(b, Tensor)


def _blank_like(model: Any, blank: Tensor, node: Node) -> Any:
    """`blank` is either no rows at all, or an empty list in each row."""
    if isinstance(model, Tensor):
        return model.new_empty((*blank.shape, *model.shape[blank.ndim :]))
    if isinstance(model, Ragged):
        fits = blank.ndim <= node._ndim + 1
        return Ragged._of(model._flat.lowered(node._ndim).blank(node.batch_size)) if fits and node._ndim else blank
    if isinstance(model, Node) and model._ndim == node._ndim == blank.ndim:
        entries = {
            key: _blank_like(value, blank, node) if isinstance(value, (*SHAPED, list)) else value
            for key, value in dict.items(model)
        }
        size = None if has_shape(entries) else node.batch_size
        return make(model, entries, ndim=node._ndim, size=size, names=model._names, depth=model._depth)
    return blank.tolist() if isinstance(model, list) else blank


def _join_objects(
    nodes: Sequence[Node],
    group: Sequence[Any],
    fn: JoinFn,
    *,
    stack: bool,
    along: int | None,
    device: torch.device | None,
) -> Any:
    if any([isinstance(value, SHAPED) for value in group]):
        raise ValueError("the operands hold different kinds of value")
    if all([value is None for value in group]):
        return None
    # Stacking makes rows of bare constants, as it must for single rows. A `Constant` stays one for the whole batch.
    if any([isinstance(value, Constant) for value in group]) or not (stack or any(map(_is_list, group))):
        return the_constant(group)
    sizes = [node.batch_size for node in nodes]
    if along is not None:
        return nesting.join(group, sizes, along, stack=stack)
    return draw_items(group, sizes, fn, device)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def the_constant(group: Sequence[Any], source: str = "operand") -> Any:
    """The value that all operands must share."""
    for number, value in enumerate(group):
        if not same(group[0], value):
            raise ValueError(
                f"the constant is {group[0]!r:.60} in {source} 0, but {value!r:.60} in {source} {number}; "
                "store a list with an item for each row"
            )
    return group[0]


def draw_items(columns: Sequence[Any], sizes: Sequence[Shape], fn: JoinFn, device: torch.device | None) -> Any:
    """Draw rows from columns or constants of these batch sizes, as `fn` draws them from tensors."""
    items: list[Any] = []
    numbers = []
    for column, size in zip(columns, sizes):
        numbers.append(row_numbers(size, start=len(items), device=device))
        items += nesting.items_of(column, size)
    rows = fn(numbers)
    return nesting.build([items[row] for row in rows.reshape(-1).tolist()], rows.shape)


def _explain(group: Sequence[Any], error: Exception) -> Exception:
    """Torch words mismatched shapes well, but not mismatched kinds of leaf."""
    for number, value in enumerate(group):
        if any([isinstance(value, kind) != isinstance(group[0], kind) for kind in SHAPED]):
            return ValueError(
                f"operand 0 holds {describe(group[0])}, but operand {number} holds {describe(value)}; make them alike"
            )
    if isinstance(group[0], Tensor) and type(error) is RuntimeError and "size" in str(error):
        return RuntimeError(f"{str(error).rstrip('.')}. For uneven data, kb.collate the rows with pad= or ragged=")
    return error
