"""A `Ragged` in a container. The oracle runs each operation on row numbers, and looks those up in nested lists."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

import keyedbatch as kb
from keyedbatch import BatchedDict, Ragged
from tests.ragged import reference as ref

ALL = slice(None)


class World:
    """Rows by number, and containers that hold them at the top and in a child."""

    def __init__(self, data, size):
        self.draw, self.size, self.rows = data.draw, size, []
        self.depth = data.draw(st.integers(1, 2))
        self.wide = data.draw(st.booleans())
        self.random = data.draw(st.randoms(use_true_random=True))

    def row(self, depth):
        if depth == 0:
            return [self.random.randint(1, 99) for _ in "ab"] if self.wide else self.random.randint(1, 99)
        return [self.row(depth - 1) for _ in range(self.random.randint(0, 3))]

    def new(self, size=None):
        size = self.size if size is None else size
        rows = [self.row(self.depth) for _ in range(math.prod(size))]
        numbers = torch.arange(len(rows)).view(size) + len(self.rows)
        self.rows += rows
        values = tensor(ref.flat(rows), dtype=torch.long)
        values = values.view(-1, 2) if self.wide else values
        lengths = [tensor(list(map(len, ref.flat(rows, n + 1))), dtype=torch.long) for n in range(self.depth)]

        def leaf():
            if size:
                return Ragged.from_lengths(values.clone(), lengths[0].view(size), *lengths[1:])
            return Ragged.from_lengths(values.clone(), *lengths)[0]

        return BatchedDict({"r": leaf(), "n": numbers.clone(), "child": {"r": leaf()}}, batch_size=size), numbers

    def check(self, b, numbers, fn=lambda number, row: row):
        expected = ref.deep_map(lambda number: fn(number, self.rows[number]), numbers.tolist())
        assert b.batch_size == numbers.shape
        for leaf in b["r"], b["child", "r"]:
            assert leaf.tolist() == expected
            if numbers.ndim == 0 and self.depth == 1:
                assert isinstance(leaf, torch.Tensor)
                continue
            depth = numbers.ndim + self.depth
            assert leaf.ndim == depth and leaf.batch_size[: numbers.ndim] == numbers.shape
            assert leaf.values.shape[1:] == (2,) * self.wide
            if numbers.numel():
                assert leaf.mask().tolist() == ref.mask(expected, ref.widths(expected, depth))

    def dim(self, extra=0):
        ndim = len(self.size) + extra
        return self.draw(st.integers(-ndim, ndim - 1))

    def index(self, unique=False):
        if self.size and self.draw(st.integers(0, 5)) == 0:
            return (torch.rand(self.size[: self.draw(st.integers(1, len(self.size)))]) < 0.5,)
        items, listed = [], False
        for n in self.size[: self.draw(st.integers(0, len(self.size)))]:
            ends = st.none() | st.integers(-n - 1, n + 1)
            options = [st.builds(slice, ends, ends, st.sampled_from([None, 2])), st.just(ALL)]
            if n:
                options.append(st.integers(-n, n - 1))
            if n and not listed:
                picks = st.lists(
                    st.integers(-n, n - 1), min_size=1, max_size=4, unique_by=(n.__rmod__ if unique else None)
                )
                options += [picks, picks.map(tensor)]
            items.append(self.draw(st.one_of(options)))
            listed = listed or not isinstance(items[-1], (int, slice))
        if self.draw(st.integers(0, 3)) == 0:
            items.insert(self.draw(st.integers(0, len(items))), None)
        return tuple(items)


@st.composite
def worlds(draw, min_rank=0, min_size=0):
    sizes = st.sampled_from([2, 3, 1, 2, 3, min_size])
    rank = draw(st.sampled_from(range(min_rank, 4)))
    torch.manual_seed(draw(st.integers(0, 99)))
    return World(draw(st.data()), tuple(draw(sizes) for _ in range(rank)))


def bare(index):
    return index[0] if len(index) == 1 else index or ...


@given(worlds())
def test_index(w):
    b, numbers = w.new()
    for _ in range(2):
        index = bare(w.index())
        if not numbers.ndim and w.depth == 1:
            return
        b, numbers = b[index], numbers[index]
        w.check(b, numbers)
        w.size = tuple(numbers.shape)


def stays_ragged(w):
    """At rank 0 a row with one level is a plain tensor, so give it another."""
    w.depth += not w.size and w.depth == 1
    return w


@given(worlds().map(stays_ragged), st.sampled_from(["container", "broadcast", "lists", "number"]))
def test_row_assignment(w, kind):
    b, numbers = w.new()
    index = bare(w.index(unique=True))
    size = tuple(numbers[index].shape)
    if kind == "number":
        chosen = set(numbers[index].flatten().tolist())
        b[index] = 7
        w.check(b, numbers, lambda n, row: ref.deep_map(lambda _: 7, row) if n in chosen else row)
        return
    rows, new = w.new(size[w.draw(st.integers(0, len(size))) :] if kind == "broadcast" else size)
    if kind == "lists" and new.numel():
        rows = {"r": rows["r"].tolist(), "n": new, "child": {"r": rows["r"].tolist()}}
    b[index], numbers[index] = rows, new
    w.check(b, numbers)
    assert_close(b["n"], numbers)


@given(worlds(1))
def test_cat(w):
    dim = w.dim() % len(w.size)
    lengths = w.draw(st.lists(st.integers(0, 3), min_size=1, max_size=3))
    parts, numbers = zip(*[w.new((*w.size[:dim], n, *w.size[dim + 1 :])) for n in lengths])
    w.check(torch.cat(parts, dim), torch.cat(numbers, dim))


@given(worlds().map(stays_ragged), st.integers(1, 3), st.booleans())
def test_stack(w, count, with_out):
    dim = w.dim(1)
    parts, numbers = zip(*[w.new() for _ in range(count)])
    expected = torch.stack(numbers, dim)
    out = w.new(tuple(expected.shape))[0] if with_out else None
    w.check(kb.stack(parts, dim, out=out), expected)


@given(worlds(1, 1), st.booleans())
def test_gather(w, inplace):
    (b, numbers), dim = w.new(), w.dim() % len(w.size)
    shape = [w.draw(st.integers(0, 4) if d == dim else st.integers(1, n)) for d, n in enumerate(w.size)]
    index = torch.randint(w.size[dim], shape)
    w.check(b.take_along_dim(index.flatten()), numbers.take_along_dim(index.flatten()))
    result = b.gather(dim, index, inplace=inplace)
    w.check(b if inplace else result, numbers.gather(dim, index))


@given(worlds(1, 1))
def test_scatter(w):
    (b, numbers), dim = w.new(), w.dim()
    index = torch.rand(w.size).argsort(dim).narrow(dim, 0, w.draw(st.integers(1, w.size[dim])))
    source, new = w.new(tuple(index.shape))
    w.check(b.scatter(dim, index, source), numbers.scatter(dim, index, new))
    chosen = numbers.gather(dim, index).flatten().tolist()
    w.check(b.scatter(dim, index, 0), numbers, lambda n, row: ref.deep_map(lambda x: x * (n not in chosen), row))
    w.check(b, numbers)


@given(worlds().map(stays_ragged))
def test_where_and_masks(w):
    (a, first), (b, second) = w.new(), w.new()
    mask = torch.rand(w.size[w.draw(st.integers(0, len(w.size))) :]) < 0.5
    w.check(torch.where(mask, a, b), torch.where(mask, first, second))
    w.check(a.masked_select(mask), first.masked_select(mask))
    chosen = first.masked_select(mask).tolist()
    for zeroed in a.masked_fill(mask, 0), torch.where(~mask, a, 0):
        w.check(zeroed, first, lambda n, row: ref.deep_map(lambda x: x * (n not in chosen), row))


@given(worlds(1))
def test_cutting(w):
    (b, numbers), dim = w.new(), w.dim()
    for cut in (
        lambda x: x.split(2, dim),
        lambda x: x.chunk(2, dim),
        lambda x: x.tensor_split([1, 1, 5], dim),
        lambda x: x.unbind(dim),
    ):
        for part, expected in zip(cut(b), cut(numbers), strict=True):
            w.check(part, expected)


MOVES = {
    "reshape": (0, lambda x, d: x.reshape(x.shape[::-1])),
    "view": (0, lambda x, d: x.view(1, x.numel())),
    "flatten": (0, lambda x, d: x.flatten()),
    "squeeze": (0, lambda x, d: x.squeeze()),
    "unsqueeze": (0, lambda x, d: x.unsqueeze(d)),
    "expand": (0, lambda x, d: x.expand(2, *x.shape)),
    "repeat": (0, lambda x, d: x.repeat(1, *[2] * x.ndim)),
    "unflatten": (1, lambda x, d: x.unflatten(d, (1, x.shape[d]))),
    "permute": (1, lambda x, d: x.permute(*reversed(range(x.ndim)))),
    "transpose": (1, lambda x, d: x.transpose(0, d)),
    "movedim": (1, lambda x, d: x.movedim(d, -1)),
    "repeat_interleave": (1, lambda x, d: x.repeat_interleave(torch.arange(x.shape[d]), d)),
    "flip": (1, lambda x, d: x.flip(d)),
    "roll": (1, lambda x, d: x.roll(1, d)),
    "roll-flat": (1, lambda x, d: x.roll(2)),
    "narrow": (1, lambda x, d: x.narrow(d, x.shape[d] // 2, x.shape[d] // 2)),
    "index_select": (1, lambda x, d: x.index_select(d, torch.arange(x.shape[d]).flip(0))),
}


@given(worlds().map(stays_ragged))
def test_shape_operations(w):
    b, numbers = w.new()
    dim = w.dim() if w.size else 0
    for min_rank, move in MOVES.values():
        if len(w.size) >= min_rank:
            w.check(move(b, dim), move(numbers, dim))


@given(worlds(1))
def test_fewer_batch_dimensions_and_back(w):
    b, numbers = w.new()
    fewer = b.with_batch_dims(w.draw(st.integers(1, len(w.size))))
    w.check(fewer.flip(0).with_batch_dims(len(w.size)), numbers.flip(0))
    parent = BatchedDict({"b": b}, batch_size=w.size[:1])
    w.check(torch.cat([parent, parent.flip(0)])["b"], torch.cat([numbers, numbers.flip(0)]))
    if w.size[0]:
        w.check(parent[-1]["b"], numbers[-1])
        parent[0], numbers[0] = parent[-1], numbers[-1].clone()
        w.check(parent["b"], numbers)


@given(worlds())
def test_maths_weighs_rows(w):
    b, numbers = w.new()

    def times(fn):
        return lambda n, row: ref.deep_map(lambda x: fn(n, x), row)

    w.check(b * numbers, numbers, times(lambda n, x: n * x))
    w.check(1 - (b + b).abs(), numbers, times(lambda n, x: 1 - 2 * x))
    w.check(torch.zeros_like(b), numbers, times(lambda n, x: 0))
    w.check(b > 50, numbers, times(lambda n, x: x > 50))
    b += numbers
    w.check(b, numbers, times(lambda n, x: n + x))


@given(worlds().map(stays_ragged), st.lists(st.integers(0, 2), min_size=1, max_size=3))
def test_new_zeros_has_empty_rows_to_fill(w, size):
    b, _ = w.new()
    buffer = b.new_zeros(size)
    w.rows.append([])
    numbers = torch.full(size, len(w.rows) - 1)
    w.check(buffer, numbers)
    if size[0]:
        buffer[-1], numbers[-1] = w.new(tuple(size[1:]))
        w.check(buffer, numbers)


@given(worlds())
def test_casts_and_copies(w):
    b, numbers = w.new()
    for result, dtype in (b.half(), torch.long), (b.to(torch.int16), torch.int16), ((b * 1.0).half(), torch.half):
        w.check(result, numbers)
        assert result["r"].dtype == dtype
    assert b.to("meta").device == b.to("meta")["r"].device == torch.device("meta")
    clone = b.clone()
    assert clone == b
    other, new = w.new()
    if w.size or w.depth > 1:
        w.check(clone.copy_(other), new)
    clone.zero_()
    w.check(b, numbers)


def pair():
    return BatchedDict(x=[1, 2], r=Ragged([[1], [2, 3]]))


def test_gradients_reach_the_values():
    b = BatchedDict(r=Ragged([[1.0], [2.0, 3.0], [4.0]])).requires_grad_()
    moved = torch.stack([b, b.flip(0)], 1)[:2].flatten() * tensor([1.0, 10, 100, 1000])
    moved["r"].pool("sum").sum().backward()
    assert b.grad["r"].tolist() == [[1], [1100, 1100], [10]]


@pytest.mark.parametrize("row", [[0.5], [[1]], "a", None, torch.ones(1, 2)])
def test_a_refused_row_changes_nothing(row):
    b = pair()
    with pytest.raises(ValueError, match="'r'"):
        b[0] = {"x": 9, "r": row}
    assert b == pair()


def test_a_row_refused_by_another_key_leaves_the_ragged_alone():
    b = pair().select("r", "x")
    with pytest.raises(ValueError, match="'x'"):
        b[0] = {"r": [7, 8, 9], "x": 0.5}
    assert b == pair()


@pytest.mark.parametrize(
    "view", [lambda b: b[0], lambda b: b.view(2), lambda b: b.unbind()[0], lambda b: b.detach()[0]]
)
def test_a_write_through_a_view_changes_the_length_of_a_row(view):
    b = torch.stack([pair()])
    view(b)[1] = {"x": 9, "r": [7]}
    assert b[0] == {"x": [1, 9], "r": Ragged([[1], [7]])}


def test_one_ragged_under_two_keys_cannot_take_different_rows():
    ragged = Ragged([[1], [2, 3]])
    b = BatchedDict(p=ragged, q=ragged)
    with pytest.raises(ValueError, match="clone"):
        b[0] = {"p": [7], "q": [8]}
    assert ragged.tolist() == [[1], [2, 3]]


@pytest.mark.parametrize(
    "call",
    [
        lambda b: b.__setitem__("r", Ragged([[1]])),
        lambda b: b + BatchedDict(x=[1, 2], r=Ragged([[1, 2], [3]])),
        lambda b: torch.cat([b, BatchedDict(x=[1], r=[[1]])]),
        lambda b: torch.cat([BatchedDict(x=[1], r=[[1]]), b]),
        lambda b: b.sum(0),
        lambda b: BatchedDict(r=b["r"], batch_size=[2, 2]),
        lambda b: b.apply(lambda leaf: leaf[:1] if isinstance(leaf, Ragged) else leaf),
    ],
)
def test_errors_name_the_key(call):
    with pytest.raises(ValueError, match="'r'"):
        call(pair())


def test_conversions():
    assert pair().tolist() == [{"x": 1, "r": [1]}, {"x": 2, "r": [2, 3]}]
    assert [row.tolist() for row in pair().numpy()["r"]] == [[1], [2, 3]]
    assert pair().sum()["r"] == 6
