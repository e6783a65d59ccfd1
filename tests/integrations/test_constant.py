"""A `Constant` through the helpers with which DDP and the trainers take a batch apart and rebuild it."""

import pytest
import torch
from accelerate.utils import convert_to_fp32, send_to_device
from lightning.fabric.plugins.precision import DoublePrecision
from lightning.fabric.utilities import move_data_to_device
from torch.distributed.utils import _recursive_to
from torch.nn.parallel.distributed import _find_tensors

import keyedbatch as kb
from keyedbatch import BatchedDict, Constant

META = torch.device("meta")


def batch():
    return BatchedDict(x=torch.ones(2, 3), stop=Constant([0, 2]), mean=Constant(torch.ones(5)), batch_dims=2)


@pytest.mark.parametrize("move", [send_to_device, move_data_to_device])
def test_the_trainers_move_its_tensors(move):
    moved = move(batch(), META)
    assert moved["mean"].value.is_meta and moved["stop"] == Constant([0, 2])


def test_rebuilds_keep_it():
    kb.assert_close(convert_to_fp32(batch()), batch())
    kb.assert_close(DoublePrecision().convert_input(batch()), batch().double())
    assert _recursive_to(batch(), META, False)[0]["stop"] == Constant([0, 2])


def test_ddp_finds_a_loss_in_it():
    b = batch()
    assert any(tensor is b["mean"].value for tensor in _find_tensors(b))


def test_ddp_leaves_its_tensor_behind_so_move_the_batch_first():
    assert _recursive_to(batch(), META, False)[0]["mean"].value.is_cpu
    assert _recursive_to(batch().to(META), META, False)[0]["mean"].value.is_meta
