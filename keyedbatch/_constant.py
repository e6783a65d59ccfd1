"""`Constant`: a value that belongs to the whole batch."""

import dataclasses
from typing import Any

from keyedbatch._columns.items import same


# A dataclass, so that DDP, FSDP and Lightning find the tensors in it.
@dataclasses.dataclass(repr=False, eq=False)
class Constant:
    """One number, list, dict, tensor or other object for the whole batch, which no row operation touches.

    Containers that are joined must have equal ones. It is saved with its container, and its tensors follow `to`.

    >>> b = BatchedDict(ids=[[5, 6], [7, 8]], stop=kb.Constant([0, 2]))
    >>> b[1]["stop"], torch.stack([b, b])["stop"].value
    (Constant([0, 2]), [0, 2])
    """

    __module__ = "keyedbatch"  # Pickles name it by this.
    __slots__ = ("value",)
    value: Any

    def __eq__(self, other: object) -> bool:
        return same(self.value, other.value) if isinstance(other, Constant) else NotImplemented

    def __repr__(self) -> str:
        return f"Constant({self.value!r})"
