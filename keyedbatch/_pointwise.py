"""The pointwise family, shared by `BatchedDict` and `Ragged`: operators, methods and torch functions."""

import operator
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from keyedbatch._private import CHECKPOINT, call_checkpoint, name_of, traced_operator

Function: TypeAlias = Callable[..., Any]
T = TypeVar("T")


class _Method(Protocol):
    """Tells type checkers that a method made below returns the class it is called on."""

    def __get__(self, instance: T, owner: Any = None, /) -> Callable[..., T]: ...


def named(method: Function, name: str, doc: str) -> _Method:
    method.__name__ = method.__qualname__ = name
    method.__doc__ = doc
    return cast(_Method, method)


def _method(fn: Function) -> _Method:
    def method(self: "Pointwise", *args: Any, **kwargs: Any) -> Any:
        return self._pointwise(fn, (self, *args), kwargs)

    return named(method, fn.__name__, f"`{fn.__name__}` of every element.")


def _reflected(fn: Function) -> _Method:
    def method(self: "Pointwise", other: Any) -> Any:
        return self._pointwise(fn, (other, self), {})

    return named(method, fn.__name__, f"`{fn.__name__}` with the operands swapped.")


def _in_place(fn: Function, fn_: Function) -> _Method:
    def method(self: "Pointwise", *args: Any, **kwargs: Any) -> Any:
        self._pointwise_in_place(fn, fn_, (self, *args), kwargs)
        return self

    return named(method, fn_.__name__, f"`{fn.__name__}` of every element, in place.")


class Pointwise:
    """Gives a class every pointwise operation in return for two methods."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `array + x` call `x.__radd__`.

    def _pointwise(self, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        """Return `fn(*args, **kwargs)`, where `self` is among the arguments."""
        raise NotImplementedError

    def _pointwise_in_place(self, fn: Function, fn_: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Write `fn(*args, **kwargs)` into `self`, which is `args[0]`. `fn_` is the in-place form of `fn`."""
        raise NotImplementedError

    __add__ = _method(operator.add)
    __radd__ = _reflected(operator.add)
    __iadd__ = _in_place(operator.add, operator.iadd)
    __sub__ = _method(operator.sub)
    __rsub__ = _reflected(operator.sub)
    __isub__ = _in_place(operator.sub, operator.isub)
    __mul__ = _method(operator.mul)
    __rmul__ = _reflected(operator.mul)
    __imul__ = _in_place(operator.mul, operator.imul)
    __truediv__ = _method(operator.truediv)
    __rtruediv__ = _reflected(operator.truediv)
    __itruediv__ = _in_place(operator.truediv, operator.itruediv)
    __floordiv__ = _method(operator.floordiv)
    __rfloordiv__ = _reflected(operator.floordiv)
    __ifloordiv__ = _in_place(operator.floordiv, operator.ifloordiv)
    __mod__ = _method(operator.mod)
    __rmod__ = _reflected(operator.mod)
    __imod__ = _in_place(operator.mod, operator.imod)
    __pow__ = _method(operator.pow)
    __rpow__ = _reflected(operator.pow)
    __ipow__ = _in_place(operator.pow, operator.ipow)
    __lt__ = _method(operator.lt)
    __le__ = _method(operator.le)
    __gt__ = _method(operator.gt)
    __ge__ = _method(operator.ge)
    __neg__ = _method(operator.neg)
    __pos__ = _method(operator.pos)
    __invert__ = _method(operator.invert)
    __abs__ = _method(torch.abs)

    abs = _method(torch.abs)
    acos = _method(torch.acos)
    acosh = _method(torch.acosh)
    add = _method(torch.add)
    addcdiv = _method(torch.addcdiv)
    addcmul = _method(torch.addcmul)
    angle = _method(torch.angle)
    asin = _method(torch.asin)
    asinh = _method(torch.asinh)
    atan = _method(torch.atan)
    atan2 = _method(torch.atan2)
    atanh = _method(torch.atanh)
    bitwise_and = _method(torch.bitwise_and)
    bitwise_left_shift = _method(torch.bitwise_left_shift)
    bitwise_not = _method(torch.bitwise_not)
    bitwise_or = _method(torch.bitwise_or)
    bitwise_right_shift = _method(torch.bitwise_right_shift)
    bitwise_xor = _method(torch.bitwise_xor)
    ceil = _method(torch.ceil)
    clamp = _method(torch.clamp)
    clamp_max = _method(torch.clamp_max)
    clamp_min = _method(torch.clamp_min)
    clip = _method(torch.clip)
    conj_physical = _method(torch.conj_physical)
    copysign = _method(torch.copysign)
    cos = _method(torch.cos)
    cosh = _method(torch.cosh)
    deg2rad = _method(torch.deg2rad)
    digamma = _method(torch.digamma)
    div = _method(torch.div)
    eq = _method(torch.eq)
    erf = _method(torch.erf)
    erfc = _method(torch.erfc)
    erfinv = _method(torch.erfinv)
    exp = _method(torch.exp)
    exp2 = _method(torch.exp2)
    expm1 = _method(torch.expm1)
    float_power = _method(torch.float_power)
    floor = _method(torch.floor)
    floor_divide = _method(torch.floor_divide)
    fmax = _method(torch.fmax)
    fmin = _method(torch.fmin)
    fmod = _method(torch.fmod)
    frac = _method(torch.frac)
    gcd = _method(torch.gcd)
    ge = _method(torch.ge)
    gt = _method(torch.gt)
    heaviside = _method(torch.heaviside)
    hypot = _method(torch.hypot)
    i0 = _method(torch.i0)
    isclose = _method(torch.isclose)
    isfinite = _method(torch.isfinite)
    isinf = _method(torch.isinf)
    isnan = _method(torch.isnan)
    isneginf = _method(torch.isneginf)
    isposinf = _method(torch.isposinf)
    isreal = _method(torch.isreal)
    lcm = _method(torch.lcm)
    ldexp = _method(torch.ldexp)
    le = _method(torch.le)
    lerp = _method(torch.lerp)
    lgamma = _method(torch.lgamma)
    log = _method(torch.log)
    log10 = _method(torch.log10)
    log1p = _method(torch.log1p)
    log2 = _method(torch.log2)
    logaddexp = _method(torch.logaddexp)
    logaddexp2 = _method(torch.logaddexp2)
    logical_and = _method(torch.logical_and)
    logical_not = _method(torch.logical_not)
    logical_or = _method(torch.logical_or)
    logical_xor = _method(torch.logical_xor)
    logit = _method(torch.logit)
    lt = _method(torch.lt)
    maximum = _method(torch.maximum)
    minimum = _method(torch.minimum)
    mul = _method(torch.mul)
    nan_to_num = _method(torch.nan_to_num)
    ne = _method(torch.ne)
    neg = _method(torch.neg)
    nextafter = _method(torch.nextafter)
    positive = _method(torch.positive)
    pow = _method(torch.pow)
    rad2deg = _method(torch.rad2deg)
    reciprocal = _method(torch.reciprocal)
    relu = _method(torch.relu)
    remainder = _method(torch.remainder)
    round = _method(torch.round)
    rsqrt = _method(torch.rsqrt)
    sgn = _method(torch.sgn)
    sigmoid = _method(torch.sigmoid)
    sign = _method(torch.sign)
    signbit = _method(torch.signbit)
    sin = _method(torch.sin)
    sinc = _method(torch.sinc)
    sinh = _method(torch.sinh)
    sqrt = _method(torch.sqrt)
    square = _method(torch.square)
    sub = _method(torch.sub)
    tan = _method(torch.tan)
    tanh = _method(torch.tanh)
    true_divide = _method(torch.true_divide)
    trunc = _method(torch.trunc)
    xlogy = _method(torch.xlogy)

    empty_like = _method(torch.empty_like)
    full_like = _method(torch.full_like)
    ones_like = _method(torch.ones_like)
    rand_like = _method(torch.rand_like)
    randint_like = _method(torch.randint_like)
    randn_like = _method(torch.randn_like)
    zeros_like = _method(torch.zeros_like)

    abs_ = _in_place(torch.abs, Tensor.abs_)
    add_ = _in_place(torch.add, Tensor.add_)
    addcdiv_ = _in_place(torch.addcdiv, Tensor.addcdiv_)
    addcmul_ = _in_place(torch.addcmul, Tensor.addcmul_)
    ceil_ = _in_place(torch.ceil, Tensor.ceil_)
    clamp_ = _in_place(torch.clamp, Tensor.clamp_)
    clamp_max_ = _in_place(torch.clamp_max, Tensor.clamp_max_)
    clamp_min_ = _in_place(torch.clamp_min, Tensor.clamp_min_)
    clip_ = _in_place(torch.clip, Tensor.clip_)
    cos_ = _in_place(torch.cos, Tensor.cos_)
    div_ = _in_place(torch.div, Tensor.div_)
    exp_ = _in_place(torch.exp, Tensor.exp_)
    expm1_ = _in_place(torch.expm1, Tensor.expm1_)
    floor_ = _in_place(torch.floor, Tensor.floor_)
    floor_divide_ = _in_place(torch.floor_divide, Tensor.floor_divide_)
    fmod_ = _in_place(torch.fmod, Tensor.fmod_)
    lerp_ = _in_place(torch.lerp, Tensor.lerp_)
    log_ = _in_place(torch.log, Tensor.log_)
    log1p_ = _in_place(torch.log1p, Tensor.log1p_)
    mul_ = _in_place(torch.mul, Tensor.mul_)
    nan_to_num_ = _in_place(torch.nan_to_num, Tensor.nan_to_num_)
    neg_ = _in_place(torch.neg, Tensor.neg_)
    pow_ = _in_place(torch.pow, Tensor.pow_)
    reciprocal_ = _in_place(torch.reciprocal, Tensor.reciprocal_)
    relu_ = _in_place(torch.relu, Tensor.relu_)
    remainder_ = _in_place(torch.remainder, Tensor.remainder_)
    round_ = _in_place(torch.round, Tensor.round_)
    rsqrt_ = _in_place(torch.rsqrt, Tensor.rsqrt_)
    sigmoid_ = _in_place(torch.sigmoid, Tensor.sigmoid_)
    sign_ = _in_place(torch.sign, Tensor.sign_)
    sin_ = _in_place(torch.sin, Tensor.sin_)
    sqrt_ = _in_place(torch.sqrt, Tensor.sqrt_)
    square_ = _in_place(torch.square, Tensor.square_)
    sub_ = _in_place(torch.sub, Tensor.sub_)
    tanh_ = _in_place(torch.tanh, Tensor.tanh_)
    trunc_ = _in_place(torch.trunc, Tensor.trunc_)


class Bitwise(Pointwise):
    """The operators that combine masks. A container cannot have them, since a dict's `|` is a union of keys."""

    __slots__ = ()

    __and__ = _method(operator.and_)
    __rand__ = _reflected(operator.and_)
    __iand__ = _in_place(operator.and_, operator.iand)
    __or__ = _method(operator.or_)
    __ror__ = _reflected(operator.or_)
    __ior__ = _in_place(operator.or_, operator.ior)
    __xor__ = _method(operator.xor)
    __rxor__ = _reflected(operator.xor)
    __ixor__ = _in_place(operator.xor, operator.ixor)


# Torch functions are known by name, which covers `torch.relu`, `Tensor.relu` and `F.relu` alike.
_WITHOUT_METHOD = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh divide fix greater greater_equal less less_equal
    multiply negative not_equal rsub subtract
    _threshold alpha_dropout celu dropout elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid
    mish relu6 rrelu selu silu softplus softshrink softsign tanhshrink threshold
    special_digamma special_entr special_erf special_erfc special_erfcx special_erfinv special_exp2 special_expit
    special_expm1 special_gammaln special_log1p special_log_ndtr special_logit special_ndtr special_ndtri special_xlogy
"""
FUNCTIONS = dict.fromkeys(
    [*_WITHOUT_METHOD.split(), *(name for name in vars(Pointwise) if "_" not in (name[0], name[-1]))]
)

# The Tensor methods that `tensor - x` and, under Dynamo, `x - tensor` arrive as, and the method of `x` to call.
_OPERATORS = {
    "__floordiv__": "__rfloordiv__",
    "__rsub__": "__sub__",
    "__rdiv__": "__truediv__",
    "__rtruediv__": "__truediv__",
    "__rfloordiv__": "__floordiv__",
    "__rmod__": "__mod__",
    "__rpow__": "__pow__",
    "__eq__": "__eq__",
    "__ne__": "__ne__",
}
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor")
_OPERATOR_FUNCTIONS = {name: getattr(operator, name) for name in ("eq", "ne", *_IN_PLACE_OPERATORS)}


def dispatch_pointwise(kind: type[Pointwise], func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a pointwise torch function on the arguments of class `kind`. Return NotImplemented for any other."""
    name = name_of(func)
    if name[-1] == "_" and name[:-1] in FUNCTIONS and args and isinstance(args[0], kind) and hasattr(Pointwise, name):
        return getattr(args[0], name)(*args[1:], **kwargs)
    if len(args) == 2 and isinstance(args[0], np.ndarray):  # Dynamo treats `x += array` as it treats `x += tensor`.
        args = (torch.as_tensor(args[0]), args[1])
    if name == CHECKPOINT:
        return call_checkpoint(func, args, kwargs)
    if len(args) == 2 and isinstance(args[0], Tensor) and isinstance(args[1], kind):
        if torch.compiler.is_dynamo_compiling() and not name.startswith("__i") and name[-2:].count("_") != 1:
            traced = traced_operator()
            if traced is None:
                raise TypeError("this torch cannot tell `x += tensor` from `x + tensor`; call add_() or add()")
            if traced in _IN_PLACE_OPERATORS:
                return getattr(args[1], f"__{traced}__")(args[0])
        if name in _OPERATORS:
            return getattr(args[1], _OPERATORS[name])(args[0])
        if func is Tensor.eq or func is Tensor.ne:  # `tensor == x`
            return getattr(args[1], f"__{name}__")(args[0])
    owners = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, kind)]
    if not owners:
        return NotImplemented
    owner = owners[0]
    # Strict export sends `x += tensor` and `x == tensor` as functions of the operator module.
    if name in _OPERATOR_FUNCTIONS and func is _OPERATOR_FUNCTIONS[name] and args[0] is owner:
        return getattr(owner, f"__{name}__")(*args[1:])
    if name in FUNCTIONS or name in ("truediv", "floordiv", "mod"):
        if not kwargs.get("inplace"):
            return owner._pointwise(func, args, kwargs)
        options = {**kwargs, "inplace": False}
        owner._pointwise_in_place(func, lambda t, *rest, **_: func(t, *rest, **kwargs), args, options)
        return owner
    return NotImplemented
