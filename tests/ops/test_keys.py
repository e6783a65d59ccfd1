import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keyedbatch import BatchedDict
from tests.strategies import (
    FLOATS,
    Column,
    Tree,
    assert_matches,
    assert_refused,
    check_invariant,
    nest,
    sample,
    snapshot,
    trees,
)


def paths_of(tree, path=()):
    for key, value in tree.entries.items():
        yield (*path, key)
        if isinstance(value, Tree):
            yield from paths_of(value, (*path, key))


def held(batch):
    return {path: id(leaf) if isinstance(leaf, torch.Tensor) else leaf for path, leaf in batch.leaves()}


@given(trees(), st.data())
def test_select_and_exclude_divide_the_leaves(tree, data):
    b = tree.build()
    paths = [path for path in paths_of(tree) if data.draw(st.booleans())]
    chosen = {path: leaf for path, leaf in held(b).items() if any(path[: len(p)] == p for p in paths)}
    selected, rest = b.select(*paths), b.exclude(paths)
    assert held(selected) == chosen
    assert list(held(rest).items()) == [item for item in held(b).items() if item[0] not in chosen]
    for result in (selected, rest):
        check_invariant(result)
        assert (result.batch_size, result.names) == (tree.size, tree.names)
        for path in paths_of(tree):
            if isinstance(result.get(path), BatchedDict):
                assert result[path] is not b[path] and result[path].batch_size == b[path].batch_size
    assert_matches(b, tree)


def test_select_orders_as_asked():
    assert list(sample().select("tag", "x", "tag")) == ["tag", "x"]


@pytest.mark.parametrize("name", ["select", "exclude"])
@pytest.mark.parametrize("key", ["y", ("next", "y"), ("x", "y")])
def test_missing_keys(name, key):
    with pytest.raises(KeyError, match="'y'"):
        getattr(sample(), name)(key)
    assert getattr(sample(), name)("x", key, strict=False) == getattr(sample(), name)("x")


@pytest.mark.parametrize(
    ("operation", "keys"),
    [
        (lambda b: b.rename("x", "y"), ["y", "id", "next.n", "tag"]),
        (lambda b: b.rename(x="id", id="x"), ["id", "x", "next.n", "tag"]),
        (lambda b: b.rename(next="after"), ["x", "id", "after.n", "tag"]),
        (lambda b: b.rename({("next", "n"): ("next", "m")}), ["x", "id", "next.m", "tag"]),
        (lambda b: b.rename({"id": ("next", "id")}), ["x", "next.n", "next.id", "tag"]),
        (lambda b: b.rename({"next": ("next", "next")}), ["x", "id", "tag", "next.next.n"]),
        (lambda b: b.rename(x="x"), ["x", "id", "next.n", "tag"]),
    ],
)
def test_rename(operation, keys):
    b = sample()
    result = operation(b)
    check_invariant(result)
    assert list(result.flatten_keys()) == keys
    assert sorted(map(str, held(result).values())) == sorted(map(str, held(b).values()))
    assert_matches(b, snapshot(sample()))


@pytest.mark.parametrize(
    ("moves", "error"),
    [
        ({"y": "z"}, KeyError),
        ({"x": "id"}, ValueError),
        ({"x": "y", "id": "y"}, ValueError),
        ({"x": ("next", "n")}, ValueError),
        ({("next", "n"): "x"}, ValueError),
        ({"x": ("tag", "x")}, ValueError),
        ({"x": 1}, ValueError),
    ],
)
def test_rename_never_overwrites(moves, error):
    b = sample()
    assert_refused(b, error, None, lambda: b.rename(moves))


@given(trees(), st.sampled_from([".", "/", "__"]))
def test_flatten_keys_and_back(tree, sep):
    b = tree.build()
    flat = b.flatten_keys(sep=sep)
    assert held(flat) == {(sep.join(path),): leaf for path, leaf in held(b).items()}
    assert not any(isinstance(value, BatchedDict) and len(value) for value in flat.values())
    back = flat.unflatten_keys(sep=sep)
    assert list(held(back).items()) == list(held(b).items())
    assert all(path in back for path in paths_of(tree))
    for result in (flat, back):
        check_invariant(result)
        assert (result.batch_size, result.names) == (tree.size, tree.names)


def test_keys_that_would_collide_are_refused():
    with pytest.raises(ValueError, match=r"'a\.b'"):
        BatchedDict({"a.b": [1], "a": {"b": [2]}}).flatten_keys()
    for data in ({"a.b": [1], "a": {"b": [2]}}, {"a.b": [1], "a": [2]}):
        with pytest.raises(ValueError, match="'a'"):
            BatchedDict(data).unflatten_keys()


def plain(tree, convert):
    return {
        key: plain(value, convert)
        if isinstance(value, Tree)
        else nest(value.items, tree.size)
        if isinstance(value, Column)
        else convert(value)
        for key, value in tree.entries.items()
    }


def walk(data, convert):
    assert type(data) is dict
    return {key: walk(value, convert) if isinstance(value, dict) else convert(value) for key, value in data.items()}


@given(trees(dtypes=(*FLOATS, torch.int32, torch.bool)))
def test_leaving_for_plain_python(tree):
    def identity(leaf):
        return id(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def contents(kind):
        return lambda leaf: (tuple(leaf.shape), leaf.tolist()) if isinstance(leaf, kind) else leaf

    b = tree.build()
    assert [path for path, _ in b.leaves()] == [path for path, _ in tree.leaves()]
    assert walk(b.to_dict(), identity) == plain(tree, identity)
    assert walk(b.numpy(), contents(np.ndarray)) == plain(tree, contents(torch.Tensor))
    assert b.tolist() == rows_of(tree)


def rows_of(tree):
    count, lists = math.prod(tree.size), {}
    for key, value in tree.entries.items():
        if isinstance(value, torch.Tensor):
            lists[key] = value.reshape(count, *value.shape[tree.ndim :]).tolist()
        elif isinstance(value, Tree):
            lists[key] = [rows_of(value)]
            for _ in tree.size:
                lists[key] = [row for rows in lists[key] for row in rows]
        else:
            lists[key] = value.items if isinstance(value, Column) else [value] * count
    return nest([{key: items[row] for key, items in lists.items()} for row in range(count)], tree.size)


def test_numpy_names_the_leaf_it_cannot_convert():
    with pytest.raises(TypeError, match="'x'"):
        sample().bfloat16().numpy()


def test_rename_with_one_name_points_to_names():
    with pytest.raises(TypeError, match=r"assign b\.names"):
        BatchedDict(x=[1]).rename("time")
