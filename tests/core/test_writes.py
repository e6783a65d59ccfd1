"""A write that one leaf cannot take must be refused before any leaf changes."""

import pytest
import torch

from keyedbatch import BatchedDict, Ragged
from tests.strategies import assert_refused, check_invariant, sample


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.zeros(2, 2)


def view_made_without_grad():
    base = torch.zeros(3, 2, requires_grad=True) * 2
    with torch.no_grad():
        return base[:2]


WRITES = {
    "row": lambda b, rows: b.__setitem__(0, rows[0]),
    "index": lambda b, rows: b.__setitem__([1, 0], rows),
    "copy": lambda b, rows: b.copy_(rows),
    "add": lambda b, rows: b.add_(rows),
    "out": lambda b, rows: torch.cat([rows[:1], rows[1:]], out=b),
    "fill": lambda b, rows: b.fill_(1),
}
LEAVES = {
    "parameter": lambda: torch.zeros(2, 2, requires_grad=True),
    "view of a parameter": lambda: torch.zeros(3, 2, requires_grad=True)[:2],
    "chunk in a graph": lambda: (torch.zeros(4, 2, requires_grad=True) * 2).chunk(2)[0],
    "view made without grad": view_made_without_grad,
    "inference": made_in_inference_mode,
    "expanded": lambda: torch.zeros(2).expand(2, 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("leaf", LEAVES)
def test_a_leaf_that_cannot_be_written(leaf, write):
    b = BatchedDict(id=["a", "b"], r=Ragged([[0.0], []]), x=torch.zeros(2), sub={"y": LEAVES[leaf]()})
    rows = BatchedDict(id=["y", "z"], r=Ragged([[1.0], []]), x=torch.ones(2), sub={"y": torch.ones(2, 2)})
    assert_refused(b, ValueError, r"\('sub', 'y'\)", lambda: WRITES[write](b, rows))


@pytest.mark.parametrize("write", [name for name in WRITES if name != "fill"])
def test_a_graph_cannot_be_written_into_a_chunk(write):
    b = BatchedDict(id=["a", "b"], x=torch.zeros(2), y=torch.zeros(4).chunk(2)[0])
    rows = BatchedDict(id=["y", "z"], x=torch.ones(2), y=torch.ones(2, requires_grad=True))
    assert_refused(b, ValueError, "'y'.*autograd", lambda: WRITES[write](b, rows))


@pytest.mark.parametrize("write", WRITES)
def test_a_dtype_without_kernels_is_moved_but_not_added(write):
    b = BatchedDict(id=["a", "b"], x=torch.zeros(2), y=torch.zeros(2, dtype=torch.uint16))
    rows = BatchedDict(id=["y", "z"], x=torch.ones(2), y=torch.ones(2, dtype=torch.uint16))
    if write == "add":
        assert_refused(b, NotImplementedError, "'y'", lambda: WRITES[write](b, rows))
    else:
        WRITES[write](b, rows)
        assert b["x"][0].item() == b["y"][0].item() == 1


@pytest.mark.parametrize("write", WRITES)
def test_parameters_can_be_written_without_grad(write):
    b = BatchedDict(w=torch.nn.Parameter(torch.zeros(2)))
    with torch.no_grad():
        WRITES[write](b, BatchedDict(w=torch.ones(2)))
    assert b["w"][0] == 1 and b["w"].is_leaf


@pytest.mark.parametrize(
    ("dtype", "source", "fits"),
    [
        (torch.int8, torch.tensor([127]), True),
        (torch.int8, torch.tensor([128]), False),
        (torch.uint8, torch.tensor([-1], dtype=torch.int8), False),
        (torch.int8, torch.tensor([200], dtype=torch.uint8), False),
        (torch.int64, torch.tensor([3.0]), True),
        (torch.int64, torch.tensor([torch.inf]), False),
        (torch.int64, torch.tensor([2.0**63]), False),
        (torch.bool, torch.tensor([1]), True),
        (torch.bool, torch.tensor([2]), False),
        (torch.float64, torch.tensor([True]), True),
    ],
)
def test_integers_take_only_what_they_hold_exactly(dtype, source, fits):
    b = BatchedDict(x=torch.zeros(1, dtype=dtype))
    if fits:
        assert b.copy_({"x": source})["x"].item() == source.item() and b["x"].dtype is dtype
    else:
        assert_refused(b, ValueError, "'x'.*cannot hold", lambda: b.copy_({"x": source}))


def test_a_view_writes_through_to_the_tensors():
    b = sample()
    b[0].zero_()
    b.transpose(0, 1)[2] = 7
    assert b["next", "n"].tolist() == [[0, 0, 7], [3, 4, 7]]


@pytest.mark.parametrize(
    "view",
    [lambda b: b["sub"].with_batch_dims(1), lambda b: b.flatten_keys().rename({"sub.id": "id"})],
    ids=["with_batch_dims", "flatten_keys"],
)
def test_a_write_under_fewer_batch_dims_cannot_break_the_source(view):
    b = BatchedDict(sub=BatchedDict(id=[["a", "b"], ["c", "d"]], batch_dims=2))
    assert_refused(b, ValueError, "list of 2 items", lambda: view(b).__setitem__(0, {"id": "z"}))
    view(b)[0] = {"id": ["y", "z"]}
    assert b["sub", "id"] == [["y", "z"], ["c", "d"]]
    check_invariant(b)


SHARING = {
    "slice": lambda b: b[:1],
    "split": lambda b: b.split(1)[0],
    "reshape": lambda b: b.reshape(2),
    "copy": lambda b: b.copy(),
    "select": lambda b: b.select("x", "id"),
    "copy of a slice": lambda b: b[:1].copy(),
    "select of a slice": lambda b: b[:1].select("x", "id"),
    "rebuilt slice": lambda b: BatchedDict(b[:1]),
    "cpu": lambda b: b.cpu(),
    "detach": lambda b: b.detach(),
    "contiguous": lambda b: b.contiguous(),
}


@pytest.mark.parametrize("way", SHARING)
def test_a_write_through_shared_tensors_reaches_the_whole_row(way):
    b = BatchedDict(x=[1, 2], id=["one", "two"])
    SHARING[way](b)[0] = {"x": 9, "id": "nine"}
    assert b[0].tolist() == {"x": 9, "id": "nine"}


@pytest.mark.parametrize("own", [lambda b: b[:1].clone(), lambda b: b[[0]], lambda b: b[:1] + 0, lambda b: b.flip(0)])
def test_a_result_with_its_own_tensors_takes_writes(own):
    b = BatchedDict(x=[1, 2], id=["one", "two"])
    result = own(b)
    result[0] = {"x": 9, "id": "nine"}
    assert result[0].tolist() == {"x": 9, "id": "nine"} and b == {"x": [1, 2], "id": ["one", "two"]}


def test_a_child_that_a_refused_update_put_back_is_still_nested():
    b = BatchedDict(a={"x": torch.ones(3)}, y=torch.ones(3))
    child = b["a"]
    assert_refused(b, ValueError, "'bad'", lambda: b.update(a=None, z=child, bad=torch.ones(5)))
    assert_refused(b, ValueError, "nested", lambda: child.gather(0, torch.tensor([0]), inplace=True))


def test_a_removed_child_is_free_again():
    b = sample()
    assert b.pop("next").gather(0, torch.tensor([[0]]), inplace=True).batch_size == (1, 1)
