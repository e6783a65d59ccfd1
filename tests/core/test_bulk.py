"""Where torch takes all leaves at once, results and refusals are those of a call for each leaf."""

import operator

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from keyedbatch import BatchedDict, Ragged
from keyedbatch._pointwise import Pointwise
from tests.strategies import REFUSALS, assert_refused, assert_same, attempt, values

IN_PLACE = [name[:-1] for name in vars(Pointwise) if name[-1] == "_" != name[0]]
DTYPES = {
    "float32": [torch.float32],
    "floats": [torch.float64, torch.bfloat16, torch.float32],
    "mixed": [torch.float32, torch.int64, torch.uint8],
    "with bool": [torch.float32, torch.bool],
}
# None stands for another container.
CALLS = [
    ((), {}),
    ((2,), {}),
    ((-0.3,), {}),
    ((2**40 + 1,), {}),
    ((torch.tensor(3),), {}),
    ((torch.tensor(0.25, dtype=torch.float64),), {}),
    ((3,), {"alpha": 2}),
    ((2,), {"rounding_mode": "floor"}),
    ((-1, 1), {}),
    ((None,), {}),
    ((None,), {"alpha": 0.5}),
    ((None,), {"weight": 0.25}),
    ((None, 0.25), {}),
    ((None, torch.tensor(0.25)), {}),
    ((None, None), {}),
    ((None, None), {"value": 3}),
    ((None, None, 3), {}),
]


def wide(dtypes, seed):
    leaves = {f"k{i}": values((3, i % 3), dtypes[i % len(dtypes)], seed + i) for i in range(16)}
    return BatchedDict(leaves, id=["a", "b", "c"], next={"x": values((3,), dtypes[0], seed)})


def tensors(batch):
    return [leaf for _, leaf in batch.leaves() if isinstance(leaf, torch.Tensor)]


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize("name", IN_PLACE)
def test_many_leaves_give_what_each_gives_alone(name, dtypes, suffix):
    for arguments, options in CALLS:
        operands = [wide(DTYPES[dtypes], 20 * seed) if a is None else a for seed, a in enumerate([None, *arguments])]
        batch, before = operands[0], operands[0].clone()
        groups = zip(tensors(before.clone()), *[tensors(x) if isinstance(x, dict) else [x] * 17 for x in operands[1:]])
        call = lambda first, *rest: getattr(first, name + suffix)(*rest, **options)  # noqa: B023, E731
        expected = [attempt(call, *group) for group in groups]
        if name == "lerp":  # It spares integers.
            expected = [new if old.is_floating_point() else old for old, new in zip(tensors(before), expected)]
        result = attempt(call, *operands)
        if isinstance(result, REFUSALS):
            assert any(isinstance(leaf, Exception) for leaf in expected), (arguments, options, result)
            assert batch == before
            continue
        assert (result is batch) if suffix else (batch == before and result["id"] == batch["id"])
        assert suffix or not any(isinstance(leaf, Exception) for leaf in expected), (arguments, options)
        for found, leaf in zip(tensors(result), expected, strict=True):
            if not isinstance(leaf, Exception):
                assert_same(found, leaf, exact=found.is_cpu)


def test_features_of_other_ranks_still_broadcast_behind_the_batch():
    a = BatchedDict({f"k{i}": torch.zeros(2, 2) for i in range(16)})
    b = BatchedDict({f"k{i}": torch.tensor([1.0, 2.0]) for i in range(16)})
    assert (a + b)["k3"].tolist() == a.add_(b)["k3"].tolist() == [[1, 1], [2, 2]]


def test_each_leaf_keeps_a_graph_of_its_own():
    b = BatchedDict({f"k{i}": torch.full((2,), 3.0) for i in range(16)}).requires_grad_()
    for leaf in (b * b).values():
        leaf.sum().backward()
    assert b.grad.eq(6).all()


WRITES = {
    "row": lambda b, rows: b.__setitem__(0, rows[0]),
    "index": lambda b, rows: b.__setitem__(torch.tensor([1, 0]), rows),
    "copy": lambda b, rows: b.copy_(rows),
    "add": operator.iadd,
    "out": lambda b, rows: torch.cat([rows[:1], rows[1:]], out=b),
    "zero": lambda b, rows: b.zero_(),
}


def three(fill):
    return BatchedDict({key: torch.full((2, 2), fill) for key in "xyz"})


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda b: b["z"].requires_grad_(),
        lambda b: b["z"].set_(torch.zeros(2).expand(2, 2)),
        lambda b: b.update(z=torch.inference_mode()(torch.zeros)(2, 2)),
    ],
    ids=["grad", "expanded", "inference"],
)
def test_a_write_that_passed_before_is_checked_again(spoil, write):
    b = three(0.0)
    WRITES[write](b, three(1.0))
    spoil(b)
    assert_refused(b, ValueError, "'z'", lambda: WRITES[write](b, three(2.0)))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    ("mode", "spoil"), [(torch.no_grad, BatchedDict.requires_grad_), (torch.inference_mode, BatchedDict.clone)]
)
def test_a_write_that_passed_in_another_mode_is_checked_again(mode, spoil, write):
    rows = three(2.0)
    with mode():
        b = spoil(three(0.0))
        WRITES[write](b, rows)
    assert_refused(b, ValueError, "'x'", lambda: WRITES[write](b, rows))


@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_a_write(write):
    b, weight = three(1.0), torch.ones((), requires_grad=True)
    loss = (b["z"] * weight).sum()
    WRITES[write](b, three(2.0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("write", ["row", "index", "copy", "add", "out"])
def test_forward_gradients_cross_a_write(write):
    with forward_ad.dual_level():
        b = three(0.0)
        WRITES[write](b, three(1.0).apply(lambda t: forward_ad.make_dual(t, t * 5)))
        assert [forward_ad.unpack_dual(leaf).tangent[0].tolist() for leaf in b.values()] == [[5, 5]] * 3


def test_a_scalar_that_is_an_element_is_read_first():
    b = three(2.0)
    b /= b["x"][0, 0]
    assert b.eq(1).all()


@pytest.mark.parametrize("index", [torch.tensor([1]).as_subclass(type("Index", (torch.Tensor,), {})), (1, True)])
def test_an_index_that_copies_still_writes(index):
    b = three(0.0)
    b[index] = three(1.0)[:1]
    assert b[0].eq(0).all() and b[1].eq(1).all()


def test_the_batch_size_follows_leaves_that_all_grow():
    b = BatchedDict(x=torch.zeros(2), next={"y": torch.zeros(2)})
    assert b.batch_size == b["next"].batch_size == (2,)
    for leaf in tensors(b):
        leaf.resize_(5)
    assert b.batch_size == b["next"].batch_size == (5,)


def test_children_do_not_broadcast_in_their_own_batch_dimensions():
    a, b = (wide([torch.float32], 0) | {"c": BatchedDict(x=torch.ones(3, n), batch_dims=2)} for n in (2, 1))
    with pytest.raises(ValueError, match=r"'c'.*differ"):
        a + b
    assert (a[:1].clone() + a)["id"] == ["a"] * 3


@pytest.mark.parametrize("window", [lambda t: t.unfold(0, 3, 1), lambda t: t.as_strided((2, 2), (2, 2))])
def test_an_element_that_windows_share_changes_once(window):
    b = BatchedDict({key: window(torch.full((5,), 8.0)) for key in "xyz"})
    b -= 1
    assert b.eq(7).all()


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("lazy", [lambda z: z.conj(), lambda z: z.conj().imag])
def test_lazy_conjugates_take_writes(lazy, write):
    def made(resolve):
        leaves = {key: resolve(lazy(torch.full((2, 2), 1 + 2j))) for key in "xyz"}
        return BatchedDict(leaves, id=["a", "b"])

    expected, b = made(lambda t: t.resolve_conj().resolve_neg()), made(lambda t: t)
    rows = expected.flip(0) * 3
    WRITES[write](expected, rows)
    WRITES[write](b, rows)
    assert b == expected


@pytest.mark.parametrize(
    "write", [lambda b: b.add_(1), lambda b: b.__setitem__(0, b[1]), lambda b: b.__setitem__(slice(1, None), 0)]
)
def test_writes_trace_with_symbolic_sizes(write):
    def fn(x):
        b = BatchedDict(x=x.clone(), y=x * 2, z=x * 3)
        write(b)
        return b["z"]

    assert make_fx(fn, tracing_mode="symbolic")(torch.ones(3))(torch.arange(5.0)).equal(fn(torch.arange(5.0)))


def test_a_trace_does_not_bake_in_lengths():
    graph = make_fx(lambda r: BatchedDict(r=r).flip(0)["r"].values)(Ragged([[0.0], [1.0, 2.0]]))
    assert graph(Ragged([[0.0, 1.0], [2.0]])).tolist() == [2, 0, 1]


@pytest.mark.parametrize("rows", [7, {"at": torch.tensor([7]), "x": torch.tensor([7.0])}])
@pytest.mark.parametrize("index", [lambda at: slice(at[0], at[1]), lambda at: (slice(at[1]),)])
def test_bounds_that_are_elements_are_read_first(index, rows):
    b = BatchedDict(at=torch.arange(3), x=torch.zeros(3))
    b[index(b["at"])] = rows
    assert b == {"at": [7, 1, 2], "x": [7.0, 0.0, 0.0]}


@pytest.mark.parametrize("index", [slice(None), [0, 1]])
def test_a_row_write_keeps_the_features_of_a_ragged(index):
    b = BatchedDict(x=[0, 1], r=Ragged([[1.0, 2.0], [3.0]]))
    with pytest.raises(ValueError, match=r"'r'.*features"):
        b[index] = BatchedDict(x=[2, 3], r=Ragged([torch.ones(1, 5), torch.ones(2, 5)]))
    assert b == {"x": [0, 1], "r": Ragged([[1.0, 2.0], [3.0]])}


def test_a_view_of_all_rows_is_still_a_view():
    b = BatchedDict(r=Ragged([[1.0, 2.0]]))
    b[:1].requires_grad_()
    b["r"][0].unsqueeze_(0)
    assert b.mul_(2)["r"].tolist() == [[2, 4]]


def test_a_jagged_leaf_takes_fills():
    b = BatchedDict(j=torch.nested.nested_tensor([torch.ones(2), torch.ones(1)], layout=torch.jagged))
    assert b.fill_(2.0)["j"].values.tolist() == [2, 2, 2]


@pytest.mark.parametrize("scalar", [torch.tensor(1j), torch.tensor(True)])
def test_a_scalar_that_does_not_fit_is_refused_by_key(scalar):
    b = three(1.0)
    assert_refused(b, (ValueError, NotImplementedError), "'x'", lambda: b.sub_(scalar))


def test_out_refuses_children_whose_names_disagree():
    parts = [BatchedDict(c=BatchedDict(x=torch.ones(1, 2), batch_dims=2, names=[None, name])) for name in "ab"]
    out = torch.cat([parts[0]] * 2)
    assert_refused(out, ValueError, "names", lambda: torch.cat(parts, out=out))
