"""`collate`: records and tuples in samples, options by key, defaults, and further batch dimensions."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from torch import ones, tensor
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged

Box = collections.namedtuple("Box", "corners label")


@dataclasses.dataclass
class Sample:
    ids: list
    box: Box


def under(key, *values):
    return [{key: value} for value in values]


def test_dataclass_samples():
    samples = [Sample([1], Box(ones(4), "cat")), Sample([2, 3], Box(ones(4), "dog"))]
    expected = BatchedDict(ids=[[1, 0], [2, 3]], box={"corners": ones(2, 4), "label": ["cat", "dog"]})
    assert kb.collate(samples, pad={"ids": 0}) == expected
    assert kb.collate([(sample, 0) for sample in samples], pad={"ids": 0})[0] == expected


def test_a_tuple_of_tensors_outside_a_key_stays_a_tuple():
    (left, right), y = kb.collate([((ones(2), ones(2) * 2), 0), ((ones(2) * 3, ones(2) * 4), 1)])
    assert (left[:, 0].tolist(), right[:, 0].tolist(), y.tolist()) == ([1, 3], [2, 4], [0, 1])


def test_a_tuple_of_tensors_under_a_key_is_numbered():
    b = kb.collate(under("obs", (np.zeros(3), 1), (np.ones(3), 2)))
    assert b == {"obs": {"0": np.array([[0.0] * 3, [1.0] * 3]), "1": [1, 2]}}


def test_a_tuple_is_a_sequence_under_pad_or_ragged_unless_its_items_are_named():
    samples = under("v", (tensor([1]), tensor([2])), (tensor([3, 4]), tensor([5])))
    assert kb.collate(samples, pad=True)["v"].tolist() == [[[1, 0], [2, 0]], [[3, 4], [5, 0]]]
    assert kb.collate(samples, ragged=["v"])["v"].tolist() == [[[1], [2]], [[3, 4], [5]]]
    assert kb.collate(samples, pad={...: 0, ("v", "0"): 9})["v"] == {"0": [[1, 9], [3, 4]], "1": [[2], [5]]}


@pytest.mark.parametrize("counts", [(1, 1), (1, 2), (0, 1), (1, 0)])
def test_lists_of_annotations_stay_with_their_samples(counts):
    annotations = [[{"id": n}] * count for n, count in enumerate(counts)]
    assert kb.collate([(ones(2), listed) for listed in annotations])[1] == annotations


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("samples", "match"),
    [
        ([None, {"x": 1}], "sample . has None"),
        ([None, ("a", "b")], "sample . is None"),
        (["a", Sample([], None)], "sample . has 'a'"),
        (under("s", {"a": "x"}, None), "'s'.*defaults=.*object"),
        (under("s", (ones(1),), (ones(1), ones(1))), "'s'.*items.*pad="),
    ],
)
def test_samples_of_different_forms_are_refused(samples, match, order):
    with pytest.raises(ValueError, match=match):
        kb.collate(samples[::order])


def test_a_bad_sample_does_not_end_the_epoch_silently():
    with pytest.raises(ValueError, match="'id'"):
        list(DataLoader(under("id", np.uint64(2**63 + 5), 4), 2, collate_fn=kb.collate))


@pytest.mark.parametrize("values", [[{"a": 1}, {"b": 2}], [{"a": 1}, None], [None, {"a": 1}], [(ones(1),), 2]])
def test_object_keeps_values_whole(values):
    assert kb.collate(under("s", *values), dtypes={"s": object})["s"] == values


@pytest.mark.parametrize("empty", [tensor([]), np.zeros(0), [], ()])
@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_value_has_no_say(empty, order):
    boxes = ones(2, 4, dtype=torch.int16)
    samples = under("b", boxes, empty)[::order]
    ragged, padded = kb.collate(samples, ragged=["b"])["b"], kb.collate(samples, pad=True)["b"]
    assert (ragged.tolist()[::order], ragged.dtype) == ([boxes.tolist(), []], torch.int16)
    assert (padded.sum((1, 2)).tolist()[::order], padded.shape, padded.dtype) == ([8, 0], (2, 2, 4), torch.int16)
    assert list(map(list, kb.collate(under("b", ["a"], empty)[::order])["b"]))[::order] == [["a"], []]


@pytest.mark.parametrize("number", [0, 0.0])
@pytest.mark.parametrize("order", [1, -1])
def test_a_number_goes_to_the_device_of_the_tensors_beside_it(number, order):
    assert kb.collate(under("v", tensor(1, device="meta"), number)[::order])["v"].is_meta


TEXTS = [
    {"prompt": {"ids": [1], "text": "a", "n": 1}, "labels": [5, 6], "kinds": [1]},
    {"prompt": {"ids": [2, 3], "text": "b", "n": 2}, "labels": [7], "kinds": [1, 1]},
]


def test_the_most_specific_key_decides():
    b = kb.collate(TEXTS, pad={...: 0, "labels": -100, "prompt": 9}, side={"prompt": "left"})
    prompt = {"ids": [[9, 1], [2, 3]], "text": ["a", "b"], "n": [1, 2]}
    assert b == {"prompt": prompt, "labels": [[5, 6], [7, -100]], "kinds": [[1, 0], [1, 1]]}


def test_a_ragged_subtree_keeps_its_numbers_and_texts():
    b = kb.collate(TEXTS, pad=True, ragged=["prompt"], dtypes={"prompt": torch.int16})
    assert b["prompt"] == {"ids": Ragged([[1], [2, 3]]), "text": ["a", "b"], "n": [1, 2]}
    assert (b["prompt", "ids"].dtype, b["prompt", "n"].dtype, b["labels"].dtype) == (torch.int16,) * 2 + (torch.int64,)
    b = kb.collate(TEXTS, pad={"labels": 0}, ragged=[...])
    assert isinstance(b["kinds"], Ragged) and b["labels"].shape == (2, 2)


def test_the_masks_of_a_subtree_form_a_subtree():
    b = kb.collate(TEXTS, pad=True, masks={"prompt": "real"}, multiple_of={"prompt": 3}, dtypes={"real": torch.long})
    kb.assert_close(b["real"], {"ids": [[1, 0, 0], [1, 1, 0]], "n": [1, 1]})


def test_none_exempts_a_key_from_padding():
    with pytest.raises(ValueError, match=r"'kinds'.*uneven"):
        kb.collate(TEXTS, pad={...: 0, "kinds": None})


def test_the_other_keys_include_the_items_of_tuples():
    assert kb.collate([(1700000000.25, "a")], dtypes={...: torch.float64})[0].tolist() == [1700000000.25]


@pytest.mark.parametrize("option", ["pad", "side", "multiple_of", "ragged_dims"])
def test_a_misspelt_key_is_refused(option):
    value = "left" if option == "side" else 1
    with pytest.raises(KeyError, match="'promt'"):
        kb.collate(under("prompt", [1]), **{option: {"promt": value}})


def test_defaults_fill_in_for_what_is_missing_or_none():
    samples = [{"w": 0.5, "meta": {"a": 1, "b": "x"}}, {"w": None, "meta": {"b": "y"}}, {"meta": None}, {}]
    expected = BatchedDict(w=[0.5, 1, 1, 1], meta={"a": [1, 0, 0, 0], "b": ["x", "y", "", ""]})
    for order in itertools.permutations(range(4)):
        b = kb.collate([samples[n] for n in order], defaults={"w": 1.0, "meta": {"a": 0, "b": ""}})
        assert b == expected[list(order)]
    assert samples[3] == {}


def test_a_default_is_there_when_no_sample_has_the_key():
    b = kb.collate([{"x": 1}], defaults={"boxes": torch.zeros(0, 4), ("a", "b"): 2}, ragged=["boxes"])
    assert b["boxes"].values.shape == (0, 4) and b["a"] == {"b": [2]}


@pytest.mark.parametrize("key", ["scores", ...])
def test_one_default_for_a_subtree(key):
    b = kb.collate([{"scores": {"a": 1}}, {"scores": {"b": 2}}, {}], defaults={key: 0})
    assert b == {"scores": {"a": [1, 0, 0], "b": [0, 2, 0]}}


@pytest.mark.parametrize("defaults", [None, {"w": 1}])
def test_a_key_without_a_default_must_be_everywhere(defaults):
    with pytest.raises(KeyError, match=r"'x'.*sample 1.*defaults="):
        kb.collate([{"x": 1}, {}], defaults=defaults)


def test_defaults_reach_the_rows_of_a_container():
    rows = BatchedDict(x=[1, 2]).rows()
    batch = next(iter(DataLoader(rows, 2, collate_fn=lambda samples: kb.collate(samples, defaults={"w": 1}))))
    assert batch == {"x": [1, 2], "w": [1, 1]}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple", [None, 4])
def test_padded_trajectories_keep_their_ragged_leaves_and_columns(side, multiple):
    whole = BatchedDict(x=[1, 2, 3], r=Ragged([[1], [2, 3], [4]]), s=["a", "b", "c"], names=["time"])
    options = {"masks": {"x": "real"}, "side": side, "multiple_of": multiple}
    b = kb.collate([whole[:1], whole[1:]], pad=True, batch_dims=2, **options)
    assert (b.batch_size, b.names) == ((2, multiple or 2), [None, "time"])
    assert b[b["real"]].exclude("real") == whole
    assert b[~b["real"]][:1].exclude("real") == {"x": [0], "r": Ragged([[]], dtype=torch.long), "s": [None]}


def test_trajectories_without_a_tensor_are_padded_to_the_longest():
    samples = [{"s": ["a"], "r": [[1, 2]]}, {"s": ["b", "c"], "r": [[3], []]}]
    b = kb.collate(samples, pad=True, ragged=["r"], batch_dims=2)
    assert (b["s"], b["r"].tolist()) == ([["a", None], ["b", "c"]], [[[1, 2], []], [[3], []]])


def test_columns_are_not_padded_unasked():
    with pytest.raises(ValueError, match="'s'"):
        kb.collate([{"x": [1, 2], "s": ["a"]}, {"x": [3, 4], "s": ["b", "c"]}], batch_dims=2)


def test_multiple_of_has_no_more_entries_than_a_sample_has_padded_dimensions():
    with pytest.raises(ValueError, match=r"more entries than the 1 padded.*ragged_dims="):
        kb.collate([{"image": torch.ones(3, 5, 5)}], pad=True, multiple_of=(4, 4))
