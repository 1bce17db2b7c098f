"""The operators that onnxruntime's quantiser writes in its QOperator format, besides ONNX's own.

Each is a float operator between DequantizeLinear and QuantizeLinear. An operand is three inputs:
the integers, their scale and their zero point.
"""

import math
from typing import Any

import numpy as np

from ..value import Call, Value
from .table import rule

DOMAIN = "com.microsoft"


def _operand(call: Call, first: int) -> Value:
    return call.graph.op("DequantizeLinear", call[first], call[first + 1], call.optional(first + 2))


def _result(call: Call, x: Value, scale: int, dtype: Any) -> Value:
    return call.graph.op(
        "QuantizeLinear", x, call[scale], call.optional(scale + 1) or call.graph.constant(0, dtype)
    )


@rule(f"{DOMAIN}.QLinearAdd", f"{DOMAIN}.QLinearMul")
def binary(call: Call) -> Value:
    return _result(
        call, _operand(call, 0).op(call.op.removeprefix("QLinear"), _operand(call, 3)), 6, call[0].dtype
    )


@rule(*(f"{DOMAIN}.QLinear{op}" for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")))
def unary(call: Call) -> Value:
    x, attributes = _operand(call, 0), dict(call.attributes)
    has_channels_last = attributes.pop("channels_last", 0)
    x = x.transpose([0, x.rank - 1, *range(1, x.rank - 1)]) if has_channels_last else x
    x = x.op(call.op.removeprefix("QLinear"), **attributes)
    return _result(call, x.transpose([0, *range(2, x.rank), 1]) if has_channels_last else x, 3, call[0].dtype)


@rule(f"{DOMAIN}.QLinearSoftmax")
def softmax(call: Call) -> Value:
    x = _operand(call, 0)
    axis = x.axis(call.get("axis", -1))
    rows = x.reshape([*x.dims[:axis], math.prod(x.dims[axis:])]) if call.get("opset") < 13 else x
    return _result(call, rows.op("Softmax", axis=axis).reshape(x.dims), 3, call[0].dtype)


@rule(f"{DOMAIN}.QLinearConcat")
def concat(call: Call) -> Value:
    parts = [_operand(call, first) for first in range(2, len(call.inputs), 3)]
    return _result(call, call.graph.concat(parts, call.get("axis")), 0, call[2].dtype)


@rule(f"{DOMAIN}.QGemm")
def gemm(call: Call) -> Value:
    a, b = (
        call[i].transpose([1, 0]) if call.get(key) else call[i] for i, key in ((0, "transA"), (3, "transB"))
    )
    total, bias = a.op("MatMulInteger", b, call[2], call[5]), call.optional(6)
    scale = call[1] * call[4] * call.get("alpha", 1.0)
    total = (total + bias if bias else total).cast(np.float32)
    if call.optional(7) is None:
        return total * scale
    zero = call.optional(8) or call.graph.constant(0, a.dtype)
    return call.graph.op("QuantizeLinear", total * (scale / call[7]), total.like(1), zero)
