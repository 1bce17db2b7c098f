"""Arithmetic, comparisons, casts and activations."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ..fold import is_plain
from ..value import Call, Refused, Unknown, Value, dtype_of
from .table import rule


@rule("Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Relu", "Round", "Sigmoid", "Sin", "Sqrt")
@rule("Tanh", "Add", "Div", "Mul", "Sub", "And", "Not", "Or", "Xor", "Where")
@rule("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def pointwise(call: Call) -> Value:
    return call.graph.primitive(call.op, *call.inputs)


@rule("Abs")
def absolute(call: Call) -> Value:
    return call[0] if call[0].dtype.kind == "u" else call.graph.primitive("Abs", call[0])


@rule("BitShift")
def shift(call: Call) -> Value:
    """torch-mlir shifts to the right as if the top bit were a sign."""
    x, places = call[0], call[1]
    if call.get("direction") == "LEFT" or x.dtype.kind != "u":
        return call.graph.primitive(call.op, x, places, **call.attributes)
    bits = 8 * x.dtype.itemsize
    powers = x.like([1 << place for place in range(bits)])
    return (places < bits).where(x / powers.take(places.op("Min", bits - 1)), 0)


@rule("Equal")
def equal(call: Call) -> Value:
    """torch-mlir takes a value to equal itself, which a NaN does not."""
    a, b = call[0], call[1]
    if a.const is None and b.const is None and a.is_float:
        return (a <= b) & (a >= b)
    return call.graph.primitive("Equal", a, b)


def _float_remainder(a: Value, b: Value) -> Value:
    """torch-mlir computes `a - trunc(a / b) * b`. In f64 that is exact for narrower operands while
    the quotient has at most 29 bits, so their 277 bits of range are taken 28 at a time."""
    rest, divisor = a.cast(np.float64), b.cast(np.float64)
    for step in reversed(range(1 if a.dtype == np.float64 else 10)):
        rest = a.graph.primitive("Mod", rest, divisor * 2.0 ** (28 * step), fmod=1)
    return (a.op("Abs") < b.op("Abs")).where(a, rest.cast(a.dtype))


@rule("Mod")
def modulo(call: Call) -> Value:
    a, b = call[0], call[1]
    rest = _float_remainder(a, b) if a.is_float else call.graph.primitive("Mod", a, b, fmod=1)
    if call.get("fmod") or a.dtype.kind == "u":
        return rest
    differs = (rest < 0).op("Xor", b < 0) & ~rest.equals(0)
    return differs.where(rest + b, rest)


@rule("Pow")
def power(call: Call) -> Value:
    x, y = call[0], call[1]
    if y.const is not None and y.size == 1 and y.rank <= x.rank and y.const.item() in (1, 2, 3):
        return functools.reduce(Value.__mul__, [x] * int(y.const.item()))
    if x.is_float:
        return call.graph.primitive("Pow", x, y.cast(x.dtype))
    result = call.graph.primitive("Pow", x.cast(np.float64), y.cast(np.float64))
    return result.cast(x.dtype)


@rule("Max", "Min", "Sum")
def variadic(call: Call) -> Value:
    op = "Add" if call.op == "Sum" else call.op
    result: Value = functools.reduce(lambda a, b: call.graph.primitive(op, a, b), call.inputs)
    return result


@rule("Mean")
def mean(call: Call) -> Value:
    return call.graph.op("Sum", *call.inputs) / len(call.inputs)


@rule("Clip")
def clip(call: Call) -> Value:
    x = call[0]
    for op, bound in (("Max", call.optional(1)), ("Min", call.optional(2))):
        x = x if bound is None else x.op(op, bound.reshape([]))
    return x


@rule("Cast", "CastLike")
def cast(call: Call) -> Value:
    x = call[0]
    to = call[1].type.tensor_type.elem_type if call.op == "CastLike" else call.get("to")
    if not to:
        raise Unknown
    dtype = dtype_of(to)
    if dtype == x.dtype:
        return x
    if not is_plain(dtype):
        raise Refused(f"torch-mlir does not round and saturate a cast to {dtype.name} as ONNX does")
    return ~x.equals(0) if dtype.kind == "b" else call.graph.primitive("Cast", x, to=to)


@rule("BitCast")
def bit_cast(call: Call) -> Value:
    x, dtype = call[0], dtype_of(call.get("to"))
    if x.const is not None:
        return call.graph.constant(x.const.copy().view(dtype))
    if x.dtype == dtype or x.dtype.kind in "biu" and dtype.kind in "biu":
        return x.cast(dtype)
    return call.graph.primitive("BitCast", x, to=call.get("to"))


@rule("IsNaN")
def is_nan(call: Call) -> Value:
    return ~(call[0] <= math.inf)


@rule("IsInf")
def is_inf(call: Call) -> Value:
    above = call[0].equals(math.inf if call.get("detect_positive", 1) else math.nan)
    return above | call[0].equals(-math.inf if call.get("detect_negative", 1) else math.nan)


@rule("Sign")
def sign(call: Call) -> Value:
    x = call[0]
    return (x > 0).where(1, x if x.dtype.kind == "u" else (x < 0).where(-1, x))


@rule("PRelu")
def parametric_relu(call: Call) -> Value:
    return (call[0] < 0).where(call[0] * call[1], call[0])


def _log1p(x: Value) -> Value:
    """Kahan's form, which keeps the digits of a small `x`."""
    total = x + 1
    return (total.equals(1) | x.equals(math.inf)).where(x, total.op("Log") * (x / (total - 1)))


def _expm1(x: Value) -> Value:
    grown = x.op("Exp")
    near = grown.equals(1).where(x, (grown - 1) * (x / grown.op("Log")))
    return (x.op("Abs") < 0.5).where(near, grown - 1)


def _softplus(x: Value) -> Value:
    return x.op("Max", 0) + _log1p((-x.op("Abs")).op("Exp"))


def _gelu(x: Value, call: Call) -> Value:
    if call.get("approximate", "none") == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).op("Tanh") + 1)
    # Far below zero, 1 + erf has few digits left. There a continued fraction of the tail is better.
    square = x * x
    u = 1 / square
    fraction = ((u * 33 + 14) * u + 1) / (((u * 15 + 45) * u + 15) * u + 1)
    tail = (square * -0.5).op("Exp") * fraction * (-1 / math.sqrt(2 * math.pi))
    return (x < -3).where(tail, x * 0.5 * ((x * math.sqrt(0.5)).op("Erf") + 1))


def _selu(x: Value, call: Call) -> Value:
    below = _expm1(x) * call.get("alpha", 1.6732632423543772)
    return (x > 0).where(x, below) * call.get("gamma", 1.0507009873554805)


ACTIVATIONS: dict[str, Callable[[Value, Call], Value]] = {
    "Celu": lambda x, c: (x > 0).where(x, _expm1(x / c.get("alpha", 1.0)) * c.get("alpha", 1.0)),
    "Elu": lambda x, c: (x < 0).where(_expm1(x) * c.get("alpha", 1.0), x),
    "Expm1": lambda x, c: _expm1(x),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, c: (x * c.get("alpha", 0.2) + c.get("beta", 0.5)).clip(0, 1),
    "HardSwish": lambda x, c: x * (x * (1 / 6) + 0.5).clip(0, 1),
    "LeakyRelu": lambda x, c: (x < 0).where(x * c.get("alpha", 0.01), x),
    "Log1p": lambda x, c: _log1p(x),
    "Mish": lambda x, c: x * _softplus(x).op("Tanh"),
    "Reciprocal": lambda x, c: 1 / x,
    "Selu": _selu,
    "Softplus": lambda x, c: _softplus(x),
    "Softsign": lambda x, c: x / (x.op("Abs") + 1),
    "Tan": lambda x, c: x.op("Sin") / x.op("Cos"),
    "ThresholdedRelu": lambda x, c: (x > c.get("alpha", 1.0)).where(x, 0),
}


@rule(*ACTIVATIONS)
def activation(call: Call) -> Value:
    return ACTIVATIONS[call.op](call[0].widened(), call).cast(call[0].dtype)
