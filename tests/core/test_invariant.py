"""Random mutations, valid and not, through parents and children that may share leaves and have been moved about."""

import math

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from keyedbatch import BatchedDict
from tests.strategies import (
    DEVICE,
    assert_matches,
    attempt,
    check_invariant,
    integers,
    like,
    nest,
    snapshot,
    trees,
    values,
)

KEYS = st.sampled_from(["z", "a", "q", "new", ("z", "a"), ("a", "z"), ("new", "z"), ("q", "z", "a")])
VALUES = st.sampled_from(
    ["tensor", "held", "mapping", "column", "constant", "child", "longer", "bad tensor", "bad column", "bad mapping"]
)
PICKS = st.integers(0, 99)
VIEWS = [
    BatchedDict.copy,
    BatchedDict,
    lambda b: b[...],
    lambda b: b[0],
    lambda b: b[None],
    lambda b: b.flatten_keys(),
    lambda b: b.with_batch_dims(b.ndim - 1),
    lambda b: b.with_batch_dims(b.ndim + 1),
    lambda b: b.exclude("z"),
    lambda b: b.rename("z", ("new", "z")),
    lambda b: BatchedDict(z=b),
    lambda b: {} | b,
]


def containers(batch):
    return [batch, *(node for value in batch.values() if isinstance(value, BatchedDict) for node in containers(value))]


class Mutations(RuleBasedStateMachine):
    @initialize(tree=trees(max_dims=2, grad=False, dtypes=(torch.float32, torch.int64)))
    def start(self, tree):
        self.held = containers(tree.build())

    def pick(self, number):
        return self.held[number % len(self.held)]

    def attempt(self, mutation):
        """Run a mutation. If it is refused, no container that was ever seen may have changed."""
        before = [snapshot(batch) for batch in self.held]
        try:
            result = mutation()
        except (ValueError, KeyError, IndexError):
            for batch, model in zip(self.held, before):
                assert_matches(batch, model)
            return False
        seen = {id(batch) for batch in self.held}
        for root in [*self.held, *([result] if isinstance(result, BatchedDict) else [])]:
            for batch in containers(root):
                if id(batch) not in seen and len(self.held) < 16:
                    seen.add(id(batch))
                    self.held.append(batch)
        return True

    def value(self, kind, batch, number):
        size = tuple(batch.batch_size)
        wrong = (size[0] + 1, *size[1:]) if size else (1,)
        size = wrong if kind.startswith("bad") else size
        tensor = values((*size, 2), torch.float32, number)
        match kind.removeprefix("bad "):
            case "tensor":
                return tensor
            case "column":
                return nest(["item"] * math.prod(size), size)
            case "mapping":
                return {"q": None, "z": {"a": tensor}}
            case "child" | "longer":
                return BatchedDict(a=tensor, batch_dims=len(size) + (kind == "longer"))
            case "held":
                return self.pick(number)
        return "constant"

    @rule(number=PICKS, key=KEYS, kind=VALUES, other=PICKS, default=st.booleans())
    def store(self, number, key, kind, other, default):
        batch = self.pick(number)
        value, present = self.value(kind, batch, other), default and key in batch
        if self.attempt(lambda: batch.setdefault(key, value) if default else batch.__setitem__(key, value)):
            assert key in batch and (present or kind != "tensor" or batch[key] is value)

    @rule(number=PICKS, items=st.lists(st.tuples(KEYS, VALUES, PICKS), min_size=2, max_size=4))
    def update(self, number, items):
        batch = self.pick(number)
        pairs = [(key, self.value(kind, batch, other)) for key, kind, other in items]
        self.attempt(lambda: batch.update(pairs))

    @rule(number=PICKS, key=KEYS, other=KEYS, last=VALUES)
    def swap(self, number, key, other, last):
        batch = self.pick(number)
        pairs = [(key, batch.get(other)), (other, batch.get(key)), ("last", self.value(last, batch, number))]
        self.attempt(lambda: batch.update(pairs))

    @rule(number=PICKS, key=KEYS, how=st.sampled_from(["pop", "pop", "popitem", "clear"]))
    def remove(self, number, key, how):
        batch = self.pick(number)
        size = batch.batch_size
        self.attempt(lambda: batch.pop(key) if how == "pop" else getattr(batch, how)())
        assert batch.batch_size == size

    @rule(number=PICKS, view=st.sampled_from(VIEWS))
    def view(self, number, view):
        self.attempt(lambda: view(self.pick(number)))

    @rule(number=PICKS, index=st.sampled_from([0, -1, slice(1, None), [-1, 0], ..., (0, 0), 4]), spoil=PICKS)
    def write_rows(self, number, index, spoil):
        batch = self.pick(number)

        if isinstance(attempt(lambda: torch.empty(batch.batch_size)[index]), Exception):
            assert not self.attempt(lambda: batch.__setitem__(index, 0))
            return
        rows = like(snapshot(batch[index]), spoil).build()
        own = batch.clone()
        own[index] = rows.to_dict()
        assert own[index] == rows or index == [-1, 0]  # That names one row twice if there is only one.
        # In the pool a leaf may stand under two keys, and then only all or nothing is promised.
        self.attempt(lambda: batch.__setitem__(index, rows.to_dict()))
        tensors = [key for key, value in rows.items() if isinstance(value, torch.Tensor)]
        if tensors:
            bad = ["text", {}, torch.ones(7, 7, device=DEVICE)][spoil % 3]
            assert not self.attempt(lambda: batch.__setitem__(index, rows.to_dict() | {tensors[-1]: bad}))

    @rule(number=PICKS, name=st.sampled_from(["add_", "fill_", "copy_"]), operand=st.sampled_from([1, 0.5]) | PICKS)
    def write_whole(self, number, name, operand):
        self.attempt(lambda: getattr(self.pick(number), name)(self.pick(operand) if operand > 1 else operand))

    @rule(number=PICKS, rows=st.integers(0, 3), data=st.data())
    def gather_in_place(self, number, rows, data):
        batch = self.pick(number)
        if batch.ndim and batch.size(0):
            index = data.draw(integers((rows, *batch.batch_size[1:]), 0, batch.size(0) - (DEVICE != "cpu")))
            self.attempt(lambda: batch.gather(0, index, inplace=True))

    @rule(number=PICKS, names=st.lists(st.sampled_from([None, "t", "u", "extra2"]), min_size=6, max_size=6))
    def rename_dims(self, number, names):
        batch = self.pick(number)
        self.attempt(lambda: setattr(batch, "names", names[: batch.ndim]))

    @invariant()
    def holds(self):
        for batch in self.held:
            check_invariant(batch)

    @invariant()
    def a_child_has_one_parent_and_cannot_change_its_size(self):
        children = [value for batch in self.held for value in batch.values() if isinstance(value, BatchedDict)]
        assert len(set(map(id, children))) == len(children)
        for child in children:
            if child.ndim and child.size(0):
                nothing = torch.zeros(0, *child.batch_size[1:], dtype=torch.long, device=DEVICE)
                with pytest.raises(ValueError, match="nested"):
                    child.gather(0, nothing, inplace=True)


TestMutations = Mutations.TestCase
TestMutations.settings = settings(stateful_step_count=20)
