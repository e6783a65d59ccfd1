import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.strategies import (
    DEVICE,
    FLOATS,
    NUMERIC,
    Column,
    Tree,
    assert_matches,
    assert_refused,
    assert_same_gradients,
    attempt,
    broadcastable,
    like,
    sample,
    snapshot,
    take,
    trees,
    values,
)

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
OPERATORS = st.sampled_from([getattr(operator, name) for name in [*ARITHMETIC, "lt", "le", "gt", "ge"]])
UNARY = """
    abs acos acosh angle asin asinh atan atanh ceil conj_physical cos cosh deg2rad digamma erf erfc erfinv exp exp2
    expm1 floor frac i0 isfinite isinf isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not logit
    nan_to_num neg positive rad2deg reciprocal relu round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan
    tanh trunc bitwise_not
"""
BINARY = """
    add atan2 copysign div eq float_power floor_divide fmax fmin fmod ge gt heaviside hypot isclose ldexp le logaddexp
    logaddexp2 logical_and logical_or logical_xor lt maximum minimum mul ne nextafter pow remainder sub true_divide
    xlogy clamp clamp_max clamp_min clip bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    gcd lcm
"""
ARITY = dict.fromkeys(UNARY.split(), 1) | dict.fromkeys(BINARY.split(), 2) | {"addcdiv": 3, "addcmul": 3, "lerp": 3}


def fixed(seed=0, dtype=torch.float32):
    def leaf(*shape):
        return values(shape, dtype, seed + len(shape)).abs() % 3 + 1 - 0.875 * dtype.is_floating_point * (seed == 0)

    def tensor(*shape):
        return leaf(*shape).to(dtype).requires_grad_(dtype.is_floating_point)

    child = Tree((3, 2), ["n", None], {"y": tensor(3, 2, 4)})
    return Tree((3,), ["n"], {"x": tensor(3), "id": Column(["a", "b", "c"]), "sub": child, "tag": "text"})


def nonzero(tree):
    return tree.map(lambda t: t.masked_fill(t == 0, 1))


def per_row(tensor, leaf, ndim):
    return (
        tensor.reshape((1,) * (ndim - tensor.ndim) + tensor.shape + (1,) * (leaf.ndim - ndim))
        if tensor.ndim
        else tensor
    )


def check_operator(operation, expected, sources):
    if isinstance(expected, Exception):
        with pytest.raises(ValueError if type(expected) is RuntimeError else type(expected), match="key "):
            operation()
        return
    pairs = assert_matches(operation(), expected, exact=False)
    # Torch has no derivative for `//`, or for a number `%` a tensor.
    if not isinstance(attempt(assert_same_gradients, [(t, t) for _, t in pairs], sources), RuntimeError):
        assert_same_gradients(pairs, sources, exact=False)


@given(trees(), OPERATORS, st.sampled_from([2, 1.5, True, np.float64(0.5), np.int32(3)]), st.booleans())
def test_operators_with_a_number(tree, op, number, reflected):
    plain = number.item() if isinstance(number, np.generic) else number
    expected = attempt(tree.map, lambda t: op(plain, t) if reflected else op(t, plain))
    b = tree.build()
    check_operator(lambda: op(number, b) if reflected else op(b, number), expected, [tree])


@given(trees(dtypes=NUMERIC), OPERATORS, st.booleans(), st.data())
def test_a_tensor_broadcasts_against_the_batch_size(tree, op, reflected, data):
    tensor = values(data.draw(broadcastable(tree.size)), data.draw(st.sampled_from(NUMERIC)), 0).abs() % 3 + 1
    tensor.requires_grad_(tensor.is_floating_point())

    def leaf(t):
        rows = per_row(tensor, t, tree.ndim)
        return op(rows, t) if reflected else op(t, rows)

    b, sources = tree.build(), [tree, Tree((), [], {"tensor": tensor})]
    check_operator(lambda: op(tensor, b) if reflected else op(b, tensor), attempt(tree.map, leaf), sources)


@given(trees(), OPERATORS, st.data())
def test_containers_pair_by_key_and_broadcast(tree, op, data):
    other = like(tree, 1, data.draw(st.just(tree.size) | broadcastable(tree.size)))
    expected = attempt(tree.map, op, take(nonzero(other), other.rows().expand(tree.size)))
    a, b = tree.build(), nonzero(other).build(reverse=True)
    check_operator(lambda: op(a, b), expected, [tree, other])


def test_the_first_container_broadcasts_too_and_its_columns_follow():
    result = BatchedDict(x=[1, 2], id=["a", "b"], names=["n"]) + BatchedDict(
        id=[["y"]] * 2, x=[[10], [20]], batch_dims=2
    )
    assert result == {"x": [[11, 12], [21, 22]], "id": [["a", "b"]] * 2}
    assert (list(result), result.names) == (["x", "id"], [None, "n"])


def test_weights_weigh_rows_even_when_features_are_as_many():
    b, expected = BatchedDict(x=torch.ones(2, 2)), {"x": [[1.0, 1.0], [2.0, 2.0]]}
    weights = np.array([1, 2], dtype=np.float32)
    assert b * torch.from_numpy(weights) == b * weights == weights * b == b * BatchedDict(x=weights) == expected


def compared(ours, theirs, *, negate):
    entries = dict(ours.entries)
    for key, value in entries.items():
        other = theirs.entries[key]
        if isinstance(value, Tree):
            entries[key] = compared(value, other, negate=negate)
        elif not isinstance(value, torch.Tensor):
            equal = (
                [a == b for a, b in zip(value.items, other.items)] if isinstance(value, Column) else [value == other]
            )
            mask = torch.tensor(equal, device=DEVICE).expand(ours.rows().numel()).reshape(ours.size)
            entries[key] = ~mask if negate else mask
    return Tree(ours.size, ours.names, entries)


@pytest.mark.parametrize("name", ARITY)
def test_pointwise_functions_and_methods(name):
    dtype = torch.int64 if name.startswith(("bitwise", "gcd", "lcm")) else torch.float32
    first, *others = sources = [fixed(seed, dtype) for seed in range(ARITY[name])]
    function = getattr(torch, name)
    expected = first.map(function, *others)
    if name in ("eq", "ne", "isclose"):  # These compare columns and constants too.
        expected = compared(expected, others[0], negate=name == "ne")
    rest = [other.build(reverse=True) for other in others]
    for result in (function(first.build(), *rest), getattr(first.build(), name)(*rest)):
        pairs = assert_matches(result, expected)
        if name not in ("floor_divide", "heaviside", "nextafter"):  # Not differentiable in every supported torch.
            assert_same_gradients(pairs, sources)
    if hasattr(BatchedDict, name + "_"):
        b = first.map(torch.clone).build()
        assert getattr(b, name + "_")(*rest) is b
        assert_matches(b, expected, exact=False)


@pytest.mark.parametrize(
    "operation",
    [
        operator.neg,
        operator.pos,
        abs,
        lambda x: ~(x > 1),
        F.relu,
        F.elu,
        F.selu,
        F.celu,
        F.silu,
        F.mish,
        F.relu6,
        F.logsigmoid,
        F.softsign,
        F.hardtanh,
        F.hardswish,
        F.hardsigmoid,
        F.hardshrink,
        F.softshrink,
        F.tanhshrink,
        F.sigmoid,
        F.tanh,
        torch.nn.ReLU(),
        torch.special.expit,
        torch.absolute,
        lambda x: F.threshold(x, 1, -2),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.leaky_relu(-x, negative_slope=0.3),
        lambda x: F.softplus(x, beta=2),
        lambda x: F.dropout(x, 0.5, training=False),
        lambda x: torch.add(input=x, other=x, alpha=3),
        lambda x: torch.sub(2, other=x),
        lambda x: torch.rsub(x, 2),
        lambda x: torch.div(x, 0.3, rounding_mode="floor"),
        lambda x: torch.pow(2, exponent=x),
        lambda x: torch.clamp(x, min=0.5, max=1),
        lambda x: x.clamp(None, x / 2),
        lambda x: x.round(decimals=1),
        lambda x: x.addcmul(x, x, value=2),
        lambda x: x.lerp(x * 2, 0.25),
        lambda x: x.eq(1.125),
        lambda x: torch.ne(x, 1.125),
    ],
)
def test_activations_and_options(operation):
    tree = fixed()
    assert_same_gradients(assert_matches(operation(tree.build()), tree.map(operation)), [tree], exact=False)


@pytest.mark.parametrize("operation", [lambda x: F.relu(x, inplace=True), torch.relu_, torch.nn.ELU(inplace=True)])
def test_in_place_activations(operation):
    b = BatchedDict(x=[-1.0, 2.0])
    x = b["x"]
    assert operation(b) is b and b["x"] is x
    assert torch.equal(x, operation(torch.tensor([-1.0, 2.0])))


def test_out():
    out = sample().zero_()
    assert torch.add(sample(), 1, out=out) is out and out == sample() + 1


@given(trees(), st.sampled_from(ARITHMETIC), st.sampled_from(["int", "float", "tensor", "container"]), st.data())
def test_in_place_operators_are_all_or_nothing(tree, name, kind, data):
    op = getattr(operator, "i" + name)
    other = nonzero(like(tree, 1))
    tensor = values(data.draw(broadcastable(tree.size)), torch.int32, 0).abs() % 3 + 1
    operand = {"int": 2, "float": 0.5, "tensor": tensor, "container": other.build(reverse=True)}[kind]

    def leaf(t, paired):
        rows = per_row(tensor, t, tree.ndim) if kind == "tensor" else paired if kind == "container" else operand
        return op(t.clone(), rows)

    expected = attempt(tree.map, leaf, other)
    model = tree.map(torch.clone)
    b = model.build()
    if isinstance(expected, Exception):
        assert_refused(b, (ValueError, RuntimeError), "key ", lambda: op(b, operand))
    else:
        assert op(b, operand) is b
        pairs = assert_matches(b, expected, exact=False)
        assert all(found is old for (found, _), old in zip(pairs, model.tensors()))


@given(trees(dtypes=FLOATS))
def test_gradients_flow_through_in_place_operators(tree):
    other = like(tree, 1)
    b = tree.build().clone()
    b += other.build()
    b *= other.build()
    assert_same_gradients(assert_matches(b, tree.map(lambda x, y: (x + y) * y, other)), [tree, other], exact=False)


def test_in_place_reads_before_it_writes():
    b = BatchedDict(x=[1.0, 2.0], y=[10.0, 20.0])
    b -= b["x"]
    assert b == {"x": [0.0, 0.0], "y": [9.0, 18.0]}
    b += b.rename(x="y", y="x")
    assert b == {"x": [9.0, 18.0], "y": [9.0, 18.0]}


def test_a_tensor_under_two_keys_is_changed_once():
    x = torch.ones(2)
    b = BatchedDict(x=x, y=x)
    b += 1
    assert x.tolist() == [2, 2]
    assert_refused(b, ValueError, "same leaf", lambda: b.add_(BatchedDict(x=[1.0, 1.0], y=[2.0, 2.0])))


@pytest.mark.parametrize(
    ("operand", "error", "match"),
    [
        (torch.ones(2, 3, 2), ValueError, "apply"),
        (torch.ones(2), ValueError, "apply"),
        (sample()[:, :2], ValueError, r"\(2, 3\).*\(2, 2\)|\(2, 2\).*\(2, 3\)"),
        (sample(next={}), KeyError, r"\('next', 'n'\)"),
        (sample(extra=None), KeyError, "'extra'"),
        (sample(next=torch.ones(2, 3)), ValueError, "'next'"),
        (sample(x=torch.ones(2, 3, 5)), ValueError, "'x'"),
        (sample(id=torch.ones(2, 3)), ValueError, "'id'"),
        (BatchedDict(sample(), names=["env", "time"]), ValueError, "names"),
        (sample().to_dict(), TypeError, "dict"),
        ([1, 2, 3], TypeError, "list"),
        ("text", TypeError, "str"),
    ],
)
@pytest.mark.parametrize("op", [operator.add, operator.iadd])
def test_operands_that_do_not_fit(op, operand, error, match):
    b = sample()
    assert_refused(b, error, match, lambda: op(b, operand))


def test_in_place_cannot_grow_the_batch():
    b = sample()[:1].clone()
    assert_refused(b, ValueError, r"\(2, 3\)", lambda: b.add_(sample()))


def test_a_tensor_never_adds_dimensions_to_leaves():
    with pytest.raises(ValueError, match="apply"):
        BatchedDict(a=torch.zeros(1, 2), batch_size=()) + torch.zeros(1, 2)


@given(trees(grad=False), st.data())
def test_equality_sees_any_one_difference(tree, data):
    a, b = tree.build(), snapshot(tree.build()).build(reverse=True)
    assert (a == b) is True and (a != b) is False
    assert a.allclose(b) and torch.equal(a, b) and a == b.to_dict() and b.to_dict() == a
    kb.assert_close(a, b)
    paths = [path for path, leaf in tree.leaves() if not isinstance(leaf, torch.Tensor) or leaf.numel()]
    if paths:
        path = data.draw(st.sampled_from(paths))
        if isinstance(b[path], torch.Tensor):
            last = (-1,) * b[path].ndim
            b[path][last] = not b[path][last]
        else:
            b[path] = "changed"
        assert (a == b) is False and (a != b) is True and not torch.allclose(a, b)
        with pytest.raises(AssertionError, match=f"key .*'{path[-1]}'"):
            kb.assert_close(a, b)


@pytest.mark.parametrize(
    "other",
    [sample().with_batch_dims(1), sample(extra=None), sample(x=torch.ones(2, 3, 1)), sample(next=None), {}, None, "x"],
)
def test_unequal_structures(other):
    assert sample() != other and not operator.eq(other, sample())


@pytest.mark.parametrize("other", [0, 0.5, torch.ones(2, 3), np.ones(3)])
@pytest.mark.parametrize("op", [operator.eq, operator.ne])
def test_comparing_with_numbers_names_eq(op, other):
    for operands in [(sample(), other), (other, sample())]:
        with pytest.raises(TypeError, match=r"eq\(\)"):
            op(*operands)


def test_tolerances():
    a, b = BatchedDict(x=[1.0, math.nan]), BatchedDict(x=[1.01, math.nan])
    assert not a.allclose(b, equal_nan=True) and not a.allclose(b, atol=0.1)
    assert torch.allclose(a, b, rtol=0.1, equal_nan=True)
    kb.assert_close(a, b, rtol=0, atol=0.1, equal_nan=True)
    with pytest.raises(AssertionError, match=r"'x'.*dtype"):
        kb.assert_close(a, a.double(), equal_nan=True)


@pytest.mark.parametrize("number", [3, 0.1, -1e-30, 2**24 + 1, 1e300, float("nan")])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
def test_a_number_gives_torchs_result_to_the_bit(name, number):
    b = BatchedDict(x=torch.randn(999), y=torch.randn(999).double(), z=torch.randn(999))
    fn, fn_ = getattr(operator, name), getattr(operator, f"i{name}")
    for call in lambda x: fn(x, number), lambda x: fn(number, x), lambda x: fn_(x.clone(), number):
        for part in b, b.exclude("y"):
            kb.assert_close(call(part), part.apply(call), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "operands",
    [
        (BatchedDict(v=torch.ones(100, 3)), BatchedDict(v=torch.ones(100, 3), batch_size=[])),
        (BatchedDict(v=torch.ones(1, 3)), BatchedDict(v=torch.ones(3))),
        (BatchedDict(v=torch.ones(5, 1)), BatchedDict(v=torch.ones(5), batch_size=[])),
        (BatchedDict(v={"w": torch.ones(5)}), BatchedDict(v={"w": torch.ones(5)}, batch_size=[])),
    ],
)
def test_maths_invents_no_dimension(operands, order):
    with pytest.raises(ValueError, match=r"'v'.*dimension that no operand has.*with_batch_dims"):
        torch.sub(*operands[::order])


def test_rows_still_broadcast():
    b = BatchedDict(v=torch.ones(5, 3))
    assert (b - b.mean(0))["v"].shape == (b - b[:1])["v"].shape == (b.mean() - b)["v"].shape == (5, 3)
    assert (b[:, None] - b[None])["v"].shape == (5, 5, 3)


def test_columns_take_part_in_comparisons():
    b = BatchedDict(x=[1, 2], id=["a", "b"])
    assert not b.eq(b | {"id": ["a", "z"]}).all() and b[b["id"] != "a"] == b[1:]


def test_tensors_in_items_move():
    assert BatchedDict(images=[{"p": torch.ones(3)}, {}]).to("meta")["images"][0]["p"].is_meta


def test_where_writes_to_out():
    a, out = BatchedDict(x=[1, 2]), BatchedDict(x=[0, 0])
    assert torch.where(torch.tensor([True, False]), a, -a, out=out) is out and out == {"x": [1, -2]}


def test_lerp_spares_the_counters_of_a_module():
    state = BatchedDict.from_module(torch.nn.BatchNorm1d(1)).detach()
    state.lerp_(state + 2, 0.5)
    assert (state["running_mean"].item(), state["num_batches_tracked"].item()) == (1, 0)
