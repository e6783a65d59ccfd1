"""The everyday operations, beside tensordict and a hand-written loop that checks nothing."""

import compileall
import itertools
from collections import defaultdict
from pathlib import Path

import torch
from tensordict import TensorDict

import keyedbatch
from benchmarks.harness import (
    PEAK_MB,
    geomean,
    heading,
    in_new_process,
    loop,
    loop_many,
    race,
    row,
    target,
    three_ways,
    tree,
)
from keyedbatch import BatchedDict

# Rows, features, and the rows as two batch dimensions.
SIZES = {"tiny": (32, 8, (8, 4)), "small": (256, 32, (16, 16)), "large": (8192, 128, (256, 32))}
VIEWS = ("int index", "slice", "split", "unbind", "reshape")


def int_loop(data):
    return {key: int_loop(value) if type(value) is dict else value[3] for key, value in data.items()}


def slice_loop(data):
    return {key: slice_loop(value) if type(value) is dict else value[2:9] for key, value in data.items()}


def pieces_loop(fn, data):
    pieces = [pieces_loop(fn, value) if type(value) is dict else fn(value) for value in data.values()]
    return [dict(zip(data, piece)) for piece in zip(*pieces)]


def write_loop(data, source):
    for key, value in data.items():
        if type(value) is dict:
            write_loop(value, source[key])
        else:
            value[3] = source[key]


def operations(size, leaves, nested):
    """For each operation: ours, tensordict's and the loop's."""
    rows, features, grid = SIZES[size]
    b, td, d = three_ways(tree(leaves, [rows], features, nested), [rows])
    b2, td2, d2 = three_ways(tree(leaves, grid, features, nested), grid)
    one = [x.clone() for x in (b[0], td[0])] + [loop(lambda t: t[0].clone(), d)]
    parts = [three_ways(tree(leaves, [rows // 8], features, nested), [rows // 8]) for _ in range(8)]
    bs, tds, ds = map(list, zip(*parts))
    index, mask = torch.randint(rows, (rows // 4,)), torch.rand(rows) < 0.25
    picks = torch.randint(grid[1], (grid[0], grid[1] // 2))

    def both(fn, by_loop, ours=b, theirs=td):
        return lambda: fn(ours), lambda: fn(theirs), by_loop

    return {
        "build": (lambda: BatchedDict(d, [rows]), lambda: TensorDict(d, [rows]), lambda: loop(lambda t: t, d)),
        "int index": (lambda: b[3], lambda: td[3], lambda: int_loop(d)),
        "slice": (lambda: b[2:9], lambda: td[2:9], lambda: slice_loop(d)),
        "index tensor": both(lambda x: x[index], lambda: loop(lambda t: t[index], d)),
        "mask": both(lambda x: x[mask], lambda: loop(lambda t: t[mask], d)),
        "row write": (
            lambda: b.__setitem__(3, one[0]),
            lambda: td.__setitem__(3, one[1]),
            lambda: write_loop(d, one[2]),
        ),
        "gather": both(
            lambda x: torch.gather(x, 1, picks),
            lambda: loop(
                lambda t: t.gather(1, picks if t.ndim == 2 else picks[..., None].expand(-1, -1, t.shape[2])), d2
            ),
            b2,
            td2,
        ),
        "stack": both(torch.stack, lambda: loop_many(torch.stack, ds), bs, tds),
        "cat": both(torch.cat, lambda: loop_many(torch.cat, ds), bs, tds),
        "split": both(lambda x: x.split(rows // 4), lambda: pieces_loop(lambda t: t.split(rows // 4), d)),
        "unbind": both(lambda x: x.unbind(1), lambda: pieces_loop(lambda t: t.unbind(1), d2), b2, td2),
        "reshape": both(lambda x: x.reshape(4, -1), lambda: loop(lambda t: t.reshape(4, -1, *t.shape[1:]), d)),
        "clone": both(lambda x: x.clone(), lambda: loop(torch.clone, d)),
        "add": both(lambda x: x + x, lambda: loop_many(lambda pair: pair[0] + pair[1], [d, d])),
    }


def wide(size):
    return {f"k{leaf}": torch.randn(*size, 64) for leaf in range(8)}


def large_leaves():
    heading("large leaves with features", "ours", "tensordict", "vs td")
    b, td, _ = three_ways(wide([200_000]), [200_000])
    index = torch.randint(200_000, (1024,))
    sampling = row("1,024 of 200,000 rows, 8 x 64 floats", race(lambda: b[index], lambda: td[index]))
    b, td, _ = three_ways(wide([512, 128]), [512, 128])
    index = torch.randint(128, (512, 16))
    gather = row("gather 16 of 512 x 128, 8 x 64 floats", race(lambda: b.gather(1, index), lambda: td.gather(1, index)))
    target("row sampling", sampling[0], at_least=8)
    target("gather", gather[0], at_least=8)


IN_PLACE = """
import torch, keyedbatch as kb
b = kb.BatchedDict({f"k{i}": torch.randn(256, 1024, 64) for i in range(8)}, [256, 1024])
index = torch.randint(1024, (256, 1024))
print(peak_mb(lambda: b.gather(1, index, inplace=True)) / 64)
"""
IMPORT = "import time, torch; t = time.perf_counter(); import keyedbatch; print((time.perf_counter() - t) * 1000)"


def main():
    peer, floor = defaultdict(dict), defaultdict(dict)
    for case in itertools.product(SIZES, (3, 8, 64), (False, True)):
        size, leaves, nested = case
        title = f"{size}, {leaves} leaves, {'nested' if nested else 'flat'}"
        heading(title, "ours", "tensordict", "loop", "vs td", "vs loop")
        for name, contenders in operations(*case).items():
            peer[name][case], floor[name][case] = row(name, race(*contenders))

    heading("times faster than tensordict", *SIZES, "worst case")
    for name, ratios in peer.items():
        by_size = [geomean(r for case, r in ratios.items() if case[0] == size) for size in SIZES]
        row(name, [], [*by_size, min(ratios.values())])
    everything = [ratio for ratios in peer.values() for ratio in ratios.values()]
    target("geometric mean", geomean(everything), at_least=2)
    target("worst case", min(everything), at_least=1)
    by_loop = geomean(peer[name][case] / floor[name][case] for name in peer if name != "build" for case in peer[name])
    print(f"         the unchecked loop's own geometric mean, without build: {by_loop:.2f}")
    for name in "cat", "stack", "gather", "index tensor", "mask":
        target(
            f"{name}, tiny and small", geomean(r for case, r in peer[name].items() if case[0] != "large"), at_least=2
        )
    for name in VIEWS:
        target(
            f"{name} over the loop, from 8 leaves, worst",
            1 / min(r for c, r in floor[name].items() if c[1] >= 8),
            at_most=1.15,
        )
    large_leaves()
    target("extra peak of gather(inplace=True), in leaves of 8", in_new_process(PEAK_MB + IN_PLACE), at_most=1.1)
    compileall.compile_dir(Path(keyedbatch.__file__).parent, quiet=1)  # As pip does when it installs.
    target("import, ms", min(in_new_process(IMPORT) for _ in range(3)), at_most=30)
