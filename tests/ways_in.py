"""Every way in, and checks that take one kind of value through them all. `make` turns plain data into that kind."""

import torch

import keyedbatch as kb
from keyedbatch import BatchedDict, Column, Ragged

ORDER = [2, 0, 1]


def assigned(value):
    b = BatchedDict(batch_size=[3])
    b["v"] = value
    return b


def updated(value):
    b = BatchedDict(batch_size=[3])
    b.update(v=value)
    return b


def inferred(value):
    return BatchedDict(x=torch.zeros(3), v=value).select("v")


def nested(value):
    return BatchedDict(x=torch.zeros(3), outer={"v": value})["outer"]


def stated(value):
    return BatchedDict({"v": value}, [3])


STORES = [inferred, nested, stated, assigned, updated]


def stored(value):
    """What each way makes of three rows, after they were shuffled."""
    return [store(value)[ORDER]["v"] for store in STORES]


def written(blank, value):
    b = BatchedDict(v=blank)
    b[:] = {"v": value}
    return b["v"]


def collated(*values, **options):
    return kb.collate([{"v": value} for value in values], **options)["v"]


def check_numbers(make):
    three, two = make([5, 6, 7]), make([8, 9])
    for leaf in stored(three):
        assert leaf.dtype is torch.int64 and leaf.tolist() == [7, 5, 6]
    assert BatchedDict(v=three).batch_size == (3,)
    assert written([0, 0, 0], three).tolist() == kb.pad(three).tolist() == [5, 6, 7]
    assert collated(two, two).tolist() == BatchedDict(v=[two, two], batch_dims=2)["v"].tolist() == [[8, 9]] * 2
    for other in two, [8, 9]:
        assert collated(three, other, pad=True).tolist() == kb.pad([three, other]).tolist() == [[5, 6, 7], [8, 9, 0]]
        assert collated(other, three, ragged=["v"]) == Ragged([other, three]) == Ragged([[8, 9], [5, 6, 7]])


def check_texts(make):
    three = make(["a", "b", "c"])
    for leaf in stored(three):
        assert type(leaf) is Column and leaf == ["c", "a", "b"]
    assert written(["", "", ""], three) == ["a", "b", "c"]
    assert collated(three, three, batch_dims=2) == [["a", "b", "c"]] * 2
    assert list(map(list, collated(three, make(["d"]), pad=True))) == [["a", "b", "c"], ["d"]]


def check_uneven(make):
    rows = [[1], [2, 3], [4, 5, 6]]
    for leaf in stored(make(rows)):
        assert isinstance(leaf, Ragged) and leaf.tolist() == [rows[row] for row in ORDER]
    assert written(Ragged([[0]] * 3), make(rows)) == Ragged(make(rows)) == Ragged(rows)
    assert kb.pad(make(rows)).tolist() == [[1, 0, 0], [2, 3, 0], [4, 5, 6]]
    # Equal lengths do not make it a tensor.
    assert BatchedDict(v=make([[1], [2]]))["v"] == Ragged([[1], [2]])
    assert collated(make([[1]]), make([[2]])) == Ragged([[[1]], [[2]]])


def check_record(make):
    record = make(a=torch.tensor([5, 6, 7]), s=["a", "b", "c"])
    for child in stored(record):
        assert isinstance(child, BatchedDict) and child == {"a": [7, 5, 6], "s": ["c", "a", "b"]}
    expected = BatchedDict(a=[5, 6, 7], s=["a", "b", "c"])
    assert BatchedDict(record) == expected
    assert collated(record, record, batch_dims=2) == torch.stack([expected] * 2)
    assert written({"a": [0] * 3, "s": [""] * 3}, record) == expected
