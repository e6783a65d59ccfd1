"""A key set on a container that nothing refers to is refused. One that anything refers to must never be."""

import functools
import operator
import sys
import types

import pytest

from keyedbatch import BatchedDict, Buffer


class Step(BatchedDict):
    x: object


def table(cls=BatchedDict):
    return cls(x=[0, 1], id=["a", "b"], next={"y": [2, 3]})


@pytest.mark.parametrize("cls", [BatchedDict, Step])
@pytest.mark.parametrize(
    "statement",
    [
        'b[0]["x"] = 5',
        'b[0]["id"] += "z"',
        'b[0]["next", "y"] = 5',
        'b[0]["next"]["y"] = 5',
        'b[b.x > 0]["x"] = [5]',
        'b[b.x > 0]["x"] += 5',
        'b[[1]]["next"]["y"] *= 5',
        'b[[1]]["next", "y"] *= 5',
        "b[[1]].x += 5",
        'b.cpu()["new"] = [5, 5]',
        "b[0].x = 5",
        "b[0].update(x=5)",
    ],
)
def test_a_key_set_on_a_temporary_is_refused(statement, cls):
    for code in statement, f"def run(b):\n    {statement}\nrun(b)":
        b = table(cls)
        with pytest.raises(ValueError, match=r"temporary.*b\[.*\]\[rows\]"):
            exec(code, {"b": b})
        assert b == table(cls)


def test_a_change_to_rows_read_from_a_buffer_is_refused_unless_they_have_a_name():
    buffer = Buffer()
    buffer.extend(table())
    with pytest.raises(ValueError, match=r"temporary.*buffer\[rows\] as \{'x': values\}"):
        buffer[0]["x"] += 5
    row = buffer[0]
    row["x"] += 5
    row.x += 1
    buffer[0] = {"x": row["x"]}
    assert buffer[:]["x"].tolist() == [6, 1]


def test_changing_a_leaf_of_a_temporary_view_in_place_works():
    b = table()
    b[0]["x"] += 5
    b[1].x += 5
    b[:1][0] = {"x": 7, "id": "z", "next": {"y": 7}}
    b.x += 1
    assert b["x"].tolist() == [8, 7] and b["id"] == ["z", "b"]


@pytest.mark.parametrize("assignment", ['{}["x"] = v', "{}.x = v", "{}.update(x=v)", '{}.__setitem__("x", v)'])
@pytest.mark.parametrize(
    "program",
    [
        "b = table(); {b}; result = b",
        "def f():\n    b = table(); {b}; return b\nresult = f()",
        "def f(b):\n    {b}; return b\nresult = f(table())",
        "def f(b):\n    {b}\ndef g():\n    b = table(); f(b); return b\nresult = g()",
        "def f():\n    b = table()\n    def g(): {b}\n    g(); return b\nresult = f()",
        "def f():\n    for b in (table() for _ in 'a'):\n        {b}\n        yield b\nresult = next(f())",
        "class C:\n    b = table(); {b}\nresult = C.b",
        "o = types.SimpleNamespace(b=table()); {attribute}; result = o.b",
        "def f():\n    o = [table()]; {item}; return o[0]\nresult = f()",
        "o = BatchedDict(b=table()); {attribute}; result = o.b",
    ],
)
@pytest.mark.parametrize("traced", [False, True])
def test_a_named_container_is_never_refused(program, assignment, traced):
    names = {"b": "b", "attribute": "o.b", "item": "o[0]"}
    scope = {"table": table, "types": types, "BatchedDict": BatchedDict, "v": [8, 9]}
    tracer = sys.gettrace()
    sys.settrace((lambda *_: None) if traced else tracer)
    try:
        exec(program.format(**{key: assignment.format(name) for key, name in names.items()}), scope)
    finally:
        sys.settrace(tracer)
    assert scope["result"]["x"].tolist() == [8, 9]


def test_calls_from_c_and_from_comprehensions_are_never_refused():
    b = table()
    operator.setitem(b, "p", [1, 1])
    functools.partial(b.__setitem__, "q")([1, 1])
    setattr(b, "x", [1, 1])  # noqa: B010
    (kept,) = [(c, c.update(z=[1, 1]))[0] for c in (table() for _ in "a")]
    assert {"p", "q"} < set(b) and b["x"].tolist() == [1, 1] and "z" in kept
