"""A container with every kind of leaf, and an exact comparison."""

import torch

import keyedbatch as kb
from keyedbatch import BatchedDict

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
        assert (found.tolist(), found.names, found.dtype) == (expected.tolist(), expected.names, expected.dtype)
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    else:
        assert found == expected
