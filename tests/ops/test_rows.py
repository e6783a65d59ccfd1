from collections.abc import Sequence

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset

from tests.strategies import DEVICE, assert_matches, check_rows, take, trees


@given(trees(1))
def test_rows(tree):
    rows = tree.build().rows()
    assert isinstance(rows, Sequence) and isinstance(rows, Dataset) and len(rows) == tree.size[0]
    check_rows(tree, lambda b: tuple(b.rows()), torch.unbind, names=lambda: tree.names[1:], view=True)
    check_rows(tree, lambda b: b.rows()[-2], lambda numbers: numbers[-2], errors=IndexError)


@given(trees(1), st.integers(1, 5), st.booleans(), st.booleans())
def test_batches(tree, n, shuffle, drop_last):
    count = tree.size[0]
    b = tree.build() | {"row": tree.rows()}
    found = list(
        b.batches(n, shuffle, drop_last, torch.Generator("cuda" if DEVICE == "cuda" else "cpu").manual_seed(n))
    )
    assert [part.size(0) for part in found] == [n] * (count // n) + [count % n] * bool(count % n and not drop_last)
    numbers = [row for part in found for row in part["row"].flatten().tolist()]
    assert sorted(set(numbers)) == (sorted(numbers) if shuffle else numbers)
    for part in found:
        assert_matches(part, take(tree, part.pop("row"), tree.names))
