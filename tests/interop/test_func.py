"""vmap, the gradient transforms, ensembles, activation checkpointing and autocast."""

import pytest
import torch
from torch import nn, vmap
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged
from tests.interop.test_compile import (
    assert_gradients_agree,
    assert_same,
    cases,
    column,
    flat,
    function,
    grid,
    inputs,
    lines,
    ragged,
    step,
)


def unnamed(n=4):
    b = grid(n).exclude("c")
    b.names = None
    return b


@pytest.mark.parametrize(
    "source",
    lines("""
        b * w
        b[1:].flip(0)
        b[i]
        b[i[0]]
        b.gather(0, i)
        b.scatter(0, i, b * 2)
        b.index_select(0, i)
        torch.where(w > 0, b, -b)
        torch.stack([b, b], 1).flatten()
        b.sum(0)
        b.double().norm(reduce=True)
        b.new_zeros(2) + b[0]
        BatchedDict(z=w * b.numel(), n={"e": {}}, batch_size=b.batch_size)
        c = b.clone(); c += w; c[0] = c[1]; c["z"] = w; return c
    """),
)
def test_vmap_equals_a_loop(source):
    f, (b, w, i) = function(source), inputs(unnamed)
    i = torch.stack([i.roll(shift) for shift in range(4)])
    assert_same(vmap(f)(b, w, i), torch.stack([f(*row) for row in zip(b.unbind(0), w, i)]))


def test_nested_vmap_peels_one_dimension_each():
    seen = []

    def note(b):
        seen.append((b.batch_size, b.n.batch_size))
        return b

    b = unnamed()
    assert_same(vmap(lambda row: vmap(lambda cell: note(cell) * 2)(note(row)))(b), b * 2)
    assert seen == [((3,), (3,)), ((), ())]


@pytest.mark.parametrize("options", [{"in_dims": 1}, {"out_dims": 1}, {"in_dims": 1, "chunk_size": 2}])
def test_vmap_over_another_batch_dimension(options):
    b = unnamed()
    assert_same(vmap(lambda row: row * 2, **options)(b), (b * 2).transpose(0, 1))


def test_vmap_keeps_classes_constants_and_longer_children():
    b = step() | {"c": "k", "e": {}, "n": BatchedDict(y=torch.randn(4, 3), batch_dims=2)}
    assert_same(vmap(lambda row: row * 2)(b), b * 2)


def test_vmap_drops_names_because_it_does_not_say_which_dimension_it_took():
    assert vmap(lambda row: row, in_dims=1)(grid()).names == [None, None]


def test_in_dims_for_each_leaf():
    b = flat()
    in_dims = pytree.tree_map(lambda t: 0 if t is b.x else None, b)
    assert_same(vmap(lambda row: row.x * row.n.y.sum(), (in_dims,))(b), b.x * b.n.y.sum())


def test_ragged_leaves_and_columns_can_be_shared_by_all_calls():
    b, w = ragged() | {"id": list("abcd")}, torch.randn(5)

    def f(b, scale):
        return (b.r * scale).pool("max") * len(b.id)

    assert_same(vmap(f, (None, 0))(b, w), torch.stack([f(b, scale) for scale in w]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vmap(lambda row: row.x)(column()), "exclude"),
        (lambda: vmap(lambda scale: BatchedDict(x=[1.0], id=["a"]) * scale)(torch.ones(4)), "exclude"),
        (lambda: vmap(lambda row: row.x)(ragged()), "same size"),
        (lambda: vmap(lambda row: row.sum())(Ragged([[1.0, 2.0], []])), "padded"),
        (lambda: vmap(lambda t: Ragged.from_lengths(t, [1, 2]))(torch.ones(4, 3)), "padded"),
    ],
)
def test_vmap_refuses_to_map_columns_and_ragged_rows(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def loss(b):
    return (b["x"].sin().sum(-1) * b["n"]["y"]).sum()


@pytest.mark.parametrize("make", [flat, grid, lambda: flat() | {"id": list("abcd")}])
def test_grad_equals_backward(make):
    b = make()
    found = grad(loss)(b)
    loss(b.requires_grad_()).backward()
    assert_same(found, b.apply(lambda t: t.grad))


def test_grad_reaches_the_values_of_a_ragged():
    r = ragged().r
    found = grad(lambda values: r.with_values(values).pool("mean").sum())(r.values)
    assert_same(found, (1 / r.lengths[0]).repeat_interleave(r.lengths[0])[:, None].expand(-1, 2))


def test_gradients_for_each_row():
    b = flat()
    assert_same(vmap(grad(loss))(b), torch.stack([grad(loss)(row) for row in b.unbind(0)]))


@pytest.mark.parametrize("make", [flat, grid])
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_a_jacobian_by_a_container_gains_leading_batch_dimensions(jacobian, make):
    def f(b):
        return loss(b) * torch.arange(5.0)

    b = make()
    found = jacobian(f)(b)
    assert found.batch_size == (5, *b.batch_size)
    assert_same(pytree.tree_leaves(found), pytree.tree_leaves(jacobian(f)(b.select("x", "n").to_dict())))


@pytest.mark.parametrize("make", [flat, grid])
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_a_jacobian_of_a_container(jacobian, make):
    b, w, _ = inputs(make)
    found = jacobian(lambda w: b * w.sin())(w)
    assert found.batch_size == b.batch_size
    assert_same(found.n.y, jacobian(lambda w: b.n.y * w.sin())(w))


def test_hessian_jvp_and_vjp():
    b, tangent = grid(), grid()
    assert_same(hessian(loss)(b)["x"]["n", "y"], hessian(loss)({"x": b.x, "n": {"y": b.n.y}})["x"]["n"]["y"])
    assert_same(jvp(torch.sin, (b,), (tangent,)), (b.sin(), b.cos() * tangent))
    assert_same(vjp(torch.sin, b)[1](tangent), (b.cos() * tangent,))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2))
        self.register_buffer("scale", torch.randn(()))

    def forward(self, b):
        assert b.batch_size == (4,)
        return BatchedDict(out=self.layers(b["x"])) * b["n", "y"] * self.scale


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # Dynamo looks at it on every input.
@pytest.mark.parametrize("compile", [False, True])
def test_an_ensemble_equals_its_members(compile):
    members, b = [Net() for _ in range(3)], flat()
    states = torch.stack([BatchedDict.from_module(member) for member in members])
    assert states.batch_size == (3,)

    def run(states, b):
        return vmap(lambda state: functional_call(members[0], state.flatten_keys(), (b,)))(states)

    found = (torch.compile(run, backend="aot_eager", fullgraph=True) if compile else run)(states, b)
    expected = torch.stack([member(b) for member in members])
    assert_same(found, expected)
    parameters = [parameter for member in members for parameter in member.parameters()]
    assert_same(*[torch.autograd.grad(result.norm(reduce=True), parameters) for result in (found, expected)])


def test_parameter_gradients_come_back_as_a_container():
    net, b = Net(), flat()
    state = BatchedDict.from_module(net)
    found = grad(lambda state: functional_call(net, state.flatten_keys(), (b,)).sum(reduce=True))(state)
    net(b).sum(reduce=True).backward()
    kb.assert_close(found["layers"], state["layers"].grad)


@pytest.mark.parametrize(
    ("make", "source"),
    cases(
        grid="(b * w).sin()[i].mean('b')",
        ragged="(b * w).sin()[i].r.pool('mean')",
        column="b.sin()[i]",
        flat="b = b.copy(); b['x'] = b.x.sin(); return b",
    ),
)
def test_checkpointing_recomputes_the_same_gradients(make, source):
    f, sizes = function(source), []

    def noted(b, w, i):
        sizes.append(b.batch_size)
        return f(b, w, i)

    assert_gradients_agree(f, lambda *args: checkpoint(noted, *args, use_reentrant=False), make)
    assert sizes == [make().batch_size] * 2


def test_reentrant_checkpointing_warns_that_it_sees_no_tensor():
    with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):
        checkpoint(loss, flat().requires_grad_(), use_reentrant=True)


@pytest.mark.parametrize("compile", [False, True])
def test_autocast_treats_leaves_as_it_treats_tensors(compile):
    layer, b = nn.Linear(2, 2), step()

    def f(b):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = b | {"x": layer(b.x)}
            return torch.cat([hidden, hidden * 2])

    found = (torch.compile(f, backend="aot_eager", fullgraph=True) if compile else f)(b)
    with torch.autocast("cpu", torch.bfloat16):
        x = layer(b.x)
    expected = type(b)(x=torch.cat([x, x * 2]), ids=torch.cat([b.ids, b.ids * 2]))
    assert expected.x.dtype is torch.bfloat16
    assert_same(found, expected)
    assert_same(*[torch.autograd.grad(result.x.sum(), layer.weight) for result in (found, expected)])
