"""What mypy and pyright make of a user's code. Each line below is one case, and each checker runs once."""

import json
import os
import subprocess
import sys

import pytest

HEADER = """\
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import assert_type

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged


class Next(BatchedDict):
    obs: Tensor


class Step(BatchedDict):
    limit: ClassVar[int] = 3
    obs: Tensor
    id: list[str]
    words: Ragged
    next: Next


class Scored(Step):
    score: Tensor


def takes_mapping(data: Mapping[str, Any]) -> None: ...
def takes_keywords(obs: Tensor, **rest: Any) -> None: ...


def use(step: Step, scored: Scored, plain: BatchedDict, t: Tensor) -> None:
"""

KEEP_THE_CLASS = """\
Step(obs=t, batch_size=[2], names=["env"])
step[0]
step[1:3]
step[t]
step[[0, 1]]
step[:, 0]
step[..., None]
step.to("cpu").float().detach().clone()[:2].reshape(-1).unsqueeze(0).contiguous()
step.view(2, 2).permute(1, 0).transpose(0, 1).flatten().unflatten(0, (2, 2)).squeeze()
step.expand(2, 4).repeat(1, 2).flip(0).roll(1, 0).movedim(0, 1).repeat_interleave(2, 0)
step.gather(0, t).index_select(0, t).narrow(0, 0, 1).masked_fill(t, 0).masked_select(t)
step.split(2)[0].chunk(2)[0].tensor_split(2)[0].unbind()[0]
step.with_batch_dims(1).copy().new_zeros(3).requires_grad_().grad
step.apply(lambda leaf: leaf * 2)
step.sum(0).mean("env").amax(0).argmax(0)
step.std(0).var(0).norm(dim=0)
step.all(0).any(0)
step.abs().exp().clamp(0, 1).eq(1)
-(step + 1) * step / t
2 ** (1 - step)
step > 0
step | {"reward": t}
kb.cat([step, step])
kb.stack((step, step), 0)
step.rows()[0]
next(step.batches(2))
next(iter(step.rows()))
"""

TYPES = {
    "step.obs": "Tensor",
    "step.id": "list[str]",
    "step.words": "Ragged",
    "step.next.obs": "Tensor",
    "step.limit": "int",
    "scored[0].to('cpu').score": "Tensor",
    "scored.obs": "Tensor",
    "step.batch_size": "torch.Size",
    "step.shape": "torch.Size",
    "step.ndim": "int",
    "step.numel()": "int",
    "step.size()": "torch.Size",
    "step.size(0)": "int",
    "step.device": "torch.device | None",
    "step.names": "list[str | None]",
    "step['obs']": "Any",
    "step['next', 'obs']": "Any",
    "step == step": "bool",
    "step.all()": "bool",
    "step.sum(reduce=True)": "Tensor",
    "step.batches(2)": "Iterator[Step]",
    "step.words.padded()": "Tensor",
    "(step.words * 2).to('cpu')": "Ragged",
    "kb.cat([step.words, step.words])": "Ragged",
    "kb.pad([[1], [2, 3]])": "Tensor",
    "kb.pad([[1], [2, 3]], return_mask=True)": "tuple[Tensor, Tensor]",
} | dict.fromkeys(KEEP_THE_CLASS.splitlines(), "Step")

ACCEPTED = [f"assert_type({expression}, {kind})" for expression, kind in TYPES.items()] + [
    "step.obs = t",
    "step['next', 'done'] = t",
    "step[0] = step[1]",
    "step.names = ['env']",
    "step += 1",
    "takes_mapping(step)",
    "takes_keywords(**step)",
    "DataLoader(step.rows(), batch_size=2, collate_fn=kb.collate)",
    "kb.collate([step], pad={'obs': 0, ('next', 'obs'): -1.5}, masks={'obs': 'mask'})",
]

# The line, and a word of the complaint that it must draw.
REJECTED = {
    "step.reshpae(2)": "reshpae",
    "plain.reshpae(2)": "reshpae",
    "step.to('cpu')[:2].detatch()": "detatch",
    "step.obz": "obz",
    "step.score": "score",
    "step.obs.reshpae(2)": "reshpae",
    "step.words.paded()": "paded",
    "step.obs = 'text'": "Tensor",
    "step.batch_size = torch.Size([2])": "batch_size",
    "step.split(2, dims=0)": "dims",
    "step.words.pool('median')": "median",
    "kb.colate([step])": "colate",
    "assert_type(step[0], Scored)": "Scored",
}
LINES = [*ACCEPTED, *REJECTED]


def report(folder, *command):
    env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # Or it looks online for a newer version.
    run = subprocess.run([sys.executable, "-m", *command], cwd=folder, env=env, capture_output=True, text=True)
    assert run.returncode == 1 and run.stdout, run.stdout + run.stderr
    return run.stdout


def mypy(folder):
    output = report(folder, "mypy", "--strict", "--follow-imports=silent", "--output=json", "user.py")
    found = map(json.loads, output.splitlines())
    return [(item["line"] - 1, item["message"]) for item in found if item["severity"] == "error"]


def pyright(folder):
    found = json.loads(report(folder, "pyright", "--outputjson", "--pythonpath", sys.executable, "user.py"))
    errors = [item for item in found["generalDiagnostics"] if item["severity"] == "error"]
    return [(item["range"]["start"]["line"], item["message"]) for item in errors]


@pytest.fixture(scope="module", params=[mypy, pyright])
def errors(request, tmp_path_factory):
    """Each line that the checker refused, with its messages."""
    folder = tmp_path_factory.mktemp("typing")
    lines = HEADER.splitlines() + [f"    {line}" for line in LINES]
    (folder / "user.py").write_text("\n".join(lines) + "\n")
    errors = {}
    for number, message in request.param(folder):
        line = lines[number].strip()
        errors[line] = errors.get(line, "") + message + "\n"
    return errors


def test_declaring_fields_is_accepted(errors):
    assert {line: message for line, message in errors.items() if line not in LINES} == {}


@pytest.mark.parametrize("line", ACCEPTED)
def test_accepted(errors, line):
    if line in errors:
        pytest.fail(errors[line], pytrace=False)


@pytest.mark.parametrize(("line", "word"), REJECTED.items())
def test_rejected(errors, line, word):
    assert word in errors.get(line, "")
