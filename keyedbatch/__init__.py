"""A real dict of nested PyTorch tensors that share a batch size."""

from keyedbatch._arrow import from_arrow
from keyedbatch._batched_dict import BatchedDict
from keyedbatch._buffer.buffer import Buffer
from keyedbatch._collate import collate
from keyedbatch._columns.column import Column
from keyedbatch._constant import Constant
from keyedbatch._files.container import create, load, save
from keyedbatch._keyed import Keyed
from keyedbatch._ops.combine import cat, stack
from keyedbatch._ops.maths import assert_close
from keyedbatch._ragged.pad import pad
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.errors import RefusedError

__version__ = "0.2.0"

__all__ = [
    "BatchedDict",
    "Buffer",
    "Column",
    "Constant",
    "Keyed",
    "Ragged",
    "RefusedError",
    "assert_close",
    "cat",
    "collate",
    "create",
    "from_arrow",
    "load",
    "pad",
    "save",
    "stack",
]
