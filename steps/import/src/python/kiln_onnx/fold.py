"""The primitive operators on constants. Rules have put their operands in normal form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .value import dtype_of


def is_plain(dtype: Any) -> bool:
    """Whether numpy converts to this type as ONNX does."""
    return bool(dtype.isbuiltin == 1 and dtype.kind in "biuf" or dtype.name == "bfloat16")


def _divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _slice(x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> Any:
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _pad(x: Any, pads: Any, fill: Any) -> Any:
    return np.pad(x, pads.reshape(2, -1).T, constant_values=fill)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keepdims: function(x, tuple(axes), keepdims=bool(keepdims))


KERNELS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, to: x.astype(dtype_of(to)),
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Erf": np.vectorize(math.erf, otypes=[np.float64]),
    "Exp": np.exp,
    "Expand": lambda x, dims: np.broadcast_to(x, tuple(dims)),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis: np.take(x, indices, axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": lambda a, b, fmod: np.fmod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pad": _pad,
    "Pow": np.power,
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceSum": _reduction(np.sum),
    "Reshape": lambda x, dims: x.reshape(tuple(dims)),
    "Round": np.rint,
    "Sin": np.sin,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Where": np.where,
    "Xor": np.logical_xor,
}
