"""DataLoader workers, pickles and files."""

import itertools
import os
import pickle
import tempfile
from functools import partial
from pathlib import Path

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, default_collate

import keyedbatch as kb
from benchmarks.harness import PEAK_MB, heading, in_new_process, race, row, target, three_ways, tree


def consolidated(samples):
    return TensorDict(default_collate(samples), [len(samples)]).consolidate()


def workers():
    heading("a batch of 32 from one worker", "ours", "plain dicts", "consolidated", "vs dicts", "vs td")
    cases = {"8 small leaves": tree(8, []), "64 small leaves": tree(64, [])}
    cases["images"] = {"image": torch.randn(3, 128, 128), "label": torch.tensor(1)}
    ratios = {}
    for name, sample in cases.items():
        count = 40
        loaders = [
            DataLoader([sample] * 32 * count, 32, num_workers=1, collate_fn=fn, persistent_workers=True)
            for fn in (kb.collate, default_collate, consolidated)
        ]
        times = race(*[lambda loader=loader: sum(1 for _ in loader) for loader in loaders], rounds=15)
        ratios[name] = row(name, [time / count for time in times])
    images = ratios.pop("images")
    target("small, over default_collate", min(r[0] for r in ratios.values()), at_least=5)
    target("small, over consolidate()", min(r[1] for r in ratios.values()), at_least=1.5)
    target("images", min(images), at_least=1)


def pickles():
    heading("a pickle round trip", "ours", "tensordict", "consolidated", "vs td", "vs consol.")
    ratios = []
    for leaves in 8, 64:
        b, td, _ = three_ways(tree(leaves, [32]), [32])
        contenders = [lambda x=x: pickle.loads(pickle.dumps(x)) for x in (b, td, td.consolidate())]
        ratios.append(row(f"{leaves} small leaves", race(*contenders)))
    target("over tensordict", min(r[0] for r in ratios), at_least=5)
    target("over its consolidated form", min(r[1] for r in ratios), at_least=1)


def files(folder):
    heading("files", "ours", "memmap", "one file", "vs memmap", "vs one file")
    b, td, _ = three_ways(tree(64, [1024]), [1024])
    names = (folder / f"{number}" for number in itertools.count())
    savers = partial(kb.save, b), td.memmap, td.consolidate
    loaders = kb.load, TensorDict.load_memmap, TensorDict.from_consolidated
    save = row("save 64 leaves", race(*[lambda saver=saver: saver(next(names)) for saver in savers]))
    paths = [next(names) for _ in savers]
    for saver, path in zip(savers, paths):
        saver(path)
    opens = [partial(loader, path) for loader, path in zip(loaders, paths)]
    load, index = row("load", race(*opens)), torch.randint(1024, (256,))
    read = row("read 256 random rows", race(*[partial(opened().__getitem__, index) for opened in opens]))

    heading("", "ours", "plain write", "ratio")
    big, path = kb.BatchedDict({f"k{leaf}": torch.randn(1 << 20, 16) for leaf in range(4)}), folder / "big"

    def save_big():
        kb.save(big, path)
        path.unlink()

    def write_big():
        with open(path, "wb") as file:
            for tensor in big.values():
                file.write(tensor.numpy())
        path.unlink()

    large = row("save 256 MB, beside a plain write", race(save_big, write_big, rounds=5))
    for name, ratios in ("save", save), ("load", load), ("row reads", read):
        target(name, min(ratios), at_least=2)
    target("large save", large[0], at_least=0.95)
    kb.create(path, {"x": torch.zeros(1024)}, [1 << 20])
    code = f"{PEAK_MB}\nimport keyedbatch as kb\nprint(peak_mb(lambda: kb.load({os.fspath(path)!r})[5].clone()))"
    target("opening 4 GB, MB", in_new_process(code), at_most=50)


def out_of_band():
    heading("80 MB through protocol 5", "ours", "NumPy", "ratio")

    def round_trip(value):
        buffers = []
        data = pickle.dumps(value, 5, buffer_callback=buffers.append)
        pickle.loads(data, buffers=map(bytearray, buffers))  # The one copy stands for the network.
        return len(data)

    b = kb.BatchedDict(x=torch.randn(1 << 20, 16), y=torch.randn(1 << 20, 4))
    arrays = {key: leaf.numpy() for key, leaf in b.items()}
    row("a round trip", race(lambda: round_trip(b), lambda: round_trip(arrays), rounds=9))
    target("bytes in band", round_trip(b), at_most=1000)


def texts(folder):
    heading("a million short strings", "ours", "pickle", "ratio")
    column, path = [f"sample {number}" for number in range(10**6)], folder / "texts"
    b = kb.BatchedDict(id=column)

    def ours():
        kb.save(b, path)
        kb.load(path)
        path.unlink()

    def pickled():
        path.write_bytes(pickle.dumps(column))
        pickle.loads(path.read_bytes())
        path.unlink()

    (ratio,) = row("save and load", race(ours, pickled, rounds=9))
    target("our time over pickle's", 1 / ratio, at_most=1.5)


# Mapped pages count as resident, so this samples the process's own memory instead.
PRIVATE_MB = """
import sys, threading, keyedbatch as kb

def private_mb(fn):
    before, worker = status("RssAnon"), threading.Thread(target=lambda: done.append(fn()))
    peak, done = before, []
    worker.start()
    while worker.is_alive():
        peak = max(peak, status("RssAnon"))
    if not done:
        sys.exit(1)
    return peak - before
"""


def mapped_files(folder):
    heading("private memory for work on 1 GB files")
    source, copy = os.fspath(folder / "source"), os.fspath(folder / "copy")
    for path in source, copy:
        kb.create(path, {"x": torch.zeros(255), "y": 0.0}, [1 << 20])
    setup = f"{PEAK_MB}{PRIVATE_MB}a, b = kb.load({source!r}), kb.load({copy!r}, writable=True)"
    for work in "b.copy_(a)", "a.sum(reduce=True)", "a.std(0, reduce=True)":
        target(f"{work}, MB", in_new_process(f"{setup}\nprint(private_mb(lambda: {work}))"), at_most=50)


def main():
    workers()
    pickles()
    out_of_band()
    with tempfile.TemporaryDirectory() as folder:
        files(Path(folder))
        texts(Path(folder))
        mapped_files(Path(folder))
