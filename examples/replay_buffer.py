"""Train DQN on CartPole from a replay buffer on disk, stop half way, and resume from the folder.

With a folder as its argument it makes one run there. Stop that as you like, even with `kill -9`, and start it again.
"""

import copy
import os
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import torch
from torch import nn
from tqdm import trange

import keyedbatch as kb

CAPACITY, WARMUP, BATCH, N_STEPS, SAVE_EVERY = 50_000, 500, 128, 5, 200
GAMMA, LEARNING_RATE, EXPLORATION_STEPS = 0.99, 2e-3, 3000


def open_replay(path):
    return kb.Buffer.open(path, writable=True) if path.exists() else kb.Buffer(CAPACITY, path=path)


def loss_of(replay, network, target):
    """An n-step return is a window of rows, which ends early where the episode does."""
    steps, mask = replay.windows(torch.randint(len(replay), (BATCH,)), range(N_STEPS), within="episode")
    rewards = (steps["next", "reward"] * mask * GAMMA ** torch.arange(N_STEPS)).sum(1)
    first, last = steps[:, 0], steps["next"][:, -1]  # Where the mask is False, a window repeats its last good row.
    with torch.no_grad():
        future = target(last["obs"]).gather(1, network(last["obs"]).argmax(1, keepdim=True))[:, 0]
    values = network(first["obs"]).gather(1, first["action"][:, None])[:, 0]
    return nn.functional.smooth_l1_loss(values, rewards + GAMMA ** mask.sum(1) * future * ~last["terminated"])


def save(checkpoint, network, optimizer):
    torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint.with_suffix(".tmp"))
    os.replace(checkpoint.with_suffix(".tmp"), checkpoint)


def train(folder, until):
    """Carry on from whatever is in `folder` up to step `until`. Returns the returns of this run's episodes."""
    network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer, checkpoint = torch.optim.Adam(network.parameters(), LEARNING_RATE), folder / "agent.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
    target, env, returns = copy.deepcopy(network), gym.make("CartPole-v1"), [0.0]

    with open_replay(folder / "replay") as replay:
        start, episode = (int(replay[-1]["step"]) + 1, int(replay[-1]["episode"]) + 1) if len(replay) else (0, 0)
        obs, _ = env.reset(seed=start)
        progress = trange(start, until, initial=start, total=until, desc="Resumed" if start else "Training")
        for step in progress:
            explores = torch.rand(()) < max(0.05, 1 - step / EXPLORATION_STEPS)
            action = int(torch.randint(2, ()) if explores else network(torch.from_numpy(obs)).argmax())
            after, reward, terminated, truncated, _ = env.step(action)
            outcome = {"obs": after, "reward": reward, "terminated": terminated}
            replay.append({"step": step, "episode": episode, "obs": obs, "action": action, "next": outcome})
            obs, returns[-1] = after, returns[-1] + reward
            if terminated or truncated:
                progress.set_postfix(episode_return=returns[-1], refresh=False)
                obs, episode, returns = env.reset()[0], episode + 1, [*returns, 0.0]
            if step >= WARMUP and step % 2 == 0:
                optimizer.zero_grad()
                loss_of(replay, network, target).backward()
                optimizer.step()
            if (step + 1) % SAVE_EVERY == 0:
                target.load_state_dict(network.state_dict())
                save(checkpoint, network, optimizer)
        print(replay)
    return returns[:-1]


def main(folder, steps=6000):
    torch.manual_seed(0)
    before, after = train(folder, steps // 2), train(folder, steps)
    print(f"Mean episode return: {sum(before[:10]) / 10:.0f} at first, {sum(after) / len(after):.0f} after resuming")
    return before, after


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) > 1:
        train(Path(sys.argv[1]), 30_000)
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(name))
