"""Operations along a `Ragged`'s own dims under inductor, whose kernels differ for a single row."""

import pytest
import torch

import keyedbatch as kb


def step(r, weights):
    joined = torch.cat([r, r.flip(1)], 1) * weights[:, None]
    return joined.softmax(1).cumsum(1).sum(1) + joined.amax(1) + joined.logsumexp(1) + joined.mean() + joined[:, -1]


@pytest.mark.parametrize("lengths", [[40], [3, 1, 36]])
def test_values_and_gradients_agree_with_eager(lengths):
    torch.compiler.reset()
    leaves = [torch.randn(n, requires_grad=True) for n in (40, len(lengths))]
    results = []
    for fn in torch.compile(step, fullgraph=True), step:
        result = fn(kb.Ragged.from_lengths(leaves[0], lengths), leaves[1])
        results.append((result, torch.autograd.grad(result.square().sum(), leaves)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
