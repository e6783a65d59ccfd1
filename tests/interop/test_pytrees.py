"""Containers and `Ragged` as nodes of torch's pytrees."""

import pytest
import torch
from torch.utils import _pytree as pytree

from keyedbatch import BatchedDict, Ragged
from tests.interop.test_compile import Step, assert_same, column, empty, flat, grid, ragged, step


def deep():
    return BatchedDict(n=BatchedDict(y=torch.randn(4, 3, 2), batch_dims=2), x=torch.randn(4), names=["a"])


def hollow():
    return BatchedDict(e={"c": None}, x=torch.randn(4, 2))


def unbatched():
    return BatchedDict(w=torch.randn(3, 2), v=torch.randn(3), batch_size=())


def stacked_ragged():
    return torch.stack([ragged(), ragged()])


def stacked_step():
    return torch.stack([step(), step()])


every_kind = pytest.mark.parametrize(
    "make", [flat, grid, step, ragged, column, empty, deep, hollow, unbatched, stacked_ragged, stacked_step]
)


@every_kind
def test_flatten_and_unflatten_give_the_container_back(make):
    b = make()
    leaves, spec = pytree.tree_flatten(b)
    assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    result = pytree.tree_unflatten(leaves, spec)
    assert_same(result, b)
    assert all(ours is theirs for ours, theirs in zip(pytree.tree_leaves(result), leaves, strict=True))


@every_kind
def test_a_structure_survives_as_text(make):
    b = make()
    leaves, spec = pytree.tree_flatten(b)
    text = pytree.treespec_dumps(spec)
    assert pytree.treespec_loads(text) == spec
    assert_same(pytree.tree_unflatten(leaves, pytree.treespec_loads(text)), b)
    assert ')"' not in text  # It would end the C++ raw string that AOTInductor puts the text in.


@every_kind
def test_leaves_of_any_type_make_the_round_trip(make):
    b = make()
    arrays = pytree.tree_map(torch.Tensor.numpy, b)
    assert pytree.tree_structure(arrays) == pytree.tree_structure(b)
    assert_same(pytree.tree_map(torch.from_numpy, arrays), b)


@every_kind
def test_key_paths_lead_to_their_leaves(make):
    b = make()
    for (path, leaf), expected in zip(pytree.tree_leaves_with_path(b), pytree.tree_leaves(b), strict=True):
        assert pytree.key_get(b, path) is leaf is expected


def test_key_paths_read_as_python():
    b = BatchedDict(id=["a"], n={"r": Ragged([[[1]]])}, x=[1])
    assert [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(b)] == [
        "['n']['r'].values",
        "['n']['r'].lengths[0]",
        "['n']['r'].lengths[1]",
        "['x']",
    ]


@pytest.mark.parametrize(
    ("fn", "size"),
    [
        (lambda t: t * 2, (4, 3)),
        (lambda t: t[1:], (3, 3)),
        (lambda t: t[0], (3,)),
        (lambda t: t[None], (1, 4, 3)),
        (lambda t: t[..., None], (4, 3)),
        (lambda t: t.sum(-1), (4,)),
        (lambda t: t.sum(), ()),
        (lambda t: t.flatten(), ()),
    ],
)
def test_tree_map_keeps_the_invariant(fn, size):
    b = grid()
    result = pytree.tree_map(fn, b)
    assert result.batch_size == size == result["n"].batch_size[: len(size)]
    assert_same((result.x, result.n.y, result.c), (fn(b.x), fn(b.n.y), "k"))


@pytest.mark.parametrize("make", [flat, step, deep, hollow])
def test_tree_map_over_several_equals_stack(make):
    parts = [make(), make()]
    expected = torch.stack(parts)
    expected.names = None
    assert_same(pytree.tree_map(lambda *leaves: torch.stack(leaves), *parts), expected)


def test_the_structure_does_not_depend_on_the_batch_size():
    for make in flat, grid, step, ragged:
        assert pytree.tree_structure(make(4)) == pytree.tree_structure(make(7))


def test_leaves_never_pair_across_keys():
    a = BatchedDict(x=[1], y=[2])
    with pytest.raises(ValueError, match="mismatch"):
        pytree.tree_map(torch.sub, a, BatchedDict(y=[2], x=[1]))


def test_a_result_shares_no_column_and_no_node():
    b = BatchedDict(x=[1, 2], id=["a", "b"], n={"id": ["c", "d"]})
    result = pytree.tree_map(torch.clone, b)
    result[0] = result[1]
    assert (b.id, b.n.id) == (["a", "b"], ["c", "d"])


def test_a_column_refuses_to_fall_behind():
    with pytest.raises(ValueError, match=r"'id'.*exclude"):
        pytree.tree_map(lambda t: t[1:], column())


@pytest.mark.parametrize("fn", [lambda t: t * 2, lambda t: t.float(), lambda t: t[1:], lambda t: t[None]])
def test_the_lengths_of_a_ragged_cannot_be_mapped(fn):
    with pytest.raises(ValueError, match="apply"):
        pytree.tree_map(fn, ragged())


def test_a_ragged_can_be_moved():
    result = pytree.tree_map(lambda t: t.to("meta"), ragged())
    assert (result.batch_size, result.device.type, result.r.names) == ((4,), "meta", ["doc", "line"])


def test_every_subclass_is_a_node():
    class Later(Step):
        pass

    b = Later(x=torch.ones(2, 3, 4), batch_dims=2)
    assert_same(pytree.tree_map(lambda t: t[0], b), b[0])
