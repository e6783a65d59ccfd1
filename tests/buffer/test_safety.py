"""Kills, interrupts, power cuts, full disks, and readers beside a writer."""

import errno
import itertools
import mmap
import os
import random
import resource
import shutil
import signal
import sys
import threading

import pytest

import keyedbatch as kb
from keyedbatch._buffer import disk, npy
from keyedbatch._buffer.folder import Folder
from tests.buffer.rows import forked, new, plain, row, whole_numbers

pytestmark = pytest.mark.usefixtures("cramped")

WRITING = tuple(f"_buffer{os.sep}{name}.py" for name in ("store", "disk", "folder", "npy", "arrays"))


def at_line(number, action, files=WRITING):
    """Call `action` before the `number`-th line that is run from now on in the code that writes."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            action()
        return trace if frame.f_code.co_filename.endswith(files) else None

    sys.settrace(trace)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def last_number(buffer):
    return int(buffer[-1]["n"]) if len(buffer) else -1


@pytest.mark.parametrize("capacity", [4, None])
def test_a_kill_at_any_line_loses_no_row_that_was_added(tmp_path, capacity):
    choices, added = random.Random(0), memoryview(mmap.mmap(-1, 8)).cast("q")
    for kill in range(150):
        if kill % 10 == 0:
            path, added[0] = tmp_path / str(kill), 0
            new(capacity, path=path).close()
            reader = kb.Buffer.open(path)

        def write(path=path, line=choices.randrange(2500), sizes=choices.choice([[1], [1, 5], [3]])):  # noqa: B008
            at_line(line, die)
            buffer = kb.Buffer.open(path, writable=True)
            n = last_number(buffer) + 1
            for size in itertools.cycle(sizes):
                buffer.append(row(n)) if size == 1 else buffer.extend(map(row, range(n, n + size)))
                n = added[0] = n + size

        with forked(write) as finish:
            assert finish() == -signal.SIGKILL
        numbers = whole_numbers(reader[:])
        end = numbers[-1] + 1 if numbers else 0
        assert end >= added[0] and numbers == list(range(end))[-(capacity or end) :]


def test_a_kill_leaves_a_rewrite_whole_or_undone(tmp_path):
    path = tmp_path / "rows"
    with new(path=path) as buffer:
        buffer.extend(map(row, range(3)))
        buffer[:] = {"n": 0, "obs": 0, "image": 0}
    reader, outcomes = kb.Buffer.open(path), []
    for line in itertools.count(1, 2):

        def rewrite(line=line):
            buffer = kb.Buffer.open(path, writable=True)
            at_line(line, die)
            buffer[:] = {"n": line, "obs": line, "image": line}

        with forked(rewrite) as finish:
            code = finish()
        for batch in (reader[:], kb.Buffer.open(path, writable=True)[:]):
            (value,) = {number for key in ("n", "obs", "image") for number in batch[key].flatten().tolist()}
            outcomes.append(value == line)
        if code == 0:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(True) > 10 < outcomes.count(False)


def test_an_interrupt_at_any_line_leaves_a_buffer_that_works(place):
    def interrupt():
        raise KeyboardInterrupt

    choices = random.Random(0)
    for attempt in range(150):
        if attempt % 10 == 0:
            buffer = new(4, **place())
        start = last_number(buffer) + 1
        try:
            at_line(choices.randrange(400), interrupt, WRITING[:1])
            for n in itertools.count(start, 3):
                buffer.append(row(n))
                buffer.extend([row(n + 1), row(n + 2)])
        except KeyboardInterrupt:
            numbers = whole_numbers(buffer[:])
        finally:
            sys.settrace(None)
        end = numbers[-1] + 1 if numbers else 0
        assert end >= start and numbers == list(range(end))[-4:]


@pytest.mark.parametrize("capacity", [20, None])
@pytest.mark.parametrize("later", [3, 15, 50])
def test_a_power_cut_loses_only_later_rows_and_those_they_replace(tmp_path, monkeypatch, capacity, later):
    """Each sector, and each file's length, is taken from any moment since that file was last written out."""
    path, choices, history = tmp_path / "rows", random.Random(later), {}

    def note():
        for file in path.iterdir():
            inode, versions = history.get(file.name, (None, []))
            history[file.name] = file.stat().st_ino, [*versions * (inode == file.stat().st_ino), file.read_bytes()]

    def sync(self, spec):
        history.pop(f"{spec.name}.npy", None)
        note()

    buffer = new(capacity, path=path)
    monkeypatch.setattr(Folder, "sync", sync)
    buffer.extend(map(row, range(30)))
    buffer.flush()
    for n in range(30, 30 + later):
        buffer.append(row(n))
        note()
    safe = set(whole_numbers(buffer[:])) & set(range(30))
    for cut in range(15):
        (copy := tmp_path / str(cut)).mkdir()
        for name, (_, versions) in history.items():
            size = len(choices.choice(versions))
            sectors = [choices.choice(versions)[at : at + 512].ljust(512, b"\0") for at in range(0, size, 512)]
            (copy / name).write_bytes(b"".join(sectors)[:size])
        numbers = whole_numbers(kb.Buffer.open(copy)[:])
        assert safe <= set(numbers) and all(b == a + 1 for a, b in itertools.pairwise(numbers))
        with kb.Buffer.open(copy, writable=True) as resumed:
            resumed.extend(map(row, range(100, 105)))
        assert whole_numbers(kb.Buffer.open(copy)[:]) == [*numbers, *range(100, 105)][-(capacity or 999) :]


def test_a_ring_resumes_when_a_power_cut_undid_its_growth(tmp_path):
    buffer = kb.Buffer(50, path=tmp_path / "rows")
    buffer.extend({"n": range(60)})
    copy = shutil.copytree(tmp_path / "rows", tmp_path / "copy")
    os.truncate(copy / "records.npy", (copy / "records.npy").stat().st_size - 8 * 42)
    kb.Buffer.open(copy, writable=True).close()
    assert kb.Buffer.open(copy)[:]["n"].tolist() == list(range(52, 60))


def test_rows_that_were_never_flushed_survive_a_move_to_another_machine(tmp_path):
    buffer = new(20, path=tmp_path / "rows")
    buffer.extend(map(row, range(30)))
    for n in range(30, 40):
        buffer.append(row(n))
    buffer[::3] = {"n": -1, "image": 1}
    shutil.copytree(tmp_path / "rows", tmp_path / "copy")
    assert kb.Buffer.open(tmp_path / "copy")[:] == buffer[:]


@pytest.mark.parametrize("capacity", [300, None])
@pytest.mark.parametrize("limit", [500, 5000, 50_000])
def test_a_full_disk_is_an_error_and_loses_nothing(tmp_path, capacity, limit):
    def fill():
        buffer, most = new(capacity, path=tmp_path / "rows"), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most[1]))
        with pytest.raises(OSError, match="too large"):
            for n in itertools.count():
                buffer.append(row(n))
        with pytest.raises(OSError, match="too large"):
            buffer.extend(map(row, range(n, n + 400)))
        resource.setrlimit(resource.RLIMIT_FSIZE, most)
        assert whole_numbers(buffer[:]) == whole_numbers(kb.Buffer.open(tmp_path / "rows")[:]) == list(range(n))
        buffer.extend(map(row, range(n, 400)))
        assert whole_numbers(buffer[:]) == list(range(400))[-(capacity or 400) :]

    with forked(fill) as finish:
        assert finish() == 0


def test_a_ring_goes_on_while_its_rows_fit_on_a_full_disk(tmp_path, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    buffer = new(3, path=tmp_path / "rows")
    buffer.extend(row(n, 9) for n in range(20))
    monkeypatch.setattr(npy, "claim_space", no_room)
    monkeypatch.setattr(npy, "write_all", no_room)
    for n in range(20, 40):
        buffer.append(row(n, 1))
    with pytest.raises(OSError, match="No space"):
        buffer.append(row(40, 900))
    with pytest.raises(OSError, match="No space"):
        buffer[0] = {"n": 0}
    assert [plain(values) for values in kb.Buffer.open(tmp_path / "rows")] == [plain(row(n, 1)) for n in (37, 38, 39)]


def read_beside_a_writer(buffer, reads):
    seen = set()
    while len(seen) < reads:
        numbers = whole_numbers(buffer[:])
        assert numbers == list(range(numbers[0], numbers[0] + 5))
        whole_numbers(buffer.sample(3))
        seen.add(numbers[0])


@pytest.mark.parametrize("in_order", [True, False])
def test_another_process_reads_whole_rows_while_the_ring_wraps(tmp_path, monkeypatch, in_order):
    monkeypatch.setattr(disk, "_WRITES_IN_ORDER", in_order)
    with new(5, path=tmp_path / "rows") as buffer:
        buffer.extend(map(row, range(5)))

    def write():
        buffer = kb.Buffer.open(tmp_path / "rows", writable=True)
        for n in itertools.count(5):
            buffer.append(row(n))

    with forked(write):
        read_beside_a_writer(kb.Buffer.open(tmp_path / "rows"), 150)


def test_a_writer_waits_for_a_reader_before_it_reuses_or_rewrites_its_rows(tmp_path):
    writer = new(5, path=tmp_path / "rows")
    writer.extend(map(row, range(5)))
    reader = kb.Buffer.open(tmp_path / "rows")
    for change in (lambda: writer.extend(map(row, range(5, 30))), lambda: writer.__setitem__(slice(None), {"n": 0})):
        thread, before = threading.Thread(target=change), reader[:]

        def meanwhile(thread=thread):
            thread.start()
            thread.join(0.1)

        at_line(0, meanwhile, f"_buffer{os.sep}arrays.py")
        try:
            during = reader[:]
        finally:
            sys.settrace(None)
        thread.join()
        assert during == before != reader[:]


def test_threads_append_and_read_together(place):
    buffer, batches = new(200, **place()), []
    buffer.append(row(0))
    jobs = [lambda s=start: [buffer.append(row(n)) for n in range(s, s + 100)] for start in (1000, 2000, 3000)]
    threads = [threading.Thread(target=job) for job in jobs]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            batches.append(buffer.sample(3))
    finally:
        sys.setswitchinterval(interval)
    numbers = whole_numbers(buffer[:])
    for start in (1000, 2000, 3000):
        own = [n for n in numbers if start <= n < start + 100]
        assert own == list(range(start + 100 - len(own), start + 100))
    assert len(numbers) == 200 and all(whole_numbers(batch) for batch in batches[:100])


def test_there_is_one_writer_at_a_time(tmp_path):
    path = tmp_path / "rows"
    writer = new(path=path)
    writer.append(row(1))

    def as_child():
        assert whole_numbers(writer[:]) == [1]
        with pytest.raises(ValueError, match="reading only"):
            writer.append(row(2))
        with pytest.raises(ValueError, match="reading only"):
            writer[0] = {"n": 2}
        writer.close()
        with pytest.raises(BlockingIOError, match="open for writing"):
            kb.Buffer.open(path, writable=True)

    with forked(as_child) as finish:
        assert finish() == 0
    with forked(signal.pause):  # A worker that lives on does not keep the lock.
        writer.close()
        kb.Buffer.open(path, writable=True).append(row(2))
    assert whole_numbers(kb.Buffer.open(path)[:]) == [1, 2]
