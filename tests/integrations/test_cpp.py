"""Build examples/cpp, and compare the C++ program with Python on batches that export never saw."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import keyedbatch as kb

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"
BATCHES = [[3, 1, 5], [2], [1], [4, 0, 7, 1], [0, 0], [length % 13 for length in range(100)]]


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    log = output_of("make", "-C", EXAMPLE, f"PYTHON={sys.executable}", f"BUILD={folder}")
    return folder, log


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE / "export.py"))


def test_the_flat_order_is_printed(build):
    assert "inputs: ['points'].values ['points'].lengths[0] ['weight']\noutputs: ['scores'] ['peak']\n" in build[1]


@pytest.mark.parametrize("lengths", BATCHES, ids=lambda lengths: f"{len(lengths)} samples, {sum(lengths)} points")
def test_cpp_gets_the_output_of_python(build, example, lengths):
    folder, _ = build
    printed = output_of(folder / "main", folder / "model.pt2", ",".join(map(str, lengths)))
    found = {key: torch.tensor(list(map(float, numbers))) for key, *numbers in map(str.split, printed.splitlines())}
    expected = example["make_model"]()(example["make_batch"](lengths))
    torch.testing.assert_close(found, {key: leaf.flatten() for key, leaf in expected.items()}, rtol=1e-4, atol=1e-4)


def test_python_loads_the_package_with_containers_in_and_out(build, example):
    batch = example["make_batch"]([2, 6, 0, 3, 3])
    found = torch._inductor.aoti_load_package(build[0] / "model.pt2")(batch)
    assert isinstance(found, kb.BatchedDict)
    kb.assert_close(found, example["make_model"]()(batch))
