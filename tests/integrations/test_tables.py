"""pandas, Polars, DuckDB, datasets and gymnasium, by every way in."""

import sys

import datasets
import duckdb
import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import keyedbatch as kb
from keyedbatch import BatchedDict, Column, Ragged
from tests.ways_in import check_numbers, check_texts, check_uneven, stored

DATA = {"x": [0, 1, 2, 3], "text": ["a", "b", None, "d"], "ids": [[1], [], [2, 3], [4]], "gap": [1, None, 2, 3]}
EXPECTED = BatchedDict(DATA | {"ids": Ragged(DATA["ids"])})


def backwards(items, **options):
    """Its labels disagree with its positions."""
    return pd.Series(items, index=range(len(items))[::-1], **options)


COLUMNS = {
    "pandas": backwards,
    "pandas, labelled": lambda items: pd.Series(items, index=list("xyz")[: len(items)]),
    "pandas, nullable": lambda items: backwards(items).convert_dtypes(),
    "pandas, categorical": lambda items: backwards(items, dtype="category"),
    "pandas index": pd.Index,
    "pandas array": pd.array,
    "polars": pl.Series,
    "datasets": lambda items: datasets.Dataset.from_dict({"v": items[::-1]}).select(range(len(items))[::-1])["v"],
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("check", [check_numbers, check_texts])
def test_columns(kind, check):
    check(COLUMNS[kind])


@pytest.mark.parametrize("kind", ["pandas", "pandas, nullable", "polars"])
@pytest.mark.parametrize("check", [check_numbers, check_texts])
def test_columns_need_no_pyarrow(kind, check, monkeypatch):
    columns = {str(items): COLUMNS[kind](items) for items in ([5, 6, 7], [8, 9], ["a", "b", "c"], ["d"])}
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    check(lambda items: columns[str(items)])


@pytest.mark.parametrize("make", [pl.Series, lambda rows: pd.Series(rows, dtype=pd.ArrowDtype(pa.list_(pa.int64())))])
def test_list_columns(make):
    check_uneven(make)


def test_a_pandas_column_of_lists_holds_objects_until_it_is_padded():
    column = backwards([[1], [2, 3]])
    assert BatchedDict(v=column)["v"] == Ragged(column).tolist() == [[1], [2, 3]]
    assert kb.pad(column).tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize("column", [pd.Series([2**60 + 1, None, 3], dtype="Int64"), pl.Series([2**60 + 1, None, 3])])
def test_nulls_do_not_become_numbers(column):
    assert all(type(leaf) is Column and leaf == [3, 2**60 + 1, None] for leaf in stored(column))


@pytest.mark.parametrize("make", [pd.Series, pl.Series])
def test_nan_is_a_number_and_times_keep_their_precision(make):
    leaf = BatchedDict(v=make([float("nan"), 1700000000.25]))["v"]
    assert leaf[0].isnan() and leaf[1].item() == 1700000000.25


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1, 0, 2], dtype="Sparse[int]"),
        pd.Series([1, "a", 1], dtype="category"),
        pd.Series(pd.period_range("2020", periods=3)),
        pd.Series(pd.date_range("2020", periods=3, tz="UTC")),
    ],
    ids=lambda column: str(column.dtype),
)
def test_the_types_of_pandas_keep_their_items(column):
    assert list(BatchedDict(v=column)["v"]) == list(column)


def test_a_write_never_reaches_the_frame():
    frame = pd.DataFrame({"x": [1, 2]})
    BatchedDict(frame).zero_()
    assert frame["x"].tolist() == [1, 2]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, datasets.Dataset.from_dict])
def test_a_table_is_a_container(make):
    data = {"a": [5, 6, 7], "s": ["a", "b", "c"]}
    assert BatchedDict(make(data)) == data
    assert all(child == {"a": [7, 5, 6], "s": ["c", "a", "b"]} for child in stored(make(data)))


def test_pandas_rows_are_samples():
    frame = pd.DataFrame({"x": [1, 2], "s": ["a", "b"]})
    b = kb.collate([frame.iloc[1], frame.iloc[0]])
    assert b == {"x": [2, 1], "s": ["b", "a"]}
    b[0] = frame.iloc[0]
    assert b == {"x": [1, 1], "s": ["a", "a"]}
    features, labels = kb.collate([(row[["x"]], row["s"]) for _, row in frame.iterrows()])
    assert (features.tolist(), labels) == ([[1], [2]], ["a", "b"])
    with pytest.raises(ValueError, match="from_arrow"):
        kb.collate(frame)


@pytest.mark.parametrize(
    "make",
    [
        pl.DataFrame,
        datasets.Dataset.from_dict,
        lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
        lambda data: duckdb.from_arrow(pa.table(data)),
    ],
    ids=["polars", "datasets", "pandas", "duckdb"],
)
def test_from_arrow(make):
    assert kb.from_arrow(make(DATA)) == EXPECTED


def test_a_shuffled_frame_gains_no_key_unless_its_index_has_a_name():
    frame = pd.DataFrame({"x": [0, 1, 2]}).iloc[[2, 0, 1]]
    assert kb.from_arrow(frame) == {"x": [2, 0, 1]}
    assert kb.from_arrow(frame.rename_axis("id")) == {"x": [2, 0, 1], "id": [2, 0, 1]}


def test_a_dataset_that_was_shuffled_filtered_and_mapped_from_disk(tmp_path):
    datasets.Dataset.from_dict(DATA).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).shuffle(seed=3).filter(lambda row: row["x"] != 0)
    order = list(dataset["x"])
    assert order != sorted(order)
    b = kb.from_arrow(dataset.with_format("torch"), share=True)
    assert b == EXPECTED[order]
    kb.from_arrow(datasets.load_from_disk(tmp_path), share=True).add_(1)
    assert kb.from_arrow(dataset.with_format("numpy", columns=["x"])) == {"x": order}
    assert kb.from_arrow(dataset.filter(lambda row: False)).batch_size == (0,)


def test_the_array_features_of_a_dataset():
    images = np.arange(12, dtype="float32").reshape(2, 2, 3)
    features = datasets.Features(image=datasets.Array2D((2, 3), "float32"), boxes=datasets.Array2D((None, 3), "int64"))
    b = kb.from_arrow(datasets.Dataset.from_dict({"image": images, "boxes": [[[1, 2, 3]], []]}, features))
    assert b["image"].tolist() == images.tolist() and b["boxes"].tolist() == [[[1, 2, 3]], []]


def test_a_transform_is_not_skipped():
    with pytest.raises(ValueError, match="transform"):
        kb.from_arrow(datasets.Dataset.from_dict(DATA).with_transform(dict))


def test_to_arrow_feeds_other_libraries():
    table = EXPECTED.to_arrow()
    assert pl.from_arrow(table).to_dict(as_series=False) == datasets.Dataset(table).to_dict() == DATA


def test_the_tuple_observation_of_a_vector_env_is_refused():
    observation, _ = gym.make_vec("Blackjack-v1", 3, vectorization_mode="sync").reset(seed=0)
    with pytest.raises(ValueError, match=r"'obs'.*ambiguous"):
        BatchedDict(obs=observation)
    b = BatchedDict(obs=dict(zip(["hand", "dealer", "ace"], observation)))
    assert b[1]["obs", "dealer"] == observation[1][1]


def test_samples_of_nested_spaces():
    spaces = gym.spaces
    space = spaces.Dict(obs=spaces.Tuple([spaces.Box(0, 1, (3,)), spaces.Discrete(4)]), task=spaces.Text(5), seed=0)
    samples = [space.sample() for _ in range(2)]
    b = kb.collate(samples)
    assert torch.equal(b["obs", "0"][1], torch.from_numpy(samples[1]["obs"][0]))
    assert (b["obs", "1"].tolist(), b["task"]) == ([s["obs"][1] for s in samples], [s["task"] for s in samples])
