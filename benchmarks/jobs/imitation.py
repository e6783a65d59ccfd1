"""Imitation: from episodes on disk, a worker reads an observation, its instruction and the next 16 actions."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

import keyedbatch as kb
from benchmarks.jobs.job import HAND, OURS, Job, trainer

ROWS, EPISODE, HORIZON, BATCH, BATCHES = 40_000, 100, 16, 64, 100


class Batches:
    """A dataset whose items are whole batches."""

    def __init__(self, read):
        self.read = read

    def __getitem__(self, anchors):
        return self.read(anchors)


def through_a_worker(read, anchors):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Batches(read), None, sampler=anchors, collate_fn=as_is, **options)

    def run(model):
        for batch in loader:
            model(**batch)

    return run


def as_is(batch):
    return batch


def jobs():
    episode = torch.arange(ROWS) // EPISODE
    tensors = {
        "image": torch.randint(256, (ROWS, 3, 32, 32), dtype=torch.uint8),
        "state": torch.randn(ROWS, 14),
        "action": torch.randn(ROWS, 14),
        "episode": episode,
    }
    tasks = [f"put block {number} in the bowl" for number in range(ROWS // EPISODE)]
    anchors = torch.randint(ROWS, (BATCHES, BATCH)).tolist()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with kb.Buffer(path=folder / "ours") as writer:
            writer.extend(tensors | {"task": [tasks[number] for number in episode.tolist()]})
        TensorDict(tensors, [ROWS]).memmap(folder / "theirs")
        for key, tensor in tensors.items():
            np.save(folder / key, tensor.numpy())
        buffer, mapped = kb.Buffer.open(folder / "ours"), TensorDict.load_memmap(folder / "theirs")
        seen, actions = buffer.select("image", "state", "task"), buffer.select("action", "episode")
        mapped_seen = mapped.select("image", "state")
        arrays = {key: np.asarray(np.load(folder / f"{key}.npy", mmap_mode="r")) for key in tensors}

        def ours(rows):
            window, mask = actions.windows(rows, range(HORIZON), within="episode")
            return seen[rows] | {"action": window["action"], "mask": mask}

        # The others keep one instruction for each episode, in a list in memory.
        def with_tensordict(rows):
            rows = torch.tensor(rows)
            wanted = rows[:, None] + torch.arange(HORIZON)
            episodes = mapped["episode"][wanted.clamp(max=ROWS - 1)]
            mask = (wanted < ROWS) & (episodes == episodes[:, :1])
            batch = mapped_seen[rows].update(
                {"action": mapped["action"][(wanted * mask).cummax(1).values], "mask": mask}
            )
            return {"batch": batch.consolidate(), "task": [tasks[number] for number in episodes[:, 0].tolist()]}

        def by_hand(rows):
            rows = np.array(rows)
            wanted = rows[:, None] + np.arange(HORIZON)
            episodes = arrays["episode"].take(wanted, mode="clip")
            mask = (wanted < ROWS) & (episodes == episodes[:, :1])
            batch = {key: arrays[key].take(rows, 0) for key in ("image", "state")}
            batch |= {"action": arrays["action"].take(np.maximum.accumulate(wanted * mask, 1), 0), "mask": mask}
            task = [tasks[number] for number in episodes[:, 0].tolist()]
            return {key: torch.from_numpy(array) for key, array in batch.items()} | {"task": task}

        peer = through_a_worker(with_tensordict, anchors)
        policy = torch.nn.Linear(3 * 32 * 32 + 14, HORIZON * 14)

        def loss(image, state, action, mask, **_):
            predicted = policy(torch.cat([image.flatten(1) / 255, state], 1)).view_as(action)
            return ((predicted - action).abs() * mask[..., None]).mean()

        contenders = {
            OURS: through_a_worker(ours, anchors),
            "tensordict": lambda model: peer(lambda batch, task: model(**batch, task=task)),
            HAND: through_a_worker(by_hand, anchors),
        }
        yield Job("Imitation", contenders, trainer(policy, loss))
