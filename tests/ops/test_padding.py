"""`padded`, `pad_runs` and `windows`, against loops over rows."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged


def steps(episodes):
    """A row for each item of `episodes`, with every kind of leaf."""
    n = len(episodes)
    return BatchedDict(
        t=torch.arange(n),
        episode=tensor(episodes, dtype=torch.long),
        name=kb.Column([f"e{episode}" for episode in episodes]),
        next={"x": torch.randn(n, 2), "ids": torch.arange(n).to(torch.uint16)},
        r=Ragged.from_lengths(torch.arange(sum(t % 3 for t in range(n))), [t % 3 for t in range(n)]),
        task="sort",
        batch_size=[n],
        names=["time"],
    )


def text():
    return BatchedDict(
        ids=Ragged([[5, 6, 7], [8]]), out={"labels": Ragged([[1], [0, 1]]), "w": Ragged([[0.5], []])}, id=["a", "b"]
    )


def test_padded_pads_every_ragged_leaf_and_shares_the_others():
    b = text()
    padded = b.padded()
    assert padded.to_dict()["ids"].tolist() == [[5, 6, 7], [8, 0, 0]] and padded["out", "w"].tolist() == [[0.5], [0]]
    assert padded["id"] is b["id"] and b == text()
    assert b.padded(True) == padded


def test_padded_takes_options_by_key_and_subtree():
    options = {"masks": {"ids": "mask", "out": "real"}, "side": {"ids": "left"}, "multiple_of": {"out": 3}}
    padded = text().padded({...: 0, ("out", "labels"): -100}, **options)
    assert padded.tolist()[1] == {
        "ids": [0, 0, 8],
        "out": {"labels": [0, 1, -100], "w": [0, 0, 0]},
        "id": "b",
        "mask": [False, False, True],
        "real": {"labels": [True, True, False], "w": [False] * 3},
    }


def test_padded_agrees_with_collate():
    options = {"masks": {"ids": "mask"}, "side": "left", "multiple_of": 4}
    assert text().exclude("out").padded({"ids": -1}, **options) == kb.collate(
        text().exclude("out").tolist(), pad={"ids": -1}, **options
    )


def test_a_leaf_that_pad_does_not_reach_stays_ragged():
    assert text().padded({"ids": 0})["out"] == text()["out"]


def test_padded_keeps_batch_dimensions_and_passes_gradients():
    values = torch.ones(3, requires_grad=True)
    b = BatchedDict(r=Ragged.from_lengths(values, [[2, 0], [0, 1]]), batch_dims=2, names=["a", "b"]).padded()
    (b["r"] * tensor([1, 2])).sum().backward()
    assert (b.batch_size, b.names, values.grad.tolist()) == ((2, 2), ["a", "b"], [1, 2, 1])


@given(st.lists(st.integers(0, 4), max_size=4))
def test_pad_runs_puts_each_run_before_blank_rows(lengths):
    b = steps([run for run, length in enumerate(lengths) for _ in range(length)])
    padded, mask = b.pad_runs(lengths)
    width, (blank,) = max(lengths, default=0), b.new_zeros(1).tolist()
    assert (padded.batch_size, padded.names) == ((len(lengths), width), [None, "time"])
    assert mask.tolist() == [[step < length for step in range(width)] for length in lengths]
    assert padded[mask].tolist() == b.tolist() and padded[mask] == b
    assert padded[~mask].tolist() == [blank] * int((~mask).sum())


def test_pad_runs_keeps_further_batch_dimensions_and_passes_gradients():
    b = steps([0] * 6).view(3, 2)
    b["w"] = torch.ones(3, 2, requires_grad=True)
    padded, mask = b.pad_runs(tensor([1, 2]))
    assert (padded.batch_size, mask.shape, padded[mask] == b) == ((2, 2, 2), (2, 2), True)
    (padded["w"] * torch.arange(4).view(2, 2, 1)).sum().backward()
    assert b["w"].grad.tolist() == [[0, 0], [2, 2], [3, 3]]


def window(labels, anchor, offsets):
    """The rows and the mask of one window."""
    anchor %= len(labels)
    good = [0 <= anchor + n < len(labels) and labels[anchor + n] == labels[anchor] for n in offsets]
    kept = [n for n, ok in zip(offsets, good) if ok]
    nearest = [max(k for k in kept if k <= n) if n >= 0 else min(k for k in kept if k >= n) for n in offsets]
    return [anchor + n for n in nearest], good


EPISODES = st.lists(st.integers(0, 2), min_size=1, max_size=8)
OFFSETS = st.sets(st.integers(-4, 4)).map(lambda offsets: sorted(offsets | {0}))


@given(st.data(), EPISODES, OFFSETS, st.sampled_from([None, "episode", "name"]))
def test_windows_match_a_loop(data, episodes, offsets, within):
    b, anchors = steps(episodes), data.draw(st.lists(st.integers(-len(episodes), len(episodes) - 1), max_size=3))
    found, mask = b.windows(anchors, offsets, within=within)
    expected = [window(episodes if within else [0] * len(episodes), anchor, offsets) for anchor in anchors]
    assert found.batch_size == mask.shape == (len(anchors), len(offsets))
    assert mask.tolist() == [good for _, good in expected]
    assert found.tolist() == [b[rows].tolist() for rows, _ in expected]


@given(EPISODES, OFFSETS, st.sampled_from(["episode", "name"]))
def test_each_environment_has_its_own_windows(episodes, offsets, within):
    envs = [steps(episodes), steps(sorted(episodes))]
    b = torch.stack(envs, 1)
    b.names = ["time", "env"]
    found, mask = b.windows([0, -1], offsets, within=within)
    assert found.names == [None, None, "env"]
    for number, env in enumerate(envs):
        alone, good = env.windows([0, -1], offsets, within=within)
        assert (found[:, :, number].tolist(), mask[:, :, number].tolist()) == (alone.tolist(), good.tolist())


@pytest.mark.parametrize(("anchors", "shape"), [(1, (2,)), (np.array([[1], [0]]), (2, 1, 2)), (tensor([1]), (1, 2))])
def test_anchors_have_any_shape_and_windows_are_copies(anchors, shape):
    b = steps([0, 0, 0])
    found, mask = b.windows(anchors, tensor([0, 1]))
    found.select("t", "r").zero_()
    assert found.batch_size == mask.shape == shape and b.select("t", "r") == steps([0, 0, 0]).select("t", "r")


def test_within_compares_all_features_and_an_anchor_is_always_good():
    b = BatchedDict(key=tensor([[0, 1], [0, 1], [0, 2], [0, math.nan]]))
    assert b.windows([0, 3], range(3), within="key")[1].tolist() == [[True, True, False], [True, False, False]]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: text().padded(0.5), ValueError, "'ids'.*cannot hold"),
        (lambda: text().padded({"idz": 0}), KeyError, "'idz'"),
        (lambda: text().padded({"ids": 0}, masks={"out": "mask"}), ValueError, "'labels'.*a value in pad"),
        (lambda: text().padded(masks={"ids": "id"}), ValueError, "'id'.*taken"),
        (lambda: text().padded(masks="mask"), ValueError, "masks="),
        (lambda: text().padded(side="up"), ValueError, "'up'"),
        (lambda: text().padded(max_elements=5), ValueError, "'ids'.*max_elements"),
        (lambda: text().pad_runs([1]), ValueError, "sum to .* 2"),
        (lambda: text().pad_runs([3, -1]), ValueError, "negative"),
        (lambda: text().pad_runs([0.5, 1.5]), ValueError, "integers"),
        (lambda: text().pad_runs([True, True]), ValueError, "integers"),
        (lambda: text()[0].pad_runs([1]), IndexError, "batch dimension"),
        (lambda: text().windows([2], [0]), IndexError, "anchor 2 is out of range for 2 rows"),
        (lambda: text().windows([-3], [0]), IndexError, "anchor -3"),
        (lambda: text().windows([True, False], [0]), IndexError, "mask"),
        (lambda: text().windows([0], [1, 2]), ValueError, "include 0"),
        (lambda: text().windows([0], [1, 0]), ValueError, "ascend"),
        (lambda: text().windows([0], 3), ValueError, "range"),
        (lambda: text().windows([0], [0], within="ids"), ValueError, "'ids'.*tensor or a column"),
        (lambda: text().windows([0], [0], within="episode"), KeyError, "'episode'"),
    ],
)
def test_errors(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_padding_to_a_length():
    samples = [{"a": [1, 2], "b": [3], "n": 5}, {"a": [4], "b": [], "n": 6}]
    b = kb.collate(samples, ragged=["a", "b"])
    for length, widths in (4, (4, 4)), ({"b": 3}, (2, 3)), ({...: 2, "a": 5}, (5, 2)):
        padded = b.padded(masks={"a": "mask"}, length=length)
        assert (padded["a"].shape[1], padded["b"].shape[1]) == widths and padded["mask"].shape[1] == widths[0]
        assert padded == kb.collate(samples, pad=True, masks={"a": "mask"}, length=length)
    for too_short in lambda: b.padded(length=1), lambda: kb.collate(samples, pad=True, length=1):
        with pytest.raises(ValueError, match=r"key 'a'.*below the longest"):
            too_short()


def test_padding_runs_to_a_length():
    b = BatchedDict(x=[1, 2, 3], id=list("abc"), r=Ragged([[1], [], [2, 3]]))
    padded, mask = b.pad_runs([2, 1], length=3)
    assert padded["x"].tolist() == [[1, 2, 0], [3, 0, 0]] and padded[mask] == b
    for length, match in (1, "below the longest"), (-1, "negative"):
        with pytest.raises(ValueError, match=match):
            b.pad_runs([2, 1], length=length)
