"""`torch.export`: a program traced at one batch size, saved, loaded and run at others."""

import io

import pytest
import torch
from torch.export import Dim, ShapesCollection, export
from torch.utils import _pytree as pytree

from keyedbatch import BatchedDict
from tests.interop.test_compile import (
    assert_agree,
    assert_gradients_agree,
    assert_same,
    cases,
    column,
    flat,
    function,
    inputs,
    ragged,
)

both_modes = pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])


class Call(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.f = function(source)

    def forward(self, b, w, i):
        return self.f(b, w, i)


def dynamic_rows(*trees):
    shapes = ShapesCollection()
    for tensor in pytree.tree_leaves(trees):
        shapes[tensor] = {0: Dim.DYNAMIC}
    return shapes


def exported(model, make, strict=False):
    torch.compiler.reset()
    args = inputs(make, 6)
    return export(model, args, dynamic_shapes=dynamic_rows(args[:2]), strict=strict)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@both_modes
@pytest.mark.parametrize(
    ("make", "source"),
    cases(
        flat="torch.cat([b[i], b * w, w - b]), b.sum(0), BatchedDict(z=w * b.numel(), batch_size=b.batch_size)",
        grid="(b / w).transpose(0, 1), b.gather(0, i[None]).mean('b'), b.reshape(-1)",
        step="Step(x=b.x * 2), torch.stack([b, b])",
        ragged="b * w, b.r.padded(), b.d.pool('max').pool('mean')",
    ),
)
def test_a_saved_program_runs_at_other_batch_sizes(make, source, strict):
    model = Call(source)
    program = reloaded(exported(model, make, strict)).module()
    assert_agree(model, program, make, 6)
    assert_gradients_agree(model, program, make, 9)


@both_modes
@pytest.mark.parametrize(("make", "source"), cases(flat="b += w; b -= 1; b[0] = b[1]; return b", ragged="b *= w"))
def test_writes_into_tensors_reach_the_caller(make, source, strict):
    model = Call(source)
    assert_agree(model, exported(model, make, strict).module(), make, 9)


@both_modes
def test_replacing_rows_of_a_ragged_is_refused(strict):
    """A program replays writes into tensors only, so the caller would get half of each row."""
    with pytest.raises((ValueError, RuntimeError), match="Ragged"):
        exported(Call("b[0] = b[1]"), ragged, strict)


@both_modes
def test_new_keys_come_out_through_the_result(strict):
    model = Call("b['z'] = w * 2; return b")
    assert_same(exported(model, flat, strict).module()(*inputs(flat)), model(*inputs(flat)))


def test_dynamic_shapes_as_nested_lists():
    model, rows = Call("b * w"), {0: Dim("rows")}
    program = export(model, inputs(flat), dynamic_shapes=([rows, [rows]], rows, None))
    assert_agree(model, program.module(), flat, 7)


def test_flat_inputs_go_in_key_order_with_values_before_lengths():
    b, w, i = inputs(ragged, 6)
    program = exported(Call("b.d.pool('sum').values"), ragged)
    flat_inputs = [b.x, b.r.values, *b.r.lengths, b.d.values, *b.d.lengths, w, i]
    assert_same(program.graph_module(*flat_inputs)[0], b.d.pool("sum").values)


X, Y = torch.ones(2, 2), torch.zeros(2, 2)


@pytest.mark.parametrize(
    "other",
    [
        BatchedDict(y=Y, x=X, c="k"),
        BatchedDict(x=X, z=Y, c="k"),
        BatchedDict(x=X, y=Y, c="other"),
        BatchedDict(x=X, y=Y, c="k", batch_dims=2),
        BatchedDict(x=X, y=Y, c="k", batch_dims=0),
    ],
    ids=["order", "key", "constant", "more dims", "fewer dims"],
)
def test_another_structure_is_refused(other):
    program = export(Call("b.x - b.y"), (BatchedDict(x=X, y=Y, c="k"), None, None)).module()
    with pytest.raises(ValueError, match="tree spec"):
        program(other, None, None)


def test_a_column_is_part_of_the_program():
    model, (b, w, i) = Call("b * w"), inputs(column)
    program = reloaded(export(model, (b, w, i))).module()
    assert_agree(model, program, column)
    with pytest.raises(ValueError, match="tree spec"):
        program(b.flip(0), w, i)


def test_a_constant_that_is_no_literal_cannot_be_saved():
    program = export(Call("b.x * 2"), (BatchedDict(x=X, kind=torch.nn.ReLU), None, None))
    with pytest.raises(Exception, match="literal"):
        reloaded(program)
