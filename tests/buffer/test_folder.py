"""The folder of a buffer: its layout, its size, and what is refused as one."""

import json
import os
import pickle
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import keyedbatch as kb
from tests.buffer.rows import RAGGED, new, plain, row, rows_of, whole_numbers

FIXTURE = Path(__file__).parent / "fixtures" / "v1"


def write_fixture(path):
    """A ring that has wrapped, whose last rows were not flushed. It is made under the `cramped` fixture's sizes."""
    buffer = kb.Buffer(4, path=path, ragged=RAGGED, dtypes={"extra": object, "obs": torch.bfloat16})
    for n in range(11):
        buffer.append(fixture_row(n))
        if n == 8:
            buffer.flush()
    buffer[-1] = {"n": -1}


def fixture_row(n):
    return row(n, n % 3) | {"gamma": kb.Constant(0.5)}


@pytest.mark.parametrize("writable", [False, True])
def test_version_1_opens(tmp_path, writable):
    buffer = kb.Buffer.open(shutil.copytree(FIXTURE, tmp_path / "rows"), writable)
    assert rows_of(buffer[:]) == [plain(fixture_row(n)) for n in (7, 8, 9)] + [plain(fixture_row(10)) | {"n": -1}]
    assert (buffer.capacity, buffer[:]["obs"].dtype) == (4, torch.bfloat16)


def test_what_is_written_is_version_1(tmp_path, cramped):
    write_fixture(tmp_path / "rows")
    ours, stored = [{file.name: file.read_bytes() for file in f.iterdir()} for f in (tmp_path / "rows", FIXTURE)]
    for files in (ours, stored):
        files["buffer.json"] = json.loads(files["buffer.json"]) | {"id": None}
        files["state.npy"] = files["state.npy"][:-24]  # The rest depends on the machine, and on how files grew.
    assert ours == stored


def test_numpy_alone_reads_it_as_the_manual_says():
    arrays = {file.stem: np.load(file) for file in FIXTURE.glob("*.npy")}
    serial = int(arrays["state"][0]) - 2
    slot = serial % json.loads((FIXTURE / "buffer.json").read_text())["slots"]
    check, runs = serial + 1 + zlib.crc32(arrays["records"][slot].tobytes()) + zlib.crc32(arrays["leaf2"][slot]), {}
    for log in [name.removesuffix(".spans") for name in arrays if name.endswith(".spans")]:
        position, count = arrays[f"{log}.spans"][slot].tolist()
        runs[log] = arrays[log].take(range(position, position + count), 0, mode="wrap")
        check += zlib.crc32(runs[log].tobytes(), position % 2**32)
    assert (arrays["records"]["leaf0"][slot], arrays["checks"][slot]) == (9, check % 2**32)
    assert (runs["leaf3.objects"].tobytes(), runs["leaf5.lengths1"].tolist()) == (b"\0", [0])


def folder_bytes(path):
    return sum(file.stat().st_size for file in path.iterdir())


def test_an_unused_capacity_costs_nothing(place):
    options = place()
    buffer = new(10**15, **options)
    buffer.extend(map(row, range(5)))
    assert whole_numbers(buffer[:]) == [0, 1, 2, 3, 4]
    assert not options or folder_bytes(options["path"]) < 2**21


def test_a_ring_stays_bounded_and_gives_back_what_a_large_row_took(tmp_path):
    buffer, sizes = new(50, path=tmp_path / "rows"), []
    for n in range(6000):
        buffer.append(row(n, 20_000 if n == 3000 else None))
        if n % 1000 == 0:
            sizes.append(folder_bytes(tmp_path / "rows"))
    assert max(sizes[2], sizes[-1]) < 1.5 * sizes[1] < sizes[3] / 3


def test_a_large_rewrite_leaves_no_copy_behind(tmp_path):
    buffer = new(path=tmp_path / "rows")
    buffer.extend(map(row, range(200)))
    before = folder_bytes(tmp_path / "rows")
    buffer[:] = {"image": 1}
    assert folder_bytes(tmp_path / "rows") == before and buffer[:]["image"].unique().tolist() == [1]


def test_an_existing_path_is_refused(tmp_path):
    with new(path=tmp_path / "runs" / "rows") as buffer:
        buffer.append(row(1))
    for path in (tmp_path / "runs" / "rows", tmp_path):
        with pytest.raises(FileExistsError, match=r"Buffer\.open"):
            kb.Buffer(path=path)
    assert len(kb.Buffer.open(tmp_path / "runs" / "rows")) == 1 and os.listdir(tmp_path / "runs") == ["rows"]


def test_a_buffer_follows_its_folder_and_a_pickle_knows_it_from_another(tmp_path):
    buffer = new(path=tmp_path / "rows")
    sent = pickle.dumps(buffer)
    os.rename(tmp_path / "rows", tmp_path / "moved")
    kb.Buffer(path=tmp_path / "rows").close()
    buffer.extend(map(row, range(200)))
    assert whole_numbers(kb.Buffer.open(tmp_path / "moved")[:]) == list(range(200))
    with pytest.raises(ValueError, match="another Buffer"):
        pickle.loads(sent)


def test_what_is_no_buffer_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        kb.Buffer.open(tmp_path / "nothing")
    with pytest.raises(ValueError, match=r"it has no buffer\.json"):
        kb.Buffer.open(tmp_path, writable=True)
    assert list(tmp_path.iterdir()) == []
    for text, match in [
        ("[]", "other program's"),
        ("{", "damaged"),
        ('{"format": "keyedbatch.Buffer", "version": 1}', "damaged"),
        ('{"format": "keyedbatch.Buffer", "version": 2}', "upgrade"),
    ]:
        (tmp_path / "buffer.json").write_text(text)
        with pytest.raises(ValueError, match=match):
            kb.Buffer.open(tmp_path)
    with pytest.raises(ValueError, match=r"kb\.load"):
        kb.Buffer.open(tmp_path / "buffer.json")


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("name", sorted(file.name for file in FIXTURE.glob("*.npy")))
def test_a_file_that_is_cut_short_or_missing_is_refused(tmp_path, cramped, name, copied):
    path = tmp_path / "rows"
    with new(4, path=path) as buffer:
        for n in range(60):
            buffer.append(row(n))
    path = shutil.copytree(path, tmp_path / "copy") if copied else path
    for size in ((path / name).stat().st_size - 1, 20):
        os.truncate(path / name, size)
        with pytest.raises(ValueError, match=f"{name} is cut short"):
            kb.Buffer.open(path, writable=True)
        assert (path / name).stat().st_size == size
    (path / name).unlink()
    with pytest.raises(ValueError, match=f"it has no {name}"):
        kb.Buffer.open(path)
