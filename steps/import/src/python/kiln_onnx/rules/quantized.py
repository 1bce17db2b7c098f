"""Quantised operators, as the arithmetic that ONNX defines them by."""

from typing import Any

import numpy as np

from ..value import Call, Refused, Value, dtype_of
from .table import rule


def spread(call: Call, parameter: Value) -> Value:
    """A scale or zero point, shaped to broadcast over the call's first input."""
    x, block = call[0], call.get("block_size")
    if parameter.size == 1:
        return parameter.reshape([])
    axis = x.axis(call.get("axis", 1))
    if not block:
        return parameter.along(axis, x.rank)
    return parameter.take(np.arange(x.dim(axis)) // block, axis)


def _saturate(x: Value, dtype: Any) -> Value:
    if np.dtype(dtype).kind not in "iu":
        raise Refused(f"quantising to {np.dtype(dtype).name} is not supported")
    return x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).cast(np.int32).cast(dtype)


@rule("QuantizeLinear")
def quantize(call: Call) -> Value:
    zero, scale = call.optional(2), spread(call, call[1])
    dtype = zero.dtype if zero else dtype_of(call.get("output_dtype") or 2)
    precision = dtype_of(call.get("precision")) if call.get("precision") else scale.dtype
    steps = (call[0].cast(precision) / scale.cast(precision)).widened().op("Round")
    return _saturate(steps + spread(call, zero.cast(steps.dtype)) if zero else steps, dtype)


@rule("DequantizeLinear")
def dequantize(call: Call) -> Value:
    x, zero = call[0].cast(np.float32), call.optional(2)
    x = x - spread(call, zero.cast(np.float32)) if zero else x
    dtype = dtype_of(call.get("output_dtype")) if call.get("output_dtype") else call[1].dtype
    return (x * spread(call, call[1].cast(np.float32))).cast(dtype)


def _less_zero(x: Value, zero: Value | None, axis: int, dtype: Any = np.int32) -> Value:
    if zero is None:
        return x.cast(dtype)
    return x.cast(dtype) - _per_axis(zero.cast(dtype), axis, x.rank)


def _per_axis(parameter: Value, axis: int, rank: int) -> Value:
    if parameter.size == 1:
        return parameter.reshape([])
    return parameter.along(axis % rank, rank) if parameter.rank == 1 else parameter


@rule("MatMulInteger")
def matmul_integer(call: Call) -> Value:
    return _less_zero(call[0], call.optional(2), -2) @ _less_zero(call[1], call.optional(3), -1)


@rule("ConvInteger")
def conv_integer(call: Call) -> Value:
    # ONNX has no Conv of i32, and f64 holds these sums exactly.
    x = _less_zero(call[0], call.optional(2), 1, np.float64)
    weights = _less_zero(call[1], call.optional(3), 0, np.float64)
    return x.op("Conv", weights, **call.attributes).cast(np.int32)


@rule("QLinearMatMul", "QLinearConv")
def quantized_product(call: Call) -> Value:
    is_conv, bias = call.op == "QLinearConv", call.optional(8)
    op = "ConvInteger" if is_conv else "MatMulInteger"
    total = call[0].op(op, call[3], call[2], call[5], **call.attributes)
    total = total + bias.along(1, total.rank) if bias else total
    first, second, last = (call[index].cast(np.float32) for index in (1, 4, 6))
    scale = _per_axis(first, -2, total.rank) * _per_axis(second, 1 if is_conv else -1, total.rank)
    steps = (total.cast(np.float32) * (scale / _per_axis(last, -2, total.rank))).op("Round")
    return _saturate(steps + _per_axis(call[7].cast(np.float32), -2, total.rank), call[7].dtype)
