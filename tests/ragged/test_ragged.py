import copy
import itertools
import math
import operator
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import ones, tensor
from torch.testing import assert_close

import keyedbatch as kb
from keyedbatch import Ragged
from tests.ragged import reference as ref

DOCS = [[[1, 2], [], [3]], [], [[4, 5, 6, 7]]]
NAMES = ["doc", "line", "word"]
ALL_DIMS = [None, (0, 1, 2), (0, 2), (1, 2), (2,)]
NESTED = ref.nested(depths=(2, 4)).filter(lambda nested: ref.depth_of(nested) > 1)


def docs(values=None):
    ragged = Ragged(DOCS, names=NAMES)
    return ragged if values is None else ragged.with_values(values)


def draw_dims(data, depth):
    return [dim for dim in range(depth - 1) if data.draw(st.booleans())] + [depth - 1]


@given(NESTED)
def test_parts_match_the_reference(nested):
    ragged, depth = Ragged(nested), ref.depth_of(nested)
    lengths = [list(map(len, ref.flat(nested, level))) for level in range(1, depth)]
    assert (len(ragged), ragged.ndim, ragged.tolist()) == (len(nested), depth, nested)
    assert ragged.values.tolist() == ref.flat(nested)
    assert [level.tolist() for level in ragged.lengths] == lengths
    assert [level.tolist() for level in ragged.offsets] == [[0, *itertools.accumulate(level)] for level in lengths]
    assert [row.tolist() for row in ragged] == nested
    assert Ragged.from_lengths(ragged.values, *lengths) == ragged


@given(st.data(), NESTED, ref.SIDES, st.sampled_from([(), (2,)]))
def test_refolding_matches_the_reference(data, nested, side, features):
    ragged, dims = Ragged(nested, dtype=torch.long), draw_dims(data, ref.depth_of(nested))
    folded = ref.refold(nested, dims)
    shape = ref.widths(folded, len(dims))
    expected = tensor(ref.fill(folded, shape, -100, side), dtype=torch.long).view(shape)
    if features:
        ragged = ragged.with_values(ragged.values[:, None].expand(-1, 2))
        expected = expected[..., None].expand(*shape, 2)
    padded, mask = ragged.padded(-100, dims=dims, side=side), ragged.mask(dims, side)
    assert_close(padded, expected)
    assert (list(mask.shape), mask.tolist()) == (shape, ref.mask(folded, shape, side))
    assert ragged.with_padded(padded * 2, dims, side=side) == ragged * 2


@given(st.data(), ref.nested(depths=(2, 4), min_size=1))
def test_refolding_matches_foldedtensor(data, nested):
    foldedtensor = pytest.importorskip("foldedtensor")
    names = tuple("abcd"[: ref.depth_of(nested)])
    dims = tuple(names[dim] for dim in draw_dims(data, len(names)))
    theirs = foldedtensor.as_folded_tensor(nested, full_names=names, data_dims=names, dtype=torch.long).refold(*dims)
    ours = Ragged(nested, names=names)
    assert_close(ours.padded(dims=dims), theirs.as_tensor())
    assert_close(ours.mask(dims), torch.as_tensor(theirs.mask))


@given(st.data(), st.lists(st.integers(1, 3), min_size=2, max_size=3), ref.SIDES)
def test_refolding_with_several_batch_dimensions(data, size, side):
    count = math.prod(size)
    rows = data.draw(st.lists(ref.lists(ref.SMALL, 2, max_size=2), min_size=count, max_size=count))
    ragged = Ragged(rows, names=NAMES, dtype=torch.long)[torch.arange(count).view(size)]
    nested = ref.deep_map(rows.__getitem__, torch.arange(count).view(size).tolist())
    assert (ragged.batch_size, ragged.tolist()) == (tuple(size), nested)
    dims = draw_dims(data, ragged.ndim)
    folded = ref.refold(nested, dims)
    shape = ref.widths(folded, len(dims))
    padded = ragged.padded(-1, dims=dims, side=side)
    assert (list(padded.shape), padded.tolist()) == (shape, ref.fill(folded, shape, -1, side))
    assert ragged.mask(dims, side).tolist() == ref.mask(folded, shape, side)
    assert ragged.with_padded(padded, dims, side=side) == ragged
    assert ragged.pool("sum").pool("sum").tolist() == ref.deep_map(lambda x: sum(ref.flat(x)), nested, len(size))


def test_dims_take_names_and_negative_numbers():
    for dims in ("doc", "word"), (0, -1), ["doc", 2]:
        assert docs().padded(dims=dims).tolist() == [[1, 2, 3, 0], [0, 0, 0, 0], [4, 5, 6, 7]]


@pytest.mark.parametrize("side", ["right", "left"])
def test_with_padded_takes_a_wider_tensor_with_new_features(side):
    wide = kb.pad(DOCS, length=(5, 8), side=side)
    result = docs().with_padded(torch.stack([wide, -wide], -1), side=side)
    assert result.tolist() == ref.deep_map(lambda x: [x, -x], DOCS)
    assert result.names == NAMES


@pytest.mark.parametrize("dims", ALL_DIMS)
def test_padded_is_a_copy(dims):
    ragged = docs()
    ragged.padded(dims=dims).zero_()
    assert ragged.tolist() == DOCS


POOLS = {"sum": sum, "mean": lambda run: sum(run) / max(len(run), 1), "max": lambda run: max(run, default=0)}


@pytest.mark.parametrize("how", POOLS)
@given(NESTED, st.sampled_from([torch.long, torch.int8, torch.double]))
def test_pool_matches_the_reference(how, nested, dtype):
    depth = ref.depth_of(nested)
    pooled = Ragged(nested, dtype=dtype).pool(how)
    expected = ref.deep_map(POOLS[how], nested, depth - 1)
    assert isinstance(pooled, Ragged if depth > 2 else torch.Tensor)
    assert pooled.tolist() == ref.deep_map(pytest.approx, expected)


@pytest.mark.parametrize(("how", "reduce"), [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)])
@pytest.mark.parametrize("dtype", [torch.double, torch.bfloat16, torch.half])
def test_pool_matches_torch_on_features_with_gradients(how, reduce, dtype):
    runs = [torch.rand(n, 2, 3, dtype=dtype, requires_grad=True) for n in (1, 3000, 2)]
    ours, theirs = Ragged(runs).pool(how), torch.stack([reduce(run, 0) for run in runs])
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours.sum(), runs), torch.autograd.grad(theirs.sum(), runs))


def test_pool_keeps_runs_apart_when_values_are_not_finite():
    ragged = Ragged([[math.nan, 1.0], [-math.inf], [], [2.0]])
    for how in POOLS:
        assert_close(ragged.pool(how), tensor([math.nan, -math.inf, 0, 2]), equal_nan=True)


def test_a_maximum_of_zero_gets_the_whole_gradient():
    values = tensor([0.0, -1.0, 0.0, 0.0], requires_grad=True)
    Ragged.from_lengths(values, [2, 0, 2]).pool("max").sum().backward()
    assert values.grad.tolist() == [1, 0, 0.5, 0.5]


@pytest.mark.parametrize("features", [(), (2,)])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("dims", ALL_DIMS)
def test_gradients_through_padded_and_with_padded(dims, side, features):
    values = torch.randn(7, *features, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(lambda v: docs(v).padded(3, dims=dims, side=side), values, fast_mode=True)
    padded = docs(values).padded(dims=dims, side=side).detach().requires_grad_()
    docs().with_padded(padded, dims, side=side).values.backward(values.detach())
    assert_close(padded.grad, padded.detach())


@pytest.mark.parametrize("how", POOLS)
def test_first_and_second_gradients_through_a_chain(how):
    def chain(values):
        picked = torch.cat([docs(values)[[2, 0, 0, 1]], docs(values)[:1]]).tanh()
        return picked.with_padded(picked.padded(dims=(0, 2)).cumsum(1), (0, 2)).pool(how).pool(how)

    values = torch.randn(7, 2, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(chain, values)
    assert torch.autograd.gradgradcheck(chain, values, fast_mode=True)


def test_use_in_inference_mode_does_not_break_training_later():
    ragged = docs(torch.ones(7, requires_grad=True))
    with torch.inference_mode():
        ragged[[2, 0]]
    ragged[[2, 0]].pool("mean").padded().sum().backward()
    assert ragged.values.grad.tolist() == [0.5, 0.5, 1, 0.25, 0.25, 0.25, 0.25]


INDICES = [0, -1, np.int64(2), tensor(2), slice(1, None), slice(None, -1), slice(2, 1), slice(None, None, 2), ..., None]
INDICES += [[2, 0, 0], [-1], [], range(2), np.array([1, 2]), tensor([2, -3]), tensor([2], dtype=torch.int32)]
INDICES += [[True, False, True], tensor([False] * 3), tensor([[0, 2], [2, 1]]), (slice(None), None), (0, ...)]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_indexing_picks_rows_as_a_tensor_does(index):
    assert docs()[index].tolist() == ref.deep_map(DOCS.__getitem__, torch.arange(3)[index].tolist())


def test_masks_follow_indexing():
    picked = Ragged([[1, 2], [3]])[[1, 0]]
    assert (picked.tolist(), picked.mask().tolist()) == ([[3], [1, 2]], [[True, False], [True, True]])
    assert picked[:1].padded().tolist() == [[3]]


@pytest.mark.parametrize("integer", [int, np.int64])
def test_integers_go_on_into_a_row(integer):
    assert docs()[integer(0), integer(2)].tolist() == [3]
    assert docs()[integer(2), 0, 1:3].tolist() == [5, 6]


@pytest.mark.parametrize("index", [3, -4, [3], tensor([0, 3]), tensor([-4]), [True, False], (0, 3), (slice(None), 0)])
def test_bad_indices(index):
    with pytest.raises(IndexError):
        docs()[index]


def test_names_follow():
    ragged = docs()
    for same in ragged[[1]], ragged[1:], ragged + 1, ragged.to(torch.half), torch.cat([ragged, ragged]):
        assert same.names == NAMES
    assert (ragged[0].names, ragged.pool("sum").names) == (NAMES[1:], NAMES[:2])
    assert kb.cat([ragged, ragged], "doc").tolist() == DOCS + DOCS


@pytest.mark.parametrize(
    ("index", "rows", "expected"),
    [
        (1, [[8], [9, 9]], [DOCS[0], [[8], [9, 9]], DOCS[2]]),
        (0, [], [[], [], DOCS[2]]),
        (-1, Ragged([[8], []]), [DOCS[0], [], [[8], []]]),
        (slice(2), [[], [[8]]], [[], [[8]], DOCS[2]]),
        ([2, 0], Ragged([[[8]], [[9]]]), [[[9]], [], [[8]]]),
        (tensor([True, False, True]), Ragged([[[8]]]), [[[8]], [], [[8]]]),
        (0, 9, [[[9, 9], [], [9]], [], DOCS[2]]),
    ],
)
def test_assigning_rows(index, rows, expected):
    ragged = docs()
    ragged[1:]  # Any cached offsets must not outlive the assignment.
    ragged[index] = rows
    assert [row.tolist() for row in ragged] == expected
    assert (ragged.names, ragged.dtype) == (NAMES, torch.long)


@pytest.mark.parametrize("rows", [[[0.5]], 0.5, [1], [[[1]]], "a", [[None]]])
def test_a_refused_assignment_changes_nothing(rows):
    ragged = docs()
    with pytest.raises(ValueError):
        ragged[0] = rows
    assert ragged.tolist() == DOCS


@given(
    st.integers(2, 4).flatmap(lambda depth: st.lists(ref.lists(ref.SMALL, depth, max_size=2), min_size=1, max_size=3))
)
def test_cat_joins_lists_even_if_some_hold_nothing(parts):
    raggeds = list(map(Ragged, parts))
    for cat in torch.cat, kb.cat, Ragged.cat:
        joined = cat(raggeds)
        assert joined.tolist() == ref.flat(parts, 2)
        assert joined.dtype == ref.dtype_of(ref.flat(parts))


def test_stack_and_promotion():
    a, b = Ragged([[1], [2, 3]]), Ragged([[], [0.5]])
    assert torch.stack([a, b]).tolist() == [[[1], [2, 3]], [[], [0.5]]]
    assert kb.stack([a, b], 1).tolist() == [[[1], []], [[2, 3], [0.5]]]
    assert torch.cat([a[:, None], b[:, None]], 1) == torch.stack([a, b], -2)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"])
def test_operators(name):
    op, ragged = getattr(operator, name), Ragged(DOCS, dtype=torch.double)
    for result, fn in (op(ragged, 2), lambda x: op(x, 2)), (op(2, ragged), lambda x: op(2, x)):
        assert result.tolist() == ref.deep_map(lambda x, fn=fn: pytest.approx(fn(x)), DOCS)
    assert op(ragged, docs()).tolist() == ref.deep_map(lambda x: op(x, x), DOCS)


@pytest.mark.parametrize(
    "fn", [torch.exp, F.relu, operator.neg, abs, lambda x: x.clamp(max=0.1), lambda x: tensor([2.0, 3.0]) * x]
)
def test_pointwise_functions_act_on_the_values(fn):
    values = torch.randn(7, 2)
    assert fn(docs(values)) == docs(fn(values))


def test_in_place_maths_writes_to_the_values():
    values = torch.ones(7)
    ragged = alias = docs(values)
    ragged += docs()
    assert ragged is alias and values.tolist() == list(range(2, 9))


def test_equality_is_one_bool_over_structure_and_values():
    assert (Ragged([[1], [2, 3]]) == Ragged([[1], [2, 3]])) is True
    for other in [[1, 2], [3]], [[1], [2, 4]], [[[1]], [[2, 3]]], [[1], [2, 3], []]:
        assert Ragged([[1], [2, 3]]) != Ragged(other)
    with pytest.raises(TypeError, match=r"eq\(\)"):
        operator.eq(docs(), 1)


def test_a_comparison_has_no_truth():
    with pytest.raises(ValueError, match="ambiguous"):
        bool(docs() > 9)


def test_rows_can_be_put_together_again():
    assert Ragged(list(docs())) == docs()
    assert torch.equal(kb.pad(list(docs())), docs().padded())


def test_to():
    assert docs().to(torch.half).dtype == torch.half
    moved = docs().to("meta")
    assert {t.device.type for t in (moved.values, *moved.lengths)} == {"meta"}
    assert Ragged(DOCS, device="meta").device.type == "meta"


@pytest.mark.parametrize("duplicate", [Ragged.clone, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_copies_are_independent(duplicate):
    ragged = docs()
    twin = duplicate(ragged)
    assert twin == ragged and twin.names == NAMES
    twin.values.zero_()
    assert ragged.tolist() == DOCS


def test_pickling_one_row_does_not_carry_the_others():
    assert len(pickle.dumps(Ragged([ones(256)] * 256)[:1])) < 4000


def test_from_lengths_shares_the_values():
    values = torch.arange(3)
    for lengths in [1, 2], (1, 2), range(1, 3), np.array([1, 2], "int32"), tensor([1, 2], dtype=torch.uint8):
        ragged = Ragged.from_lengths(values, lengths)
        assert ragged.values is values and ragged.tolist() == [[0], [1, 2]]


@pytest.mark.filterwarnings("ignore:.*prototype stage:UserWarning")
def test_jagged_round_trip_with_gradients():
    rows = [torch.randn(n, 2, requires_grad=True) for n in (2, 0, 3)]
    jagged = Ragged(rows).to_jagged()
    assert_close(list(jagged.unbind()), rows)
    back = Ragged.from_jagged(jagged * 2)
    assert back == Ragged(rows) * 2
    back.values.sum().backward()
    assert_close(rows[2].grad, torch.full((3, 2), 2.0))


def test_from_jagged_skips_holes():
    dense = torch.arange(8.0).view(2, 4)
    jagged = torch.nested.narrow(dense, 1, tensor([1, 0]), tensor([2, 3]), layout=torch.jagged)
    assert Ragged.from_jagged(jagged).tolist() == [[1, 2], [4, 5, 6]]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: Ragged([1, 2]), ValueError, "tensor"),
        (lambda: Ragged([ones(1, 2), ones(1, 3)]), ValueError, r"item \[1\].*kb.pad"),
        (lambda: Ragged(DOCS, names=["a"]), ValueError, "name"),
        (lambda: Ragged(DOCS, names=["a", "a", "b"]), ValueError, "name"),
        (lambda: Ragged.from_lengths(ones(3)), ValueError, "lengths"),
        (lambda: Ragged.from_lengths(ones(3), [1, 1]), ValueError, "sum"),
        (lambda: Ragged.from_lengths(ones(3), [4, -1]), ValueError, "negative"),
        (lambda: Ragged.from_lengths(ones(3), [3], [1, 2]), ValueError, r"lengths\[0\]"),
        (lambda: Ragged.from_lengths(ones(3), [1.5, 1.5]), ValueError, "integers"),
        (lambda: Ragged.from_jagged(ones(2, 2)), ValueError, "jagged"),
        (lambda: docs().to_jagged(), ValueError, "2 levels"),
        (lambda: docs().padded(0.5), ValueError, "cannot hold"),
        (lambda: docs().padded(dims=(0, 1)), ValueError, "last"),
        (lambda: docs().padded(dims=(1, 0, 2)), ValueError, "order"),
        (lambda: docs().padded(dims=()), ValueError, "dims"),
        (lambda: docs().padded(dims=(3,)), IndexError, "3"),
        (lambda: docs().mask(("page", "word")), IndexError, "page"),
        (lambda: docs().mask(side="up"), ValueError, "'up'"),
        (lambda: docs().with_values(ones(6)), ValueError, r"7.*\(6,\)"),
        (lambda: docs().with_values([1] * 6), ValueError, "tensor|values"),
        (lambda: docs().with_padded(ones(3, 3, 3)), ValueError, "dims"),
        (lambda: docs().with_padded(ones(3, 4)), ValueError, r"\(3, 3, 4\)"),
        (lambda: docs().with_padded(ones(2, 3, 4)), ValueError, r"\(3, 3, 4\)"),
        (lambda: docs().pool("min"), ValueError, "'min'"),
        (lambda: Ragged([[1], [2, 3]]) + Ragged([[1, 2], [3]]), ValueError, "lengths"),
        (lambda: docs() * ones(7), ValueError, "with_values"),
        (lambda: torch.cat([docs(), Ragged([[1]])]), ValueError, "levels"),
        (lambda: torch.cat([docs(), ones(1)]), ValueError, "Ragged"),
        (lambda: torch.cumprod(docs(), 0), TypeError, "with_values"),
    ],
)
def test_errors(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_clone_and_detach_are_torch_functions_too():
    ragged = kb.Ragged.from_lengths(torch.ones(3, requires_grad=True), [2, 1])
    cloned, detached = torch.clone(ragged), torch.detach(input=ragged)
    assert cloned == detached == ragged
    assert cloned.values.requires_grad and cloned.values.data_ptr() != ragged.values.data_ptr()
    assert not detached.values.requires_grad and detached.values.data_ptr() == ragged.values.data_ptr()


def test_a_0d_index_into_two_batch_dimensions_gives_a_view():
    ragged = kb.Ragged.from_lengths(torch.ones(4), torch.ones(2, 2, dtype=torch.long))
    ragged[torch.tensor(1)].mul_(5)
    assert ragged.values.tolist() == [1, 1, 5, 5]
