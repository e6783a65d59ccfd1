import html.parser

import pytest
import torch
from hypothesis import given

from keyedbatch import BatchedDict, Constant
from tests.strategies import sample, trees


def test_repr_is_a_tree_of_shapes_dtypes_and_devices():
    b = sample(w=torch.ones(2, 3, device="meta", dtype=torch.half, requires_grad=True))
    assert repr(b) == str(b) == f"{b}"
    assert repr(b).splitlines() == [
        "BatchedDict[time=2, env=3]",
        "  x     [2, 3, 2] float32 cpu",
        "  id    [['a', 'b', 'c'], ['d', 'e', 'f']]",
        "  next  BatchedDict[time=2, env=3]",
        "    n  [2, 3] int64 cpu",
        "  tag   'train'",
        "  w     [2, 3] float16 meta grad",
    ]
    assert repr(BatchedDict()) == "BatchedDict[]"


def count_keys(batch):
    return len(batch) + sum(count_keys(value) for value in batch.values() if isinstance(value, BatchedDict))


@given(trees())
def test_one_line_per_key(tree):
    b = tree.build()
    assert len(repr(b).splitlines()) == 1 + count_keys(b) == 1 + Page(b).tags.count("b")


@pytest.mark.parametrize(
    "data",
    [
        {f"key{n}": [1] for n in range(500)},
        {(f"a{m}", f"b{n}"): [1] for m in range(24) for n in range(24)},
        {"id": ["x" * 1000] * 10_000},
        {"k" * 10_000: "v" * 10_000, "object": Constant(dict.fromkeys(range(10_000)).keys())},
    ],
    ids=["wide", "nested", "column", "long"],
)
def test_output_stays_small_and_shows_that_it_is_cut(data):
    b = BatchedDict(data)
    for text in (repr(b), b._repr_html_()):
        assert len(text) < 8000 and "..." in text


def test_odd_keys_and_objects_keep_to_one_line():
    class Odd:
        def __repr__(self):
            return "two\nlines"

    class Broken:
        def __repr__(self):
            raise RuntimeError

    text = repr(BatchedDict({"a\nb": "c\nd", "": Odd(), "\x1b[31m": Broken()}))
    assert len(text.splitlines()) == 4 and "\x1b" not in text


class Page(html.parser.HTMLParser):
    def __init__(self, batch):
        super().__init__()
        self.tags, self.open, self.text = [], [], ""
        self.feed(batch._repr_html_())
        assert not self.open

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "build",
    [
        lambda text: BatchedDict({text: [1]}),
        lambda text: BatchedDict({(text, "x"): [1]}),
        lambda text: BatchedDict(x=[text]),
        lambda text: BatchedDict(x=text),
        lambda text: BatchedDict(x=[1], sub={}, names=[text]),
        lambda text: BatchedDict(x=type("Own", (), {"__repr__": lambda self: text})()),
        lambda text: type(text, (BatchedDict,), {})(x=[1]),
    ],
    ids=["key", "child", "column", "constant", "name", "object", "class"],
)
def test_html_is_escaped(build):
    page = Page(build("<i>a&amp;</div>"))
    assert "i" not in page.tags and "<i>a&amp;</div>" in page.text
