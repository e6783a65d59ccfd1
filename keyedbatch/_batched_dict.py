"""`BatchedDict`: the mixins put together, and what happens when it is subclassed."""

from typing import Any, SupportsIndex

import torch
from typing_extensions import Format, Self, get_annotations

from keyedbatch._core.node import Node
from keyedbatch._interop import arrow, pickling, pytrees, tensordicts
from keyedbatch._ops.combine import Combine
from keyedbatch._ops.dispatch import dispatch
from keyedbatch._ops.display import Display
from keyedbatch._ops.gather import Gather
from keyedbatch._ops.keys import Keys
from keyedbatch._ops.maths import Maths
from keyedbatch._ops.padding import Padding
from keyedbatch._ops.reduce import Reduce
from keyedbatch._ops.rows import Batches

_MAX_RANK_CLASS = 8
_MAX_RANK = 64


class BatchedDict(Maths, Batches, Gather, Combine, Reduce, Keys, Padding, Display):
    """A dict of nested tensors that share their leading dimensions.

    Args:
        data: A mapping, a dataclass, a table or (key, value) pairs. Keys are strings, or tuples of strings as paths.
            Tensors are stored as they are, numbers and arrays become tensors, and mappings and other records become
            nested containers. A sequence of other objects is a column, with an item for each row. A string, `None` or
            a `kb.Constant` belongs to the whole batch.
        batch_size: The shared dimensions. By default the first one if all leaves share it, and otherwise none.
        batch_dims: The number of shared dimensions, to read their sizes from the leaves.
        names: One name, or None, for each batch dimension.
        device: Where to move the tensors.
        **leaves: More keys and values.

    >>> BatchedDict(obs=torch.zeros(2, 17), id=["a", "b"], next={"done": [True, False]}, names=["env"])
    BatchedDict[env=2]
      obs   [2, 17] float32 cpu
      id    ['a', 'b']
      next  BatchedDict[env=2]
        done  [2] bool cpu

    Annotations in a subclass declare required keys, which type checkers see as attributes:

    >>> class Step(BatchedDict):
    ...     obs: torch.Tensor
    >>> torch.cat([Step(obs=[1.0]), Step(obs=[2.0])]).obs
    tensor([1., 2.])
    """

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "_rank" in vars(cls):
            return
        super().__init_subclass__(**kwargs)
        _declare_fields(cls)
        _prepare(cls)

    __torch_function__: Any = classmethod(dispatch)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.reduce(self, protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return pickling.deep_copy(self, memo)  # type: ignore[no-any-return]

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` with a copy of the rows, which must lie along one batch dimension.

        Features become fixed-size lists, `Ragged` leaves lists, and nested containers structs. A constant is repeated.
        """
        return arrow.to_arrow(self)

    def to_tensordict(self) -> Any:
        """A `TensorDict` on the same tensors, with these batch sizes, names, columns and constants."""
        return tensordicts.to_tensordict(self)

    @classmethod
    def from_module(cls, module: torch.nn.Module) -> Self:
        """A module's parameters and buffers, nested as its submodules are, with batch size `()`.

        A tied parameter appears once, which is how `torch.func.functional_call` keeps it tied.

        >>> layer = torch.nn.Linear(3, 2)
        >>> state = BatchedDict.from_module(layer)
        >>> torch.func.functional_call(layer, (state * 0).flatten_keys(), torch.ones(3)).tolist()
        [0.0, 0.0]
        """
        tree: dict[str, Any] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            *path, key = name.split(".")
            branch = tree
            for part in path:
                branch = branch.setdefault(part, {})
            branch[key] = tensor
        return cls(tree, batch_size=())


def _field(name: str) -> property:
    return property(lambda self: dict.__getitem__(self, name), lambda self, value: self._set(name, value))


def _declare_fields(cls: type[BatchedDict]) -> None:
    fields = [field for base in cls.__bases__ for field in getattr(base, "_fields", ())]
    for name, annotation in get_annotations(cls, format=Format.FORWARDREF).items():
        if name.startswith("_") or str(annotation).removeprefix("typing.").startswith("ClassVar"):
            continue
        if name in vars(cls):
            raise TypeError(f"field {name!r} of {cls.__name__} cannot have a default; mark a constant as ClassVar")
        if hasattr(cls, name) and name not in fields:
            raise TypeError(f"field {name!r} of {cls.__name__} would hide the attribute of that name; rename it")
        fields.append(name)
        setattr(cls, name, _field(name))
    cls._fields = tuple(dict.fromkeys(fields))


def _variant(cls: type[BatchedDict], name: str, body: dict[str, Any]) -> type[BatchedDict]:
    """A subclass that looks like `cls`, and that pickle finds as its attribute of this name."""
    body = {"__slots__": (), "__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.{name}", **body}
    variant: type[BatchedDict] = type(cls)(cls.__name__, (cls,), body)  # type: ignore[misc]
    setattr(cls, name, variant)
    return variant


def _prepare(cls: type[BatchedDict]) -> None:
    """Make the subclass for each number of batch dimensions now, since compiled code cannot make classes."""
    classes = [cls, cls]
    for rank in range(2, _MAX_RANK_CLASS + 1):
        classes.append(_variant(cls, f"_rank{rank}", {"_rank": rank}))
    bare = {"__new__": dict.__new__, "__init__": dict.__init__, "__setattr__": object.__setattr__}
    _variant(cls, "_blank", {"_rank": 1, **bare})
    cls._rank = 1
    cls._classes = (*classes, *classes[-1:] * (_MAX_RANK - _MAX_RANK_CLASS))
    for variant in classes[1:]:
        pytrees.register(variant)
        pickling.register(variant)


Node._plain = BatchedDict
_prepare(BatchedDict)
