import pytest
import torch
from hypothesis import given

from keyedbatch import BatchedDict
from tests.strategies import assert_matches, assert_same_gradients, check_invariant, like, sample, trees


@given(trees())
def test_apply_pairs_leaves_by_key(tree):
    def fn(a, b, c):
        return torch.stack([a, b * c], -1)

    second, third = like(tree, 1), like(tree, 2)
    result = tree.build().apply(fn, second.build(reverse=True), third.build().to_dict())
    assert_same_gradients(assert_matches(result, tree.map(fn, second, third)), [tree, second, third])


@given(trees())
def test_named_apply_passes_the_path_of_each_tensor(tree):
    seen = []
    assert_matches(tree.build().named_apply(lambda path, t: seen.append((path, id(t))) or t), tree)
    assert seen == [(path, id(leaf)) for path, leaf in tree.leaves() if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize("fn", [torch.sum, lambda t: t[:1], lambda t: t.transpose(0, 1), lambda t: 1, lambda t: ["a"]])
def test_the_result_is_validated(fn):
    with pytest.raises(ValueError, match=r"\('next', 'n'\).*batch_size="):
        sample().select("next").apply(fn)


def test_a_child_keeps_its_own_batch_size():
    b = BatchedDict(sub=BatchedDict(x=torch.ones(2, 3), batch_dims=2), batch_size=[2])
    with pytest.raises(ValueError, match=r"\('sub', 'x'\).*\(2, 3\)"):
        b.apply(lambda t: t.sum(-1))
    assert b.apply(lambda t: t.sum(-1), batch_size=[2])["sub"].batch_size == (2,)


def test_a_new_batch_size_is_validated_too():
    b = sample().exclude("id")
    result = b.apply(lambda t: t.flatten(0, 1), batch_size=[6])
    check_invariant(result)
    assert (result.names, result["next"].batch_size, result["tag"]) == ([None], (6,), "train")
    with pytest.raises(ValueError, match=r"'x'.*\(5,\)"):
        b.apply(lambda t: t.flatten(0, 1), batch_size=[5])
    with pytest.raises(ValueError, match="'id'"):
        sample().apply(lambda t: t.flatten(0, 1), batch_size=[6])


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda t: t.numpy(), [1, 2]),
        (lambda t: {"low": t - 1}, {"low": [0, 1]}),
        (lambda t: [str(n) for n in t.tolist()], ["1", "2"]),
        (lambda t: None, None),
    ],
)
def test_results_are_stored_like_any_value(fn, expected):
    result = BatchedDict(x=[1, 2]).apply(fn)
    check_invariant(result)
    assert result == BatchedDict(x=expected, batch_size=[2])


@pytest.mark.parametrize(
    ("other", "error", "match"),
    [
        (sample(next={}), KeyError, r"\('next', 'n'\)"),
        (sample(extra=None), KeyError, "'extra'"),
        (sample(next=None), ValueError, "'next'"),
        (2, ValueError, "mapping"),
    ],
)
def test_other_operands_need_the_same_keys(other, error, match):
    with pytest.raises(error, match=match):
        sample().apply(torch.add, other)


def test_errors_of_the_function_keep_their_class():
    class Own(ValueError):
        pass

    def fail(tensor):
        raise Own

    with pytest.raises(Own):
        sample().apply(fail)
    with pytest.raises(RuntimeError, match="'x'"):
        sample().apply(lambda t: t.view(5))


def test_an_error_keeps_its_cause():
    cause = OSError("the disk")

    def fail(tensor):
        raise ValueError("no") from cause

    with pytest.raises(ValueError, match=r"\('a', 'b'\).*no") as caught:
        BatchedDict(a={"b": [1]}).apply(fail)
    assert caught.value.__cause__ is cause
