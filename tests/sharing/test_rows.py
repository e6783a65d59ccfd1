"""The routes by which a row could come to mix two rows."""

import gc
import multiprocessing
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged
from tests.strategies import assert_refused

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")

ROW = {"x": 9, "id": "z", "r": [9, 9, 9]}


def table():
    return BatchedDict(x=[0, 1, 2, 3], id=list("abcd"), r=Ragged([[0], [1, 1], [2], [3]]))


@pytest.mark.parametrize(
    "rebuild",
    [lambda v: v, lambda v: BatchedDict(**v), lambda v: type(v)(v.items()), lambda v: tree_map(lambda t: t, v)],
)
@pytest.mark.parametrize("view", [lambda b: b, lambda b: b[:2], lambda b: b[::2]])
def test_a_write_through_a_rebuilt_container_is_whole(view, rebuild):
    b = table()
    rebuild(view(b))[0] = ROW
    assert b.tolist() == [ROW, *table()[1:].tolist()]


@pytest.mark.parametrize(
    "convert",
    [
        lambda b: b.half(),
        lambda b: b.to("cpu", torch.float64),
        lambda b: b.contiguous(),
        lambda b: b.view(2, 2).transpose(0, 1).flatten(),
        lambda b: torch.nn.functional.dropout(b, training=False),
    ],
)
def test_a_result_that_copies_one_leaf_shares_none(convert):
    b = table() | {"f": torch.zeros(8)[::2]}
    convert(b)[0] = ROW | {"f": 9}
    assert b == table() | {"f": torch.zeros(4)}


def test_a_reshape_that_must_copy_one_leaf_copies_all():
    b = BatchedDict(x=torch.zeros(2, 2), y=torch.zeros(2, 2).T, id=[["a", "b"], ["c", "d"]], batch_dims=2)
    b.flatten()[0] = {"x": 1, "y": 1, "id": "z"}
    assert not b.any() and b["id"][0] == ["a", "b"]
    assert_refused(b, ValueError, "'y'.*reshape", lambda: b.view(4))


def test_earlier_views_show_a_new_row():
    b = table()
    head, odd, first, grid = b[:2], b[::2], b[0], b.view(2, 2)
    b[0] = ROW
    assert head[0].tolist() == odd[0].tolist() == first.tolist() == grid[0, 0].tolist() == ROW
    assert odd["r"].tolist() == [ROW["r"], [2]]


def test_a_swap_gives_what_it_gives_for_a_tensor():
    b = table()
    b[0], b[1] = b[1], b[0]
    assert b.tolist() == table()[[1, 1, 2, 3]].tolist()


@pytest.mark.parametrize(
    ("view", "rows"), [(lambda b: b[:2], [0, 1]), (lambda b: b[1::2], [1, 3]), (lambda b: b[1], [1])]
)
def test_maths_through_a_view_reaches_a_ragged_whose_lengths_have_changed(view, rows):
    b, expected = table(), table()
    head = view(b)
    b[2] = expected[2] = ROW
    head *= 10
    expected[rows] = expected[rows] * 10
    assert b == expected and b["x"][1] == 10


def test_values_written_as_a_bare_tensor_show_in_a_strided_view_and_back():
    b = table()
    odd = b[1::2]
    b["r"].values.add_(1)
    assert odd["r"].tolist() == [[2, 2], [4]]
    odd["r"].values.zero_()
    assert odd[0]["r"].tolist() == [0, 0] and b["r"].tolist() == [[1], [0, 0], [3], [0]]


def test_a_strided_view_keeps_its_graph_when_it_is_read_again_without_grad():
    weight = torch.ones((), requires_grad=True)
    b = BatchedDict(r=Ragged([[1.0], [2.0], [3.0]])) * weight
    even = b[::2]
    b[1] = {"r": [0.0, 0.0]}
    with torch.no_grad():
        assert even["r"].tolist() == [[1], [3]]
    even["r"].values.sum().backward()
    assert weight.grad == 4


def test_a_row_of_a_ragged_takes_values_but_no_new_lengths():
    docs = Ragged([[[1], [2]], [[3]]])
    docs[0][1] = [9]
    assert docs.tolist() == [[[1], [9]], [[3]]]
    with pytest.raises(ValueError, match=r"must keep its lengths.*r\[i\] = row"):
        docs[0][1] = [8, 8]
    docs[1:][0] = [[], [7, 7]]
    assert docs.tolist() == [[[1], [9]], [[], [7, 7]]]


@pytest.mark.parametrize("row", [lambda b: b[0], lambda b: b[0].detach()])
def test_a_single_row_rebuilt_from_its_items_cannot_tear_its_source(row):
    b = table().exclude("r")
    assert_refused(b, ValueError, r"'id'.*b\[i\] = row", lambda: BatchedDict(**row(b)).copy_({"x": 9, "id": "z"}))


def test_a_key_that_is_replaced_in_a_single_row_stays_replaced():
    b = table()
    row = b[0]
    row["id"] = "mine"
    b[0] = ROW
    assert row.tolist() == ROW | {"id": "mine"}


def test_rows_cannot_change_a_batch_size_that_another_container_has():
    b = BatchedDict(r=Ragged([[[1], [2]], [[3], [4]]]))
    grid = BatchedDict(b, [2, 2])
    b[0] = {"r": [[5, 5], []]}
    assert grid["r"].tolist() == [[[5, 5], []], [[3], [4]]]
    assert_refused(b, ValueError, "'r'.*batch size", lambda: b.__setitem__(0, {"r": [[1]]}))
    del grid
    b[0] = {"r": [[1]]}
    assert b["r"].tolist() == [[[1]], [[3], [4]]]


def test_an_expanded_ragged_refuses_writes():
    b = table().select("r")
    for write in lambda v: v.add_(1), lambda v: v.__setitem__((..., 0), {"r": [[5], [6]]}):
        assert_refused(b, ValueError, "expanded", lambda write=write: write(b.expand(2, 4)))


@pytest.mark.parametrize("row", [[5.0], [5.0, 6.0]], ids=["same length", "longer"])
def test_a_row_written_in_inference_mode_can_join_autograd(row):
    b, weight = BatchedDict(r=Ragged([[1.0], [2.0]])), torch.ones((), requires_grad=True)
    with torch.inference_mode():
        b[0] = {"r": row}
    (b[[0, 1]]["r"].values * weight).sum().backward()
    (b["r"].values * weight).sum().backward()
    assert weight.grad == 2 * (sum(row) + 2)


@pytest.mark.parametrize("row", [[5.0], [5.0, 6.0]], ids=["same length", "longer"])
def test_values_that_require_grad_are_written_as_a_parameter_is(row):
    b = BatchedDict(r=Ragged([[1.0], [2.0]])).requires_grad_()
    assert_refused(b, ValueError, "autograd", lambda: b.__setitem__(0, {"r": row}))
    with torch.no_grad():
        b[0] = {"r": row}
    assert b["r"].tolist() == [row, [2]] and b["r"].values.is_leaf and b["r"].values.requires_grad


def test_views_need_no_garbage_collector_and_do_not_pile_up():
    b = table().view(2, 2)
    gc.disable()
    try:
        views = [b[0], b[:, 0], b[0, 1], b.flatten()]
        references = [weakref.ref(view) for view in views] + [weakref.ref(views[1]["id"])]
        del views
        assert [reference() for reference in references] == [None] * 5
    finally:
        gc.enable()


def test_threads_write_and_read_their_own_rows():
    def row_of(tag):
        return {"x": tag, "id": str(tag), "r": [tag] * (tag % 4)}

    b, failures = kb.collate([row_of(tag) for tag in range(8)], ragged=["r"]), []

    def work(rows):
        rng, view = random.Random(rows[0]), b[rows[0] :: 4]
        for _ in range(150):
            at, tag = rng.randrange(2), rng.randrange(1, 250) * 4 + rng.randrange(4)
            b[rows[at]] = row_of(tag)
            view[at].add_(4)
            expected = row_of(tag + 4) | {"id": str(tag)}
            found = [b[rows[at]].tolist(), b[rows].tolist()[at], view.tolist()[at], b.clone().tolist()[rows[at]]]
            failures.extend(row for row in found if row != expected)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [[n, n + 4] for n in range(3)]))
    finally:
        sys.setswitchinterval(interval)
    assert not failures and b[3::4].tolist() == [row_of(3), row_of(7)]


SHARED = {
    "itself": lambda b: b.share_memory_(),
    "a view": lambda b: b.share_memory_()[:2],
    "through a view": lambda b: (b[:2].share_memory_(), b)[1],
    "with later leaves": lambda b: b.select("x").share_memory_() | table().exclude("x"),
    "received": lambda b: pickle.loads(ForkingPickler.dumps(b.share_memory_())),
}


@pytest.mark.parametrize(
    "row", [{"x": 9, "id": "z", "r": [0]}, {"x": 9, "id": "a", "r": [9, 9]}], ids=["item", "length"]
)
@pytest.mark.parametrize("way", SHARED)
def test_what_other_processes_would_not_see_is_refused(way, row):
    b = SHARED[way](table())
    assert_refused(b, ValueError, r"clone\(\).*kb\.Buffer", lambda: b.__setitem__(0, row))
    other = b.clone()
    other[0] = row
    assert other[0].tolist() == row


def test_a_forked_process_writes_a_whole_row():
    b, row = table().share_memory_(), {"x": 9, "id": "b", "r": [8, 9]}
    odd = b[1::2]
    process = multiprocessing.get_context("fork").Process(target=b.__setitem__, args=(1, row))
    process.start()
    process.join(60)
    assert b[1].tolist() == odd.tolist()[0] == row
    with pytest.raises(ValueError, match=r"kb\.Buffer"):
        b["id"][0] = "z"


@pytest.mark.parametrize("width", [1, 100_000])
def test_a_batch_from_a_worker_is_nobody_elses(width):
    samples = [{"x": torch.zeros(width), "id": name} for name in "ab"]
    (batch,) = DataLoader(samples, 2, num_workers=1, collate_fn=kb.collate, multiprocessing_context="fork")
    batch[0] = {"x": torch.ones(width), "id": "y"}
    pickle.loads(ForkingPickler.dumps(batch))[0] = {"x": torch.zeros(width), "id": "z"}
    assert batch["x"][0].all() and batch["id"] == ["y", "b"]


def test_sources_and_indices_inside_a_ragged_are_read_first():
    b = BatchedDict(last=torch.zeros(2), r=Ragged([[1.0, 2.0], [3.0]]))
    b[0] = {"last": b["r"][0][-1], "r": [8, 9]}
    assert b[0].tolist() == {"last": 2, "r": [8, 9]}
    b = BatchedDict(x=[0, 1, 2], to=Ragged([[0], [2], [0]]))
    b[b["to"][0]] = BatchedDict(x=[9], to=Ragged([[2]]))
    assert b == {"x": [9, 1, 2], "to": Ragged([[2], [2], [0]])}


@pytest.mark.parametrize("view", [lambda b: b[:2], lambda b: b[::2]])
def test_a_view_of_shared_memory_is_one_in_another_process(view):
    b = table().share_memory_()
    received = pickle.loads(ForkingPickler.dumps(view(b)))
    received *= 10
    b[0] = {"x": 5, "id": "a", "r": [5]}
    assert received == view(b) and view(b)[1].tolist() == (view(table())[1] * 10).tolist()


@pytest.mark.parametrize(
    "alias",
    [
        lambda b: tree_map(torch.detach, b),
        lambda b: b.apply(lambda leaf: leaf.with_values(leaf.values) if isinstance(leaf, Ragged) else leaf),
    ],
)
@pytest.mark.parametrize("view", [lambda b: b, lambda b: b[::2]])
def test_a_ragged_rebuilt_on_the_same_memory_is_shared(view, alias):
    b = table()
    other = alias(view(b))
    other[0] = ROW
    b[2] = ROW
    assert b[0].tolist() == ROW and other == view(b)


def test_a_tree_map_in_place_reaches_a_strided_view():
    b = BatchedDict(r=Ragged([[1.0], [2.0], [3.0]]))
    tree_map(lambda t: t.mul_(10) if t.is_floating_point() else t, b[::2])
    assert b["r"].tolist() == [[10], [2], [30]]


def test_bare_writes_to_a_copy_and_to_its_source_are_not_mixed():
    b = table()
    even = b[::2]
    even["r"].values[0] = 100
    b["r"][2][0] = 77
    with pytest.raises(ValueError, match="both they and their source"):
        even.tolist()
    assert even["r"].tolist() == [[0], [77]] and b["r"][2] == 77


@pytest.mark.parametrize("shared", [False, True])
def test_the_values_of_a_strided_view_can_be_trained(shared):
    b = BatchedDict(x=[0.0, 1, 2], r=Ragged([[0.0], [1.0], [2.0]]))
    view = (b.share_memory_() if shared else b)[::2].detach().requires_grad_()
    optimiser = torch.optim.SGD([view["x"], view["r"].values], 1)
    for _ in range(3):
        optimiser.zero_grad()
        view.sum(reduce=True).backward()
        b[1] = {"x": 1, "r": [1]}
        assert view.grad["r"].tolist() == [[1], [1]]
        optimiser.step()
        assert view["r"].values.equal(view["x"])
    assert b["r"].values.tolist() == b["x"].tolist() == [-3, 1, -1]


@pytest.mark.parametrize("key", ["id", "r"])
@pytest.mark.parametrize(
    "write",
    [
        lambda b, row: b[:2].__setitem__(0, row),
        lambda b, row: b[::2].__setitem__(0, row),
        lambda b, row: b[0].copy_(row),
    ],
)
def test_views_of_one_leaf_under_two_keys_cannot_take_different_rows(write, key):
    b = table()
    b["twin"] = b[key]
    assert_refused(b, ValueError, "same leaf", lambda: write(b, ROW | {"twin": {"id": "y", "r": [7]}[key]}))
    write(b, ROW | {"twin": ROW[key]})
    assert b[0].tolist() == ROW | {"twin": ROW[key]}


def test_strided_views_of_one_ragged_under_two_keys_change_once():
    b = BatchedDict.fromkeys("pq", Ragged([[1], [2], [3]]))
    other = BatchedDict(p=Ragged([[1], [1]]), q=Ragged([[2], [2]]))
    assert_refused(b, ValueError, "same leaf", lambda: b[::2].add_(other))
    b[::2].mul_(10)
    assert b["p"].tolist() == [[10], [2], [30]]


def test_a_row_that_gains_a_batch_dimension_still_shares_its_lists():
    b = BatchedDict(x=torch.zeros(2, 2), id=[["a", "b"], ["c", "d"]])
    b[0].with_batch_dims(1)[0] = {"x": 1, "id": "z"}
    assert b[0].tolist() == {"x": [1, 0], "id": ["z", "b"]}


def test_a_detached_row_takes_an_item_of_another_kind():
    b = BatchedDict(x=[0, 1], image=kb.Column([torch.ones(2), None]))
    row = b[0].apply(torch.detach)
    b[0] = {"x": 9, "image": None}
    assert row == b[0] == {"x": 9, "image": None}


@pytest.mark.parametrize("rows", [1, 2])
def test_a_row_that_was_rebuilt_from_its_items_takes_no_new_string(rows):
    b = BatchedDict(id=["a"] * rows, x=[1] * rows)
    row = BatchedDict(**b[0])
    assert_refused(b, ValueError, "only a part of the row", lambda: row.copy_({"id": "b", "x": 2}))
