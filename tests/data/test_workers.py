import functools
import multiprocessing
import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged
from tests.data.test_collate import Step
from tests.data.test_rows import numbers_in, table
from tests.storage.samples import SIZES, assert_same, sendable, storable

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
METHODS = [pytest.param("fork", marks=needs_fork), "spawn", pytest.param("forkserver", marks=needs_fork)]


def step(n):
    """`obs` is large enough to travel in shared memory, and the rest is small."""
    inner = {"y": n, "half": torch.tensor([n], dtype=torch.bfloat16), "r": Ragged([[n] * (n % 3), [1]])}
    return Step({"obs": torch.full((20_000,), float(n)), "inner": inner, "id": f"s{n}", "no": None}, batch_size=[])


def loader(dataset, method="fork", **options):
    return DataLoader(dataset, num_workers=1, multiprocessing_context=method, timeout=120, **options)


@pytest.mark.parametrize("method", METHODS)
def test_container_samples_need_no_collate_fn(method):
    samples = [step(n) for n in range(5)]
    batches = list(loader(samples, method, batch_size=2))
    assert [b.batch_size for b in batches] == [(2,), (2,), (1,)]
    assert all(isinstance(b, Step) for b in batches)
    kb.assert_close(torch.cat(batches), torch.stack(samples))


@pytest.mark.parametrize("method", METHODS)
def test_rows(method):
    b = table(range(7))
    b.names = ["row"]
    batches = list(loader(b.rows(), method, batch_size=3, shuffle=True))
    assert sorted(n for batch in numbers_in(batches) for n in batch) == list(range(7))
    assert batches[0].names == ["row"]


@pytest.mark.parametrize("method", METHODS)
def test_large_containers_and_files_feed_a_worker(method, tmp_path):
    rows = SIZES[1]
    kb.save(storable(rows), tmp_path / "file")
    kb.save(storable(rows).select("plain"), tmp_path / "writable")
    sources = [storable(rows), kb.load(tmp_path / "file"), kb.load(tmp_path / "writable", writable=True)]
    sources[1]["plain"][3] = -1
    dataset = Fetches([source.rows() for source in sources], [[3, 0], range(SIZES[0]), range(rows)])
    for found, expected in zip(loader(dataset, method, batch_size=None, collate_fn=unchanged), dataset, strict=True):
        assert_same(found, expected)


class Fetches:
    """Each batch of rows from each dataset, and then every kind of leaf, so that one worker serves all."""

    def __init__(self, datasets, batches):
        self.pairs = [(dataset, list(batch)) for dataset in datasets for batch in batches]

    def __len__(self):
        return len(self.pairs) + len(SIZES)

    def __getitem__(self, index):
        if index >= len(self.pairs):
            return sendable(SIZES[index - len(self.pairs)])
        dataset, batch = self.pairs[index]
        return kb.collate(dataset.__getitems__(batch))


def unchanged(batch):
    return batch


@needs_fork
def test_collate_with_options():
    samples = [{"ids": [n] * n, "tree": [[n], []], "image": np.full((200, 200), n, "f4")} for n in range(4)]
    collate = functools.partial(kb.collate, pad={"ids": -1}, masks={"ids": "mask"}, ragged=["tree"])
    for batch, start in zip(loader(samples, batch_size=2, collate_fn=collate), (0, 2), strict=True):
        kb.assert_close(batch, collate(samples[start : start + 2]))


@needs_fork
def test_large_samples_of_two_dtypes_are_promoted():
    samples = [BatchedDict(x=torch.full((20_000,), value)) for value in (1, 0.5)]
    assert next(iter(loader(samples, batch_size=2)))["x"][:, 0].tolist() == [1, 0.5]


@needs_fork
@pytest.mark.parametrize("size", [1, 20_000])
def test_an_error_in_a_worker_keeps_its_position(size):
    samples = [BatchedDict(x=torch.ones(n)) for n in (size, size + 1)]
    with pytest.raises(ValueError, match=r"'x'.*sample 0.*sample 1"):
        list(loader(samples, batch_size=2))


@needs_fork
@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="open files cannot be counted here")
def test_keeping_thousands_of_small_batches_keeps_no_files_open():
    before = len(os.listdir("/dev/fd"))
    batches = list(loader(table(range(2000)).rows(), batch_size=1, prefetch_factor=16))
    assert len(os.listdir("/dev/fd")) < before + 20
    assert torch.cat(batches) == table(range(2000))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*parse tensor invariant", "ignore:.*Sparse invariant")
@pytest.mark.parametrize("size", [2, 400])
def test_sparse_samples_are_collated_in_a_worker(size):
    samples = [{"adjacency": (torch.eye(size) * n).to_sparse()} for n in (1, 2)]
    (batch,) = loader(samples, batch_size=2, collate_fn=kb.collate)
    assert batch["adjacency"].to_dense().equal(kb.collate(samples)["adjacency"].to_dense())
