"""Uneven data, columns and buffers give on a device what they give on the CPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged
from tests.devices.simdevice import SIM
from tests.ops.test_padding import steps
from tests.ragged.test_along import raggeds


def assert_alike(found, expected):
    if isinstance(expected, tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_alike(ours, theirs)
    elif isinstance(expected, Ragged):
        assert_alike((found.values, *found.lengths), (expected.values, *expected.lengths))
    elif isinstance(expected, BatchedDict):
        assert found.device == SIM
        kb.assert_close(found.cpu(), expected)
    else:
        assert found.device == SIM
        torch.testing.assert_close(found.cpu(), expected)


def last(r):
    return r.ndim - 1


def at(r, item):
    return (*[slice(None)] * last(r), item)


def assigned(r, index, value):
    result = r.detach().clone()
    result[index] = value
    return result


ALONG = {
    "row": lambda r: r[0],
    "rows": lambda r: r[[0, 0, -1]],
    "strided rows": lambda r: r[::2].clone(),
    "cut": lambda r: r[at(r, slice(1, -1))],
    "step": lambda r: r[at(r, slice(None, None, 2))],
    "flip": lambda r: r.flip(last(r)),
    "flip rows": lambda r: r.flip(0),
    "join": lambda r: torch.cat([r, r * 2], last(r)),
    "join rows": lambda r: torch.cat([r, r * 2]),
    "stack": lambda r: torch.stack([r, r * 2], 1),
    "sum": lambda r: r.sum(last(r)),
    "mean": lambda r: r.mean(last(r)).nan_to_num(),
    "centre": lambda r: r - r.mean(last(r), keepdim=True),
    "any": lambda r: (r > 0).any(last(r)),
    "logsumexp": lambda r: r.logsumexp(last(r)),
    "cumsum": lambda r: r.cumsum(last(r)),
    "softmax": lambda r: r.softmax(last(r)),
    "where": lambda r: r.where(r > 0, 0),
    "positions": lambda r: r.positions(),
    "row_ids": lambda r: r.row_ids(),
    "padded": lambda r: (r.padded(), r.mask(), r.padded(side="left")),
    "with_padded": lambda r: r.with_padded(r.padded() + 1),
    "fill": lambda r: assigned(r, at(r, slice(1, None)), 7),
    "write rows": lambda r: assigned(r, [0], r.detach()[[-1]].to("cpu")),
    "write a slice": lambda r: assigned(r, slice(0, 1), r.detach()[-1:]),
}


@pytest.mark.parametrize("name", ALONG)
@settings(max_examples=15)
@given(raggeds())
def test_along_a_ragged(name, r):
    assert_alike(ALONG[name](r.to(SIM)), ALONG[name](r))


EPISODES = {
    "pad_runs": lambda b, n: b.pad_runs([n // 2, 0, n - n // 2]),
    "windows": lambda b, n: b.windows([0, n - 1], range(-1, 3), within="episode"),
    "windows within a column": lambda b, n: b.windows([0, n - 1], range(-1, 3), within="name"),
    "windows of environments": lambda b, n: torch.stack([b, b], 1).windows([0], range(2), within="episode"),
    "padded": lambda b, n: b.padded(masks={"r": "mask"}),
    "scatter": lambda b, n: b.exclude("next").scatter(0, torch.tensor([0]), b.exclude("next")[-1:]),
    "where": lambda b, n: torch.where(torch.arange(n) % 2 == 0, b, b.flip(0)),
    "collate": lambda b, n: kb.collate(list(b.rows()), ragged=["r"]),
}


@pytest.mark.parametrize("name", EPISODES)
@settings(max_examples=15)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=8).map(sorted))
def test_episodes(name, episodes):
    b = steps(episodes)
    assert_alike(EPISODES[name](b.to(SIM), len(episodes)), EPISODES[name](b, len(episodes)))


@given(st.lists(st.integers(0, 2), min_size=2, max_size=8).map(sorted), st.integers(3, 10))
def test_a_buffer(episodes, capacity):
    b, results = steps(episodes), []
    for device in SIM, "cpu":
        buffer = kb.Buffer(capacity, device=device)
        buffer.extend(b.to(device))
        buffer.append(b[0])
        buffer[[0]] = {"t": torch.tensor([9])}
        sample = buffer.sample(4, generator=torch.Generator().manual_seed(0))
        results.append((buffer[:], sample, buffer.windows([0, -1], range(2), within="episode")))
    assert_alike(*results)
