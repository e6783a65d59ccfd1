import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged

WAYS_IN = {
    "pad": kb.pad,
    "Ragged": Ragged,
    "collate": lambda nested: kb.collate([{"x": nested}]),
    "collate-pad": lambda nested: kb.collate([{"x": nested}], pad=True),
    "collate-ragged": lambda nested: kb.collate([{"x": nested}], ragged=["x"]),
    "collate-tuples": lambda nested: kb.collate([nested]),
}
ways_in = pytest.mark.parametrize("build", WAYS_IN.values(), ids=WAYS_IN)


def wrapped(item, depth):
    for _ in range(depth):
        item = [item]
    return item


@ways_in
@pytest.mark.parametrize("depth", [70, 5000])
def test_deep_lists_are_refused(build, depth):
    with pytest.raises(ValueError, match="deeper than 64"):
        build(wrapped(1, depth))


def test_64_levels_are_the_limit():
    assert kb.pad(wrapped(1, 64)).ndim == Ragged(wrapped(1, 64)).ndim == 64
    for build in kb.pad, Ragged:
        with pytest.raises(ValueError, match="deeper than 64"):
            build(wrapped(1, 65))


@ways_in
@pytest.mark.parametrize(("copies", "period"), [(1, 1), (3, 1), (3, 3)])
def test_a_list_that_contains_itself_is_refused(build, copies, period):
    loop = []
    loop += [wrapped(loop, period - 1)] * copies
    with pytest.raises(ValueError, match="contains itself"):
        build(loop)


def test_a_sample_that_contains_itself_is_refused():
    sample = {}
    sample["self"] = sample
    with pytest.raises(ValueError, match="contains itself"):
        kb.collate([sample, sample])


def test_a_list_may_appear_many_times():
    row, empty = [1, 2], []
    assert Ragged([[row, empty, row], empty]).tolist() == [[row, [], row], []]


@pytest.mark.parametrize(
    "call",
    [
        lambda rows: kb.pad(rows),
        lambda rows: kb.pad([torch.ones(70_000)] + [torch.ones(0)] * 70_000),
        lambda rows: kb.pad([[1]], length=2**32 + 1),
        lambda rows: kb.pad([[1]], multiple_of=2**33),
        lambda rows: Ragged(rows).padded(),
        lambda rows: Ragged(rows).mask(),
        lambda rows: kb.collate([{"x": row} for row in rows], pad=True),
    ],
)
def test_a_huge_padded_result_is_refused(call):
    with pytest.raises(ValueError, match="max_elements"):
        call([[1] * 70_000] + [[]] * 70_000)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: kb.pad([[1, 2, 3], [4]], max_elements=n),
        lambda n: kb.pad([torch.ones(1, 3), torch.ones(1, 1)], max_elements=n),
        lambda n: Ragged([[1, 2, 3], [4]]).padded(max_elements=n),
        lambda n: Ragged([torch.ones(1, 3), torch.ones(0, 3)]).padded(max_elements=n),
        lambda n: Ragged([[1, 2, 3], [4]]).mask(max_elements=n),
        lambda n: kb.collate([{"x": [1, 2, 3]}, {"x": [4]}], pad=True, max_elements=n)["x"],
    ],
)
def test_max_elements_is_exact(call):
    assert call(6).numel() == 6
    with pytest.raises(ValueError, match="max_elements"):
        call(5)


class Largest(TorchDispatchMode):
    """Records the most elements in any result of a torch operator."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def assign(b):
    b[:2] = b[-2:]


WORK = {
    "index": lambda b: b[torch.arange(b.numel()).flip(0)],
    "mask": lambda b: b[torch.ones(b.numel(), dtype=torch.bool)],
    "slice": lambda b: b[::2],
    "cat": lambda b: torch.cat([b, b]),
    "stack": lambda b: torch.stack([b, b], 1),
    "reshape": lambda b: b.reshape(2, -1).transpose(0, 1),
    "assign": assign,
    "maths": lambda b: b * torch.ones(b.numel()) + b,
    "pool": lambda b: b["r"].pool("max").pool("mean"),
    "refold": lambda b: b["r"].padded(dims=(2,)),
}


def lopsided(n):
    return BatchedDict(r=Ragged([[[1.0] * n] + [[]] * n] + [[[2.0]]] * (n - 1)))


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_nothing_has_the_padded_size(work):
    with Largest() as largest:
        work(lopsided(100))
    assert 0 < largest.elements < 1000


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_no_python_loop_runs_over_rows(work):
    def lines(b):
        events = []

        def trace(frame, event, arg):
            events.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            work(b)
        finally:
            sys.settrace(before)
        return len(events)

    work(lopsided(10))
    assert lines(lopsided(2000)) < lines(lopsided(10)) + 500
