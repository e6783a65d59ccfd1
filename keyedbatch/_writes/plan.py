"""The plan of a write: the tensors to change, what goes into them, and the edits of other leaves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from typing_extensions import Self

from keyedbatch._core import foreach
from keyedbatch._core.memory import Memory, are_apart, have_addresses
from keyedbatch._core.node import Node, leaves_of
from keyedbatch._core.shared_memory import any_shared
from keyedbatch._private import for_lists, is_eager
from keyedbatch._ragged.ragged import values_of
from keyedbatch._rules.dtypes import STAND_INS, signed
from keyedbatch._rules.errors import locate
from keyedbatch._rules.indices import is_whole, makes_views
from keyedbatch._rules.writable import check_writable
from keyedbatch._sharing import OTHER_PROCESSES, Edit, locked
from keyedbatch._writes.snapshots import snapshot

_copy_all, _zero_all = for_lists("copy_"), for_lists("zero_")


def twins_error() -> ValueError:
    return ValueError("two keys hold the same leaf but are given different values; clone() the container")


class Plan:
    """`targets[i][index] = sources[i]` for tensors of `node`, with the edits of its other leaves.

    Whoever fills it in has matched shapes and dtypes. `checked` refuses all else that could fail, so `commit` cannot.

    Attributes:
        sources: Tensors, or numbers to fill with.
        edits: Writes to columns and `Ragged` leaves. They have their own copies of what they write.
        followers: What must follow the tensors' writes, where those are the values of a `Ragged`.
    """

    __slots__ = ("edits", "followers", "index", "node", "non_blocking", "sources", "targets")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.index: Any = ()
        self.non_blocking = False
        self.targets: list[Tensor] = []
        self.sources: list[Any] = []
        self.edits: list[Edit] = []
        self.followers: list[Edit] = []

    def located(self, error: Exception, target: Tensor) -> Exception:
        """`error`, at the key of the leaf that `target` is."""
        paths = [path for path, leaf in leaves_of(self.node) if values_of(leaf) is target]
        return locate(error, *paths[0]) if paths else locate(error)

    def checked(self) -> Self:
        if not is_compiling():
            self.check_targets()
        if self.edits and is_eager():
            for edit in self.edits:
                edit.check_beside(self.targets)
            if any_shared(self.targets) and any([edit.stays_in_process() for edit in self.edits]):
                raise ValueError(OTHER_PROCESSES)
        self._read_first()
        return self

    def check_targets(self) -> None:
        for target, source in zip(self.targets, self.sources):
            with_grad = isinstance(source, Tensor) and source.requires_grad
            if with_grad or target.requires_grad or target.is_inference() or not target.is_contiguous():
                try:
                    check_writable(target, with_grad=with_grad)
                except ValueError as error:
                    raise self.located(error, target) from None

    def _read_first(self) -> None:
        """Copy the sources, and the index, that might be overwritten before they are read."""
        index, targets = self.index, self.targets
        picks = index if isinstance(index, tuple) else (index,)
        read = [value for value in (*self.sources, *picks) if isinstance(value, Tensor)]
        if not (is_eager() and have_addresses(targets + read)):
            copy = torch.clone if is_whole(index) else snapshot
            self.sources = [copy(source) if isinstance(source, Tensor) else source for source in self.sources]
            return
        if are_apart(targets + read):
            return
        if not are_apart(targets):
            self._check_twins()
        written = Memory([target[index] for target in targets] if makes_views(index) else targets)

        def apart(value: Any) -> Any:
            return value.clone() if isinstance(value, Tensor) and written.may_hold(value) else value

        self.sources = [apart(source) for source in self.sources]
        self.index = tuple(map(apart, index)) if isinstance(index, tuple) else apart(index)

    def _check_twins(self) -> None:
        seen: dict[Any, Any] = {}
        for target, new in zip(self.targets, self.sources):
            if target.numel() and not target.is_meta:
                old = seen.setdefault((target.data_ptr(), target.shape, target.stride()), new)
                if old is not new and not _agree(old, new):
                    raise self.located(twins_error(), target)

    def commit(self) -> None:
        if not (self.edits or self.followers):
            self.write_tensors()
            return
        with locked():
            for edit in self.edits:
                edit.commit()
            self.write_tensors()
            for edit in self.followers:
                edit.commit()

    def write_tensors(self) -> None:
        index, eager = self.index, is_eager()
        if is_whole(index):
            _copy(self.targets, self.sources, non_blocking=self.non_blocking)
            return
        for target, source in zip(self.targets, self.sources):
            if target.dtype in STAND_INS:
                target, source = signed(target), signed(torch.as_tensor(source, dtype=target.dtype))
            if eager:
                _refresh(target)
            target[index] = source


def _agree(a: Any, b: Any) -> bool:
    """Whether two sources, which may be numbers and may lie on different devices, write the same."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        b = b.to(a.device)
    return bool(torch.as_tensor((a == b) | ((a != a) & (b != b))).all())


def _refresh(target: Tensor) -> None:
    """Once an earlier write has put its base in a graph, torch takes a view for a leaf until `grad_fn` is read."""
    _ = target.grad_fn


def _copy(targets: list[Tensor], sources: Sequence[Any], *, non_blocking: bool) -> None:
    eager = is_eager()
    if eager and len(targets) > 1:
        if all([type(source) is int and source == 0 for source in sources]) and foreach.can_write(targets):
            _zero_all(targets)
            return
        if foreach.can_write([*targets, *sources]) and STAND_INS.keys().isdisjoint([t.dtype for t in targets]):
            _copy_all(targets, sources, non_blocking)
            return
    for target, source in zip(targets, sources):
        if eager:
            _refresh(target)
        if isinstance(source, Tensor):
            target.copy_(source, non_blocking)
        else:
            target.fill_(source)
