"""Constants, and operators that only rearrange.

Where a shape is a run-time input, the shape that the model declares for the result stands for it.
"""

import itertools
import math
from typing import Any

import numpy as np
from onnx import numpy_helper

from ..value import Call, Refused, Unknown, Value, dtype_of
from .table import rule

MAX_RANGE = 1 << 28


@rule("Constant")
def constant(call: Call) -> Value:
    ((form, data),) = call.attributes.items()
    if form == "value":
        return call.graph.constant(numpy_helper.to_array(data))
    if not form.startswith(("value_int", "value_float")):
        raise Unknown
    return call.graph.constant(data, np.int64 if "int" in form else np.float32)


@rule("Identity")
def identity(call: Call) -> Value:
    return call[0]


@rule("Dropout")
def dropout(call: Call) -> list[Value]:
    x, ratio, training = call[0], call.optional(1), call.optional(2)
    never_trains = training is None or training.const is not None and not training.const
    if not never_trains and (ratio is None or ratio.const is None or ratio.const != 0):
        raise Refused("Dropout in training mode is random; export the model in evaluation mode")
    return [x] if len(call.declared) == 1 else [x, call.graph.full(x.dims, True, bool)]


@rule("Shape")
def shape(call: Call) -> Value:
    axes = range(call[0].rank)[call.get("start") : call.get("end")]
    return call.graph.constant([call[0].dim(axis) for axis in axes], np.int64)


@rule("Size")
def size(call: Call) -> Value:
    return call.graph.constant(call[0].size, np.int64)


def _dims_from(call: Call, index: int) -> list[int]:
    return call.declared_dims() if call[index].const is None else call[index].ints()


@rule("ConstantOfShape")
def constant_of_shape(call: Call) -> Value:
    given = call.get("value")
    fill = np.float32(0) if given is None else numpy_helper.to_array(given).reshape(())
    return call.graph.full(_dims_from(call, 0), fill, fill.dtype)


@rule("Range")
def range_of(call: Call) -> Value:
    start, limit, delta = (call[index].reshape([]).widened() for index in range(3))
    if any(value.const is None for value in (start, limit, delta)):
        (length,) = call.declared_dims()
    else:
        length = max(math.ceil((limit - start).const.item() / delta.const.item()), 0)
    if length > MAX_RANGE:
        raise Refused(f"it has more than {MAX_RANGE} elements")
    return (start + call.graph.iota(length, start.dtype) * delta).cast(call[0].dtype)


@rule("Compress", "NonMaxSuppression", "NonZero", "Unique")
def sized_by_data(call: Call) -> Any:
    """These have a fixed shape only if what decides it is constant."""
    if call.op == "Compress" and call[1].const is not None:
        x = call[0] if "axis" in call.attributes else call[0].reshape([-1])
        return x.take(np.flatnonzero(call[1].const), call.get("axis", 0))
    if call.op == "NonZero" and call[0].const is not None and call[0].rank:
        return call.graph.constant(np.nonzero(call[0].const), np.int64)
    raise Unknown("the size of its result depends on the data")


@rule("OptionalGetElement", "OptionalHasElement")
def optional(call: Call) -> Value:
    x = call.optional(0)
    if x and not x.type.HasField("tensor_type"):
        raise Unknown("its input is no plain tensor")
    return call[0] if call.op == "OptionalGetElement" else call.graph.constant(x is not None)


@rule("EyeLike")
def eye_like(call: Call) -> Value:
    dtype = dtype_of(call.get("dtype")) if call.get("dtype") else call[0].dtype
    return call.graph.constant(np.eye(call[0].dim(0), call[0].dim(1), call.get("k", 0)), dtype)


@rule("Reshape")
def reshape(call: Call) -> Value:
    x, dims = call[0], _dims_from(call, 1)
    if call[1].const is not None and not call.get("allowzero"):
        dims = [length or x.dim(axis) for axis, length in enumerate(dims)]
    if dims.count(-1) == 1 and 0 not in dims:
        dims[dims.index(-1)] = x.size // -math.prod(dims)
    if math.prod(dims) != x.size or min(dims, default=0) < 0:
        raise Refused(f"it cannot reshape {x.dims} to {dims}")
    if x.size == 0:
        return call.graph.full(dims, 0, x.dtype)
    return x if dims == x.dims else call.graph.primitive("Reshape", x, dims)


@rule("Flatten")
def flatten(call: Call) -> Value:
    dims, axis = call[0].dims, call.get("axis", 1)
    return call[0].reshape([math.prod(dims[:axis]), math.prod(dims[axis:])])


@rule("Squeeze")
def squeeze(call: Call) -> Value:
    x, axes = call[0], call.optional(1)
    if axes is None:
        return x.reshape([length for length in x.dims if length != 1])
    if axes.const is None:
        return x.reshape(call.declared_dims())
    gone = [x.axis(axis) for axis in axes.ints()]
    return x.reshape([length for axis, length in enumerate(x.dims) if axis not in gone])


@rule("Unsqueeze")
def unsqueeze(call: Call) -> Value:
    if call[1].const is None:
        return call[0].reshape(call.declared_dims())
    dims, rank = call[0].dims, call[0].rank + call[1].size
    for axis in sorted(axis % rank for axis in call[1].ints()):
        dims.insert(axis, 1)
    return call[0].reshape(dims)


@rule("Expand")
def expand(call: Call) -> Value:
    x = call[0]
    dims = list(np.broadcast_shapes(tuple(x.dims), tuple(_dims_from(call, 1))))
    if math.prod(dims) == x.size:
        return x.reshape(dims)
    if 0 in dims:
        return call.graph.full(dims, 0, x.dtype)
    return call.graph.primitive("Expand", x.reshape([1] * (len(dims) - x.rank) + x.dims), dims)


@rule("Tile")
def tile(call: Call) -> Value:
    x = call[0]
    if call[1].const is None:
        dims = call.declared_dims()
    else:
        dims = [length * times for length, times in zip(x.dims, call[1].ints(), strict=True)]
    spread = [n for length in x.dims for n in (1, length)]
    tiled = [n for a, b in zip(x.dims, dims, strict=True) for n in (b // max(a, 1), a)]
    return x.reshape(spread).expand(tiled).reshape(dims)


@rule("Transpose")
def transpose(call: Call) -> Value:
    x = call[0]
    order = [x.axis(axis) for axis in call.get("perm", reversed(range(x.rank)))]
    return x if order == list(range(x.rank)) else call.graph.primitive("Transpose", x, perm=order)


@rule("Concat")
def concat(call: Call) -> Value:
    axis = call[0].axis(call.get("axis"))
    parts = [part for part in call.inputs if not part.shape or part.shape[axis] != 0] or [call[0]]
    if len(parts) == 1:
        return parts[0]
    # torch-mlir cannot join an unsigned constant to anything.
    if any(part.const is not None and part.dtype.kind == "u" for part in parts):
        signed = f"i{parts[0].dtype.itemsize}"
        return call.graph.concat([part.cast(signed) for part in parts], axis).cast(parts[0].dtype)
    return call.graph.primitive("Concat", *parts, axis=axis)


@rule("Split")
def split(call: Call) -> list[Value]:
    x, given, count = call[0], call.optional(1), len(call.declared)
    axis = x.axis(call.get("axis", 0))
    if given is None:
        ends = [-(-x.dim(axis) // count) * (part + 1) for part in range(count)]
    elif given.const is None:
        declared: list[Any] = call.declared
        parts = [Value(call.graph, "", kind) for kind in declared if kind]
        if len(parts) < count:
            raise Unknown
        ends = list(itertools.accumulate(part.dim(axis) for part in parts))
    else:
        ends = list(itertools.accumulate(given.ints()))
    return [x.slice(axis, start, end) for start, end in itertools.pairwise([0, *ends])]


@rule("DepthToSpace")
def depth_to_space(call: Call) -> Value:
    (n, c, h, w), block = call[0].dims, call.get("blocksize")
    c //= block * block
    if call.get("mode", "DCR") == "DCR":
        moved = call[0].reshape([n, block, block, c, h, w]).transpose([0, 3, 4, 1, 5, 2])
    else:
        moved = call[0].reshape([n, c, block, block, h, w]).transpose([0, 1, 4, 2, 5, 3])
    return moved.reshape([n, c, h * block, w * block])


@rule("SpaceToDepth")
def space_to_depth(call: Call) -> Value:
    (n, c, h, w), block = call[0].dims, call.get("blocksize")
    order = [0, 3, 5, 1, 2, 4] if call.get("mode", "DCR") == "DCR" else [0, 1, 3, 5, 2, 4]
    moved = call[0].reshape([n, c, h // block, block, w // block, block]).transpose(order)
    return moved.reshape([n, c * block * block, h // block, w // block])
