"""torchrl on what `to_tensordict` gives."""

import pytest
import torch
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential, TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from keyedbatch import BatchedDict

GAMMA, LAMBDA = 0.9, 0.8


def rollout():
    """Time comes first, which torchrl can tell only from the names."""
    size = (5, 3)
    done = torch.rand(*size, 1) < 0.2
    following = {"obs": torch.randn(*size, 4), "reward": torch.randn(*size, 1), "done": done, "terminated": done}
    return BatchedDict(
        obs=torch.randn(*size, 4),
        action=torch.randint(2, size),
        action_log_prob=torch.full(size, -0.7),
        next=following,
        task="balance",
        batch_size=size,
        names=["time", "env"],
    )


@pytest.fixture
def critic():
    return TensorDictModule(nn.Linear(4, 1), ["obs"], ["state_value"])


def with_advantages(b, critic):
    with torch.no_grad():
        return BatchedDict(GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=critic)(b.to_tensordict()))


def test_advantages_run_along_time(critic):
    b = rollout()
    alive = ~b["next", "done"]
    errors = b["next", "reward"] + GAMMA * alive * critic.module(b["next", "obs"]) - critic.module(b["obs"])
    expected = errors.detach().clone()
    for t in reversed(range(4)):
        expected[t] += GAMMA * LAMBDA * alive[t] * expected[t + 1]
    result = with_advantages(b, critic)
    torch.testing.assert_close(result["advantage"], expected)
    assert (result.names, result["task"]) == (["time", "env"], "balance")


def test_a_loss_on_a_minibatch(critic):
    logits = nn.Linear(4, 2)
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(logits, ["obs"], ["logits"]),
        ProbabilisticTensorDictModule(["logits"], ["action"], distribution_class=Categorical, return_log_prob=True),
    )
    b = with_advantages(rollout(), critic).flatten()[torch.randperm(15)[:8]]
    loss = ClipPPOLoss(actor, critic, clip_epsilon=0.2)(b.to_tensordict())["loss_objective"]
    ratio = (Categorical(logits=logits(b["obs"])).log_prob(b["action"]) - b["action_log_prob"]).exp()
    advantage = b["advantage"][:, 0]
    torch.testing.assert_close(loss, -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean())
    loss.backward()
    assert logits.weight.grad.any()
