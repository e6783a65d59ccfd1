"""What object detection asks of uneven data."""

import pytest
import torch

import keyedbatch as kb

ROWS = [torch.arange(8.0).view(2, 4), torch.zeros(0, 4), torch.arange(4.0)[None] * 3]


@pytest.mark.parametrize("index", [2, slice(2), [3, 0], None])
def test_an_ellipsis_reaches_the_features(index):
    assert kb.Ragged(ROWS)[..., index].tolist() == [row[..., index].tolist() for row in ROWS]


def test_features_can_be_written():
    boxes = kb.Ragged(ROWS)
    boxes[..., :2] += 100
    boxes[..., 3] = 0
    assert boxes.tolist() == [[[100, 101, 2, 0], [104, 105, 6, 0]], [], [[100, 103, 6, 0]]]


@pytest.mark.parametrize("index", [(..., [0]), (slice(None), torch.tensor([0, 0])), kb.Ragged([[0, 1], [0]])])
def test_ragged_levels_take_no_index_of_positions(index):
    with pytest.raises(IndexError, match="Ragged"):
        kb.Ragged([[1, 2], [3]])[index]


def test_a_ragged_mask_filters_values():
    boxes = kb.Ragged(ROWS)
    assert boxes[boxes[..., 1] > 2].tolist() == [row[row[:, 1] > 2].tolist() for row in ROWS]
    docs = kb.Ragged([[[1, 5], [2]], [[7]]])
    assert docs[docs > 4].tolist() == [[[5], []], [[7]]]


def test_collate_options_by_key():
    samples = [
        {"image": torch.ones(3, 20, 40), "boxes": ROWS[0], "words": [None, 0]},
        {"image": torch.ones(3, 35, 9), "boxes": ROWS[2], "words": []},
    ]
    options = {"pad": True, "dtypes": {"words": object}}
    with pytest.raises(ValueError, match=r"'image'.*ragged_dims"):
        kb.collate(samples, multiple_of=32, **options)
    b = kb.collate(
        samples, masks={"boxes": "real"}, multiple_of={"image": (32, 32)}, ragged_dims={"image": 3}, **options
    )
    assert (b["image"].shape, b["boxes"].shape, b["real"].shape) == ((2, 3, 64, 64), (2, 2, 4), (2, 2))
    assert b["words"] == [[None, 0], []]
