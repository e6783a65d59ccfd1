"""Calls that must give on a device what they give on the CPU."""

import io

import pytest
import torch
from torch.utils._pytree import tree_map

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged
from keyedbatch._transfer import SMALL_BYTES
from tests.devices.simdevice import SIM, counting
from tests.storage.samples import assert_same, everything
from tests.strategies import assert_refused


def table():
    return BatchedDict(x=[0.0, 1, 2, 3], n=[[0, 1]] * 4, id=list("abcd"), r=Ragged([[0.0], [1, 1], [], [3]]))


WAYS_THERE_AND_BACK = {
    "there": lambda b: b.to(SIM),
    "back": lambda b: b.to(SIM).cpu(),
    "pinned": lambda b: b.pin_memory(),
    "there from pinned": lambda b: b.pin_memory().to(SIM, non_blocking=True),
    "part of pinned": lambda b: b.pin_memory().exclude(next(reversed(b))).to(SIM) | b.select(next(reversed(b))).to(SIM),
    "back without a wait": lambda b: b.to(SIM).to("cpu", non_blocking=True),
}


@pytest.fixture(params=WAYS_THERE_AND_BACK)
def way(request):
    return WAYS_THERE_AND_BACK[request.param]


def test_every_kind_of_leaf_arrives(way):
    moved = way(everything())
    assert_same(moved.cpu(), everything())
    assert moved["obs"] is moved["twin"]


@pytest.mark.parametrize("size", [4, SMALL_BYTES // 4, SMALL_BYTES // 4 + 1])
def test_leaves_that_travelled_together_are_separate(way, size):
    b = way(BatchedDict({key: torch.ones(size) for key in "abc"}))
    weight = torch.ones((), device=b["a"].device, requires_grad=True)
    loss = (b["a"] * weight).sum()
    b["b"].add_(1)
    loss.backward()
    assert weight.grad == size and b.sum().cpu() == {"a": size, "b": 2 * size, "c": size}
    assert all(type(leaf) is torch.Tensor and leaf._base is None for leaf in b.values())


def test_pinned_leaves_of_several_dtypes_can_be_saved():
    file, b = io.BytesIO(), table().select("x", "n").pin_memory()
    torch.save(b.to_dict(), file)
    assert b == torch.load(io.BytesIO(file.getvalue()))


def test_strides_are_those_that_torch_gives(way):
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    b = BatchedDict(image=image, turned=torch.rand(3, 2).T, gaps=torch.rand(2, 6)[:, ::2])
    moved = way(b)
    assert moved == b and [t.stride() for t in moved.values()] == [t.clone().stride() for t in b.values()]


def test_a_move_and_a_cast_at_once():
    b = table().to(SIM, torch.float16)
    assert (b["x"].dtype, b["n"].dtype, b["r"].dtype) == (torch.float16, torch.int64, torch.float16)
    assert table().to(SIM, torch.int8)["r"].lengths[0].dtype is torch.int64
    assert b.to("cpu", torch.float32) == table()


def test_gradients_and_subclasses_cross_leaf_by_leaf():
    class Marked(torch.Tensor):
        pass

    b = BatchedDict(a=torch.ones(2), b=torch.ones(2), c=torch.ones(2).as_subclass(Marked))
    b["a"].requires_grad_()
    there = b.to(SIM)
    there["a"].sum().backward()
    assert b["a"].grad.tolist() == [1, 1] and type(there["c"]) is Marked and there.device == SIM


def test_a_leaf_changed_after_pinning_arrives_as_it_is_now():
    b = table().pin_memory()
    b["x"].fill_(7)
    b["n"] = torch.zeros(4, 2, dtype=torch.long)
    assert b.to(SIM, non_blocking=True) == b


CALLS = {
    "where with a scalar condition": lambda b: torch.where(torch.tensor(False), b, b.flip(0)),
    "where with a mask of a column": lambda b: b.where(b["id"] != "a", b.flip(0)),
    "masked_fill with a mask of a column": lambda b: b.masked_fill(b["id"] == "b", 9),
    "a list of scalars": lambda b: b[list(b["n"][0])],
    "a scalar": lambda b: b[b["n"][0, 1]],
    "index_select": lambda b: b.index_select(0, torch.tensor([2, 1])),
    "gather": lambda b: b.gather(0, torch.tensor([2, 1])),
    "gather in place": lambda b: b.gather(0, torch.tensor([2, 1]), inplace=True),
    "take_along_dim": lambda b: b.take_along_dim(torch.tensor([-1, 1]), 0),
    "scatter": lambda b: b.scatter(0, torch.tensor([2]), b[:1]),
    "scatter a number": lambda b: b.scatter(0, torch.tensor([1]), 9),
    "repeat_interleave": lambda b: b.repeat_interleave(torch.tensor([2, 0, 1, 1]), 0),
    "a strided view": lambda b: (b[::2].mul_(2), b)[1],
    "a row": lambda b: (b.__setitem__(1, {"x": 9, "n": [9, 9], "id": "z", "r": [9]}), b)[1],
    "wrapping integers": lambda b: b.to(torch.int8).add_(200),
    "compared": lambda b: b.eq(b | {"id": list("abzd")}),
    "pooled bools": lambda b: BatchedDict(any=(b["r"] > 0).pool("max")),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_it_gives_on_the_cpu(name):
    result = CALLS[name](table().to(SIM))
    assert result.device == SIM and result.cpu() == CALLS[name](table())


@pytest.mark.parametrize(
    "read", [lambda b: b[[4]], lambda b: b[None, [4]], lambda b: b.gather(0, [4]), lambda b: b.__setitem__([4], 0)]
)
def test_a_bad_index_from_the_host_never_reaches_the_device(read):
    b = table().select("x").to(SIM)
    with counting() as spent, pytest.raises(IndexError):
        read(b)
    assert not spent


@pytest.mark.parametrize(
    "call",
    [
        lambda: BatchedDict(done=[True, False], n=[1, 2.5]),
        lambda: table().gather(0, torch.tensor([2, 1])),
        lambda: table().to("cpu").gather(0, [2, 1]),
        lambda: table()[[1, 0]][range(2)],
        lambda: torch.cat(list(table().batches(4, shuffle=True))).sum(reduce=True),
    ],
)
def test_a_default_device_changes_no_result(call):
    expected = call()
    with SIM:
        found = call()
    assert found.cpu() == expected


@pytest.mark.parametrize("order", [1, -1])
def test_a_device_scalar_collates_with_numbers(order):
    for number in 0.0, 0:
        batch = kb.collate([{"v": torch.ones((), device=SIM)}, {"v": number}][::order])
        assert batch.device == SIM and batch["v"].tolist() == [1, 0][::order]


def test_a_tree_map_cannot_recut_a_ragged():
    with pytest.raises(ValueError, match="lengths"):
        tree_map(lambda t: t * 2, table().to(SIM))


def test_one_tensor_under_two_keys_takes_values_from_two_devices():
    b = BatchedDict.fromkeys("ab", torch.zeros(2, device=SIM))
    b.copy_({"a": torch.ones(2), "b": torch.ones(2, device=SIM)})
    assert_refused(b, ValueError, "same leaf", lambda: b.copy_({"a": torch.ones(2), "b": torch.zeros(2, device=SIM)}))
    assert b["a"].tolist() == [1, 1]


def test_a_ragged_moves_without_a_wait_and_records_all_its_tensors():
    ragged = table()["r"].pin_memory()
    with counting() as spent:
        there = ragged.to(SIM, non_blocking=True)
    assert spent["sync"] == 0 and len(there.offsets) == 1
    recorded = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: recorded.append(tensor))
        BatchedDict(r=there).record_stream(torch.Stream(SIM))
    assert {id(there.values), id(there.lengths[0]), id(there.offsets[0])} <= set(map(id, recorded))


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("keys", [("x", "t", "r"), ("t",), ("r",)])
def test_the_host_does_not_read_what_is_still_arriving(keys, dtype, monkeypatch):
    """A download is blanked, and lands only once an upload starts, as the order of a stream ensures."""
    b = table() | {"t": torch.arange(8.0).view(2, 4).t(), "wide": torch.ones(4, 50)}
    back, to = b.to(SIM).to("cpu", non_blocking=True), torch.Tensor.to
    storages = [t.untyped_storage() for t in (back["x"], back["r"].lengths[0])]
    landed = [storage.clone() for storage in storages]
    for storage in storages:
        storage.fill_(0)

    def in_order(tensor, *args, **kwargs):
        for storage, values in zip(storages, landed):
            storage.copy_(values)
        return to(tensor, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", in_order)
        there = back.select(*keys).to(SIM, dtype, non_blocking=True)
    assert there.tolist() == b.select(*keys).tolist() and there[1].tolist() == b.select(*keys)[1].tolist()


@pytest.mark.parametrize("cast", [lambda b: b.to(SIM), BatchedDict.pin_memory, BatchedDict.half])
def test_a_ragged_under_two_keys_stays_one(cast):
    ragged = table()["r"]
    b = cast(BatchedDict(r=ragged, next={"r": ragged}))
    assert b["r"] is b["next", "r"] is not ragged


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn])
def test_a_dtype_without_a_kernel_for_lists_moves_alone(dtype):
    b = BatchedDict(a=torch.ones(2).to(dtype), b=torch.zeros(2).to(dtype))
    with counting() as spent:
        there = b.to(SIM)
    assert spent["h2d"] == 2 and there.tolist() == b.tolist()


def test_a_ragged_keeps_the_lengths_that_it_was_given():
    lengths = torch.tensor([2, 1])
    ragged = Ragged.from_lengths(torch.arange(3), lengths)
    lengths.copy_(lengths.flip(0))
    assert ragged.tolist() == [[0, 1], [2]]
