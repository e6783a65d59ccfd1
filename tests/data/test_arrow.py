import datetime
import decimal
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keyedbatch as kb
from keyedbatch import BatchedDict, Column, Ragged
from tests.ways_in import check_numbers, check_texts, check_uneven

INTS = st.integers(-100, 100)
PAIRS = st.lists(INTS, min_size=2, max_size=2)
# A type, its items, and the leaf that it becomes.
TYPES = [
    (pa.int8(), INTS, torch.Tensor),
    (pa.uint64(), st.integers(0, 2**64 - 1), torch.Tensor),
    (pa.float64(), st.floats(allow_nan=False), torch.Tensor),
    (pa.bool_(), st.booleans(), torch.Tensor),
    (pa.dictionary(pa.int8(), pa.int64()), INTS, torch.Tensor),
    (pa.list_(pa.list_(pa.int32(), 2), 2), st.lists(PAIRS, min_size=2, max_size=2), torch.Tensor),
    (pa.list_(pa.int64()), st.lists(INTS), Ragged),
    (pa.list_(pa.bool_()), st.lists(st.booleans()), Ragged),
    (pa.list_view(pa.int64()), st.lists(INTS), Ragged),
    (pa.large_list(pa.list_(pa.int16())), st.lists(st.lists(INTS)), Ragged),
    (pa.list_(pa.list_(pa.int16(), 2)), st.lists(PAIRS), Ragged),
    (pa.list_(pa.list_(pa.int16()), 2), st.lists(st.lists(INTS), min_size=2, max_size=2), Ragged),
    (pa.large_string(), st.text(max_size=3), Column),
    (pa.dictionary(pa.int8(), pa.string()), st.sampled_from("ab"), Column),
    (pa.list_(pa.string()), st.lists(st.just("a")), Column),
    (pa.list_(pa.struct({"a": pa.int8()})), st.lists(st.fixed_dictionaries({"a": INTS})), Column),
    (pa.date32(), st.just(datetime.date(2020, 1, 2)), Column),
    (pa.decimal128(3, 1), st.just(decimal.Decimal("0.1")), Column),
]


def as_list(leaf):
    return leaf if isinstance(leaf, list) else leaf.tolist()


@pytest.mark.parametrize(("kind", "items", "leaf"), TYPES, ids=[str(kind) for kind, *_ in TYPES])
@given(data=st.data(), share=st.booleans())
def test_sliced_and_chunked_tables_come_in_and_go_back(kind, items, leaf, data, share):
    chunks = [pa.array(chunk, kind) for chunk in data.draw(st.lists(st.lists(items, max_size=3), max_size=3))]
    column = pa.chunked_array(chunks, kind)
    inner = pa.chunked_array([pa.StructArray.from_arrays([chunk], ["v"]) for chunk in chunks], pa.struct({"v": kind}))
    table = pa.table({"v": column, "s": inner}).slice(data.draw(st.integers(0, min(2, len(column)))), 4)
    b = kb.from_arrow(table, share=share)
    assert b.batch_size == (len(table),) and type(b["v"]) is type(b["s", "v"]) is leaf
    assert as_list(b["v"]) == as_list(b["s", "v"]) == table["v"].to_pylist()
    assert b.to_arrow().to_pylist() == table.to_pylist()


@pytest.mark.parametrize(
    "items", [[2**60 + 1, None], [[1], None], [[1, None], []], [{"a": 1}, None], [None, None], ["a", None]], ids=str
)
def test_nulls_give_a_column(items):
    b = kb.from_arrow(pa.table({"v": items}))
    assert type(b["v"]) is Column and b["v"] == items


def test_a_null_that_was_sliced_away_has_no_say():
    b = kb.from_arrow(pa.table({"x": [None, 1], "r": [[None], [2]], "s": [None, {"a": 3}]}).slice(1))
    assert b == {"x": [1], "r": Ragged([[2]]), "s": {"a": [3]}}


def test_the_tensor_type_gives_features():
    images = np.arange(48).reshape(2, 2, 3, 4)
    array = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    assert kb.from_arrow(pa.table({"v": array}))["v"].tolist() == images.tolist()
    permuted = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=(1, 2, 0))
    table = pa.table({"v": pa.ExtensionArray.from_storage(permuted, array.storage)})
    assert kb.from_arrow(table)["v"].tolist() == images.transpose(0, 2, 3, 1).tolist()


@pytest.mark.parametrize(
    "make", [pa.array, lambda items: pa.chunked_array([items[:1], items[1:]], pa.array(items).type)]
)
@pytest.mark.parametrize("check", [check_numbers, check_texts, check_uneven])
def test_arrays_by_every_way_in(make, check):
    check(make)


def numbers():
    return pa.table({"x": [0, 1, 2], "r": [[0], [1, 2], [3]]})


def test_a_write_never_reaches_the_table():
    table = numbers()
    kb.from_arrow(table).add_(1)
    assert table == numbers()


def test_shared_numbers_are_not_copied():
    table = numbers()
    b = kb.from_arrow(table.slice(1), share=True)
    assert b["x"].data_ptr() == table["x"].chunk(0).buffers()[1].address + 8
    assert b["r"].values.data_ptr() == table["r"].chunk(0).values.buffers()[1].address + 8
    del table
    assert b == {"x": [1, 2], "r": Ragged([[1, 2], [3]])}


def test_read_only_memory_is_never_shared(tmp_path):
    with pa.ipc.new_file(tmp_path / "t.arrow", numbers().schema) as writer:
        writer.write_table(numbers())
    with pa.memory_map(str(tmp_path / "t.arrow")) as file:
        table = pa.ipc.open_file(file).read_all()
        assert kb.from_arrow(table, share=True).add_(1)["x"].tolist() == [1, 2, 3]
        assert table == numbers()


def test_batches_and_streams():
    expected, batches = kb.from_arrow(numbers()), numbers().to_batches(2)
    assert kb.from_arrow(pa.RecordBatchReader.from_batches(numbers().schema, batches)) == expected
    assert kb.from_arrow(batches[1]) == expected[2:]
    assert BatchedDict(numbers()) == BatchedDict(table=numbers())["table"] == expected


def test_through_parquet(tmp_path):
    b = BatchedDict(
        image=torch.rand(2, 3, 4).transpose(1, 2).requires_grad_(),
        boxes=Ragged([torch.rand(2, 4), torch.rand(0, 4)]),
        meta={"id": ["a", None], "done": [True, False]},
    )
    pyarrow.parquet.write_table(b.to_arrow(), tmp_path / "b.parquet")
    kb.assert_close(kb.from_arrow(pyarrow.parquet.read_table(tmp_path / "b.parquet")), b)


def test_the_table_is_a_copy_with_constants_in_each_row():
    b = BatchedDict(x=[1, 2], tag="a", stop=kb.Constant([0]), mean=kb.Constant(torch.ones(2)), empty=torch.ones(2, 0))
    table = b.to_arrow()
    b.zero_()
    assert table.to_pylist() == [{"x": x, "tag": "a", "stop": [0], "mean": [1, 1], "empty": []} for x in (1, 2)]


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: kb.from_arrow({"x": [1]}), "BatchedDict"),
        (lambda: kb.from_arrow(pa.array([1])), "single column"),
        (lambda: kb.from_arrow(pa.table([[1], [2]], ["a", "a"])), "'a'.*rename"),
        (lambda: kb.collate(numbers()), "from_arrow"),
        (lambda: BatchedDict(x=torch.ones(2, 3), batch_dims=2).to_arrow(), "one batch dimension"),
        (lambda: BatchedDict(s={"x": torch.ones(2).bfloat16()}).to_arrow(), r"\('s', 'x'\).*cast"),
        (lambda: BatchedDict(x=torch.ones(2, dtype=torch.complex64)).to_arrow(), "'x'.*cast"),
        (lambda: BatchedDict(x=["a", 1]).to_arrow(), "'x'.*convert"),
        (lambda: BatchedDict(x=[{"p": torch.ones(2)}]).to_arrow(), "'x'.*convert"),
    ],
)
def test_errors(call, match):
    with pytest.raises(ValueError, match=match):
        call()


def test_without_pyarrow_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"keyedbatch\[arrow\]"):
        BatchedDict(x=[1]).to_arrow()
