"""Slices, padding, and gathers."""

import math
from typing import Any

import numpy as np

from ..value import Call, Refused, Value
from .table import rule


def _from_front(indices: Value, length: Any) -> Value:
    indices = indices.cast(np.int64)
    return (indices < 0).where(indices + length, indices)


def _for_axis(values: Value, axes: Value, axis: int, rank: int, default: int) -> Value:
    """The item of `values` at the place where `axes` names `axis`."""
    hit = _from_front(axes, rank).equals(axis)
    return hit.where(values.cast(np.int64) - default, 0).reduce("Sum", [0]) + default


@rule("Slice")
def slice_of(call: Call) -> Value:
    x, graph, count = call[0], call.graph, call[1].size
    axes = call.optional(3) or graph.iota(count)
    steps = call.optional(4) or graph.full([count], 1, np.int64)
    if any(value.const is None for value in (call[1], call[2], axes, steps)):
        for axis, length in enumerate(call.declared_dims()):
            start = _from_front(_for_axis(call[1], axes, axis, x.rank, 0), x.dim(axis))
            step = _for_axis(steps, axes, axis, x.rank, 1)
            x = x.take(start.clip(0, max(x.dim(axis) - 1, 0)) + graph.iota(length) * step, axis)
        return x
    bounds = (value.ints() for value in (axes, call[1], call[2], steps))
    for axis, first, end, stride in zip(*bounds, strict=True):
        axis, length = x.axis(axis), x.dim(x.axis(axis))
        # Unlike Python, ONNX moves a start that lies before the first element onto it.
        picked = range(length)[max(first, -length) : end : stride]
        if not picked or stride < 0:
            x = x.take(list(picked), axis)
        elif len(picked) < length:
            stride = stride if len(picked) > 1 else 1
            x = graph.primitive("Slice", x, [picked[0]], [picked[-1] + 1], [axis], [stride])
    return x


@rule("Pad")
def pad(call: Call) -> Value:
    x, pads, graph, mode = call[0], call[1], call.graph, call.get("mode", "constant")
    fill = (call.optional(2) or x.like(0)).reshape([])
    axes = call.optional(3) or graph.iota(x.rank)
    halves = (pads.slice(0, 0, axes.size), pads.slice(0, axes.size, pads.size))
    before, after = ([_for_axis(h, axes, a, x.rank, 0) for a in range(x.rank)] for h in halves)
    if pads.const is None or axes.const is None:
        dims = call.declared_dims()
    else:
        starts, ends = ([value.ints()[0] for value in side] for side in (before, after))
        if mode == "constant" and fill.const is not None:
            return _pad_constant(x, starts, ends, fill)
        dims = [sum(parts) for parts in zip(x.dims, starts, ends, strict=True)]
    for axis, length in enumerate(dims):
        if before[axis].const is not None and not before[axis].const and length == x.dim(axis):
            continue
        # Negative pads crop first, and the modes repeat what is left.
        low = (-before[axis]).op("Max", 0)
        kept = after[axis].op("Min", 0) + x.dim(axis) - low
        place = graph.iota(length) - before[axis] - low
        source = place.clip(0, kept - 1)
        if mode == "wrap":
            source = place.op("Mod", kept)
        elif mode == "reflect":
            period = (kept * 2 - 2).op("Max", 1)
            source = place.op("Mod", period)
            source = source.op("Min", period - source)
        elif mode not in ("edge", "constant"):
            raise Refused(f"its mode `{mode}` is not supported")
        x = x.take(source + low, axis)
        if mode == "constant":
            x = source.equals(place).along(axis, x.rank).where(x, fill)
    return x


def _pad_constant(x: Value, before: list[int], after: list[int], fill: Value) -> Value:
    pads = [max(length, 0) for length in (*before, *after)]
    if x.is_static and x.size == 0:
        return fill.expand([sum(parts) for parts in zip(x.dims, before, after, strict=True)])
    x = x.graph.primitive("Pad", x, pads, fill) if any(pads) else x
    for axis, (start, end) in enumerate(zip(before, after, strict=True)):
        if min(start, end) < 0:
            x = x.slice(axis, max(-start, 0), x.dim(axis) + min(end, 0))
    return x


@rule("Gather")
def gather(call: Call) -> Value:
    x, indices = call[0], call[1]
    axis = x.axis(call.get("axis", 0))
    dims = x.dims[:axis] + indices.dims + x.dims[axis + 1 :]
    if 0 in dims:
        return call.graph.full(dims, 0, x.dtype)
    flat = indices.cast(np.int64).reshape([-1])
    if flat.const is not None:
        flat = _from_front(flat, x.dim(axis))
        first, last = int(flat.const.min()), int(flat.const.max())
        if first < 0 or last >= x.dim(axis):
            raise Refused(f"an index is outside an axis of length {x.dim(axis)}")
        if last - first + 1 == flat.size and np.all(np.diff(flat.const) == 1):
            return x.slice(axis, first, last + 1).reshape(dims)
    if x.dim(axis) == 1:
        return x.expand([flat.size] + [1] * (x.rank - 1 - axis)).reshape(dims)
    if flat.size == 1:
        # torch-mlir takes one index for a scalar, and then leaves arithmetic on shapes.
        pair = call.graph.primitive("Gather", x, flat.expand([2]), axis=axis)
        return pair.slice(axis, 0, 1).reshape(dims)
    return call.graph.primitive("Gather", x, flat, axis=axis).reshape(dims)


def element_offsets(x: Value, indices: Value, axis: int) -> Value:
    """Where in the flattened `x` each index of GatherElements or ScatterElements points."""
    strides = [math.prod(x.dims[other + 1 :]) for other in range(x.rank)]
    offsets = _from_front(indices, x.dim(axis)) * strides[axis]
    for other, length in enumerate(indices.dims):
        if other != axis and length > 1:
            offsets += (x.graph.iota(length) * strides[other]).along(other, x.rank)
    return offsets


def rows_of(x: Value, indices: Value, batch: int) -> tuple[Value, Value]:
    """`x` as rows, and the row that each index tuple of GatherND or ScatterND names."""
    depth = batch + indices.dim(-1)
    strides = [math.prod(x.dims[axis + 1 : depth]) for axis in range(batch, depth)]
    rows = (_from_front(indices, x.dims[batch:depth]) * strides).reduce("Sum", [-1], keep=False)
    if batch:
        starts = x.graph.iota(math.prod(x.dims[:batch])) * math.prod(x.dims[batch:depth])
        rows += starts.reshape(x.dims[:batch] + [1] * (rows.rank - batch))
    return x.reshape([math.prod(x.dims[:depth]), *x.dims[depth:]]), rows


@rule("GatherElements")
def gather_elements(call: Call) -> Value:
    x = call[0]
    return x.reshape([-1]).take(element_offsets(x, call[1], x.axis(call.get("axis", 0))))


@rule("GatherND")
def gather_nd(call: Call) -> Value:
    table, rows = rows_of(call[0], call[1], call.get("batch_dims", 0))
    return table.take(rows)


@rule("TensorScatter")
def tensor_scatter(call: Call) -> Value:
    past, update, starts = call[0], call[1], call.optional(2)
    axis = past.axis(call.get("axis", -2))
    source = call.graph.iota(past.dim(axis)).along(axis, past.rank)
    source = source - starts.along(0, past.rank) if starts else source
    if call.get("mode") == "circular":
        source = source.op("Mod", past.dim(axis))
    inside = source.clip(0, update.dim(axis) - 1)
    written = update.op("GatherElements", inside.expand(past.dims), axis=axis)
    return inside.equals(source).where(written, past)


@rule("CenterCropPad")
def center_crop_pad(call: Call) -> Value:
    x = call[0]
    axes, dims = [x.axis(axis) for axis in call.get("axes") or range(x.rank)], x.dims
    lengths = [call.declared_dims()[a] for a in axes] if call[1].const is None else call[1].ints()
    for axis, length in zip(axes, lengths, strict=True):
        dims[axis] = length
    growth = [new - old for new, old in zip(dims, x.dims, strict=True)]
    before = [math.trunc(total / 2) for total in growth]
    return x.pad(before, [total - part for total, part in zip(growth, before, strict=True)])


@rule("Trilu")
def triangle(call: Call) -> Value:
    x, graph = call[0], call.graph
    if x.size == 0:
        return x
    diagonal = (call.optional(1) or graph.constant(0, np.int64)).reshape([])
    offset = graph.iota(x.dim(-1)) - graph.iota(x.dim(-2)).reshape([-1, 1])
    return (offset >= diagonal if call.get("upper", 1) else offset <= diagonal).where(x, 0)


@rule("OneHot")
def one_hot(call: Call) -> Value:
    rank, values = call[0].rank + 1, call[2]
    axis = call.get("axis", -1) % rank
    depth = call.declared_dims()[axis] if call[1].const is None else call[1].ints()[0]
    indices = call.graph.op("Unsqueeze", _from_front(call[0], depth), [axis])
    hit = indices.equals(call.graph.iota(depth).along(axis, rank))
    return hit.where(values.take(1), values.take(0))


@rule("ReverseSequence")
def reverse_sequence(call: Call) -> Value:
    x, time = call[0], call.get("time_axis", 0)
    lengths = call[1].along(call.get("batch_axis", 1), x.rank)
    places = call.graph.iota(x.dim(time)).along(time, x.rank)
    source = (places < lengths).where(lengths - 1 - places, places)
    return x.op("GatherElements", source.expand(x.dims), axis=time)
