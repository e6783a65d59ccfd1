"""What the jobs have in common."""

import dataclasses
from collections.abc import Callable

import torch

OURS, HAND = "keyedbatch", "by hand"


@dataclasses.dataclass
class Job:
    """Each contender runs the whole job. It takes the model, and calls it with each batch as keywords.

    Attributes:
        no_model: Stands in for the model, at next to no cost, when the data handling is timed alone.
        check_batch: For a job that draws at random. Other jobs must give the batches and the result of `HAND`.
    """

    name: str
    contenders: dict[str, Callable]
    model: Callable
    no_model: Callable = lambda **batch: None
    check_batch: Callable | None = None

    def trace(self, name):
        batches = []

        def record(**batch):
            batches.append(batch)
            return self.no_model(**batch)

        return batches, self.contenders[name](record)

    def check(self):
        expected, expected_result = self.trace(HAND)
        for name in self.contenders:
            batches, result = self.trace(name)
            assert len(batches) == len(expected) > 0, name
            assert_same(result, expected_result, name)
            for batch, other in zip(batches, expected):
                other = other if self.check_batch is None else self.check_batch(batch)
                assert batch.keys() == other.keys(), name
                for key in batch:
                    assert_same(batch[key], other[key], f"{name}, {key}")


def assert_same(found, expected, where):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, msg=lambda text: f"{where}: {text}")
    else:
        assert found == expected, where


def trainer(module, loss):
    """A model that takes an optimiser step on `loss(**batch)`."""
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-4)

    def step(**batch):
        optimizer.zero_grad()
        loss(**batch).backward()
        optimizer.step()

    return step
