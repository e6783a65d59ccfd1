"""Operations along a `Ragged`'s own dims, compiled, against eager code."""

import pytest
import torch

from tests.interop.test_compile import (
    assert_agree,
    assert_gradients_agree,
    assert_same,
    compiled,
    flat,
    function,
    inputs,
    lines,
    ragged,
)

# `b.r` has dims [row, *, 2] and no empty row. `b.d` has [row, *, *], with empty runs.
FIXED_SIZE = """
    b.r[:, 0], b.r[:, -1, 1], b.r[..., :1], b.r.flip(1), b.d.flip(0, 1, 2)
    torch.cat([b.r, b.r * 2, b.x[:, None]], 1), torch.cat([b.r, b.r], -1), torch.stack([b.r, b.r], -1)
    torch.cat([b.d, b.d], 1), kb.cat([b.d, w[:, None, None]], -1)
    b.r * w[:, None, None], w[:, None, None] - b.d, b.d - b.d.amax(-1, keepdim=True)
    torch.where(b.d > 0, b.d, 0.5), b.r.masked_fill((b.r > 0) & (b.r < 1), 0), b.r.long()
    b.r.sum(1), torch.mean(b.d, (1, 2)), b.d.amin(-1), b.r.amax((1, 2)), b.r.sum(-1), b.d.mean(), b.r.logsumexp(1)
    b.r.argmax(1), (b.d > 0).any(2), torch.all(b.d > 0, 2), b.d.positions(), b.d.positions(1), b.d.row_ids(), w * 2
    b.d.cumsum(2), b.r.long().cumsum(1), F.softmax(b.r, 1), b.d.log_softmax(-1)
    b.r.padded(length=5), b.d.padded(length=(3, 3), multiple_of=2), b.r.mask(length=4)
"""
SIZE_FROM_DATA = """
    b.r[:, :2], b.r[:, -2:], b.d[:, 1:], b.d[:, 0], b.r[:, ::2], b.r[i, 1:], b.d[b.d > 0]
    b.r.narrow(1, 0, (w > 0).long()), Ragged.from_padded(b.x, b.x > 0), b.r.padded(multiple_of=2)
    b.padded(masks={"r": "mask"})
    b.pad_runs(torch.tensor([1, 3])), b.windows(i, range(-1, 2), within="x")
"""
WRITES = """
    r = b.r; r[:, -1] = 0
    r = b.r; r[1:, :2] = 7
    r = b.r; r *= w[:, None, None]
    m = alias = b.r > 0; t = (w > 0)[:, None, None]; m &= t; return alias, m | t, t ^ m
    r = b.r; r[..., 0] = w[:, None]
"""


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("source", lines(FIXED_SIZE))
def test_what_has_a_fixed_size_is_one_graph(source):
    f = function(source)
    assert_gradients_agree(f, compiled(f), ragged)


def test_windows_of_tensors_are_one_graph():
    f = function("b.windows(i, range(-1, 2), within=('n', 'y'))")
    assert_gradients_agree(f, compiled(f), flat)


def test_one_graph_serves_other_lengths():
    f = function("(torch.cat([b.r, b.r], 1) * w[:, None, None]).softmax(1).sum(1), b.r[:, -1]")
    fast = compiled(f, "eager", dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for n in 5, 7, 10:
            assert_agree(f, fast, ragged, n)


def test_a_cut_can_be_scanned_and_reduced_in_the_same_graph():
    f = function("b.r[:, 1:].cumsum(1), b.r[:, 1:].mean(), b.r[:, 9:].amax()")
    assert_agree(f, compiled(f, "eager"), ragged)


@pytest.mark.parametrize("source", lines(SIZE_FROM_DATA) + lines(WRITES))
def test_the_rest_is_right_with_graph_breaks(source):
    f = function(source)
    assert_agree(f, compiled(f, "eager", fullgraph=False), ragged)


@pytest.mark.parametrize("source", ["b.r[:, 1]", "b.d.argmax(2)", "b.r.padded(length=2)", "r = b.r; r[:, 1] = 0"])
def test_a_short_row_is_refused_when_the_graph_runs(source):
    args = inputs(ragged)
    with pytest.raises(RuntimeError, match=r"out of range|empty run|below the longest"):
        compiled(function(source))(*args)
    assert_same(args, inputs(ragged))
