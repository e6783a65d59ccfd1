import functools
import random
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, Dataset, Subset, default_collate, random_split

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged


def table(numbers):
    """Row `n` can be told from every one of its leaves."""
    numbers = list(numbers)
    x = torch.tensor(numbers, dtype=torch.long)
    ragged = Ragged.from_lengths(x.repeat_interleave(x % 3), x % 3)
    return BatchedDict(x=x, id=np.array([f"s{n}" for n in numbers], object), child={"r": ragged}, source="k")


def numbers_in(batches):
    batches = list(batches)
    assert all(b == table(b["x"].tolist()) for b in batches)
    return [b["x"].tolist() for b in batches]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_rows_are_a_sequence_and_a_dataset():
    b = table(range(5))
    rows = b.rows()
    assert isinstance(rows, Sequence) and isinstance(rows, Dataset) and len(rows) == 5
    assert list(rows) == [b[n] for n in range(5)] == list(reversed(rows))[::-1]
    assert rows[-1] == rows[np.int64(4)] == rows[torch.tensor(4)] == b[4]
    assert [row["id"] for row in rows[1::2]] == ["s1", "s3"]
    assert b[2] in rows and rows.index(b[2]) == 2
    with pytest.raises(IndexError):
        rows[5]


def test_rows_are_views_along_the_first_dimension():
    b = BatchedDict(x=torch.zeros(2, 3), batch_size=[2, 3], names=["env", "time"])
    row = b.rows()[1]
    row.fill_(1)
    assert (row.names, b["x"].tolist()) == (["time"], [[0] * 3, [1] * 3])
    for batch in next(iter(DataLoader(b.rows(), batch_size=2))), next(b.batches(2)):
        assert batch == b and batch.names == b.names


def test_rows_without_tensors():
    assert [b["id"] for b in DataLoader(BatchedDict(id=list("abc")).rows(), batch_size=2)] == [["a", "b"], ["c"]]


@pytest.mark.parametrize("call", [lambda b: b.rows(), lambda b: b.batches(1)])
def test_no_batch_dimension_says_which_keys_disagree(call):
    with pytest.raises(IndexError, match=r"'a'.*'b'"):
        call(BatchedDict(a=torch.ones(2), b=torch.ones(3)))


def test_a_container_is_refused_as_a_dataset():
    with pytest.raises(TypeError, match=r"rows\(\)"):
        next(iter(DataLoader(table(range(9)), batch_size=2)))


@given(st.integers(0, 9), st.integers(1, 10), st.booleans(), st.booleans(), st.sampled_from([None, kb.collate]))
def test_a_loader_over_rows_draws_as_one_over_numbers(count, n, shuffle, drop_last, collate_fn):
    options = {"batch_size": n, "shuffle": shuffle and count > 0, "drop_last": drop_last}
    ours = DataLoader(table(range(count)).rows(), generator=seeded(1), collate_fn=collate_fn, **options)
    assert numbers_in(ours) == [b.tolist() for b in DataLoader(range(count), generator=seeded(1), **options)]


@pytest.mark.parametrize("collate_fn", [None, kb.collate])
def test_a_batch_is_fetched_in_one_indexing_operation(collate_fn):
    class Counting(BatchedDict):
        def __getitem__(self, index):
            seen.append(index)
            return super().__getitem__(index)

    seen = []
    loader = DataLoader(Counting(x=range(100)).rows(), batch_size=50, shuffle=True, collate_fn=collate_fn)
    assert len(list(loader)) == 2
    assert len([index for index in seen if not isinstance(index, str)]) <= 4


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_subsets_and_batch_samplers(convert):
    rows = table(range(6)).rows()
    assert numbers_in(DataLoader(Subset(rows, convert([5, 1, 1])), batch_size=2)) == [[5, 1], [1]]
    assert numbers_in(DataLoader(rows, batch_sampler=[convert([4, 0]), convert([-1])])) == [[4, 0], [5]]


def test_a_sampler_of_whole_batches():
    loader = DataLoader(table(range(3)).rows(), batch_size=None, sampler=BatchSampler(range(3), 2, False))
    assert numbers_in(loader) == [[0, 1], [2]]


def test_random_split_and_concatenation():
    parts = random_split(table(range(6)).rows(), [4, 2])
    assert [numbers_in(DataLoader(part, batch_size=6)) for part in parts] == [[part.indices] for part in parts]
    rows = table(range(3)).select("x", "id").rows()
    assert [b["id"] for b in DataLoader(rows + rows, batch_size=4)] == [["s0", "s1", "s2", "s0"], ["s1", "s2"]]


def test_another_collate_fn_sees_a_sequence_of_rows():
    def first_batch(collate_fn):
        return next(iter(DataLoader(table(range(5)).rows(), batch_size=3, collate_fn=collate_fn)))

    assert first_batch(lambda rows: (len(rows), rows[-1]["id"], [r["id"] for r in rows[:2]])) == (3, "s2", ["s0", "s1"])
    padded = first_batch(functools.partial(kb.collate, pad={("child", "r"): -1}))
    assert padded["child", "r"].tolist() == [[-1, -1], [1, -1], [2, 2]]


@given(st.integers(0, 9), st.integers(1, 10), st.booleans(), st.booleans())
def test_batches_cover_the_rows_once(count, n, shuffle, drop_last):
    found = numbers_in(table(range(count)).batches(n, shuffle, drop_last))
    expected = list(BatchSampler(range(count), n, drop_last))
    assert list(map(len, found)) == list(map(len, expected))
    seen = [number for batch in found for number in batch]
    assert len(set(seen)) == len(seen) and (shuffle or found == expected)


def test_shuffling_follows_the_generator_alone():
    b, state = table(range(30)), torch.get_rng_state()
    first, again, other = [numbers_in(b.batches(7, shuffle=True, generator=seeded(seed))) for seed in (1, 1, 2)]
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())
    assert numbers_in(b.batches(7, shuffle=True)) != numbers_in(b.batches(7, shuffle=True))


def test_drop_last_drops_other_rows_each_epoch():
    b = table(range(5))
    assert {n for _ in range(20) for batch in numbers_in(b.batches(3, True, True)) for n in batch} == set(range(5))


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_bad_size_is_refused_before_iteration(n, error):
    with pytest.raises(error):
        table(range(3)).batches(n)


def edited(samples):
    for sample in samples:
        sample["n"] = sample["n"] * 2
    return samples


def in_place(change):
    return lambda samples: (change(samples), samples)[1]


@pytest.mark.parametrize(
    "change",
    [
        in_place(lambda s: s.sort(key=lambda row: -row["n"])),
        in_place(random.Random(0).shuffle),
        in_place(lambda s: s.append(s[0])),
        in_place(lambda s: s.append({"n": 7, "id": "x"})),
        in_place(lambda s: s.pop(1)),
        in_place(lambda s: s.reverse()),
        in_place(lambda s: s[1].update(id="changed")),
        lambda s: s[1:] + s[:1],
        lambda s: [s[2]] + s * 2,
        edited,
    ],
)
def test_a_collate_fn_can_treat_its_rows_as_a_list(change):
    b = BatchedDict(n=[0, 1, 2], id=["a", "b", "c"])
    seen = []

    def collate(samples):
        assert samples == list(b.rows())
        samples = change(samples)
        seen.extend(BatchedDict(sample, []).tolist() for sample in samples)
        return kb.collate(samples)

    (batch,) = DataLoader(b.rows(), 3, collate_fn=collate)
    assert batch.tolist() == seen != b.tolist()


LEAVES = {
    "ids": lambda: Ragged([[1, 2, 3], [], [4], []]),
    "boxes": lambda: Ragged([torch.rand(n, 2) for n in (0, 2, 1, 0)]),
    "lines": lambda: Ragged([[[1], [2, 3]], [[4]], [[5, 6]], [[7]]]),
    "label": lambda: torch.arange(4),
    "vector": lambda: torch.rand(4, 3),
    "text": lambda: list("abcd"),
    "words": lambda: kb.Column([[1], [2, 3], [4], [5]]),
    "source": lambda: "web",
}


@settings(max_examples=400)
@given(st.lists(st.sampled_from(list(LEAVES)), min_size=1, max_size=4, unique=True), st.data())
def test_fetched_rows_collate_as_a_list_of_them_does(keys, data):
    leaves = {key: LEAVES[key]() for key in keys}
    is_nested = data.draw(st.booleans())
    b = BatchedDict({"in": leaves} if is_nested else leaves, [4])
    named = st.sampled_from([("in", key) for key in keys] + ["in"] if is_nested else keys)
    options = data.draw(
        st.fixed_dictionaries(
            {"pad": st.just(True) | st.dictionaries(named | st.just(...), st.sampled_from([0, 7, None]), min_size=1)},
            optional={
                "ragged": st.lists(named, max_size=2) | st.just([...]),
                "masks": st.dictionaries(named, st.just("mask"), max_size=1),
                "side": st.just("left"),
                "length": st.sampled_from([2, 4]),
                "multiple_of": st.just(4) | st.dictionaries(named, st.just(4), max_size=1),
            },
        )
    )
    assume(set(options.get("ragged", ())).isdisjoint([...] if options["pad"] is True else options["pad"]))
    rows = data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=3))

    def outcome(samples):
        try:
            return [(path, repr(leaf), getattr(leaf, "tolist", list)()) for path, leaf in collated(samples)]
        except (ValueError, KeyError):
            return "refused"

    def collated(samples):
        return kb.collate(samples, **options).flatten_keys().items()

    assert outcome(b.rows().__getitems__(rows)) == outcome([b[row] for row in rows])


def test_padding_fetched_rows_reads_them_once(monkeypatch):
    buffer = kb.Buffer()
    buffer.extend(BatchedDict({key: LEAVES[key]() for key in ("ids", "label", "vector", "text")}))
    reads, read = [], kb.Buffer.__getitem__
    monkeypatch.setattr(kb.Buffer, "__getitem__", lambda self, index: reads.append(index) or read(self, index))
    (batch,) = DataLoader(buffer, 4, collate_fn=lambda rows: kb.collate(rows, pad=True, masks={"ids": "mask"}))
    assert len(reads) == 1 and batch["mask"].sum(1).tolist() == [3, 0, 1, 0]


@pytest.mark.parametrize("edited", [[0], [1], [0, 1]])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("join", [kb.collate, default_collate])
def test_what_a_collate_fn_does_in_place_to_the_rows_of_a_buffer_lasts(edited, mode, join):
    buffer = kb.Buffer(dtypes={"notes": object})
    buffer.extend({"x": [1.0, 2.0], "r": Ragged([[1], [2, 3]]), "notes": [["a"], ["b"]], "unit": kb.Constant("m")})

    def collate(rows):
        for row in [rows[place] for place in edited]:
            row["x"] += 10
            row["r"] *= 0
            row["notes"].append("seen")
        return join(rows)

    with mode():
        (batch,) = DataLoader(buffer, 2, collate_fn=collate)
    expected = buffer[:].exclude("unit").tolist()
    for row in [expected[place] for place in edited]:
        row.update(x=row["x"] + 10, r=[0] * len(row["r"]), notes=[*row["notes"], "seen"])
    assert batch.exclude("unit").tolist() == expected and buffer[:]["x"].tolist() == [1, 2]
