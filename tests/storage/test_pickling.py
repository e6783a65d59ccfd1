import copy
import gzip
import io
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.storage.samples import SIZES, Boxes, assert_same, everything, sendable, with_constants

FIXTURES = Path(__file__).parent / "fixtures"
LOADERS = {"safetensors": kb.load, "pt": torch.load, "pickle": lambda path: pickle.loads(path.read_bytes())}


def torch_saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def through_file(batch, folder):
    kb.save(batch, folder / "file")
    return kb.load(folder / "file")


def through_buffers(value, _):
    data, buffers = out_of_band(value)
    return pickle.loads(data, buffers=map(bytearray, buffers))


TRIPS = {
    "out of band": through_buffers,
    "pickle": lambda b, _: pickle.loads(pickle.dumps(b)),
    "pickle 5": lambda b, _: pickle.loads(pickle.dumps(b, 5)),
    "queue": lambda b, _: pickle.loads(ForkingPickler.dumps(b)),
    "torch.save": lambda b, _: torch.load(io.BytesIO(torch_saved(b))),
    "deepcopy": lambda b, _: copy.deepcopy(b),
    "file": through_file,
}


@pytest.fixture(params=TRIPS)
def trip(request, tmp_path):
    return lambda batch: TRIPS[request.param](batch, tmp_path)


@pytest.mark.parametrize("index", [..., 1, slice(0), (None, slice(1, 3))], ids=str)
def test_everything_survives(trip, index):
    assert_same(trip(everything()[index]), everything()[index])


def test_a_tensor_under_two_keys_stays_one(trip):
    result = trip(everything())
    assert result["obs"] is result["twin"]


def test_the_result_is_independent(trip):
    original = everything()
    result = trip(original)
    result["obs"].zero_()
    result["id"][0] = "changed"
    assert_same(original, everything())


def test_leaves_are_separate_in_autograd(trip):
    b = trip(BatchedDict(a=torch.ones(3), b=torch.ones(3)))
    weight = torch.ones(3, requires_grad=True)
    loss = (b["a"] * weight).sum()
    b["b"].add_(1)
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


def test_leaves_are_separate_in_torch_save_and_safetensors(trip):
    leaves = trip(BatchedDict(a=torch.ones(3), b=torch.arange(3), c=torch.zeros(3))).to_dict()
    assert BatchedDict(torch.load(io.BytesIO(torch_saved(leaves)))) == leaves
    assert BatchedDict(safetensors.torch.load(safetensors.torch.save(leaves))) == leaves


def test_a_small_leaf_owns_only_its_bytes(trip):
    b = trip(BatchedDict(small=torch.ones(4), others={str(i): torch.ones(4, 1000) for i in range(9)}))
    assert b["small"].untyped_storage().nbytes() == 16


@pytest.mark.parametrize("dump", [pickle.dumps, ForkingPickler.dumps, torch_saved])
def test_a_slice_costs_the_slice(dump):
    b = BatchedDict(x=torch.ones(256, 256), r=kb.Ragged([[1] * 100] * 256))
    assert len(dump(b[:1])) < 5000
    assert len(dump(b["r"][:1])) < 4000


def test_one_row_pickles_to_about_its_size():
    assert len(pickle.dumps(BatchedDict(x=torch.ones(256, 256))[0])) < 1400


@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")
@pytest.mark.parametrize("name", [name for name in TRIPS if name != "file"])
def test_special_tensors_and_objects_keep_their_kind(name):
    b = BatchedDict(
        p=torch.nn.Parameter(torch.ones(2)), g=torch.ones(2, requires_grad=True), s=torch.eye(2).to_sparse()
    )
    b["dtype"] = torch.float16
    with torch.sparse.check_sparse_tensor_invariants():
        result = TRIPS[name](b, None)
    assert type(result["p"]) is torch.nn.Parameter and result["g"].requires_grad and result["dtype"] is torch.float16
    assert result["s"].is_sparse and result["s"].to_dense().equal(torch.eye(2))
    assert_same(TRIPS[name](everything()["text"], None), everything()["text"])


def test_torch_load_maps_locations():
    assert torch.load(io.BytesIO(torch_saved(BatchedDict(x=[1.0]))), map_location="meta").device.type == "meta"


def test_a_short_buffer_is_refused():
    restore, (version, root, loose, specs, buffer) = BatchedDict(x=[1.0, 2.0]).__reduce_ex__(4)
    with pytest.raises(ValueError, match="cut short"):
        restore(version, root, loose, specs, buffer[:-1])


def fill(queue):
    for batch in queue.get():
        batch["x"][0] = 7


def test_shared_and_mapped_tensors_stay_shared_with_a_spawned_process(tmp_path):
    shared, private = BatchedDict(x=torch.zeros(3)).share_memory_(), BatchedDict(x=torch.zeros(3))
    mapped = kb.create(tmp_path / "file", {"x": 0.0}, [100_000]).share_memory_()
    context = mp.get_context("spawn")
    queue = context.SimpleQueue()
    process = context.Process(target=fill, args=(queue,))
    process.start()
    queue.put([shared, private, mapped, mapped[5::2]])
    process.join(120)
    mapped[1] = 3
    assert (shared["x"].tolist(), private["x"].tolist()) == ([7, 0, 0], [0, 0, 0])
    assert kb.load(tmp_path / "file")["x"][:7].tolist() == [7, 3, 0, 0, 0, 7, 0]


def collate_and_report(samples):
    batch = kb.collate(samples)
    batch["shared"] = " ".join(key for key, leaf in batch.items() if leaf.is_shared())
    return batch


def test_large_leaves_are_collated_into_shared_memory():
    samples = [{"image": torch.rand(3, 128, 128), "array": torch.rand(50_000).numpy(), "label": i} for i in range(4)]
    (batch,) = DataLoader(samples, 4, num_workers=1, collate_fn=collate_and_report)
    assert batch.pop("shared") == "image array"
    assert batch == kb.collate(samples)


def test_workers_carry_everything():
    (batch,) = DataLoader(everything().rows(), 3, num_workers=1)
    assert_same(batch, everything())


def test_many_small_batches_need_no_descriptors():
    code = """
import resource, torch, keyedbatch as kb
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
rows = kb.BatchedDict(x=torch.arange(20_000), y=torch.ones(20_000, 4)).rows()
kept = list(torch.utils.data.DataLoader(rows, 2, num_workers=1, multiprocessing_context="fork"))
assert len(kept) == 10_000 and kb.cat(kept)["x"].equal(torch.arange(20_000))
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


@pytest.mark.parametrize("name", LOADERS)
def test_version_1_always_opens(name):
    """These files hold `everything()` as the first release stored it. Never rewrite them."""
    assert_same(LOADERS[name](FIXTURES / f"v1.{name}"), everything())


@pytest.mark.parametrize("size", [2, 100_000])
def test_a_leaf_of_any_size_crosses_as_a_copy(size):
    sent = BatchedDict(x=torch.zeros(size), z=torch.full((size,), 1j).conj())
    received = TRIPS["queue"](sent, None)
    sent["x"].fill_(1)
    assert not received["x"].any() and received["z"].eq(-1j).all()


@pytest.mark.parametrize("name", ["pickle", "queue", "file"])
def test_zeros_without_memory_are_stored(name, tmp_path):
    x = torch.ones(3, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert TRIPS[name](BatchedDict(g=zeros), tmp_path) == {"g": [0.0] * 3}


def test_workers_return_raw_samples_and_local_classes():
    class Local(BatchedDict):
        x: torch.Tensor

    rows = Local(x=[1, 2]).rows()
    (samples,) = DataLoader(rows, 2, num_workers=1, collate_fn=lambda s: s, multiprocessing_context="fork", timeout=60)
    assert [(type(sample), sample.x) for sample in samples] == [(Local, 1), (Local, 2)]


@pytest.mark.parametrize("rows", SIZES)
@pytest.mark.parametrize("name", [name for name in TRIPS if name != "file"])
def test_every_kind_of_leaf_survives(name, rows):
    b = sendable(rows)
    with torch.serialization.safe_globals([Boxes]):
        result = TRIPS[name](b, None)
    assert_same(result, b)
    assert_same(TRIPS[name](b["nested", "ragged"], None), b["nested", "ragged"])
    for key in "plain", "slice", "boxes", "sliced boxes", "parameter", "noted":
        result[key].data.fill_(-1)
        assert b[key].min() >= 0


def test_constants_survive(trip):
    original = with_constants()
    result = trip(original)
    assert_same(result, original)
    result["scale"].value.zero_()
    assert original["scale"].value.all()


def test_torch_load_maps_the_tensors_of_constants_and_of_a_ragged():
    b = torch.load(io.BytesIO(torch_saved(with_constants())), map_location="meta")
    assert b["settings"].value["layers"][1]["mean"].is_meta and b["settings"].value["tied"] is b["obs"]
    assert torch.load(io.BytesIO(torch_saved(b["text"])), map_location="meta").values.is_meta


@pytest.mark.parametrize("dump", [pickle.dumps, ForkingPickler.dumps, torch_saved])
def test_a_slice_of_a_subclass_costs_the_slice(dump):
    assert len(dump(BatchedDict(x=Boxes.of(torch.ones(256, 256)[:1])))) < 5000


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


@pytest.mark.parametrize("name", ["pickle", "queue"])
def test_a_subclass_with_slots_keeps_them(name):
    leaf = torch.ones(4)[:2].as_subclass(Slotted)
    leaf.unit = "m"
    assert TRIPS[name](BatchedDict(x=leaf), None)["x"].unit == "m"


def test_a_subclass_can_be_trained_after_a_queue():
    leaf = Boxes.of(torch.ones(2))
    leaf.requires_grad = True
    received = TRIPS["queue"](BatchedDict(x=leaf), None)["x"]
    received.sum().backward()
    assert received.grad.tolist() == [1, 1]


def out_of_band(value):
    buffers = []
    return pickle.dumps(value, 5, buffer_callback=buffers.append), buffers


@pytest.mark.parametrize(("rows", "lent"), [(SIZES[0], 0), (SIZES[1], 1)])
def test_protocol_5_lends_the_memory_of_large_leaves(rows, lent):
    x = torch.ones(rows)
    for value in BatchedDict(x=x, small=torch.ones(rows, dtype=bool)), kb.Ragged.from_lengths(x, [rows]):
        _, buffers = out_of_band(value)
        assert [np.frombuffer(buffer, np.uint8).ctypes.data for buffer in buffers] == [x.data_ptr()] * lent
    x.resize_(2 * rows)


def test_protocol_5_adopts_a_writable_buffer_once():
    data, (buffer,) = out_of_band(BatchedDict(x=torch.ones(SIZES[1])))
    received = np.frombuffer(bytearray(buffer), np.uint8)
    first, second = pickle.loads(data, buffers=[received]), pickle.loads(data, buffers=[received])
    assert first == second and first["x"].data_ptr() == received.ctypes.data != second["x"].data_ptr()


@pytest.mark.parametrize("carry", [lambda b: b, np.asarray, bytes, lambda b: memoryview(bytearray(1) + b)[1:]])
def test_protocol_5_copies_the_senders_own_a_read_only_or_an_unaligned_buffer(carry):
    b = BatchedDict(x=torch.ones(SIZES[1]))
    data, (buffer,) = out_of_band(b)
    carried = carry(buffer)
    result = pickle.loads(data, buffers=[carried])
    assert result == b
    result.zero_()
    assert b["x"].all() and np.frombuffer(carried, np.float32).all()


def test_protocol_5_refuses_a_buffer_of_another_size():
    data, buffers = out_of_band(BatchedDict(x=torch.ones(SIZES[1]), y=torch.ones(SIZES[1], 2)))
    with pytest.raises(ValueError, match="in their order"):
        pickle.loads(data, buffers=buffers[::-1])


@pytest.mark.parametrize("name", LOADERS)
def test_version_2_always_opens(name):
    """These files hold `with_constants()` as version 2 first stored it. Never rewrite them."""
    assert_same(LOADERS[name](FIXTURES / f"v2.{name}"), with_constants())


def test_a_stored_pickle_with_lent_memory_always_opens():
    ragged = pickle.loads(gzip.decompress((FIXTURES / "v2.ragged.pickle.gz").read_bytes()))
    assert ragged == kb.Ragged.from_lengths(torch.ones(1 << 16), [1 << 16])
