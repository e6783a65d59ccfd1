"""A buffer against a deque, under any sequence of operations."""

import collections
import pickle

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run

import keyedbatch as kb
from tests.buffer.rows import RAGGED, new, plain, row, rows_of

LENGTHS = st.sampled_from([0, 1, 3, 40])


def test_it_behaves_as_a_deque(place, cramped):
    class Machine(RuleBasedStateMachine):
        @initialize(capacity=st.sampled_from([3, None, 1, 7]))
        def start(self, capacity):
            options = place()
            self.path, self.count = options.get("path"), 0
            self.buffer, self.model = new(capacity, **options), collections.deque(maxlen=capacity)
            self.reader = kb.Buffer.open(self.path) if self.path else self.buffer

        def fresh(self, lengths):
            rows = [row(self.count + i, length) for i, length in enumerate(lengths)]
            self.count += len(rows)
            self.model.extend(map(plain, rows))
            return rows

        @rule(length=LENGTHS)
        def append(self, length):
            self.buffer.append(*self.fresh([length]))

        @rule(lengths=st.lists(LENGTHS, max_size=12), as_batch=st.booleans())
        def extend(self, lengths, as_batch):
            rows = self.fresh(lengths)
            batch = as_batch and rows and kb.collate(rows, ragged=RAGGED, dtypes={"extra": object})
            self.buffer.extend(batch or rows)

        @precondition(lambda self: self.model)
        @rule(change=st.sampled_from([{"obs": [1.0]}, {"n": 0.5}, {"extra": {1}}, {"more": 1}, {"tokens": 3}]))
        def refuse(self, change):
            with pytest.raises((ValueError, KeyError)):
                self.buffer.extend([row(0), row(1) | change])
            with pytest.raises((ValueError, KeyError)):
                self.buffer.append(row(1) | change)

        @precondition(lambda self: self.model)
        @rule(data=st.data())
        def rewrite_and_read(self, data):
            index = data.draw(st.lists(st.integers(-len(self.model), len(self.model) - 1), min_size=1, max_size=4))
            self.buffer[index] = {"n": [-i for i in range(len(index))], "image": 9, "next": {"done": True}}
            for i, position in enumerate(index):
                self.model[position] |= {"n": -i, "image": [9] * 600}
                self.model[position]["next"]["done"] = True
            assert rows_of(self.buffer[index]) == [self.model[position] for position in index]

        @rule(close=st.booleans())
        def reopen(self, close):
            if self.path is None:
                self.buffer = self.reader = pickle.loads(pickle.dumps(self.buffer))
                return
            if close:
                self.buffer.close()
            del self.buffer
            self.buffer = kb.Buffer.open(self.path, writable=True)

        @invariant()
        def same_rows(self):
            assert len(self.buffer) == len(self.reader) == len(self.model)
            assert rows_of(self.reader[:]) == list(self.model)

    run(Machine, settings=settings(max_examples=settings().max_examples // 3, stateful_step_count=25))
