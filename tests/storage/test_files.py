import itertools
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import keyedbatch as kb
from keyedbatch import BatchedDict
from keyedbatch._constant import Constant
from keyedbatch._files import tensors
from tests.storage.samples import SIZES, Boxes, Step, assert_same, everything, storable


@pytest.fixture
def path(tmp_path):
    return tmp_path / "batch.safetensors"


def test_the_safetensors_library_reads_our_files(path):
    kb.save(everything(), path)
    found = safetensors.torch.load_file(path)
    assert found["grid.obs"].equal(everything()["grid", "obs"])
    assert found["text.values"].equal(everything()["text"].values)


def test_we_read_the_librarys_files(path):
    data = {"layer.weight": torch.rand(4, 3), "layer.bias": torch.rand(4).half(), "step": torch.tensor(3)}
    safetensors.torch.save_file(data, path)
    assert kb.load(path) == data
    assert kb.load(path).batch_size == ()


def test_an_unaligned_file_is_read_but_not_mapped_for_writing(path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode().ljust(81)
    path.write_bytes(len(header).to_bytes(8, "little") + header + torch.tensor([1.0, 2.0]).numpy().tobytes())
    assert kb.load(path)["x"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="not aligned"):
        kb.load(path, writable=True)


def test_keys_and_device(path):
    kb.save(everything(), path)
    b = kb.load(path, keys=["id", ("a", "b")], device="meta")
    assert ([key for key, _ in b.leaves()], b.device.type, b.batch_size) == ([("id",), ("a", "b")], "meta", (3,))
    with pytest.raises(KeyError, match="nope"):
        kb.load(path, keys="nope")


@pytest.mark.parametrize(("writable", "expected"), [(False, [1, 2]), (True, [9, 2])])
def test_writes_reach_the_file_only_if_writable(path, writable, expected):
    kb.save({"x": [1, 2]}, path)
    b = kb.load(path, writable=writable)
    b[0] = 9
    assert (b["x"].tolist(), kb.load(path)["x"].tolist()) == ([9, 2], expected)


@pytest.mark.parametrize("leaf", [["a", "b"], kb.Ragged([[1], []])])
def test_rows_that_cannot_reach_the_file_are_refused(path, leaf):
    b = BatchedDict(x=[1, 2], other=leaf)
    with pytest.raises(ValueError, match=r"'other'.*would not reach"):
        kb.create(path, b, [5])
    assert not path.exists()
    kb.save(b, path)
    with pytest.raises(ValueError, match=r"'other'.*would not reach"):
        kb.load(path, writable=True)
    assert list(kb.load(path, writable=True, keys=["x"])) == ["x"]


def test_create(path):
    like = Step(obs=torch.ones(2, 3), next={"done": [True, False]}, env="cart", names=["row"])
    buffer = kb.create(path, like, [5])
    buffer[3:] = like
    assert_same(kb.load(path), torch.cat([like.new_zeros(3), like]))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        kb.create(path, like, [5])
    del buffer
    assert kb.create(path, like, [2, 0], overwrite=True)["obs"].shape == (2, 0, 3)


def test_a_file_larger_than_memory_opens(path):
    rows = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4096
    header, total = tensors._header({"x": torch.empty(rows, 1024, device="meta")}, {})
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(len(header) + total)
    assert kb.load(path)[rows - 1]["x"].tolist() == [0] * 1024


def test_saving_over_a_mapped_file_harms_neither(path):
    kb.save({"x": torch.arange(100_000)}, path)
    path.chmod(0o640)
    old = kb.load(path)
    kb.save(old[:10] * 2, path)
    assert old["x"].equal(torch.arange(100_000)) and kb.load(path)["x"].equal(torch.arange(10) * 2)
    assert path.stat().st_mode & 0o777 == 0o640


def test_saving_through_a_link_keeps_the_link(path):
    link = path.with_name("link")
    link.symlink_to(path)
    kb.save({"x": [1]}, link)
    assert link.is_symlink() and kb.load(path) == {"x": [1]}


def test_large_strided_leaves_are_written_in_pieces_with_progress(path, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK", 1 << 18)
    b, seen = BatchedDict(x=torch.rand(200_000, 2).T, y=[1, 2]), []
    kb.save(b, path, progress=lambda done, total: seen.append((done, total)))
    assert kb.load(path) == b
    assert len(seen) > 6 and seen == sorted(seen) and seen[-1] == (b.nbytes, b.nbytes)


KILLED = "kb.save(big, sys.argv[1], progress=lambda *_: os.kill(os.getpid(), 9))"
NO_ROOM = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)); kb.save(big, sys.argv[1])"


@pytest.mark.parametrize(("ending", "status"), [(KILLED, -signal.SIGKILL), (NO_ROOM, 1)], ids=["killed", "no room"])
def test_a_failed_save_leaves_the_previous_file(path, ending, status):
    kb.save(everything(), path)
    code = f"import os, resource, sys, torch, keyedbatch as kb; big = {{'x': torch.ones(10**6)}}; {ending}"
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert result.returncode == status
    assert_same(kb.load(path), everything())
    if status == 1:
        assert "File too large" in result.stderr and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "leaf",
    [
        object(),
        b"bytes",
        ["a", ("b",)],
        [{1: "a"}, {}],
        ["a", float("nan")],
        torch.eye(2).to_sparse(),
        torch.ones(2, device="meta"),
    ],
    ids=range(7),
)
def test_what_a_file_cannot_hold_is_refused_by_key(path, leaf):
    with pytest.raises(ValueError, match=r"key \('inner', 'odd'\)"):
        kb.save(BatchedDict(x=[1, 2], inner={"odd": leaf}), path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, keep):
    kb.save(everything(), path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"batch\.safetensors: it is cut short"):
        kb.load(path)


def edit(path, change):
    with safetensors.safe_open(path, "pt") as file:
        description, data = json.loads(file.metadata()["keyedbatch"]), file.get_tensors()
    change(description)
    safetensors.torch.save_file({k: v.clone() for k, v in data.items()}, path, {"keyedbatch": json.dumps(description)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=3), "format version 3.*upgrade"),
        (lambda d: d["root"].update(batch_size=[3]), r"'x'.*\(3,\), found \(2,\)"),
        (lambda d: d["root"]["entries"].update(id={"object": ["a"]}), "'id'.*one item per row"),
        (lambda d: d["root"]["entries"]["r"].update(lengths=[0]), "'r'.*must sum to"),
        (lambda d: d["root"]["entries"].update(x=99), "damaged"),
        (lambda d: d["tensors"].pop(), "disagree"),
        (lambda d: d.pop("root"), "damaged"),
        (lambda d: d.update(root=0), "not that of a container"),
    ],
)
def test_an_inconsistent_file_is_refused(path, change, message):
    kb.save(BatchedDict(x=[5, 6], id=["a", "b"], r=kb.Ragged([[1], [2, 3]])), path)
    edit(path, change)
    with pytest.raises(ValueError, match=message):
        kb.load(path)


def test_loading_imports_nothing(path):
    kb.save(Step(obs=[1]), path)
    edit(path, lambda d: d["root"].update({"class": "this.Step"}))
    assert_same(kb.load(path), BatchedDict(obs=[1]))
    assert "this" not in sys.modules


def test_a_writable_file_stays_attached(path):
    kb.save(BatchedDict(step=0, data=BatchedDict(x=[1, 2, 3, 4], id=list("abcd")), batch_size=[]), path)
    with pytest.raises(ValueError, match=r"\('data', 'id'\).*would not reach"):
        kb.load(path, writable=True)
    b = kb.load(path, writable=True, keys=[("data", "x")], device="cpu:0")["data"]
    with pytest.raises(ValueError, match="already reach"):
        kb.save(b, path)
    b[1:] = kb.load(path)["data"].select("x")[:-1]
    assert kb.load(path)["data", "x"].tolist() == [1, 1, 2, 3]


def test_only_regular_files_are_replaced(path):
    os.mkfifo(path)
    with pytest.raises(PermissionError, match="not a regular file"):
        kb.save({"x": [1]}, path)


def test_a_leaf_beyond_one_chunk_is_written_in_pieces(path, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK", 1 << 18)
    b = BatchedDict(wide=torch.rand(1, 3, 100_001), turned=torch.rand(70_001, 3).T, small=torch.rand(2))
    done = []
    kb.save(b, path, progress=lambda written, total: done.append(written))
    assert kb.load(path) == b and done[-1] == b.nbytes
    assert max(after - before for before, after in itertools.pairwise([0, *done])) <= 1 << 19


@pytest.mark.parametrize("rows", SIZES)
def test_every_kind_of_leaf_is_stored(path, rows):
    kb.save(storable(rows) | {"boxes": Boxes.of(torch.ones(rows))}, path)
    assert_same(kb.load(path), storable(rows) | {"boxes": torch.ones(rows)})


@pytest.mark.parametrize("rows", [0, 1, 4096, 4097])
def test_text_is_stored_outside_the_header(path, rows):
    texts = [f'\ud83d\ude00 😀 "ряд" \n\0 {row}' * 9 for row in range(rows)]
    b = BatchedDict(x=torch.zeros(max(rows, 1)), text=texts or ["a"], note="a" * 5000)[:rows]
    kb.save(b, path)
    assert_same(kb.load(path), b)
    assert int.from_bytes(path.read_bytes()[:8], "little") < 1000
    assert json.loads(safetensors.torch.load_file(path)["note"].numpy().tobytes()) == b["note"]


def test_subclasses_of_str_are_saved_as_str(path):
    kb.save(BatchedDict(id=list(np.array(["a", "b"])), note=np.str_("c"), item=[{np.str_("k"): 1}, None]), path)
    assert_same(kb.load(path), BatchedDict(id=["a", "b"], note="c", item=[{"k": 1}, None]))


def test_what_keys_leaves_out_is_not_read(path):
    kb.save(BatchedDict(x=[1], inner={"id": ["kept"], "text": ["spoilt"]}), path)
    path.write_bytes(path.read_bytes().replace(b'["spoilt"]', b"\xff" * 10))
    assert kb.load(path, keys=[("inner", "id"), "x"]) == {"inner": {"id": ["kept"]}, "x": [1]}
    assert kb.load(path, keys=[]).batch_size == (1,)
    with pytest.raises(KeyError, match="'id', 'text'"):
        kb.load(path, keys=[("inner", "txt")])
    with pytest.raises(ValueError, match="cannot load"):
        kb.load(path, keys=["inner"])


def test_a_created_file_keeps_its_constants(path):
    constant = Constant({"mean": torch.arange(3, dtype=torch.int16), "name": "a"})
    kb.create(path, BatchedDict(x=[1.0], flag=[True], stats=constant), [2])
    assert_same(kb.load(path), BatchedDict(x=[0.0] * 2, flag=[False] * 2, stats=constant))


def test_a_constant_that_json_cannot_hold_is_refused_by_key(path):
    with pytest.raises(ValueError, match=r"key \('stats', 'size'\).*tuple"):
        kb.save(BatchedDict(x=[1], stats=Constant({"mean": torch.ones(2), "size": (1, 2)})), path)


@pytest.mark.parametrize("spoil", [lambda b: b["y"].unsqueeze_(0), lambda b: b["r"].values.unsqueeze_(0)])
def test_a_container_that_would_not_load_does_not_replace_a_file(path, spoil):
    kb.save({"x": [1]}, path)
    b = BatchedDict(x=[1, 2], y=[3, 4], r=kb.Ragged([[1], [2, 3]]))
    spoil(b)
    with pytest.raises(ValueError, match=r"key '[yr]'"):
        kb.save(b, path)
    assert kb.load(path) == {"x": [1]}


def test_a_path_that_cannot_be_read_gives_the_usual_error(path):
    with pytest.raises(FileNotFoundError):
        kb.load(path)
    with pytest.raises(IsADirectoryError):
        kb.load(path.parent)
    os.mkfifo(path)
    with pytest.raises(ValueError, match="not a regular file"):
        kb.load(path)


def test_a_file_without_read_permission_gives_the_usual_error(path):
    kb.save({"x": [1]}, path)
    path.chmod(0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Permissions do not bind root.
    try:
        with pytest.raises(PermissionError):
            kb.load(path)
    finally:
        os.seteuid(user)


def test_four_bit_floats_load_and_save(path):
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3)
    safetensors.torch.save_file({"w": packed.view(torch.float4_e2m1fn_x2)}, path)
    for _ in range(2):
        b = kb.load(path)
        assert b["w"].dtype is torch.float4_e2m1fn_x2 and b["w"].view(torch.uint8).equal(packed)
        kb.save(b, path)


def test_a_dtype_that_torch_lacks_can_be_left_out(path):
    entries = {"x": ("U8", [4], [0, 4]), "odd": ("F6_E2M3", [4], [4, 7])}
    header = json.dumps({k: dict(zip(["dtype", "shape", "data_offsets"], v)) for k, v in entries.items()}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(7)))
    with pytest.raises(ValueError, match=r"'odd'.*keys="):
        kb.load(path)
    assert kb.load(path, keys="x")["x"].tolist() == [0, 1, 2, 3]
