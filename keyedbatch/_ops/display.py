"""Showing a container as a tree, in a terminal or a notebook."""

import html
import reprlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from keyedbatch._core.node import Node
from keyedbatch._ragged.ragged import Ragged

_MAX_KEYS = 24  # in one container
_MAX_LINES = 100

_brief = reprlib.Repr()
_brief.maxlist, _brief.maxlevel, _brief.maxstring, _brief.maxother = 3, 2, 32, 40
_brief.repr_Column = _brief.repr_list  # type: ignore[attr-defined]


def _heading(node: Node) -> str:
    sizes = [str(n) if name is None else f"{_label(name)}={n}" for name, n in zip(node.names, node.batch_size)]
    return f"{type(node).__name__}[{', '.join(sizes)}]"


def _label(key: str) -> str:
    return key if key.isprintable() and key.strip() == key and 0 < len(key) <= 48 else _brief.repr(key)


def _summary(value: Any) -> str:
    if isinstance(value, Node):
        return _heading(value)
    if isinstance(value, Tensor):
        grad = " grad" if value.requires_grad else ""
        return f"{list(value.shape)} {str(value.dtype).removeprefix('torch.')} {value.device}{grad}"
    return repr(value) if isinstance(value, Ragged) else " ".join(_brief.repr(value).splitlines())


def _shown(node: Node, budget: list[int]) -> Iterator[tuple[str, str, Any]]:
    """The label, summary and value of each entry there is room for, then a line for the rest."""
    for number, (key, value) in enumerate(dict.items(node)):
        if number == _MAX_KEYS or budget[0] <= 0:
            yield "...", f"{len(node) - number} more keys", None
            return
        budget[0] -= 1
        yield _label(key), _summary(value), value


def _lines(node: Node, indent: str, budget: list[int]) -> Iterator[str]:
    width = max([len(_label(key)) for key, _ in zip(node, range(_MAX_KEYS))], default=0)
    for label, summary, value in _shown(node, budget):
        yield f"{indent}{label:<{width}}  {summary}"
        if isinstance(value, Node):
            yield from _lines(value, indent + "  ", budget)


def _html(node: Node, title: str, budget: list[int]) -> str:
    rows = []
    for label, summary, value in _shown(node, budget):
        text = f"<b>{html.escape(label)}</b> {html.escape(summary)}"
        rows.append(_html(value, text, budget) if isinstance(value, Node) else f"<div>{text}</div>")
    body = "".join(rows)
    return f'<details open><summary>{title}</summary><div style="margin-left:1.5em">{body}</div></details>'


class Display(Node):
    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join([_heading(self), *_lines(self, "  ", [_MAX_LINES])])

    def _repr_html_(self) -> str:
        return f'<div style="font-family:monospace">{_html(self, html.escape(_heading(self)), [_MAX_LINES])}</div>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Keeps IPython from printing the container as a plain dict."""
        printer.text(repr(self))
