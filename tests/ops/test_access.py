import copy
import json

import pytest
import torch
from hypothesis import given

from keyedbatch import BatchedDict
from tests.strategies import assert_matches, assert_refused, check_invariant, sample, snapshot, trees

GOOD, BAD = torch.ones(2, 3), torch.ones(3, 2)


def test_the_dict_protocol_is_about_keys():
    b = sample()
    assert isinstance(b, dict) and len(b) == 4 and b and not BatchedDict(batch_size=[5]) and b[:0]
    assert list(b) == list(b.keys()) == list(reversed(b))[::-1] == ["x", "id", "next", "tag"]
    assert (lambda x, **rest: x)(**b) is b["x"]
    assert type({**b}) is dict and dict(b)["next"] is b["next"]
    assert json.dumps(b.select("id", "tag")[0, 0]) == '{"id": "a", "tag": "train"}'
    with pytest.raises(TypeError, match="unhashable"):
        hash(b)
    match b:
        case {"tag": tag, "next": {"n": n}}:
            assert tag == "train" and n is b["next", "n"]
        case _:
            pytest.fail("a mapping pattern should match")


@pytest.mark.parametrize("key", ["y", ("y", "n"), ("next", "y"), ("x", "y"), ("next", "n", "y"), ("tag", "y")])
def test_missing_keys(key):
    b = sample()
    assert key not in b and b.get(key) is None and b.get(key, 1) == b.pop(key, 1) == 1
    for operation in (b.__getitem__, b.__delitem__, b.pop):
        with pytest.raises(KeyError) as error:
            operation(key)
        assert repr(key) in error.value.args[0]
    assert b == sample()


@pytest.mark.parametrize("key", [0, (), ("next", 0), None])
def test_what_is_no_key_is_not_in_it(key):
    b = sample()
    assert key not in b and b.get(key) is None
    assert_refused(b, KeyError, None, lambda: b.pop(key))


def test_paths():
    b = sample()
    n = b["next"]["n"]
    assert ("next", "n") in b and b["next", "n"] is b.get(("next", "n")) is b.setdefault(("next", "n"), BAD) is n
    assert b[("x",)] is b["x"] and "next.n" not in b
    assert b.pop(("next", "n")) is n and b["next"].batch_size == (2, 3)
    assert b.setdefault(("a", "b", "c"), GOOD) is GOOD
    assert (b["a", "b"].batch_size, b["a", "b"].names) == ((2, 3), ["time", "env"])
    del b["a", "b"]
    assert b["a"] == {}


def test_setdefault_returns_what_it_stored():
    b = BatchedDict(x=[1, 2])
    assert b.setdefault("y", [3, 4]) is b["y"] and isinstance(b["y"], torch.Tensor)
    assert b.setdefault("none") is None and "none" in b


def test_attributes_read_keys_but_methods_win():
    b = BatchedDict(obs=[1], sum=[2], next={"obs": [3]})
    assert b.obs is b["obs"] and b.next.obs is b["next", "obs"] and callable(b.sum)
    with pytest.raises(AttributeError, match="'missing'"):
        b.missing  # noqa: B018


@pytest.mark.parametrize("name", ["batch_size", "shape", "batch_dims", "ndim", "device"])
def test_read_only_attributes(name):
    b = sample()
    assert_refused(b, AttributeError, None, lambda: setattr(b, name, getattr(b, name)))


WAYS_IN = {
    "setitem": lambda b, key, value: b.__setitem__(key, value),
    "update": lambda b, key, value: b.update({"fine": GOOD, "tag": "new", ("made", "too"): GOOD, key: value}),
    "pairs": lambda b, key, value: b.update(iter([("x", None), (key, value)])),
    "setdefault": lambda b, key, value: b.setdefault(key, value),
    "ior": lambda b, key, value: b.__ior__({"fine": GOOD, key: value}),
    "or": lambda b, key, value: b | {key: value},
    "ror": lambda b, key, value: {key: value} | b,
    "init": lambda b, key, value: BatchedDict({**b, key: value}, b.batch_size),
}


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(
    ("key", "value", "match"),
    [
        ("new", BAD, r"'new'.*\(2, 3\).*\(3, 2\)"),
        ("new", torch.ones(2), r"'new'.*\(2, 3\).*\(2,\)"),
        ("new", 1, "'new'"),
        ("new", ["a", "b"], r"'new'.*\(2, 3\)"),
        ("new", [[1, 2, 3], [4]], r"'new'.*kb\.pad.*kb\.Ragged"),
        ("new", {"a": GOOD, "b": {"c": BAD}}, r"\('new', 'b', 'c'\)"),
        ("new", BatchedDict(a=BAD), r"'new'.*\(2, 3\).*\(3,\)"),
        ("new", BatchedDict(a=torch.ones(2, 2)), r"\('new', 'a'\)"),
        (("new", "deep"), BAD, r"\('new', 'deep'\)"),
        (("new", 1), GOOD, "string"),
        ("new", {1: GOOD}, "string"),
    ],
)
def test_every_way_in_is_validated(way, key, value, match):
    b = sample()
    error = IndexError if way == "setitem" and key == ("new", 1) else ValueError
    assert_refused(b, error, match if error is ValueError else None, lambda: WAYS_IN[way](b, key, value))


def test_a_path_cannot_run_through_a_leaf():
    b = sample()
    assert_refused(b, ValueError, "'x'.*leaf", lambda: b.__setitem__(("x", "y"), GOOD))


def test_fromkeys():
    b = BatchedDict.fromkeys(["a", ("b", "c")], GOOD)
    assert isinstance(b, BatchedDict) and b.batch_size == (2,) and b["a"] is b["b", "c"] is GOOD
    with pytest.raises(ValueError, match="string"):
        BatchedDict.fromkeys([1])


def test_update_replaces_a_child_whole_and_keeps_the_order():
    b = sample()
    assert b.update({"next": {"m": GOOD}}, x=GOOD, last=None) is None
    assert list(b.flatten_keys()) == ["x", "id", "next.m", "tag", "last"]


@given(trees())
def test_copies_have_new_nodes_and_the_same_tensors(tree):
    b = tree.build()
    for result in (b.copy(), copy.copy(b), b | {}, b | b, BatchedDict(b), b.with_batch_dims(tree.ndim)):
        assert type(result) is type(b)
        assert all(found is source for found, source in assert_matches(result, tree))
        for value in result.values():
            if isinstance(value, BatchedDict):
                value.clear()
        result.clear()
        assert (result.batch_size, len(result)) == (tree.size, 0)
    assert_matches(b, tree)


def test_union_prefers_the_right_operand():
    b = sample()
    assert (b | {"x": GOOD})["x"] is GOOD and ({"x": GOOD} | b)["x"] is b["x"]
    left = {"first": GOOD} | b
    assert type(left) is type(b) and list(left) == ["first", *b] and left.names == b.names
    with pytest.raises(TypeError):
        b | [("x", GOOD)]


@pytest.mark.parametrize("rows", [slice(0), slice(1)], ids=["empty", "number"])
def test_a_column_of_another_container_stays_a_column(rows):
    source = BatchedDict(id=[3, "a"])[rows]
    b = BatchedDict(batch_size=source.batch_size)
    b.update(source)
    assert b["id"] is (source | source)["id"] is source["id"] and isinstance(b["id"], list)


@given(trees())
def test_the_batch_size_outlives_the_leaves(tree):
    b = tree.build()
    for key in reversed(tree.entries):
        assert b.popitem()[0] == key
        assert b.batch_size == tree.size
    with pytest.raises(KeyError):
        b.popitem()
    b = tree.build()
    b.update(dict.fromkeys(b))
    assert b.batch_size == b.shape == b.size() == tree.size and b.ndim == tree.ndim


@given(trees())
def test_with_batch_dims_is_a_view_of_the_same_leaves(tree):
    b = tree.build()
    for ndim in range(tree.ndim + 1):
        fewer = b.with_batch_dims(ndim)
        check_invariant(fewer)
        assert (fewer.batch_size, fewer.names) == (tree.size[:ndim], tree.names[:ndim])
        for (_, found), (_, source) in zip(fewer.leaves(), b.leaves(), strict=True):
            assert found is source or found == source
        if tree.tensors():
            assert fewer.with_batch_dims(tree.ndim).batch_size == tree.size
    assert_matches(b, tree)


@pytest.mark.parametrize(("ndim", "match"), [(3, "'id'"), (4, "4 dimensions"), (-1, "negative")])
def test_with_batch_dims_refuses(ndim, match):
    with pytest.raises(ValueError, match=match):
        sample().with_batch_dims(ndim)


def test_names_are_assignable_and_reach_children():
    b = BatchedDict(x=GOOD, sub=BatchedDict(y=GOOD, batch_dims=2, names=[None, "inner"]))
    assert b.names == [None]
    b.names = ("outer",)
    b.names.append("no effect")
    assert (b.names, b["sub"].names, b.size("outer"), b["sub"].size(-1)) == (["outer"], ["outer", "inner"], 2, 3)
    before = snapshot(b)
    for names in (["inner"], ["a", "b"], [], [1]):
        with pytest.raises(ValueError, match="names"):
            b.names = names
        assert_matches(b, before)
    b.names = None
    assert b["sub"].names == [None, "inner"]


def test_device_is_common_or_none_and_assigning_moves_nothing():
    b = BatchedDict(x=GOOD, device="cpu")
    assert b.device == torch.device("cpu") and BatchedDict(id=["a"]).device is None
    b["sub", "y"] = GOOD.to("meta")
    assert b.device is None and b["sub"].device == torch.device("meta")


def test_paths_flatten():
    b, path = BatchedDict(x=[1, 2]), ("next", ("agent", "obs"))
    b[path] = torch.ones(2)
    b[path] = torch.zeros(2)
    assert path in b and b.get(path) is b[path] is b["next", "agent", "obs"]
    assert list(b.select(path).flatten_keys()) == ["next.agent.obs"]
    assert b.pop(path).tolist() == [0, 0] and path not in b
    assert b.get(("next", ())) is b.get(("next", ("agent", 0))) is None


def test_two_masks_are_not_merged():
    b = BatchedDict(x=[-2, 0, 2], sub={"y": [2, 0, 0]})
    low, high = b < -1, b > 1
    with pytest.raises(ValueError, match="logical_or"):
        low | high
    with pytest.raises(ValueError, match="logical_or"):
        low |= high
    assert low == (b < -1) and low | high.select("x") == {"x": high["x"], "sub": low["sub"]} and b | b * 2 == b * 2


def test_an_attribute_with_rows_is_refused():
    class Step(BatchedDict):
        obs: torch.Tensor

    with pytest.raises(AttributeError, match=r"b\['adv'\]"):
        Step(obs=[1, 2]).adv = torch.ones(2)


def test_a_subclass_may_keep_a_scalar_as_an_attribute():
    class Timed(BatchedDict):
        pass

    b = Timed(x=[1, 2])
    b.seconds = torch.tensor(1.5)
    assert b.seconds == 1.5 and list(b) == ["x"]


def test_a_keyword_of_update_wins_over_a_row_s_string():
    b = BatchedDict(x=[1, 2], id=["a", "b"])
    row = b[0]
    row.update(b[1], id="z")
    b["id"][1] = "c"
    assert row["id"] == "z" and b["id"] == ["a", "c"]
