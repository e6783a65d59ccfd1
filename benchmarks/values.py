"""Data as users hold it: Arrow tables, images of varying number and size, `Keyed` and tensordict."""

import copy
import random
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.utils.data import DataLoader, Dataset

import keyedbatch as kb
from benchmarks.harness import heading, race, row, target, tree


def arrow():
    heading("a table of numbers and lists", "from_arrow", "share=True", "collate", "ratio", "share=True")
    ratios = {}
    for rows in 1_000, 20_000:
        table = pa.table(
            {
                "label": np.random.randint(10, size=rows),
                "weight": np.random.rand(rows).astype("float32"),
                "embedding": pa.FixedSizeListArray.from_arrays(np.random.rand(rows * 16).astype("float32"), 16),
                "ids": [[random.randrange(50_000) for _ in range(random.randint(8, 64))] for _ in range(rows)],
            }
        )
        samples = table.to_pylist()  # Not timed, though collating a table would have to pay for it too.
        times = race(
            lambda t=table: kb.from_arrow(t),
            lambda t=table: kb.from_arrow(t, share=True),
            lambda s=samples: kb.collate(s, ragged=["ids"]),
            rounds=7,
        )
        ratios[rows] = row(f"{rows} rows", times, [times[2] / times[0], times[2] / times[1]])[0]
    for rows, ratio in ratios.items():
        target(f"from_arrow, {rows} rows", ratio, at_least=20)
    heading("and back", "to_arrow", "from_pylist", "ratio")
    row("20000 rows", race(kb.from_arrow(table).to_arrow, lambda: pa.Table.from_pylist(samples), rounds=3))


def samples_of(largest):
    def image():
        return torch.rand(3, random.randint(largest // 2, largest), random.randint(largest // 2, largest))

    return [{"images": [image() for _ in range(random.randint(0, 4))], "label": 1} for _ in range(32)]


def padded_by_hand(samples):
    lists = [sample["images"] for sample in samples]
    shapes = [image.shape for images in lists for image in images]
    padded = torch.zeros(len(lists), max(map(len, lists)), *map(max, zip(*shapes)))
    for number, images in enumerate(lists):
        for place, image in enumerate(images):
            padded[number, place, :, : image.shape[1], : image.shape[2]] = image
    return {"images": padded, "label": torch.tensor([sample["label"] for sample in samples])}


def listed_by_hand(samples):
    return {
        "images": [sample["images"] for sample in samples],
        "ids": torch.nn.utils.rnn.pad_sequence([sample["ids"] for sample in samples], batch_first=True),
        "label": torch.tensor([sample["label"] for sample in samples]),
    }


class Copies(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return copy.deepcopy(self.samples[index])


def images():
    heading("32 samples with 0 to 4 images of any size", "ours", "plain lists", "ratio")
    ratios = []
    for largest in 64, 224:
        samples = samples_of(largest)
        times = race(lambda s=samples: kb.collate(s, pad=True), lambda s=samples: padded_by_hand(s), rounds=7)
        ratios += row(f"padded, up to {largest} pixels", times)
    texts = [sample | {"ids": torch.randint(50_000, (random.randint(20, 200),))} for sample in samples]
    collate = partial(kb.collate, pad={"ids": 0}, dtypes={"images": object})
    alone = row("as a column, beside padded text", race(lambda: collate(texts), lambda: listed_by_hand(texts)))
    # A dataset makes new tensors for each sample, and a worker must move those to shared memory.
    ours, theirs = (
        DataLoader(Copies(texts * 4), 32, collate_fn=fn, num_workers=1, persistent_workers=True)
        for fn in (collate, listed_by_hand)
    )
    loaded = row("the same through a worker, 4 batches", race(lambda: list(ours), lambda: list(theirs), rounds=3))
    target("padded, worst case", min(ratios), at_least=0.8)
    target("as a column, through a worker", loaded[0], at_least=0.8)
    target("as a column, the call alone", alone[0], at_least=0.8)


def modules():
    heading("8 leaves and a constant", "ours", "tensordict", "ratio")
    data, linear = tree(8, [64]), torch.nn.Linear(8, 8)
    b, td = kb.BatchedDict(data, scale=kb.Constant(2)), TensorDict(data, [64])
    ours, theirs = kb.Keyed(linear, "k0", "y"), TensorDictModule(linear, ["k0"], ["y"])
    row("Keyed, beside TensorDictModule", race(lambda: ours(b), lambda: theirs(td)))
    plain = b.exclude("scale")
    row("to_tensordict, beside its constructor", race(plain.to_tensordict, lambda: TensorDict(data, [64])))


def main():
    random.seed(0)
    for part in arrow, images, modules:
        part()
