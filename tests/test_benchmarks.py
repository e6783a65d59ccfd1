"""The benchmarks name every public operation, and their expressions run. Nothing is timed here."""

import re
from pathlib import Path

import pytest
import torch

import keyedbatch as kb
import keyedbatch.distributed
from benchmarks.operations import CONTAINER, POINTWISE, RAGGED, bind, operands, ragged_operands

SUITES = "".join(path.read_text() for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py"))


def missing(names, text):
    return {name for name in names if not name.startswith("_") and not re.search(rf"\.{name}\b", text)}


def test_every_method_of_a_container_is_in_the_sweep():
    elsewhere = missing(dir(kb.BatchedDict), " ".join(CONTAINER | POINTWISE))
    assert elsewhere == {"from_module", "to_arrow", "to_tensordict", "cuda", "pin_memory", "record_stream"}
    assert not missing(elsewhere, SUITES)


def test_every_other_public_name_is_in_a_suite():
    assert missing(dir(kb.Ragged), " ".join([*RAGGED, *POINTWISE])) == {"cuda", "pin_memory"}
    assert missing([*kb.__all__, *keyedbatch.distributed.__all__], SUITES) == {"RefusedError"}


@pytest.mark.parametrize("expression", CONTAINER | POINTWISE)
def test_an_expression_runs_and_changes_only_what_is_there_to_be_written(expression):
    names = operands(kb.BatchedDict, {"a": torch.rand(16, 4, 2), "next": {"b": torch.rand(16, 4)}}, 16)
    bind(expression, names)()
    assert names["x"] == names["y"] == names["z"]


@pytest.mark.parametrize("expression", RAGGED)
def test_a_ragged_expression_runs_and_changes_nothing(expression):
    nested = [[[0.25, 1.0], []], [[2.0]], []]
    names = ragged_operands(nested)
    bind(expression, names)()
    assert names["r"].tolist() == nested
