import collections
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from torch import ones

from keyedbatch import BatchedDict, Column
from tests.strategies import assert_matches, check_invariant, sample, trees


@given(trees())
def test_construction_keeps_tensors_and_structure(tree):
    assert all(found is source for found, source in assert_matches(tree.build(), tree))


@pytest.mark.parametrize(
    "data",
    [
        {"a": [1, 2], "sub": {"b": [3, 4]}},
        {"a": [1, 2], ("sub", "b"): [3, 4]},
        [("a", [1, 2]), (("sub", "b"), [3, 4])],
        {"a": [1, 2], "sub": {"b": [3, 4]}}.items(),
        collections.UserDict(a=[1, 2], sub=collections.UserDict(b=[3, 4])),
        types.MappingProxyType({"a": [1, 2], "sub": collections.OrderedDict(b=[3, 4])}),
        BatchedDict(a=[1, 2], sub={"b": [3, 4]}),
    ],
    ids=lambda data: type(data).__name__,
)
def test_sources(data):
    b = BatchedDict(data, extra=[5, 6])
    assert b == {"a": [1, 2], "sub": {"b": [3, 4]}, "extra": [5, 6]} and "extra" not in data
    assert isinstance(b["sub"], BatchedDict) and b.batch_size == b["sub"].batch_size == (2,)


def test_a_generator_of_pairs_is_read_once():
    assert BatchedDict((key, [1]) for key in "ab") == {"a": [1], "b": [1]}


@pytest.mark.parametrize(("data", "match"), [(ones(2, 2), "key"), ("ab", "key"), (3, "pairs"), ([{"a": 1}], "collate")])
def test_bad_sources(data, match):
    with pytest.raises(ValueError, match=match):
        BatchedDict(data)


@pytest.mark.parametrize(
    ("data", "size"),
    [
        ({}, ()),
        ({"a": ones(2, 3), "b": ones(2)}, (2,)),
        ({"a": ones(2, 3), "b": ones(2, 3)}, (2,)),
        ({"a": ones(3), "b": ones(2)}, ()),
        ({"a": ones(2), "b": {"c": ones(3)}}, ()),
        ({"a": ones(2), "b": 1}, ()),
        ({"a": ones(2), "b": ["x"]}, ()),
        ({"a": ones(0, 2)}, (0,)),
        ({"a": ["x", "y"], "b": "constant", "c": None, "d": {}}, (2,)),
        ({"a": np.ones((2, 3)), "b": range(2)}, (2,)),
        ({"a": BatchedDict(batch_size=[4, 5])}, (4,)),
        ({"a": "constant"}, ()),
    ],
)
def test_inference(data, size):
    b = BatchedDict(data)
    check_invariant(b)
    assert b.batch_size == size


@pytest.mark.parametrize(
    "options", [{"batch_size": [2, 3]}, {"batch_size": np.array([2, 3])}, {"batch_dims": 2, "batch_size": (2, 3)}]
)
def test_an_explicit_batch_size(options):
    assert BatchedDict(x=ones(2, 3, 4), **options).batch_size == torch.Size([2, 3])


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"batch_size": [3]}, r"'x'.*\(3,\).*\(2, 3\)"),
        ({"batch_size": [2, 3]}, r"\('sub', 'y'\).*\(2, 3\).*\(2, 4\)"),
        ({"batch_dims": 2}, r"\('sub', 'y'\)"),
        ({"batch_dims": 3}, "3 dimensions"),
        ({"batch_dims": -1}, "negative"),
        ({"batch_size": [-1]}, "negative"),
        ({"batch_size": [2.0]}, "integers"),
        ({"batch_size": True}, "integers"),
        ({"batch_size": [2], "batch_dims": 0}, "batch_dims"),
        ({"names": ["a", "b"]}, "1 names"),
        ({"names": [0]}, "strings"),
    ],
)
def test_bad_options(options, match):
    with pytest.raises(ValueError, match=match):
        BatchedDict(x=ones(2, 3), sub={"y": ones(2, 4)}, **options)


@pytest.mark.parametrize(
    "operation",
    [
        lambda b: b[0],
        lambda b: b[:2],
        lambda b: b[torch.tensor([True, False])],
        lambda b: b.__setitem__(0, 1),
        lambda b: torch.cat([b, b]),
        lambda b: b.gather(0, torch.tensor([0])),
        lambda b: b.split(1),
        lambda b: b.sum(0),
        lambda b: b.reshape(3),
        lambda b: b.rows(),
        lambda b: b.batches(2),
    ],
)
def test_a_batch_operation_without_a_batch_says_which_keys_disagree(operation):
    with pytest.raises((IndexError, ValueError), match=r"'a' has 3.*\('sub', 'b'\) has 2"):
        operation(BatchedDict(a=ones(3), sub={"b": ones(2)}))


@pytest.mark.parametrize(
    "value",
    [1, True, 0.5, 1j, [1, 2], [True, False], [1, 0.5], [True, 2], [[1], [2]], (1, 2), range(3), [], [[], []], [2**62]],
    ids=repr,
)
def test_numbers_get_the_dtypes_of_torch_tensor(value):
    torch.testing.assert_close(BatchedDict(x=value)["x"], torch.tensor(value), rtol=0, atol=0)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(3, dtype=np.int16),
        np.arange(3.0)[::-1],
        np.arange(3, dtype=">i4"),
        np.broadcast_to(np.float16(1), (3,)),
        np.array([True]),
        np.float64(0.1),
    ],
)
def test_numeric_arrays_become_tensors(array):
    tensor = BatchedDict(x=array)["x"]
    assert tensor.tolist() == array.tolist() and tensor.numpy().dtype.name == array.dtype.name


def test_a_parameter_is_itself():
    parameter = torch.nn.Parameter(ones(2))
    assert BatchedDict(p=parameter, device="cpu")["p"] is parameter


@pytest.mark.parametrize(
    "value",
    [["a", "b"], ("a", "b"), np.array(["a", "b"]), [None, 1], [{"k": 1}, {}], [["a"], []], [len, b"x"]],
    ids=repr,
)
def test_columns(value):
    b = BatchedDict(id=value)
    assert type(b["id"]) is Column and b["id"] == list(value) and b[1]["id"] == value[1]


def test_a_column_is_not_the_callers_list():
    ids = [["a"], ["b"]]
    b = BatchedDict(id=ids, batch_dims=2)
    ids[0].append("c")
    ids.append(["d"])
    assert b["id"] == [["a"], ["b"]]


@pytest.mark.parametrize("value", ["ab", b"ab", None, len, object(), torch.float32], ids=lambda v: type(v).__name__)
def test_constants(value):
    b = BatchedDict(x=ones(2), c=value)
    for result in (b, b[0], b[[1]], torch.cat([b, b]), b + b, b.half(), b.sum(0), b.clone(), b.unbind()[0]):
        assert result["c"] is value


@pytest.mark.parametrize(
    ("value", "match"),
    [
        ([[1, 2], [3]], r"kb\.pad.*kb\.Ragged"),
        ([ones(2), ones(3)], r"kb\.pad.*kb\.Ragged"),
        ([2**64], "int64"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask"),
    ],
)
def test_values_that_would_lose_something(value, match):
    with pytest.raises(ValueError, match=f"'x'.*{match}"):
        BatchedDict(x=value)


@pytest.mark.parametrize("later", [{"b": ones(2)}, None])
def test_a_key_does_not_silently_drop_an_earlier_path(later):
    try:
        b = BatchedDict({("sub", "a"): ones(2), "sub": later}, [2])
    except ValueError as error:
        assert "'sub'" in str(error)
    else:
        assert ("sub", "a") in b and b.batch_size == (2,)


def test_device_moves_the_leaves_and_leaves_the_source_alone():
    child = BatchedDict(y=ones(2))
    b = BatchedDict({("first", "x"): ones(2), "child": child, "n": [1, 2]}, device="meta", names=["n"])
    assert b.device == torch.device("meta") and list(b) == ["first", "child", "n"]
    assert child.device == torch.device("cpu") and child.names == [None]


def test_a_container_as_source_keeps_its_batch_size():
    assert BatchedDict(sample()).batch_size == (2, 3) and BatchedDict(sample()).names == ["time", "env"]
    assert BatchedDict(sample(), batch_dims=1).names == ["time"]
    assert BatchedDict(BatchedDict(x=ones(2), batch_size=())).batch_size == ()
    with pytest.raises(ValueError, match="'y'"):
        BatchedDict(sample(), y=ones(2))


def test_a_child_with_fewer_batch_dims_gains_the_parents():
    child = BatchedDict(y=ones(2, 3))
    assert sample(child=child)["child"].batch_size == (2, 3) and child.batch_size == (2,)


def test_a_refused_child_is_left_as_it_was():
    child = BatchedDict(y=ones(2))
    with pytest.raises(ValueError, match="'bad'"):
        BatchedDict({"child": child, "bad": ones(3)}, [2], names=["n"])
    assert child.names == [None] and child.gather(0, torch.tensor([0]), inplace=True).batch_size == (1,)


@pytest.fixture
def tensordict():
    return pytest.importorskip("tensordict")


def test_a_tensordict_keeps_its_batch_sizes_and_names(tensordict):
    x = ones(2, 3, 4)
    child = tensordict.TensorDict({"y": x}, [2, 3, 4])
    source = tensordict.TensorDict({"x": x, "sub": child}, [2, 3], names=["time", "env"])
    for b in (BatchedDict(source), BatchedDict(outer=source)["outer"], BatchedDict(source, z=x)):
        assert (b.batch_size, b.names, b["sub"].batch_size) == ((2, 3), ["time", "env"], (2, 3, 4))
        assert isinstance(b["sub"], BatchedDict) and b["x"] is b["sub", "y"] is x
    assert BatchedDict(source, batch_dims=1).names == ["time"]
    assert BatchedDict(tensordict.TensorDict({"x": x}, [])).batch_size == ()
    assert BatchedDict(tensordict.TensorDict({}, [5])).batch_size == (5,)


def test_a_tensordicts_strings_become_columns_and_constants(tensordict):
    source = tensordict.TensorDict({"x": ones(2), "tag": "train", "id": tensordict.NonTensorStack("a", "b")}, [2])
    row = BatchedDict(source)[1]
    assert type(row["tag"]) is str and (row["tag"], row["id"]) == ("train", "b")


def test_a_tensordict_as_rows_and_as_an_update(tensordict):
    b = BatchedDict(x=torch.zeros(2), sub={"y": torch.zeros(2)})
    source = tensordict.TensorDict({"x": ones(2), "sub": {"y": ones(2)}}, [2])
    b[0] = source[0]
    assert b == {"x": [1.0, 0.0], "sub": {"y": [1.0, 0.0]}}
    b.update(source)
    assert b == source and isinstance(b["sub"], BatchedDict)
    assert tensordict.TensorDict(b.to_dict(), b.batch_size)["sub", "y"] is b["sub", "y"]
