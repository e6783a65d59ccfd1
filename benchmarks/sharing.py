"""Columns and `Ragged` leaves cost the rows that are touched, and a row write costs the same into any memory."""

import itertools
import math
import tempfile
from pathlib import Path

import torch
from tensordict import TensorDict

import keyedbatch as kb
from benchmarks.harness import geomean, heading, loop, race, row, target, tree
from benchmarks.operations import bind

ONE_DIM = """
b[5]
b[5:9]
b[4:12:2]
b[[1, 2]]
b[array]
b[index]
b[index_2d]
b[range(3)]
b[..., 5]
b.index_select(0, index)
b.gather(0, index)
b.narrow(0, 5, 4)
b[5] = one
b[5:7] = two
b[index] = two
"""
TWO_DIMS = """
b[5]
b[5, 1]
b[5, 1:3]
b[5:9, 1]
b[index, index]
b[index_2d]
b[5, 1] = one
b[index, index] = two
b[5][1] = one
"""


def names_for(kind, size):
    """`b` is a view of a container that stays alive, so each write has another sharer to reach."""
    rows = math.prod(size)
    if kind == "column":
        leaf = kb.Column([str(number) for number in range(rows)])
    else:
        leaf = kb.Ragged.from_lengths(torch.rand(3 * rows), torch.full([rows], 3))
    flat = kb.BatchedDict(x=torch.rand(rows, 4), leaf=leaf)
    index = torch.tensor([1, 2])
    names = {"b": flat.view(size), "one": flat[0].clone(), "two": flat[:2].clone(), "viewed": flat}
    return names | {"index": index, "array": index.numpy(), "index_2d": index.view(2, 1)}


def few_rows():
    worst = 0
    for kind in "column", "Ragged":
        for cases, sizes in (ONE_DIM, ([1000], [10**6])), (TWO_DIMS, ([250, 4], [250_000, 4])):
            heading(f"a {kind} in {len(sizes[0])} batch dims", "1,000 rows", "a million", "ratio")
            scopes = [names_for(kind, size) for size in sizes]
            for expression in cases.strip().splitlines():
                worst = max(worst, *row(expression, race(*[bind(expression, names) for names in scopes], rounds=9)))
    target("a million rows over a thousand, worst", worst, at_most=1.25)


def row_writes(folder):
    heading("a row write of small tensors", "ours", "tensordict", "ratio")
    ratios = {"torch": [], "NumPy": [], "a file": []}
    for leaves, nested in itertools.product((3, 8, 64), (False, True)):
        data, label = tree(leaves, [256], nested=nested), f"{leaves} leaves, {'nested' if nested else 'flat'}"
        source = kb.BatchedDict(data)[0].clone()
        memories = {
            "torch": data,
            "NumPy": loop(lambda tensor: torch.from_numpy(tensor.numpy().copy()), data),
            "a file": kb.create(folder / label, source, [256]).to_dict(),
        }
        for memory, tensors in memories.items():
            classes = kb.BatchedDict, TensorDict
            scopes = [{"b": cls(tensors, [256]), "row": cls(source.to_dict(), [])} for cls in classes]
            ratios[memory] += row(f"{label}, in {memory}", race(*[bind("b[3] = row", s) for s in scopes]))
    for memory, found in ratios.items():
        target(f"into {memory}", geomean(found), at_least=0.8)


def main():
    few_rows()
    with tempfile.TemporaryDirectory() as folder:
        row_writes(Path(folder))
