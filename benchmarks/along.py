"""Computing along a ragged dimension, beside awkward, torch's jagged tensors, a loop over rows, and pyarrow."""

import math

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensordict
import torch

import keyedbatch as kb
from benchmarks.harness import PEAK_MB, geomean, heading, in_new_process, race, row, target, tree

SHAPES = [(64, 200), (20_000, 24), (1_000, 2_000)]  # Rows, and the longest. The shortest has a quarter of that.

# For each operation: our spellings, then awkward's, jagged's, the loop's and pyarrow's. Each keeps its own form:
# the loop goes from a list of rows to another, and the others' results are packed.
# Where a library has several ways, the fastest counts.
OPERATIONS = {
    "cut": (
        ["r[:, :n]"],
        ["ak.to_packed(a[:, :n])"],
        [
            "torch.nested.nested_tensor_from_jagged(j.values(), j.offsets(), j.offsets().diff().clamp(max=n))"
            ".contiguous()"
        ],
        ["[x[:n] for x in rows]"],
        ["pc.list_slice(arrow, 0, n)"],
    ),
    "join": (
        ["kb.Ragged.cat([r, r], 1)", "torch.cat([r, r], 1)"],
        ["ak.to_packed(ak.concatenate([a, a], axis=1))"],
        ["torch.cat([j, j], 1)"],
        ["[torch.cat(pair) for pair in zip(rows, rows)]"],
        [],
    ),
    "scale": (
        ["r * w[:, None]", "torch.mul(r, w[:, None])"],
        ["a * w.numpy()"],
        ["j * w[:, None]", "j[..., None] * w[:, None, None]"],
        ["[x * s for x, s in zip(rows, w.unbind())]", "[x * s for x, s in zip(rows, w.tolist())]"],
        ["pc.multiply(arrow.flatten(), pa.array(w.numpy()).take(pc.list_parent_indices(arrow)))"],
    ),
    "reduce": (
        ["r.sum(1)", "torch.sum(r, 1)"],
        ["ak.sum(a, axis=1)"],
        ["j.sum(1)"],
        ["torch.stack([x.sum() for x in rows])"],
        [
            "pa.table({'k': pc.list_parent_indices(arrow), 'v': arrow.flatten()})"
            ".group_by('k').aggregate([('v', 'sum')])"
        ],
    ),
}


def random_lengths(rows, longest):
    return torch.randint(longest // 4, longest + 1, (rows,))


def operands(rows, longest):
    lengths = random_lengths(rows, longest)
    r = kb.Ragged.from_lengths(torch.randn(int(lengths.sum())), lengths)
    values, offsets = r.values, r.offsets[0]
    return {
        **{"torch": torch, "kb": kb, "ak": ak, "pa": pa, "pc": pc, "n": longest // 2, "w": torch.randn(rows)},
        "r": r,
        "a": ak.unflatten(values.numpy(), lengths.numpy()),
        "j": torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=1, max_seqlen=longest),
        "rows": values.split(lengths.tolist()),
        "arrow": pa.LargeListArray.from_arrays(offsets.numpy(), values.numpy()),
    }


def runnable(expressions, names):
    """Those expressions that the library supports, as functions."""
    functions = []
    for expression in expressions:
        function = eval(f"lambda: {expression}", names)
        try:
            function()
        except (RuntimeError, ValueError, NotImplementedError):
            continue
        functions.append(function)
    return functions


def operations():
    heading("along a level", "ours", "awkward", "jagged", "loop", "pyarrow", "best of 3", "pyarrow")
    ratios = []
    for shape in SHAPES:
        names = operands(*shape)
        for ours, *peers in OPERATIONS.values():
            groups = [runnable(expressions, names) for expressions in peers]
            mine = [eval(f"lambda: {expression}", names) for expression in ours]
            times = iter(race(*mine, *[function for group in groups for function in group], rounds=7, seconds=0.005))
            own = [next(times) for _ in ours]
            theirs = [min([next(times) for _ in group], default=math.nan) for group in groups]
            best = np.nanmin(theirs[:3])
            for expression, time in zip(ours, own):
                row(f"{shape[0]} x {shape[1]}: {expression}", [time, *theirs], [best / time, theirs[3] / time])
            ratios.append(best / max(own))
    target("geometric mean, by the slower spelling", geomean(ratios), at_least=2)
    target("worst case", min(ratios), at_least=0.8)


def single_cat():
    heading("join, beside one cat of rows held apart", "ours", "one cat", "ratio")
    for shape in SHAPES:
        expressions = ["torch.cat([r, r], 1)", "torch.cat([x for pair in zip(rows, rows) for x in pair])"]
        row(
            f"{shape[0]} x {shape[1]}, which gives no lengths", race(*runnable(expressions, operands(*shape)), rounds=7)
        )


MEMORY = """
import torch, keyedbatch as kb
lengths = torch.randint(500, 2001, (80_000,))
r = kb.Ragged.from_lengths(torch.rand(int(lengths.sum())), lengths)
mask, rows, results = r > 0.5, torch.randperm(len(r))[::2], []
peak = peak_mb(lambda: results.append({}))
print(peak * 2**20 / results[0].values.nbytes)
"""


def memory():
    print("\npeak memory over the result's, for 400 MB of long rows")
    for expression in "r[:, :1000]", "r[mask]", "r[rows]", "r[lengths > 1250]":
        target(expression, in_new_process(PEAK_MB + MEMORY.format(expression)), at_most=1.3)


def episodes():
    heading("episodes to a padded batch", "ours", "tensordict", "ratio")
    ratios = []
    for count, longest in (16, 40), (256, 100):
        lengths = random_lengths(count, longest)
        sizes, data = lengths.tolist(), tree(8, [int(lengths.sum())])
        b, td = kb.BatchedDict(data), tensordict.TensorDict(data, [sum(sizes)])
        times = race(
            lambda b=b, lengths=lengths: b.pad_runs(lengths),
            lambda td=td, sizes=sizes: tensordict.pad_sequence(td.split(sizes), return_mask=True),
            rounds=7,
        )
        ratios += row(f"pad_runs, {count} runs of up to {longest}, 8 leaves", times)
    target("pad_runs, worst case", min(ratios), at_least=5)


def windows_by_hand(td, anchors, offsets):
    """The index arithmetic of `windows`, for offsets that start at 0."""
    wanted = anchors[:, None] + offsets
    rows = wanted.clamp(0, len(td) - 1)
    mask = (rows == wanted) & (td["episode"][rows] == td["episode"][anchors, None])
    return td[anchors[:, None] + (offsets * mask).cummax(1).values], mask


def windows():
    heading("windows out of 100,000 rows of 9 leaves", "ours", "tensordict", "ratio")
    data = {**tree(8, [100_000]), "episode": torch.arange(100_000) // 50}
    b, td, ratios = kb.BatchedDict(data), tensordict.TensorDict(data, [100_000]), []
    for count, width in (32, 8), (256, 8), (256, 64):
        anchors, offsets = torch.randint(100_000, (count,)), torch.arange(width)
        times = race(
            lambda a=anchors, o=offsets: b.windows(a, o, within="episode"),
            lambda a=anchors, o=offsets: windows_by_hand(td, a, o),
        )
        ratios += row(f"{count} windows of {width}", times)
    target("windows, geometric mean", geomean(ratios), at_least=1.5)
    target("windows, worst case", min(ratios), at_least=1.5)


def padded_by_hand(tokens, offsets, labels, rows):
    starts, stops = offsets[rows], offsets[rows + 1]
    lengths = stops - starts
    ids = np.zeros((len(rows), lengths.max()), tokens.dtype)
    for number, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist())):
        ids[number, : stop - start] = tokens[start:stop]
    mask = np.arange(ids.shape[1]) < lengths[:, None]
    return {"ids": torch.from_numpy(ids), "label": torch.from_numpy(labels[rows]), "mask": torch.from_numpy(mask)}


def text_batches():
    heading("b[rows].padded(), with a mask, of 20,000 texts", "ours", "NumPy", "ratio")
    ratios = []
    for count, longest in (32, 128), (32, 1024), (256, 24), (256, 128), (256, 1024):
        lengths = random_lengths(20_000, longest)
        ids = kb.Ragged.from_lengths(torch.randint(50_000, (int(lengths.sum()),)), lengths)
        b, rows = kb.BatchedDict(ids=ids, label=lengths % 2), torch.randint(20_000, (count,))
        arrays = [tensor.numpy() for tensor in (ids.values, ids.offsets[0], b["label"], rows)]
        times = race(lambda b=b, rows=rows: b[rows].padded(masks={"ids": "mask"}), lambda a=arrays: padded_by_hand(*a))
        ratios += row(f"{count} rows of up to {longest}", times)
    target("padded, geometric mean", geomean(ratios), at_least=0.8)
    target("padded, worst case", min(ratios), at_least=0.8)


def main():
    pa.set_cpu_count(1)
    for part in operations, single_cat, memory, episodes, windows, text_batches:
        part()
