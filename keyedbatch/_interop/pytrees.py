"""Containers and `Ragged` as pytree nodes, for vmap, `torch.func`, export and `tree_map`.

The children are the values that have a shape. Columns and constants ride in the context.
"""

import ast
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keyedbatch._columns.nesting import fit
from keyedbatch._constant import Constant
from keyedbatch._core.node import Node, leaves_of, make, set_depth, set_state
from keyedbatch._core.structure import copy_nodes
from keyedbatch._interop.origins import Origin, RaggedContext, copy_columns, origin_of
from keyedbatch._private import is_eager, pytree
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.dims import Names, Shape, as_names
from keyedbatch._rules.errors import locate
from keyedbatch._transfer import all_true


class Context(NamedTuple):
    keys: tuple[str, ...]
    # The batch has all dimensions of the first child with data but these last ones. Unlike the number of batch
    # dimensions, that stays true when vmap or jacrev removes or adds some.
    features: int
    names: Names
    # The position and value of each column and constant, and, if there is a column or no child, the batch size.
    others: tuple[tuple[int, Any], ...]
    size: Shape | None
    # The position of each child container without data, and how many batch dimensions it has beyond ours.
    hollow: tuple[tuple[int, int], ...]
    origin: Origin | None = None  # No part of the structure.

    def __eq__(self, other: object) -> bool:
        """Names may be missing on one side, since vmap drops them and jacrev then compares structures."""
        if not isinstance(other, Context) or not (self.names is None or other.names in (None, self.names)):
            return False
        return self[:2] == other[:2] and self[3:6] == other[3:6]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.keys)


class _Foreign(tuple[int, ...]):
    """The batch size, `()`, of a container whose leaves `tree_map` replaced by other objects, such as ints.

    It remembers that they are children and not constants, so that the container flattens as it did before.
    """

    context: Context


def _is_hollow(node: Node) -> bool:
    for value in dict.values(node):
        if isinstance(value, (Tensor, Ragged)) or (isinstance(value, Node) and not _is_hollow(value)):
            return False
    return not isinstance(node._size, _Foreign)


def _flatten(node: Node) -> tuple[list[Any], Any]:
    keys, ndim, stored = tuple(node), node._ndim, node._size
    if stored is not None and isinstance(stored, _Foreign) and stored.context.keys == keys:
        context = stored.context
        skipped = [position for position, _ in context.others]
        return [value for position, value in enumerate(dict.values(node)) if position not in skipped], context
    children: list[Any] = []
    others: list[tuple[int, Any]] = []
    hollow = []
    features, sized, has_objects = -1, False, node._links is not None
    for value in dict.values(node):
        if isinstance(value, Tensor):
            if features < 0:
                features = value.ndim - ndim
        elif isinstance(value, Node) and _is_hollow(value):
            hollow.append((len(children), value._ndim - ndim))
            has_objects = True
        elif isinstance(value, (Node, Ragged)):
            features = len(value.batch_size) - ndim if features < 0 else features
        else:
            others.append((len(children) + len(others), value))
            sized = sized or (ndim > 0 and isinstance(value, list))
            has_objects = has_objects or isinstance(value, list)
            continue
        children.append(value)
    size = tuple(node.batch_size) if sized or features < 0 else None
    origin = origin_of(node) if has_objects else None
    return children, Context(keys, features, node._names, tuple(others), size, tuple(hollow), origin)


def _flatten_with_keys(node: Node) -> tuple[list[tuple[Any, Any]], Any]:
    children, context = _flatten(node)
    skipped = [position for position, _ in context.others]
    keys = [key for position, key in enumerate(context.keys) if position not in skipped]
    return [(pytree.MappingKey(key), child) for key, child in zip(keys, children)], context


def _shared_size(children: list[Any], features: int) -> Shape | None:
    """The longest batch size, up to the expected rank, that all children have. None if some have no shape."""
    size: Shape | None = None
    rows = -1  # The size, while it has one dimension, which is quicker to compare.
    for child in children:
        if isinstance(child, Tensor):
            shape = child.shape
            if shape and shape[0] == rows:
                continue
        elif (isinstance(child, Node) and not isinstance(child._size, _Foreign)) or (
            isinstance(child, Ragged) and isinstance(child.lengths[0], Tensor)
        ):
            shape = child.batch_size
        else:
            return None
        if size is None:
            size = shape[: len(shape) - features] if len(shape) > features else ()
        else:
            while shape[: len(size)] != size:
                size = size[:-1]
        rows = size[0] if len(size) == 1 else -1
    return size


def _stale(key: str, old: Shape, new: Shape) -> Exception:
    message = (
        f"a column cannot follow a pytree transform from batch_size {tuple(old)} to {tuple(new)}; "
        "exclude() it, or use the container's own operations"
    )
    return locate(ValueError(message), key)


def _resized(node: Node, size: Shape) -> Node:
    """A container without data under another batch size."""
    if node.batch_size == size:
        return node
    for path, leaf in leaves_of(node):
        if isinstance(leaf, list):
            raise _stale(path[0], node.batch_size, size)
    entries = {
        key: _resized(value, (*size, *value.batch_size[node._ndim :])) if isinstance(value, Node) else value
        for key, value in dict.items(node)
    }
    return make(node, entries, ndim=len(size), size=size, names=None, depth=0)


def _unflatten(cls: type[Node], children: Any, context: Context) -> Node:
    keys, features, names, others, old, hollow, origin = context
    values = list(children)
    solid = [value for i, value in enumerate(values) if i not in dict(hollow)] if hollow else values
    size = old if features < 0 else _shared_size(solid, features)
    for position, extra in hollow if size is not None else ():
        own = values[position].batch_size
        values[position] = _resized(values[position], (*(size or ()), *own[len(own) - extra :]))
    if set(map(type, values)) != {Tensor}:
        for position, value in enumerate(values):
            if isinstance(value, Node):
                values[position] = value = copy_nodes(value) if value._depth else value
                set_depth(value, 1)
    for position, value in others:
        if isinstance(value, list) and size is not None and size != (old or ()):
            raise _stale(keys[position], old or (), size)
        is_bare_list = type(value) is list and size  # A structure that was stored as text has plain lists.
        values.insert(position, fit(value, size or ()) if is_bare_list else value)
    if size is None:
        foreign = _Foreign(())
        foreign.context = context
        node = dict.__new__(cls)
        dict.update(node, zip(keys, values))
        set_state(node, ndim=0, size=foreign, names=None, depth=0)
        return node
    names = names if names and len(names) == len(size) else None
    node = make(cls, zip(keys, values), ndim=len(size), size=size if features < 0 else None, names=names, depth=0)
    if origin is not None:
        origin.settle(node)
    elif others or hollow:
        copy_columns(node)
    return node


def _dump(context: Any) -> str:
    if isinstance(context, Context):  # A `Constant` is no literal, so a third item marks its value.
        others: list[Any] = [(at, v.value, True) if isinstance(v, Constant) else (at, v) for at, v in context.others]
        context = context._replace(others=tuple(others))
    # A list, because AOTInductor puts this text in a C++ raw string, which a closing parenthesis would end.
    text = repr(list(context[:6] if isinstance(context, Context) else context or ()))
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(
            f"an exported program can store only literal constants, found {text:.200}; "
            "exclude() the key, and keep a tensor in a buffer of the module"
        ) from None
    return text


def _load(text: str) -> Context:
    keys, features, names, others, *rest = ast.literal_eval(text)
    restored = [(at, Constant(value) if marks else value) for at, value, *marks in others]
    return Context(keys, features, names, tuple(restored), *rest)


def register(cls: type[Node]) -> None:
    module = "keyedbatch" if cls.__module__.startswith("keyedbatch.") else cls.__module__
    pytree.register_pytree_node(
        cls,
        _flatten,
        lambda children, context: _unflatten(cls, children, context),
        serialized_type_name=f"{module}.{cls.__qualname__}",
        to_dumpable_context=_dump,
        from_dumpable_context=_load,
        flatten_with_keys_fn=_flatten_with_keys,
    )


def _flatten_ragged(ragged: Ragged) -> tuple[list[Any], Any]:
    """The context is the names, spelt out so that they also give the number of batch dimensions."""
    flat = ragged._flat
    if not isinstance(flat.levels[0], Tensor):  # A `tree_map` has replaced it, as for `in_dims`.
        return [flat.values, flat.levels], flat.names
    names = tuple(ragged.names)
    return [flat.values, flat.levels], RaggedContext.of(names, ragged, flat) if is_eager() else names


def _flatten_ragged_with_keys(ragged: Ragged) -> tuple[list[tuple[Any, Any]], Any]:
    (values, lengths), names = _flatten_ragged(ragged)
    return [(pytree.GetAttrKey("values"), values), (pytree.GetAttrKey("lengths"), lengths)], names


def _unflatten_ragged(children: Any, names: Any) -> Ragged:
    values, levels = children
    if all([isinstance(child, Tensor) for child in (values, *levels)]):
        # Lengths are pytree leaves, so that they can be inputs of a graph. A function of leaves must not alter them.
        intact = all([level.dtype is torch.long and level.ndim > 0 for level in levels]) and values.ndim > 0
        intact = intact and sum([level.ndim for level in levels]) + 1 == len(names)
        known = isinstance(names, RaggedContext) and names.has_lengths(values, levels)  # This spares a device a wait.
        if intact and is_eager() and not known and all(type(level) is Tensor and not level.is_meta for level in levels):
            intact = all_true([level.sum() == below.shape[0] for level, below in zip(levels, [*levels[1:], values])])
        if not intact:
            raise ValueError(
                "a pytree transform altered the lengths of a Ragged; use apply(), or pass padded() to vmap"
            )
        view = names.view_for(values) if isinstance(names, RaggedContext) and names.is_on(values, levels) else None
        return Ragged._make(values, levels, as_names(names, len(names))) if view is None else view
    return Ragged._make(values, levels, names)


pytree.register_pytree_node(
    Ragged,
    _flatten_ragged,
    _unflatten_ragged,
    serialized_type_name="keyedbatch.Ragged",
    to_dumpable_context=_dump,
    from_dumpable_context=lambda text: tuple(ast.literal_eval(text)),
    flatten_with_keys_fn=_flatten_ragged_with_keys,
)
