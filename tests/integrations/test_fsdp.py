"""FSDP2 on two gloo ranks, against one process that sees both ranks' rows."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.integrations.test_ddp import Net, Step, assert_same, check_case, gradients, loss_of, make_step, run_cases
from tests.ranks import run_ranks

# FSDP2 turns inputs that need gradients into views, and then warns when a module passes them on.
pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* returned a view tensor")


def shard(module, **options):
    return fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)


def full_gradients(module):
    return {name: None if grad is None else grad.full_tensor() for name, grad in gradients(module).items()}


class Block(nn.Module):
    """Takes a container and returns it with one leaf changed, as a layer of a deep model does."""

    def __init__(self, key):
        super().__init__()
        self.key, self.linear = key, nn.Linear(5, 5)

    def forward(self, b):
        self.seen = b
        return b | b.select(self.key).apply(self.change)

    def change(self, leaf):
        if isinstance(leaf, torch.Tensor):
            return self.linear(leaf).tanh()
        return leaf.with_values(self.linear(leaf.values).tanh())


def train(rank, size, keys, reshard):
    plain = nn.Sequential(*map(Block, keys))
    model = copy.deepcopy(plain)
    for module in [*model, model]:
        shard(module, reshard_after_forward=reshard)
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (plain, model)]
    for step in range(2):
        batches = [make_step(size, 2 * step + other) for other in range(2)]
        out = model(batches[rank])
        assert_same(out, plain(batches[rank]))
        for ours, theirs in zip(model, plain):
            assert_same(ours.seen, theirs.seen)
        loss_of(out).backward()
        loss_of(plain(torch.cat(batches))).backward()
        torch.testing.assert_close(full_gradients(model), gradients(plain))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def names_are_lost_once_an_input_needs_gradients(rank):
    model = shard(Block("obs"))
    b = make_step((4, 3))
    b.names = ["env", "time"]
    assert model(b).names == ["env", "time"]
    with pytest.raises(IndexError, match="time"):
        model(b.requires_grad_()).flip("time")


def mixed_precision(rank):
    plain = Net()
    model = shard(copy.deepcopy(plain), mp_policy=MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False))
    batches = [make_step((4, 3), other).bfloat16() for other in range(2)]
    out = model(batches[rank])
    assert_same(out, plain.bfloat16()(batches[rank]))
    loss_of(out).backward()
    for b in batches:
        (loss_of(plain(b)) / 2).backward()
    torch.testing.assert_close(full_gradients(model), gradients(plain), rtol=0.02, atol=0.02, check_dtype=False)


def input_cast_gives_a_plain_dict(rank):
    model = shard(Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(AttributeError, match="'dict' object has no attribute"):
        model(make_step((4,)).bfloat16())


def output_cast_gives_a_plain_dict(rank):
    out = shard(Net(), mp_policy=MixedPrecisionPolicy(output_dtype=torch.float64))(make_step((4, 3)))
    assert type(out) is dict
    assert Step(out, batch_dims=2).batch_size == (4, 3)


KEYS = {
    "tensors": ["obs", "next", "agents", "obs"],
    "tensors_and_ragged": ["obs", "words", "next", "words"],
    "ragged_only": ["words", "words"],
}
CASES = {
    f"{name}-{len(size)}d{'-reshard' * reshard}": (train, size, KEYS[name], reshard)
    for name, size, reshard in itertools.product(KEYS, [(4,), (4, 3)], [False, True])
}
CASES |= {
    fn.__name__: (fn,)
    for fn in [
        names_are_lost_once_an_input_needs_gradients,
        mixed_precision,
        input_cast_gives_a_plain_dict,
        output_cast_gives_a_plain_dict,
    ]
}


@pytest.fixture(scope="module")
def outcomes():
    return run_ranks(run_cases, 2, CASES)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks(outcomes, name):
    check_case(outcomes, name)
