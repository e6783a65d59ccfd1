"""`collate` keeps what belongs together in line, whatever the order of the samples."""

import collections
import traceback

import numpy as np
import pytest
import torch
from torch import tensor

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged


@pytest.mark.parametrize("other", [list, lambda items: [1] * len(items), lambda items: Ragged([[1]] * len(items))])
def test_batch_dimensions_have_one_side(other):
    samples = [BatchedDict(r=[1.0, 2.0], s=other("ab")), BatchedDict(r=[3.0], s=other("c"))]
    with pytest.raises(ValueError, match="'r' is padded on the left and key 's' on the right"):
        kb.collate(samples, pad=True, batch_dims=2, side={"r": "left"})
    last = kb.collate(samples, pad=True, batch_dims=2, side="left")[1, 1:]
    assert last.tolist() == samples[1].tolist()


@pytest.mark.parametrize(
    "samples",
    [[{"r": [1.0, 2.0, 3.0], "s": ["a", "b"]}] * 2, [{"r": [1.0, 2.0], "s": ["a"]}, {"r": [1.0], "s": ["b", "c"]}]],
)
def test_a_column_is_as_long_as_the_tensors(samples):
    with pytest.raises(ValueError, match=r"key 's': sample 0 has length \d here, but \d under 'r'"):
        kb.collate(samples, pad={"r": 0}, batch_dims=2)


@pytest.mark.parametrize("order", [list, reversed])
def test_tensors_among_numbers_are_seen_in_any_order(order):
    def collate(*values, **options):
        return kb.collate([{"v": value} for value in order(values)], **options)["v"]

    g = tensor(2.0, requires_grad=True)
    assert torch.autograd.grad(collate(1.0, g, dtypes={"v": torch.float64}).sum(), g)[0] == 1
    assert torch.autograd.grad(kb.pad([list(order([1.0, g]))], dtype=torch.float32).sum(), g)[0] == 1
    assert collate(list(order([0, tensor(2, device="meta")]))).is_meta
    with pytest.raises(ValueError, match="mixed depths"):
        collate([1, 2], [tensor([3]), tensor([4])])
    with pytest.raises(ValueError, match="mixed depths"):
        BatchedDict(v=list(order([1, tensor([3])])))
    with pytest.raises(ValueError, match="real part"):
        collate(1.0, np.complex64(3 + 1j), dtypes={"v": torch.float64})
    with pytest.raises(ValueError, match="would round 1700000001"):
        collate(tensor([1700000001]), [0.5])
    assert sorted(collate(200, np.uint8(200)).tolist()) == [200, 200]


def test_namedtuples_have_the_same_fields():
    xy, yx = collections.namedtuple("A", "x y"), collections.namedtuple("B", "y x")
    for samples in [xy(1, 2), yx(2, 1)], [(xy(1, 2), 0), (yx(2, 1), 1)]:
        with pytest.raises(ValueError, match=r"sample 1 has \('y', 'x'\)"):
            kb.collate(samples)


def test_pad_does_not_pass_over_lists_of_records_unused():
    pairs = [[{"ids": [1]}, {"ids": [2, 3]}], [{"ids": [4, 5]}, {"ids": [6]}]]
    with pytest.raises(ValueError, match="put the records in a tuple"):
        kb.collate([(pair, 0) for pair in pairs], pad=True)
    (left, _), _ = kb.collate([(tuple(pair), 0) for pair in pairs], pad=True)
    assert left["ids"].tolist() == [[1, 0], [4, 5]]
    assert kb.collate([([1], pair) for pair in pairs], pad=True)[1] == pairs


def test_a_tuple_outside_a_key_stays_a_tuple_under_pad():
    samples = [((tensor([1]), tensor([2, 3])), 0), ((tensor([4, 5]), tensor([6])), 1)]
    (left, right), _ = kb.collate(samples, pad=True)
    assert (left.tolist(), right.tolist()) == ([[1, 0], [4, 5]], [[2, 3], [6, 0]])


@pytest.mark.parametrize("defaults", [{"t": 0}, {"t": (tensor(0), 0)}, {("t", "0"): 0, ("t", "1"): 0}])
def test_defaults_fill_in_for_a_tuple(defaults):
    b = kb.collate([{"t": (tensor(1), 2)}, {"t": None}], defaults=defaults)
    assert b == {"t": {"0": [1, 0], "1": [2, 0]}}


@pytest.mark.parametrize(
    "call", [lambda: kb.pad([["a"]]), lambda: Ragged([["a"]]), lambda: kb.collate([{"x": ["a"]}], pad={"x": 0})]
)
def test_objects_among_numbers_raise_a_plain_error(call):
    with pytest.raises(ValueError, match="expected a number") as caught:
        call()
    assert "NotNumbersError:" not in "".join(traceback.format_exception(caught.value))
