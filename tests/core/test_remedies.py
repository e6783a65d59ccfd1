"""What an error tells the user to do works, and no error names a private class."""

import io
import pickle
import traceback

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict, Column, Constant, Ragged


def batch():
    return BatchedDict(x=[1.0, 2.0, 3.0], id=["a", "b", "c"])


def test_a_row_joins_a_batch_after_unsqueeze():
    b = batch()
    with pytest.raises(ValueError, match=r"unsqueeze\(\) adds one"):
        torch.cat([b, b[0]])
    assert torch.cat([b, b[0].unsqueeze(0)])["id"] == ["a", "b", "c", "a"]


@pytest.mark.parametrize("value", [torch.ones(2), torch.tensor(1.0)])
def test_a_tensor_without_the_rows_is_stored_as_a_constant(value):
    b = batch()
    with pytest.raises(AttributeError, match=r"kb\.Constant"):
        b.mean_x = value
    with pytest.raises(ValueError, match=r"kb\.Constant"):
        b["mean_x"] = value
    b["mean_x"] = Constant(value)
    assert b["mean_x"].value is value


def test_apply_changes_the_batch_size_without_columns():
    b = batch()
    with pytest.raises(ValueError, match=r"exclude\(\) any columns and pass batch_size="):
        b.apply(lambda t: t[:2])
    with pytest.raises(ValueError, match=r"key 'id'.*exclude\(\) it"):
        b.apply(lambda t: t[:2], batch_size=(2,))
    assert b.exclude("id").apply(lambda t: t[:2], batch_size=(2,))["x"].tolist() == [1.0, 2.0]


def test_requires_grad_names_the_one_remedy_that_works():
    computed = batch().requires_grad_() * 2
    with pytest.raises(ValueError, match=r"use detach\(\)$"):
        computed.requires_grad_(False)
    assert not computed.detach().requires_grad_(False)["x"].requires_grad
    with torch.inference_mode():
        inferred = batch()
    with pytest.raises(ValueError, match=r"use clone\(\)$"):
        inferred.requires_grad_()
    assert inferred.clone().requires_grad_()["x"].requires_grad


def test_numbers_are_written_to_a_column_as_a_column():
    b = batch()
    with pytest.raises(ValueError, match=r"kb\.Column"):
        b[:1] = BatchedDict(x=[0.0], id=[7])
    b[:1] = BatchedDict(x=[0.0], id=Column([7]))
    assert b["id"] == [7, "b", "c"]


def test_operands_that_do_not_fit():
    b, r = BatchedDict(x=torch.zeros(2, 3)), Ragged([[1.0], [2.0, 3.0]])
    with pytest.raises(ValueError, match=r"whole leaves, use apply\(\)"):
        b.add_(torch.ones(2, 3))
    assert b.apply(lambda t: t.add_(torch.ones(2, 3)))["x"].sum() == 6
    with pytest.raises(TypeError, match="one leaf at a time"):
        BatchedDict(r=r) + r
    assert (BatchedDict(r=r)["r"] + r).tolist() == [[2.0], [4.0, 6.0]]


def test_only_a_ragged_is_told_to_be_padded_for_a_writable_file(tmp_path):
    path, b = tmp_path / "batch", BatchedDict(r=Ragged([[1], [2, 3]]))
    kb.save(batch(), path)
    with pytest.raises(ValueError, match="leave this key out, save its items as numbers, or keep"):
        kb.load(path, writable=True)
    kb.save(b, path)
    with pytest.raises(ValueError, match=r"save it padded\(\)"):
        kb.load(path, writable=True)
    kb.save(b.padded(), path)
    assert kb.load(path, writable=True)["r"].tolist() == [[1, 0], [2, 3]]


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # From `torch.export.load`.
def test_an_exported_program_keeps_a_tensor_in_a_module_buffer():
    class Shift(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.ones(()))

        def forward(self, b):
            return b["x"] + self.shift

    b, file = BatchedDict(x=[1.0], shift=Constant(torch.ones(()))), io.BytesIO()
    with pytest.raises(ValueError, match="buffer of the module"):
        torch.export.save(torch.export.export(Shift(), (b,)), io.BytesIO())
    torch.export.save(torch.export.export(Shift(), (b.exclude("shift"),)), file)
    file.seek(0)
    assert torch.export.load(file).module()(b.exclude("shift")).tolist() == [2.0]


@pytest.mark.parametrize(
    "call",
    [
        lambda b, path: kb.save(b.rows(), path),
        lambda b, path: kb.save(BatchedDict(rows=Constant(b.rows())), path),
        lambda b, path: kb.cat([b, b.rows()]),
        lambda b, path: b + b.rows().__getitems__([0]),
    ],
)
def test_rows_are_not_called_by_their_class(call, tmp_path):
    with pytest.raises((TypeError, ValueError), match="sequence of rows") as caught:
        call(batch(), tmp_path / "batch")
    assert "Rows" not in str(caught.value) and "Fetched" not in str(caught.value)


def test_what_torch_refuses_has_a_public_class():
    with pytest.raises(kb.RefusedError) as caught:
        torch.cat([BatchedDict(x=torch.ones(2, 3)), BatchedDict(x=torch.ones(2, 4))])
    assert traceback.format_exception_only(caught.value)[0].startswith("keyedbatch.RefusedError: key 'x'")
    assert type(pickle.loads(pickle.dumps(caught.value))) is kb.RefusedError


def test_a_vector_for_each_row_of_a_ragged():
    r = Ragged([torch.ones(n, 4) for n in (1, 2, 3)])
    with pytest.raises(ValueError, match=r"shape \(3, 1, 1\), and for a vector \(3, 1, 4\)"):
        r * torch.ones(3, 4)
    assert r * torch.ones(3, 1, 1) == r * torch.ones(3, 1, 4) == r


@pytest.mark.parametrize(
    ("name", "hint"),
    [("shape", "batch_size, lengths"), ("max", r"amax\(\)"), ("std", "its values"), ("nope", "'$")],
)
def test_what_only_a_tensor_has(name, hint):
    with pytest.raises(AttributeError, match=f"no attribute '{name}.*{hint}"):
        getattr(Ragged([[1]]), name)


def test_a_ragged_is_cut_through_its_key():
    b = BatchedDict(r=Ragged([[1, 2], [3]]))
    with pytest.raises(IndexError, match=r"b\[key\]\[:, :n\]"):
        b[:, :1]
    assert b["r"][:, :1].tolist() == [[1], [3]]


def test_a_path_among_the_ragged_keys():
    samples = [{"obs": {"ids": [1]}}]
    with pytest.raises(KeyError, match=r"one tuple, as in \[\('obs', 'ids'\)\]"):
        kb.collate(samples, ragged=("obs", "ids"))
    assert kb.collate(samples, ragged=[("obs", "ids")])["obs", "ids"] == Ragged([[1]])


def test_a_collate_fn_makes_the_batch_first():
    rows = BatchedDict(r=Ragged([[1, 2], [3]])).rows()
    with pytest.raises(AttributeError, match=r"^a collate_fn gets a list of rows.*kb\.collate\(rows\)"):
        list(DataLoader(rows, 2, collate_fn=lambda rows: rows.padded()))
    (padded,) = DataLoader(rows, 2, collate_fn=lambda rows: kb.collate(rows).padded())
    assert padded["r"].tolist() == [[1, 2], [3, 0]]


@pytest.mark.parametrize(
    ("first", "second", "hint", "options"),
    [
        (0, 0.5, "first row, unless dtypes=", {"dtypes": {"x": torch.float32}}),
        (0, torch.tensor(0.5), "first row, unless dtypes=", {"dtypes": {"x": torch.float32}}),
        ([], np.ones(2), "empty list.*ragged=", {"ragged": ["x"]}),
        ([], torch.ones(2), "empty list.*ragged=", {"ragged": ["x"]}),
    ],
)
def test_a_buffer_whose_first_row_misleads(first, second, hint, options):
    plain, told = kb.Buffer(), kb.Buffer(**options)
    plain.append({"x": first})
    with pytest.raises(ValueError, match=f"key 'x'.*{hint}"):
        plain.append({"x": second})
    told.append({"x": first})
    told.append({"x": second})
    assert len(plain) == 1 and told[1]["x"].tolist() == torch.as_tensor(second).tolist()


@pytest.mark.parametrize("in_buffer", [False, True])
def test_windows_within_a_flag(in_buffer):
    done = torch.tensor([False, True, False, False])
    rows = BatchedDict(done=done, episode=done.cumsum(0) - done.long())
    if in_buffer:
        rows, steps = kb.Buffer(), rows
        rows.extend(steps)
    with pytest.raises(ValueError, match=r"flag.*done\.cumsum\(0\) - done\.long\(\)"):
        rows.windows([0], range(4), within="done")
    assert rows.windows([0], range(4), within="episode")[1].tolist() == [[True, True, False, False]]


def test_windows_within_a_column_of_arrays():
    with pytest.raises(ValueError, match="a number or a string for each episode"):
        BatchedDict(goal=Column([np.ones(2)] * 2)).windows([0], range(2), within="goal")


@pytest.mark.parametrize("size", [(0, 3), (0, 0), (2, 0, 3), (0, 2, 3)])
def test_a_rebuild_keeps_a_batch_size_without_rows(size):
    b = BatchedDict(x=torch.ones(size), id=np.empty(size, object).tolist(), batch_size=size)
    for column in b["id"], list(b["id"]):  # DDP's mover passes a plain list.
        rebuilt = type(b)({"x": b["x"], "id": column})
        assert rebuilt.batch_size == size and isinstance(rebuilt["id"], Column)


@pytest.mark.parametrize("options", [{"length": 4}, {"length": {"a": 4}}, {"length": {"a": 4}, "pad": {"b": 0}}])
def test_a_length_needs_a_padded_key(options):
    samples = [{"a": [1, 2], "b": [3]}]
    with pytest.raises(ValueError, match="add the key to pad="):
        kb.collate(samples, **options)
    assert kb.collate(samples, **options | {"pad": {"a": 0, "b": 0}})["a"].shape == (1, 4)


def test_a_nested_key_of_a_temporary_is_named_by_a_path():
    b = BatchedDict(n={"y": [1, 2]})
    with pytest.raises(ValueError, match=r"b\[\(\.\.\., 'y'\)\]\[rows\]"):
        b[[0]]["n"]["y"] += 1
    b["n", "y"][[0]] += 1
    assert b["n", "y"].tolist() == [2, 2]


def test_windows_refuses_a_column_of_flags_and_offsets_that_would_overflow():
    b = BatchedDict(done=Column([True, False, True]))
    with pytest.raises(ValueError, match="holds bools"):
        b.windows([0], [0, 2], within="done")
    with pytest.raises(ValueError, match=r"within 2\*\*62"):
        b.windows([1], [0, 2**63])
