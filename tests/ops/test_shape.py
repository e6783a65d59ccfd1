import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keyedbatch import BatchedDict
from tests.strategies import DEVICE, assert_matches, calls, check_rows, dims, sample, snapshot, trees


def dim_lists(ndim):
    return st.one_of(st.lists(dims(ndim), min_size=1, max_size=3), st.permutations(range(ndim))).map(tuple)


@st.composite
def shapes_holding(draw, rows):
    """Mostly shapes with this many rows, some with a -1, and a few that are wrong."""
    shape = []
    for _ in range(draw(st.integers(0, 2))):
        shape.append(draw(st.sampled_from([n for n in range(1, 7) if rows % n == 0])))
        rows //= shape[-1]
    shape = list(draw(st.permutations([*shape, rows])))
    for value in draw(st.sampled_from([(), (), (), (-1,), (-1,), (-1,), (-1, -1), (5,), (-2,), (0,)])):
        shape[draw(st.integers(0, len(shape) - 1))] = value
    return () if shape == [1] and draw(st.booleans()) else tuple(shape)


@given(trees(), st.data())
def test_reshape(tree, data):
    shape = data.draw(shapes_holding(math.prod(tree.size)))
    check_rows(tree, data.draw(calls("reshape", shape=shape)), errors=ValueError)


@given(trees(), st.data())
def test_view(tree, data):
    shape = data.draw(shapes_holding(math.prod(tree.size)))
    check_rows(tree.map(torch.Tensor.contiguous).map(leaf), data.draw(calls("view", size=shape)), view=True)


def leaf(tensor):
    return tensor.detach().requires_grad_(tensor.requires_grad)


def test_view_refuses_to_copy_and_names_the_leaf():
    b = sample(bad={"t": torch.ones(3, 2).T})
    with pytest.raises(ValueError, match=r"\('bad', 't'\).*reshape"):
        b.view(6)
    assert b.reshape(6).batch_size == (6,)


@given(trees(1), st.data())
def test_flatten(tree, data):
    start, end = data.draw(dims(tree.ndim)), data.draw(dims(tree.ndim))

    def names():
        first, last = start % tree.ndim, end % tree.ndim
        return tree.names if first == last else [*tree.names[:first], None, *tree.names[last + 1 :]]

    check_rows(tree, data.draw(calls("flatten", start_dim=start, end_dim=end)), names=names, errors=IndexError)


@given(trees())
def test_flatten_squeeze_and_numel_without_arguments(tree):
    check_rows(tree, torch.flatten)
    check_rows(tree, torch.squeeze, names=lambda: [x for x, n in zip(tree.names, tree.size) if n != 1], view=True)
    assert tree.build().numel() == torch.numel(tree.build()) == math.prod(tree.size)


@given(trees(1), st.data())
def test_unflatten(tree, data):
    dim = data.draw(dims(tree.ndim))
    at = dim % tree.ndim
    sizes = data.draw(shapes_holding(tree.size[at]))
    names = tree.names if len(sizes) == 1 else [*tree.names[:at], *[None] * len(sizes), *tree.names[at + 1 :]]
    ways = [lambda x: x.unflatten(dim=dim, sizes=sizes), lambda x: torch.unflatten(input=x, dim=dim, sizes=sizes)]
    check_rows(tree, data.draw(st.sampled_from(ways)), names=lambda: names, view=True)


@given(trees(1, lengths=st.sampled_from([1, 2, 1, 0])), st.data())
def test_squeeze(tree, data):
    dim = data.draw(dims(tree.ndim) | dim_lists(tree.ndim))
    chosen = [d % tree.ndim for d in (dim if isinstance(dim, tuple) else [dim])]
    names = [name for d, name in enumerate(tree.names) if d not in chosen or tree.size[d] != 1]
    check_rows(tree, data.draw(calls("squeeze", dim=dim)), names=lambda: names, view=True, errors=IndexError)


@given(trees(), st.data())
def test_unsqueeze(tree, data):
    dim = data.draw(dims(tree.ndim + 1))
    names = list(tree.names)
    names.insert(dim % (tree.ndim + 1), None)
    check_rows(tree, data.draw(calls("unsqueeze", dim=dim)), names=lambda: names, view=True, errors=IndexError)


def rearranged_names(tree, operation):
    """Dimensions of distinct sizes show where each one goes."""
    return lambda: [tree.names[n - 2] for n in operation(torch.empty(tuple(range(2, 2 + tree.ndim)))).shape]


@given(trees(), st.data())
def test_permute(tree, data):
    operation = data.draw(calls("permute", dims=data.draw(dim_lists(tree.ndim))))
    check_rows(tree, operation, names=rearranged_names(tree, operation), view=True)


@given(trees(1), st.sampled_from(["transpose", "swapdims", "swapaxes"]), st.data())
def test_transpose(tree, name, data):
    a, b = data.draw(dims(tree.ndim)), data.draw(dims(tree.ndim))
    operation = data.draw(calls("transpose", dim0=a, dim1=b) | st.just(lambda x: getattr(torch, name)(x, a, b)))
    check_rows(tree, operation, names=rearranged_names(tree, operation), view=True, errors=IndexError)


@given(trees(1), st.data())
def test_movedim(tree, data):
    orders, count = st.permutations(range(-tree.ndim, 0)), data.draw(st.integers(1, tree.ndim))
    kind = data.draw(st.sampled_from([dims(tree.ndim), orders.map(lambda o: o[:count]), dim_lists(tree.ndim)]))
    operation = data.draw(calls("movedim", source=data.draw(kind), destination=data.draw(kind)))
    check_rows(tree, operation, names=rearranged_names(tree, operation), view=True)


@pytest.mark.parametrize("destination", list(itertools.permutations(range(3), 2)))
def test_movedim_of_several_dims(destination):
    x = torch.arange(24).view(2, 3, 4)
    assert torch.equal(BatchedDict(x=x, batch_dims=3).movedim((0, 2), destination)["x"], x.movedim((0, 2), destination))


@given(trees(lengths=st.sampled_from([1, 2, 1, 3, 0])), st.data())
def test_expand(tree, data):
    new = data.draw(st.sampled_from([(), (2,), (), (0,), (1, 2)]))
    size = new + tuple(data.draw(st.sampled_from([n, -1, n, 3, 0])) for n in tree.size)
    operation = data.draw(calls("expand", size=size) | st.just(lambda x: torch.broadcast_to(x, size)))
    check_rows(tree, operation, names=lambda: [None] * len(new) + tree.names, view=True, errors=ValueError)


@pytest.mark.parametrize("size", [(3,), (-1, 2, 3), (2, -2), (4, 3)])
def test_expand_refuses(size):
    with pytest.raises(ValueError, match=r"\(2, 3\) cannot expand"):
        sample().expand(size)


@given(trees(), st.data())
def test_repeat(tree, data):
    count = max(tree.ndim + data.draw(st.sampled_from([0, 0, 1, 0, -1])), 0)
    repeats = data.draw(st.tuples(*[st.sampled_from([2, 1, 2, 1, 0])] * count))
    names = [None] * (count - tree.ndim) + tree.names
    check_rows(tree, data.draw(calls("repeat", repeats=repeats)), names=lambda: names, errors=ValueError)


@given(trees(1), st.data())
def test_repeat_interleave(tree, data):
    dim = data.draw(st.none() | dims(tree.ndim))
    rows = math.prod(tree.size) if dim is None else tree.size[dim % tree.ndim]
    counts = st.sampled_from([rows, rows, 1]).flatmap(lambda n: st.lists(st.integers(0, 2), min_size=n, max_size=n))
    repeats = data.draw(st.integers(0, 3) | counts.map(lambda c: torch.tensor(c, dtype=torch.long, device=DEVICE)))
    operation = data.draw(calls("repeat_interleave", repeats=repeats, dim=dim))
    check_rows(tree, operation, names=None if dim is None else lambda: tree.names)


@given(trees(1), st.data())
def test_flip(tree, data):
    operation = data.draw(calls("flip", dims=data.draw(dim_lists(tree.ndim))))
    check_rows(tree, operation, names=lambda: tree.names, errors=IndexError)


@given(trees(), st.data())
def test_roll(tree, data):
    shift, valid = st.integers(-5, 5), st.integers(-tree.ndim, tree.ndim - 1) if tree.ndim else st.nothing()
    arguments = data.draw(
        st.fixed_dictionaries({"shifts": shift})
        | st.fixed_dictionaries({"shifts": shift, "dims": valid})
        | st.fixed_dictionaries({"shifts": st.tuples(shift, shift), "dims": st.tuples(valid, valid)})
    )
    check_rows(tree, data.draw(calls("roll", **dict(sorted(arguments.items())[::-1]))), names=lambda: tree.names)


@pytest.mark.parametrize(
    ("operation", "error"),
    [
        (lambda b: b.roll(1, 2), IndexError),
        (lambda b: b.roll((1, 1), 0), ValueError),
        (lambda b: b.repeat(1, -1), ValueError),
        (lambda b: b.repeat_interleave(-1, 0), ValueError),
        (lambda b: b.repeat_interleave(torch.tensor([1, -1]), 0), ValueError),
        (lambda b: b.repeat_interleave(torch.tensor([1, 1, 1]), 0), ValueError),
        (lambda b: b.repeat_interleave(2, 0, output_size=5), ValueError),
        (lambda b: b.reshape(12), ValueError),
        (lambda b: b.reshape(2.0, 3), TypeError),
        (lambda b: b.flip("batch"), IndexError),
    ],
)
def test_refusals(operation, error):
    with pytest.raises(error):
        operation(sample())


@pytest.mark.parametrize(
    "operation",
    [
        lambda b, time, env: b.flatten(time, env),
        lambda b, time, env: b.unflatten(env, (3, 1)),
        lambda b, time, env: b[:1].squeeze(time),
        lambda b, time, env: b.unsqueeze(env),
        lambda b, time, env: b.permute(env, time),
        lambda b, time, env: b.transpose(time, env),
        lambda b, time, env: b.movedim(env, time),
        lambda b, time, env: b.repeat_interleave(2, env),
        lambda b, time, env: b.flip(env),
        lambda b, time, env: b.roll((1, 2), (time, env)),
        lambda b, time, env: b.index_select(env, torch.tensor([2])),
        lambda b, time, env: b.narrow(env, 1, 2),
        lambda b, time, env: b.gather(env, torch.tensor([[2], [0]])),
        lambda b, time, env: b.take_along_dim(torch.tensor([[2]]), env),
        lambda b, time, env: b.scatter(env, torch.tensor([[2], [0]]), 7),
        lambda b, time, env: b.split(2, env)[1],
        lambda b, time, env: b.chunk(2, env)[1],
        lambda b, time, env: b.tensor_split(2, env)[1],
        lambda b, time, env: b.unbind(env)[1],
        lambda b, time, env: b.exclude("id").sum((env, time), keepdim=True),
        lambda b, time, env: b.new_zeros(b.size(env)),
    ],
)
def test_a_name_is_accepted_wherever_a_dim_is(operation):
    assert_matches(operation(sample(), "time", "env"), snapshot(operation(sample(), 0, 1)))


@pytest.mark.parametrize(
    ("shape", "names"),
    [((2, 3), ["time", "env"]), ((6,), [None]), ((3, 2), [None, None]), ((2, 1, 3), ["time", None, "env"])],
)
def test_reshape_keeps_the_names_of_dimensions_that_stay_whole(shape, names):
    result = sample().reshape(*shape)
    assert result.names == result["next"].names == names


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda b: b.gather(0, torch.tensor([2, 0, 0])), ["c", "a", "a"]),
        (lambda b: b.flip(0), ["c", "b", "a"]),
        (lambda b: b.roll(1, 0), ["c", "a", "b"]),
        (lambda b: b.reshape(3, 1), [["a"], ["b"], ["c"]]),
        (lambda b: b.to(torch.float64), ["a", "b", "c"]),
    ],
)
def test_strings_follow_their_rows(operation, expected):
    assert operation(BatchedDict(x=torch.arange(3.0), id=["a", "b", "c"]))["id"] == expected


def test_items_that_are_lists_stay_whole():
    b = BatchedDict(x=[1, 2], words=[["a"], ["b", "c"]])
    assert b.flip(0)["words"] == [["b", "c"], ["a"]]
    assert b[1].expand(2)["words"] == torch.stack([b[1], b[1]])["words"] == [["b", "c"]] * 2
