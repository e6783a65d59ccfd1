"""The values of pandas, Polars, Arrow and tensordict are kept exactly, or refused."""

import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

import keyedbatch as kb
from keyedbatch import BatchedDict, Column, Constant


def test_polars_objects():
    items = ["x", object()]
    frame = pl.DataFrame({"a": pl.Series(items, dtype=pl.Object)})
    assert BatchedDict(a=frame["a"])["a"] == BatchedDict(frame.to_dict())["a"] == items
    for read in BatchedDict, kb.from_arrow:
        with pytest.raises(ValueError, match=r"key 'a'.*to_dict"):
            read(frame)


def test_the_objects_of_a_tensordict_as_values():
    td = TensorDict(x=torch.ones(2), s=NonTensorStack("a", "b"), c=NonTensorData([1], batch_size=[2]), batch_size=[2])
    b = BatchedDict(dict(td.items()))
    assert (b.batch_size, b["s"], b["c"]) == ((2,), ["a", "b"], Constant([1]))


def test_a_lazy_stack_with_different_keys_is_refused():
    with pytest.raises(ValueError, match="key 'y': only some"):
        BatchedDict(lazy_stack([TensorDict(x=1, y=3), TensorDict(x=2)]))


@pytest.mark.parametrize("kind", [lambda series: series.array, pd.Index, pd.Categorical])
def test_pandas_arrays_keep_nulls_and_ids(kind):
    assert BatchedDict(x=kind(pd.Series([2**53 + 1, None], dtype="Int64")))["x"] == [2**53 + 1, None]


def test_an_index_is_copied():
    index = pd.Index([1, 2])
    BatchedDict(x=index)["x"].zero_()
    assert index.tolist() == [1, 2]


@pytest.mark.parametrize("read", [BatchedDict, kb.from_arrow])
@pytest.mark.parametrize("index", [pd.RangeIndex(2, name="k"), pd.Index(["p", "q"], name="k")])
def test_a_named_index_is_a_key(read, index):
    frame = pd.DataFrame({"a": [1, 2]}, index=index)
    for table in frame, frame.assign(k=index):
        assert read(table).tolist() == [{"a": 1, "k": index[0]}, {"a": 2, "k": index[1]}]
    with pytest.raises(ValueError, match="rename one"):
        read(frame.assign(k=[7, 8]))


@pytest.mark.parametrize("pad", [None, True])
@pytest.mark.parametrize("place", [lambda row: (row, 0), lambda row: {"row": row}])
def test_rows_inside_samples_must_have_their_labels_in_one_order(place, pad):
    rows = [pd.Series({"a": 1, "b": 2}), pd.Series({"b": 4, "a": 3})]
    with pytest.raises(ValueError, match="sample 1 has 'b', 'a'"):
        kb.collate(map(place, rows), pad=pad)


@pytest.mark.parametrize("dtype", [None, "string"])
def test_defaults_fill_in_for_missing_strings(dtype):
    frame = pd.DataFrame({"s": pd.Series(["a", None], dtype=dtype), "x": [1, 2]})
    assert kb.collate([row for _, row in frame.iterrows()], defaults={"s": ""})["s"] == ["a", ""]


def test_a_series_is_no_operand():
    with pytest.raises(TypeError, match="found a Series; convert it"):
        BatchedDict(x=[1, 2]) * pd.Series([1, 0])


@pytest.mark.parametrize(
    "item", [pd.Timestamp(1), pd.Timestamp(1, tz="UTC"), pd.Timedelta(1), {"t": [pd.Timestamp(1)]}]
)
def test_to_arrow_keeps_nanoseconds(item):
    assert BatchedDict(t=Column([item, None])).to_arrow()["t"].to_pylist() == [item, None]


@pytest.mark.parametrize(
    "items",
    [[datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)], ["a", b"b"], [0.5, True], [["a"], [b"b"]]],
)
def test_to_arrow_bends_no_item(items):
    with pytest.raises(ValueError, match="no one type"):
        BatchedDict(x=Column(items)).to_arrow()


def test_times_of_day_lose_no_nanoseconds():
    kind = pa.time64("ns")
    assert kb.from_arrow(pa.table({"t": pa.array([1000], kind)}))["t"] == [datetime.time(microsecond=1)]
    for column in pa.array([1], kind), pa.array([[1]], pa.list_(kind)):
        with pytest.raises(ValueError, match=r"key 't'.*nanoseconds"):
            kb.from_arrow(pa.table({"t": column}))


def test_a_multi_index_is_a_column_of_tuples():
    assert BatchedDict(x=pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]))["x"] == [("a", 1), ("b", 2)]
