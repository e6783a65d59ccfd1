"""What each kind of value becomes, by every way in. The kinds that need other libraries are in the integrations."""

import array
import collections
import dataclasses
import enum
import logging
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import ones, tensor
from torch.testing import assert_close

import keyedbatch as kb
from keyedbatch import BatchedDict, Column, Constant, Ragged
from tests.ways_in import STORES, check_numbers, check_record, check_texts, check_uneven

State = collections.namedtuple("State", "a s")


@dataclasses.dataclass(frozen=True, slots=True)
class Fields:
    a: object
    s: object


class ArrayLike:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __array__(self, dtype=None, copy=None):
        return np.array(self.data)


class Capsule:
    def __init__(self, data):
        self.data = tensor(data)

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


class Slotted:
    __slots__ = ("weight",)

    def __init__(self):
        self.weight = ones(2)


SEQUENCES = [list, tuple, np.array, collections.deque, collections.UserList, ArrayLike]


@pytest.mark.parametrize("make", [*SEQUENCES, tensor, Capsule, lambda numbers: array.array("l", numbers)])
def test_numbers_follow_their_rows(make):
    check_numbers(make)


@pytest.mark.parametrize("make", [*SEQUENCES, Column, lambda texts: np.array(texts, dtype=object)])
def test_texts_follow_their_rows(make):
    check_texts(make)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor_is_ragged(layout):
    check_uneven(lambda rows: torch.nested.nested_tensor(list(map(tensor, rows)), layout=layout))


@pytest.mark.parametrize("record", [dict, collections.UserDict, State, Fields])
def test_records_are_nested_containers(record):
    check_record(lambda **fields: record(**fields))


def test_the_result_of_torch_max_is_a_record():
    assert BatchedDict(best=tensor([[1, 5], [7, 2]]).max(1)) == {"best": {"values": [5, 7], "indices": [1, 0]}}


def test_a_dlpack_source_is_never_written():
    source = Capsule([1, 2])
    BatchedDict(x=source).zero_()
    assert source.data.tolist() == [1, 2]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    "value",
    [(ones(3), ones(3), ones(3)), (np.ones(3), 1, 2), ({"a": ones(3)}, {}, {}), ([ones(3)],) * 3],
    ids=["tensors", "array", "in a dict", "in a list"],
)
def test_a_tuple_of_tensors_is_ambiguous(store, value):
    with pytest.raises(ValueError, match=r"'v'.*ambiguous.*list.*dict"):
        store(value)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    "value",
    [
        {1, 2, 3},
        {"a": 1}.values(),
        iter("abc"),
        torch.utils.data.TensorDataset(ones(3)),
        types.SimpleNamespace(weight=ones(3)),
        torch.distributions.Independent(torch.distributions.Normal(ones(3), 1), 1),
        torch.nn.Sequential(torch.nn.Linear(1, 1)),
        Slotted(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_may_have_rows_is_refused_until_it_is_wrapped(store, value):
    with pytest.raises(ValueError, match=r"'v'.*kb\.Constant.*kb\.Column"):
        store(value)
    assert store(Constant(value))[1:]["v"].value is value


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    "value",
    ["abc", b"abc", None, torch.float32, Fields, len, logging.getLogger("x"), enum.Flag("F", "a b")(3), np.str_("a")],
    ids=lambda value: type(value).__name__,
)
def test_plain_objects_are_constants(store, value):
    assert store(value)[[2, 0]]["v"] is value


def test_a_placeholder_for_a_tensor_is_a_constant():
    placeholder = Fields(torch.Size([3, 2]), torch.float32)
    assert all(store(placeholder)["v"] is placeholder for store in STORES)


def test_a_refused_value_changes_nothing():
    b = BatchedDict(x=[1, 2])
    with pytest.raises(ValueError, match="'z'"):
        b.update(y=collections.deque([3, 4]), z={1, 2})
    assert b == {"x": [1, 2]}


def test_lists_of_columns_stay_objects():
    columns = [Column([123456789]), Column([0.5])]
    for b in BatchedDict(v=columns), kb.collate([{"v": column} for column in columns], pad=True):
        assert type(b["v"]) is Column and b["v"] == [[123456789], [0.5]]


WAYS_FOR_NUMBERS = {
    "constructor": lambda numbers: BatchedDict(x=numbers)["x"],
    "collate": lambda numbers: kb.collate([{"x": number} for number in numbers])["x"],
    "collate lists": lambda numbers: kb.collate([{"x": numbers}, {"x": []}], pad=True)["x"][0],
    "pad": lambda numbers: kb.pad([numbers])[0],
    "Ragged": lambda numbers: Ragged([numbers]).values,
}


@pytest.mark.parametrize("way", WAYS_FOR_NUMBERS)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "numbers",
    [
        [1700000000.25, 1700000030.5],
        [123456789, 0.5],
        [-(2**24) - 1, float("nan")],
        [123456789, np.float32(0.5)],
        [np.int64(123456789), 0.5],
        [1700000000.25, tensor(0.5)],
        [123456789, tensor(0.5)],
        [1700000000.25, True],
    ],
    ids=str,
)
def test_large_numbers_are_not_rounded_silently(way, order, numbers):
    with pytest.raises(ValueError, match="round.*dtypes=" if "collate" in way else "round.*dtype="):
        WAYS_FOR_NUMBERS[way](numbers[::order])


@pytest.mark.parametrize("way", WAYS_FOR_NUMBERS)
@pytest.mark.parametrize("numbers", [[0.1, 2**24], [1e9, -(2.0**40)], [1e30, float("inf")], [2**53 + 2, 0.5], [2**60]])
def test_other_numbers_get_the_default_dtypes(way, numbers):
    assert_close(WAYS_FOR_NUMBERS[way](numbers), tensor(numbers), rtol=0, atol=0)


def test_a_single_large_number_and_a_dtype_that_is_asked_for():
    with pytest.raises(ValueError, match=r"'t'.*1700000000\.25.*dtype="):
        BatchedDict(t=1700000000.25)
    for other in 0.5, tensor(0.5):
        samples = [{"t": 1700000000.25}, {"t": other}]
        assert kb.collate(samples, dtypes={"t": torch.float64})["t"].tolist() == [1700000000.25, 0.5]
        assert kb.collate(samples, dtypes={"t": torch.float32})["t"].tolist() == [1700000000.0, 0.5]
    assert kb.pad([np.float64(1), 1700000000.25]).tolist() == [1, 1700000000.25]


@pytest.mark.parametrize("way", WAYS_FOR_NUMBERS)
@pytest.mark.parametrize("order", [1, -1])
def test_an_integer_beyond_int64_is_a_value_error(way, order):
    with pytest.raises(ValueError, match="beyond int64"):
        WAYS_FOR_NUMBERS[way]([np.uint64(2**63 + 5), 4][::order])


def test_uint64_holds_large_ids():
    samples = [{"id": np.uint64(2**63 + 5)}, {"id": 4}]
    assert kb.collate(samples, dtypes={"id": torch.uint64})["id"].tolist() == [2**63 + 5, 4]


def test_durations_are_a_column():
    waits = [np.timedelta64(1, "s"), np.timedelta64(2, "s")]
    for b in BatchedDict(v=waits), BatchedDict(v=np.array(waits)), kb.collate([{"v": wait} for wait in waits]):
        assert type(b["v"]) is Column and b["v"] == waits


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="it is float64 here")
@pytest.mark.parametrize("way", WAYS_FOR_NUMBERS)
def test_long_doubles_are_refused(way):
    with pytest.raises(ValueError, match="astype"):
        WAYS_FOR_NUMBERS[way](np.ones(2, np.longdouble))


VALUES = [
    *[1, 0.5, True, 123456789, 1700000000.25, np.float32(2), np.uint8(3), np.uint64(2**63), tensor(4), tensor(0.5)],
    *[None, "a", b"b", {1}, {"k": 1}, {}, State(1, "s"), Fields(2, "t"), Constant(1)],
    *[[], (), [1, 2], (0.5, 1), range(2), ["a", "b"], [None], [[1], [2]], [{"k": 1}], collections.deque([1, 2])],
    *[tensor([]), ones(2), ones(1, 2), np.zeros(0), np.arange(2), np.array(["a", "b"]), Column([1, 2])],
    *[(ones(2), 1), (ones(2), ones(2)), [ones(2), ones(2)], Ragged([[1], [2, 3]]), tensor([3])],
]


def outcome(make):
    try:
        return make()
    except (ValueError, KeyError):
        return "refused"


@pytest.mark.parametrize("options", [{}, {"pad": True}, {"ragged": [...]}, {"defaults": {"v": 0}}], ids=str)
def test_the_order_of_two_samples_never_matters(options):
    for number, first in enumerate(VALUES):
        for second in VALUES[:number]:
            samples = [{"v": first}, {"v": second}]
            forward = outcome(lambda s=samples: kb.collate(s, **options))
            backward = outcome(lambda s=samples: kb.collate(s[::-1], **options).flip(0))
            assert type(forward) is type(backward), (first, second)
            if forward != "refused":
                kb.assert_close(forward, backward)


@given(st.lists(st.sampled_from(VALUES), min_size=2, max_size=4).flatmap(st.permutations))
def test_the_order_of_rows_never_matters(values):
    forward = outcome(lambda: BatchedDict(v=values))
    backward = outcome(lambda: BatchedDict(v=values[::-1]).flip(0))
    assert type(forward) is type(backward)
    if forward != "refused":
        kb.assert_close(forward, backward)


def test_importing_and_reading_load_no_optional_library():
    code = (
        "import collections, sys, keyedbatch as kb; kb.BatchedDict(x=collections.deque([1]), y=object());"
        "print({'pyarrow', 'pandas', 'polars', 'datasets', 'tensordict'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_records_and_constants_compile():
    def build(x):
        b = BatchedDict(state=State(x, x + 1), fields=Fields(x, "text"), scale=Constant(2), tag="a")
        return b[1:], b["fields", "a"] * b["scale"].value

    assert torch.compile(build, fullgraph=True, backend="eager")(ones(3))[0] == build(ones(3))[0]
