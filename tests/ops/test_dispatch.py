import pytest
import torch
import torch.nn.functional as F

from keyedbatch import BatchedDict
from tests.strategies import assert_matches, sample, snapshot

INDEX = torch.tensor([[2], [0]])


@pytest.mark.parametrize(
    "operation",
    [
        lambda b: torch.matmul(b, b),
        lambda b: torch.cumsum(b, 0),
        lambda b: torch.sort(b),
        lambda b: torch.softmax(b, -1),
        lambda b: torch.hstack([b, b]),
        lambda b: torch.where(b),
        lambda b: F.linear(b, torch.ones(2, 2)),
        lambda b: F.normalize(b),
        lambda b: torch.nn.LayerNorm(2)(b),
        lambda b: torch.gather(torch.ones(2, 3), 0, b),
        lambda b: torch.ones(2, 3).add_(b),
        lambda b: torch.ones(2, 3).copy_(b),
    ],
)
def test_an_unsupported_function_names_apply(operation):
    with pytest.raises(TypeError, match="apply"):
        operation(sample())


@pytest.mark.parametrize(
    ("alias", "plain"),
    [
        (lambda b: torch.concat([b, b], 1), lambda b: torch.cat([b, b], 1)),
        (lambda b: torch.concatenate([b, b], axis=1), lambda b: torch.cat([b, b], 1)),
        (lambda b: torch.cat([b, b], out=None), lambda b: torch.cat([b, b])),
        (lambda b: torch.swapaxes(b, axis0=0, axis1=1), lambda b: b.transpose(0, 1)),
        (lambda b: torch.moveaxis(b, source=0, destination=1), lambda b: b.transpose(0, 1)),
        (lambda b: torch.broadcast_to(b, size=(4, 2, 3)), lambda b: b.expand(4, 2, 3)),
        (lambda b: torch.split_with_sizes(b, split_sizes=[1, 2], dim=1)[1], lambda b: b[:, 1:]),
        (lambda b: torch.narrow(b, 1, torch.tensor(1), 2), lambda b: b[:, 1:]),
        (lambda b: torch.gather(b, 1, INDEX, sparse_grad=False), lambda b: b.gather(1, INDEX)),
        (lambda b: torch.index_select(b, 1, INDEX[0], out=b.new_zeros(2, 1)), lambda b: b[:, 2:]),
        (lambda b: torch.clone(b, memory_format=torch.preserve_format), lambda b: b),
        (lambda b: torch.multiply(b, 2), lambda b: b + b),
        (lambda b: torch.ones(3, dtype=torch.long).sub(b), lambda b: 1 - b),
    ],
)
def test_torchs_other_spellings(alias, plain):
    assert_matches(alias(sample()), snapshot(plain(sample())))


def test_a_subclass_method_is_what_torch_calls():
    class Own(BatchedDict):
        def flip(self, *args, **kwargs):
            return "own"

    assert torch.flip(Own(x=[1]), [0]) == "own"


def test_tensor_subclasses_are_kept_and_see_the_operation():
    class Tagged(torch.Tensor):
        pass

    b = BatchedDict(x=torch.ones(2, 3).as_subclass(Tagged), batch_dims=2)
    results = [b[0], b[[1]], b[b["x"] > 0], b.gather(1, INDEX), torch.cat([b, b]), b.flatten(), b * 2, b.double()]
    assert all(type(result["x"]) is Tagged for result in results)
    assert (torch.ones(3).as_subclass(Tagged) * b)["x"].shape == (2, 3)


def test_a_container_passes_through_a_module():
    class Model(torch.nn.Module):
        def forward(self, batch):
            return batch | {"y": batch["x"] * 2}

    assert Model()(sample())["y"].shape == (2, 3, 2)
