"""Chosen cases for operations along a `Ragged`'s own dims: precision, dtypes, writes, spellings and refusals."""

import math
import sys
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import ones, tensor
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from keyedbatch import BatchedDict, Ragged
from keyedbatch._ragged.runs import LONG_RUN

ROWS = [[1, 2, 3], [4], [5, 6]]
DOCS = [[[1, 2], [3]], [[4, 5, 6], []]]
NUMERIC = ["sum", "mean", "amax", "amin", "logsumexp", "cumsum", "softmax", "log_softmax"]


def rows():
    return Ragged(ROWS)


def docs():
    return Ragged(DOCS, names=["doc", "line", "word"])


def listed(result):
    return list(result) if isinstance(result, Ragged) else list(result.unbind())


@pytest.mark.parametrize("how", [*NUMERIC, "argmax", "argmin"])
@pytest.mark.parametrize("length", [3, 2 * LONG_RUN])
@pytest.mark.parametrize("grad", [False, True])
def test_one_row_s_extreme_values_stay_in_it(how, length, grad):
    runs = [torch.randn(length) for _ in range(7)]
    runs[0][1], runs[2][1], runs[3][1], runs[4][:], runs[5][:2] = math.nan, math.inf, -math.inf, -math.inf, 3e38
    runs = [run.requires_grad_(grad) for run in runs]
    found, expected = listed(getattr(Ragged(runs), how)(1)), [getattr(run, how)(0) for run in runs]
    assert_close(found, expected, equal_nan=True)
    if found[0].requires_grad:
        ours, theirs = [torch.autograd.grad(sum(t.square().sum() for t in ts), runs) for ts in (found, expected)]
        assert_close([ours[1], ours[6]], [theirs[1], theirs[6]])


@pytest.mark.parametrize("how", NUMERIC)
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize(("features", "short_rows"), [((), 0), ((2,), 0), ((), 100)])
def test_half_precision_accumulates_in_float32(how, dtype, features, short_rows):
    runs = [torch.rand(n, *features).to(dtype) for n in (3000, *[1] * short_rows)]
    assert_close(listed(getattr(Ragged(runs), how)(1)), [getattr(run.float(), how)(0).to(dtype) for run in runs])


def test_the_gradient_of_a_half_precision_operand_accumulates_in_float32():
    scale = ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    (Ragged([ones(1024, dtype=torch.bfloat16)]) * scale).sum().backward()
    assert scale.grad.item() == 1024


@pytest.mark.parametrize("grad", [False, True])
def test_a_long_sum_does_not_drift(grad):
    assert_close(Ragged([torch.full((10**6,), 0.1, requires_grad=grad)]).sum(1), tensor([1e5]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.half, torch.double])
@pytest.mark.parametrize("how", ["sum", "amax", "amin", "any", "all", "logsumexp", "cumsum"])
def test_results_have_torch_s_dtypes(how, dtype):
    r = rows().to(dtype)
    like = torch.bool if how in ("any", "all") else getattr(r[0], how)(0).dtype
    assert_close(listed(getattr(r, how)(1)), [getattr(row, how)(0).to(like) for row in r])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.complex128])
@pytest.mark.parametrize("length", [2, 4 * LONG_RUN])
@pytest.mark.parametrize("features", [(), (3,)])
def test_every_dtype_is_cut_and_joined(dtype, length, features):
    runs = [torch.randint(4, (n, *features)).to(dtype) for n in (length, 0, length + 1)]
    r = Ragged(runs)
    joined = torch.cat([r[:, :1], r[r.positions() > 0]], 1)
    assert joined.dtype == dtype and joined.tolist() == r.flip(1).flip(1).tolist() == [run.tolist() for run in runs]
    assert r[[2, 0]][:, 1:].padded()[0].tolist() == runs[2][1:].tolist()


@pytest.mark.parametrize(
    "view", [lambda t: t[:, 0], lambda t: t[:, 0].contiguous().conj(), lambda t: t.t().conj().imag.t()]
)
def test_long_runs_of_strided_and_lazy_views(view):
    values = view(torch.randn(8 * LONG_RUN, 2, dtype=torch.cfloat))
    assert_close(Ragged.from_lengths(values, [len(values)])[:, 1:].values, values[1:])


def test_forward_gradients_through_long_runs():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.randn(4 * LONG_RUN), ones(4 * LONG_RUN))
        total = Ragged.from_lengths(dual, [4 * LONG_RUN])[:, 1:].sum(1)
        assert torch.autograd.forward_ad.unpack_dual(total).tangent.tolist() == [4 * LONG_RUN - 1]


def test_second_gradients():
    def chain(values):
        r = Ragged.from_lengths(values, [3, 0, 2])
        return (torch.cat([r[:, 1:], r.flip(1)], 1).cumsum(1).softmax(1) * r.mean(1, True)).sum(1) + r.logsumexp(
            1
        ).exp()

    assert torch.autograd.gradgradcheck(lambda v: chain(v)[::2], torch.randn(5, dtype=torch.double, requires_grad=True))


@pytest.mark.parametrize("cut", [lambda r, m: r[:, 1:], lambda r, m: r[[1, 0]], lambda r, m: r[m]])
def test_long_runs_need_no_index_of_their_values(cut):
    r = Ragged([ones(100_000, dtype=torch.uint8)] * 2)
    mask = r > 0
    assert allocated(lambda: cut(r, mask)) < 1.3 * 200_000


def allocated(call):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        tracemalloc.start()
        call()
        by_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return by_numpy + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


@pytest.mark.parametrize("index", [np.s_[:, -1], np.s_[[2, 0], :10], np.s_[::2, :10], np.s_[::2, ..., 5:10]])
@pytest.mark.parametrize("lengths", [[[10**6] * 3], [[1, 1, 1], [10**6] * 3]])
def test_a_cut_costs_only_the_values_that_it_picks(index, lengths):
    r = Ragged.from_lengths(ones(3 * 10**6, dtype=torch.uint8), *lengths)
    index = index if ... in index else (index[0], ..., index[1])
    assert allocated(lambda: r[index]) < 100_000
    assert allocated(lambda: r.__setitem__(index, 0)) < 100_000
    assert r[index].sum() == 0


def with_features():
    return Ragged.from_lengths(torch.arange(12.0).view(6, 2), [3, 1, 2])


@pytest.mark.parametrize("picks", [np.s_[:], np.s_[:2], np.s_[::2]])
@pytest.mark.parametrize(
    "cut",
    [
        lambda r, picks: r[picks, :, 0],
        lambda r, picks: r[picks][..., 0],
        lambda r, picks: r[picks, ..., None],
        lambda r, picks: r[picks].narrow(2, 0, 2),
    ],
)
def test_an_index_into_features_is_a_copy_whatever_the_layout(picks, cut):
    r = with_features()
    cut(r, picks).mul_(0)
    assert r == with_features()


def test_a_new_level_is_a_copy():
    r = docs()
    r[:, :, None].mul_(0)
    assert r.tolist() == DOCS


def test_assigning_to_features():
    r = with_features()
    r[..., 0] = 0
    r[::2][..., 0] += 1
    r[1:, :, 1] *= 2
    assert r.tolist() == [[[1, 1], [1, 3], [1, 5]], [[0, 14]], [[1, 18], [1, 22]]]


def test_a_list_picks_inner_rows_of_one_row_for_a_write():
    r = docs()
    r[0, [1, 0], 0] = tensor([8, 9])
    assert r.tolist() == [[[9, 2], [8]], DOCS[1]]


def test_the_mean_of_large_integers():
    r = Ragged([[1_700_000_000 * 10**9] * 6, []])
    assert_close([r.mean(1), r.pool("mean")], [tensor([1.7e18, 0])] * 2)


@pytest.mark.parametrize(("length", "features"), [(100_000, 2), (3_000_000, 1)])
def test_a_long_sum_with_features_does_not_drift(length, features):
    r = Ragged.from_lengths(torch.full((length, features), 0.1), [length])
    assert_close(r.sum(1), torch.full((1, features), length / 10))
    assert_close(r.mean(1), torch.full((1, features), 0.1))


@pytest.mark.parametrize("how", ["amax", "amin"])
@pytest.mark.parametrize("extreme", [-math.inf, 0.0, math.inf])
def test_an_extreme_gets_the_whole_gradient(how, extreme):
    values = torch.full((3,), extreme, requires_grad=True)
    getattr(Ragged.from_lengths(values, [1, 0, 2]), how)(1).sum().backward()
    assert values.grad.tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize("how", ["amax", "amin"])
def test_forward_and_second_gradients_of_extremes_beside_an_empty_run(how):
    def extremes(values):
        return getattr(Ragged.from_lengths(values, [1, 0, 2]), how)(1).square()

    values = tensor([1.0, 2.0, 3.0], dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(extremes, values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(extremes, values)


def test_logsumexp_of_complex_numbers():
    runs = [torch.randn(n, dtype=torch.cfloat) + 200 for n in (3, 1)]
    assert_close(listed(Ragged(runs).logsumexp(1)), [run.logsumexp(0) for run in runs])


def test_empty_runs():
    r = Ragged([[], [-2.0]])
    found = {how: getattr(r, how)(1).tolist()[0] for how in ["sum", "mean", "amax", "amin", "any", "all", "logsumexp"]}
    assert found == {"sum": 0, "mean": 0, "amax": 0, "amin": 0, "any": False, "all": True, "logsumexp": -math.inf}
    assert (r[:1].amax().item(), r[:1].mean().item()) == (0, 0)


@pytest.mark.parametrize("count", [2, 8, 9, 200])
def test_joining_few_and_many_operands(count):
    joined = torch.cat([rows() + n for n in range(count)], 1)
    assert joined.tolist() == [[x + n for n in range(count) for x in row] for row in ROWS]


@pytest.mark.parametrize("total", [6, 5000])
@pytest.mark.parametrize("features", [(), (2,), (1, 1)])
@pytest.mark.parametrize("dtype", [torch.long, torch.bfloat16])
def test_padding_few_and_many_elements(total, features, dtype):
    runs = [torch.randint(9, (n, *features)).to(dtype) for n in (total - 5, 0, 5)]
    assert_close(Ragged(runs).padded(-1, side="left"), pad_sequence(runs, True, -1, "left"))


def test_no_rows():
    r = rows()[:0]
    for result in r[:, 1:], r[:, 0], torch.cat([r, r], 1), r.argmax(1), r.cumsum(1), r.flip(1), r * ones(0, 1):
        assert result.tolist() == []


def test_lists_that_hold_nothing_have_no_say_in_a_join():
    boxes, nothing = Ragged([ones(2, 4, dtype=torch.int8), ones(1, 4, dtype=torch.int8)]), Ragged([[], []])
    for other in boxes, docs():
        joined = torch.cat([nothing, other, nothing], 1)
        assert joined == other and joined.dtype == other.dtype


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda r: r[..., -1], [3, 4, 6]),
        (lambda r: r[:, np.int64(0)], [1, 4, 5]),
        (lambda r: r[[2, 0], 1:], [[6], [2, 3]]),
        (lambda r: r[:, : tensor([2, 0, -1])], [[1, 2], [], [5]]),
        (lambda r: r[:, tensor([2, 9, -1]) :], [[3], [], [6]]),
        (lambda r: r[:, :: sys.maxsize], [[1], [4], [5]]),
        (lambda r: r[:, -(10**30) : 10**30], ROWS),
        (lambda r: (r - 1).to(torch.uint16).all(1), [False, True, True]),
        (lambda r: torch.cat([r, tensor([])], 1), ROWS),
        (lambda r: torch.cat([tensor([]), r]), ROWS),
        (lambda r: torch.cat([Ragged([[], [], []]), ones(3, 1, 2)], 1), [[[1.0, 1.0]]] * 3),
        (lambda r: r[:, :1, None], [[[1]], [[4]], [[5]]]),
        (lambda r: torch.narrow(r, -1, -1, 1), [[3], [4], [6]]),
        (lambda r: torch.narrow(r, 1, tensor([1, 0, 0]), 1), [[2], [4], [5]]),
        (lambda r: r.narrow(0, -2, 1), [[4]]),
        (lambda r: r[..., None].narrow(2, 0, 0)[1], [[]]),
        (lambda r: torch.concatenate([r[:, :1], tensor([[7], [8], [9]])], axis=-1), [[1, 7], [4, 8], [5, 9]]),
        (lambda r: torch.cat([r[:2, 2:, None], tensor([[[7]], [[8]]])], -1), [[[3, 7]], []]),
        (lambda r: torch.sum(input=r, axis=1, keepdims=True), [[6], [4], [11]]),
        (lambda r: r.sum(1, dtype=torch.double), [6.0, 4.0, 11.0]),
        (lambda r: r.mean(), 3.5),
        (lambda r: r.argmax(), 5),
        (lambda r: F.softmax(r * 0.0, dim=1)[1:], [[1.0], [0.5, 0.5]]),
        (lambda r: r.flip(0, 1), [[6, 5], [4], [3, 2, 1]]),
        (lambda r: r * np.array([[1], [0], [-1]]), [[1, 2, 3], [0], [-5, -6]]),
        (lambda r: r.clamp(max=tensor([[2], [0], [9]])), [[1, 2, 2], [0], [5, 6]]),
        (lambda r: torch.where(r > 4, r, tensor([[7], [8], [9]])), [[7, 7, 7], [8], [5, 6]]),
        (lambda r: tensor([[7], [8], [9]]).where(r > 4, r), [[1, 2, 3], [4], [9, 9]]),
        (lambda r: torch.masked_fill(r, (r > 1) & (r < 5), 0), [[1, 0, 0], [0], [5, 6]]),
        (lambda r: r.masked_fill_(tensor([[True], [False], [False]]) | r.eq(6), 0), [[0, 0, 0], [4], [5, 0]]),
        (lambda r: (r / 2).long(), [[0, 1, 1], [2], [2, 3]]),
        (lambda r: (r % 2).bool().int(), [[1, 0, 1], [0], [1, 0]]),
        (lambda r: r.padded(dims=(1,), multiple_of=4), [1, 2, 3, 4, 5, 6, 0, 0]),
    ],
)
def test_spellings(call, expected):
    assert str(call(rows()).tolist()) == str(expected)


def test_names_follow():
    r = docs()
    for same in r[:, :1, :1], r.flip("doc"), torch.cat([r, r], 2), r.cumsum("word"), r.narrow("line", 0, 1):
        assert same.names == ["doc", "line", "word"]
    assert (r[:, 0].names, r.sum("word").names) == (["doc", "word"], ["doc", "line"])
    assert r[:, :, None].names == ["doc", "line", None, "word"]


def test_a_dense_operand_is_checked_against_the_outer_lengths():
    assert torch.cat([docs(), tensor([[[7], [8]], [[9], [0]]])], 2).tolist() == [
        [[1, 2, 7], [3, 8]],
        [[4, 5, 6, 9], [0]],
    ]
    with pytest.raises(ValueError, match="row 0 has length 2 in one and 3 in the other"):
        torch.cat([docs(), ones(2, 3, 1)], 2)


def test_from_padded_keeps_empty_rows_of_every_batch_dimension():
    r = Ragged.from_padded(docs().padded(), docs().mask().long(), names=["a", "b", "c"])
    assert (r.batch_size, r.tolist(), r.names) == ((2, 2), DOCS, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("index", "value", "expected"),
    [
        (np.s_[:, -1], 0, [[1, 2, 0], [0], [5, 0]]),
        (np.s_[:, 0], [7, 8, 9], [[7, 2, 3], [8], [9, 6]]),
        (np.s_[:, :2], tensor([[7], [8], [9]]), [[7, 7, 3], [8], [9, 9]]),
        (np.s_[:, 1:], [[7, 8], [], [9]], [[1, 7, 8], [4], [5, 9]]),
        (np.s_[::2, :2], tensor([[7, 8], [9, 0]]), [[7, 8, 3], [4], [9, 0]]),
        (np.s_[[2, 0], 1], tensor([8, 9]), [[1, 9, 3], [4], [5, 8]]),
        (np.s_[0, 1:], tensor([8, 9]), [[1, 8, 9], [4], [5, 6]]),
        (np.s_[0, 1:], [8, 9], [[1, 8, 9], [4], [5, 6]]),
        (np.s_[0, [1, 0]], 0, [[0, 0, 3], [4], [5, 6]]),
        (np.s_[0, [-1, 0]], [8, 9], [[9, 2, 8], [4], [5, 6]]),
        (np.s_[2, [False, True]], 9, [[1, 2, 3], [4], [5, 9]]),
        (np.s_[2, 0], 9, [[1, 2, 3], [4], [9, 6]]),
        (rows() > 3, 0, [[1, 2, 3], [0], [0, 0]]),
    ],
)
def test_a_write_inside_rows_reaches_every_view(index, value, expected):
    b = BatchedDict(r=rows())
    head, strided = b[:2], b[::2]
    b["r"][index] = value
    assert (b["r"].tolist(), head["r"].tolist(), strided["r"].tolist()) == (expected, expected[:2], expected[::2])


def test_a_write_from_overlapping_values_and_its_gradient():
    source = ones(6, requires_grad=True)
    r = rows().with_values(source * rows().values)
    r[:, 1:] = r[:, :-1]
    r.sum().backward()
    assert (r.tolist(), source.grad.tolist()) == ([[1, 1, 2], [4], [5, 5]], [2, 2, 0, 4, 10, 0])


@pytest.mark.parametrize(
    ("index", "value", "error", "match"),
    [
        (np.s_[:, 1], 0, IndexError, "row 1 has length 1"),
        (np.s_[:, 0], 0.5, ValueError, "cannot hold"),
        (np.s_[:, 0], [1.5, 2, 3], ValueError, "cannot hold"),
        (np.s_[:, 0], rows(), ValueError, "no ragged level"),
        (np.s_[:, :2], rows(), ValueError, "row 0 has length 2 in one and 3"),
        (np.s_[:, :2], ones(3, 2), ValueError, "row 1 has length 1 in one and 2"),
        (np.s_[::2, :1], "a", ValueError, "number"),
    ],
)
def test_a_refused_write_changes_nothing(index, value, error, match):
    r = rows()
    with pytest.raises(error, match=match):
        r[index] = value
    assert r.tolist() == ROWS


def test_share_memory_allows_writes_that_keep_lengths():
    r = rows().share_memory_()
    r[:, 0] = 0
    assert r.values.is_shared() and r.lengths[0].is_shared()
    with pytest.raises(ValueError, match="process"):
        r[0] = [1]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: rows()[:, 1], IndexError, "index 1 is out of range: row 1 has length 1"),
        (lambda: rows()[:, -3], IndexError, "index -3 is out of range: row 1 has length 1"),
        (lambda: rows()[1:, 1], IndexError, "row 1 has length 1"),
        (lambda: rows()[1:][:2, 1], IndexError, "row 0 has length 1"),
        (lambda: rows()[1:].__setitem__(np.s_[[1, 0], 1], 0), IndexError, "row 0 has length 1"),
        (lambda: rows()[1, 2], IndexError, "index 2 is out of range: row 1 has length 1"),
        (lambda: docs()[1, :, 5], IndexError, r"item \[0\] of row 1 has length 3"),
        (lambda: docs()[:, 1:, 0], IndexError, r"item \[1\] of row 1 has length 0"),
        (lambda: torch.stack([rows(), rows()], 1)[1, :, 1], IndexError, r"row \(1, 0\) has length 1"),
        (lambda: Ragged([[[1], []], [[], []]]).argmax((1, 2)), ValueError, "all the values.*row 1 has length 0"),
        (lambda: rows()[:, 10**30], IndexError, "row 0 has length 3"),
        (lambda: rows()[:, [0]], IndexError, "across rows"),
        (lambda: rows().narrow(1, 1, sys.maxsize), IndexError, "row 0 has length 3"),
        (lambda: rows().padded(length=-1), ValueError, "negative"),
        (lambda: docs().mask(length=(-1, 4)), ValueError, "negative"),
        (lambda: docs() * docs().sum(2), ValueError, "keepdim=True"),
        (lambda: torch.max(rows(), 1), TypeError, r"amax\(\).*argmax\(\)"),
        (lambda: torch.stack([rows(), tensor([])], 2), ValueError, "operand 1"),
        (lambda: rows()[None][:, :, 1], IndexError, r"row \(0, 1\) has length 1"),
        (lambda: docs()[:, :, 0], IndexError, r"item \[1\] of row 1 has length 0"),
        (lambda: rows()[:, 0, 0], IndexError, r"too many indices for a Ragged \[3, \*\]"),
        (lambda: rows()[:, ::-1], ValueError, "flip"),
        (lambda: rows()[:, : tensor([1, 2])], ValueError, r"one for each row in shape \(3,\)"),
        (lambda: rows()[..., None][[0], :, [0]], IndexError, "two steps"),
        (lambda: rows().narrow(1, 0, 2), IndexError, "row 1 has length 1"),
        (lambda: rows().narrow(1, 0, tensor([1, 1, -1])), IndexError, "row 2"),
        (lambda: rows().narrow(1, -2, 1), IndexError, "row 1"),
        (lambda: rows().narrow(0, 2, 2), IndexError, "size 3"),
        (lambda: rows().narrow(0, tensor([0, 1]), 1), ValueError, "not ragged"),
        (lambda: rows().sum(2), IndexError, r"dim 2 is out of range for a Ragged \[3, \*\]: expected -2 to 1"),
        (lambda: rows().sum(0), ValueError, r"dim=\(0, 1\).*padded"),
        (lambda: rows().sum((1, -1)), ValueError, "twice"),
        (lambda: docs().amax("line"), ValueError, r"dim=\(1, 2\)"),
        (lambda: docs().cumsum(1), ValueError, "innermost level, dim 2"),
        (lambda: docs().argmax(2), ValueError, r"empty run: item \[1\] of row 1"),
        (lambda: rows().softmax(1), ValueError, "float"),
        (lambda: rows().mean(1, dtype=torch.long), ValueError, "floating"),
        (lambda: torch.sum(rows(), 1, out=ones(3)), TypeError, "out="),
        (lambda: torch.add(rows(), 1, out=ones(3, 1)), ValueError, "out="),
        (lambda: rows().positions(0), ValueError, "row_ids"),
        (lambda: rows() * ones(3), ValueError, r"shape \(3, 1\)"),
        (lambda: rows() * ones(2, 1), ValueError, r"shape \(3, 1\)"),
        (lambda: rows() + rows()[:, :2], ValueError, "row 0 has length 3 in one and 2 in the other"),
        (lambda: rows() + rows()[..., None], ValueError, "feature"),
        (lambda: rows().masked_fill(rows() > 1, 0.5), ValueError, "cannot hold"),
        (lambda: torch.cat([rows(), rows()[:2]], 1), ValueError, r"number of rows.*\[3, \*\] and \[2, \*\]"),
        (lambda: torch.cat([rows(), ones(3)], 1), ValueError, r"operand 1 .* 2 dimensions"),
        (lambda: torch.cat([rows(), ones(3, 1)]), ValueError, "kb.Ragged"),
        (lambda: torch.cat([rows(), ones(3, 1, device="meta")], 1), ValueError, "to\\(\\)"),
        (lambda: torch.cat([rows()[..., None], ones(3, 1, 2)], 1), ValueError, "features"),
        (lambda: torch.cat([docs(), docs()[:, 1:]], -1), ValueError, "row 0 has length 2 in one and 1"),
        (lambda: rows().padded(length=2), ValueError, "row 0 has length 3"),
        (lambda: rows().mask(multiple_of=0), ValueError, "positive"),
        (lambda: Ragged.from_padded(ones(2, 3), ones(2, 2)), ValueError, r"\(2, 3\)"),
        (lambda: Ragged.from_padded(ones(2, 3), ones(2, 3) * 2), ValueError, "mask != 0"),
        (lambda: Ragged.from_padded(ones(2, 3), ones(2, 3), batch_dims=2), ValueError, "batch_dims"),
    ],
)
def test_errors(call, error, match):
    with pytest.raises(error, match=match):
        call()


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "expression",
    [
        "r[:, first:]",
        "r[rows, :2]",
        "r[rows, 0]",
        "r[rows, ::2]",
        "r.narrow(1, first, first)",
        "r.narrow(-1, 0, 1)",
        "torch.cat([r, plain], 1)",
        "torch.cat([plain, r], -1)",
        "r.padded()",
        "r.positions()",
        "r[rows]",
        "BatchedDict(r=r, n=first * 2).windows(rows, [-1, 0, 1], within='n')[0]['r']",
    ],
)
@pytest.mark.parametrize("nested", [[[1, 2, 3], [4, 5]], [[[1], [2, 3]], [[4, 5], [6]]]])
@pytest.mark.parametrize("marked", ["first level", "last level", "operands"])
def test_lengths_and_operands_of_a_tensor_subclass(expression, nested, marked):
    plain, operands = Ragged(nested), {"first": torch.tensor([1, 0]), "rows": torch.tensor([1, 0])}
    expected = eval(expression, globals(), {"r": plain, "plain": plain, **operands})
    levels = list(plain.lengths)
    if marked == "operands":
        operands = {name: tensor.as_subclass(Marked) for name, tensor in operands.items()}
    else:
        depth = 0 if marked == "first level" else -1
        levels[depth] = levels[depth].as_subclass(Marked)
    r = Ragged.from_lengths(plain.values, *levels)
    assert eval(expression, globals(), {"r": r, "plain": plain, **operands}).tolist() == expected.tolist()


def test_squeeze_takes_all_or_several_dims():
    r = Ragged([torch.ones(1, 1, 2, 1), torch.ones(1, 1, 2, 1)])
    assert r.squeeze() == r.squeeze((2, -1)) == Ragged([torch.ones(1, 2), torch.ones(1, 2)])
