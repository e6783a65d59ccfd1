"""The default backend of `torch.compile`, which generates and builds C++."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.interop.test_compile import (
    assert_agree,
    assert_gradients_agree,
    cases,
    compiled,
    flat,
    function,
    inputs,
    ragged,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("make", "source"),
    cases(
        grid="""
            b[i], b[w > 0], b.gather(1, i[None]), b.scatter(1, i[None], b), torch.where(w > 0, b, b * 2), b.mean("b")
            b += w; b[1:] = b[:-1]; b[i] = b[:3] * 2; b[w > 0] = 0; b["n", "z"] = w * 2; return b.transpose(0, 1)
        """,
        flat="""
            b[1:] = b[:-1]
            b[:-1] = b[1:] * 2
            b[i] = b[:3]
            b[torch.arange(4).flip(0)] = b
            b[0], b[1] = b[1], b[0]
            b.copy_(b.flip(0))
            b.copy_(b.roll(1, 0)); b += b.flip(0)
            b[1:] += b[:-1]
            b.copy_({"x": b["n", "y"][:, None].expand(-1, 2), "n": {"y": b.x[:, 0]}})
            torch.cat([b[2:], b[:2]], out=b)
        """,
        step="b.x += 1; return torch.stack([b, b]).bfloat16()",
        column="b[0] = b[1]; return torch.cat([b[1:], b * w])",
        ragged="""
            b[i], b[w > 0], torch.cat([b, b * w])
            b.d.padded(-1, side="left"), b.d.mask(dims=(0, 2)), b.r.with_padded(b.r.padded().cumsum(1))
            b[0] = b[1]; b *= w
            b[1:] = b[:-1]
        """,
    ),
)
def test_results_and_writes_equal_eager(make, source):
    f = function(source)
    assert_agree(f, compiled(f, "inductor"), make)


@pytest.mark.parametrize(
    ("make", "source"),
    cases(
        grid="""
            checkpoint(lambda c: torch.cat([c[i], c * w]).sin().sum(1), b, use_reentrant=False)
            c = b * w; c[w > 0] = 1; c *= b; c[1:] = c[:-1]; return c
        """,
        ragged='(b * w).r.pool("mean"), b.d.pool("max").pool("sum"), b.r.sin().padded()',
    ),
)
def test_training_at_ten_batch_sizes_takes_two_compilations(make, source):
    f, counter = function(source), CompileCounterWithBackend("inductor")
    fast = compiled(f, counter)
    for n in range(5, 15):
        assert_gradients_agree(f, fast, make, n)
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    ("make", "source"),
    [
        (flat, "b.gather(0, i + 2)"),
        (flat, "b.gather(0, i - 1)"),
        (flat, "b.index_select(0, i + 2)"),
        (flat, "b.scatter(0, i - 1, b)"),
        (ragged, "b.select('r')[i + 2]"),
        (ragged, "b.r + b.r[[1, 0, 2, 3]]"),
    ],
)
def test_checks_on_values_survive_in_the_kernel(make, source):
    f = function(source)
    for fn in f, compiled(f, "inductor"):
        with pytest.raises((IndexError, ValueError, RuntimeError)):
            fn(*inputs(make))
