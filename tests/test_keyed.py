import copy

import pytest
import torch
from torch import nn, ones

import keyedbatch as kb
from keyedbatch import BatchedDict, Keyed


def batch():
    return BatchedDict(x=torch.arange(6.0).view(2, 3), next={"x": ones(2, 3)}, id=["a", "b"], scale=kb.Constant(2))


def model():
    return nn.Sequential(
        Keyed(nn.Linear(3, 4), "x", ("hidden", "now")),
        Keyed(lambda h, scale: (h * scale.value).max(-1), [("hidden", "now"), "scale"], ["best", None]),
        Keyed(lambda *, a, b: {"sum": a + b, "unused": a}, {"a": "x", "b": ("next", "x")}, {"sum": ("next", "x")}),
    )


def test_results_go_under_their_keys_in_a_new_container():
    b, net = batch(), model()
    result, hidden = net(b), net[0].fn(b["x"])
    assert result == b | {"hidden": {"now": hidden}, "best": hidden.amax(-1) * 2, "next": {"x": b["x"] + 1}}
    assert b == batch() and result["x"] is b["x"]


def test_it_compiles_whole_with_gradients():
    net = model()
    twin = copy.deepcopy(net)
    results = torch.compile(net, fullgraph=True, backend="aot_eager")(batch()), twin(batch())
    kb.assert_close(*results)
    for result in results:
        result["best"].sum().backward()
    assert list(net.state_dict()) == ["0.fn.weight", "0.fn.bias"]
    torch.testing.assert_close(net[0].fn.weight.grad, twin[0].fn.weight.grad)


@pytest.mark.parametrize("outputs", ["y", ["y"]])
def test_one_output_is_the_whole_result(outputs):
    assert Keyed(lambda ids: [text * 2 for text in ids], "id", outputs)(batch())["y"] == ["aa", "bb"]


def test_a_plain_dict_and_a_subclass():
    class Step(BatchedDict):
        x: torch.Tensor

    negate = Keyed(torch.neg, "x", "y")
    assert negate({"x": ones(2)}) == BatchedDict(x=ones(2), y=-ones(2))
    assert isinstance(negate(Step(x=ones(2))), Step)


@pytest.mark.parametrize(
    ("fn", "inputs", "outputs", "error", "match"),
    [
        (torch.neg, "z", "y", KeyError, "'z'"),
        (torch.neg, "x", ["y", "z"], ValueError, "2 keys.*one Tensor"),
        (lambda x: (x, x, x), "x", ["y", "z"], ValueError, "2 keys.*3 items"),
        (lambda x: (x, x), "x", ("y", "z"), ValueError, r"tuple.*\['a', 'b'\]"),
        (lambda x: {"a": x}, "x", {"b": "y"}, ValueError, "'b'.*found 'a'"),
        (torch.sum, "x", "y", ValueError, "'y'.*batch_size"),
        (lambda x: (x, x), "x", ["y", "y"], ValueError, "repeat"),
        ("x", "x", "y", TypeError, "module or function"),
    ],
)
def test_errors(fn, inputs, outputs, error, match):
    with pytest.raises(error, match=match):
        Keyed(fn, inputs, outputs)(batch())
