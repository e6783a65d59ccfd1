"""Recurrent PPO: stack a rollout, pad its episodes, and for each minibatch of them unpad what the loss needs."""

import torch
from tensordict import TensorDict, pad_sequence
from torchrl.collectors.utils import split_trajectories

import keyedbatch as kb
from benchmarks.jobs.job import HAND, OURS, Job, trainer

STEPS, ENVS, EPOCHS, MINIBATCHES = 128, 64, 4, 4
FEATURES = {"obs": (17,), "action": (6,), "hidden": (32,), "log_prob": (), "value": (), "reward": (), "advantage": ()}


def lengths_of(episodes):
    return episodes.unique_consecutive(return_counts=True)[1]


def minibatches(episodes):
    generator = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        yield from torch.randperm(episodes, generator=generator).chunk(MINIBATCHES)


def jobs():
    episode = (torch.rand(STEPS, ENVS) < 0.03).cumsum(0) + torch.arange(ENVS) * (STEPS + 1)
    steps = [{key: torch.randn(ENVS, *shape) for key, shape in FEATURES.items()} | {"episode": e} for e in episode]

    def train(model, padded, mask):
        for rows in minibatches(len(mask)):
            batch, real = padded[rows], mask[rows]
            model(sequences=batch["obs"], mask=real, **batch[real])

    def ours(model):
        rollout = torch.stack([kb.BatchedDict(step) for step in steps], 1).flatten()
        train(model, *rollout.pad_runs(lengths_of(rollout["episode"])))

    def stacked():
        return torch.stack([TensorDict(step, [ENVS]) for step in steps], 1).flatten()

    def with_tensordict(model):
        rollout = stacked()
        lengths = lengths_of(rollout["episode"])
        train(model, pad_sequence(rollout.split(lengths.tolist())), torch.arange(lengths.max()) < lengths[:, None])

    def with_torchrl(model):
        padded = split_trajectories(stacked(), trajectory_key="episode")
        train(model, padded, padded.pop("mask"))

    def by_hand(model):
        rollout = {key: torch.stack([step[key] for step in steps], 1).flatten(0, 1) for key in steps[0]}
        lengths = lengths_of(rollout["episode"])
        mask = torch.arange(lengths.max()) < lengths[:, None]
        padded = {key: t.new_zeros(*mask.shape, *t.shape[1:]).index_put_((mask,), t) for key, t in rollout.items()}
        for rows in minibatches(len(mask)):
            batch, real = {key: t[rows] for key, t in padded.items()}, mask[rows]
            model(sequences=batch["obs"], mask=real, **{key: t[real] for key, t in batch.items()})

    policy = torch.nn.GRU(17, 6, batch_first=True)

    def loss(sequences, mask, action, advantage, **_):
        return ((policy(sequences)[0][mask] - action).square().sum(1) * advantage).mean()

    contenders = {OURS: ours, "tensordict": with_tensordict, "torchrl": with_torchrl, HAND: by_hand}
    yield Job("Recurrent PPO", contenders, trainer(policy, loss))
