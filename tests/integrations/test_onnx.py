"""Export to ONNX at one batch size, and run in onnxruntime at others."""

import onnxruntime
import pytest
import torch
from torch.utils import _pytree as pytree

from tests.interop.test_compile import assert_same, cases, flat, inputs
from tests.interop.test_export import Call, dynamic_rows

pytestmark = pytest.mark.filterwarnings("ignore:`isinstance.treespec, LeafSpec.` is deprecated")  # Inside torch.


def run(program, *args):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = zip(session.get_inputs(), pytree.tree_leaves(args), strict=True)
    return [torch.from_numpy(array) for array in session.run(None, {slot.name: t.numpy() for slot, t in feed})]


@pytest.mark.parametrize(
    ("make", "source"),
    cases(
        flat="torch.cat([b[i], b * w]), b.sum(0)",
        grid="b.gather(0, i[None]).mean('b'), torch.where(w > 0, b, b * 2).transpose(0, 1)",
        step="Step(x=b.x * 2, ids=b.ids + 1)[1:]",
        ragged="""
            b.r.pool("mean"), b.r.pool("max"), b.d.pool("sum").pool("sum"), b * w
            b.r.padded(), b.d.mask(), b.d.padded(-1, dims=(0, 2))
            b[i], b[1:].r.with_padded(b[1:].r.padded() * 2)
        """,
    ),
)
def test_onnxruntime_equals_eager(make, source):
    model, args = Call(source).eval(), inputs(make, 6)
    program = torch.onnx.export(torch.export.export(model, args, dynamic_shapes=dynamic_rows(args[:2])), verbose=False)
    for n in 6, 3, 11:
        args = inputs(make, n)
        assert_same(run(program, *args), pytree.tree_leaves(model(*args)))


@pytest.mark.filterwarnings("ignore:# The axis name")  # Said of any axis name that two inputs share.
def test_a_module_whose_only_argument_is_a_container():
    class Net(torch.nn.Module):
        def forward(self, b):
            return b * b["n", "y"]

    model, rows = Net().eval(), {0: "rows"}
    with pytest.raises(torch.onnx.OnnxExporterError):  # A last argument that is a dict is read as keywords.
        torch.onnx.export(model, (flat(),), verbose=False)
    program = torch.onnx.export(
        model, (flat(), {}), dynamic_shapes=([rows, [rows]],), input_names=["x", "n.y"], verbose=False
    )
    b = flat(7)
    assert [value.name for value in program.model.graph.inputs] == ["x", "n.y"]
    assert_same(run(program, b), pytree.tree_leaves(model(b)))
