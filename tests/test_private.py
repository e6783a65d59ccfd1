"""What the package assumes of torch's private APIs."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import default_collate

from keyedbatch import _private


def compiled(fn):
    torch.compiler.reset()
    return torch.compile(fn, fullgraph=True, backend="aot_eager")


def test_is_eager():
    def probe(t):
        return t * _private.is_eager()

    one = torch.ones(1)
    assert (probe(one), torch.vmap(probe)(one), compiled(probe)(one)) == (1, 0, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_jit_trace_is_not_eager():
    one = torch.ones(1)
    assert torch.jit.trace(lambda t: t * int(_private.is_eager()), one, check_trace=False)(one) == 0


def test_is_readable():
    one = torch.ones(1)
    assert _private.is_readable(one) and make_fx(lambda t: t * _private.is_readable(t))(one)(one) == 0


@pytest.mark.parametrize("strict", [False, True])
def test_a_real_tensor_is_not_readable_in_an_export(strict):
    real = torch.ones(1)

    class Probe(torch.nn.Module):
        def forward(self, t):
            return t * _private.is_readable(real)

    assert torch.export.export(Probe(), (torch.ones(1),), strict=strict).module()(torch.ones(1)) == 0


def test_is_unrecorded():
    one = torch.ones(1)
    assert _private.is_unrecorded() and make_fx(lambda t: t * _private.is_unrecorded())(one)(one) == 0


def test_in_forward_ad():
    with torch.autograd.forward_ad.dual_level():
        assert _private.in_forward_ad()
    assert not _private.in_forward_ad()


def test_require_is_checked_each_time_a_graph_runs():
    fn = compiled(lambda t: (_private.require(t.sum() > 0, "not positive"), t + 1)[1])
    assert fn(torch.ones(1)) == 2
    with pytest.raises(RuntimeError, match="not positive"):
        fn(-torch.ones(1))


@pytest.mark.parametrize("grad", [None, "leaf", "inner"])
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[1:], lambda t: t.unbind()[0], torch.no_grad()(lambda t: t[1:])]
)
def test_autograd_refuses_write(grad, view):
    base = torch.ones(3, requires_grad=grad is not None)
    target = view(base * 2 if grad == "inner" else base)
    with pytest.raises(RuntimeError) if _private.autograd_refuses_write(target) else contextlib.nullcontext():
        target.copy_(torch.ones((), requires_grad=True))


def test_is_exporting():
    class Probe(torch.nn.Module):
        def forward(self, t):
            return t * _private.is_exporting()

    one = torch.ones(1)
    exported = [torch.export.export(Probe(), (one,), strict=strict).module()(one) for strict in (False, True)]
    assert (Probe()(one), compiled(Probe())(one), *exported) == (0, 0, 1, 1)


def test_shared_copy():
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for tensor in image, image[:, ::2]:
        shared = _private.shared_copy(tensor)
        assert shared.is_shared() and not tensor.is_shared() and shared.equal(tensor)
        assert shared.untyped_storage().nbytes() == tensor.nbytes
        assert shared.is_contiguous(memory_format=torch.channels_last)


def test_for_lists():
    targets = [torch.zeros(2), torch.zeros(2, 2, dtype=torch.long)[:, 0]]
    _private.for_lists("copy_")(targets, [torch.ones(2), torch.arange(2)], False)
    assert [target.tolist() for target in targets] == [[1, 1], [0, 1]]
    assert [target._version for target in targets] == [1, 1]


def test_clone_all():
    tensors = [torch.arange(6).view(2, 3).T, torch.ones(2)]
    for clone, tensor in zip(_private.clone_all(tensors), tensors, strict=True):
        assert clone.equal(tensor) and clone.stride() == tensor.stride() and clone.data_ptr() != tensor.data_ptr()


def test_version_of():
    tensor = torch.zeros(2)
    before = _private.version_of(tensor)
    tensor[1:].detach().add_(1)
    assert _private.version_of(tensor) == before + 1
    assert _private.version_of(torch.inference_mode()(torch.zeros)(2)) is None


def test_outside_graph():
    def probe(t):
        return _private.outside_graph(lambda: t * _private.is_eager(), "my reason")() + 1

    with pytest.raises(RuntimeError, match="my reason"):
        compiled(probe)(torch.ones(1))
    torch.compiler.reset()
    assert torch.compile(probe, backend="eager")(torch.ones(1)) == 2


def test_is_plain_compile():
    def probe(t):
        return t * _private.is_plain_compile()

    one = torch.ones(1)
    assert (probe(one), compiled(probe)(one), compiled(torch.vmap(probe))(one)) == (0, 1, 0)


class Spy:
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return _private.name_of(func), _private.traced_operator()


def add_in_place(spy, t):
    spy += t
    return spy


@pytest.mark.parametrize(
    ("fn", "operator"), [(add_in_place, "iadd"), (lambda s, t: s + t, "add"), (lambda s, t: torch.add(t, s), "")]
)
def test_traced_operator(fn, operator):
    assert compiled(fn)(Spy(), torch.ones(1)) == ("add", operator)


def test_default_collate_reads_the_registry(monkeypatch):
    monkeypatch.setitem(_private.default_collate_fn_map, Spy, lambda batch, collate_fn_map: len(batch))
    assert default_collate([Spy(), Spy()]) == 2


def test_importing_patches_nothing_and_leaves_dynamo_unloaded():
    code = """
import sys, torch
owners = [torch, torch.Tensor, torch.nn.functional, torch.utils.data, torch.utils._pytree, torch.distributed]
before = [dict(vars(owner)) for owner in owners]
import keyedbatch, keyedbatch.distributed
for owner, old in zip(owners, before):
    assert vars(owner).keys() == old.keys() and all(vars(owner)[name] is old[name] for name in old), owner
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_is_part():
    assert [_private.is_part(t) for t in (torch.ones(1)[0], torch.ones(2)[:1], torch.ones(2)[:])] == [True, True, False]
