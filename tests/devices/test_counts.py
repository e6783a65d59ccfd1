"""What operations cost on the simulated device: copies to it (h2d) and from it (d2h), waits (sync) and launches."""

import pytest
import torch
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.devices.simdevice import SIM, counting

DTYPES = torch.float32, torch.int64, torch.int32
ROWS = 8
EXTRAS = {
    "tensors": dict,
    "columns": lambda: {name: [f"{name}{row}" for row in range(ROWS)] for name in ("id", "text", "note")},
    "ragged": lambda: {"r": kb.Ragged([[float(row)] * (row % 3) for row in range(ROWS)])},
}


@pytest.fixture(params=[8, 64])
def leaves(request):
    tensors = {f"k{n}": (torch.arange(ROWS * 2).view(ROWS, 2) + n).to(DTYPES[n % 3]) for n in range(request.param)}
    return BatchedDict(dict(list(tensors.items())[:4]), next=dict(list(tensors.items())[4:]))


@pytest.fixture(params=EXTRAS)
def host(leaves, request):
    return leaves | EXTRAS[request.param]()


@pytest.fixture(params=["tensors", "columns"])
def dense(leaves, request):
    """Taking rows of a `Ragged` must learn how many values they have, which is a wait of its own."""
    return leaves | EXTRAS[request.param]()


def cost(operation):
    with counting() as spent:
        result = operation()
    return result, spent


def transfers(spent):
    return spent["h2d"], spent["d2h"], spent["sync"]


def test_to_the_device_and_back(host):
    there, up = cost(lambda: host.to(SIM))
    back, down = cost(there.cpu)
    assert (transfers(up), transfers(down)) == ((3, 0, 1), (0, 3, 1))
    assert there.device == SIM and back == host


def test_moves_that_do_not_wait(host):
    pinned = host.pin_memory()
    there, up = cost(lambda: pinned.to(SIM, non_blocking=True))
    back, down = cost(lambda: there.to("cpu", non_blocking=True))
    assert (transfers(up), transfers(down)) == ((3, 0, 0), (0, 3, 0)) and back == host


def test_a_pinned_batch_is_one_buffer_for_each_dtype(host):
    pinned = host.pin_memory()
    tensors = [leaf for _, leaf in pinned.leaves() if isinstance(leaf, torch.Tensor)]
    assert all(tensor.is_pinned() for tensor in tensors) and pinned == host
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 3


def test_a_batch_from_a_loader(leaves):
    (batch,) = DataLoader(leaves.rows(), ROWS, collate_fn=lambda rows: kb.collate(rows).pin_memory())
    assert transfers(cost(lambda: batch.to(SIM, non_blocking=True))[1]) == (3, 0, 0)


def test_loading_onto_the_device(host, tmp_path):
    kb.save(host, tmp_path / "file")
    there, spent = cost(lambda: kb.load(tmp_path / "file", device=SIM))
    assert transfers(spent) == (3, 0, 1) and there == host


@pytest.mark.parametrize(("index", "index_copies"), [(2, 0), (slice(2, 4), 0), (..., 0), ([5, 2], 1)], ids=str)
def test_rows_from_the_host(host, index, index_copies):
    there, rows = host.to(SIM), host.flip(0)[index].clone()
    _, spent = cost(lambda: there.__setitem__(index, rows))
    host[index] = rows
    # Scattered rows of a Ragged take an index of their own, for their values.
    assert there == host and transfers(spent) == (3 + index_copies * (1 + ("r" in host)), 0, 0)


READS = {
    "tensor": lambda b, index: b[index],
    "list": lambda b, index: b[index.tolist()],
    "two dims": lambda b, index: b[index.view(2, 1)],
    "index_select": lambda b, index: b.index_select(0, index),
    "gather": lambda b, index: b.gather(0, index),
    "mask": lambda b, index: b[torch.arange(ROWS) % 2 == 0],
}


@pytest.mark.parametrize("read", READS)
def test_an_index_from_the_host_is_copied_once(host, read):
    there, index = host.to(SIM), torch.tensor([5, 2])
    result, spent = cost(lambda: READS[read](there, index))
    assert result == READS[read](host, index) and (spent["h2d"], spent["sync"]) == (1, "r" in host)


@pytest.mark.parametrize("read", ["tensor", "two dims", "index_select", "gather"])
def test_an_index_on_the_device_is_fetched_once_for_all_columns(dense, read):
    there, index = dense.to(SIM), torch.tensor([5, 2])
    picks = index.to(SIM)
    result, spent = cost(lambda: READS[read](there, picks))
    assert result == READS[read](dense, index) and transfers(spent) == (0, "id" in dense, "id" in dense)


def test_a_write_by_an_index_on_the_device(dense):
    there, index = dense.to(SIM), torch.tensor([5, 2])
    picks, rows = index.to(SIM), there[:2].clone()
    _, spent = cost(lambda: there.__setitem__(picks, rows))
    dense[index] = dense[:2].clone()
    assert there == dense and transfers(spent) == (0, "id" in dense, "id" in dense)


def test_an_epoch_copies_its_order_once(dense):
    there = dense.to(SIM)
    batches, spent = cost(lambda: list(there.batches(3, shuffle=True)))
    epoch = torch.cat(batches).cpu()
    assert transfers(spent) == (1, 0, 0) and epoch[epoch["k0"][:, 0].argsort()] == dense


def test_a_mask_waits_once(dense):
    there, mask = dense.to(SIM), torch.arange(ROWS) % 3 == 0
    chosen = mask.to(SIM)
    result, spent = cost(lambda: there[chosen])
    assert result == dense[mask] and spent["sync"] == 1


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        (lambda a, b: (a >= 0).all(), True),
        (lambda a, b: (a < 0).any(), False),
        (lambda a, b: a == b, True),
        (lambda a, b: a == b + 1, False),
        (lambda a, b: a.allclose(b), True),
    ],
)
def test_a_question_waits_once(host, question, answer):
    a, b = host.to(SIM), host.to(SIM)
    found, spent = cost(lambda: question(a, b))
    assert found is answer and spent["sync"] == 1


def test_a_checked_write_waits_once(dense):
    there = dense.to(SIM)
    rows = there.flip(0).to(torch.int64).apply(torch.Tensor.double)
    _, spent = cost(lambda: there.copy_(rows))
    assert there == dense.flip(0) and spent["sync"] == 1
    with pytest.raises(ValueError, match=r"'k1'.*cannot hold"):
        there.copy_(rows + 0.5)
    assert there == dense.flip(0)


FILLS = {
    "by mask": lambda b, mask, one: b.__setitem__(mask, 1),
    "by mask, with a scalar": lambda b, mask, one: b.__setitem__(mask, one),
    "masked_fill": lambda b, mask, one: b.masked_fill(mask, 1),
    "where": lambda b, mask, one: b.where(mask, 1),
    "with a scalar": lambda b, mask, one: b.fill_(one),
    "by a scalar": lambda b, mask, one: b.mul_(one),
}


@pytest.mark.parametrize("fill", FILLS)
def test_fills_and_scalars_do_not_wait(host, fill):
    there, mask, one = host.to(SIM), torch.arange(ROWS) % 3 == 0, torch.tensor(2, dtype=torch.int8)
    chosen, scalar = mask.to(SIM), one.to(SIM)
    result, spent = cost(lambda: FILLS[fill](there, chosen, scalar))
    assert transfers(spent) == (0, 0, 0) and result == FILLS[fill](host, mask, one) and there == host


def test_padded_collate_does_not_wait(leaves):
    samples = [{key: torch.ones(n, device=SIM) for key in leaves.flatten_keys()} for n in (1, 3, 2)]
    batch, spent = cost(lambda: kb.collate(samples, pad=True, masks={"k0": "mask"}))
    assert spent["sync"] == 0 and batch["k1"].sum(1).tolist() == batch["mask"].sum(1).tolist() == [1, 3, 2]


LAUNCHES = {
    "add": lambda a, b, two: a + b,
    "torch.add": lambda a, b, two: torch.add(a, b, alpha=2),
    "number": lambda a, b, two: a * 2,
    "scalar": lambda a, b, two: a * two,
    "abs": lambda a, b, two: a.abs(),
    "clone": lambda a, b, two: a.clone(),
    "add_": lambda a, b, two: a.add_(b),
    "mul_": lambda a, b, two: a.mul_(2),
    "copy_": lambda a, b, two: a.copy_(b),
    "zero_": lambda a, b, two: a.zero_(),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_one_launch_for_each_dtype(host, name):
    there, two = host.to(SIM), torch.tensor(2)
    other, scalar = there * 3, two.to(SIM)
    result, spent = cost(lambda: LAUNCHES[name](there, other, scalar))
    assert result == LAUNCHES[name](host, host * 3, two)
    assert spent["launch"] <= 3 + 2 * ("r" in host) and spent["sync"] == 0


def test_lengths_that_were_made_on_the_device_are_fetched_once():
    ragged = kb.Ragged.from_lengths(torch.arange(6, device=SIM), torch.tensor([3, 1, 2], device=SIM))
    rows, spent = cost(lambda: [ragged[0], ragged[2], ragged[1:].values])
    assert [row.tolist() for row in rows] == [[0, 1, 2], [4, 5], [3, 4, 5]] and transfers(spent) == (0, 1, 1)


def test_a_buffer_appends_a_host_row_with_one_copy(dense):
    buffer = kb.Buffer(16, device=SIM)
    buffer.extend(dense)
    _, spent = cost(lambda: buffer.append(dense[3]))
    assert (spent["h2d"], spent["d2h"], spent["launch"]) == (1, 0, 0) and buffer[-1] == dense[3]


def test_a_buffer_samples_in_two_launches(dense):
    buffer = kb.Buffer(16, device=SIM)
    buffer.extend(dense)
    batch, spent = cost(lambda: buffer.sample(5))
    assert (spent["launch"], *transfers(spent)) == (2, 1, 0, 0)
    assert batch.device == SIM and batch == dense[batch["k0"][:, 0].long().cpu() // 2]


def test_a_write_at_a_scalar_on_the_device_waits_once(dense):
    there, position = dense.to(SIM, memory_format=torch.preserve_format), torch.tensor(3).to(SIM)
    _, spent = cost(lambda: there.__setitem__(position, there[0]))
    assert there[3] == dense[0] and spent["sync"] == 1
