"""Operators that read or write an image at places which they work out."""

import functools
import itertools
import math

import numpy as np

from ..value import Call, Refused, Unknown, Value
from .sorting import scatter_rows
from .table import rule
from .windows import Window


def _neighbours(at: Value, length: int) -> list[tuple[Value, Value]]:
    """The index and the weight of the two pixels around each of RoiAlign's points."""
    is_inside, at = (at >= -1) & (at <= length), at.clip(0, length - 1)
    low = at.op("Floor")
    pairs = [(low, 1 - (at - low)), ((low + 1).op("Min", length - 1), at - low)]
    return [(index.cast(np.int64), is_inside.where(weight, 0)) for index, weight in pairs]


def _bins(call: Call, axis: int) -> tuple[Value, Value]:
    """Along y (0) or x (1), the start of each region's bins and their size, as [regions, bins, 1]."""
    count = call.get(("output_height", "output_width")[axis], 1)
    is_centred = call.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    corners = call[1].widened() * call.get("spatial_scale", 1.0) - (0.5 if is_centred else 0)
    start, end = (corners.take(column - axis, 1).along(0, 3) for column in (1, 3))
    size = (end - start if is_centred else (end - start).op("Max", 1)) / count
    return start + call.graph.iota(count, size.dtype).along(1, 3) * size, size


def _adaptive_weights(call: Call, axis: int) -> Value:
    """Each pixel's share in each bin's mean, as [regions, bins, pixels]."""
    length, (start, size) = call[0].dim(2 + axis), _bins(call, axis)
    count = size.op("Ceil")
    spacing = size / count.op("Max", 1)
    # Several samples lie over half a pixel apart, so this many cover the image from where it starts.
    skipped = (count > 1).where(((-1 - start) / spacing - 1).op("Floor").op("Max", 0), 0)
    samples = skipped + call.graph.iota(2 * length + 5, size.dtype)
    at = start + (samples + 0.5) * size / count.op("Max", 1)
    counts = (samples < count) & (at >= -1) & (at <= length)
    distance = at.clip(0, length - 1).reshape([*at.dims, 1]) - call.graph.iota(length, size.dtype)
    shares = counts.reshape([*at.dims, 1]).where((1 - distance.op("Abs")).op("Max", 0), 0)
    return shares.reduce("Sum", [2], keep=False) / count.op("Max", 1)


@rule("RoiAlign")
def region_align(call: Call) -> Value:
    x, images, graph = call[0].widened(), call[2].cast(np.int64), call.graph
    (batch, channels, height, width), ratio = x.dims, call.get("sampling_ratio", 0)
    is_mean = call.get("mode", "avg") == "avg"
    if ratio <= 0:
        if not is_mean:
            raise Unknown("in the mode `max` it needs a sampling_ratio above 0")
        down, across = (_adaptive_weights(call, axis) for axis in (0, 1))
        regions, rows = down.dims[:2]
        is_own = images.along(0, 4).equals(graph.iota(batch).along(2, 4))
        down = is_own.where(down.reshape([regions, rows, 1, height]), 0).reshape([regions * rows, -1])
        lines = (down @ x.transpose([0, 2, 1, 3]).reshape([batch * height, -1])).reshape([regions, -1, width])
        result = (lines @ across.transpose([0, 2, 1])).reshape([regions, rows, channels, -1])
        return result.transpose([0, 2, 1, 3]).cast(call[0].dtype)
    axes = []
    for axis in (0, 1):
        start, size = _bins(call, axis)
        taps = _neighbours(start + (graph.iota(ratio, x.dtype) + 0.5) * size / ratio, x.dim(2 + axis))
        dims = [start.dim(0), start.dim(1), 1, -1, 1] if axis == 0 else [start.dim(0), 1, start.dim(1), 1, -1]
        axes.append([graph.concat(parts, 2).reshape(dims) for parts in zip(*taps, strict=True)])
    (y, y_weight), (across, x_weight) = axes
    pixels = (
        x.transpose([0, 2, 3, 1])
        .reshape([-1, channels])
        .take((images.along(0, 5) * height + y) * width + across)
    )
    terms = pixels * (y_weight * x_weight).reshape([*pixels.dims[:-1], 1])
    result = terms.reduce("Sum", [3, 4], False) / ratio**2 if is_mean else terms.reduce("Max", [3, 4], False)
    return result.transpose([0, 3, 1, 2]).cast(call[0].dtype)


@rule("DeformConv")
def deformable_convolution(call: Call) -> Value:
    x, weights, bias, mask = call[0].widened(), call[1].widened(), call.optional(3), call.optional(4)
    graph, window, (batch, channels, *lengths) = call.graph, Window(call, weights.dims[2:]), x.dims
    parts, groups, places = call.get("offset_group", 1), call.get("group", 1), call[2].dims[2:]
    taps = math.prod(window.kernel)
    offsets = call[2].widened().reshape([batch, parts, taps, window.rank, -1])
    in_kernel, in_result = (np.indices(dims).reshape(window.rank, -1) for dims in (window.kernel, places))
    axes = []
    for axis, length in enumerate(lengths):
        regular = in_kernel[axis, :, None] * window.dilations[axis] + in_result[axis] * window.strides[axis]
        at = offsets.take(axis, 3) + (regular - window.before[axis])
        pair = [(at.op("Floor") + side) for side in (0, 1)]
        inside = [place.clip(0, length - 1) for place in pair]
        shares = [
            own.equals(place).where(1 - (place - at).op("Abs"), 0)
            for own, place in zip(inside, pair, strict=True)
        ]
        axes.append(list(zip(inside, shares, strict=True)))
    pixels = (
        x.reshape([batch * parts, channels // parts, -1])
        .transpose([0, 2, 1])
        .reshape([-1, channels // parts])
    )
    terms = []
    for corner in itertools.product(*axes):
        row = graph.iota(batch * parts).reshape([batch, parts, 1, 1])
        for (index, _), length in zip(corner, lengths, strict=True):
            row = row * length + index.cast(np.int64)
        share = functools.reduce(Value.__mul__, (share for _, share in corner))
        share = share * mask.widened().reshape(share.dims) if mask else share
        terms.append(pixels.take(row) * share.reshape([*share.dims, 1]))
    patches = (
        graph.op("Sum", *terms).transpose([0, 1, 4, 2, 3]).reshape([batch, groups, -1, math.prod(places)])
    )
    result = (weights.reshape([groups, -1, patches.dim(2)]) @ patches).reshape([batch, -1, *places])
    return (result + bias.widened().along(1, x.rank) if bias else result).cast(call[0].dtype)


@rule("MaxUnpool")
def max_unpool(call: Call) -> Value:
    x, given, window = call[0], call.optional(2), Window(call, call.get("kernel_shape"))
    sides = zip(x.dims[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    dims = x.dims[:2] + [
        (length - 1) * stride + size - before - after for length, stride, size, before, after in sides
    ]
    if given:
        dims = call.declared_dims() if given.const is None else given.ints()
    zeros = call.graph.full([math.prod(dims), 1], 0, x.dtype)
    return scatter_rows(zeros, call[1].reshape([-1]), x.reshape([-1, 1]), "none").reshape(dims)


@rule("Col2Im")
def columns_to_image(call: Call) -> Value:
    x, block, graph, rank = call[0], call[2], call.graph, call[1].size
    image = call.declared_dims()[2:] if call[1].const is None else call[1].ints()
    channels = call.declared_dims()[1] if block.const is None else x.dim(1) // math.prod(block.ints())
    if x.dim(1) % channels:
        raise Refused(f"its {x.dim(1)} rows are no whole blocks")
    strides, dilations = (call.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = call.get("pads") or [0] * 2 * rank
    tap, place = graph.iota(x.dim(1) // channels).along(0, 2), graph.iota(x.dim(2))
    pixel, is_inside = graph.constant(0, np.int64), graph.constant(True)
    for axis in reversed(range(rank)):
        size = block.take(axis)
        count = (image[axis] + pads[axis] + pads[rank + axis] - 1 - (size - 1) * dilations[axis]) / strides[
            axis
        ] + 1
        at = tap.op("Mod", size) * dilations[axis] + place.op("Mod", count) * strides[axis] - pads[axis]
        pixel, is_inside = (
            pixel + at * math.prod(image[axis + 1 :]),
            is_inside & (at >= 0) & (at < image[axis]),
        )
        tap, place = tap / size, place / count
    # What falls into the padding goes to one more pixel, which is dropped.
    pixels, planes = math.prod(image), x.dim(0) * channels
    updates = x.reshape([planes, -1]).transpose([1, 0])
    sums = scatter_rows(
        graph.full([pixels + 1, planes], 0, x.dtype),
        is_inside.where(pixel, pixels).reshape([-1]),
        updates,
        "add",
    )
    return sums.slice(0, 0, pixels).transpose([1, 0]).reshape([x.dim(0), channels, *image])


@rule("AffineGrid")
def affine_grid(call: Call) -> Value:
    theta = call[0].widened()
    lengths = call.declared_dims()[1:-1] if call[1].const is None else call[1].ints()[2:]
    lines = [np.linspace(-1, 1, n) * (1 if call.get("align_corners") else (n - 1) / n) for n in lengths]
    points = np.stack([*reversed(np.meshgrid(*lines, indexing="ij")), np.ones(lengths)], -1)
    grid = theta.like(points.reshape(-1, len(lengths) + 1)) @ theta.transpose([0, 2, 1])
    return grid.reshape([theta.dim(0), *lengths, len(lengths)]).cast(call[0].dtype)
