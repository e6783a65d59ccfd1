"""What a buffer takes, what it gives back, and what it refuses."""

import array
import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keyedbatch as kb
from keyedbatch import BatchedDict
from keyedbatch._buffer import arrays, store
from keyedbatch._buffer.inference import RECORD_FIELD_BYTES
from tests.buffer.rows import new, plain, row, rows_of, whole_numbers
from tests.storage.samples import DTYPES, Step, assert_same, everything


def every_leaf(rows):
    batch = everything(rows)
    batch["hollow"] = {"note": ["</script>"] * rows, "nothing": [None] * rows, "empty": {}}
    batch["grid", "words"] = kb.Ragged([[[row], []] for row in range(rows)])
    batch["settings"] = kb.Constant({"gamma": [0.5]})
    batch["../\ud800\n'"] = torch.arange(rows)
    for width in (RECORD_FIELD_BYTES, RECORD_FIELD_BYTES + 1):
        batch[f"{width} bytes"] = torch.randint(256, (rows, width), dtype=torch.uint8)
    values = torch.arange(rows * 2).view(rows, 2)
    batch["ragged"] = {str(d): kb.Ragged.from_lengths(values.to(d), [rows] + [0] * (rows - 1)) for d in DTYPES[:-2]}
    return batch


@pytest.mark.parametrize("index", [slice(None), [2, 0, 0], 1, [[0, 1], [2, 2]], [], slice(1, 1)], ids=str)
def test_every_kind_of_leaf_comes_back_as_from_a_container(place, index):
    batch, buffer = every_leaf(3), kb.Buffer(3, **place())
    buffer.extend(batch)
    assert_same(buffer[index], batch[index])
    for position in range(3):
        buffer.append(batch[position])
    assert_same(buffer[index], batch[index])
    buffer.extend(list(batch.rows()))
    assert_same(buffer[index], batch[index])
    buffer.extend(iter(batch.rows()))
    assert_same(buffer[index], batch[index])


def test_further_batch_dimensions_are_kept(place):
    batch = BatchedDict(x=torch.rand(3, 2, 4), id=[["a", "b"]] * 3, r=kb.Ragged([[[1], []]] * 3), batch_size=[3, 2])
    buffer = kb.Buffer(**place())
    buffer.extend(batch)
    buffer.append(batch[0])
    assert_same(buffer[:], batch[[0, 1, 2, 0]])
    with pytest.raises(ValueError, match="'id'"):
        buffer.append(dict(batch[0]) | {"id": ["a"]})


def test_the_first_row_is_read_as_collate_reads_it(place):
    Pair = collections.namedtuple("Pair", "left right")
    Pose = dataclasses.make_dataclass("Pose", ["xy"])
    sample = {
        "numbers": {"bool": True, "int": 1, "float": 0.5, "complex": 1j, "numpy": np.float64(0.1), "list": [[1, 2]]},
        "pair": Pair(1, "a"),
        "pose": Pose((0.5, 1.5)),
        "tuple": (np.zeros(2), 3),
        ("path", "a"): np.arange(4)[::-2],
        ("path", "b"): np.arange(2, dtype=">i4"),
        "words": np.array(["a", "b"]),
        "boxes": [[1.0, 2.0]],
        "exact": 0.1,
    }
    options = {"ragged": ["boxes"], "dtypes": {"exact": torch.float64}}
    buffer = kb.Buffer(**options, **place())
    buffer.append(sample)
    buffer.append(sample)
    buffer.extend([sample, sample])
    assert_same(buffer[:], kb.collate([sample] * 4, **options))


NUMBERS = st.sampled_from(
    [0, 1, -1, 2, 255, 256, 2**31, 2**63 - 1, 2**63, True, 0.1, 2.0, 1e5, 1e39, float("inf"), 1j]
) | st.sampled_from([np.float32(0.1), np.float64(0.1), np.int8(-3), np.uint64(7), np.True_, torch.tensor(2.5)])


@given(number=NUMBERS, dtype=st.sampled_from([d for d in DTYPES if "float8" not in str(d)]))
def test_a_number_is_held_to_the_rules_of_a_row_write(number, dtype):
    batch, buffer = BatchedDict(x=torch.zeros(1, dtype=dtype)), kb.Buffer(1)
    buffer.extend(batch)
    try:
        batch[0] = {"x": number}
    except ValueError:
        with pytest.raises(ValueError, match=r"'x'.*cannot hold"):
            buffer.append({"x": number})
    else:
        buffer.append({"x": number})
    assert_same(buffer[:], batch)


@pytest.mark.parametrize(
    "value",
    [
        [[1, 2], [3, 4]],
        ((1.0, 2.0), (3.0, 4.0)),
        np.array([[1, 3], [2, 4]], np.float32).T,
        np.array([[1, 2], [3, 4]], ">f4"),
        np.array([[1, 2], [3, 4]]),
        torch.tensor([[1.0, 3.0], [2.0, 4.0]], requires_grad=True).T,
        (torch.tensor([[-1.0, -2.0], [-3.0, -4.0]]) * 1j).conj().imag,
        [np.array([1, 2]), np.array([3, 4])],
    ],
)
def test_later_rows_come_in_any_usual_form(place, value):
    buffer = kb.Buffer(ragged=["r"], **place())
    buffer.append({"x": np.zeros((2, 2), np.float32), "r": np.zeros((1, 2), np.float32)})
    buffer.append({"r": value, "x": value})
    buffer.extend([{"r": value, "x": value}] * 2)
    buffer.extend({"r": [value], "x": [value]})
    assert rows_of(buffer[1:]) == [{"x": [[1, 2], [3, 4]], "r": [[1, 2], [3, 4]]}] * 4
    assert not buffer[:]["x"].requires_grad


@pytest.mark.parametrize("later", [[2**40], [[1], []], np.ones((2, 3), np.float16)], ids=["ints", "levels", "features"])
def test_empty_rows_have_no_say(place, later):
    buffer = kb.Buffer(4, ragged=["r"], **place())
    for _ in range(3):
        buffer.append({"r": [], "tools": []})
    buffer.append({"r": later, "tools": [{"name": "ls"}]})
    buffer.append({"r": torch.tensor([]), "tools": []})
    assert_same(buffer[:]["r"], kb.Ragged([[], [], later, []]))
    assert buffer[:]["tools"] == [[], [], [{"name": "ls"}], []]


def test_options_apply_to_columns():
    buffer = kb.Buffer(ragged=["ids", "even"], dtypes={"time": torch.float64, "ids": torch.int16, "label": object})
    columns = {"ids": [[1], [2, 3]], "even": np.ones((2, 1)), "time": [1700000000.25, 0.1], "label": [1, 2], "by": "me"}
    buffer.extend(columns)
    buffer.append({"ids": [], "even": [1, 1], "time": 1700000030.5, "label": None, "by": "you"})
    assert buffer[:]["ids"].dtype is torch.int16
    assert rows_of(buffer[1:]) == [
        {"ids": [2, 3], "even": [1], "time": 0.1, "label": 2, "by": "me"},
        {"ids": [], "even": [1, 1], "time": 1700000030.5, "label": None, "by": "you"},
    ]


def test_tables_and_tensordicts_extend_it():
    pyarrow, tensordict = pytest.importorskip("pyarrow"), pytest.importorskip("tensordict")
    buffer, table = kb.Buffer(), pyarrow.table({"x": [1], "id": ["a"], "r": [[1, 2]]})
    buffer.extend(table)
    buffer.extend(table)
    assert rows_of(buffer[:]) == table.to_pylist() * 2
    buffer, batch = kb.Buffer(), tensordict.TensorDict({"x": torch.arange(2), "next": {"id": "a"}}, [2])
    buffer.extend(batch)
    buffer.append(batch[0])
    assert rows_of(buffer[:]) == [{"x": x, "next": {"id": "a"}} for x in (0, 1, 0)]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(st.lists(JSON | st.binary() | st.sampled_from(["", "\0", "\ud800", "观察"]), min_size=1, max_size=4))
def test_objects_come_back_exactly(items):
    buffer = kb.Buffer(dtypes={"x": object})
    buffer.extend({"x": items})
    for item in items:
        buffer.append({"x": item})
    assert repr(list(buffer[:]["x"])) == repr(items * 2)


@pytest.mark.parametrize("length", [arrays.LONG_RUN, arrays.LONG_RUN + 1])
def test_short_and_long_runs_are_read_across_the_end_of_their_log(place, cramped, length):
    buffer = kb.Buffer(3, ragged=["r"], **place())
    rows = [{"r": list(range(n, n + length)), "s": chr(65 + n) * (length - 1)} for n in range(30)]
    for count, values in enumerate(rows, 1):
        buffer.append(values)
        assert rows_of(buffer[:]) == rows[:count][-3:]


@pytest.mark.parametrize("extra", [0, 1])
def test_batches_on_both_sides_of_the_sizes_that_are_moved_at_once(place, monkeypatch, extra):
    monkeypatch.setattr(arrays, "GATHER_BYTES", 4 * 21)
    monkeypatch.setattr(store, "WRITE_BYTES", 4 * 622)
    buffer = new(**place())
    buffer.extend(map(row, range(4 + extra)))
    assert whole_numbers(buffer[:]) == list(range(4 + extra))


def test_nothing_is_shared_with_what_goes_in_or_comes_out(place):
    values, buffer = row(6), new(**place())
    buffer.append(values)
    values["obs"] += 1
    for batch in (buffer[:], buffer.sample(1), buffer[0:1]):
        leaves = [batch["n"], batch["obs"], batch["image"], batch["next", "done"], batch["tokens"].values]
        assert all(leaf.is_contiguous() and leaf.untyped_storage().nbytes() == leaf.nbytes for leaf in leaves)
        batch.zero_()
        batch["extra"][0]["k"].clear()
    assert whole_numbers(buffer[:]) == [6]


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_generator_may_refill_what_it_yields(place, earlier):
    Pair = collections.namedtuple("Pair", "left right")
    Pose = dataclasses.make_dataclass("Pose", ["xy"], frozen=True)

    def steps(count):
        numbers, tensor, seen, words = np.zeros(1), torch.zeros(1), [], ["0"]
        frames, codes, raw = collections.deque([0], maxlen=1), array.array("q", [0]), bytearray(1)
        step = {"array": numbers, "tensor": tensor, "seen": seen, "words": words, "frames": frames, "codes": codes}
        step |= {"raw": raw, "pair": Pair(numbers, 0), "pose": Pose(tensor), "inner": BatchedDict(x=tensor)}
        step["ragged"] = kb.Ragged.from_lengths(tensor, [1])
        for n in range(count):
            step["n"] = numbers[0] = tensor[0] = codes[0] = raw[0] = n
            words[0] = str(n)
            seen.append(n)
            frames.append(n)
            yield step

    def expected(n):
        flat = {key: [n] for key in ["array", "tensor", "frames", "codes"]}
        nested = {"pair": {"left": [n], "right": 0}, "pose": {"xy": [n]}, "inner": [{"x": n}], "ragged": [[n]]}
        return flat | nested | {"n": n, "seen": list(range(n + 1)), "words": [str(n)], "raw": bytes([n])}

    buffer = kb.Buffer(ragged=["seen"], **place())
    buffer.extend(steps(earlier))
    buffer.extend(steps(3))
    assert buffer[earlier:].tolist() == [expected(0), expected(1), expected(2)]


def test_a_generator_of_rows_that_contain_themselves_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(ValueError, match="contains itself"):
        kb.Buffer().extend(iter([{"x": loop}]))


@pytest.mark.parametrize("form", [list, np.array], ids=["lists", "arrays"])
def test_options_apply_to_the_object_columns_of_pandas(form):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"ids": [form([1]), form([2, 3])], "xy": [form([1, 2]), form([3, 4])]})
    buffer = kb.Buffer(ragged=["ids"], dtypes={"xy": torch.float16})
    buffer.extend(table)
    buffer.extend(table)
    assert_same(buffer[:]["ids"], kb.Ragged([[1], [2, 3]] * 2))
    assert_same(buffer[:]["xy"], torch.tensor([[1, 2], [3, 4]] * 2, dtype=torch.float16))


@pytest.mark.parametrize(
    ("options", "column"),
    [
        ({"ragged": ["x"]}, "a"),
        ({"dtypes": {"x": torch.int8}}, np.array(["a"])),
        ({"dtypes": {"x": object}}, {"a": [1]}),
    ],
)
def test_an_option_that_a_column_cannot_follow_is_refused(options, column):
    with pytest.raises(ValueError, match="key 'x'"):
        kb.Buffer(**options).extend({"n": [1], "x": column})


@pytest.mark.parametrize("column", [torch.tensor([[1], [2]]), kb.Ragged([[1], [2]])], ids=["tensor", "ragged"])
def test_a_key_of_objects_takes_numbers_in_every_extend(column):
    buffer = kb.Buffer(dtypes={"x": object})
    buffer.extend({"x": column})
    buffer.extend({"x": column})
    buffer.append({"x": None})
    assert buffer[:]["x"] == [[1], [2], [1], [2], None]


def test_a_first_column_of_empty_lists_holds_any_list_later():
    buffer = kb.Buffer()
    buffer.extend({"tools": [[], []]})
    buffer.append({"tools": ["ls"]})
    assert buffer[:]["tools"] == [[], [], ["ls"]]


def test_a_ragged_key_that_began_with_lists_takes_arrays(place):
    buffer = kb.Buffer(ragged=["boxes"], **place())
    buffer.append({"boxes": [[1, 2]]})
    buffer.append({"boxes": np.array([[3, 4], [5, 6]])})
    buffer.append({"boxes": np.zeros((0, 2))})
    buffer.extend({"boxes": torch.tensor([[[7, 8, 9]]])})
    assert buffer[:]["boxes"].tolist() == [[[1, 2]], [[3, 4], [5, 6]], [], [[7, 8, 9]]]


def test_modes_of_torch_change_nothing(place):
    with torch.inference_mode():
        buffer = new(**place())
        buffer.append(row(1))
    buffer.extend([row(2)])
    with torch.device("meta"):
        buffer.append(row(3))
        batch = buffer.sample(4)
    assert set(whole_numbers(batch)) <= {1, 2, 3}


def test_a_selection_that_lacks_a_declared_field_is_a_plain_container():
    buffer = kb.Buffer()
    buffer.extend(Step(obs=[1.0], x=[2]))
    assert (type(buffer[:]), type(buffer.select("x")[:])) == (Step, BatchedDict)


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ({"more": 1}, KeyError, "'more'.*found only in"),
        ({"next": {"done": True}}, KeyError, r"\('next', 'boxes'\).*missing"),
        ({"next": 1}, ValueError, "'next'.*expected a mapping"),
        ({"obs": np.zeros(4, np.float32)}, ValueError, "'obs'.*shape"),
        ({"obs": np.zeros((1, 3), np.float32)}, ValueError, "'obs'"),
        ({"obs": 0.0}, ValueError, "'obs'"),
        ({"obs": "abc"}, ValueError, "'obs'"),
        ({"obs": None}, ValueError, "'obs'"),
        ({"obs": torch.zeros(3, device="meta")}, (ValueError, RuntimeError), "'obs'"),
        ({"obs": np.ma.zeros(3, np.float32)}, ValueError, "'obs'.*mask"),
        ({"image": np.full(600, 256)}, ValueError, "'image'.*cannot hold 256"),
        ({"n": 1.5}, ValueError, "'n'.*cannot hold 1.5"),
        ({"tokens": [0.5]}, ValueError, "'tokens'.*cannot hold 0.5"),
        ({"tokens": [[1]]}, ValueError, "'tokens'.*(levels|depths)"),
        ({"tokens": [[]]}, ValueError, "'tokens'.*(levels|depths)"),
        ({"tokens": "abc"}, ValueError, "'tokens'"),
        ({"lines": [1]}, ValueError, "'lines'"),
        ({"next": {"done": 2, "boxes": []}}, ValueError, "'done'.*cannot hold 2"),
        ({"next": {"done": True, "boxes": np.ones((1, 3))}}, ValueError, "'boxes'"),
        ({"extra": (1, 2)}, ValueError, "'extra'.*tuple"),
        ({"extra": float("nan")}, ValueError, "'extra'.*nan"),
        ({"text": torch.ones(1)}, ValueError, "'text'.*Tensor"),
        ({"text": np.timedelta64(3, "ns")}, ValueError, "'text'.*timedelta"),
        ({"text": object()}, ValueError, "'text'.*object"),
    ],
)
def test_a_bad_row_is_refused_and_evicts_nothing(place, change, error, match):
    buffer = new(2, **place())
    buffer.extend([row(1), row(2)])
    with pytest.raises(error, match=match):
        buffer.append(row(3) | change)
    with pytest.raises(error, match=match):
        buffer.extend([row(3), row(4) | change])
    assert whole_numbers(buffer[:]) == [1, 2]


@pytest.mark.parametrize(
    ("method", "first", "error", "match"),
    [
        ("append", {}, ValueError, "at least one value"),
        ("append", [1, 2], ValueError, "mapping"),
        ("append", {"x": object()}, ValueError, "'x'.*JSON"),
        ("append", {"x": 1700000000.25}, ValueError, "dtypes="),
        ("append", {1: 2}, ValueError, "a key is a string"),
        ("append", {"x": torch.ones(2).to_sparse()}, ValueError, "'x'.*dense"),
        ("extend", {"x": [1, 2], "y": ["a"]}, ValueError, "'y'.*expected 2 rows"),
        ("extend", {"x": 1}, ValueError, "append"),
        ("extend", {"x": "a"}, ValueError, "append"),
        ("extend", BatchedDict(x=1), ValueError, "append"),
        ("extend", 3, ValueError, "takes a container"),
    ],
)
def test_a_refused_first_row_sets_nothing(place, method, first, error, match):
    buffer = kb.Buffer(**place())
    with pytest.raises(error, match=match):
        getattr(buffer, method)(first)
    buffer.extend({"z": []})
    buffer.append({"z": "a"})
    assert plain(buffer[0]) == {"z": "a"}


@pytest.mark.parametrize(
    ("first", "remedy"),
    [
        ([{"x": [1]}, {"x": [1, 2]}], "; name this key in ragged= when the Buffer is made"),
        ({"x": [[1], [1, 2]]}, "; name this key in ragged= when the Buffer is made"),
        ([{"x": 1}, {"x": 1, "y": 2}], "; give it to every sample"),
        ({"x": [1, None]}, "; to keep Python objects, map the key to object in dtypes="),
        ({"x": [{"a": 1}, None]}, "; drop that sample, or to keep Python objects, map the key to object in dtypes="),
    ],
)
def test_a_remedy_names_only_the_options_of_a_buffer(first, remedy):
    with pytest.raises((ValueError, KeyError)) as caught:
        kb.Buffer().extend(first)
    assert caught.value.args[0].endswith(remedy)


def test_a_constant_is_the_same_for_all_rows():
    buffer = kb.Buffer()
    buffer.append({"x": 1, "gamma": kb.Constant(0.5)})
    with pytest.raises(ValueError, match=r"'gamma'.*constant"):
        buffer.append({"x": 1, "gamma": kb.Constant(0.9)})


def test_a_misspelt_option_is_refused():
    with pytest.raises(KeyError, match="'token'"):
        kb.Buffer(ragged=["token"]).extend(BatchedDict(tokens=[[1]]))


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"capacity": 0}, ValueError, "at least 1"),
        ({"capacity": 1e6}, TypeError, "an int"),
        ({"ragged": True}, TypeError, "lists keys"),
        ({"dtypes": {"x": np.float32}}, TypeError, "torch dtypes"),
        ({"dtypes": torch.float32}, TypeError, "maps keys"),
        ({"device": "meta"}, ValueError, "either on disk or on a device"),
    ],
)
def test_bad_options_make_no_folder(tmp_path, options, error, match):
    with pytest.raises(error, match=match):
        kb.Buffer(path=tmp_path / "rows", **options)
    assert list(tmp_path.iterdir()) == []
