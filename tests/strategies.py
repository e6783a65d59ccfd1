"""Random containers, and a plain model of them to compare results with.

The model never calls an operation of the package. What an operation does to rows is learnt from torch, by running it
on a tensor of row numbers whose shape is the batch size.
"""

import copy
import dataclasses
import math
import warnings

import pytest
import torch
from hypothesis import strategies as st

import keyedbatch as kb
from keyedbatch import BatchedDict

# `make test` runs the suite again in a process that has loaded the simulated device.
DEVICE = "sim" if hasattr(torch, "sim") else "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float32, torch.float64)
NUMERIC = (*FLOATS, torch.int64, torch.int32)
DTYPES = (*NUMERIC, torch.bfloat16, torch.uint8, torch.bool)
KINDS = ("tensor",) * 4 + ("child", "child", "column", "constant")
NO_COLUMNS = tuple(kind for kind in KINDS if kind != "column")
REFUSALS = (ValueError, IndexError, TypeError, RuntimeError)
LENGTHS = st.sampled_from([2, 3, 1, 2, 3, 4, 1, 0])


@dataclasses.dataclass
class Column:
    items: list  # One per row, flat.


@dataclasses.dataclass
class Uneven:
    """What a `Ragged` holds."""

    rows: list
    dtype: torch.dtype
    features: tuple
    names: list

    @classmethod
    def of(cls, ragged):
        return cls(ragged.tolist(), ragged.dtype, tuple(ragged.values.shape[1:]), ragged.names)


@dataclasses.dataclass
class Tree:
    """What a container should hold: tensors, trees, columns and constants. `names=None` leaves names unchecked."""

    size: tuple
    names: list | None
    entries: dict

    @property
    def ndim(self):
        return len(self.size)

    def rows(self, start=0):
        return torch.arange(start, start + math.prod(self.size), device=DEVICE).view(self.size)

    def leaves(self, path=()):
        for key, value in self.entries.items():
            if isinstance(value, Tree):
                yield from value.leaves((*path, key))
            else:
                yield (*path, key), value

    def tensors(self):
        return [leaf for _, leaf in self.leaves() if isinstance(leaf, torch.Tensor)]

    def build(self, reverse=False):
        """The container, around the same tensors. `reverse` turns the key order round at every level."""
        data = {}
        for key, value in reversed(self.entries.items()) if reverse else self.entries.items():
            if isinstance(value, Tree):
                value = value.build(reverse)
            elif isinstance(value, Column):
                value = kb.Column(nest(value.items, self.size)) if self.size else value.items[0]
            data[key] = value
        return BatchedDict(data, self.size, names=self.names)

    def map(self, fn, *others):
        """Run `fn` on each tensor, with the tensors of `others` at the same key."""
        entries = dict(self.entries)
        for key, value in entries.items():
            if isinstance(value, (Tree, torch.Tensor)):
                rest = [other.entries[key] for other in others]
                entries[key] = value.map(fn, *rest) if isinstance(value, Tree) else fn(value, *rest)
        return Tree(self.size, self.names, entries)


def nest(items, size):
    if not size:
        return items[0]
    step = math.prod(size[1:])
    return [nest(items[row * step : (row + 1) * step], size[1:]) for row in range(size[0])]


def unnest(column, size):
    if not size:
        return [column]
    assert type(column) is kb.Column and len(column) == size[0], f"column {column} does not fit {size}"
    return [item for row in column for item in unnest(row, size[1:])]


def sizes(min_dims=0, max_dims=3, lengths=LENGTHS):
    ranks = st.sampled_from([rank for rank in (1, 2, 3, 2, 0) if min_dims <= rank <= max_dims])
    return ranks.flatmap(lambda rank: st.tuples(*[lengths] * rank))


def values(shape, dtype, seed, layout="contiguous"):
    """Small values that every dtype holds exactly, and whose sums are exact."""
    generator = torch.Generator().manual_seed(seed)
    low, high = {torch.bool: (0, 2), torch.uint8: (0, 100)}.get(dtype, (-50, 50))
    stored = {"contiguous": shape, "transposed": shape[::-1], "strided": (*shape, 2)}[layout]
    tensor = torch.randint(low, high, stored, generator=generator).to(DEVICE, dtype)
    tensor = tensor / 4 if dtype.is_floating_point else tensor
    if layout == "transposed":
        return tensor.permute(tuple(reversed(range(len(shape)))))
    return tensor[..., 1] if layout == "strided" else tensor


_FEATURES = st.sampled_from([(), (2,), (), (3,), (1,), (2, 3), (3, 1), (0,)])
_EXTRA = st.sampled_from([(), (2,), (), (1,), (3, 2), (0,)])
_LAYOUTS = st.sampled_from(["contiguous", "transposed", "contiguous", "strided"])
_SEEDS = st.integers(0, 999)


def _draw_tree(draw, size, names, kinds, dtypes, grad, depth):
    entries = {}
    for key in "zaqb"[: draw(st.sampled_from([2, 1, 3, 0] if depth else [3, 2, 4, 1, 4, 3, 0]))]:
        kind = draw(st.sampled_from(kinds))
        if kind == "child" and depth < 2:
            extra = draw(_EXTRA) if len(size) < 4 else ()
            more = [f"extra{len(size) + dim}" if any(names) else None for dim in range(len(extra))]
            entries[key] = _draw_tree(draw, size + extra, names + more, kinds, dtypes, grad, depth + 1)
        elif kind == "column" and size:
            entries[key] = Column([f"{key}{row}" for row in range(math.prod(size))])
        elif kind in ("column", "constant"):
            entries[key] = draw(st.sampled_from(["text", None]))
        elif "tensor" in kinds:
            tensor = values(size + draw(_FEATURES), draw(st.sampled_from(dtypes)), draw(_SEEDS), draw(_LAYOUTS))
            entries[key] = tensor.detach().requires_grad_(grad and tensor.dtype in FLOATS)
    return Tree(size, names, entries)


@st.composite
def trees(draw, min_dims=0, max_dims=3, *, size=None, kinds=KINDS, dtypes=DTYPES, grad=True, lengths=LENGTHS):
    """Models of containers. One in eight holds no tensor at all."""
    size = draw(sizes(min_dims, max_dims, lengths)) if size is None else size
    named = draw(st.integers(0, 2 ** len(size) - 1))
    names = ["tuv"[dim] if named >> dim & 1 else None for dim in range(len(size))]
    if draw(st.sampled_from([False] * 7 + [True])):
        kinds = tuple(kind for kind in kinds if kind != "tensor") or kinds
    return _draw_tree(draw, size, names, kinds, dtypes, grad, 0)


def like(tree, seed, size=None, ndim=None):
    """A tree with the same keys, features and constants but other values, optionally in another batch size."""
    ndim = tree.ndim if ndim is None else ndim
    size = tree.size[:ndim] if size is None else tuple(size)
    full = size + tree.size[ndim:]
    entries = {}
    for number, (key, value) in enumerate(tree.entries.items()):
        if isinstance(value, Tree):
            value = like(value, seed + number, size, ndim)
        elif isinstance(value, Column):
            value = Column([f"{key}{row}/{seed}" for row in range(math.prod(full))])
        elif isinstance(value, torch.Tensor):
            new = values(size + value.shape[ndim:], value.dtype, 1000 + 7 * seed + number)
            value = new.requires_grad_(value.requires_grad)
        entries[key] = value
    return Tree(full, tree.names if len(size) == ndim else [None] * len(full), entries)


def dims(ndim):
    """Mostly dims of `ndim` dimensions, negative ones too, and sometimes one just out of range."""
    return st.sampled_from([*range(ndim), *range(-ndim, 0)] * 3 + [ndim, -ndim - 1])


@st.composite
def integers(draw, shape, low, high):
    """A tensor of integers from `low` to `high`, inclusive."""
    generator = torch.Generator().manual_seed(draw(_SEEDS))
    return torch.randint(low, max(low, high) + 1, tuple(shape), generator=generator).to(DEVICE)


def masks(shape):
    return integers(shape, 0, 1).map(torch.Tensor.bool)


def broadcastable(size):
    """Shapes that broadcast to `size`."""
    shapes = st.tuples(*[st.sampled_from([n, n, 1]) for n in size])
    return st.tuples(shapes, st.sampled_from([0, *range(len(size) + 1)])).map(lambda pair: pair[0][pair[1] :])


def take(sources, rows, names=None):
    """The tree that has these rows of `sources`, whose rows are numbered one tree after another."""
    sources = [sources] if isinstance(sources, Tree) else sources
    return _take(sources, [source.size for source in sources], rows, names)


def _take(sources, batches, rows, names):
    first, ndim = sources[0], len(batches[0])
    extra = first.size[ndim:]
    size, width = (*rows.shape, *extra), math.prod(extra)
    entries = {}
    for key, value in first.entries.items():
        group = [source.entries[key] for source in sources]
        if isinstance(value, Tree):
            value = _take(group, batches, rows, names)
        elif isinstance(value, torch.Tensor):
            flat = [t.reshape((math.prod(batch), *t.shape[len(batch) :])) for t, batch in zip(group, batches)]
            value = torch.cat(flat)[rows.reshape(-1)].reshape((*rows.shape, *value.shape[ndim:]))
        elif isinstance(value, Column):
            items = [item for column in group for item in column.items]
            value = Column([items[row * width + at] for row in rows.reshape(-1).tolist() for at in range(width)])
        entries[key] = value
    return Tree(size, None if names is None else [*names, *first.names[ndim:]], entries)


def check_invariant(batch, parent=()):
    size = tuple(batch.batch_size)
    assert type(batch.batch_size) is torch.Size and size[: len(parent)] == parent
    assert batch.batch_dims == len(batch.names) == len(size)
    for key, value in batch.items():
        assert isinstance(key, str)
        if isinstance(value, BatchedDict):
            check_invariant(value, size)
        elif isinstance(value, torch.Tensor):
            assert value.shape[: len(size)] == size
        elif isinstance(value, list):
            unnest(value, size)
        elif isinstance(value, kb.Ragged):
            assert value.batch_size[: len(size)] == size
            for level, below in zip(value.lengths, [*value.lengths[1:], value.values]):
                assert (level >= 0).all() and level.sum() == len(below)


def snapshot(batch):
    """A model of a container as it is now, which later writes do not reach."""
    entries, size = {}, tuple(batch.batch_size)
    for key, value in batch.items():
        if isinstance(value, BatchedDict):
            value = snapshot(value)
        elif isinstance(value, torch.Tensor):
            value = value.detach().clone()
        elif isinstance(value, list):
            value = Column(copy.deepcopy(unnest(value, size)))
        elif isinstance(value, kb.Ragged):
            value = Uneven.of(value)
        entries[key] = value
    return Tree(size, batch.names, entries)


def assert_matches(batch, tree, *, exact=True):
    """Compare batch sizes, names, key order, dtypes, devices and values. Return the pairs of tensors."""
    assert isinstance(batch, BatchedDict)
    assert (tuple(batch.batch_size), list(batch)) == (tuple(tree.size), list(tree.entries))
    assert batch.batch_dims == len(batch.names) == tree.ndim
    assert tree.names is None or batch.names == tree.names
    pairs = []
    for key, expected in tree.entries.items():
        found = batch[key]
        if isinstance(expected, Tree):
            pairs += assert_matches(found, expected, exact=exact)
        elif isinstance(expected, torch.Tensor):
            assert_same(found, expected, exact=exact)
            pairs.append((found, expected))
        elif isinstance(expected, Uneven):
            assert Uneven.of(found) == expected, key
        else:
            assert found == (nest(expected.items, tree.size) if isinstance(expected, Column) else expected), key
    return pairs


def assert_same(found, expected, *, exact=True):
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)
    if not torch.equal(found, expected):
        tolerance = 0 if exact else 1e-4
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_gradients(pairs, sources, *, exact=True):
    inputs = [tensor for source in sources for tensor in source.tensors() if tensor.requires_grad]
    assert [found.requires_grad for found, _ in pairs] == [expected.requires_grad for _, expected in pairs]
    pairs = [pair for pair in pairs if pair[1].requires_grad]
    if pairs:
        weights = [values(found.shape, found.dtype, seed).to(found.device) for seed, (found, _) in enumerate(pairs)]
        options = {"allow_unused": True, "materialize_grads": True, "retain_graph": True}
        found, expected = (torch.autograd.grad(side, inputs, weights, **options) for side in zip(*pairs))
        for a, b in zip(found, expected):
            assert_same(a, b, exact=exact)


def attempt(fn, *args):
    """What torch gives, or the error that it refuses with."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return fn(*args)
    except REFUSALS as error:
        return error


def check_rows(tree, operation, oracle=None, *, names=None, view=False, errors=(ValueError, IndexError)):
    """Check an operation that moves rows against the same operation, or `oracle`, on row numbers.

    `names` is a function that gives the result's names. With `view`, no tensor may be copied. Whether it is accepted
    or refused, the operand must stay as it was. Returns the result, or None after a refusal.
    """
    batch = tree.build()
    before = snapshot(batch)
    rows = attempt(oracle or operation, tree.rows())
    result = None
    if isinstance(rows, Exception):
        with pytest.raises(errors):
            operation(batch)
    else:
        result = operation(batch)
        assert isinstance(result, tuple) == isinstance(rows, tuple)
        pairs = []
        for part, numbers in zip(result, rows, strict=True) if isinstance(rows, tuple) else [(result, rows)]:
            found = assert_matches(part, take(tree, numbers, names and names()))
            for (tensor, _), source in zip(found, tree.tensors()):
                assert not view or tensor.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
            pairs += found
        assert_same_gradients(pairs, [tree])
    assert_matches(batch, before)
    return result


def calls(name, **arguments):
    """The ways to call an operation: as a method or a torch function, by position or with torch's argument names."""
    ways = [lambda x: getattr(x, name)(*arguments.values()), lambda x: getattr(x, name)(**arguments)]
    if hasattr(torch, name):
        function = getattr(torch, name)
        ways += [lambda x: function(x, *arguments.values()), lambda x: function(input=x, **arguments)]
    return st.sampled_from(ways)


def sample(**extra):
    """A small container with one of everything, in two named batch dimensions."""
    data = {
        "x": torch.arange(12.0).view(2, 3, 2),
        "id": [["a", "b", "c"], ["d", "e", "f"]],
        "next": {"n": torch.arange(6).view(2, 3)},
        "tag": "train",
    }
    return BatchedDict(data | extra, (2, 3), names=["time", "env"])


def assert_refused(batch, error, match, operation):
    """Check that `operation` raises and leaves `batch` as it was, down to the identity of its values."""
    before, held = snapshot(batch), list(batch.values())
    with pytest.raises(error, match=match):
        operation()
    assert_matches(batch, before)
    check_invariant(batch)
    assert all(a is b for a, b in zip(batch.values(), held))
