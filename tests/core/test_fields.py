from typing import ClassVar

import pytest
import torch
from torch import Tensor

from keyedbatch import BatchedDict
from tests.strategies import assert_refused


class Step(BatchedDict):
    obs: Tensor
    action: "Tensor"
    gamma: ClassVar[float] = 0.9

    def doubled(self):
        return self.obs * 2


class Transition(Step):
    next: Step


def step():
    return Step(obs=torch.ones(2, 3), action=torch.zeros(2, 3), extra=torch.ones(2, 3))


def test_fields_are_required_keys_and_attributes():
    s = step()
    assert s.obs is s["obs"] and s.extra is s["extra"] and s.gamma == 0.9 and "gamma" not in s
    assert repr(s).startswith("Step[2]")
    with pytest.raises(KeyError, match=r"Step.*'action'"):
        Step(obs=torch.ones(2))
    with pytest.raises(KeyError, match="'obs'"):
        Transition(next=s, action=torch.ones(2))


def test_assigning_a_field_is_validated():
    s = step()
    s.obs = [1, 2]
    assert s["obs"].tolist() == [1, 2]
    assert_refused(s, ValueError, "'obs'", lambda: setattr(s, "obs", torch.ones(3)))


def test_an_attribute_never_shadows_a_key():
    s = step()
    try:
        s.extra = torch.zeros(2)
    except AttributeError as error:
        assert "extra" in str(error)
    assert s.extra is s["extra"]


@pytest.mark.parametrize("remove", [lambda s: s.pop("obs"), lambda s: s.__delitem__("obs"), lambda s: s.clear()])
def test_a_field_cannot_be_removed(remove):
    s = step()
    assert_refused(s, ValueError, "'obs'.*exclude", lambda: remove(s))


@pytest.mark.parametrize(
    "operation",
    [
        lambda s: s[0],
        lambda s: s[None, [1]],
        lambda s: torch.cat([s, s]),
        lambda s: torch.stack([torch.stack([s, s])] * 2)[0, 0],
        lambda s: s.split(1)[0],
        lambda s: s.gather(0, torch.tensor([0])),
        lambda s: s.with_batch_dims(2).flatten(),
        lambda s: 1 - s,
        lambda s: torch.ones(2) * s,
        lambda s: torch.where(torch.tensor(True), s, s),
        lambda s: s.sum(),
        lambda s: s.mean(0),
        lambda s: s.half(),
        lambda s: s.new_zeros(4, 4),
        lambda s: s.apply(torch.neg),
        lambda s: s.copy(),
        lambda s: s | {"more": None},
        lambda s: {"more": None} | s,
        lambda s: s.exclude("extra"),
        lambda s: s.select("obs", "action", "next", strict=False),
        lambda s: s.rename(extra="other"),
        lambda s: s.unflatten_keys(),
        lambda s: next(s.batches(1, shuffle=True)),
        lambda s: type(s)(s.items()),
        lambda s: type(s)(s, device="meta"),
    ],
)
def test_the_class_survives_at_every_level(operation):
    result = operation(Transition(step(), next=step()))
    assert isinstance(result, Transition) and isinstance(result.next, Step)
    assert result.doubled().shape == result["obs"].shape


@pytest.mark.parametrize(
    "operation", [lambda s: s.select("obs"), lambda s: s.exclude("obs"), lambda s: s.rename(obs="o")]
)
def test_a_result_without_a_field_is_a_plain_container(operation):
    result = operation(step())
    assert isinstance(result, BatchedDict) and not isinstance(result, Step)


def test_nested_mappings_are_plain_containers():
    s = Step(obs={"image": [1]}, action=[2])
    s["a", "b"] = [3]
    assert not any(isinstance(child, Step) for child in (s.obs, s["a"], s.flatten_keys().unflatten_keys()["obs"]))


@pytest.mark.parametrize("name", ["sum", "keys", "values", "shape", "names", "device", "grad", "doubled"])
def test_a_field_that_collides_is_refused_at_definition(name):
    with pytest.raises(TypeError, match=name):
        type("Bad", (Step,), {"__annotations__": {name: Tensor}})


def test_a_field_has_no_default():
    with pytest.raises(TypeError, match=r"'obs'.*default"):

        class Bad(BatchedDict):
            obs: Tensor = None


@pytest.mark.parametrize("size", [(2, 3), (2, 3, 1)])
def test_rebuilding_from_pairs_keeps_the_batch_dims(size):
    s = Step(obs=torch.ones(2, 3, 1, 4), action=torch.ones(2, 3, 1, 4), batch_size=size)
    assert type(s)(list(s.items())).batch_size == size
