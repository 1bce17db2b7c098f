"""Reductions, and the normalisations that are made of them."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..value import Call, Refused, Unknown, Value
from .table import rule

OLD_HARDMAX = "HardmaxBeforeOpset13"


def extreme(dtype: Any, highest: bool) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if dtype.kind == "b" else math.inf if highest else -math.inf


def _basic(how: str, x: Value, axes: list[int]) -> Value:
    """A sum, product, maximum or minimum that keeps the rank."""
    axes = [axis for axis in axes if not x.shape or x.shape[axis] != 1]
    if not axes:
        return x
    if x.is_static and x.size == 0:
        identity = {"Sum": 0, "Prod": 1}.get(how, extreme(x.dtype, how == "Min"))
        dims = [1 if axis in axes else length for axis, length in enumerate(x.dims)]
        return x.graph.full(dims, identity, x.dtype)
    if x.dtype.kind == "b":
        return _basic(how, x.cast(np.int32), axes) > 0
    # ONNX reduces few narrow integers, and torch-mlir starts an unsigned maximum from a signed limit.
    if x.dtype.kind in "iu" and x.dtype.itemsize < 4 or x.dtype == np.uint32:
        return _basic(how, x.cast(np.int32 if x.dtype.itemsize < 4 else np.int64), axes).cast(x.dtype)
    if x.dtype == np.uint64 and how in ("Max", "Min"):
        return _basic(how, (x + 2**63).cast(np.int64), axes).cast(x.dtype) + 2**63
    if how != "Prod":
        return x.graph.primitive(f"Reduce{how}", x, axes, keepdims=1)
    for axis in axes:
        while (length := x.dim(axis)) > 1:
            half = length // 2
            paired = x.slice(axis, 0, half) * x.slice(axis, half, 2 * half)
            x = x.graph.concat([paired, x.slice(axis, 2 * half, length)], axis)
    return x


def _root(x: Value) -> Value:
    return (x if x.is_float else x.cast(np.float64)).op("Sqrt")


def _log_sum_exp(x: Value, axes: list[int]) -> Value:
    top = _basic("Max", x, axes)
    top = (top.op("Abs") < math.inf).where(top, 0)
    return _basic("Sum", (x - top).op("Exp"), axes).op("Log") + top


REDUCTIONS: dict[str, Callable[[Value, list[int]], Value]] = {
    "ReduceL1": lambda x, axes: _basic("Sum", x.op("Abs"), axes),
    "ReduceL2": lambda x, axes: _root(_basic("Sum", x * x, axes)),
    "ReduceLogSum": lambda x, axes: _basic("Sum", x, axes).op("Log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": functools.partial(_basic, "Max"),
    "ReduceMean": lambda x, axes: _basic("Sum", x, axes) / math.prod(map(x.dim, axes)),
    "ReduceMin": functools.partial(_basic, "Min"),
    "ReduceProd": functools.partial(_basic, "Prod"),
    "ReduceSum": functools.partial(_basic, "Sum"),
    "ReduceSumSquare": lambda x, axes: _basic("Sum", x * x, axes),
}


@rule(*REDUCTIONS)
def reduction(call: Call) -> Value:
    x, given, keep = call[0], call.optional(1), call.get("keepdims", 1)

    def dims_after(axes: Any) -> list[int]:
        return [1 if a in axes else n for a, n in enumerate(x.dims) if keep or a not in axes]

    def over(axes: Any) -> Value:
        result = REDUCTIONS[call.op](x.widened(), sorted(set(axes))).cast(x.dtype)
        if keep or not axes:
            return result
        return call.graph.op("Squeeze", result, sorted(set(axes)))

    if given is None or given.size == 0:
        return over([] if call.get("noop_with_empty_axes") else range(x.rank))
    if given.const is not None:
        return over([x.axis(axis) for axis in given.ints()])
    # The axes come at run time: choose among those that give the declared shape.
    choices = itertools.combinations(range(x.rank), given.size)
    choices_left = [axes for axes in choices if dims_after(axes) == call.declared_dims()]
    if not 0 < len(choices_left) <= 16:
        raise Unknown
    bits = call.graph.constant([1 << axis for axis in range(x.rank)], np.int64)
    chosen = bits.take(given).reduce("Sum", [0], keep=False)
    result = over(choices_left[0])
    for axes in choices_left[1:]:
        result = chosen.equals(sum(1 << axis for axis in axes)).where(over(axes), result)
    return result


@rule("ArgMax", "ArgMin")
def arg_extreme(call: Call) -> Value:
    x = call[0]
    axis = x.axis(call.get("axis", 0))
    hit = x.equals(x.reduce(call.op[3:], [axis]))
    hit = hit | x.op("IsNaN") if x.is_float else hit
    places = call.graph.iota(x.dim(axis)).along(axis, x.rank)
    how, miss = ("Max", 0) if call.get("select_last_index") else ("Min", x.dim(axis) - 1)
    return hit.where(places, miss).reduce(how, [axis], call.get("keepdims", 1))


@rule("Hardmax")
def hardmax(call: Call) -> Value:
    x = call[0]
    axis = x.axis(call.get("axis", -1))
    places = call.graph.iota(x.dim(axis)).along(axis, x.rank)
    return x.op("ArgMax", axis=axis).equals(places).cast(x.dtype)


@rule(OLD_HARDMAX)
def old_hardmax(call: Call) -> Value:
    return call[0].op("Flatten", axis=call.get("axis", 1)).op("Hardmax").reshape(call[0].dims)


@rule("Softmax", "LogSoftmax")
def softmax(call: Call) -> Value:
    x = call[0].widened()
    axes = [x.axis(call.get("axis", -1))]
    shifted = x - x.reduce("Max", axes)
    grown = shifted.op("Exp")
    if call.op == "Softmax":
        return (grown / grown.reduce("Sum", axes)).cast(call[0].dtype)
    # The maximum's 1 stays out of the sum, where it would swallow the small terms.
    is_top = shifted.equals(0)
    rest = is_top.where(0, grown).reduce("Sum", axes) + (is_top.cast(x.dtype).reduce("Sum", axes) - 1)
    return (shifted - rest.op("Log1p")).cast(call[0].dtype)


@rule("CumSum", "CumProd")
def cumulative(call: Call) -> Value:
    x, (op, identity) = call[0], ("Add", 0) if call.op == "CumSum" else ("Mul", 1)

    def shifted(value: Value, axis: int, by: int) -> Value:
        pads = [by if other == axis else 0 for other in range(x.rank)]
        back = [-pad for pad in pads]
        return value.pad(*((back, pads) if call.get("reverse") else (pads, back)), identity)

    def along(axis: int) -> Value:
        total = shifted(x.widened(), axis, 1 if call.get("exclusive") else 0)
        for step in range((x.dim(axis) - 1).bit_length()):
            total = total.op(op, shifted(total, axis, 1 << step))
        return total.cast(x.dtype)

    if call[1].const is not None:
        return along(x.axis(call[1].ints()[0]))
    chosen, result = call[1].reshape([]), along(0)
    for axis in range(1, x.rank):
        result = (chosen.equals(axis) | chosen.equals(axis - x.rank)).where(along(axis), result)
    return result


def _moments(x: Value, axes: list[int]) -> tuple[Value, Value, Value]:
    """The mean, `x` less that, and the variance."""
    mean = x.reduce("Mean", axes)
    centred = x - mean
    return mean, centred, (centred * centred).reduce("Mean", axes)


@rule("LayerNormalization")
def layer_normalization(call: Call) -> list[Value]:
    x, bias = call[0].widened(), call.optional(2)
    mean, centred, variance = _moments(x, list(range(x.axis(call.get("axis", -1)), x.rank)))
    inverse = 1 / (variance + call.get("epsilon", 1e-5)).op("Sqrt")
    result = centred * inverse * call[1].cast(x.dtype)
    result = result if bias is None else result + bias.cast(x.dtype)
    return [result.cast(call[0].dtype), mean.cast(np.float32), inverse.cast(np.float32)]


@rule("BatchNormalization")
def batch_normalization(call: Call) -> list[Value]:
    x, running = call[0].widened(), []
    channel = min(1, x.rank - 1)
    scale, bias, mean, variance = (call[i].cast(x.dtype).along(channel, x.rank) for i in range(1, 5))
    if call.get("training_mode"):
        now_mean, _, now_variance = _moments(x, [a for a in range(x.rank) if a != channel])
        momentum = call.get("momentum", 0.9)
        for old, now in ((mean, now_mean), (variance, now_variance)):
            running.append((old * momentum + now * (1 - momentum)).reshape([-1]).cast(call[3].dtype))
        mean, variance = now_mean, now_variance
    factor = scale / (variance + call.get("epsilon", 1e-5)).op("Sqrt")
    return [((x - mean) * factor + bias).cast(call[0].dtype), *running]


@rule("InstanceNormalization", "GroupNormalization")
def group_normalization(call: Call) -> Value:
    x = call[0].widened()
    groups = call.get("num_groups", x.dim(1))
    _, centred, variance = _moments(x.reshape([x.dim(0), groups, -1]), [2])
    normal = (centred / (variance + call.get("epsilon", 1e-5)).op("Sqrt")).reshape(x.dims)
    # Before opset 21, scale and bias had one value for each group.
    scale, bias = (
        call[i].reshape([-1, 1]).expand([1, x.dim(1) // call[i].size]).along(1, x.rank) for i in (1, 2)
    )
    return (normal * scale.cast(x.dtype) + bias.cast(x.dtype)).cast(call[0].dtype)


@rule("LpNormalization")
def lp_normalization(call: Call) -> Value:
    if call.get("p", 2) not in (1, 2):
        raise Refused("its `p` must be 1 or 2")
    x = call[0].widened()
    norm = x.reduce(f"L{call.get('p', 2)}", [call.get("axis", -1)])
    return norm.equals(0).where(0, x / norm).cast(call[0].dtype)


@rule("LRN")
def local_response_normalization(call: Call) -> Value:
    x, size = call[0].widened(), call.get("size")
    rest = [0] * (x.rank - 2)
    squares = (x * x).pad([0, (size - 1) // 2, *rest], [0, size // 2, *rest])
    total = call.graph.op("Sum", *(squares.slice(1, at, at + x.dim(1)) for at in range(size)))
    base = total * (call.get("alpha", 1e-4) / size) + call.get("bias", 1.0)
    return (x / base.op("Pow", call.get("beta", 0.75))).cast(call[0].dtype)
