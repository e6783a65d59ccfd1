"""`kb.Buffer` at a million rows, beside cpprb, torchrl, NumPy by hand and Hugging Face datasets."""

import itertools
import shutil
import tempfile
import time
from pathlib import Path

import cpprb
import datasets
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

import keyedbatch as kb
from benchmarks.harness import PEAK_MB, heading, in_new_process, race, row, target

ROWS = 1_000_000
RANDOM = np.random.default_rng(0)


def transitions(rows):
    """8 keys of 184 bytes in all."""
    floats = {"obs": (17,), "action": (6,), "next_obs": (17,), "reward": (), "value": (), "log_prob": (), "done": ()}
    columns = {key: RANDOM.random((rows, *shape), np.float32) for key, shape in floats.items()}
    return columns | {"step": np.arange(rows)}


def first_row(columns):
    return {key: column[0] if column.ndim > 1 else column[0].item() for key, column in columns.items()}


class ByHand:
    """An array for each key, and no checks. It reads with `take`, which is up to twice as fast as indexing."""

    def __init__(self, columns):
        self.columns, self.rows, self.cursor = columns, len(next(iter(columns.values()))), 0

    def append(self, values):
        for key, value in values.items():
            self.columns[key][self.cursor] = value
        self.cursor = (self.cursor + 1) % self.rows

    def sample(self, n):
        picks = RANDOM.integers(self.rows, size=n)
        return {key: torch.from_numpy(column.take(picks, 0)) for key, column in self.columns.items()}


def filled(columns, **options):
    buffer = kb.Buffer(len(next(iter(columns.values()))), **options)
    buffer.extend(columns)
    return buffer


def peers(columns):
    rows = len(next(iter(columns.values())))
    shapes = {key: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for key, column in columns.items()}
    in_cpp, in_torch = cpprb.ReplayBuffer(rows, shapes), ReplayBuffer(storage=LazyTensorStorage(rows))
    in_cpp.add(**columns)
    in_torch.extend(TensorDict(columns, [rows]))
    return in_cpp, in_torch, ByHand(columns)


def race_samples(n, ours, in_cpp, in_torch, by_hand):
    """All hand out tensors."""
    return race(
        lambda: ours.sample(n),
        lambda: {key: torch.from_numpy(column) for key, column in in_cpp.sample(n).items()},
        lambda: in_torch.sample(n),
        lambda: by_hand.sample(n),
        seconds=0.005,
    )


def small_rows(folder):
    columns = transitions(ROWS)
    ours, on_disk, (in_cpp, in_torch, by_hand) = filled(columns), filled(columns, path=folder / "small"), peers(columns)
    heading("A million rows of 8 keys", "keyedbatch", "cpprb", "torchrl", "by hand", "vs cpprb", "torchrl", "by hand")
    values = first_row(columns)
    tensors = {key: torch.tensor(column[0]) for key, column in columns.items()}
    others = lambda: in_cpp.add(**values), lambda: in_torch.add(TensorDict(values, [])), lambda: by_hand.append(values)
    for place, buffer, goal in [("in memory", ours, 8), ("on disk", on_disk, 4)]:
        ratios = row(f"append NumPy and Python values, {place}", race(lambda b=buffer: b.append(values), *others))
        target("against the faster of cpprb and torchrl", min(ratios[:2]), at_least=goal)
    for n, goal in [(32, 1.5), (256, 3), (4096, 3)]:
        ratios = row(f"sample {n}", race_samples(n, ours, in_cpp, in_torch, by_hand))
        target("against the fastest", min(ratios), at_least=goal)
    heading("", "keyedbatch", "torchrl", "vs torchrl")
    ready = TensorDict(tensors, [])
    ratios = row("append small tensors", race(lambda: ours.append(tensors), lambda: in_torch.add(ready)))
    target("against torchrl", ratios[0], at_least=3)
    on_disk.close()


def images():
    rows = 20_000
    columns = {"image": np.ones((rows, 4, 84, 84), np.uint8), "action": np.arange(rows), "reward": np.ones(rows, "f")}
    ours, others = filled(columns), peers(columns)
    heading("20,000 rows of 28 kB", "keyedbatch", "cpprb", "torchrl", "by hand", "vs cpprb", "torchrl", "by hand")
    for n in (32, 256):
        target("against the fastest", min(row(f"sample {n}", race_samples(n, ours, *others))), at_least=1)


def uneven_rows():
    heading("With a string and up to 16 entities", "uneven", "padded", "uneven/padded")
    for rows in (1000, ROWS):
        columns, counts = transitions(rows), RANDOM.integers(0, 17, rows)
        tasks = [f"open drawer {number % 100}" for number in range(rows)]
        entities = kb.Ragged.from_lengths(torch.rand(int(counts.sum()), 4), counts)
        padding = {"task": np.zeros((rows, 32), np.uint8), "entities": np.ones((rows, 16, 4), "f"), "count": counts}
        ours, padded = filled(columns | {"task": tasks, "entities": entities}), filled(columns | padding)
        values = first_row(columns) | {"task": tasks[0], "entities": np.ones((8, 4), "f")}
        padded_values = first_row(columns | padding)
        cases = {
            "append": (lambda b=ours, v=values: b.append(v), lambda b=padded, v=padded_values: b.append(v)),
            "sample 256": (lambda b=ours: b.sample(256), lambda b=padded: b.sample(256)),
        }
        for name, contenders in cases.items():
            times = race(*contenders, seconds=0.005)
            target("times as long", *row(f"{name}, capacity {rows:,}", times, [times[0] / times[1]]), at_most=3)


def corpus(folder):
    datasets.disable_progress_bars()
    lengths = RANDOM.integers(8, 120, ROWS)
    vocabulary = np.array(list(range(50_000)), object)  # The lists share these ints, to fit in memory.
    stream = vocabulary[RANDOM.integers(50_000, size=1 << 16)].tolist()
    starts = RANDOM.integers(len(stream) - 120, size=ROWS)
    tokens = [stream[start : start + length] for start, length in zip(starts.tolist(), lengths.tolist())]
    columns = {"id": [f"doc-{number}" for number in range(ROWS)], "tokens": tokens}
    features = datasets.Features({"id": datasets.Value("string"), "tokens": datasets.List(datasets.Value("int32"))})

    def write_ours(path):
        with kb.Buffer(path=path, ragged=["tokens"], dtypes={"tokens": torch.int32}) as buffer:
            for start in range(0, ROWS, 10_000):
                buffer.extend({key: column[start : start + 10_000] for key, column in columns.items()})

    def write_theirs(path):
        datasets.Dataset.from_dict(columns, features).save_to_disk(path)

    best = {write_ours: np.inf, write_theirs: np.inf}
    for _, write in itertools.product(range(2), best):
        shutil.rmtree(folder / write.__name__, ignore_errors=True)
        start = time.perf_counter()
        write(str(folder / write.__name__))
        best[write] = min(best[write], (time.perf_counter() - start) * 1e6)
    heading("A million tokenised texts, on disk", "keyedbatch", "datasets", "vs datasets")
    target("writing, with our flush", *row("write from lists", list(best.values())), at_least=1)

    ours, theirs = kb.Buffer.open(folder / "write_ours"), datasets.load_from_disk(folder / "write_theirs")
    ours[:]  # Both have now been read once, or written, so no page comes from the disk.
    as_arrays, as_table = theirs.with_format("numpy"), theirs.with_format("arrow")

    def from_table(picks):
        """The fastest way that ends, as ours does, with strings and a tensor of tokens."""
        table = as_table[picks].combine_chunks()
        lists = table["tokens"].chunk(0)
        return table["id"].to_pylist(), torch.from_numpy(lists.values.to_numpy()), lists.offsets.to_numpy()

    heading("", "keyedbatch", "as lists", "as NumPy", "via Arrow", "vs lists", "NumPy", "Arrow")
    readers = ours.__getitem__, theirs.__getitem__, as_arrays.__getitem__, from_table
    for n in (32, 256):
        calls = [lambda n=n, read=read: read(RANDOM.integers(ROWS, size=n).tolist()) for read in readers]
        target("against the fastest", min(row(f"{n} random rows", race(*calls, seconds=0.005))), at_least=5)
    heading("", "keyedbatch", "datasets", "vs datasets")
    times = race(
        lambda: kb.Buffer.open(folder / "write_ours"), lambda: datasets.load_from_disk(folder / "write_theirs")
    )
    row("open", times)
    target("ms to open", times[0] / 1000, at_most=10)


FILL = """
import numpy as np
import keyedbatch as kb
{peak}
before = peak = status("RssAnon")
with kb.Buffer(path={path!r}, ragged=["tokens"]) as buffer:
    values = dict(image=np.ones((4, 84, 84), np.uint8), task="open the drawer", tokens=np.arange(500), reward=0.5)
    for step in range(2 * 10**9 // (4 * 84 * 84 + 4000)):
        buffer.append(values)
        if step % 200 == 0:
            batch = buffer.sample(256)
            peak = max(peak, status("RssAnon"))
print(peak - before)
"""


def memory(folder):
    print("\nFilling and sampling 2 GB on disk")
    used = in_new_process(FILL.format(peak=PEAK_MB, path=str(folder / "large")))
    target("MB of private memory, beyond the imports", used, at_most=200)


def main():
    with tempfile.TemporaryDirectory() as name:
        small_rows(Path(name))
        images()
        uneven_rows()
        corpus(Path(name))
        memory(Path(name))
