"""Pointwise maths on the values of a `Ragged`."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._pointwise import Bitwise, Function, Pointwise
from keyedbatch._ragged.flat import Flat
from keyedbatch._ragged.operands import paired
from keyedbatch._ragged.storage import Storage
from keyedbatch._rules.dtypes import cast, fill_value
from keyedbatch._sharing import locked


def _read(operand: Any) -> Any:
    if isinstance(operand, Storage):
        return operand._flat
    if isinstance(operand, Pointwise):
        raise TypeError("a Ragged cannot be combined with a container; pick one of its keys")
    return operand


class Maths(Bitwise, Storage):
    __slots__ = ()

    def _pointwise(self, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        with locked():  # All operands must be read at one moment.
            ours, operands, options = self._flat, [_read(arg) for arg in args], {k: _read(v) for k, v in kwargs.items()}
        lead = ours
        for operand in (*operands, *options.values()):
            if isinstance(operand, Flat) and operand is not ours and operand.ndim > lead.ndim:
                lead = operand
        out = options.get("out")
        if out is not None and not (isinstance(out, Flat) and out.ndim == lead.ndim):
            raise ValueError(f"out= takes a Ragged with the lengths of the result, {lead.describe()}")
        result = fn(*[paired(lead, x) for x in operands], **{key: paired(lead, x) for key, x in options.items()})
        return self if result is ours.values else self._of(lead.with_values(result))

    def _pointwise_in_place(self, fn: Function, fn_: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with locked():
            lead = self._flat
            operands = [lead.values, *[paired(lead, _read(arg)) for arg in args[1:]]]
            options = {key: paired(lead, _read(option)) for key, option in kwargs.items()}
            with_grad = any([getattr(operand, "requires_grad", False) for operand in (*operands, *options.values())])
            finish = self._plan_values_write(lead.values, with_grad=with_grad)
            fn_(*operands, **options)
            finish.commit()

    def where(self, condition: Any, other: Any) -> Self:
        """Our values where `condition` is True, and `other` elsewhere. Each is a `Ragged`, or broadcasts.

        >>> r = kb.Ragged([[1, 2], [3]])
        >>> r.where(r > 1, 0).tolist(), torch.where(torch.tensor([[True], [False]]), r, -r).tolist()
        ([[0, 2], [3]], [[1, 2], [-3]])
        """
        return self._pointwise(torch.where, (condition, self, other), {})

    def _filling(self, value: complex | Tensor) -> Any:
        return cast(value, self.dtype) if isinstance(value, Tensor) else fill_value(value, self.dtype)

    def masked_fill(self, mask: Any, value: complex | Tensor) -> Self:
        """A copy with `value`, which the dtype must be able to hold, where `mask` is True."""
        return self._pointwise(torch.masked_fill, (self, mask, self._filling(value)), {})

    def masked_fill_(self, mask: Any, value: complex | Tensor) -> Self:
        """`masked_fill`, in place."""
        self._pointwise_in_place(torch.masked_fill, Tensor.masked_fill_, (self, mask, self._filling(value)), {})
        return self
