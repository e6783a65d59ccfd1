"""Operations along a `Ragged`'s own dims, against the same operations on its list of rows: values and gradients.

The oracle is a tree: a list for each batch dimension and outer level, around a tensor for each innermost run.
"""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

import keyedbatch as kb
from keyedbatch import Ragged
from keyedbatch._ragged.runs import LONG_RUN
from tests.ragged.reference import deep_map, flat

BOUNDS = st.none() | st.integers(-5, 5)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(1, 3))


def chunks(items, lengths):
    items = iter(items)
    return [[next(items) for _ in range(length)] for length in lengths]


def tree_of(ragged):
    lengths = [level.flatten().tolist() for level in ragged.lengths]
    items = list(ragged.values.split(lengths[-1])) if lengths[-1] else []
    for level in reversed(lengths[:-1]):
        items = chunks(items, level)
    size = ragged.batch_size
    for dim in range(len(size) - 1, 0, -1):
        items = chunks(items, [size[dim]] * math.prod(size[:dim]))
    return items


@st.composite
def raggeds(draw, like=None, keep=0):
    """Random doubles in short or long runs. `like` gives the batch size, the features and the first `keep` levels."""
    size = draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)) if like is None else like.batch_size
    depth = draw(st.integers(1, 3)) if like is None else len(like.lengths)
    features = draw(st.sampled_from([(), (), (2,), (2, 3)])) if like is None else like.values.shape[1:]
    levels, count = [], math.prod(size)
    for number in range(depth):
        scale = draw(st.sampled_from([1, 1, 2 * LONG_RUN])) if number == depth - 1 else 1
        level = torch.tensor(draw(st.lists(st.integers(0, 3), min_size=count, max_size=count)), dtype=torch.long)
        levels.append(like.lengths[number] if number < keep else (level * scale).view(-1 if number else size))
        count = int(levels[-1].sum())
    generator = torch.Generator().manual_seed(count + keep)
    values = torch.randn(count, *features, dtype=torch.double, generator=generator)
    return Ragged.from_lengths(values.requires_grad_(draw(st.booleans())), *levels)


def rank(ragged):
    return ragged.ndim + ragged.values.ndim - 1


def along(tree, dim, on_list, on_tensor):
    """Call `on_list(items)` or `on_tensor(run, axis)`, whichever holds `dim`."""
    if isinstance(tree, torch.Tensor):
        return on_tensor(tree, dim)
    return on_list(tree) if dim == 0 else [along(part, dim - 1, on_list, on_tensor) for part in tree]


def zip_trees(fn, trees, levels=math.inf):
    if levels == 0 or not isinstance(trees[0], list):
        return fn(*trees)
    return [zip_trees(fn, parts, levels - 1) for parts in zip(*trees, strict=True)]


def assert_agree(found, expected, *sources):
    """`found`, a `Ragged` or a tensor, has the nesting, the values and the gradients of the tree `expected`."""
    assert deep_map(lambda _: False, found.tolist()) == deep_map(
        lambda t: deep_map(lambda _: False, t.tolist()), expected
    )
    ours = (found.values if isinstance(found, Ragged) else found).flatten()
    parts = [part.flatten() for part in flat(expected)]
    if not parts:
        return
    theirs = torch.cat(parts)
    assert_close(ours, theirs)
    leaves = [source.values if isinstance(source, Ragged) else source for source in sources]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if theirs.requires_grad:
        weights = torch.arange(len(ours), dtype=ours.dtype).cos()
        assert_close(*[torch.autograd.grad(t, leaves, weights, materialize_grads=True) for t in (ours, theirs)])


def shares_memory(a, b):
    return a.values.numel() > 0 and a.values.untyped_storage().data_ptr() == b.values.untyped_storage().data_ptr()


def levels_of(ragged):
    return st.integers(len(ragged.batch_size), ragged.ndim - 1)


def index_tree(tree, items):
    if isinstance(tree, torch.Tensor) or not items:
        return tree[tuple(items)] if items else tree
    first, *rest = items
    return (
        [index_tree(part, rest) for part in tree[first]] if isinstance(first, slice) else index_tree(tree[first], rest)
    )


@given(st.data(), raggeds())
def test_a_slice_of_a_level_is_a_copy_of_each_run_s_slice(data, r):
    index = (*[slice(None)] * data.draw(levels_of(r)), data.draw(SLICES.filter(lambda s: s != slice(None))))
    assert_agree(r[index], index_tree(tree_of(r), index), r)
    assert not shares_memory(r[index], r)


def indices(r):
    items = st.one_of(SLICES, st.just(slice(None)), st.integers(-1, 0))
    return st.lists(items, min_size=1, max_size=rank(r)).map(tuple)


@given(st.data(), raggeds())
def test_ints_and_slices_in_every_dim(data, r):
    index = data.draw(indices(r))
    try:
        expected = index_tree(tree_of(r), index)
    except IndexError:
        with pytest.raises(IndexError):
            r[index]
        return
    assume(flat(expected))
    assert_agree(r[index], expected, r)


@given(st.data(), raggeds())
def test_an_ellipsis_counts_from_the_end(data, r):
    index = data.draw(st.lists(SLICES, min_size=1, max_size=rank(r)))
    assert r[(..., *index)] == r[(*[slice(None)] * (rank(r) - len(index)), *index)]


@given(st.data(), raggeds(), st.booleans())
def test_a_write_reaches_the_values_that_a_read_gives(data, r, through_view):
    r = r.detach().clone()
    target = r[::2] if through_view else r
    index, twin = data.draw(indices(r)), r.clone()
    try:
        parts = flat(index_tree(tree_of(twin)[:: 2 if through_view else 1], index))
        target[index]
    except IndexError:
        with pytest.raises(IndexError):
            target[index] = 7
    else:
        assume(parts)
        target[index] = target[index] * 2
        for part in parts:
            part *= 2
    assert r == twin


@given(st.data(), raggeds())
def test_narrow_with_numbers_for_each_row(data, r):
    dim, batch_dims = data.draw(levels_of(r)), len(r.batch_size)
    rows = flat(tree_of(r), batch_dims)
    shortest = [min(map(len, flat(row, dim - batch_dims)), default=0) for row in rows]
    lengths = [data.draw(st.integers(0, n)) for n in shortest]
    starts = [
        data.draw(st.integers(-n, n - k).filter(lambda s, k=k: s >= 0 or s + k <= 0)) for n, k in zip(shortest, lengths)
    ]
    found = r.narrow(dim, *[torch.tensor(numbers).view(r.batch_size) for numbers in (starts, lengths)])
    expected = [
        deep_map(lambda run, s=s, k=k: run[s:][:k], row, dim - batch_dims) for row, s, k in zip(rows, starts, lengths)
    ]
    assert_agree(found[torch.ones(r.batch_size, dtype=torch.bool)], expected, r)


@given(st.data(), raggeds())
def test_taking_rows(data, r):
    rows = data.draw(st.lists(st.integers(0, len(r) - 1), min_size=1, max_size=4))
    assert_agree(r[rows], [tree_of(r)[row] for row in rows], r)


@given(raggeds())
def test_filtering(r):
    def positive(t):
        return t[(slice(None), *[0] * (t.ndim - 1))] > 0

    assert_agree(r[r.with_values(positive(r.values))], deep_map(lambda run: run[positive(run)], tree_of(r)), r)


@given(st.data(), raggeds())
def test_flip(data, r):
    dim = data.draw(st.integers(0, rank(r) - 1))
    expected = along(tree_of(r), dim, lambda items: items[::-1], torch.Tensor.flip)
    assert_agree(torch.flip(r, [dim - rank(r)]), expected, r)
    assert not shares_memory(r.flip(dim), r)


@given(st.data(), raggeds())
def test_cat_along_levels_and_features(data, r):
    dim = data.draw(st.integers(len(r.batch_size), rank(r) - 1))
    parts = [r, *data.draw(st.lists(raggeds(r, dim - len(r.batch_size)), max_size=2))]

    def join(*items):
        return flat(list(items), 2) if isinstance(items[0], list) else torch.cat(items, dim - r.ndim + 1)

    found = torch.cat(parts, dim - rank(r))
    assert_agree(found, zip_trees(join, [tree_of(part) for part in parts], dim), *parts)
    assert found == kb.cat(parts, dim) and not shares_memory(found, r)


@given(st.data(), raggeds())
def test_stack_is_undone_by_an_index(data, r):
    dim = data.draw(st.integers(0, rank(r)))
    other = data.draw(raggeds(r, dim - len(r.batch_size)))
    stacked = torch.stack([r, other], dim - rank(r) - 1)
    assert [stacked[(*[slice(None)] * dim, n)].tolist() for n in (0, 1)] == [r.tolist(), other.tolist()]


@given(raggeds(), st.booleans())
def test_a_tensor_is_joined_to_every_innermost_run_of_its_row(r, first):
    batch_dims, features = len(r.batch_size), r.values.shape[1:]
    ends = torch.randn(*r.batch_size, *[1] * (len(r.lengths) - 1), 2, *features, dtype=torch.double).requires_grad_()
    order = slice(None, None, -1 if first else 1)

    def join(row, end):
        return deep_map(lambda run: torch.cat([run, end.view(2, *features)][order]), row)

    expected = zip_trees(join, [tree_of(r), ends], batch_dims)
    assert_agree(kb.cat([r, ends][order], r.ndim - 1), expected, r, ends)


@given(raggeds())
def test_a_tensor_with_a_number_for_each_row(r):
    features = r.values.shape[1:]
    scale = torch.randn(*r.batch_size, *[1] * len(r.lengths), *features, dtype=torch.double).requires_grad_()
    expected = zip_trees(
        lambda row, s: deep_map(lambda run: s.view(features) * run, row), [tree_of(r), scale], len(r.batch_size)
    )
    assert_agree(scale * r, expected, r, scale)
    assert r.detach().clone().mul_(scale.detach()) == scale * r


def reduced(how, tensor, axes, keepdim):
    """Torch's result, or 0 where it has none for an empty tensor."""
    if how in ("mean", "amax", "amin") and len(tensor) == 0 and 0 in axes:
        how = "sum"
    return getattr(torch, how)(tensor, axes, keepdim)


@pytest.mark.parametrize("how", ["sum", "mean", "amax", "amin", "any", "all", "logsumexp"])
@given(st.data(), raggeds())
def test_reductions(how, data, r):
    first = data.draw(st.integers(0, rank(r) - 1))
    features = [dim for dim in range(r.ndim, rank(r)) if dim == first or (dim > first and data.draw(st.booleans()))]
    axes = [0] * (first < r.ndim) + [dim - r.ndim + 1 for dim in features]
    dims = (*range(first, r.ndim), *features)
    source = r > 0 if how in ("any", "all") else r
    nothing = source.values[:0]
    expected = deep_map(
        lambda part: reduced(how, torch.cat([nothing, *flat(part)]), axes, False), tree_of(source), first
    )
    found = getattr(torch, how)(source, dims)
    assert isinstance(found, Ragged) == (first > len(r.batch_size))
    assert_agree(found, expected, r)


@given(st.data(), raggeds())
def test_a_result_with_keepdim_broadcasts_back(data, r):
    first = data.draw(st.integers(0, r.ndim - 1))

    def centred(part):
        total = torch.cat([r.values[:0], *flat(part)]).sum(0)
        return deep_map(lambda run: total - run, part)

    assert_agree(r.sum(tuple(range(first, r.ndim)), keepdim=True) - r, deep_map(centred, tree_of(r), first), r)


@pytest.mark.parametrize("how", ["argmax", "argmin"])
@given(st.data(), raggeds())
def test_positions_of_extremes_take_the_first_of_ties(how, data, r):
    r = torch.cat([r.round(), r.values.new_zeros(*[1] * r.ndim, *r.values.shape[1:])], r.ndim - 1)
    dim = data.draw(st.integers(r.ndim - 1, rank(r) - 1))
    assert_agree(getattr(r, how)(dim), along(tree_of(r), dim, None, getattr(torch, how)))


@pytest.mark.parametrize("how", ["cumsum", "softmax", "log_softmax"])
@given(st.data(), raggeds())
def test_scans(how, data, r):
    dim, fn = data.draw(st.integers(r.ndim - 1, rank(r) - 1)), getattr(torch, how)
    assert_agree(fn(r, dim - rank(r)), along(tree_of(r), dim, None, fn), r)


@given(raggeds())
def test_cumsum_of_integers_is_exact_when_earlier_rows_overflow(r):
    r = (r.detach().tanh() * 2.0**62).long()
    assert r.cumsum(r.ndim - 1).tolist() == deep_map(lambda run: run.cumsum(0).tolist(), tree_of(r))


@given(st.data(), raggeds())
def test_positions_and_row_ids(data, r):
    def filled(tree, number):
        return deep_map(lambda run: [number] * len(run), tree)

    dim = data.draw(levels_of(r))
    expected = along(
        tree_of(r), dim, lambda items: [filled(x, n) for n, x in enumerate(items)], lambda run, _: [*range(len(run))]
    )
    assert r.positions(dim).tolist() == expected
    assert r.positions() == r.positions(r.ndim - 1)
    rows = flat(tree_of(r), len(r.batch_size))
    assert flat(r.row_ids().tolist(), len(r.batch_size)) == [filled(row, n) for n, row in enumerate(rows)]


@given(raggeds(), st.sampled_from(["left", "right"]))
def test_padding_to_a_length_and_back(r, side):
    options = {"side": side, "length": 6 * LONG_RUN + 1, "multiple_of": 4}
    padded, mask = r.padded(9, **options), r.mask(**options)
    assert mask.shape[-1] == 6 * LONG_RUN + 4 and (padded[~mask] == 9).all()
    assert r.with_padded(padded, side=side) == r

    def without_empty_runs(tree):
        parts = [without_empty_runs(part) for part in tree] if isinstance(tree, list) else None
        return tree if parts is None else [part for part in parts if len(part)]

    back = Ragged.from_padded(padded, mask, batch_dims=len(r.batch_size))
    assert_agree(back, deep_map(without_empty_runs, tree_of(r), len(r.batch_size)), r)


@given(raggeds(), st.data())
def test_unsqueeze_and_squeeze_are_indices(ragged, data):
    dim = data.draw(st.integers(0, rank(ragged)))
    wider = torch.unsqueeze(ragged, dim - data.draw(st.sampled_from([0, rank(ragged) + 1])))
    assert wider == ragged[(slice(None),) * dim + (None,)] and rank(wider) == rank(ragged) + 1
    if len(wider.batch_size) <= dim < wider.ndim:
        with pytest.raises(ValueError, match="is ragged"):
            wider.squeeze(dim)
    else:
        assert torch.squeeze(wider, dim) == ragged


@given(raggeds(), st.data())
def test_split_and_unbind_are_undone_by_cat(ragged, data):
    dim = data.draw(st.sampled_from([*range(len(ragged.batch_size)), *range(ragged.ndim, rank(ragged))]))
    size = ragged.padded().shape[dim]
    parts = torch.split(ragged, data.draw(st.sampled_from([1, 2, [0, size], torch.tensor([size - 1, 1])])), dim)
    assert torch.cat(parts, dim) == ragged
    expected = [ragged[(slice(None),) * dim + (index,)].tolist() for index in range(size)]
    assert [part.tolist() for part in torch.unbind(ragged, dim)] == expected


@given(raggeds(), st.data())
def test_gather_is_that_of_the_padded_form(ragged, data):
    assume(ragged.values.ndim > 1)
    dim = data.draw(st.integers(ragged.ndim, rank(ragged) - 1))
    index = ragged.with_values(torch.randint(ragged.values.shape[dim - ragged.ndim + 1], ragged.values.shape))
    found = torch.gather(ragged, dim, index)
    assert found == ragged.with_padded(ragged.padded().gather(dim, index.padded()))
    assert found.values.requires_grad == ragged.values.requires_grad


@pytest.mark.parametrize("scale", [1, 2 * LONG_RUN])
def test_operands_stay_resizable(scale):
    ragged = Ragged.from_lengths(torch.ones(5 * scale), [2 * scale, 3 * scale])
    start, length, rows = torch.tensor([0, 1]), torch.tensor([1, 2]), torch.tensor([1, 0])
    ragged.narrow(1, start, length), ragged[:, start:length], kb.BatchedDict(r=ragged, id=["a", "b"])[rows]
    kb.BatchedDict(r=ragged).windows(rows, [0])
    assert [tensor.resize_(100).numel() for tensor in (start, length, rows)] == [100] * 3


@pytest.mark.parametrize("scale", [1, 2 * LONG_RUN])
def test_rows_are_read_after_a_move_to_shared_memory(scale):
    runs = [torch.arange(n * scale) for n in range(200)]
    ragged = Ragged(runs)
    ragged[[3, 1]]
    ragged.share_memory_()
    litter = [torch.full((200,), -1) for _ in range(50)]  # These take the memory that the lengths have left.
    assert ragged[[199, 5]].tolist() == [runs[199].tolist(), runs[5].tolist()] and len(litter) == 50
