"""Indexing, sampling, windows, selections, rewrites and data loaders."""

import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.buffer.rows import new, plain, row, rows_of, whole_numbers
from tests.storage.samples import assert_same


@pytest.fixture
def ring(place, cramped):
    """Rows 4 to 8, which lie across the end of their tables."""
    buffer = new(5, **place())
    buffer.extend(map(row, range(9)))
    return buffer


@pytest.mark.parametrize(
    ("index", "numbers"),
    [
        (-1, 8),
        (np.int32(1), 5),
        (torch.tensor(2), 6),
        (slice(None, None, -2), [8, 6, 4]),
        (slice(3, 99), [7, 8]),
        (range(2), [4, 5]),
        ([True, False, False, False, True], [4, 8]),
        (np.array([[0, -1], [1, 1]]).T, [[4, 5], [8, 5]]),
        (torch.tensor([4, -5], dtype=torch.int16), [8, 4]),
    ],
)
def test_an_index_counts_from_the_oldest_row(ring, index, numbers):
    assert ring[index]["n"].tolist() == numbers


@pytest.mark.parametrize(
    ("index", "match"),
    [
        (5, "5 is out of range for 5"),
        ([0, -6], "-6 is out of range"),
        (2**70, "index"),
        ([True], "mask of shape"),
        ([0.5], "integers"),
        ("n", r"select\('n'\).*buffer\[rows\] = \{'n': values\}"),
        ((0, 1), "cannot index"),
        (None, "cannot index"),
    ],
)
def test_a_bad_index_is_refused(ring, index, match):
    with pytest.raises(IndexError, match=match):
        ring[index]


def test_in_is_refused(ring):
    with pytest.raises(TypeError, match=r"key in buffer\[:0\]"):
        assert "n" in ring
    assert "n" in ring[:0]


def test_a_seed_samples_the_same_rows_everywhere(ring):
    picks = torch.randint(5, (200,), generator=torch.Generator().manual_seed(1))
    assert whole_numbers(ring.sample(200, generator=torch.Generator().manual_seed(1))) == (picks + 4).tolist()
    assert ring.sample(0).batch_size == (0,)
    with pytest.raises(ValueError, match="negative"):
        ring.sample(-1)
    with pytest.raises(TypeError, match=r"torch\.Generator"):
        ring.sample(1, generator=np.random.default_rng(0))


def test_an_empty_buffer(place):
    buffer = kb.Buffer(3, **place())
    assert (len(buffer), list(buffer), buffer[:].batch_size, buffer.capacity) == (0, [], (0,), 3)
    with pytest.raises(IndexError, match="empty Buffer"):
        buffer.sample(1)
    with pytest.raises(IndexError, match="out of range"):
        buffer[0]
    with pytest.raises(IndexError, match="no rows to rewrite"):
        buffer[:] = {"x": [1, 2]}


def test_iteration_starts_when_the_iterator_is_made(ring):
    rows = iter(ring)
    ring.append(row(9))
    assert [int(values["n"]) for values in rows] == [5, 6, 7, 8]


def test_iteration_skips_only_the_rows_that_are_evicted_meanwhile(ring):
    rows = iter(ring)
    assert plain(next(rows)) == plain(row(4))
    ring.extend(map(row, range(9, 12)))
    assert [int(values["n"]) for values in rows] == [7, 8]


def test_a_buffer_extends_another_or_itself(ring):
    ring.extend(ring)
    assert whole_numbers(ring[:]) == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("within", [None, "episode", "task"])
@pytest.mark.parametrize("envs", [(), (2,)])
def test_windows_are_those_of_a_container(place, cramped, within, envs):
    episodes = torch.tensor([[0, 0, 0, 0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 2, 2, 2, 2, 3]]).T
    episodes = episodes if envs else episodes[:, 0]
    tasks = np.array(list("abcd"))[episodes].tolist()
    batch = BatchedDict(t=torch.rand(9, *envs), episode=episodes, task=tasks, batch_size=[9, *envs])
    buffer = kb.Buffer(6, **place())
    buffer.extend(batch)
    arguments = [[0, 2], [3, -1]], [-2, 0, 1, 3]
    steps, mask = buffer.select("t").windows(*arguments, within=within)
    expected, expected_mask = batch[3:].windows(*arguments, within=within)
    assert_same(steps, expected.select("t"))
    assert_same(mask, expected_mask)


def test_windows_refuse_a_ragged_label(ring):
    with pytest.raises(ValueError, match=r"'tokens'.*a tensor or a column"):
        ring.windows([0], range(2), within="tokens")


def test_a_selection_follows_its_buffer(ring):
    some = ring.select("text", ("next", "done"))
    ring.append(row(9))
    assert plain(some[-1]) == {"text": row(9)["text"], "next": {"done": False}}
    assert plain(some.select("next")[-1]) == plain(pickle.loads(pickle.dumps(some)).select("next")[-1])
    assert plain(some.select("next")[-1]) == {"next": {"done": False}}
    with pytest.raises(KeyError, match="'n'"):
        some.select("n")
    with pytest.raises(KeyError, match="'nope'"):
        ring.select("nope")
    with pytest.raises(ValueError, match="selection"):
        some.append(row(10))


def test_a_rewrite_takes_what_a_row_write_takes(ring):
    ring[0] = {"obs": [1, 2, 3]}
    ring[1:3] = BatchedDict(n=[-1, -2], obs=torch.ones(2, 3, requires_grad=True))
    ring[torch.arange(5) > 2] = {("next", "done"): True, "n": 0}
    batch = ring[:]
    assert batch["n"].tolist() == [4, -1, -2, 0, 0]
    assert batch["obs"].tolist() == [[1, 2, 3], [1, 1, 1], [1, 1, 1], [7, 7, 7], [8, 8, 8]]
    assert batch["next", "done"].tolist() == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("values", "error", "match"),
    [
        ({"n": 0, "text": "a"}, ValueError, "'text'.*only tensors"),
        ({"n": 0, "tokens": 0}, ValueError, "'tokens'.*only tensors"),
        ({"n": 0, "nope": 0}, KeyError, "'nope'"),
        ({"n": 0, "image": -1}, ValueError, "'image'.*cannot hold"),
        ({"n": [1, 2, 3]}, ValueError, "'n'"),
        (0, ValueError, "mapping"),
    ],
)
def test_a_bad_rewrite_changes_nothing(ring, values, error, match):
    with pytest.raises(error, match=match):
        ring[:2] = values
    assert whole_numbers(ring[:]) == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("use", [len, lambda b: b[0], lambda b: b.sample(1), lambda b: b.append(row(1)), pickle.dumps])
def test_a_closed_buffer_says_so(ring, use):
    with ring:
        batch = ring[:]
    ring.close()
    with pytest.raises(ValueError, match="closed"):
        use(ring)
    assert whole_numbers(batch) == [4, 5, 6, 7, 8] and repr(ring).startswith("Buffer(closed")


def test_a_loader_fetches_whole_batches(ring):
    batches = list(DataLoader(ring, batch_size=3))
    assert [whole_numbers(batch) for batch in batches] == [[4, 5, 6], [7, 8]]
    assert isinstance(batches[0]["tokens"], kb.Ragged)
    assert rows_of(next(iter(DataLoader(ring.select("n"), 2, collate_fn=kb.stack)))) == [{"n": 4}, {"n": 5}]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_see_the_rows_that_are_added_while_they_live(tmp_path, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip("this system lacks the start method")
    with new(path=tmp_path / "rows") as buffer:
        buffer.extend(map(row, range(3)))
        loader = DataLoader(buffer, 1000, num_workers=1, persistent_workers=True, multiprocessing_context=method)
        assert [whole_numbers(batch) for batch in loader] == [[0, 1, 2]]
        buffer.extend(map(row, range(3, 300)))
        assert [whole_numbers(batch) for batch in loader] == [list(range(300))]
        assert len(pickle.dumps(buffer)) < 500
