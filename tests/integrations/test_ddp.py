"""DistributedDataParallel on two gloo ranks, against one process that sees both ranks' rows."""

import copy
import itertools
import traceback

import pytest
import torch
from torch import Tensor, nn
from torch.distributed.utils import _recursive_to
from torch.nn.parallel import DistributedDataParallel

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.ranks import run_ranks


class Step(BatchedDict):
    obs: Tensor


def make_step(size, seed=0):
    """A container with every kind of leaf."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.Size(size).numel()
    lengths = (torch.arange(rows) + seed) % 3 + 1
    flat = Step(
        obs=torch.randn(rows, 5, generator=generator),
        next={"obs": torch.randn(rows, 5, generator=generator)},
        agents=BatchedDict(pos=torch.randn(rows, 2, 5, generator=generator), batch_dims=2),
        words=kb.Ragged.from_lengths(torch.randn(int(lengths.sum()), 5, generator=generator), lengths),
        id=[f"{seed}/{row}" for row in range(rows)],
        split="train",
    )
    return flat.reshape(size)


class Net(nn.Module):
    """Each output has parameters of its own, so a wrapper that overlooks one leaf gets its gradient wrong."""

    def __init__(self, spare=False):
        super().__init__()
        self.obs, self.next, self.agents, self.words = (nn.Linear(5, 3) for _ in range(4))
        self.spare = nn.Linear(5, 3) if spare else None

    def forward(self, b, ragged=False):
        self.seen = b
        words = b["words"].with_values(self.words(b["words"].values).tanh())
        return Step(
            obs=self.obs(b.obs).tanh(),
            next={"obs": self.next(b["next", "obs"]).tanh()},
            agents=b["agents"].apply(lambda t: self.agents(t).tanh()),
            words=words if ragged else words.pool("sum"),
            id=b["id"],
            split=b["split"],
            batch_size=b.batch_size,
            names=b.names,
        )


def loss_of(out):
    return (out.exclude("id", "split") ** 2).sum(reduce=True) / out.numel()


def assert_same(actual, expected, names=True, **options):
    """Equal values, and at every level the same class, key order, batch size and names."""
    kb.assert_close(actual, expected, **options)
    assert (type(actual), list(actual), actual.batch_size) == (type(expected), list(expected), expected.batch_size)
    assert not names or actual.names == expected.names
    for key, child in expected.items():
        if isinstance(child, BatchedDict):
            assert_same(actual[key], child, names, **options)


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def run_cases(rank, world_size, cases):
    """Run all cases in one set of processes, which are slow to start. Each gives None or its traceback."""
    outcomes = {}
    for name, (fn, *args) in cases.items():
        torch.manual_seed(0)
        try:
            outcomes[name] = fn(rank, *args)
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    return outcomes


def check_case(outcomes, name):
    for rank, outcome in enumerate(outcomes):
        if outcome[name] is not None:
            pytest.fail(f"rank {rank}: {outcome[name]}", pytrace=False)


def train(rank, option, size, mover, ragged):
    plain = Net(spare=option == "find_unused_parameters")
    ddp = DistributedDataParallel(copy.deepcopy(plain), **({option: True} if option else {}))
    if mover:
        ddp.device_ids = [0]  # As on a GPU, this turns the input mover on. The constructor refuses it for a CPU.
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (plain, ddp)]
    for step in range(3):
        batches = [make_step(size, 2 * step + other) for other in range(2)]
        b = batches[rank]
        b.names = ["env", "time"][: len(size)]
        out = ddp(b, ragged) if step % 2 else ddp(b=b, ragged=ragged)
        assert (ddp.module.seen is not b) == mover
        assert_same(ddp.module.seen, b, names=not mover)
        assert_same(out, plain(b, ragged), names=not mover)
        loss_of(out).backward()
        loss_of(plain(torch.cat(batches), ragged)).backward()
        torch.testing.assert_close(gradients(ddp.module), gradients(plain))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


class Scored(Net):
    def forward(self, b):
        out = super().forward(b)
        return BatchedDict(loss=loss_of(out), out=out)


def loss_beside_rows(rank, option):
    plain = Scored()
    ddp = DistributedDataParallel(copy.deepcopy(plain), **{option: True})
    batches = [make_step((4, 3), other) for other in range(2)]
    out = ddp(batches[rank])
    assert (out.batch_size, out["out"].batch_size) == ((), (4, 3))
    assert_same(out, plain(batches[rank]))
    out["loss"].backward()
    plain(torch.cat(batches))["loss"].backward()
    torch.testing.assert_close(gradients(ddp.module), gradients(plain))


def sampled_rows(rank):
    data = make_step((8, 3))
    sampler = torch.utils.data.DistributedSampler(data.rows(), shuffle=False)
    batches = list(torch.utils.data.DataLoader(data.rows(), batch_size=3, sampler=sampler))
    assert_same(torch.cat(batches), data[rank::2])


CASES = {
    f"{option or 'default'}-{len(size)}d{'-mover' * mover}{'-ragged_output' * ragged}": (
        train,
        option,
        size,
        mover,
        ragged,
    )
    for option, size, mover, ragged in itertools.product(
        [None, "static_graph", "find_unused_parameters"], [(4,), (4, 3)], [False, True], [False, True]
    )
}
CASES |= {f"{option}-scalar_loss": (loss_beside_rows, option) for option in ["static_graph", "find_unused_parameters"]}
CASES["distributed_sampler"] = (sampled_rows,)


@pytest.fixture(scope="module")
def outcomes():
    return run_ranks(run_cases, 2, CASES)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks(outcomes, name):
    check_case(outcomes, name)


def moved(b, device="cpu"):
    return _recursive_to((b,), torch.device(device), False)[0][0]


@pytest.mark.parametrize("size", [(4,), (1,), (2, 2), (4, 1), (5, 5, 5), (2, 1, 2, 1)], ids=str)
def test_mover_keeps_the_batch_size(size):
    b = make_step(size)
    assert_same(moved(b), b)


@pytest.mark.parametrize("size", [(4,), (4, 3)], ids=str)
@pytest.mark.parametrize("child", [{}, {"mode": "a"}, {"info": None}, {"inner": {"mode": "a"}}], ids=str)
def test_mover_keeps_the_batch_size_beside_a_child_without_tensors(size, child):
    b = BatchedDict(x=torch.ones(4, 3, 2), config=child, batch_size=size)
    assert_same(moved(b), b)


@pytest.mark.parametrize("size", [(4,), (4, 3)], ids=str)
def test_mover_keeps_a_batch_without_rows(size):
    b = make_step(size).exclude("id")[:0]  # An empty column does not show a second batch dimension.
    assert_same(moved(b), b)


def test_mover_keeps_an_empty_column():
    b = make_step((4,))[:0]
    assert_same(moved(b), b)


def test_mover_drops_names_so_using_one_raises():
    b = moved(BatchedDict(x=torch.ones(4, 3), batch_dims=2, names=["env", "time"]))
    with pytest.raises(IndexError, match="time"):
        b.sum("time")


def test_mover_leaves_a_ragged_behind_so_move_the_batch_first():
    b = make_step((4,))
    partly = moved(b, "meta")
    assert partly.obs.is_meta and partly["next", "obs"].is_meta and partly.device is None
    with pytest.raises(RuntimeError, match="device"):
        partly["words"].pool("sum") + partly.obs
    assert moved(b.to("meta"), "meta").device == torch.device("meta")


def test_mover_infers_a_batch_dimension_where_there_was_none():
    assert moved(BatchedDict(x=torch.ones(3), batch_size=())).batch_size == (3,)
    assert moved(BatchedDict(x=torch.ones(3), y=torch.ones(2))).batch_size == ()
