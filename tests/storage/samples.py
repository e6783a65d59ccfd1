"""A container with every kind of leaf, and an exact comparison."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

import keyedbatch as kb
from keyedbatch import BatchedDict
from keyedbatch._constant import Constant
from keyedbatch._packing.buffers import LARGE_BYTES

DTYPES = [
    getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
        "float8_e4m3fn",
        "float8_e5m2",
    ]
]


class Step(BatchedDict):
    obs: torch.Tensor


def everything(rows=3):
    numbers = torch.arange(rows * 6).view(rows, 2, 3)
    twin = numbers / 4
    return Step(
        {
            "obs": twin,
            "twin": twin,
            "dtypes": {str(dtype): numbers.to(dtype) for dtype in DTYPES},
            "strided": numbers.permute(0, 2, 1)[:, ::2],
            "expanded": torch.tensor(1.5).expand(rows, 2),
            "conjugate": (numbers * 1j).conj(),
            "no features": torch.zeros(rows, 0),
            "grid": Step(obs=numbers + 1, cells=[["a", "b"]] * rows, batch_size=[rows, 2], names=[None, "cell"]),
            "id": [f"ряд {row}" for row in range(rows)],
            "text": kb.Ragged([[[row] * row, [1]] for row in range(rows)], names=["doc", "line", "word"]),
            "hollow": {"note": "</script>", "nothing": None, "empty": {}},
            "a.b": numbers + 2,
            "a": {"b": numbers + 3},
            "a/b": numbers + 4,
            "__metadata__": numbers + 5,
            "": numbers + 6,
            "观察": numbers + 7,
        },
        [rows],
        names=["row"],
    )


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, BatchedDict):
        assert (list(found), found.batch_size, found.names) == (list(expected), expected.batch_size, expected.names)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, kb.Ragged):
        assert (found.names, found.dtype) == (expected.names, expected.dtype) and found == expected
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, vars(found)) == (expected.dtype, expected.shape, vars(expected))
        assert found.requires_grad == expected.requires_grad
        assert found.equal(expected) if found.numel() > 1000 else found.tolist() == expected.tolist()
    elif isinstance(expected, Constant):
        (found_leaves, found_tree), (leaves, tree) = tree_flatten(found.value), tree_flatten(expected.value)
        assert found_tree == tree
        for pair in zip(found_leaves, leaves):
            assert_same(*pair)
    else:
        assert found == expected


class Boxes(torch.Tensor):
    """Like torchvision's tensors, it keeps its class and attributes only through a few of its own methods."""

    KEEPING = (Tensor.clone, Tensor.to, Tensor.detach, Tensor.requires_grad_, Tensor.pin_memory)

    @classmethod
    def of(cls, tensor, canvas=(4, 6)):
        boxes = tensor.as_subclass(cls)
        boxes.canvas = canvas
        return boxes

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return cls.of(result, args[0].canvas) if func in cls.KEEPING else result

    def __deepcopy__(self, memo):
        return self.detach().clone()


def with_constants():
    b = everything()
    b["settings"] = Constant({"gamma": 0.5, "layers": [3, {"mean": torch.arange(5.0)}], "tied": b["obs"], "no": {}})
    b.update(count=Constant(2**70), labels=Constant(["a", "b"]), scale=Constant(torch.ones(7)))
    return b


# The rows of one float32 each that lie just below and at the size from which a leaf travels by itself.
SIZES = [LARGE_BYTES // 4 - 1, LARGE_BYTES // 4]


def storable(rows):
    """Each kind of leaf that a file holds."""
    x = torch.arange(rows, dtype=torch.float32)
    return BatchedDict(
        {
            "plain": x,
            "twin": x,
            "slice": torch.arange(2.0 * rows)[rows:],
            "strided": torch.arange(2.0 * rows)[::2],
            "expanded": torch.tensor(1.5).expand(rows),
            "conjugate": (x * 1j).conj(),
            "negated": (x * 1j).conj().imag,
            "empty": torch.zeros(rows, 0),
            "shared": (x + 1).share_memory_(),
            "nested": {"half": x.bfloat16(), "ragged": kb.Ragged.from_lengths(x + 2, torch.ones(rows, dtype=int))},
            "column": ["a", None] * (rows // 2) + ["b"] * (rows % 2),
            "text": "one for all",
            "constant": Constant({"mean": [x + 3]}),
        }
    )


def sendable(rows):
    """The same, and tensors that are more than their values."""
    x = torch.arange(rows, dtype=torch.float32)
    noted = x + 4
    noted.note = "kept"
    return storable(rows) | {
        "boxes": Boxes.of(x + 5),
        "sliced boxes": Boxes.of(torch.arange(2.0 * rows)[rows:]),
        "conjugate boxes": Boxes.of((x * 1j).conj()),
        "parameter": torch.nn.Parameter(x + 6),
        "trained": (x + 7).requires_grad_(),
        "noted": noted,
    }
