import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.strategies import (
    LENGTHS,
    Column,
    Tree,
    assert_matches,
    assert_refused,
    assert_same_gradients,
    attempt,
    calls,
    check_rows,
    dims,
    like,
    sample,
    snapshot,
    take,
    trees,
)


def joins(name):
    ours, theirs = getattr(kb, name), getattr(torch, name)
    return st.sampled_from(
        [ours, theirs, lambda parts, dim: theirs(tensors=tuple(parts), dim=dim), lambda p, dim: theirs(p, axis=dim)]
    )


def check_join(parts, join, oracle, dim, names):
    starts = itertools.accumulate([math.prod(part.size) for part in parts], initial=0)
    rows = attempt(oracle, [part.rows(start) for part, start in zip(parts, starts)], dim)
    batches = [part.build(reverse=number % 2) for number, part in enumerate(parts)]
    if isinstance(rows, Exception):
        with pytest.raises((ValueError, IndexError)):
            join(batches, dim)
    else:
        assert_same_gradients(assert_matches(join(batches, dim), take(parts, rows, names)), parts)


@given(trees(1), st.lists(LENGTHS, max_size=3), joins("cat"), st.data())
def test_cat(tree, lengths, join, data):
    dim = data.draw(dims(tree.ndim).filter(lambda d: tree.ndim > 1 or d in (0, -1)))
    varying = data.draw(st.sampled_from([dim % tree.ndim] * 4 + [0]))
    sizes = [(*tree.size[:varying], n, *tree.size[varying + 1 :]) for n in lengths]
    check_join([tree, *(like(tree, seed, size) for seed, size in enumerate(sizes))], join, torch.cat, dim, tree.names)


def with_columns(tree):
    """Stacking turns each constant but None into a column."""
    entries = dict(tree.entries)
    for key, value in entries.items():
        if isinstance(value, (Tree, str)):
            entries[key] = with_columns(value) if isinstance(value, Tree) else Column([value] * math.prod(tree.size))
    return Tree(tree.size, tree.names, entries)


@given(trees(), st.integers(0, 2), joins("stack"), st.data())
def test_stack(tree, count, join, data):
    dim = data.draw(dims(tree.ndim + 1))
    parts = [tree, *(like(tree, seed) for seed in range(count))]
    if tree.size and data.draw(st.sampled_from([False] * 7 + [True])):
        parts.append(like(tree, 5, (*tree.size[:-1], 5)))
    names = list(tree.names)
    names.insert(dim % (tree.ndim + 1), None)
    with_constants = [part.build(reverse=number % 2) for number, part in enumerate(parts)]
    check_join([with_columns(part) for part in parts], lambda _, d: join(with_constants, d), torch.stack, dim, names)


@given(trees(1, grad=False), st.sampled_from([kb.cat, torch.cat, kb.stack, torch.stack]))
def test_out_is_written_in_place(tree, join):
    parts = [tree.build(), like(tree, 1).build()]
    expected = snapshot(join(parts, -1))
    model = like(expected, 2)
    out = model.build()
    assert join(parts, -1, out=out) is out
    assert all(found is old for (found, _), old in zip(assert_matches(out, expected), model.tensors()))


@pytest.mark.parametrize(
    ("out", "error"),
    [
        (BatchedDict(x=torch.zeros(3), y=torch.zeros(3)), ValueError),
        (BatchedDict(x=torch.zeros(2), y=torch.zeros(2, 1)), ValueError),
        (BatchedDict(x=torch.zeros(2), y=[0, 0]), ValueError),
        (BatchedDict(x=torch.zeros(2)), KeyError),
    ],
)
def test_a_refused_out_is_unchanged(out, error):
    assert_refused(out, error, None, lambda: torch.cat([BatchedDict(x=[1.0], y=[0.5])] * 2, out=out))


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("other", "error", "match"),
    [
        (sample(extra=None), KeyError, "'extra'.*operand 1"),
        (sample(next={}), KeyError, r"\('next', 'n'\).*operand 1"),
        (sample(next={"n": torch.ones(2, 3, 4)}), ValueError, r"\('next', 'n'\)"),
        (sample(x=torch.ones(2, 3, 5)), ValueError, "'x'.*collate"),
        (sample(x=None), ValueError, "'x'"),
        (sample(x={"y": torch.ones(2, 3)}), ValueError, "'x'"),
        (sample(id=torch.ones(2, 3)), ValueError, "'id'"),
        (sample().with_batch_dims(1), ValueError, "with_batch_dims"),
        (BatchedDict(sample(), names=["env", "time"]), ValueError, "names"),
        (torch.ones(2, 3), ValueError, "tensor"),
    ],
)
def test_operands_that_differ_are_refused(join, swap, other, error, match):
    with pytest.raises(error, match=match):
        join([other, sample()] if swap else [sample(), other])


@pytest.mark.parametrize("join", [kb.cat, kb.stack])
@pytest.mark.parametrize("operands", [[], sample(), [{"x": torch.ones(1)}], [sample(), sample().to_dict()]])
def test_operands_must_be_a_sequence_of_containers(join, operands):
    with pytest.raises(ValueError, match="expected"):
        join(operands)


def test_constants():
    a, b = BatchedDict(x=[1], tag="a", none=None), BatchedDict(x=[2], tag="b", none=None)
    assert torch.cat([a, a]) == {"x": [1, 1], "tag": "a", "none": None}
    assert torch.stack([a, b]) == {"x": [[1], [2]], "tag": [["a"], ["b"]], "none": None}
    assert torch.stack([a[0], (b | {"none": "some"})[0]])["none"] == [None, "some"]
    assert torch.cat([a, b | {"tag": ["c"]}])["tag"] == ["a", "c"]
    with pytest.raises(ValueError, match=r"'tag'.*'a'.*'b'"):
        torch.cat([a, b])


def test_dtypes_are_promoted():
    parts = [BatchedDict(x=[1]), BatchedDict(x=[0.5])]
    assert torch.cat(parts)["x"].tolist() == torch.stack(parts)["x"].flatten().tolist() == [1.0, 0.5]


def test_names_are_merged_and_usable_as_dim():
    plain = BatchedDict(sample(), names=[None, None])
    result = kb.cat([sample(), plain], "env")
    assert (result.batch_size, result.names) == ((2, 6), ["time", "env"])
    assert kb.stack([plain, sample()], 1)["next"].names == ["time", None, "env"]


@given(trees(1), st.data())
def test_split(tree, data):
    dim = data.draw(dims(tree.ndim))
    length = tree.size[dim % tree.ndim]
    size = data.draw(st.integers(-1, 4) | st.integers(-1, length).map(lambda n: [n, 0, length - n]) | st.just([1, 1]))
    ways = [
        lambda x: x.split(split_size=size, dim=dim),
        lambda x: torch.split(x, size, dim),
        lambda x: torch.split(tensor=x, split_size_or_sections=size, dim=dim),
    ]
    check_rows(tree, data.draw(st.sampled_from(ways)), names=lambda: tree.names, view=True)


@given(trees(1), st.sampled_from([2, 3, 1, 5, 0]), st.data())
def test_chunk(tree, chunks, data):
    operation = data.draw(calls("chunk", chunks=chunks, dim=data.draw(dims(tree.ndim))))
    check_rows(tree, operation, names=lambda: tree.names, view=True)


@given(trees(1), st.data())
def test_tensor_split(tree, data):
    cuts = st.lists(st.integers(-5, 5), max_size=3)
    arguments = data.draw(
        st.fixed_dictionaries({"sections": st.integers(0, 5)})
        | st.fixed_dictionaries({"indices": cuts})
        | st.fixed_dictionaries({"tensor_indices_or_sections": cuts.map(lambda c: torch.tensor(c, dtype=torch.long))})
    )
    dim = data.draw(dims(tree.ndim))
    ways = [lambda x: x.tensor_split(*arguments.values(), dim), lambda x: torch.tensor_split(x, **arguments, dim=dim)]
    check_rows(tree, data.draw(st.sampled_from(ways)), names=lambda: tree.names, view=True)


@given(trees(1), st.data())
def test_unbind(tree, data):
    dim = data.draw(dims(tree.ndim))
    names = [name for d, name in enumerate(tree.names) if d != dim % tree.ndim]
    check_rows(tree, data.draw(calls("unbind", dim=dim)), names=lambda: names, view=True, errors=IndexError)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "data", [[2**24 + 1], [True], torch.ones(1, 2, dtype=torch.int8), ["a"], kb.Ragged([[1, 2]])], ids=str
)
def test_no_rows_have_no_say_in_a_join(data, order):
    full = BatchedDict(sub={"v": data})
    kb.assert_close(kb.cat([BatchedDict(sub={"v": []}), full][::order]), full)


@pytest.mark.parametrize("order", [1, -1])
def test_empty_lists_join_columns_and_ragged_leaves(order):
    none, some = BatchedDict(tools=[[]], r=[[]]), BatchedDict(tools=[[{"name": "a"}]], r=kb.Ragged([[1, 2]]))
    joined = kb.cat([none, some][::order])
    assert joined["tools"][::order] == [[], [{"name": "a"}]] and joined["r"].tolist()[::order] == [[], [1, 2]]
    rows = [b.select("tools")[0] for b in (none, some)]
    assert kb.stack(rows[::order])["tools"][::order] == [[], [{"name": "a"}]]


def test_no_rows_have_no_say_in_compiled_code():
    join = torch.compile(lambda a, b: kb.cat([a, b]), fullgraph=True, backend="eager")
    assert join(BatchedDict(id=[]), BatchedDict(id=[2**24 + 1]))["id"].tolist() == [2**24 + 1]


def test_split_takes_a_tensor_of_sizes():
    assert [part["x"].tolist() for part in BatchedDict(x=[1, 2, 3]).split(torch.tensor([1, 2]))] == [[1], [2, 3]]
