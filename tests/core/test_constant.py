import copy
import pickle

import pytest
import torch
from torch import ones, tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict, Constant

# The lists and tensors have as many items as the container has rows.
VALUES = [0.7, [0, 2], {"mean": tensor([1.0, 2.0]), "n": 3}, tensor([1.0, 2.0])]


def written(b):
    b[0] = b[1]
    b[:] = 0
    b *= 2
    return b


OPERATIONS = [
    lambda b: b[0],
    lambda b: b[[1]],
    lambda b: b[:, None].expand(2, 3).flatten(),
    lambda b: torch.cat([b, b]),
    lambda b: torch.stack(b.unbind()),
    lambda b: torch.where(tensor([True, False]), b, b),
    lambda b: (b + b).exp() - b.mean(0),
    lambda b: b.sum(),
    lambda b: b.apply(lambda t: t + 1),
    lambda b: b.new_zeros(5),
    lambda b: b.clone().detach(),
    lambda b: b.flatten_keys().unflatten_keys(),
    lambda b: b.with_batch_dims(2),
    lambda b: kb.collate([b[0], dict(b[1])], pad=True),
    lambda b: kb.collate([b, b], batch_dims=2),
    lambda b: next(iter(DataLoader(b.rows(), 2))),
    lambda b: type(b)([(key, value) for key, value in b.items()]),
    lambda b: BatchedDict(b.to_dict()),
    lambda b: pytree.tree_map(torch.neg, b),
    lambda b: torch.vmap(lambda row: row * 2)(b),
    lambda b: pickle.loads(pickle.dumps(b)),
    copy.deepcopy,
    written,
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_it_survives(operation, value):
    result = operation(BatchedDict(x=ones(2, 3), c=Constant(value)))
    assert type(result["c"]) is Constant and result["c"] == Constant(value)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_it_is_saved(value, tmp_path):
    b = BatchedDict(x=ones(2), c=Constant(value))
    kb.save(b, tmp_path / "b.safetensors")
    torch.save(b, tmp_path / "b.pt")
    assert kb.load(tmp_path / "b.safetensors") == b == torch.load(tmp_path / "b.pt")


def test_it_has_no_say_in_the_batch_size():
    assert BatchedDict(x=ones(3), c=Constant(ones(2)), n=Constant(1)).batch_size == (3,)


def test_its_tensors_follow_to():
    moved = BatchedDict(x=ones(2), c=Constant({"mean": ones(3)})).to("meta", torch.float64)["c"].value["mean"]
    assert moved.is_meta and moved.dtype is torch.float64


@pytest.mark.parametrize("join", [kb.cat, kb.stack, kb.collate])
@pytest.mark.parametrize("other", [Constant(2), "text"])
@pytest.mark.parametrize("order", [1, -1])
def test_different_ones_are_not_joined(join, other, order):
    with pytest.raises(ValueError, match=r"'c'.*constant"):
        join([BatchedDict(x=ones(2), c=value) for value in (Constant(1), other)][::order])


def test_written_to_a_column_it_is_the_item_of_each_row():
    b = BatchedDict(tags=[["a"], [], ["b"]])
    b[:2] = {"tags": Constant(["y", "z"])}
    assert b["tags"] == [["y", "z"], ["y", "z"], ["b"]]


def test_an_exported_program_that_takes_one_is_saved(tmp_path):
    class Scale(torch.nn.Module):
        def forward(self, b):
            return b["x"] * b["scale"].value

    b = BatchedDict(x=ones(2), scale=Constant(0.5), stop=Constant([0, 2]))
    torch.export.save(torch.export.export(Scale(), (b,)), tmp_path / "scale.pt2")
    assert torch.export.load(tmp_path / "scale.pt2").module()(b).tolist() == [0.5, 0.5]
