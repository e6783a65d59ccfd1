import sys

import numpy as np
import pytest
import torch

from keyedbatch import BatchedDict

X = torch.ones(2)


def nested(levels, kind=dict):
    data = kind(x=X)
    for _ in range(levels - 1):
        data = kind(k=data)
    return data


def test_everything_works_at_64_levels():
    b = BatchedDict(nested(64))
    path = ("k",) * 63 + ("x",)
    b[0] = b[1]
    results = [torch.cat([b, b])[:2], b * 1, b.clone(), b.flatten_keys().unflatten_keys(), b.select(path), b | b]
    assert all(result == b for result in results) and b[path] is X and repr(b) and b._repr_html_() and b.tolist()


def store_at_level_40(value):
    b = BatchedDict(nested(40))
    b[("k",) * 39].update(y=value)


def deep_list(levels):
    value = "a"
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize("levels", [65, 5000])
@pytest.mark.parametrize(
    "operation",
    [
        lambda n: BatchedDict(nested(n)),
        lambda n: BatchedDict(nested(n), [2]),
        lambda n: nested(n, BatchedDict),
        lambda n: BatchedDict({("k",) * n: X}),
        lambda n: BatchedDict({".".join("k" * n): X}).unflatten_keys(),
        lambda n: BatchedDict(x=X).rename("x", ("k",) * n),
        lambda n: BatchedDict(x=X).apply(lambda t: nested(n - 1)),
        lambda n: store_at_level_40(nested(n - 40)),
        lambda n: store_at_level_40(BatchedDict(nested(min(n - 40, 64)))),
        lambda n: BatchedDict(x=deep_list(n + 1)),
    ],
)
def test_deeper_nesting_is_refused(operation, levels):
    with pytest.raises(ValueError, match="64") as error:
        operation(levels)
    assert len(str(error.value)) < 300


def test_a_dict_or_list_that_contains_itself_is_refused():
    mapping, numbers, texts = {"x": X}, [1], ["a"]
    mapping["a"] = mapping["b"] = mapping
    numbers += [numbers, numbers]
    texts += [texts, texts]
    only = []
    only += [only, only]
    for value in (mapping, numbers, texts, only):
        for size in (None, ()):
            with pytest.raises(ValueError, match="mixed depths" if value is numbers else "itself"):
                BatchedDict({"value": value}, size)


@pytest.mark.parametrize(
    "operation",
    [
        lambda b: b.__setitem__("loop", b),
        lambda b: b.__setitem__(("sub", "loop"), b),
        lambda b: b.__setitem__(("new", "loop"), b),
        lambda b: b["sub"].__setitem__("loop", b),
        lambda b: b["sub"].__setitem__("loop", b["sub"]),
        lambda b: b.update(loop={"inner": b}),
        lambda b: b.setdefault("loop", BatchedDict(inner=b)),
    ],
)
def test_a_container_cannot_contain_itself(operation):
    b = BatchedDict(sub={"x": X})
    with pytest.raises(ValueError, match="itself"):
        operation(b)
    assert b == {"sub": {"x": X}}


def steps(operation, *args):
    """The Python lines that an operation runs: a measure of time that no other process disturbs."""
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        operation(*args)
    finally:
        sys.settrace(previous)
    return count


def delete_each(b):
    for key in list(b):
        del b[key]


def read_and_store_each(b):
    for key, value in list(b.items()):
        b[key] = value


@pytest.mark.parametrize(
    "operation",
    [
        lambda b: BatchedDict(b.to_dict()),
        lambda b: BatchedDict({("sub", key): value for key, value in b.items()}),
        lambda b: b.update({key + "new": X for key in b}),
        lambda b: b.clear(),
        lambda b: b[0],
        lambda b: b.flip(0),
        lambda b: b.unbind(),
        lambda b: b.copy_(b.clone()),
        lambda b: torch.stack([b, b.select(*reversed(b))]),
        lambda b: b + b,
        lambda b: b.exclude(*b),
        lambda b: b.rename({key: ("sub", key) for key in b}).flatten_keys().unflatten_keys(),
        delete_each,
        read_and_store_each,
    ],
)
@pytest.mark.parametrize("kind", ["tensors", "columns", "columns then a tensor"])
def test_work_is_linear_in_the_keys(kind, operation):
    def build(count):
        data = {f"k{n}": torch.ones(2) if kind == "tensors" else ["a", "b"] for n in range(count)}
        return BatchedDict(data | ({"last": torch.ones(2)} if "then" in kind else {}))

    assert steps(operation, build(160)) < 5 * steps(operation, build(40))


@pytest.mark.parametrize(
    "operation",
    [
        lambda b: b.unbind(),
        lambda b: torch.cat(b.split(2)),
        lambda b: list(b.rows()),
        lambda b: list(b.batches(2, shuffle=True)),
        lambda b: [b.__setitem__(row, b[0]) for row in range(b.size(0))],
        lambda b: b.transpose(0, 1).unbind(1),
        lambda b: b.tolist(),
    ],
)
def test_work_is_linear_in_the_rows(operation):
    def build(count):
        return BatchedDict(x=torch.ones(count, 2), id=[["a", "b"]] * count, batch_dims=2)

    assert steps(operation, build(160)) < 5 * steps(operation, build(40))


@pytest.mark.parametrize("numbers", [[2**60 + 1, 1.0], [1.0, 2**60 + 1]])
def test_a_large_int_beside_a_whole_float_stays_exact(numbers):
    b = BatchedDict(x=torch.zeros(1, 2, dtype=torch.long))
    b[0] = {"x": numbers}
    assert b["x"].tolist() == [[int(number) for number in numbers]]


@pytest.mark.parametrize("index", [np.array([2**64 - 1], np.uint64), [2**64 - 1]])
def test_an_unsigned_index_never_counts_from_the_end(index):
    with pytest.raises(IndexError):
        BatchedDict(x=[1, 2])[index]
