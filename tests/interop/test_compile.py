"""Compiled code against eager code: equal results, equal effects on the inputs, and equal gradients."""

import copy
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged, _private


class Step(BatchedDict):
    x: torch.Tensor


def grid(n=4):
    return BatchedDict(x=torch.randn(n, 3, 2), n={"y": torch.randn(n, 3)}, c="k", batch_dims=2, names=["a", "b"])


def flat(n=4):
    return BatchedDict(x=torch.randn(n, 2), n={"y": torch.randn(n)})


def step(n=4):
    return Step(x=torch.randn(n, 2), ids=torch.arange(n))


def ragged(n=4):
    lines = torch.arange(n) % 3 + 1
    words = torch.arange(int(lines.sum())) % 4
    return BatchedDict(
        x=torch.randn(n, 2),
        r=Ragged.from_lengths(torch.randn(len(words), 2), lines, names=["doc", "line"]),
        d=Ragged.from_lengths(torch.randn(int(words.sum())), lines, words),
    )


def column(n=4):
    return BatchedDict(x=torch.randn(n, 2), id=[f"{n}.{row}" for row in range(n)])


def empty(n=4):
    return BatchedDict(batch_size=[n])


def inputs(make, n=4):
    """A container, a weight for each row, and an index."""
    torch.manual_seed(n)
    b = make(n)
    return b, torch.randn(b.batch_size), torch.tensor([2, 0, 1])


def function(source):
    """An expression or some statements as a function of `inputs`."""
    try:
        compile(source, "", "eval")
        source = f"return {source}"
    except SyntaxError:
        pass
    scope = {**globals(), "kb": kb, "copy": copy, "operator": operator, "np": np, "F": F, "checkpoint": checkpoint}
    exec(f"def f(b, w, i): {source}", scope)
    return scope["f"]


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def cases(**tables):
    return [
        pytest.param(globals()[name], source, id=f"{name}: {source}")
        for name, table in tables.items()
        for source in lines(table)
    ]


def assert_same(found, expected):
    """Stricter than `kb.assert_close`: classes, names and key order count too."""
    assert type(found) is type(expected)
    if isinstance(expected, (BatchedDict, Ragged)):
        assert (found.batch_size, found.names) == (expected.batch_size, expected.names)
    if isinstance(expected, Ragged):
        assert_same((found.values, found.lengths), (expected.values, expected.lengths))
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, equal_nan=True)
    else:
        assert found == expected


def assert_agree(f, other, make, n=4):
    ours, theirs = inputs(make, n), inputs(make, n)
    assert_same(other(*ours), f(*theirs))
    assert_same(ours, theirs)


def float_leaves(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if leaf.is_floating_point()]


def assert_gradients_agree(f, other, make, n=4):
    results = []
    for fn in other, f:
        args = inputs(make, n)
        leaves = [leaf.requires_grad_() for leaf in float_leaves(args)]
        result = fn(*args)
        loss = sum((leaf.flatten() * torch.arange(1, leaf.numel() + 1)).mean() for leaf in float_leaves(result))
        results.append((result, torch.autograd.grad(loss, leaves, materialize_grads=True)))
    assert_same(*results)


def compiled(f, backend="aot_eager", **options):
    return torch.compile(f, backend=backend, **{"fullgraph": True, **options})


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


READS = """
    b[0], b[1:], b[:, None, 0], b[..., 1]
    b[i], b[[0, 2]], b[i, i]
    b[w > 0], b.masked_select(w > 0)
    b["n", "y"] * 2, b.x, b.get(("n", "y")), ("n", "y") in b, b.get("q", 1), hasattr(b, "q")
    b.device, b.batch_size, b.names, b.numel(), b.nbytes, len(b), list(b), w * 2
    torch.cat([b, b]), kb.cat((b, b), "b"), torch.stack([b, b], 1), kb.stack(b.unbind(1))
    b.gather(1, i[None]), torch.gather(b, 0, i[None]), b.take_along_dim(i[None], 1)
    b.gather(1, i[None], out=b.new_zeros(1, 3))
    b.scatter(1, i[None], b), b.scatter(1, i[None], 0)
    b.index_select(0, i), b.narrow(1, 1, 2), b.masked_fill(w > 0, 1)
    torch.where(w > 0, b, b * 2), b.where(w > 0, 0)
    b.split(3), torch.split(b, 3), b.chunk(2), b.tensor_split(3), b.tensor_split([1]), list(b.batches(2))
    b.view(-1), b.reshape(2, -1), torch.flatten(b), b.unflatten(0, (2, 2)), b[:1].squeeze(), b.unsqueeze(1)
    b.permute(1, 0), b.transpose(0, 1), b.movedim(0, 1), b.flip(0), b.roll(1)
    b.expand(2, -1, -1), b.repeat(2, 1), b.repeat_interleave(2, 0), b.repeat_interleave(i + 1, 1)
    b.select("x"), b.exclude(("n", "y")), b.rename(x="z"), b.flatten_keys().unflatten_keys(), w * 2
    list(b.leaves()), b.to_dict(), b.copy(), b | {"z": w}, {**b}, w * 2
    b.apply(lambda t, u: t + u, b), b.named_apply(lambda path, t: t * len(path)), b.with_batch_dims(1)
    b + b, b + 1, 2 - b, -b, b.eq(w), torch.exp(b), F.relu(b), F.gelu(b), torch.clamp(b, min=0)
    b + w, w + b, b - w, w - b, b / w, w / b
    b // w, w // b, b % w, w % b, b.abs() ** w, w.abs() ** b
    b < w, w < b, b <= w, w <= b, b > w, w > b, b >= w, w >= b
    b - np.arange(3), np.arange(3) - b, b + np.float32(2)
    b.sum(0), torch.mean(b, dim=1, keepdim=True), b.std(), b.norm(reduce=True), b.argmax("b")
    (b > 0).all(0), (b > 0).any(reduce=True)
    b.to(torch.float64), b.to("cpu"), b.half(), b.clone(), b.detach(), b.contiguous()
    b.new_zeros(5), torch.zeros_like(b), torch.full_like(b, 3)
    BatchedDict(a=w * 2, n={"c": w}), BatchedDict({"a": w, "s": "t"}, batch_size=w.shape), BatchedDict(a=w, c=i)
    BatchedDict(a=w * 2, n=BatchedDict(c=w), batch_dims=2), BatchedDict(b), BatchedDict(**b), type(b)(b.items())
    BatchedDict(a=[1, 2.5], c=[w, w], d=["p", "q"], e=[None, None], f=[1, "q"]), BatchedDict(a=1, c=True)
    pytree.tree_map(lambda t: t[0] * 2, b)
"""
WRITES = """
    b += w
    b -= w; b *= w; b /= w + 9; return b
    b //= w
    b %= w; b **= i[0]
    b *= b; b += 1; b.add_(b, alpha=2); b.lerp_(b * 2, w)
    b += np.arange(3)
    operator.iadd(b, w) is b
    b["n"] += w; b["x"] += 1; b[1:] += w[1:]
    F.relu(b, inplace=True)
    b.gather(1, i[None], inplace=True)
    b.copy_(b * 2)
    b.zero_()
    b[0] = b[1]; b[i] = b[:3] * 2
    b[1:] = b[:-1]
    b[w > 0] = 0
    b[0] = w[0, 0]
    b["z"] = w * 2; b["n", "z"] = w; b["m"] = {"q": w}; b["k"] = b["n"]; b.update(u=w); b |= {"v": w}
    del b["x"]; return b.pop("n") * 2
    b.names = ["p", "q"]; b.setdefault("z", w * 2)
"""
RAGGED = """
    b[0], b[1:]
    b[i], b.flip(0)
    b[w > 0]
    torch.cat([b, b]), torch.stack([b, b], 1)
    torch.where(w > 0, b, b * 2)
    b * w, b + b, b.r - w[:2], w[:2] - b.r, b.double()
    b.r.pool("mean"), b.r.pool("max"), b.d.pool("sum").pool("max")
    b.d.padded(-1, side="left"), b.d.mask(), b.d.padded(dims=(0, 2))
    b.r.with_padded(b.r.padded().cumsum(1))
    Ragged([w[:1], w[1:]]), Ragged.from_lengths(w[:3], i), kb.pad([w[:1], w[1:]])
    torch.cat([Ragged.from_lengths(w[:0], i * 0), Ragged.from_lengths(i, i)])
    b += w
    r = b.r; r -= w[:2]
    b[0] = b[1]
    b[1:] = b[:-1]
    b[1:] += w[1:]; b[0] *= 2
    head = b[:2]; b[0] = b[3]; head *= 2; return head
    b[0], b[1] = b[1], b[0]
    b[w > 0] = 0
    b["e"] = b.r.with_values(b.r.values * 2)
"""
COLUMN = """
    b[1], b[1:], b * w, torch.cat([b, b]), torch.stack([b, b], 1), b.unbind(0)
    b[0] = b[1]; b[2:] = b[1:3]
    c = b * 2; c[0] = c[1]; return c
    b[0], b[1] = b[1], b[0]
    b[1:] += w[1:]
    b.copy()[0] = b[1]; b[2].copy_(b[3]); return b.clone(), b.double(), b.detach(), b.eq(b)
"""
STEP = """
    b[1:], b.exclude("x"), b.select("x"), torch.stack([b, b]), b.bfloat16(), isinstance(b[None], Step)
    Step(x=b.x * 2, batch_dims=2), Step(x=b.x, batch_dims=2)[0]
    b.x += 1; b.x = b.x * 2; b[0] = {"x": 1, "ids": 7}
"""
EMPTY = """
    b[1:], b[i], torch.cat([b, b]), w * 2
    b["z"] = w * 2
"""


@pytest.mark.parametrize(
    ("make", "source"), cases(grid=READS + WRITES.lstrip("\n"), ragged=RAGGED, column=COLUMN, step=STEP, empty=EMPTY)
)
def test_one_graph_agrees_with_eager(make, source):
    f = function(source)
    assert_agree(f, compiled(f), make)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo in torch 2.11 cannot trace these on a dict subclass")
def test_copy_and_reflected_union_compile():
    f = function('copy.copy(b), {"z": w} | b')
    assert_agree(f, compiled(f), grid)


@pytest.mark.parametrize(
    ("make", "source"),
    cases(
        grid="""
            torch.cat([b[i], b * w]).gather(1, i[None]).sum(0)
            c = b * 1; c *= w; c[0] = c[1]; return c
            c = b * w; c[w > 0] = 1; c *= b; return c
            c = b * 1; c[1:] = c[:-1]; c *= c; return c
            BatchedDict(a=[w[0, 0], w[1, 1]]), b * 2
            checkpoint(lambda c: torch.cat([c, c]).sin(), b, use_reentrant=False)
            checkpoint(lambda v, c: c.sin() * v, w, c=b, use_reentrant=False)
            torch.vmap(torch.vmap(lambda row, v: row.sin() * v))(b, w)
            torch.func.grad(lambda c: (c * w).sin().sum(reduce=True))(b)
        """,
        ragged="""
            (b * w)[i].r.padded(), b.d.pool("max").pool("mean")
            checkpoint(lambda r: r.sin().pool("sum"), b.r, use_reentrant=False)
        """,
    ),
)
def test_gradients_agree_with_eager(make, source):
    f = function(source)
    assert_gradients_agree(f, compiled(f), make)


SIZES = cases(
    flat="""
        torch.cat([b[1:] * w[1:], b[i]]).flip(0), b.sum(0), BatchedDict(z=w, batch_size=b.batch_size), b.numel()
        b += w; b[0] = b[1]; b["z"] = w * 2
    """,
    grid="b.reshape(-1), b.transpose(0, 1), b.gather(0, i[None]), torch.where(w > 0, b, b * 2)",
    step="Step(x=b.x * 2, ids=b.ids)",
    ragged='b * w, b.r.padded(), b.d.pool("sum").pool("mean")',
    column="b.x * 2",
)


@pytest.mark.parametrize(("make", "source"), SIZES)
def test_ten_batch_sizes_take_two_compilations(make, source):
    f, counter = function(source), CompileCounterWithBackend("eager")
    fast = compiled(f, counter)
    for n in range(5, 15):
        assert_agree(f, fast, make, n)
    assert counter.frame_count == 2


@pytest.mark.parametrize("how", ["mark_dynamic", "dynamic=True"])
@pytest.mark.parametrize("make", [flat, ragged])
def test_a_declared_dynamic_batch_takes_one_compilation(make, how):
    f = function("BatchedDict(z=w, n=torch.cat([b, b * w])[: b.batch_size[0]].select('x'))")
    counter = CompileCounterWithBackend("eager")
    fast = compiled(f, counter, dynamic=how == "dynamic=True" or None)
    for n in 5, 8, 11:
        args = inputs(make, n)
        if how == "mark_dynamic":
            for tensor in pytree.tree_leaves(args[:2]):
                torch._dynamo.mark_dynamic(tensor, 0)
        assert_same(fast(*args), f(*args))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "source",
    lines("""
        b.sum(-1), b.argmax(-2), b.mean(-1, reduce=True), b[:, :1].squeeze(-1), b.movedim(-1, 0)
        n = b.size(0) - 1; b[:n] = b[1:]; return b[n], b[:n, 1:], b.narrow(0, 1, n), b / n
    """),
)
def test_symbolic_dims_and_bounds(source):
    f, counter = function(source), CompileCounterWithBackend("eager")
    fast = compiled(f, counter, dynamic=True)
    for n in 5, 8:
        assert_agree(f, fast, grid, n)
    assert counter.frame_count == 1


def test_whatever_shapes_a_result_is_guarded():
    def f(b):
        return b.sum(-1), b * 2

    x, y = torch.randn(3, 3), torch.randn(3, 3)
    fast = compiled(f, "eager")
    for b in [
        BatchedDict(x=x, y=y, c="k"),
        BatchedDict(x=x, y=y, c="other"),
        BatchedDict(y=y, x=x, c="k"),
        BatchedDict(x=x, y=y, c="k", names=["a"]),
        BatchedDict(x=x, y=y, c="k", batch_dims=2),
        BatchedDict(x=x, y=y, c="k", z=y),
        BatchedDict(x=x, y=BatchedDict(y=y, batch_dims=2), c="k"),
        Step(x=x, y=y, c="k"),
    ]:
        assert_same(fast(b), f(b))


def test_a_column_is_never_stale():
    fast = compiled(lambda b: b[1:] * 2)
    for ids in ["a", "b", "c"], ["d", "e", "f"]:
        assert fast(BatchedDict(x=torch.ones(3), id=ids))["id"] == ids[1:]


def test_one_tensor_under_two_keys_is_written_once():
    f = function("b += w; b *= b")

    def twins(n):
        return BatchedDict.fromkeys(["a", "c"], torch.randn(n))

    assert_agree(f, compiled(f), twins)


@pytest.mark.parametrize("write", [lambda b, new: b.add_(new), lambda b, new: b.__setitem__(0, new[0])])
def test_one_tensor_under_two_keys_refuses_different_values(write):
    f = torch.compile(write, fullgraph=True, backend="aot_eager")
    b = BatchedDict.fromkeys(["a", "c"], torch.zeros(1))
    f(b, BatchedDict(a=[3.0], c=[3.0]))
    assert b["c"].tolist() == [3.0]
    with pytest.raises(RuntimeError, match="two keys hold the same leaf"):
        f(b, BatchedDict(a=[1.0], c=[2.0]))
    assert b["c"].tolist() == [3.0]
    apart = BatchedDict(a=[0.0], c=[0.0])
    f(apart, BatchedDict(a=[1.0], c=[2.0]))
    assert apart.tolist() == [{"a": 1.0, "c": 2.0}]


def test_the_search_for_twins_does_not_recompile_for_new_tensors():
    torch.compiler.reset()
    f = torch.compile(lambda b: b.add_(1), fullgraph=True, backend="aot_eager")
    f(BatchedDict(a=[0.0], c=[0.0]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert f(BatchedDict(a=[1.0], c=[2.0])).tolist() == [{"a": 2.0, "c": 3.0}]


def test_a_compiled_module_trains_like_an_eager_one():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 5)

        def forward(self, b):
            assert b.batch_size == (4, 3)
            b["n", "h"] = self.layer(b["x"]).tanh()
            return b["n"].mean("b")

    eager, b = Net(), grid()
    fast = copy.deepcopy(eager)
    results = []
    for net, call in (fast, compiled(fast)), (eager, eager):
        batch = b.copy()
        result = call(batch)
        result.sum(reduce=True).backward()
        results.append((result, batch, net.layer.weight.grad))
    assert_same(*results)


NEEDS_A_BREAK = cases(
    column="""
        b[i]
        b.flip(0)
        b[i] = b[:3] * 2
    """,
    flat="""
        torch.stack(b.unbind(0))
        b == b * 1
        kb.collate([{"a": w}, {"a": w * 2}])
        b += w; torch._dynamo.graph_break(); b["z"] = w; torch._dynamo.graph_break(); return b[i]
    """,
)


@pytest.mark.parametrize(("make", "source"), NEEDS_A_BREAK)
def test_what_one_graph_cannot_hold_fails_loudly_and_runs_with_breaks(make, source):
    f = function(source)
    with pytest.raises((TorchDynamoException, RuntimeError)):
        compiled(f, "eager")(*inputs(make))
    torch.compiler.reset()
    assert_agree(f, compiled(f, "eager", fullgraph=False), make)


@pytest.mark.parametrize(
    ("make", "source"),
    cases(
        flat="""
            b["z"] = i
            b.update(y=w, z=i)
            b == w
            w.add_(b)
            b.gather(0, i + 2)
            b[4]
        """,
        step="""
            b[0] = {"x": 1}
            b[0] = {"x": 1, "ids": w[0]}
            b /= 2
            del b["x"]
        """,
        ragged="""
            b.r + b.r[[1, 0, 2, 3]]
            Ragged.from_lengths(w, i)
            b.r.with_padded(b.x[:, :1])
        """,
    ),
)
def test_what_eager_refuses_is_refused_and_changes_nothing(make, source):
    f = function(source)
    for fn in f, compiled(f):
        args = inputs(make)
        with pytest.raises((ValueError, KeyError, IndexError, TypeError, RuntimeError)):
            fn(*args)
        assert_same(args, inputs(make))


def test_cond_takes_a_container_from_a_closure_only():
    b, w, _ = inputs(flat)
    with pytest.raises(RuntimeError, match="cond"):
        compiled(lambda b: torch.cond(w[0] > 0, lambda c: c.x * 2, lambda c: c.x * 3, (b,)))(b)
    fast = compiled(lambda b, flag: torch.cond(flag, lambda: b.x * 2, lambda: b.x * 3, ()))
    assert_same([fast(b, torch.tensor(flag)) for flag in (True, False)], [b.x * 2, b.x * 3])


def mixed(n=4):
    return ragged(n) | column(n)


@pytest.mark.parametrize("view", [lambda b: b[:2], lambda b: b[::2], lambda b: b[0]])
def test_a_compiled_write_reaches_views_that_were_made_outside(view):
    f = function("b[0] = b[3]")
    ours, theirs = inputs(mixed), inputs(mixed)
    views = view(ours[0]), view(theirs[0])
    with pytest.raises(TorchDynamoException, match=r"cannot reach the views.*clone\(\)"):
        compiled(f)(*ours)
    assert_same(ours, theirs)
    torch.compiler.reset()
    compiled(f, fullgraph=False)(*ours)
    f(*theirs)
    assert_same((ours, views[0]), (theirs, views[1]))


@pytest.mark.parametrize("source", ["b *= 2", "b[0] = b[1]", "b * 2"])
@pytest.mark.parametrize("view", [lambda b: b[1:], lambda b: b[::2]])
def test_a_view_of_a_ragged_is_a_view_in_compiled_code(view, source):
    f, results = function(source), []
    for fn in compiled(f), f:
        b, w, i = inputs(ragged)
        part = view(b)
        b[2] = b[0]
        results.append((fn(part, w, i), b, part))
    assert_same(*results)


def test_a_view_of_a_column_that_compiled_code_made_refuses_writes():
    b = column()
    view = compiled(lambda b: b[1:])(b)
    with pytest.raises(ValueError, match=r"'id'.*compiled code.*clone\(\)"):
        view[0] = b[0]
    assert b == column() | {"x": b["x"]} and not b["x"][0].equal(b["x"][1])


def test_an_operator_that_cannot_be_told_is_refused(monkeypatch):
    monkeypatch.setattr(_private, "_DISPATCH_FRAME", "renamed")
    with pytest.raises(TorchDynamoException, match="add_"):
        compiled(function("b += w"))(*inputs(flat))
