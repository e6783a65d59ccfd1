import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keyedbatch import BatchedDict
from tests.strategies import (
    DEVICE,
    Column,
    Tree,
    assert_matches,
    assert_refused,
    assert_same_gradients,
    check_invariant,
    like,
    sample,
    sizes,
    snapshot,
    trees,
)

METHODS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def tensors(batch):
    return [leaf for _, leaf in batch.leaves() if isinstance(leaf, torch.Tensor)]


@given(trees(), st.sampled_from(list(METHODS)), st.integers(0, 4))
def test_a_floating_cast_touches_floating_leaves_only(tree, name, way):
    b, dtype = tree.build(), METHODS[name]
    result = [
        getattr(b, name),
        lambda: b.to(dtype),
        lambda: b.to(DEVICE, dtype, False),
        lambda: b.to(dtype=dtype, device=torch.device(DEVICE)),
        lambda: b.to(torch.ones(1, dtype=dtype, device=DEVICE)),
    ][way]()
    expected = tree.map(lambda t: t.to(dtype) if t.is_floating_point() else t)
    assert_same_gradients(assert_matches(result, expected), [tree])


@given(trees(), st.sampled_from([torch.int64, torch.int16, torch.bool]))
def test_an_integer_cast_touches_every_tensor(tree, dtype):
    assert_matches(tree.build().to(dtype), tree.map(lambda t: t.to(dtype)))


def test_token_ids_survive_bfloat16():
    ids = BatchedDict(ids=[257]).to(torch.bfloat16)["ids"]
    assert (ids.dtype, ids.item()) == (torch.int64, 257)


def test_complex_leaves_keep_their_imaginary_part():
    assert BatchedDict(z=[1j]).double()["z"].item() == 1j


@given(trees())
def test_moving_between_devices(tree):
    b = tree.build()
    assert b.device == (tree.tensors()[0].device if tree.tensors() else None)
    assert_same_gradients(assert_matches(b.cpu(), tree.map(torch.Tensor.cpu)), [tree])
    assert_same_gradients(assert_matches(b.cpu().to(DEVICE), tree), [tree])
    moved = b.to("meta")
    check_invariant(moved)
    assert moved.batch_size == tree.size and all(t.is_meta for t in tensors(moved))


def test_nothing_is_copied_without_need():
    b = sample()
    for result in (b.to("cpu"), b.float(), b.contiguous(), b.cpu()):
        assert result["x"] is b["x"] and result["next"] is not b["next"]
    assert b.to("cpu", copy=True)["x"].data_ptr() != b["x"].data_ptr()


def test_a_tensor_under_two_keys_moves_as_one():
    x = torch.ones(2)
    moved = BatchedDict(x=x, sub={"y": x}).to("meta")
    assert moved["x"] is moved["sub", "y"]


@pytest.mark.parametrize("name", ["to", "clone", "contiguous"])
def test_a_memory_format_touches_the_leaves_of_its_rank(name):
    b = BatchedDict(image=torch.randn(2, 3, 4, 4), label=[0, 1])
    result = getattr(b, name)(memory_format=torch.channels_last)
    assert result == b and result["image"].is_contiguous(memory_format=torch.channels_last)


@given(trees())
def test_clone_detach_and_contiguous(tree):
    b = tree.build()
    for result in (b.clone(), torch.clone(b), b.contiguous()):
        assert_same_gradients(assert_matches(result, tree), [tree])
    assert all(t.is_contiguous() for t in tensors(b.contiguous()))
    assert all(a.data_ptr() != t.data_ptr() for a, t in zip(tensors(b.clone()), tree.tensors()) if t.numel())
    for found, source in assert_matches(torch.detach(b), tree):
        assert not found.requires_grad and found.data_ptr() == source.data_ptr()
    assert b.nbytes == sum(t.nbytes for t in tree.tensors())


def test_a_clone_has_its_own_columns():
    b = sample()
    b.clone()[0, 0] = b[1, 1]
    assert b == sample()


@given(trees(grad=False))
def test_requires_grad_and_grad(tree):
    b = tree.build()
    assert b.requires_grad_() is b
    assert [t.requires_grad for t in tree.tensors()] == [t.is_floating_point() for t in tree.tensors()]
    for tensor in tree.tensors()[1:]:
        if tensor.requires_grad:
            (tensor * 3).sum().backward()
    assert_matches(b.grad, tree.map(lambda t: t.grad))
    assert not any(t.requires_grad for t in tensors(b.requires_grad_(False)))


def test_a_refused_requires_grad_changes_nothing():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match=r"'y'.*detach"):
        BatchedDict(x=x, y=x * 2).requires_grad_(False)
    assert x.requires_grad


@given(trees())
def test_copy_writes_into_the_same_tensors(tree):
    model, source = tree.map(torch.clone), like(tree, 1)
    b = model.build()
    assert b.copy_(source.build(reverse=True)) is b
    pairs = assert_matches(b, source)
    assert all(found is old for (found, _), old in zip(pairs, model.tensors()))
    assert_same_gradients(pairs, [source])


def test_copy_takes_non_blocking_and_broadcasts_a_row():
    b = sample()
    assert b.copy_(sample()[1, 2], non_blocking=True) == sample()[1, 2].expand(2, 3) | {"id": [["f"] * 3] * 2}


@given(trees(grad=False))
def test_filling(tree):
    b = tree.build()
    ones, zeros = tree.map(torch.ones_like), tree.map(torch.zeros_like)
    for result, expected in [(torch.ones_like(b), ones), (b.zeros_like(), zeros), (torch.full_like(b, 1), ones)]:
        assert_matches(result, expected)
    assert_matches(torch.empty_like(b).fill_(1), ones)
    assert b.zero_() is b
    assert_matches(b, zeros)


def test_random_leaves_differ():
    b = torch.randn_like(BatchedDict(x=torch.zeros(8), y=torch.zeros(8)))
    assert b["x"].std() > 0 and not torch.equal(b["x"], b["y"])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 0.5),
        (torch.uint8, -1),
        (torch.int8, 128),
        (torch.bool, 2),
        (torch.float16, 1e6),
        (torch.int32, 1j),
    ],
)
def test_fill_refuses_what_a_leaf_cannot_hold(dtype, value):
    b = BatchedDict(z=torch.zeros(2, dtype=torch.complex64), x=torch.zeros(2, dtype=dtype))
    assert_refused(b, ValueError, "'x'.*cannot hold", lambda: b.fill_(value))


def blank(tree, size, ndim):
    full, entries = size + tree.size[ndim:], {}
    for key, value in tree.entries.items():
        if isinstance(value, Tree):
            value = blank(value, size, ndim)
        elif isinstance(value, torch.Tensor):
            value = value.new_zeros(size + value.shape[ndim:])
        elif isinstance(value, Column):
            value = Column([None] * torch.Size(full).numel())
        entries[key] = value
    return Tree(full, None, entries)


@given(trees(), sizes())
def test_new_zeros_and_new_empty(tree, size):
    b, expected = tree.build(), blank(tree, size, tree.ndim)
    assert_matches(b.new_zeros(size), expected)
    assert_matches(b.new_empty(*size).zero_(), expected)


def test_a_new_buffer_takes_rows():
    b = sample()[0]
    buffer = b.new_zeros(size=(5,))
    buffer[1:4] = b
    assert buffer["id"] == [None, "a", "b", "c", None] and buffer[1:4] == b
    assert b.new_zeros(5, device="meta").device == torch.device("meta")


def test_share_memory():
    b = sample()
    assert b.share_memory_() is b and all(t.is_shared() for t in tensors(b)) and b == sample()


@needs_cuda
@given(trees(grad=False))
def test_pinning_and_streams(tree):
    pinned = tree.build().cpu().pin_memory()
    assert all(t.is_pinned() for t in tensors(pinned) if t.numel())
    moved = pinned.cuda(non_blocking=True)
    assert moved.record_stream(torch.cuda.Stream()) is moved
    assert_matches(moved, tree)


@needs_cuda
def test_data_can_be_read_when_to_returns():
    x = torch.ones(4096, 4096, device=DEVICE)
    b = BatchedDict(x=(x @ x @ x)[:, :8], y=(x @ x)[:, 0]).to("cpu")
    assert snapshot(b).entries["x"].eq(4096**2).all() and b["y"].eq(4096).all()
