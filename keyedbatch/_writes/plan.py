"""The plan of a write: the tensors to change, what goes into them, and the edits of other leaves."""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from typing_extensions import Self

from keyedbatch._core import foreach
from keyedbatch._core.memory import Memory, are_apart, have_addresses
from keyedbatch._core.node import Node, leaves_of
from keyedbatch._core.shared_memory import any_shared
from keyedbatch._core.take import Copies
from keyedbatch._private import for_lists, is_eager, require
from keyedbatch._ragged.ragged import values_of
from keyedbatch._rules.dtypes import signed
from keyedbatch._rules.errors import locate
from keyedbatch._rules.indices import is_whole, makes_views, with_tensors
from keyedbatch._rules.writable import check_writable
from keyedbatch._sharing import OTHER_PROCESSES, Edit, locked
from keyedbatch._transfer import SMALL_BYTES, move_all
from keyedbatch._writes.snapshots import snapshot

_copy_all, _zero_all = for_lists("copy_"), for_lists("zero_")
_is_cpu = attrgetter("is_cpu")
_TWINS = "two keys hold the same leaf but are given different values; clone() the container"


def twins_error() -> ValueError:
    return ValueError(_TWINS)


class Plan:
    """`targets[i][index] = sources[i]` for tensors of `node`, with the edits of its other leaves.

    Whoever fills it in has matched shapes and dtypes. `checked` refuses all else that could fail, so `commit` cannot.

    Attributes:
        sources: Tensors, or numbers to fill with.
        edits: Writes to columns and `Ragged` leaves. They have their own copies of what they write.
        followers: What must follow the tensors' writes, where those are the values of a `Ragged`.
        in_bulk: Whether torch's forms for lists take all targets and sources, which no graph then records.
    """

    __slots__ = ("edits", "followers", "in_bulk", "index", "node", "non_blocking", "sources", "targets")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.index: Any = ()
        self.non_blocking = self.in_bulk = False
        self.targets: list[Tensor] = []
        self.sources: list[Any] = []
        self.edits: list[Edit] = []
        self.followers: list[Edit] = []

    def located(self, error: Exception, target: Tensor) -> Exception:
        """`error`, at the key of the leaf that `target` is."""
        paths = [path for path, leaf in leaves_of(self.node) if values_of(leaf) is target]
        return locate(error, *paths[0]) if paths else locate(error)

    def checked(self) -> Self:
        index, targets, sources = self.index, self.targets, self.sources
        tensors = targets + sources
        self.in_bulk = foreach.can_read(tensors)
        if not self.in_bulk:
            tensors = _tensors_among(tensors)
        if type(index) is not int and not isinstance(index, slice):
            tensors += _tensors_among(index if isinstance(index, tuple) else [index])
        contiguous = self.in_bulk and all(map(Tensor.is_contiguous, tensors))
        if self.in_bulk or not is_compiling():
            self.check_targets(contiguous=contiguous)
        else:
            self._check_traced_twins()
        if (self.edits or self.followers) and is_eager():
            self.check_edits()
            self._copy_operands_in([tensor for edit in self.edits for tensor in edit.memory()])
        if not (self.in_bulk or have_addresses(tensors)):
            copy = torch.clone if is_whole(index) else snapshot
            self.sources = [copy(source) if isinstance(source, Tensor) else source for source in self.sources]
        elif not are_apart(tensors, contiguous=contiguous):
            self._read_first()
        on_host = all(map(_is_cpu, tensors) if self.in_bulk else [tensor.is_cpu for tensor in tensors])
        if not on_host or (self.edits and any([edit.strays() for edit in self.edits])):
            self._bring_together()
        return self

    def check_targets(self, *, contiguous: bool) -> None:
        """`contiguous` says that all targets are known to be."""
        if self.in_bulk and contiguous and not any(map(Tensor.is_inference, self.targets)):
            return  # Nothing else can make a tensor unwritable.
        for target, source in zip(self.targets, self.sources):
            with_grad = isinstance(source, Tensor) and source.requires_grad
            try:
                if with_grad or target.requires_grad or target.is_inference() or not target.is_contiguous():
                    check_writable(target, with_grad=with_grad)
            except ValueError as error:
                raise self.located(error, target) from None

    def check_edits(self) -> None:
        earlier: dict[object, list[Edit]] = {}
        for edit in self.edits:
            edit.check_beside(self.targets)
            twins = earlier.setdefault(edit.target(), []) if len(self.edits) > 1 else []
            if any([edit.contradicts(twin) for twin in twins]):
                raise twins_error()
            twins.append(edit)
        if any_shared(self.targets) and any([edit.stays_in_process() for edit in (*self.edits, *self.followers)]):
            raise ValueError(OTHER_PROCESSES)

    def _read_first(self) -> None:
        index, targets = self.index, self.targets
        if not are_apart(targets):
            self._check_twins()
        self._copy_operands_in([target[index] for target in targets] if makes_views(index) else targets)

    def _copy_operands_in(self, written: list[Tensor]) -> None:
        """Copy the sources, and the index, that might be overwritten before they are read."""
        index = self.index
        picks = index if isinstance(index, tuple) else (index,)
        read = _tensors_among([*self.sources, *picks])
        if not (written and read and have_addresses(written + read)):
            return
        copies = {id(tensor): tensor.clone() for tensor in Memory(written).holds(read)}
        self.sources = [copies.get(id(source), source) for source in self.sources]
        picks = tuple([copies.get(id(pick), pick) for pick in picks])
        self.index = picks if isinstance(index, tuple) else picks[0]

    def _bring_together(self) -> None:
        """Move the sources to their targets' devices, the small ones in one copy for each dtype."""
        targets, sources = self.targets, self.sources
        # `copy_` moves by itself, which spares a large source a copy, and can leave the waiting to the caller.
        copies_itself = makes_views(self.index)
        strays: dict[torch.device, list[int]] = {}
        for number, (target, source) in enumerate(zip(targets, sources)):
            if isinstance(source, Tensor) and source.device != target.device:
                is_direct = source.numel() * source.itemsize > SMALL_BYTES or (self.non_blocking and target.is_cpu)
                if not (copies_itself and is_direct):
                    strays.setdefault(target.device, []).append(number)
        edits: dict[torch.device, list[Edit]] = {}
        for edit in [edit for edit in self.edits if edit.strays()]:
            edits.setdefault(edit.memory()[0].device, []).append(edit)
        for device in [*strays, *[device for device in edits if device not in strays]]:
            numbers, waiting = strays.get(device, []), edits.get(device, [])
            moved = move_all([sources[n] for n in numbers] + [t for edit in waiting for t in edit.strays()], device)
            for number, tensor in zip(numbers, moved):
                sources[number] = tensor
            start = len(numbers)
            for edit in waiting:
                stop = start + len(edit.strays())
                edit.receive(moved[start:stop])
                start = stop

    def _check_twins(self) -> None:
        seen: dict[Any, Any] = {}
        for target, new in zip(self.targets, self.sources):
            if target.numel() and not target.is_meta:
                old = seen.setdefault((target.data_ptr(), target.shape, target.stride()), new)
                if old is not new and not _agree(old, new).item():
                    raise self.located(twins_error(), target)

    def _check_traced_twins(self) -> None:
        """Traced tensors have no addresses, so only the very same tensor is known for a twin."""
        seen: dict[Tensor, Any] = {}  # With `id` as the key, Dynamo would compile anew for each tensor.
        for target, new in zip(self.targets, self.sources):
            if target in seen:
                require(_agree(seen[target], new), _TWINS)
            seen[target] = new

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
        index, targets, sources = self.index, self.targets, self.sources
        if targets and self._wrote_in_bulk():
            return
        whole, eager, views = is_whole(index), is_eager(), makes_views(index)
        items = index if isinstance(index, tuple) else (index,)
        copies = None if views else Copies(_tensors_among(items))
        for target, source in zip(targets, sources):
            if eager:
                # Once an earlier write has put its base in a graph, torch takes a view for a leaf until this is read.
                _ = target.grad_fn
            if not isinstance(source, Tensor) and (whole or (views and eager)):
                (target if whole else target[index]).fill_(source)
            elif whole:
                target.copy_(source, self.non_blocking)
            elif copies is None:
                target[index] = source
            else:
                # Torch would copy a number to the device, and wait for that.
                source = source if isinstance(source, Tensor) else target.new_full((), source)
                signed(target)[with_tensors(items, copies.beside(target))] = signed(source)

    def _wrote_in_bulk(self) -> bool:
        index, targets, sources = self.index, self.targets, self.sources
        whole = is_whole(index)
        try:
            if self.in_bulk and (type(index) is int or makes_views(index)):
                foreach.by_kind(
                    lambda *lists: _copy_all(*lists, self.non_blocking),
                    [targets if whole else list(map(itemgetter(index), targets)), sources],
                )
                return True
            if whole and all([type(source) is int and source == 0 for source in sources]) and foreach.can_read(targets):
                foreach.by_kind(_zero_all, [targets])
                return True
        except RuntimeError:
            pass  # These forms refuse lazy conjugates and some dtypes. To write the same again does no harm.
        return False


def _tensors_among(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _agree(a: Any, b: Any) -> Tensor:
    """Whether two sources, which may be numbers and may lie on different devices, write the same."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        b = b.to(a.device)
    return torch.as_tensor((a == b) | ((a != a) & (b != b))).all()
