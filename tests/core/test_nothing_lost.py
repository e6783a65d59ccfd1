"""Values that could lose a part on their way into a container."""

import dataclasses
import types

import numpy as np
import pytest
import torch

import keyedbatch as kb
from keyedbatch import BatchedDict, Constant, Ragged


def test_an_attribute_of_a_dataclass_must_be_a_field():
    @dataclasses.dataclass
    class Step:
        x: torch.Tensor

        def __post_init__(self):
            self.y = self.x + 1

    @dataclasses.dataclass
    class Declared(Step):
        y: torch.Tensor = dataclasses.field(init=False)

    for read in BatchedDict, lambda step: BatchedDict(s=step), lambda step: kb.collate([step]):
        with pytest.raises(ValueError, match=r"Step\.y is not a field"):
            read(Step(torch.ones(1)))
    assert BatchedDict(Declared(torch.ones(1))).tolist() == [{"x": 1, "y": 2}]


def test_an_object_that_holds_an_array_is_refused():
    with pytest.raises(ValueError, match="holds tensors or arrays"):
        BatchedDict(o=types.SimpleNamespace(a=np.arange(2)), x=[0, 1])


def test_a_numpy_dtype_is_a_constant():
    assert BatchedDict(x=[1, 2], kind=np.dtype("f4"))[0]["kind"] == np.dtype("f4")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"mean": [x]}])
def test_a_constant_with_nan_joins_its_clone(wrap):
    b = BatchedDict(x=[1], c=Constant(wrap(torch.tensor([torch.nan]))))
    assert kb.cat([b, b.clone()])["x"].tolist() == [1, 1]
    assert b["c"] != Constant(wrap(torch.ones(1)))


@pytest.mark.parametrize("order", [list, reversed])
def test_an_empty_list_joins_a_nested_container(order):
    full = BatchedDict(x=[1], a={"k": [1], "s": ["a"], "c": "c", "in": {"r": Ragged([[1, 2]])}})
    assert kb.cat(list(order([BatchedDict(x=[], a=[]), full]))) == full


def test_keyed_takes_a_list_of_tensors_for_several_results():
    with pytest.raises(ValueError, match="returned 2 items"):
        kb.Keyed(lambda x: [x, x + 1], "x", ["y"])(BatchedDict(x=[1, 2]))
    assert kb.Keyed(lambda x: [x + 1], "x", ["y"])(BatchedDict(x=[1, 2]))["y"].tolist() == [2, 3]
