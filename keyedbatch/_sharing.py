"""What columns and `Ragged` leaves have in common when they share rows, as tensors share memory."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling

OTHER_PROCESSES = (
    "after share_memory_(), other processes share the tensors, but would never see a new item in a column or a new "
    "length in a Ragged; write to a clone(), or keep such rows in a kb.Buffer"
)
MADE_IN_COMPILED_CODE = (
    "this view was made in compiled code, so a write could not reach the column that it views; assign through that "
    "container in one step, as in b[t, i] = row, or write to a clone()"
)
SHARED_OUTSIDE_COMPILED_CODE = (
    "compiled code cannot reach the views that share this leaf; write outside it, or to a clone()"
)

Convert: TypeAlias = Callable[[Any], Any]

# One lock for all leaves, so that no order of taking them can deadlock. Tensors alone never take it.
_lock = threading.RLock()
if sys.platform != "win32":  # A child must not inherit it from a thread that the fork leaves behind.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def locked() -> contextlib.AbstractContextManager[object]:
    """Held while a column or a `Ragged` is written, or gains a sharer."""
    return contextlib.nullcontext() if is_dynamo_compiling() else _lock


class Edit:
    """A write to a column or a `Ragged` that has passed all its checks."""

    __slots__ = ()

    def commit(self) -> None:
        raise NotImplementedError

    def memory(self) -> list[Tensor]:
        """The tensors that it may write to."""
        return []

    def strays(self) -> list[Tensor]:
        """The tensors that it needs on the device of its `memory`, and has elsewhere."""
        return []

    def receive(self, tensors: list[Tensor]) -> None:
        """Take these copies of its `strays`."""

    def target(self) -> object:
        """Something that is equal for edits of the same rows of one leaf, whichever views they go through."""
        return id(self)

    def contradicts(self, other: Any) -> bool:
        """Whether another edit of the same `target` writes something else to the same rows."""
        return False

    def check_beside(self, targets: list[Tensor]) -> None:
        """Refuse if writing these tensors as well would tear a row of some other container."""

    def stays_in_process(self) -> bool:
        """Whether it changes anything that lies outside shared memory."""
        raise NotImplementedError


class RowSource:
    """One row of a column or of a `Ragged`."""

    __slots__ = ()

    def row(self) -> Any:
        """What it holds now."""
        raise NotImplementedError

    def plan_row(self, value: Any) -> Edit:
        raise NotImplementedError

    def watchers(self) -> "set[weakref.ref[Link]]":
        """The links that it refreshes when the row becomes another object."""
        raise NotImplementedError


class Link:
    """Keeps one key of a single row, such as `b[3]`, equal to the row of the leaf that it came from.

    Such a row holds a bare string or tensor, which cannot know where it came from, so its container has to.
    `convert` is what further views, such as `detach`, have done to the value.
    """

    __slots__ = ("__weakref__", "convert", "holder", "key", "source", "value")

    def __init__(self, source: RowSource, value: Any, convert: Convert | None = None) -> None:
        self.source, self.value, self.convert = source, value, convert
        self.holder: weakref.ref[Any] | None = None
        self.key = ""
        if not is_dynamo_compiling():  # Dynamo cannot replay a weak reference, so such a link is never refreshed.
            watchers = source.watchers()
            watchers.add(weakref.ref(self, watchers.discard))

    def attach(self, holder: dict[str, Any], key: str) -> None:
        self.key = key
        if not is_dynamo_compiling():
            with _lock:  # Another thread may have refreshed the value since the holder was made.
                self.holder = weakref.ref(holder)
                dict.__setitem__(holder, key, self.value)

    def is_held_by(self, holder: dict[str, Any]) -> bool:
        """False once the key has been removed or given another value."""
        return dict.__contains__(holder, self.key) and dict.__getitem__(holder, self.key) is self.value

    def current(self) -> Any:
        row = self.source.row()
        return row if self.convert is None else self.convert(row)

    def derive(self, value: Any, convert: Convert | None) -> "Link":
        """A link for `value`, which `convert` made from ours."""
        earlier = self.convert
        if earlier is None or convert is None:
            return Link(self.source, value, earlier or convert)
        return Link(self.source, value, lambda row: convert(earlier(row)))

    def refresh(self, holder: dict[str, Any] | None) -> None:
        if holder is None:
            self.value = self.current()
        elif self.is_held_by(holder):
            self.value = self.current()
            dict.__setitem__(holder, self.key, self.value)


def link_to(source: RowSource) -> Link:
    with locked():
        return Link(source, source.row())


def refresh_links(watchers: "set[weakref.ref[Link]]") -> None:
    for reference in list(watchers):  # A link that dies meanwhile leaves the set.
        link = reference()
        if link is not None:
            link.refresh(None if link.holder is None else link.holder())
