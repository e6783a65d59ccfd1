"""Writes where memory is shared in ways that are easy to miss, and dtypes that torch's kernels lack."""

import copy

import numpy as np
import pytest
import torch

import keyedbatch as kb
from keyedbatch import BatchedDict
from tests.strategies import assert_refused


def test_arrays_that_overlap_are_read_before_they_are_written():
    a, c = np.arange(6.0), np.ones(6)
    BatchedDict(a=a)[1:] = {"a": a[:-1]}
    assert a.tolist() == [0, 0, 1, 2, 3, 4]
    BatchedDict(a=a, c=c).copy_({"a": c, "c": a})
    assert (a.tolist(), c.tolist()) == ([1] * 6, [0, 0, 1, 2, 3, 4])
    BatchedDict(now=a[:-1], after=a[1:]).mul_(2)
    assert a.tolist() == [2] * 6


ZEROINGS = [lambda b: b.zero_(), lambda b: b.mul_(0), lambda b: b.copy_(b * 0)]


@pytest.mark.parametrize("write", ZEROINGS)
@pytest.mark.parametrize("view", [lambda b: b[1], lambda b: b[1, 0], lambda b: b.view(4)[1:], lambda b: b[:, 0]])
def test_a_write_through_a_view_reaches_a_ragged(view, write):
    b = BatchedDict(x=torch.ones(2, 2), r=kb.Ragged([[[1.0], [1.0, 1.0]], [[1.0], [1.0]]]), batch_dims=2)
    expected = torch.ones(2, 2)
    view(expected).zero_()
    write(view(b))
    assert b["x"].equal(expected) and b["r"].pool("max").equal(expected)


@pytest.mark.parametrize("write", ZEROINGS)
@pytest.mark.parametrize(
    "further", [lambda v: v[:1], lambda v: v[0], lambda v: v[0][None], lambda v: v.unbind()[0], lambda v: v.detach()[0]]
)
def test_a_write_through_a_view_of_a_view_reaches_a_ragged(further, write):
    b = BatchedDict(x=torch.ones(4), r=kb.Ragged([[1.0, 1.0], [1.0], [1.0], [1.0]]))
    assert not further(b[[0, 2]]).zero_().any() and not write(further(b[::2]).clone()).any() and b.all()
    write(further(b[::2]))
    assert b == {"x": [0, 1, 1, 1], "r": kb.Ragged([[0.0, 0.0], [1.0], [1.0], [1.0]])}


def test_key_operations_keep_rows_whole():
    b = BatchedDict(x=[0, 0], m={"id": ["a", "b"]})
    b[:1].flatten_keys()[0] = {"x": 8, "m.id": "y"}
    b.rename(("m", "id"), "id")[1] = {"x": 9, "m": {}, "id": "z"}
    assert b == {"x": [8, 9], "m": {"id": ["y", "z"]}}


def test_a_ragged_cannot_be_added_into_a_tensor():
    b = BatchedDict(y=torch.zeros(2), x=torch.zeros(2))
    with pytest.raises(ValueError, match=r"'x'.*Ragged"):
        b += BatchedDict(y=torch.ones(2), x=kb.Ragged([[1.0, 2.0], [3.0]]))
    assert not b.any()


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.float8_e8m0fnu])
def test_rows_of_any_dtype_move(dtype):
    b, index = BatchedDict(x=torch.tensor([1, 2, 4]).to(dtype)), torch.tensor([2, 0])
    for result in b[index], b.gather(0, index), b.flip(0)[::2], b.clone().gather(0, index, inplace=True):
        assert (result["x"].dtype, result["x"].tolist()) == (dtype, [4, 1])
    b[index] = 8
    assert b["x"].tolist() == [8, 2, 8]


def test_a_source_without_values_changes_nothing():
    b = BatchedDict(a=torch.zeros(2), x=torch.zeros(2))
    with pytest.raises(NotImplementedError, match="'x'"):
        b.copy_({"a": torch.ones(2), "x": torch.ones(2, device="meta")})
    assert not b.any()


def test_fills_take_huge_integers_and_keep_gradients():
    b, value = BatchedDict(x=torch.zeros(2, 3)), torch.ones((), requires_grad=True)
    b[0], b[1] = 10**20, value
    b.sum(reduce=True).backward()
    assert b["x"][0, 0] == 1e20 and value.grad == 3


def test_reflected_operators_on_two_containers():
    assert BatchedDict(x=[1.0]).__rsub__(BatchedDict(x=[10.0])) == {"x": [9.0]}


def test_lists_and_arrays_follow_the_container_to_its_device():
    b = BatchedDict(x=torch.ones(2), device="meta")
    results = [b.masked_fill([True, False], 0), b.where([True, False], b), b.scatter(0, [1], 0), b * np.ones(2)]
    assert [result.device.type for result in results] == ["meta"] * 4


def test_deepcopy_keeps_a_childs_identity():
    b = BatchedDict(n={"x": [1]})
    parent, child = copy.deepcopy((b, b["n"]))
    assert parent["n"] is child is not b["n"]


@pytest.mark.parametrize("index", [(), 0, slice(None), [1, 0], None], ids=str)
def test_views_of_one_tensor_take_values_that_require_grad(index):
    base, weight = torch.zeros(2, 2), torch.tensor(3.0, requires_grad=True)
    b, rows = BatchedDict(x=base[:, 0], y=base[:, 1]), BatchedDict(x=[1.0, 1.0], y=[2.0, 2.0]) * weight
    b.add_(rows) if index is None else b.__setitem__(index, rows[index])
    base[0].sum().backward()
    assert base[0].tolist() == [3, 6] and weight.grad == 3


def test_rows_without_values_cannot_change_the_features_of_a_ragged():
    b = BatchedDict(r=kb.Ragged([[1.0], [2.0]]))
    with pytest.raises(ValueError, match=r"'r'.*features"):
        b[:] = {"r": kb.Ragged.from_lengths(torch.zeros(0, 4), [0, 0])}
    assert b["r"].tolist() == [[1], [2]]


class Tagged(torch.Tensor):
    """As torchvision's tensors do, it keeps its class and attributes through a few of its own methods only."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if func in (torch.Tensor.clone, torch.Tensor.to, torch.Tensor.detach) and result is not args[0]:
            result = result.as_subclass(cls)
            result.tag = args[0].tag
        return result


@pytest.mark.parametrize("others", [0, 20])
@pytest.mark.parametrize(
    "call",
    [torch.clone, torch.detach, BatchedDict.double, lambda b: b.to(torch.float64), lambda b: b.to("cpu", copy=True)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_subclass_keeps_its_class_and_attributes(dtype, call, others):
    leaf = torch.ones(2, dtype=dtype).as_subclass(Tagged)
    leaf.tag = "xyxy"
    result = call(BatchedDict({f"k{i}": torch.ones(2) for i in range(others + 1)}, boxes=leaf))["boxes"]
    assert (type(result), result.tag) == (Tagged, "xyxy")


def test_stacking_into_a_strided_row_writes_it():
    buffer = BatchedDict(x=torch.zeros(4, 5), batch_dims=2)
    torch.stack([BatchedDict(x=torch.ones(3))], 1, out=buffer.transpose(0, 1)[:3, :1])
    assert buffer["x"][0].tolist() == [1, 1, 1, 0, 0] and buffer["x"].sum() == 3


def allocated_by(write):
    with torch.profiler.profile(profile_memory=True) as profile:
        write()
    return max(event.cpu_memory_usage for event in profile.events())


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda a, b: a.copy_(b), 2),
        (lambda a, b: a.add_(b), 3),
        (lambda a, b: a.mul_(b["x"][:, 0]), 2),
        (lambda a, b: a.__setitem__(slice(None), b), 2),
        (lambda a, b: a.copy_(b.apply(lambda t: t.view(torch.int32))), 2**30),
        (lambda a, b: torch.cat([b[:5], b[5:]], out=a), 2),
        (lambda a, b: torch.stack([b[:2048], b[2048:]], out=a.view(2, -1)), 2),
    ],
)
def test_work_on_mapped_files_copies_neither(write, expected, tmp_path):
    a, b = (kb.create(tmp_path / name, {"x": torch.zeros(1024)}, [4096]).fill_(n) for n, name in enumerate("ab", 1))
    assert allocated_by(lambda: write(a, b)) <= a.nbytes // 4
    assert kb.load(tmp_path / "a").eq(expected).all()


@pytest.mark.parametrize("width", [4, 1 << 19], ids=["small", "large"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_joining_into_out_gives_what_joining_gives(join, dim, width):
    parts = [
        BatchedDict(x=torch.rand(1, 2, width), id=[[f"{n}a", f"{n}b"]], r=kb.Ragged([[[n], []]]), batch_dims=2)
        for n in range(2)
    ]
    expected = join(parts, dim)
    out = expected.new_zeros(expected.batch_size)
    assert join(parts, dim, out=out) is out and out == expected
    own_parts = out.chunk(2, dim) if join is torch.cat else out.unbind(dim)
    assert join(own_parts[::-1], dim, out=out) == join(parts[::-1], dim)
    narrow = out | {"x": out["x"].long()}
    assert_refused(narrow, ValueError, "'x'.*cannot hold", lambda: join(parts, dim, out=narrow))
