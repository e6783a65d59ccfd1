"""Devices, dtypes, memory and gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device
from typing_extensions import Self

from keyedbatch._core import casts
from keyedbatch._core.engine import map_tensors
from keyedbatch._core.node import leaves_of, tensors_of
from keyedbatch._core.shared_memory import share_memory
from keyedbatch._core.structure import copy_nodes
from keyedbatch._moves import Casts, Move, suits
from keyedbatch._ops.apply import Apply
from keyedbatch._ragged.ragged import Ragged, values_of
from keyedbatch._rules.dims import as_size, spread
from keyedbatch._rules.dtypes import is_inexact
from keyedbatch._rules.errors import locate
from keyedbatch._writes.rows import write_rows


def _grad(leaf: Tensor | Ragged) -> Tensor | Ragged | None:
    if isinstance(leaf, Tensor):
        return leaf.grad
    return None if leaf.values.grad is None else leaf.with_values(leaf.values.grad)


class Cast(Casts, Apply):
    __slots__ = ()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the tensors, with the arguments of `Tensor.to`. A floating dtype touches floating leaves only.

        If nothing changes, the result shares every leaf. Otherwise it shares none.

        >>> b = BatchedDict(x=[0.5], ids=[257]).to("cpu", torch.bfloat16)
        >>> b["x"].dtype, b["ids"]
        (torch.bfloat16, tensor([257]))
        """
        return casts.move(self, Move(args, kwargs, spare_integers=True))

    def pin_memory(self) -> Self:
        """Copy into pinned memory. `DataLoader(pin_memory=True)` calls this."""
        return casts.pin(self)

    def share_memory_(self) -> Self:
        """Move the tensors to shared memory, so that other processes see writes to them.

        They cannot share columns, or the lengths of a `Ragged`, so writes that would change those are then refused.
        """
        share_memory(self)
        return self

    def record_stream(self, stream: torch.Stream) -> Self:
        """Mark the tensors on the stream's device as in use by it."""
        raggeds = [leaf for _, leaf in leaves_of(self) if isinstance(leaf, Ragged)]
        for tensor in tensors_of(self) + [tensor for ragged in raggeds for tensor in ragged._hidden_tensors()]:
            if tensor.device == stream.device:
                tensor.record_stream(stream)
        return self

    def contiguous(self, memory_format: torch.memory_format | None = None) -> Self:
        """Make every tensor contiguous, in `memory_format` where its rank suits that."""

        def format_of(tensor: Tensor) -> torch.memory_format:
            return (
                memory_format if memory_format is not None and suits(memory_format, tensor) else torch.contiguous_format
            )

        if all([tensor.is_contiguous(memory_format=format_of(tensor)) for tensor in tensors_of(self)]):
            return copy_nodes(self)
        return casts.convert(self, casts.once(lambda tensor: tensor.clone(memory_format=format_of(tensor))))

    def clone(self, *, memory_format: torch.memory_format | None = None) -> Self:
        """Copy all tensors and columns, with the lists, dicts and arrays that a column's items are made of."""
        return casts.clone(self, memory_format=memory_format)

    def detach(self) -> Self:
        """The same data, outside autograd."""
        return casts.detach(self)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on the floating leaves.

        >>> b = BatchedDict(x=[3.0], ids=[1]).requires_grad_()
        >>> (b["x"] ** 2).sum().backward()
        >>> b.grad.to_dict()
        {'x': tensor([6.]), 'ids': None}
        """
        tensors = []
        for path, leaf in leaves_of(self):
            tensor = values_of(leaf)
            if isinstance(tensor, Tensor) and is_inexact(tensor.dtype) and tensor.requires_grad != requires_grad:
                if not tensor.is_leaf or (tensor.is_inference() and not torch.is_inference_mode_enabled()):
                    remedy = "clone()" if tensor.is_leaf else "detach()"
                    raise locate(ValueError(f"requires_grad is fixed for this tensor; use {remedy}"), *path)
                tensors.append(tensor)
        for tensor in tensors:
            tensor.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Self:
        """Each leaf's gradient, or None where it has none."""
        return self.apply(_grad)

    @property
    def nbytes(self) -> int:
        """The bytes in all tensors' elements."""
        return sum([tensor.numel() * tensor.element_size() for tensor in tensors_of(self)])

    def copy_(self, src: Mapping[str, Any], non_blocking: bool = False) -> Self:
        """Write the values of `src`, which has the same keys, into the existing leaves."""
        write_rows(self, (), src, non_blocking=non_blocking)
        return self

    def fill_(self, value: complex) -> Self:
        """Fill every tensor with a number."""
        write_rows(self, (), value)
        return self

    def zero_(self) -> Self:
        """Fill every tensor with 0."""
        return self.fill_(0)

    def _new(self, make: Any, sizes: Sequence[Any], device: Device) -> Self:
        size, ndim = as_size(spread(sizes)), self._ndim

        def new(leaf: Tensor | Ragged) -> Any:
            if isinstance(leaf, Ragged):
                return Ragged._settled(leaf._flat.lowered(ndim).blank(size)).to(device=device)
            where = leaf.device if device is None else device
            return make((*size, *leaf.shape[ndim:]), dtype=leaf.dtype, device=where)

        return map_tensors(
            self, new, lambda old: (*size, *old[ndim:]), () if len(size) == ndim else (None,) * len(size)
        )

    def new_zeros(self, *sizes: int | Sequence[int], size: Sequence[int] | None = None, device: Device = None) -> Self:
        """Zeros with these keys, features and dtypes, in another batch size. Columns hold None; ragged rows are empty.

        >>> buffer = BatchedDict(obs=torch.ones(1, 5), id=["a"]).new_zeros(3)
        >>> buffer["obs"].shape, buffer["id"]
        (torch.Size([3, 5]), [None, None, None])
        """
        return self._new(torch.zeros, sizes if size is None else size, device)

    def new_empty(self, *sizes: int | Sequence[int], size: Sequence[int] | None = None, device: Device = None) -> Self:
        """Like `new_zeros`, but the tensors are not initialised."""
        return self._new(torch.empty, sizes if size is None else size, device)
