"""Every public operation beside tensordict, on shapes that nothing was tuned to."""

import tensordict
import torch

from benchmarks.harness import geomean, heading, race, row, target, tree
from benchmarks.operations import EXPRESSIONS, bind, operands
from keyedbatch import BatchedDict


def deep(depth, size):
    return {"x": torch.randn(*size, 8)} | ({"next": deep(depth - 1, size)} if depth > 1 else {})


def shapes():
    ids = [[f"{i}-{j}" for j in range(4)] for i in range(64)]
    return {
        "1 leaf": (tree(1, [64, 4]), 64),
        "12 leaves": (tree(12, [64, 4], nested=True), 64),
        "1,000 leaves": (tree(1000, [16, 4]), 16),
        "depth 8": (deep(8, [64, 4]), 64),
        "1M rows": (tree(2, [250_000, 4], 4), 250_000),
        "a column": (tree(3, [64, 4]) | {"id": ids}, 64),
    }


def with_columns(plain, size):
    """Tensordict keeps an item for each row in a `NonTensorStack`."""
    stacks = {
        key: tensordict.NonTensorStack.from_list(value) for key, value in plain.items() if isinstance(value, list)
    }
    return tensordict.TensorDict(plain | stacks, size)


def ratio(expression, ours, theirs):
    """How many times faster we are, or None if either library refuses the operation."""
    mine, _, other = expression.partition("#")
    contenders = bind(mine, ours), bind(other or mine, theirs)
    try:
        for contender in contenders:
            contender()
    except Exception:
        return None
    times = race(*contenders, rounds=5, seconds=0.0005)
    return times[1] / times[0]


def main():
    table = {expression: {} for expression in EXPRESSIONS}
    for name, (plain, rows) in shapes().items():
        ours, theirs = (
            operands(BatchedDict, plain, rows),
            operands(with_columns, plain, rows) | {"tensordict": tensordict},
        )
        for expression in EXPRESSIONS:
            table[expression][name] = ratio(expression, ours, theirs)
    heading("times faster than tensordict", *table[EXPRESSIONS[0]])
    for expression, ratios in table.items():
        cells = "".join(f"{'-':>13}" if r is None else f"{r:12.2f}x" for r in ratios.values())
        print(f"{expression.partition('#')[0]:<46}{cells}")
    found = [r for ratios in table.values() for r in ratios.values() if r is not None]
    target(f"geometric mean of {len(found)} cases", geomean(found), at_least=2)
    target("cases below 0.95x", sum(r < 0.95 for r in found), at_most=0)

    heading("10,000 containers of 3 leaves", "ours", "tensordict", "ratio")
    ours, theirs = ([cls(tree(3, [4]), [4]) for _ in range(10_000)] for cls in (BatchedDict, tensordict.TensorDict))
    for join in torch.stack, torch.cat:
        row(join.__name__, race(lambda join=join: join(ours), lambda join=join: join(theirs), rounds=5))
