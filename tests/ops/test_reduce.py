import functools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from keyedbatch import BatchedDict
from keyedbatch._ops import blocks
from tests.strategies import (
    DTYPES,
    FLOATS,
    NO_COLUMNS,
    Tree,
    assert_matches,
    assert_same,
    assert_same_gradients,
    attempt,
    sample,
    trees,
)

# Torch warns about the spread of a single value.
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom is <= 0:UserWarning")

NAMES = ["sum", "mean", "prod", "std", "var", "norm", "amax", "amin", "argmax", "argmin", "all", "any"]
ONE_DIM = ("prod", "argmax", "argmin")
MIXES = st.sampled_from([FLOATS, FLOATS, [dtype for dtype in DTYPES if dtype is not torch.bfloat16]])
TREES = MIXES.flatmap(lambda dtypes: trees(kinds=NO_COLUMNS, dtypes=dtypes))


def oracle(name):
    return torch.linalg.vector_norm if name == "norm" else getattr(torch, name)


def reduced(tree, resize, rename):
    entries = {key: reduced(v, resize, rename) if isinstance(v, Tree) else v for key, v in tree.entries.items()}
    return Tree(resize(tree.size), rename(tree.names), entries)


def run(name, as_method, b, **options):
    return getattr(b, name)(**options) if as_method else getattr(torch, name)(input=b, **options)


def check(tree, operation, expected, resize, rename):
    if isinstance(expected, Exception):
        with pytest.raises((ValueError, IndexError, NotImplementedError), match="key "):
            operation()
    else:
        pairs = assert_matches(operation(), reduced(expected, resize, rename), exact=False)
        assert_same_gradients(pairs, [tree], exact=False)


@st.composite
def chosen_dims(draw, name, ndim):
    if name in ONE_DIM or draw(st.booleans()):
        dim = draw(st.integers(-ndim, ndim - 1))
        return dim, [dim % ndim]
    dims = draw(st.permutations(range(ndim)))[: draw(st.integers(1, ndim))]
    return tuple(dim - ndim * draw(st.booleans()) for dim in dims), list(dims)


@settings(max_examples=3 * settings().max_examples)
@given(TREES.filter(lambda tree: tree.size), st.sampled_from(NAMES), st.booleans(), st.booleans(), st.data())
def test_over_batch_dims(tree, name, keepdim, as_method, data):
    dim, gone = data.draw(chosen_dims(name, tree.ndim))
    expected = attempt(tree.map, lambda t: oracle(name)(t, dim=gone[0] if len(gone) == 1 else gone, keepdim=keepdim))
    check(
        tree,
        lambda: run(name, as_method, tree.build(), dim=dim, keepdim=keepdim),
        expected,
        lambda size: tuple(1 if d in gone else n for d, n in enumerate(size) if keepdim or d not in gone),
        lambda names: [x for d, x in enumerate(names) if keepdim or d not in gone],
    )


@given(TREES, st.sampled_from(NAMES[:-2]), st.booleans())
def test_each_leaf_whole(tree, name, as_method):
    expected = attempt(tree.map, oracle(name))
    check(tree, lambda: run(name, as_method, tree.build()), expected, lambda size: (), lambda names: [])


@given(
    trees(kinds=NO_COLUMNS, dtypes=[torch.float64], lengths=st.integers(1, 3)),
    st.sampled_from([name for name in NAMES if name != "prod"]),
    st.booleans(),
    st.data(),
)
def test_over_all_leaves(tree, name, keepdim, data):
    if not sum(tensor.numel() for tensor in tree.tensors()):
        return
    dim = data.draw(st.sampled_from([None, *range(tree.ndim)]))
    if dim is None:
        expected = attempt(oracle(name), torch.cat([t.reshape(-1) for t in tree.tensors()]))
        expected = expected.view([1] * tree.ndim * keepdim)
    else:
        parts = [t.movedim(dim, tree.ndim - 1).flatten(tree.ndim - 1) for t in tree.tensors()]
        expected = attempt(lambda: oracle(name)(torch.cat(parts, -1), dim=-1))
        expected = expected.unsqueeze(dim) if keepdim else expected
    found = getattr(tree.build(), name)(dim=dim, keepdim=keepdim, reduce=True)
    assert_same(found, expected, exact=False)
    assert_same_gradients([(found, expected)], [tree], exact=False)


def test_over_all_leaves_weighs_elements_not_leaves():
    b = BatchedDict(a=torch.full((1, 3), 2.0), b=[6], mask=[True])
    assert (b.mean(reduce=True), b.prod(reduce=True)) == (2.6, 48)
    assert BatchedDict(a=torch.ones(1, dtype=torch.bfloat16), ids=[257]).amax(reduce=True) == 257


@given(TREES)
def test_bare_all_and_any_are_bools(tree):
    for model in (tree, tree.map(torch.zeros_like), tree.map(torch.ones_like)):
        b = model.build()
        assert b.all() is torch.all(b) is all(t.all() for t in model.tensors())
        assert b.any() is torch.any(b) is any(t.any() for t in model.tensors())


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.sum(0, True),
        lambda x: x.sum(0, dtype=torch.float64),
        lambda x: torch.sum(x, axis=0, keepdims=True),
        lambda x: torch.mean(x, dtype=torch.float64),
        lambda x: x.std(0, False),
        lambda x: x.var(0, True, True),
        lambda x: torch.std(x, False),
        lambda x: torch.var(x, dim=0, unbiased=False),
        lambda x: torch.std(x, 0, correction=2),
        lambda x: x.norm(1, 0),
        lambda x: torch.norm(x, p=math.inf),
        lambda x: x.argmax(0, True),
    ],
)
def test_options(operation):
    b = BatchedDict(x=torch.randn(4, 2))
    assert_same(operation(b)["x"], operation(b["x"]), exact=False)


@pytest.mark.parametrize("name", NAMES)
def test_a_column_is_refused_by_key(name):
    with pytest.raises(ValueError, match=r"\('sub', 'id'\).*exclude"):
        getattr(BatchedDict(x=[1.0, 2.0], sub={"id": ["a", "b"]}), name)(dim=0)


@pytest.mark.parametrize("dim", [2, -3, (0, 0), (1, -1), "batch"])
def test_dims_count_batch_dimensions_only(dim):
    with pytest.raises(IndexError):
        sample().select("x").sum(dim)


def test_an_integer_leaf_is_named_when_it_has_no_mean():
    with pytest.raises(ValueError, match=r"\('next', 'n'\)"):
        sample().exclude("id").mean(0)


def test_keepdim_without_a_dim_keeps_every_rank():
    result = BatchedDict(x=torch.ones(2, 3, 4), batch_dims=2).sum(keepdim=True)
    assert result.batch_size == (1, 1) and result["x"].tolist() == [[[24]]]


def test_half_precision_does_not_round_the_other_leaves():
    assert BatchedDict(x=torch.ones(1, dtype=torch.bfloat16), ids=[256]).sum(reduce=True).item() == 257


def in_blocks(operation, block=128):
    with mock.patch.multiple(blocks, _MOST_AT_ONCE=0, _BLOCK=block):
        return operation()


def uneven_leaves(*dtypes):
    shapes = [(5, 4, 3), (5, 4), (5, 4, 0), (5, 4, 2, 150)]
    leaves = [torch.randint(1, 3, shape) * torch.randint(0, 2, shape).mul(2).sub(1) for shape in shapes]
    leaves = [t / 1.414 if dtype.is_floating_point else t for t, dtype in zip(leaves, dtypes * 4)]
    leaves = {str(i): t.to(dtype) for i, (t, dtype) in enumerate(zip(leaves, dtypes * 4))}
    return BatchedDict(leaves | {"3": leaves["3"].transpose(2, 3)}, batch_dims=2)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "dtypes",
    [[torch.float64], [torch.int32], [torch.bool], [torch.complex128], [torch.bfloat16, torch.int64, torch.float64]],
    ids=str,
)
def test_blocks_give_what_one_copy_gives(name, dtypes):
    b = uneven_leaves(*dtypes)
    if name == "prod" and dtypes[0].is_complex:
        b = b / 1.414
    for dim in None, 0, 1, (1, 0):
        operation = functools.partial(getattr(b, name), dim=dim, reduce=True)
        expected = attempt(operation)
        if isinstance(expected, Exception):
            with pytest.raises(type(expected)):
                in_blocks(operation)
        else:
            torch.testing.assert_close(in_blocks(operation), expected)
            torch.testing.assert_close(in_blocks(operation, 512), expected)


@pytest.mark.parametrize(
    "operation",
    [
        *[functools.partial(BatchedDict.norm, p=p) for p in (0, 1, -2, 3, math.inf, -math.inf)],
        functools.partial(BatchedDict.norm, dtype=torch.float64),
        functools.partial(BatchedDict.sum, dtype=torch.int32),
        functools.partial(BatchedDict.mean, dtype=torch.float64),
        functools.partial(BatchedDict.var, correction=0),
        functools.partial(BatchedDict.std, correction=10**6),
        *[getattr(BatchedDict, name) for name in ("argmax", "argmin", "amax", "var")],
    ],
)
@pytest.mark.parametrize("odd", [0.0, math.nan, math.inf])
def test_blocks_follow_options_and_odd_values(operation, odd):
    b = uneven_leaves(torch.float32)
    if getattr(operation, "keywords", {}).get("dtype") is not torch.int32:  # NaN has no integer.
        b["3"][2:, 1, 7] = odd
    call = functools.partial(operation, b, reduce=True)
    torch.testing.assert_close(in_blocks(call), call(), equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dim", [None, 0, 1])
def test_large_leaves_are_never_copied_whole(name, dim):
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.nbytes = max(self.nbytes, 0 if func.is_view else result.nbytes)
            return result

    b = BatchedDict(x=torch.ones(10_000, 2, 256), y=torch.ones(10_000, 2, dtype=torch.half), batch_dims=2)
    with Largest() as largest:
        getattr(b, name)(dim=dim, reduce=True)
    assert 0 < largest.nbytes <= b.nbytes / 8
