"""Padding, refolding, collation and row loading, beside foldedtensor, torch and tensordict."""

import random
from functools import partial

import tensordict
import torch
from foldedtensor import as_folded_tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, default_collate

import keyedbatch as kb
from benchmarks.harness import geomean, heading, race, row, target, tree

SHAPES = [
    (32, (50, 100), (25, 30)),
    (32, 100, 30),
    (10000,),
    (160, (50, 150)),
    (8, (4, 8), (5, 15), (5, 15)),
    (4, (2, 6)),
]


def lists(shape, value):
    length = shape[0] if isinstance(shape[0], int) else random.randint(*shape[0])
    return [lists(shape[1:], value) if len(shape) > 1 else value() for _ in range(length)]


def token():
    return random.randrange(50_000)


def nested_lists():
    heading("nested lists to padded", "ours", "with dtype=", "foldedtensor", "ratio", "with dtype=")
    ratios = []
    for shape in SHAPES:
        for value, dtype in (token, torch.int64), (random.random, torch.float32):
            data = lists(shape, value)
            calls = [kb.pad, partial(kb.pad, dtype=dtype), partial(as_folded_tensor, dtype=dtype)]
            times = race(*[partial(call, data) for call in calls])
            ratios.append(row(f"{shape} {str(dtype)[6:]}", times, [times[2] / times[0], times[2] / times[1]]))
    for name, column in zip(("dtype inferred", "dtype given"), zip(*ratios)):
        target(f"geometric mean, {name}", geomean(column), at_least=1.5)
        target(f"worst case, {name}", min(column), at_least=1)


def refolding():
    heading("refolding", "ours", "foldedtensor", "ratio")
    ratios = []
    for shape, folds in (SHAPES[0], [(0, 2), (1, 2), (0, 1, 2)]), (SHAPES[4], [(0, 3), (1, 3), (0, 2, 3)]):
        for kind, value in ("ints", token), ("floats", random.random):
            data = lists(shape, value)
            ours, theirs = kb.Ragged(data), as_folded_tensor(data, data_dims=(len(shape) - 1,))
            for dims in folds:
                times = race(lambda r=ours, d=dims: r.padded(dims=d), lambda f=theirs, d=dims: f.refold(d))
                ratios += row(f"{len(shape)} levels of {kind} to {dims}", times)
    target("geometric mean", geomean(ratios), at_least=2)


def sequences():
    heading("tensors to padded", "ours", "pad_sequence", "ratio")
    ratios = {}
    for count, longest, features in (
        (32, 40, ()),
        (256, 100, ()),
        (4, 40, ()),
        (32, 16000, ()),
        (32, 200, (80,)),
        (64, 20, (4,)),
    ):
        data = [torch.randn(random.randint(longest // 4, longest), *features) for _ in range(count)]
        times = race(lambda d=data: kb.pad(d), lambda d=data: pad_sequence(d, batch_first=True))
        ratios[count, longest] = row(f"{count} of up to {(longest, *features)}", times)[0]
    target("short 1-D sequences", geomean([ratios[32, 40], ratios[256, 100]]), at_least=1.5)
    target("worst case", min(ratios.values()), at_least=1)


def collation():
    heading("collation of 64 samples", "ours", "peer", "ratio")
    samples = [{key: torch.tensor(lists([(10, 60)], token)) for key in ("ids", "tags", "kinds")} for _ in range(64)]
    tds = [tensordict.TensorDict(sample, []) for sample in samples]
    times = race(lambda: kb.collate(samples, pad=True), lambda: tensordict.pad_sequence(tds))
    padded = row("padded, beside tensordict.pad_sequence", times)
    cases = {
        "3 small tensors": lambda: tree(3, []),
        "64 small tensors, nested": lambda: tree(64, [], nested=True),
        "image and label": lambda: {"image": torch.randn(3, 64, 64), "label": token()},
        "arrays": lambda: {key: value.numpy() for key, value in tree(8, []).items()},
        "lists": lambda: {"ids": lists([128], token), "weights": lists([128], random.random)},
    }
    ratios = {}
    for name, sample in cases.items():
        batch = [sample() for _ in range(64)]
        times = race(lambda b=batch: kb.collate(b), lambda b=batch: default_collate(b))
        ratios[name] = row(f"{name}, beside default_collate", times)[0]
    target("padded", padded[0], at_least=5)
    target("lists", ratios.pop("lists"), at_least=2)
    target("tensors, worst case", min(ratios.values()), at_least=1)


def epoch():
    heading("a shuffled DataLoader epoch", "ours", "TensorDataset", "ratio")
    b = kb.BatchedDict(tree(4, [50_000], 16))
    ours, tensors = DataLoader(b.rows(), batch_size=256, shuffle=True), TensorDataset(*b.values())
    # With batches for indices, a TensorDataset makes one call for each leaf and batch.
    theirs = DataLoader(tensors, None, sampler=BatchSampler(RandomSampler(tensors), 256, drop_last=False))
    ratios = row("50,000 rows of 4 leaves", race(lambda: list(ours), lambda: list(theirs), rounds=3))
    target("epoch", ratios[0], at_least=2)


def padded_epoch():
    heading("the same, padding 32 texts a batch", "rows()", "list of rows", "ratio")
    ids = kb.Ragged([torch.randint(256, (random.randint(8, 400),)) for _ in range(1024)])
    b = kb.BatchedDict(id=[f"doc-{n}" for n in range(1024)], ids=ids, labels=ids.clone())
    collate = partial(kb.collate, pad={"ids": 0, "labels": -100}, masks={"ids": "mask"})
    samples = [sample.to_dict() for sample in b.rows()]
    loaders = [DataLoader(rows, 32, shuffle=True, collate_fn=collate) for rows in (b.rows(), samples)]
    row("1,024 rows", race(*[partial(list, loader) for loader in loaders], rounds=5))


def main():
    random.seed(0)
    for part in nested_lists, refolding, sequences, collation, epoch, padded_epoch:
        part()
