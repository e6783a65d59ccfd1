"""Interleaved timing, tables, and the data that all suites share."""

import statistics
import subprocess
import sys
import time

import torch
from tensordict import TensorDict

from keyedbatch import BatchedDict


def race(*contenders, rounds=25, seconds=0.001, sync=lambda: None):
    """Each function's best time per call, in µs. They take turns, so that noise reaches all of them alike."""

    def run(fn, calls):
        start = time.perf_counter()
        for _ in range(calls):
            fn()
        sync()
        return (time.perf_counter() - start) / calls

    calls = [max(1, int(seconds / min(run(fn, 1), run(fn, 1)))) for fn in contenders]
    times = [[run(fn, n) for fn, n in zip(contenders, calls)] for _ in range(rounds)]
    return [min(column) * 1e6 for column in zip(*times)]


def heading(title, *columns):
    print(f"\n{title:<46}" + "".join(f"{column:>13}" for column in columns))


def row(label, times, ratios=None):
    """Print times, ours first, and by default how many times faster ours is than each other. Returns those ratios."""
    ratios = [other / times[0] for other in times[1:]] if ratios is None else ratios
    print(f"{label:<46}" + "".join(f"{t:13.1f}" for t in times) + "".join(f"{r:12.2f}x" for r in ratios), flush=True)
    return ratios


def target(label, value, *, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    goal = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"  {'met   ' if met else 'MISSED'} {label}: {value:.2f} ({goal})", flush=True)


geomean = statistics.geometric_mean


def in_new_process(code):
    """The number that a script prints last."""
    result = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    return float(result.stdout.split()[-1])


PEAK_MB = """
def status(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024

def peak_mb(fn):
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    fn()
    return status("VmHWM") - before
"""


def tree(leaves, size, width=8, nested=False, device="cpu"):
    """Random leaves with `width`, no, and half as many features in turn. If nested, a third lie at each depth."""
    root = node = {}
    for leaf in range(leaves):
        if nested and leaf in (-(-leaves // 3), -(-2 * leaves // 3)):
            node = node.setdefault("next", {})
        node[f"k{leaf}"] = torch.randn((*size, *[(width,), (), (width // 2,)][leaf % 3]), device=device)
    return root


def three_ways(data, size):
    return BatchedDict(data, size), TensorDict(data, size), data


def loop(fn, data):
    return {key: loop(fn, value) if type(value) is dict else fn(value) for key, value in data.items()}


def loop_many(fn, trees):
    return {
        key: loop_many(fn, [t[key] for t in trees]) if type(value) is dict else fn([t[key] for t in trees])
        for key, value in trees[0].items()
    }
