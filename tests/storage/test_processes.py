"""Containers in other processes. One child for each start method runs all the cases, since starting it is the cost."""

import gc
import multiprocessing
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing as mp

import keyedbatch as kb
from keyedbatch import BatchedDict
from keyedbatch._packing import handover
from keyedbatch._packing.buffers import LARGE_BYTES
from keyedbatch._packing.mapping import file_of
from tests.storage.samples import SIZES, Boxes, assert_same, sendable, storable, with_constants

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux is tested"),
]
ROWS = LARGE_BYTES


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def many_leaves():
    return BatchedDict({str(i): torch.full((SIZES[1],), float(i)) for i in range(300)})


def changed_file():
    b = BatchedDict(x=torch.arange(ROWS), flag=torch.zeros(ROWS, dtype=torch.bool))
    b[5] = b[ROWS - 1] = {"x": -1, "flag": True}
    return b


def cargo(folder):
    for rows in SIZES:
        kb.save(storable(rows), folder / str(rows))
    kb.save({"x": torch.arange(ROWS), "flag": torch.zeros(ROWS, dtype=torch.bool)}, folder / "changed")
    changed = kb.load(folder / "changed")
    changed[5] = changed[ROWS - 1] = {"x": -1, "flag": True}
    return {
        "changed": changed,
        "files": [kb.load(folder / str(rows)) for rows in SIZES],
        "kinds": [sendable(rows) for rows in SIZES],
        "ragged": [storable(rows)["nested", "ragged"] for rows in SIZES],
        "constants": with_constants(),
        "many leaves": many_leaves(),
        "many files": [kb.load(folder / "changed") for _ in range(300)],
    }


def check(found):
    for rows, file, kinds, ragged in zip(SIZES, found["files"], found["kinds"], found["ragged"], strict=True):
        assert_same(file, storable(rows))
        assert_same(kinds, sendable(rows))
        assert_same(ragged, storable(rows)["nested", "ragged"])
    assert_same(found["constants"], with_constants())
    assert found["many leaves"] == many_leaves() and found["changed"] == changed_file()
    assert all(file_of(b["x"]) is not None and b["x"][5] == 5 for b in found["many files"])
    assert file_of(found["changed"]["x"]) is not None


def child(_, inherited, writable, leaf, inbox, outbox):
    torch.set_num_threads(1)
    check(inherited)
    queued = inbox.get()
    check(queued)
    queued["changed"][0] = 1
    for b in queued["kinds"]:
        b["plain"][0] = b["boxes"][0] = b["shared"][0] = b["parameter"].data[0] = 9
    writable[0] = 1
    leaf[1] = 2
    with pytest.raises(ValueError, match="writable file"):
        writable["x"] = writable["x"] * 2
    outbox.put(inherited)
    inbox.get()  # The descriptors of what was sent are fetched from this process.


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_kind_of_leaf_reaches_a_process_and_comes_back(method, tmp_path):
    context = mp.get_context(method)
    inbox, outbox = context.Queue(), context.Queue()
    ours, writable = cargo(tmp_path), kb.create(tmp_path / "writable", {"x": 0}, [4])
    arguments = (ours, writable, writable["x"], inbox, outbox)
    children = mp.start_processes(child, arguments, start_method=method, join=False, daemon=True)
    inbox.put(ours)
    while outbox.empty():
        children.join(0.05)  # Raises the child's error, if it has one.
    returned = outbox.get()
    inbox.put(None)
    assert children.join(120)
    for b in ours["kinds"]:  # Only what was shared before takes the child's writes.
        assert b["shared"][0] == 9
        b["shared"][0] = 1
    check(ours)
    check(returned)
    writable[2] = 3
    assert kb.load(tmp_path / "writable")["x"].tolist() == [1, 2, 3, 0]


def test_the_copies_for_a_new_process_do_not_pile_up():
    class Popen:
        def duplicate_for_child(self, descriptor):
            return descriptor

        DupFd = int

    b, popens, counts = BatchedDict(x=torch.ones(ROWS)), [Popen() for _ in range(3)], []
    gc.collect()
    for popen in popens:
        multiprocessing.context.set_spawning_popen(popen)
        try:
            ForkingPickler.dumps(b)
        finally:
            multiprocessing.context.set_spawning_popen(None)
        counts.append(len(os.listdir("/proc/self/fd")))
    del popen, popens
    assert counts == [len(os.listdir("/proc/self/fd")) + 1] * 3


def test_small_leaves_of_any_class_hold_no_descriptor():
    b = sent(BatchedDict(boxes=Boxes.of(torch.ones(3)), parameter=torch.nn.Parameter(torch.ones(3))))
    assert not any(leaf.is_shared() for leaf in b.values())


def test_a_part_of_an_autograd_graph_is_refused_as_in_torch():
    with pytest.raises(RuntimeError, match="non-leaf"):
        sent(BatchedDict(x=torch.ones(2, requires_grad=True) * 2))


@pytest.fixture
def path(tmp_path):
    kb.save({"x": torch.arange(ROWS), "flag": torch.zeros(ROWS, dtype=torch.uint8)}, tmp_path / "file")
    return tmp_path / "file"


@pytest.mark.parametrize(("index", "is_mapped"), [(..., True), (slice(3, None, 2), True), (slice(100), False)], ids=str)
def test_the_receiver_maps_all_leaves_of_a_loaded_file_or_none(path, index, is_mapped):
    b = kb.load(path)[index]
    b[1] = 7
    assert len(ForkingPickler.dumps(b[:50])) < 2000
    received = sent(b)
    assert received == b and [file_of(leaf) is not None for leaf in received.values()] == [is_mapped] * 2
    assert sent(received) == b
    received[2] = 8
    assert b["flag"][2] == 0 and not kb.load(path)["flag"].any()


@pytest.mark.parametrize("written", [ROWS // 2, ROWS])
def test_the_receiver_sees_many_private_writes(path, written):
    b = kb.load(path)
    b[:written] = 3
    assert sent(b) == b


def test_a_loaded_file_may_be_replaced_before_or_while_it_is_sent(path):
    b = kb.load(path)
    message = ForkingPickler.dumps(b)
    kb.save({"x": torch.zeros(ROWS)}, path)
    assert pickle.loads(message) == b and sent(b) == b
    path.unlink()
    assert sent(b) == b


def test_a_loaded_file_is_copied_where_written_pages_cannot_be_told(path, monkeypatch):
    monkeypatch.setattr(handover, "tells_written_pages", lambda: False)
    b = kb.load(path)
    b[0] = 1
    assert sent(b) == b and file_of(sent(b)["x"]) is None


@pytest.mark.parametrize("wrap", [Boxes.of, lambda t: torch.from_numpy(t.numpy()), lambda t: t[:1].expand(3)])
def test_any_view_of_a_writable_file_arrives_on_it(path, wrap):
    leaf = wrap(kb.load(path, writable=True)["x"])
    received = sent(BatchedDict(x=leaf))["x"]
    assert_same(received, leaf)
    received[0] = 5
    assert kb.load(path)["x"][0] == 5


def test_a_nested_writable_container_keeps_its_keys_fixed(path):
    received = sent(BatchedDict(inner=kb.load(path, writable=True), batch_size=[]))
    received["step"] = 1
    with pytest.raises(ValueError, match="writable file"):
        received["inner", "x"] = torch.zeros(ROWS)


@pytest.mark.parametrize("lose", [os.remove, lambda path: os.rename(path, path.with_name("elsewhere"))])
def test_a_writable_file_that_has_left_its_path_is_not_sent_as_a_copy(path, lose):
    b = kb.load(path, writable=True)
    lose(path)
    process = mp.get_context("spawn").Process(target=print, args=(b,))
    with pytest.raises(OSError, match="moved, replaced or deleted"):
        process.start()
    message = ForkingPickler.dumps(b)
    del b, process
    gc.collect()
    with pytest.raises(OSError, match="moved, replaced or deleted"):
        pickle.loads(message)
