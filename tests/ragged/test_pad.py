import enum
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import ones, tensor
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import keyedbatch as kb
from tests.ragged import reference as ref

BUILDERS = pytest.mark.parametrize("build", [kb.pad, kb.Ragged])
Tag = enum.IntEnum("Tag", "NOUN VERB")


@pytest.mark.parametrize(
    "items",
    [ref.INTS, ref.FLOATS, st.booleans(), ref.SMALL | ref.FLOATS | st.booleans()],
    ids=["ints", "floats", "bools", "mixed"],
)
@given(data=st.data(), value=st.sampled_from([0, 1]), side=ref.SIDES)
def test_numbers_match_the_reference(items, data, value, side):
    nested = data.draw(ref.nested(items))
    shape = ref.widths(nested, ref.depth_of(nested))
    padded, mask = kb.pad(nested, value, side=side, return_mask=True)
    assert list(padded.shape) == list(mask.shape) == shape
    assert (padded.dtype, mask.dtype) == (ref.dtype_of(ref.flat(nested)), torch.bool)
    assert padded.tolist() == ref.fill(nested, shape, value, side)
    assert mask.tolist() == ref.mask(nested, shape, side)
    assert_close(kb.pad(nested, value, side=side), padded)


@given(ref.nested(), ref.SIDES, st.lists(st.integers(0, 2), min_size=1, max_size=4), st.integers(1, 3))
def test_length_and_multiple_of_grow_the_last_dimensions(nested, side, extras, multiple):
    shape = ref.widths(nested, ref.depth_of(nested))
    extras = extras[: len(shape)]
    length = [width + extra for width, extra in zip(shape[-len(extras) :], extras)]
    shape[-len(extras) :] = length
    shape[-1] = math.ceil(shape[-1] / multiple) * multiple
    padded, mask = kb.pad(nested, -1, side=side, length=length, multiple_of=multiple, return_mask=True)
    assert list(padded.shape) == shape
    assert padded.tolist() == ref.fill(nested, shape, -1, side)
    assert mask.tolist() == ref.mask(nested, shape, side)


@given(st.data(), st.integers(1, 3), st.integers(0, 3), ref.SIDES, st.booleans(), st.integers(1, 3))
def test_tensors_and_arrays_match_the_reference(data, depth, rank, side, as_array, multiple):
    uneven = data.draw(st.integers(0, rank))
    features = data.draw(st.tuples(*[st.integers(1, 2)] * (rank - uneven)))
    items = st.tuples(*[st.integers(0, 3)] * uneven).map(lambda shape: torch.randint(1, 99, shape + features))
    nested = data.draw(ref.lists(items, depth, max_size=12 if depth == 1 else 3).filter(ref.flat))
    shape = ref.widths(nested, depth) + [max(sizes) for sizes in zip(*[t.shape for t in ref.flat(nested)])]
    covered = depth + uneven
    shape[covered - 1] = math.ceil(shape[covered - 1] / multiple) * multiple
    source = ref.deep_map(torch.Tensor.numpy, nested) if as_array else nested
    padded, mask = kb.pad(source, -1, side=side, multiple_of=multiple, ragged_dims=uneven, return_mask=True)
    plain = ref.deep_map(torch.Tensor.tolist, nested)
    assert (list(padded.shape), list(mask.shape), padded.dtype) == (shape, shape[:covered], torch.int64)
    assert padded.tolist() == ref.fill(plain, shape, -1, side)
    assert mask.tolist() == ref.mask(plain, shape[:covered], side)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("features", [(), (3,), (0,)])
@pytest.mark.parametrize("lengths", [[2, 0, 5], [3] * 4, range(12), [300, *range(12)], [0] * 12])
def test_sequences_match_pad_sequence_with_gradients(lengths, features, side):
    rows = [torch.randn(n, *features, requires_grad=True) for n in lengths]
    ours, theirs = kb.pad(rows, -2.5, side=side), pad_sequence(rows, True, -2.5, side)
    assert_close(ours, theirs)
    if ours.numel():
        weights = torch.randn_like(ours)
        assert_close(*[torch.autograd.grad(x, rows, weights, materialize_grads=True) for x in (ours, theirs)])


def test_images_of_different_sizes_are_differentiable():
    images = [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in [(2, 3), (3, 1)]]
    assert torch.autograd.gradcheck(lambda *images: kb.pad(images, 7, side="left"), images)


@pytest.mark.parametrize(
    ("nested", "expected", "dtype"),
    [
        (((1, 2), (3,)), [[1, 2], [3, 0]], torch.int64),
        ([range(1, 3), range(0)], [[1, 2], [0, 0]], torch.int64),
        ([[1, 2], (3,), range(4, 5)], [[1, 2], [3, 0], [4, 0]], torch.int64),
        ([torch.Size([1, 2]), torch.Size([3])], [[1, 2], [3, 0]], torch.int64),
        ([[Tag.NOUN], [Tag.VERB, 5]], [[1, 0], [2, 5]], torch.int64),
        ([[1, 2], [0.5]], [[1, 2], [0.5, 0]], torch.float32),
        ([[True], [False, True]], [[1, 0], [0, 1]], torch.bool),
        ([[True], [2, False]], [[1, 0], [2, 0]], torch.int64),
        ([[1], [2j, 0.5]], [[1, 0], [2j, 0.5]], torch.complex64),
        ([[np.int32(1)], [np.int32(2), np.int32(3)]], [[1, 0], [2, 3]], torch.int32),
        ([[np.int8(1)], [300]], [[1], [300]], torch.int64),
        ([[np.uint8(200)], [np.int8(-1)]], [[200], [-1]], torch.int16),
        ([[np.uint16(2)], [70000]], [[2], [70000]], torch.int64),
        ([[np.True_], []], [[1], [0]], torch.bool),
        ([[0.1], [np.float64(0.2)]], [[0.1], [0.2]], torch.float64),
        ([[1], [np.float32(0.5)]], [[1], [0.5]], torch.float32),
        ([np.arange(3)[::-1], np.array([7], ">i8")], [[2, 1, 0], [7, 0, 0]], torch.int64),
        ([np.broadcast_to(np.float32(1), 2), np.ones(1, "f4")], [[1, 1], [1, 0]], torch.float32),
        ([np.array([1], "uint16"), np.array([2, -3])], [[1, 0], [2, -3]], torch.int64),
        (np.array([[1, 2], [3]], dtype=object), [[1, 2], [3, 0]], torch.int64),
        (np.array([[1, 2]], "int16"), [[1, 2]], torch.int16),
        ([[1, 2], tensor([3]), np.array([4])], [[1, 2], [3, 0], [4, 0]], torch.int64),
        ([[tensor(1), tensor(2)], [tensor(3)]], [[1, 2], [3, 0]], torch.int64),
        ([[1, tensor(0.5)], []], [[1, 0.5], [0, 0]], torch.float32),
        ([[tensor(0.2, dtype=torch.double), 0.1]], [[0.2, 0.1]], torch.float64),
        ([tensor([1, 2]), tensor([0.5])], [[1, 2], [0.5, 0]], torch.float32),
        ([tensor([]), tensor([3])], [[0], [3]], torch.int64),
        ([[], ones(1, 2, dtype=torch.half)], [[[0, 0]], [[1, 1]]], torch.half),
        ([[2**63 - 1], [-(2**63)]], [[2**63 - 1], [-(2**63)]], torch.int64),
        ([[], [[], [1]]], [[[0], [0]], [[0], [1]]], torch.int64),
    ],
)
def test_ordinary_input(nested, expected, dtype):
    expected = tensor(expected, dtype=dtype)
    assert_close(kb.pad(nested), expected, rtol=0, atol=0)
    assert_close(kb.Ragged(nested).padded(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [2, 12])
@pytest.mark.parametrize("features", [(), (2,)])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint16", "uint32", "int8", "int32", "float16", "float64", "complex64"]
)
def test_arrays_keep_their_dtype(dtype, features, rows):
    arrays = [np.ones((1 + row % 2, *features), dtype) for row in range(rows)]
    expected = np.ones((rows, 2, *features), dtype)
    expected[::2, 1] = 0
    np.testing.assert_array_equal(kb.pad(arrays).numpy(), expected, strict=True)
    np.testing.assert_array_equal(kb.Ragged(arrays).padded().numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("nested", "shape"),
    [([], (0,)), ([[], []], (2, 0)), ([[], [[]]], (2, 1, 0)), ([ones(0, 2), ones(0, 3)], (2, 0, 3))],
)
def test_empty_input(nested, shape):
    assert kb.pad(nested).shape == shape


def test_a_tensor_without_rows_keeps_its_rank_and_dtype():
    empty = torch.zeros(0, 3, dtype=torch.long)
    assert_close(kb.pad(empty), empty)


@BUILDERS
def test_a_float_after_a_million_ints_promotes(build):
    result = build([[1] * 500_000, [2] * 499_999 + [0.5]])
    assert result.dtype == torch.float32
    assert result[1][-2:].tolist() == [2, 0.5]


def test_the_mask_comes_from_lengths_and_not_from_values():
    padded, mask = kb.pad([[1.0, 2.0], [3.0]], math.nan, return_mask=True)
    assert mask.tolist() == (~padded.isnan()).tolist() == [[True, True], [True, False]]
    assert kb.pad([[0, 0], [0]], return_mask=True)[1].tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool, torch.bfloat16, torch.double, torch.cfloat])
@pytest.mark.parametrize("convert", [list, lambda row: list(map(float, row)), tensor, np.array])
def test_explicit_dtype(convert, dtype):
    rows = [convert([1, 0]), convert([0])]
    assert_close(kb.pad(rows, 1, dtype=dtype), tensor([[1, 0], [0, 1]], dtype=dtype))
    assert_close(kb.Ragged(rows, dtype=dtype).values, tensor([1, 0, 0], dtype=dtype))


@pytest.mark.parametrize("row", [[0.1, 1], [1, 0.1], [True, 0.1], [2**24 + 1], [2**64]])
def test_float64_does_not_pass_through_a_narrower_dtype(row):
    assert kb.pad([row], dtype=torch.double).tolist() == [row]


def test_floats_follow_the_default_dtype():
    torch.set_default_dtype(torch.double)
    try:
        assert kb.pad([[0.1], [1, 0.2]]).tolist() == [[0.1, 0], [1, 0.2]]
    finally:
        torch.set_default_dtype(torch.float32)


def test_device_applies_to_the_mask_too():
    assert [t.device.type for t in kb.pad([[1], []], device="meta", return_mask=True)] == ["meta", "meta"]


@pytest.mark.parametrize("rows", [[ones(2)], [ones(2), ones(1)], [np.ones(2)], [ones(2, 2)]])
def test_the_result_does_not_share_memory_with_the_input(rows):
    kb.pad(rows).zero_()
    kb.Ragged(rows).values.zero_()
    assert all(row.all() for row in rows)


def test_the_input_is_left_alone():
    rows = [[1], np.array([2, 3], dtype=object)]
    before = list(rows)
    assert kb.pad(rows).tolist() == [[1, 0], [2, 3]]
    assert all(a is b for a, b in zip(rows, before)) and rows[0] == [1]


@BUILDERS
@given(st.data(), ref.nested(depths=(2, 4)), st.sampled_from([None, "7", b"7", {}, 2**63, -(2**63) - 1]))
def test_a_bad_item_is_reported_at_its_position(build, data, nested, bad):
    depth = max(ref.depth_of(nested), 2)
    row, path = nested, []
    for level in range(1, depth + 1):
        path.append(data.draw(st.integers(0, len(row))))
        if level == depth:
            row.insert(path[-1], bad)
        else:
            row += [[]] * (path[-1] == len(row))
            row = row[path[-1]]
    with pytest.raises(ValueError, match=re.escape("item " + "".join(f"[{i}]" for i in path) + " is")):
        build(nested)


@BUILDERS
@pytest.mark.parametrize(
    ("nested", "parts"),
    [
        ([[1], 2], ["mixed depths", "item [0]", "item [1]"]),
        ([[1, [2]]], ["mixed depths", "item [0][0]", "item [0][1]"]),
        ([[[1]], [], [0.5]], ["mixed depths", "item [0][0]", "item [2][0]"]),
        ([[1, np.array([2])]], ["mixed depths", "item [0][1]"]),
        ([[1, tensor([2, 3])]], ["mixed depths", "item [0][1]"]),
        ([ones(2), ones(2), ones(2, 4)], ["mixed depths", "item [2]", "(2,)", "(2, 4)"]),
        ([[0.5], [1.5, None]], ["item [1][1]", "None"]),
        ([[1], "ab"], ["item [1]", "'ab'"]),
        ([ones(1), None], ["item [1]", "None"]),
        ([np.array(["a"])], ["item [0]"]),
        ([np.ma.array([1, 2], mask=[0, 1])], ["filled"]),
        ("ab", ["str"]),
        (iter([[1]]), ["list("]),
    ],
)
def test_bad_data(build, nested, parts):
    with pytest.raises(ValueError) as caught:
        build(nested)
    assert all(part in str(caught.value) for part in parts), caught.value


@pytest.mark.parametrize("convert", [list, tensor])
@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"value": 0.5}, "cannot hold 0.5"),
        ({"value": math.nan}, "cannot hold nan"),
        ({"value": "x"}, "number"),
        ({"value": 1e6, "dtype": torch.half}, "cannot hold"),
        ({"dtype": torch.int8}, "cannot hold 300"),
        ({"dtype": torch.bool}, "cannot hold"),
        ({"length": 1}, "length=1.*2"),
        ({"length": (2, 2, 2)}, "more entries"),
        ({"multiple_of": 0}, "positive"),
        ({"side": "middle"}, "'middle'"),
        ({"ragged_dims": -1}, "negative"),
    ],
)
def test_bad_options(convert, options, match):
    with pytest.raises(ValueError, match=match):
        kb.pad([convert([1, 300]), convert([0])], **options)


@BUILDERS
def test_an_integer_dtype_never_rounds(build):
    with pytest.raises(ValueError, match=r"cannot hold 1\.5"):
        build([[1], [1.5]], dtype=torch.long)


@BUILDERS
def test_a_floating_dtype_never_overflows(build):
    with pytest.raises(ValueError, match="cannot hold 70000"):
        build([[1], [70000]], dtype=torch.half)


@BUILDERS
@pytest.mark.parametrize("dtype", ["float32", np.float32, float])
def test_a_dtype_must_be_torchs(build, dtype):
    with pytest.raises(TypeError, match=r"torch\.dtype"):
        build([[1]], dtype=dtype)


def test_a_mask_must_cover_every_dimension_that_varies():
    images = [ones(2, 3), ones(2, 3), ones(2, 4)]
    assert kb.pad(images).shape == (3, 2, 4)
    with pytest.raises(ValueError, match=r"item \[2\].*ragged_dims"):
        kb.pad(images, return_mask=True)
