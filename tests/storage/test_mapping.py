"""A writable file never stops receiving writes, and a loaded one costs no descriptor."""

import copy
import errno
import io
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import keyedbatch as kb
from keyedbatch._files.tensors import _header
from keyedbatch._packing import locks
from keyedbatch._packing.mapping import file_aliases, writable_file_of

fcntl = pytest.importorskip("fcntl")
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux is tested"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def create(path, **options):
    return kb.create(path, {"x": 0.0, "next": {"y": 0.0}}, [3], **options)


CHANGES = {
    "replace": lambda f: f.__setitem__("x", f["x"] * 2),
    "replace nested": lambda f: f["next"].__setitem__("y", torch.ones(3)),
    "add": lambda f: f.__setitem__(("next", "z"), torch.ones(3)),
    "update": lambda f: f.update(x=torch.ones(3)),
    "pop": lambda f: f.pop("x"),
    "clear": lambda f: f.clear(),
    "save a clone": lambda f: kb.save(f.clone(), f._file),
    "save itself": lambda f: kb.save(f, f._file),
    "create anew": lambda f: create(f._file, overwrite=True),
}
HARMLESS = {
    "in place": lambda f: f.__setitem__("x", f["x"].mul_(2)),
    "share": lambda f: f.share_memory_(),
    "share a leaf": lambda f: f["x"][1:].share_memory_(),
    "send a leaf": lambda f: pickle.loads(ForkingPickler.dumps(f["x"])),
    "send a dict": lambda f: pickle.loads(ForkingPickler.dumps(f.to_dict())),
}


def assert_attached(f, path):
    f[1] = 5
    assert kb.load(path) == {"x": [0.0, 5.0, 0.0], "next": {"y": [0.0, 5.0, 0.0]}}


@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_what_would_cut_a_file_off_is_refused(path, name, reopened):
    f = create(path)
    if reopened:
        del f
        f = kb.load(path, writable=True)
    with pytest.raises(ValueError, match=r"writable file|open for writing"):
        CHANGES[name](f)
    assert_attached(f, path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", HARMLESS)
def test_a_file_stays_attached(path, name):
    f = create(path)
    HARMLESS[name](f)
    assert_attached(f, path)


def torch_round_trip(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("trip", [copy.deepcopy, torch_round_trip, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_writable_file_is_ordinary_memory(path, trip):
    f = create(path)
    whole, leaf = trip(f), trip(f["x"])
    whole["z"] = leaf.share_memory_()
    whole.fill_(1)
    assert leaf.is_shared()
    assert_attached(f, path)


def test_the_last_view_holds_the_file(path):
    view = create(path)["x"][1:]
    with pytest.raises(ValueError, match="open for writing"):
        kb.save({"x": [1]}, path)
    cycle = [view]
    cycle.append(cycle)
    del view, cycle
    kb.save({"x": [1]}, path)
    assert kb.load(path) == {"x": [1]}


def test_a_writer_that_comes_during_a_save_is_seen(path):
    create(path)
    writers = []
    with pytest.raises(ValueError, match="open for writing"):
        kb.save({"x": [1]}, path, progress=lambda *_: writers.append(kb.load(path, writable=True)))
    assert_attached(writers[0], path)


def test_a_writer_in_another_process_holds_the_file_until_it_dies(path):
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    process = context.Process(target=lambda: (create(path), ready.set(), threading.Event().wait()), daemon=True)
    process.start()
    try:
        assert ready.wait(60)
        with pytest.raises(ValueError, match="open for writing"):
            kb.save({"x": [1]}, path)
    finally:
        process.kill()
        process.join()
    kb.save({"x": [1]}, path)


def outcomes(action, paths):
    """For each path, what `action` gave in four processes that ran it at the same moment."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(4), context.SimpleQueue()

    def run():
        for path in paths:
            barrier.wait(60)
            try:
                kept = action(path)
            except Exception as error:
                kept = error
            barrier.wait(60)
            results.put(type(kept).__name__)

    processes = [context.Process(target=run, daemon=True) for _ in range(4)]
    for process in processes:
        process.start()
    found = [sorted(results.get() for _ in processes) for _ in paths]
    for process in processes:
        process.join()
    return found


def no_links(*_):
    raise OSError(errno.EPERM, "this file system has no links")


@pytest.mark.parametrize("before", ["nothing", "an empty file", "no links"])
def test_one_of_several_creates_wins(tmp_path, before, monkeypatch):
    paths = [tmp_path / str(number) for number in range(15)]
    for path in paths if before == "an empty file" else []:
        path.touch()
    if before == "no links":
        monkeypatch.setattr(os, "link", no_links)
    assert outcomes(create, paths) == [["BatchedDict", *["FileExistsError"] * 3]] * 15
    assert sorted(tmp_path.iterdir()) == sorted(paths)


def test_saves_at_the_same_moment_all_succeed(path):
    assert outcomes(lambda path: kb.save({"x": [1]}, path), [path] * 30) == [["NoneType"] * 4] * 30
    assert kb.load(path) == {"x": [1]}


def test_a_program_may_lock_the_file_around_its_own_save(path, monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE", 3)
    create(path)
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError, match="another program has locked"):
            kb.load(path, writable=True)
        kb.save({"x": [1]}, path)
    assert kb.load(path) == {"x": [1]}


def test_without_locks_our_own_writer_is_still_seen(path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    f = create(path)
    with pytest.raises(ValueError, match="open for writing"):
        kb.save(f.clone(), path)
    assert_attached(f, path)


def sparse_file(path, size):
    header, total = _header({"x": torch.empty(size, dtype=torch.uint8, device="meta")}, {})
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(len(header) + total)


def test_opening_a_sparse_file_for_writing_claims_its_space(path):
    sparse_file(path, 1 << 22)
    kb.load(path)
    assert 512 * path.stat().st_blocks < 1 << 20
    kb.load(path, writable=True)
    assert 512 * path.stat().st_blocks >= 1 << 22


def test_a_file_that_the_disk_has_no_room_for_is_refused_and_takes_none(path):
    size = 2 * shutil.disk_usage(path.parent).total
    with pytest.raises(OSError, match="no room"):
        kb.create(path, {"x": False}, [size])
    assert not list(path.parent.iterdir())
    sparse_file(path, size)
    with pytest.raises(OSError, match="no room"):
        kb.load(path, writable=True)
    assert 512 * path.stat().st_blocks < 1 << 20


def test_mapped_files_hold_no_descriptor_and_go_with_their_tensors(tmp_path):
    def mappings():
        with open("/proc/self/maps") as file:
            return file.read().count(str(tmp_path))

    before = len(os.listdir("/proc/self/fd"))
    writable = [create(tmp_path / str(number)) for number in range(50)]
    loaded = [kb.load(tmp_path / "0") for _ in range(2000)]
    assert len(os.listdir("/proc/self/fd")) <= before and mappings() >= 50
    assert [writable_file_of(f["x"][2:]).path for f in writable] == [str(tmp_path / str(n)) for n in range(50)]
    assert writable_file_of(loaded[7]["x"]) is None and writable_file_of(torch.ones(3)) is None
    del writable, loaded
    assert mappings() == 0


def test_aliases_lead_from_other_mappings_to_the_writable_one(path):
    def shifts(b):
        return [shift for start, end, shift in file_aliases() if start <= b["x"].data_ptr() < end]

    create(path)
    early = kb.load(path)
    assert shifts(early) == []
    writable, again, late = kb.load(path, writable=True), kb.load(path, writable=True), kb.load(path)
    assert again["x"].data_ptr() == writable["x"].data_ptr() and shifts(writable) == []
    assert all(shifts(b) == [writable["x"].data_ptr() - b["x"].data_ptr()] for b in (early, late))
    del writable, again
    assert shifts(early) == shifts(late) == []
