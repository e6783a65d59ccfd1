import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from keyedbatch import BatchedDict
from tests.strategies import (
    DEVICE,
    assert_matches,
    assert_refused,
    assert_same_gradients,
    attempt,
    broadcastable,
    calls,
    check_rows,
    dims,
    integers,
    like,
    masks,
    sample,
    snapshot,
    take,
    trees,
)

MORE = settings(max_examples=3 * settings().max_examples)
# An index tensor that is out of range stops a GPU with an assertion, which no later test survives.
OVERSHOOT = [0] * 7 + [DEVICE == "cpu"]
BOUNDS = st.none() | st.integers(-5, 5)


@st.composite
def indices(draw, size):
    """Whatever a tensor of this size takes as an index, and some that it refuses."""
    items, dim = [], 0
    kinds = ["int", "slice", "tensor", "mask", "list", "array", "range", "scalar", "slice", "None", "bool", "..."]
    for _ in range(draw(st.sampled_from([1, 2, 1, 3, 2, 4, 0]))):
        kind = draw(st.sampled_from(kinds))
        if kind in ("None", "bool"):
            items.append(None if kind == "None" else draw(st.sampled_from([True, True, False])))
            continue
        if kind == "...":
            if not any(item is ... for item in items):
                items.append(...)
                dim = draw(st.integers(min(dim, len(size)), len(size)))
            continue
        if dim >= len(size) and draw(st.sampled_from([True] * 7 + [False])):
            break
        length = size[dim] if dim < len(size) else 1
        if kind == "slice":
            items.append(slice(draw(BOUNDS), draw(BOUNDS), draw(st.sampled_from([None, None, 2, 1, 3]))))
        elif kind == "mask":
            shape = size[dim : dim + draw(st.sampled_from([1, 1, 2, 3]))] or (1,)
            mask = draw(masks(shape))
            items.append(draw(st.sampled_from([mask, mask, mask.cpu().numpy()])))
            dim += len(shape) - 1
        elif kind == "int" or (length == 0 and kind == "scalar"):
            items.append(draw(st.sampled_from([*range(length), *range(-length, 0), length])))
        elif kind == "range":
            items.append(range(length - 1, -1, -draw(st.integers(1, 2))))
        else:
            shapes = {"scalar": [()], "list": [(2,), (1,), (0,)]}.get(kind, [(2,), (1,), (2, 1), (1, 2), (0,)])
            shape = draw(st.sampled_from(shapes)) if length else (0,)
            low = draw(st.sampled_from([0, -length]))
            tensor = draw(integers(shape, low, length - 1 + draw(st.sampled_from(OVERSHOOT))))
            tensor = tensor.to(draw(st.sampled_from([torch.int64, torch.int64, torch.int32])))
            items.append({"list": tensor.tolist(), "array": tensor.cpu().numpy()}.get(kind, tensor))
        dim += 1
    if DEVICE != "cpu" and any(item is ... for item in items):
        items += [slice(None)] * (len(size) - dim)  # So that each tensor meets the dimension it was drawn for.
    return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)


def for_torch(index):
    """Torch reads arrays of bools and ranges inconsistently, so the oracle gets them as tensors."""
    if isinstance(index, tuple):
        return tuple(map(for_torch, index))
    if isinstance(index, range):
        return torch.tensor(list(index), dtype=torch.long)
    return torch.from_numpy(index) if isinstance(index, np.ndarray) else index


def harmless(tree, index):
    """Torch skips its range check when there is nothing to copy, so a bad index may pass for empty leaves only."""
    rows = attempt(lambda: tree.rows()[for_torch(index)])
    return not isinstance(rows, Exception) and rows.numel() == 0 and out_of_range(tree, index)


def out_of_range(tree, index):
    items = for_torch(index if isinstance(index, tuple) else (index,))
    tensors = [torch.as_tensor(item) for item in items if isinstance(item, (list, torch.Tensor))]
    return any(t.dtype is not torch.bool and t.numel() and t.max() >= min(tree.size, default=0) for t in tensors)


@MORE
@given(trees(), st.data())
def test_reading_rows(tree, data):
    index = data.draw(indices(tree.size))
    if harmless(tree, index):
        return
    items = index if isinstance(index, tuple) else (index,)
    basic = all(item is None or item is ... or type(item) in (int, slice) for item in items)
    result = check_rows(tree, lambda x: x[index], lambda x: x[for_torch(index)], view=basic, errors=IndexError)
    if result is not None and result.numel():
        # Along a named dimension, only the coordinate of that name may change.
        coordinates = torch.unravel_index(tree.rows()[for_torch(index)], tree.size) if tree.size else ()
        for dim, name in enumerate(result.names):
            for source, coordinate in enumerate(coordinates):
                assert name in (None, tree.names[source]) or not coordinate.diff(dim=dim).any()


@pytest.mark.parametrize(
    ("index", "names"),
    [
        (0, ["env"]),
        ((..., 0), ["time"]),
        ((None, slice(1), None), [None, "time", None, "env"]),
        ([1, 0], ["time", "env"]),
        ((slice(None), [2]), ["time", "env"]),
        (torch.tensor([True, False]), ["time", "env"]),
        (torch.ones(2, 3, dtype=torch.bool), [None]),
        (torch.zeros(2, 2, dtype=torch.long), [None, None, "env"]),
        (([0], [1]), [None]),
        ((0, [1]), ["env"]),
    ],
)
def test_names_follow_an_index(index, names):
    result = sample()[index]
    assert result.names == result["next"].names == names


def test_index_tensors_that_a_slice_separates_come_first():
    b = BatchedDict(x=torch.ones(2, 3, 4, 5), batch_dims=4, names=["a", "b", "c", "d"])
    apart, together = b[:, [0], :, [0]], b[:, [0], [0]]
    assert (apart.batch_size, apart.names) == ((1, 2, 4), [None, "a", "c"])
    assert (together.batch_size, together.names) == ((2, 1, 5), ["a", None, "d"])


@pytest.mark.parametrize(
    "index",
    [
        2,
        -3,
        (0, 0, 0),
        (..., 0, 0, 0),
        (..., ...),
        [2],
        [-3],
        ([0], [3]),
        ([1], [-4]),
        ([0, 1], [0, 1, 2]),
        torch.tensor([True]),
        torch.ones(2, 3, 2, dtype=torch.bool),
        torch.ones(3, 2, dtype=torch.bool),
        torch.tensor([0.0]),
        torch.tensor([0, 1], dtype=torch.uint8),
        0.5,
        ["x", "id"],
        ("x", 0),
        [[0], [0, 1]],
        {},
    ],
    ids=repr,
)
@pytest.mark.parametrize("keys", [("x", "id"), ("id",), ()], ids=["tensor", "column", "nothing"])
def test_bad_indices_are_index_errors(keys, index):
    b = sample().select(*keys)
    assert_refused(b, IndexError, None, lambda: b[index])
    assert_refused(b, IndexError, None, lambda: b.__setitem__(index, 0))


@pytest.mark.parametrize("keys", [("x", "id"), ("id", "x")])
def test_an_int_out_of_range_is_reported_with_the_size(keys):
    with pytest.raises(IndexError, match=r"5.*2"):
        sample().select(*keys)[5]


@pytest.mark.parametrize("keys", [("x",), ("id",), ()])
def test_a_negative_step_is_refused_as_in_torch(keys):
    with pytest.raises(ValueError, match="step"):
        sample().select(*keys)[::-1]


@pytest.mark.parametrize(("size", "index"), [((), torch.tensor(True)), ((2,), ([1], torch.tensor(True)))])
def test_a_scalar_mask_uses_up_no_dimension(size, index):
    x = torch.arange(6).view(2, 3)
    assert torch.equal(BatchedDict(x=x, batch_size=size)[index]["x"], x[index])


def test_numpy_scalars_and_nested_lists_index():
    b = sample()
    assert b[np.int64(1), np.uint8(2)]["id"] == "f"
    assert b[[[0], [1]]].batch_size == (2, 1, 3)
    assert b[np.array([1, 0], dtype=np.uint8), 0]["id"] == ["d", "a"]
    assert b[[False, True]]["id"] == [["d", "e", "f"]]


def planned_write(tree, data):
    """An index that torch accepts and that names no row twice, and the rows that it names."""
    index = data.draw(indices(tree.size))
    rows = attempt(lambda: tree.rows()[for_torch(index)])
    if isinstance(rows, Exception) or rows.unique().numel() < rows.numel() or harmless(tree, index):
        return ..., tree.rows()
    return index, rows


@MORE
@given(trees(), st.sampled_from(["container", "dict", "broadcast"]), st.data())
def test_writing_rows(tree, form, data):
    index, rows = planned_write(tree, data)
    source = like(tree, 1, data.draw(broadcastable(rows.shape)) if form == "broadcast" else rows.shape)
    numbers = tree.rows().reshape(-1)
    numbers[rows.reshape(-1)] = source.rows(numbers.numel()).expand(rows.shape).reshape(-1)
    batch, value = tree.map(torch.clone).build(), source.build(reverse=True)
    held = [leaf for _, leaf in batch.leaves() if isinstance(leaf, torch.Tensor)]
    batch[index] = value.to_dict() if form == "dict" else value
    pairs = assert_matches(batch, take([tree, source], numbers.view(tree.size), tree.names))
    assert all(found is old for (found, _), old in zip(pairs, held))
    assert_same_gradients(pairs, [tree, source])


@given(trees(grad=False), st.sampled_from([0, 1, True, 1.0, np.float32(1), torch.tensor(1)]), st.data())
def test_a_number_fills_tensors_only(tree, number, data):
    index, rows = planned_write(tree, data)
    chosen = torch.isin(tree.rows(), rows.contiguous())
    expected = tree.map(lambda t: t.masked_fill(over(chosen, t), int(number)))
    batch = tree.build()
    batch[index] = number
    assert_matches(batch, expected)


def over(mask, tensor):
    return mask.reshape(mask.shape + (1,) * (tensor.ndim - mask.ndim))


def row(**changes):
    return {"x": torch.ones(2), "id": "z", "next": {"n": 9}, "tag": "train"} | changes


@pytest.mark.parametrize(
    ("value", "error", "match"),
    [
        ({key: value for key, value in row().items() if key != "tag"}, KeyError, "'tag'.*missing"),
        (row(extra=1), KeyError, "'extra'"),
        (row(next={}), KeyError, r"\('next', 'n'\).*missing"),
        (row(next={"n": 9, "m": 9}), KeyError, r"\('next', 'm'\)"),
        (row(next={"n": 0.5}), ValueError, r"\('next', 'n'\).*0\.5"),
        (row(next={"n": torch.tensor(0.5)}), ValueError, r"\('next', 'n'\).*0\.5"),
        (row(next={"n": 2**63}), ValueError, r"\('next', 'n'\)"),
        (row(next={"n": torch.tensor(1j)}), ValueError, r"\('next', 'n'\)"),
        (row(next={"n": "nine"}), ValueError, r"\('next', 'n'\)"),
        (row(next={"n": [1, 2]}), ValueError, r"\('next', 'n'\).*\(2,\)"),
        (row(next=torch.ones(2)), ValueError, "'next'"),
        (row(x=torch.ones(3)), ValueError, r"'x'.*\(2,\).*\(3,\)"),
        (row(x=torch.ones(1)), ValueError, r"'x'.*\(2,\).*\(1,\)"),
        (row(tag="test"), ValueError, "'tag'.*'train'.*'test'"),
        (0.5, ValueError, r"\('next', 'n'\)"),
        (math.nan, ValueError, r"\('next', 'n'\)"),
        (torch.ones(2), ValueError, "mapping"),
        (None, ValueError, "mapping"),
    ],
)
def test_a_refused_row_changes_nothing(value, error, match):
    b = sample()
    assert_refused(b, error, match, lambda: b.__setitem__((1, 2), value))


def test_a_row_may_hold_plain_python_values():
    b = sample()
    b[1, 2] = row(x=[0.5, 2], next={"n": np.int8(-3)})
    assert b[1, 2].tolist() == {"x": [0.5, 2.0], "id": "z", "next": {"n": -3}, "tag": "train"}


def test_written_floats_keep_their_precision():
    b = BatchedDict(x=torch.zeros(2, 2, dtype=torch.float64))
    b[0], b[1] = {"x": [0.1, 0.2]}, {"x": 0.3}
    assert b["x"].tolist() == [[0.1, 0.2], [0.3, 0.3]]


def test_rows_are_read_before_they_are_overwritten():
    b = BatchedDict(x=[0, 1, 2, 3], y=[4, 5, 6, 7], id=list("abcd"))
    b[1:] = b[:-1]
    assert b.to_dict()["id"] == list("aabc") and b["x"].tolist() == [0, 0, 1, 2]
    b[:] = {"x": b["y"], "y": b["x"], "id": b["id"]}
    assert (b["x"].tolist(), b["y"].tolist()) == ([4, 4, 5, 6], [0, 0, 1, 2])


@pytest.mark.parametrize("index", [[True, False, True], [2, 0, 0]])
def test_an_index_may_be_a_leaf_that_is_written(index):
    b = BatchedDict(index=index, x=[1, 1, 1])
    b[b["index"]] = 0
    assert b["x"].tolist() == [0, 1, 0]


def test_a_row_written_twice_stays_one_row():
    b = BatchedDict(x=[0, 0], id=["a", "b"])
    b[[1, 1]] = BatchedDict(x=[1, 2], id=["one", "two"])
    assert b[1].tolist() == {"x": 2, "id": "two"}


def test_augmented_assignment_adds_once():
    b = BatchedDict(x=[1, 2, 3], id=list("abc"), sub={"y": [1.0, 2.0, 3.0]})
    b[1:] += 10
    b[[0]] *= 2
    b["sub"] += 1
    b["x"] -= 1
    assert b == {"x": [1, 11, 12], "id": list("abc"), "sub": {"y": [3.0, 13.0, 14.0]}}


@given(trees(1), st.data())
def test_index_select(tree, data):
    dim = data.draw(dims(tree.ndim))
    length = tree.size[dim % tree.ndim]
    index = data.draw(integers(data.draw(st.sampled_from([(3,), (1,), (0,), ()])) if length else (0,), 0, length - 1))
    operation = data.draw(calls("index_select", dim=dim, index=index))
    check_rows(tree, operation, names=lambda: tree.names, errors=IndexError)


@pytest.mark.parametrize("index", [[3], [-1], [[0]], [True], [0.0]])
def test_index_select_refuses(index):
    with pytest.raises(IndexError):
        sample().index_select(1, torch.tensor(index))


@given(trees(1), st.integers(-4, 4), st.sampled_from([1, 0, 2, 1, 3, -1]), st.data())
def test_narrow(tree, start, length, data):
    operation = data.draw(calls("narrow", dim=data.draw(dims(tree.ndim)), start=start, length=length))
    check_rows(tree, operation, names=lambda: tree.names, view=True, errors=IndexError)


@given(trees(), st.data())
def test_masked_select(tree, data):
    mask = data.draw(masks(data.draw(broadcastable(tree.size))))
    check_rows(tree, data.draw(calls("masked_select", mask=mask)))


@given(trees(), st.data())
def test_masked_fill_and_where_with_a_number(tree, data):
    mask = data.draw(masks(data.draw(broadcastable(tree.size))))
    others = [lambda b: b.where(~mask, 1), lambda b: torch.where(mask, 1, b), lambda b: torch.where(~mask, b, other=1)]
    operation = data.draw(calls("masked_fill", mask=mask, value=1) | st.sampled_from(others))
    expected = tree.map(lambda t: t.masked_fill(over(mask.expand(tree.size), t), 1))
    assert_same_gradients(assert_matches(operation(tree.build()), expected), [tree])


@pytest.mark.parametrize("value", [0.5, torch.tensor(0.5)], ids=["number", "tensor"])
@pytest.mark.parametrize(
    "operation",
    [lambda b, v: b.masked_fill(torch.tensor(True), v), lambda b, v: b.scatter(0, torch.tensor([0]), v)],
    ids=["masked_fill", "scatter"],
)
def test_filling_never_truncates(operation, value):
    with pytest.raises(ValueError, match=r"\('next', 'n'\).*0\.5"):
        operation(sample(), value)


@given(trees(), st.booleans(), st.data())
def test_where_picks_whole_rows(tree, as_method, data):
    other, mask = like(tree, 1), data.draw(masks(data.draw(broadcastable(tree.size))))
    a, b = tree.build(), other.build(reverse=True)
    result = a.where(condition=mask, other=b) if as_method else torch.where(condition=mask, input=a, other=b)
    rows = torch.where(mask, tree.rows(), other.rows(math.prod(tree.size)))
    assert_same_gradients(assert_matches(result, take([tree, other], rows, tree.names)), [tree, other])


@given(trees())
def test_where_with_a_container_of_masks_picks_elements(tree):
    other = like(tree, 1)
    a, b = tree.build(), other.build()
    assert_matches(torch.where(a > b, a, b), tree.map(torch.maximum, other))


@pytest.mark.parametrize(
    ("operation", "match"),
    [
        (lambda b: b.masked_fill(torch.ones(2, 3), 0), "bool"),
        (lambda b: b.masked_fill(torch.ones(2, 3, 2, dtype=torch.bool), 0), "apply"),
        (lambda b: b.masked_select(torch.ones(2, dtype=torch.bool)), "broadcast"),
        (lambda b: b.where(torch.tensor(True), sample(x=torch.ones(2, 3, 1))), "'x'"),
        (lambda b: b.where(torch.tensor(True), sample(tag="test")), "'tag'"),
    ],
)
def test_mask_refusals(operation, match):
    b = sample()
    with pytest.raises(ValueError, match=match):
        operation(b)
    assert_matches(b, snapshot(sample()))
