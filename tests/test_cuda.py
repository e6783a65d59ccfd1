"""What moves and row copies promise on a GPU. The property tests in `core` and `ops` also run there."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import keyedbatch as kb
import keyedbatch.distributed as kd
from keyedbatch import BatchedDict
from tests.storage.samples import assert_same, everything

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def leaves(count=8, rows=32):
    return BatchedDict({f"k{i}": torch.randn(rows, 4, i) for i in range(count)}, [rows, 4])


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_round_trip_keeps_everything():
    there = everything().cuda()
    back = there.cpu()
    assert there.device.type == "cuda" and there["obs"] is there["twin"] and back["obs"] is back["twin"]
    assert_same(back, everything())


def test_values_can_be_read_right_after_a_move_to_the_cpu():
    b = leaves(rows=100_000).cuda()
    for step in range(20):
        assert b.fill_(step).cpu().eq(step).all()


def test_a_leaf_changed_after_pinning_arrives_with_its_current_values():
    (b,) = DataLoader(leaves().rows(), 32, pin_memory=True)
    assert b["k1"].is_pinned()
    b["k1"].fill_(1)
    b["k2"] = torch.full((32, 4, 2), 2.0)
    assert b.to("cuda", non_blocking=True).cpu() == b


def test_gradients_cross_the_move():
    b = leaves().requires_grad_()
    b.cuda().sum(reduce=True).backward()
    assert b.grad.eq(1).all()


def test_back_to_back_moves_on_a_side_stream():
    stream, moved = torch.cuda.Stream(), []
    with torch.cuda.stream(stream):
        for step in range(3000):
            moved.append(leaves(4, 2).fill_(step).pin_memory().to("cuda", non_blocking=True))
    torch.cuda.current_stream().wait_stream(stream)
    found = kb.stack([b.record_stream(torch.cuda.current_stream()) for b in moved])
    assert found.eq(torch.arange(3000, device="cuda").view(-1, 1, 1)).all()


ROW_COPIES = {
    "index": lambda b, index: b[index[:, 0]],
    "gather": lambda b, index: b.gather(0, index),
    "cat": lambda b, index: torch.cat([b, b]),
    "stack": lambda b, index: torch.stack([b, b], 1),
}


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", ROW_COPIES)
def test_row_copies_do_not_synchronise_and_can_be_captured(name):
    host, index = leaves(), torch.randint(32, (8, 4))
    b, picks, graph = host.cuda(), index.cuda(), torch.cuda.CUDAGraph()
    with no_synchronisation():
        ROW_COPIES[name](b, picks)
    with torch.cuda.graph(graph):
        result = ROW_COPIES[name](b, picks)
    b *= 2
    graph.replay()
    assert result.cpu() == ROW_COPIES[name](host * 2, index)


def test_collectives_on_nccl(tmp_path):
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        b = leaves().cuda()
        for collective in kd.broadcast, kd.scatter, kd.all_gather, kd.all_reduce:
            result = collective(b.clone())
            assert result == b and result.device == b.device
    finally:
        dist.destroy_process_group()
