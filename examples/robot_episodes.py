"""Record episodes with an instruction each, and learn chunks of actions from them through DataLoader workers.

To choose how the workers start, pass fork, spawn or forkserver.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm, trange

import keyedbatch as kb

GOALS = {"open the drawer": (1.0, 0.0), "wipe the table": (0.0, -1.0), "把杯子拿起来": (-1.0, 1.0)}
HORIZON = 8


def demonstrate(number):
    """A gripper moves towards the goal of its instruction. It sees a varying number of objects on the way."""
    instruction = list(GOALS)[number % len(GOALS)]
    goal, start, steps = torch.tensor(GOALS[instruction]), torch.randn(2), int(torch.randint(10, 30, ()))
    position = goal + (start - goal) * 0.8 ** torch.arange(steps)[:, None]
    return kb.BatchedDict(
        episode=torch.full([steps], number),
        instruction=instruction,
        camera=torch.randint(256, (steps, 3, 32, 32), dtype=torch.uint8),
        objects=kb.Ragged([torch.rand(count, 2) for count in torch.randint(5, (steps,)).tolist()]),
        position=position,
        action=goal - position,
    )


class ActionChunks(Dataset):
    """Each step with its next actions. A worker gets the buffer's path, and maps the same files."""

    def __init__(self, steps):
        self.steps, self.actions = steps, steps.select("action")

    def __len__(self):
        return len(self.steps)

    def __getitems__(self, indices):
        batch = self.steps[indices]
        future, batch["valid"] = self.actions.windows(indices, range(HORIZON), within="episode")
        batch["action"] = future["action"]
        return batch


def as_it_is(batch):
    return batch


def main(path, episodes=150, epochs=6, start_method=None):
    torch.manual_seed(0)
    with kb.Buffer(path=path) as recording:
        for number in trange(episodes, desc="Recording"):
            recording.extend(demonstrate(number))

    loader = DataLoader(
        ActionChunks(kb.Buffer.open(path)),
        batch_size=64,
        shuffle=True,
        collate_fn=as_it_is,
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context=start_method,
    )
    policy = nn.Linear(len(GOALS) + 2, HORIZON * 2)
    optimizer, losses = torch.optim.Adam(policy.parameters(), 0.03), []
    for batch in tqdm((batch for _ in range(epochs) for batch in loader), "Training", epochs * len(loader)):
        task = torch.stack([batch["instruction"] == instruction for instruction in GOALS], 1)
        predicted = policy(torch.cat([task, batch["position"]], 1)).view(-1, HORIZON, 2)
        loss = (predicted - batch["action"])[batch["valid"]].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(batch, f"Loss: {losses[0]:.4f} -> {losses[-1]:.4f}", sep="\n")
    return losses


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "episodes", start_method=sys.argv[1] if len(sys.argv) > 1 else None)
