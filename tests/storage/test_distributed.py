"""Each check runs on every rank of one set of processes, since starting them takes most of the time."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint

import keyedbatch as kb
import keyedbatch.distributed as kd
from keyedbatch import BatchedDict
from tests.ranks import run_ranks
from tests.storage.samples import SIZES, Boxes, assert_same, everything, storable, with_constants


def check_broadcast(rank, world, folder):
    assert_same(kd.broadcast(everything() if rank == 1 else None, src=1), everything())
    torch.manual_seed(rank)
    layer = torch.nn.Linear(2, 2)
    kd.broadcast(BatchedDict.from_module(layer))
    torch.manual_seed(0)
    assert layer.weight.equal(torch.nn.Linear(2, 2).weight)


def check_scatter(rank, world, folder):
    for rows in 1, 5:
        assert_same(kd.scatter(None if rank else everything(rows)), everything(rows).tensor_split(world)[rank])
    shares = [BatchedDict({f"key {r}": [r]}) for r in range(world)]
    assert kd.scatter(None if rank else shares) == shares[rank]


def check_all_gather(rank, world, folder):
    whole = everything(5)
    assert_same(kd.all_gather(whole.split([4, 1] if world == 2 else [4, 0, 1])[rank]), torch.cat([whole]))
    gathered = kd.all_gather(whole)
    assert gathered["obs"] is gathered["twin"]
    assert kd.all_gather(BatchedDict(x=[257]) if rank == 1 else None) == {"x": [257]}
    assert_same(kd.all_gather(BatchedDict(x=[257] * rank)), BatchedDict(x=[257] * sum(range(world))))
    assert kd.all_gather(BatchedDict(loss=rank, who=f"r{rank}")).tolist() == [
        {"loss": r, "who": f"r{r}"} for r in range(world)
    ]


def check_all_reduce(rank, world, folder):
    twin = torch.full((3, 2), rank + 1.0).T
    items = [("a", twin), ("b", twin), ("n", {"i": [rank, 1]}), ("id", ["x", "y"]), ("r", kb.Ragged([[rank], []]))]
    b = BatchedDict(items[::-1] if rank else items)
    assert kd.all_reduce(b) is b
    total = sum(range(world))
    assert twin.eq(total + world).all() and b["n", "i"].tolist() == [total, world] and b["r"].tolist() == [[total], []]
    assert kd.all_reduce(BatchedDict(x=[rank]), dist.ReduceOp.MAX) == {"x": [world - 1]}


def check_all_reduce_of_a_view(rank, world, folder):
    b = BatchedDict(x=[1, 1, 1], r=kb.Ragged([[1], [1, 1], [1]]))
    kd.all_reduce(b[::2])
    assert b == {"x": [world, 1, world], "r": kb.Ragged([[world], [1, 1], [world]])}


def check_send_and_recv(rank, world, folder):
    if rank:
        kd.send(everything(rank), 0, tag=3)
    else:
        received = sorted([kd.recv(tag=3) for _ in range(1, world)], key=BatchedDict.numel)
        for rows, batch in enumerate(received, 1):
            assert_same(batch, everything(rows))


def check_groups(rank, world, folder):
    members = [0, world - 1] if world == 2 else [1, 2]
    group = dist.new_group(members)
    mine = BatchedDict(x=[rank])
    if rank in members:
        assert kd.all_gather(mine, group) == {"x": members}
        assert kd.broadcast(mine.clone(), members[1], group) == {"x": members[1:]}
        assert kd.scatter(BatchedDict(x=members), members[1], group) == mine
        assert kd.all_reduce(mine, group=group) == {"x": [sum(members)]}
    else:
        with pytest.raises(ValueError, match="not in this group"):
            kd.all_gather(mine, group)


def check_all_ranks_raise_together(rank, world, folder):
    odd = rank == world - 1
    for collective in kd.all_gather, kd.all_reduce:
        with pytest.raises(ValueError, match=r"key \('n', 'b'\).*no such key"):
            collective(BatchedDict(n={"a": [1], "b": [1]} if odd else {"a": [1]}))
        with pytest.raises(ValueError, match="'x'"):
            collective(BatchedDict(x=torch.ones(1, 2 + odd)))
        with pytest.raises(ValueError, match=f"rank {world - 1}: expected a BatchedDict"):
            collective({"x": 1} if odd else BatchedDict(x=[1]))
        with pytest.raises(ValueError, match=r"'x'.*float32"):
            collective(BatchedDict(x=[0.5] if odd else [1]))
    for mine in BatchedDict(y=[1]), BatchedDict(x=[1.0]):
        with pytest.raises(ValueError, match="'x'" if odd else f"rank {world - 1} could not"):
            kd.broadcast(mine if odd else BatchedDict(x=[1]))
    for collective in kd.broadcast, kd.scatter:
        with pytest.raises(ValueError, match=r"rank 0: .*lambda"):
            collective(None if rank else BatchedDict(x=["a"] * (world - 1) + [lambda: 0]))
    assert kd.all_gather(BatchedDict(x=[rank])) == {"x": range(world)}


def check_every_kind_of_leaf_travels(rank, world, folder):
    for b in with_constants(), *[storable(rows) | {"boxes": Boxes.of(torch.ones(rows))} for rows in SIZES]:
        assert_same(kd.broadcast(None if rank else b), b)
        assert_same(kd.scatter(None if rank else [b] * world), b)
        if rank < 2:
            assert_same(kd.recv(0), b) if rank else kd.send(b, 1)
    trained = BatchedDict(boxes=Boxes.of(torch.ones(2)).requires_grad_(), weight=torch.nn.Parameter(torch.ones(2)))
    received = kd.scatter(None if rank else [trained] * world)
    assert_same(received, BatchedDict(boxes=Boxes.of(torch.ones(2)), weight=torch.ones(2)))


def check_a_refusal_changes_no_rank(rank, world, folder):
    odd = rank == world - 1
    with torch.inference_mode():
        frozen = torch.ones(2)
    spoilt = {
        "inference mode": frozen,
        "expanded": torch.ones(1).expand(2),
        "with values": torch.ones(2, device="meta"),
        "dense": torch.ones(2).to_sparse(),
        r"\(2, 1\)": torch.ones(2, 1),
    }
    for cause, leaf in spoilt.items():
        mine = BatchedDict(a=[rank + 1.0] * 2, b=leaf if odd else torch.ones(2))
        with pytest.raises(ValueError, match=cause if odd else f"rank {world - 1} could not"):
            kd.broadcast(mine)
        with pytest.raises(ValueError, match=cause):
            kd.all_reduce(mine)
        assert mine["a"].tolist() == [rank + 1] * 2
    mine = BatchedDict(a=[rank + 1.0], b=[0.0])
    with pytest.raises(ValueError, match=r"op: rank 0 has .*SUM.*MAX"):
        kd.all_reduce(mine, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)
    with pytest.raises(ValueError, match=r"'b'.*the same tensor as at 'a'"):
        kd.all_reduce(mine | {"b": mine["a"]} if odd else mine)
    with pytest.raises(ValueError, match="same leaf" if odd else "could not"):
        kd.broadcast(mine | {"b": mine["a"]} if odd else mine)
    with pytest.raises(ValueError, match="expected a BatchedDict" if odd else "could not"):
        kd.broadcast(torch.ones(2) if odd else mine)
    assert mine == {"a": [rank + 1.0], "b": [0.0]}
    assert kd.all_reduce(mine, dist.ReduceOp(dist.ReduceOp.MAX) if odd else dist.ReduceOp.MAX)["a"] == world


def unpickle_except_on(rank):
    if dist.get_rank() == rank:
        raise ImportError("this rank lacks the class")


class Unwelcome:
    def __reduce__(self):
        return unpickle_except_on, (dist.get_world_size() - 1,)


def check_all_ranks_raise_if_one_cannot_decode(rank, world, folder):
    b = BatchedDict(x=range(world), item=[Unwelcome(), *"a" * (world - 1)][::-1])
    error, message = (ImportError, "lacks") if rank == world - 1 else (ValueError, f"rank {world - 1} could not")
    for collective in kd.broadcast, kd.scatter, kd.all_gather:
        with pytest.raises(error, match=message):
            collective(None if rank else b)


def check_what_nccl_lacks_is_refused(rank, world, folder):
    b = BatchedDict(x=[1])
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        for call in kd.recv, functools.partial(kd.recv, 0, tag=1), functools.partial(kd.send, b, 0, tag=1):
            with pytest.raises(ValueError, match="NCCL has no tags"):
                call()
        with pytest.raises(ValueError, match="cannot reduce tensors on cpu; move them to cuda"):
            kd._reducible(b, None)


def check_collectives_do_not_grow_with_leaves(rank, world, folder):
    def count(collective, leaves):
        with mock.patch.object(kd, "dist", mock.Mock(wraps=dist, ReduceOp=dist.ReduceOp)) as spy:
            collective(BatchedDict({f"k{i}": torch.ones(4) for i in range(leaves)}))
        return sum(getattr(spy, name).call_count for name in ("broadcast", "scatter", "all_gather", "all_reduce"))

    for collective in kd.broadcast, kd.scatter, kd.all_gather, kd.all_reduce:
        assert 0 < count(collective, 1) == count(collective, 100) <= 3


def check_checkpoint(rank, world, folder):
    torch.manual_seed(0)
    saved, loaded = (torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)) for _ in range(2))
    checkpoint.save({"model": BatchedDict.from_module(saved)}, checkpoint_id=folder)
    state = {"model": BatchedDict.from_module(loaded)}
    checkpoint.load(state, checkpoint_id=folder)
    assert_same(state["model"], BatchedDict.from_module(saved))
    assert loaded[0].weight.equal(saved[0].weight)


def all_checks(rank, world, folder):
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    for check in checks:
        check(rank, world, folder)
    return len(checks)


@pytest.mark.parametrize("world", [2, 3])
def test_collectives(world, tmp_path):
    assert run_ranks(all_checks, world, tmp_path) == [14] * world
