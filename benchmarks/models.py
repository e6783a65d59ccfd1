"""What a container costs as the argument of a compiled step, and as a pytree."""

from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from benchmarks.harness import heading, race, row, target, three_ways, tree


class Subclass(dict):
    """Shows what Dynamo charges any subclass of dict."""


def round_trip(data):
    leaves, spec = tree_flatten(data)
    return tree_unflatten(leaves, spec)


def compiled_step(leaves):
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    keys = [f"k{leaf}" for leaf in range(leaves)]

    def step(batch):
        return model(sum([batch[key] for key in keys])).square().mean()

    b, _, d = three_ways({key: torch.randn(32, 8) for key in keys}, [32])
    torch.compiler.reset()
    # Each gets its own code object, so that none has to fail the others' guards first.
    codes = lambda x: step(x), lambda x: step(x), lambda x: step(x)
    steps = [partial(torch.compile(code, fullgraph=True), batch) for code, batch in zip(codes, (b, d, Subclass(d)))]
    return race(*steps, rounds=100)


def main():
    heading("a compiled step", "ours", "plain dict", "subclass", "vs dict", "vs subclass")
    ratios = [row(f"{leaves} leaves", compiled_step(leaves))[0] for leaves in (3, 8, 64)]
    target("cost over a plain dict, worst", 1 / min(ratios), at_most=1.1)
    heading("pytree flatten and unflatten", "ours", "tensordict", "plain dict", "vs td", "vs dict")
    ratios = []
    for leaves in 3, 8, 64:
        for nested in False, True:
            contenders = [lambda x=x: round_trip(x) for x in three_ways(tree(leaves, [32], nested=nested), [32])]
            ratios.append(row(f"{leaves} leaves, {'nested' if nested else 'flat'}", race(*contenders))[0])
    target("worst case", min(ratios), at_least=2)
