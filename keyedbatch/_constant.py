"""`Constant`: a value that belongs to the whole batch."""

import dataclasses
from typing import Any

import numpy as np
from torch import Tensor

from keyedbatch._columns.items import same


# A dataclass, so that DDP, FSDP and Lightning find the tensors in it.
@dataclasses.dataclass(repr=False, eq=False)
class Constant:
    """One number, list, dict, tensor or other object for the whole batch, which no row operation touches.

    Containers that are joined must have equal ones. Tensors in its lists, tuples, dicts and dataclasses follow `to`.
    It is saved with its container, if it is made of tensors and what JSON holds exactly.

    >>> b = BatchedDict(ids=[[5, 6], [7, 8]], stop=kb.Constant([0, 2]))
    >>> b[1]["stop"], torch.stack([b, b])["stop"].value
    (Constant([0, 2]), [0, 2])
    """

    __module__ = "keyedbatch"  # Pickles name it by this.
    __slots__ = ("value",)
    value: Any

    def __eq__(self, other: object) -> bool:
        return _equal(self.value, other.value) if isinstance(other, Constant) else NotImplemented

    def __repr__(self) -> str:
        return f"Constant({self.value!r})"


def _equal(a: Any, b: Any) -> bool:
    """`same`, but NaN equals NaN, so that a constant equals its copy."""
    if same(a, b):
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, (Tensor, np.ndarray)):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, dict):
        return a.keys() == b.keys() and all([_equal(a[key], b[key]) for key in a])
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_equal, a, b))
    if dataclasses.is_dataclass(a) and not isinstance(a, type):
        return all([_equal(getattr(a, field.name), getattr(b, field.name)) for field in dataclasses.fields(a)])
    return isinstance(a, (float, np.floating)) and bool(a != a and b != b)
