import collections
import copy
import dataclasses
import io
import json
import pickle
import random

import numpy as np
import pytest
import torch

import keyedbatch as kb
from keyedbatch import BatchedDict, Column
from keyedbatch._constant import Constant
from tests.strategies import assert_refused, check_invariant


def table():
    return BatchedDict(x=[0, 1, 2, 3], id=list("abcd"))


def test_a_column_is_a_list_to_everyone_else():
    column = table()[1:]["id"]
    assert isinstance(column, list) and column == ["b", "c", "d"] == column and column != ["b"]
    assert (json.dumps(column), "".join(column), repr(column)) == ('["b", "c", "d"]', "bcd", "['b', 'c', 'd']")
    assert type(column[1:]) is type(column + column) is type(table().numpy()["id"]) is list


@pytest.mark.parametrize("items", [[], [123456789, 0.5], [torch.ones(1), torch.ones(2)]], ids=len)
def test_a_column_stays_one_wherever_it_is_stored(items):
    b = BatchedDict(c=Column(items))
    for other in (
        b,
        BatchedDict(**b),
        type(b)(b.items()),
        b.clone(),
        torch.cat([b, b[:0]]),
        pickle.loads(pickle.dumps(b)),
    ):
        assert type(other["c"]) is Column and other == b and other.batch_size == (len(items),)


@pytest.mark.parametrize(
    "resize",
    [
        lambda c: c.append("e"),
        lambda c: c.extend("e"),
        lambda c: c.insert(0, "e"),
        lambda c: c.pop(),
        lambda c: c.remove("a"),
        lambda c: c.clear(),
        lambda c: c.__delitem__(0),
        lambda c: c.__setitem__(slice(2), ["z"]),
    ],
)
def test_its_length_is_fixed(resize):
    b = table()
    assert_refused(b, ValueError, "length is fixed", lambda: resize(b["id"]))


def test_augmented_assignment_makes_a_new_list():
    b = table()
    with pytest.raises(ValueError, match=r"'id'.*one item per row"):
        b["id"] += ["e"]
    longer = doubled = b["id"]
    longer += ["e"]
    doubled *= 2
    assert (longer, doubled, type(longer)) == (list("abcde"), list("abcdabcd"), list) and b == table()


@pytest.mark.parametrize(
    ("assign", "expected"),
    [
        (lambda c: c.__setitem__(-1, "z"), "abcz"),
        (lambda c: c.__setitem__(slice(None, None, 2), "yz"), "aycz"),
        (lambda c: c.reverse(), "adcb"),
        (lambda c: c.sort(reverse=True), "adcb"),
        (lambda c: random.Random(1).shuffle(c), "acdb"),
    ],
)
def test_assigned_items_reach_all_who_share_them(assign, expected):
    b = table()
    row, even, grid = b[3], b[::2], b.view(2, 2)
    assign(b[1:]["id"])
    assert ("".join(b["id"]), row["id"], "".join(even["id"])) == (expected, expected[3], expected[::2])
    assert grid["id"] == [list(expected[:2]), list(expected[2:])]


@pytest.mark.parametrize("rows", [8, 511, 513, 5000])
def test_views_of_any_size_and_stride_see_a_write(rows):
    b = BatchedDict(x=torch.arange(2 * rows), id=[str(n) for n in range(2 * rows)])
    views = [b[1:], b[::2], b[1::600], b.view(2, -1).transpose(0, 1), b[-1:].expand(3, 1), b[-1], *b.split(rows // 2)]
    b[1:] = b[:-1]
    b[-1] = {"x": -1, "id": "-1"}
    views[3][[0, 1], 1] = {"x": [-2, -3], "id": ["-2", "-3"]}
    for view in b, *views:
        assert np.array(view["id"]).astype(int).tolist() == view["x"].tolist()
    assert b["x"][[1, 2, rows, -1]].tolist() == [0, 1, -2, -1]


@pytest.mark.parametrize("kind", [list, tuple])
def test_lists_become_a_batch_dimension_for_all_who_share_them(kind):
    b = BatchedDict(x=[[0, 1], [2, 3]], id=[kind("ab"), kind("cd")])
    tail, grid = b[1:], b.with_batch_dims(2)
    grid[1, 0] = {"x": 9, "id": "z"}
    b[0] = {"x": [7, 8], "id": ["x", "y"]}
    assert b["id"] == grid["id"] == [["x", "y"], ["z", "d"]] and tail["id"] == [["z", "d"]]
    b[[1, 0]][0] = {"x": [0, 0], "id": ["of any length"]}
    assert b["id"] == [["x", "y"], ["z", "d"]]
    check_invariant(grid)


def test_one_column_under_two_keys_cannot_take_different_items():
    b = table()
    b["again"] = b["id"]
    assert_refused(b, ValueError, "same leaf", lambda: b.__setitem__(0, {"x": 9, "id": "y", "again": "z"}))


def test_a_copy_of_a_column_shares_nothing():
    grid = table().view(2, 2)
    file = io.BytesIO()
    torch.save(grid["id"], file)
    for other in copy.copy(grid["id"]), copy.deepcopy(grid["id"]), torch.load(io.BytesIO(file.getvalue())):
        other[0][0] = "z"
        assert type(other) is Column and other == [["z", "b"], ["c", "d"]] and grid["id"][0] == ["a", "b"]


def test_comparing_with_a_string_gives_a_mask():
    b = table()
    assert b[b["id"] != "a"] == b[1:] and b[b["id"] == np.str_("c")] == b[2:3]
    assert (b.view(2, 2)["id"] == "b").tolist() == [[False, True], [False, False]]
    assert (Column([None, 1, ["a"], "a"]) == "a").tolist() == [False, False, False, True]
    assert b[:0][b[:0]["id"] == "a"].batch_size == (0,)


@pytest.mark.parametrize("compare", [BatchedDict.eq, torch.eq, torch.isclose, lambda a, b: ~a.ne(b)])
def test_comparisons_of_containers_compare_columns(compare):
    a, b = table(), table() | {"id": list("abzd")}
    assert compare(a, b)["id"].tolist() == [True, True, False, True] and not compare(a, b).all()
    assert compare(a, a).all() and compare(a[0], b[0]).all() and not compare(a[2], b[2]).all()
    assert compare(a.select("id"), b.select("id"))[1:].batch_size == (3,)


def test_such_a_mask_chooses_items_and_passes_through_maths():
    a, b = table(), table() | {"id": list("abzd")}
    assert torch.where(a.eq(b), a, b)["id"] == list("abzd") and (a * a.eq(b))["id"] == list("abcd")


Point = collections.namedtuple("Point", "at")


@dataclasses.dataclass(frozen=True)
class Box:
    at: torch.Tensor


HOLDERS = {
    "itself": (lambda t: t, lambda item: item),
    "dict": (lambda t: {"p": t, "name": "a"}, lambda item: item["p"]),
    "list": (lambda t: ["a", [t]], lambda item: item[1][0]),
    "namedtuple": (Point, lambda item: item.at),
    "dataclass": (Box, lambda item: item.at),
    "container": (lambda t: BatchedDict(n={"p": t}), lambda item: item["n", "p"]),
    "ragged": (lambda t: kb.Ragged.from_lengths(t, [3]), lambda item: item.values),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_tensors_inside_items_follow_the_container(kind):
    hold, held = HOLDERS[kind]
    tensor = torch.ones(3, requires_grad=True)
    b = BatchedDict(x=torch.zeros(2), images=Column([hold(tensor), None]))
    assert held(b.to("meta")["images"][0]).is_meta and b.to("meta").device.type == "meta"
    assert held(b.half()["images"][0]).dtype is torch.half and held(b["images"][0]) is tensor
    assert not held(b.detach()["images"][0]).requires_grad
    assert held(b.clone()["images"][0]).data_ptr() != tensor.data_ptr()
    assert b.nbytes == 8 + 12 + 8 * (kind == "ragged") and (b | {"x": torch.zeros(2, device="meta")}).device is None


def test_tensors_inside_a_single_row_and_a_constant_follow_it():
    b = BatchedDict(images=[{"p": torch.ones(3)}, {}], stats=Constant({"mean": torch.ones(2)}))
    row = b[0].to("meta")
    assert row["images"]["p"].is_meta and row["stats"].value["mean"].is_meta and b.device.type == "cpu"


def test_a_tensor_assigned_among_strings_is_found():
    b = table()
    view = b[1:]
    b["id"][1] = {"p": torch.ones(1, device="meta")}
    assert b.device is None and view.device is None


def test_a_detached_container_shares_its_rows_but_no_graph():
    b = BatchedDict(x=[0, 1], items=[{"p": torch.ones(1, requires_grad=True)}, {}])
    detached = b.detach()
    b[1] = {"x": 9, "items": {"p": torch.full((1,), 9.0, requires_grad=True)}}
    assert detached[1]["x"] == detached[1]["items"]["p"] == 9 and not detached[1]["items"]["p"].requires_grad


def test_a_clone_gives_each_row_its_own_mutable_items():
    opaque = object()
    item = {"turns": [{"role": "user"}], "seen": {1}, "array": np.zeros(1), "empty": [], "handle": opaque}
    b = BatchedDict(chat=[item]).repeat_interleave(2).clone()
    first = b["chat"][0]
    first["turns"][0]["role"] = "tool"
    first["seen"].add(2)
    first["array"] += 1
    first["empty"].append(1)
    for other in b["chat"][1], item:
        assert (other["turns"], other["seen"], other["array"], other["empty"]) == ([{"role": "user"}], {1}, 0, [])
        assert other["handle"] is opaque
