"""Off-policy RL: append a step with an instruction and up to 16 entities, then sample 256, padded for the model."""

import cpprb
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

import keyedbatch as kb
from benchmarks.jobs.job import HAND, OURS, Job, trainer

CAPACITY, DISTINCT, STEPS, BATCH = 100_000, 1000, 200, 256
MOST_ENTITIES, TEXT_BYTES = 16, 48
RANDOM = np.random.default_rng(0)


def transition(number):
    return {
        "number": number,
        "obs": RANDOM.random(17, np.float32),
        "action": RANDOM.random(6, np.float32),
        "reward": np.float32(RANDOM.random()),
        "next_obs": RANDOM.random(17, np.float32),
        "done": number % 50 == 0,
        "task": f"open drawer {number % 100}",
        "entities": RANDOM.random((RANDOM.integers(MOST_ENTITIES + 1), 4), np.float32),
    }


def padded(step):
    entities = np.zeros((MOST_ENTITIES, 4), np.float32)
    entities[: len(step["entities"])] = step["entities"]
    task = np.frombuffer(bytearray(step["task"].encode().ljust(TEXT_BYTES, b"\0")), np.uint8)
    return step | {"entities": entities, "count": len(step["entities"]), "task": task}


def for_the_model(batch):
    batch["mask"] = torch.arange(MOST_ENTITIES) < batch.pop("count")[:, None]
    batch["task"] = [text.decode() for text in batch["task"].numpy().view(f"S{TEXT_BYTES}")[:, 0].tolist()]
    return batch


def jobs():
    steps = [transition(number) for number in range(DISTINCT)]
    distinct = {key: np.array([padded(step)[key] for step in steps]) for key in padded(steps[0])}
    columns = {key: np.concatenate([column] * (CAPACITY // DISTINCT)) for key, column in distinct.items()}

    buffer = kb.Buffer(CAPACITY, ragged=["entities"])
    buffer.extend(torch.cat([kb.collate(steps, ragged=["entities"])] * (CAPACITY // DISTINCT)))

    def ours(model):
        for step in steps[:STEPS]:
            buffer.append(step)
            model(**buffer.sample(BATCH).padded(masks={"entities": "mask"}, length=MOST_ENTITIES))

    shapes = {key: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for key, column in columns.items()}
    in_cpp, in_torch = cpprb.ReplayBuffer(CAPACITY, shapes), ReplayBuffer(storage=LazyTensorStorage(CAPACITY))
    in_cpp.add(**columns)
    in_torch.extend(TensorDict(columns, [CAPACITY]))

    def with_cpprb(model):
        for step in steps[:STEPS]:
            in_cpp.add(**padded(step))
            arrays = in_cpp.sample(BATCH).items()
            model(**for_the_model({k: torch.from_numpy(a if columns[k].ndim > 1 else a[:, 0]) for k, a in arrays}))

    def with_torchrl(model):
        for step in steps[:STEPS]:
            in_torch.add(TensorDict(padded(step), []))
            model(**for_the_model({key: value for key, value in in_torch.sample(BATCH).items() if key in columns}))

    def by_hand(model):
        for cursor, step in enumerate(steps[:STEPS]):
            for key, value in padded(step).items():
                columns[key][cursor] = value
            picks = RANDOM.integers(CAPACITY, size=BATCH)
            model(**for_the_model({key: torch.from_numpy(column.take(picks, 0)) for key, column in columns.items()}))

    def rows_of(batch):
        return for_the_model({key: torch.from_numpy(a[batch["number"].numpy()]) for key, a in distinct.items()})

    embed = torch.nn.Linear(4, 32)
    critic = torch.nn.Sequential(torch.nn.Linear(55, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))

    def loss(obs, action, reward, entities, mask, **_):
        seen = (embed(entities) * mask[..., None]).sum(1)
        return (critic(torch.cat([obs, action, seen], 1))[:, 0] - reward).square().mean()

    contenders = {OURS: ours, "cpprb": with_cpprb, "torchrl": with_torchrl, HAND: by_hand}
    yield Job("Off-policy RL", contenders, trainer(torch.nn.ModuleList([embed, critic]), loss), check_batch=rows_of)
