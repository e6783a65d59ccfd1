"""A replay buffer on disk: filled row by row, reopened, and sampled through DataLoader workers.

To choose how the workers start, pass fork, spawn or forkserver.
"""

import sys
import tempfile
from pathlib import Path

import gymnasium as gym
from torch.utils.data import DataLoader, RandomSampler

import keyedbatch as kb


def transitions():
    env = gym.make("CartPole-v1")
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    while True:
        action = env.action_space.sample()
        after, reward, terminated, truncated, _ = env.step(action)
        yield {"obs": obs, "action": action, "next": {"obs": after, "reward": reward, "done": terminated}}
        obs = env.reset()[0] if terminated or truncated else after


def main(path, capacity=50_000, start_method=None):
    source = transitions()
    buffer = kb.create(path, like=next(source), batch_size=[capacity])
    for row in range(capacity):
        buffer[row] = next(source)

    # Workers map the file themselves, so it is never copied, however they are started.
    rows = kb.load(path).rows()
    sampler = RandomSampler(rows, replacement=True, num_samples=100 * 256)
    loader = DataLoader(rows, batch_size=256, sampler=sampler, num_workers=2, multiprocessing_context=start_method)
    batches = list(loader)
    ended = kb.cat(batches)["next", "done"].float().mean().item()
    print(batches[0])
    print(f"Sampled {len(batches)} batches from {Path(path).stat().st_size:,} bytes; {ended:.1%} end an episode.")
    return batches


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "buffer.safetensors", start_method=sys.argv[1] if len(sys.argv) > 1 else None)
