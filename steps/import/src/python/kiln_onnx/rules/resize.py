"""Resize and GridSample: each result is a weighted sum of a few gathered neighbours."""

import itertools
import math

import numpy as np

from ..value import Call, Refused, Value
from .table import rule

TIE = 1e-6
"""A coordinate is rounded to f32, so one this close to a half counts as a tie, as in onnxruntime."""


def _given(call: Call, index: int) -> Value | None:
    value = call.optional(index)
    return value if value and value.size else None


@rule("Resize")
def resize(call: Call) -> Value:
    x, graph, scales, sizes = call[0], call.graph, _given(call, 2), _given(call, 3)
    axes = [x.axis(axis) for axis in call.get("axes") or range(x.rank)]
    lengths = graph.constant([x.dim(axis) for axis in axes], np.float32)
    crops = call.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    region = call[1].cast(np.float32).reshape([2, -1]) if crops else None
    if sizes is not None:
        widths = sizes.cast(np.float32)
        scales, policy = widths / lengths, call.get("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = scales.reduce("Min" if policy == "not_larger" else "Max", [0]).expand([len(axes)])
            widths = (scales * lengths + 0.5).op("Floor")
    elif scales is not None:
        widths = scales * lengths
    else:
        raise Refused("it has neither scales nor sizes")
    counts = [call.declared_dims()[a] for a in axes] if widths.const is None else widths.ints()
    result = x if call.get("mode", "nearest") == "nearest" else x.widened()
    if not result.is_float and call.get("mode", "nearest") != "nearest":
        raise Refused("ONNX does not say how it rounds interpolated integers")
    outside = graph.constant(False)
    for place, (axis, count) in enumerate(zip(axes, counts, strict=True)):
        scale, length = scales.take(place), x.dim(axis)
        if not crops and (length == count == 1 or scale.const is not None and scale.const == 1):
            continue
        bounds = None if region is None else region.take(place, 1)
        source = _coordinates(call, length, count, scale, bounds)
        result = _sample(call, result, axis, source, scale)
        if crops:
            outside = outside | ((source < 0) | (source > length - 1)).along(axis, x.rank)
    if crops:
        result = outside.where(call.get("extrapolation_value", 0.0), result)
    return result.cast(x.dtype)


def _coordinates(call: Call, length: int, count: int, scale: Value, bounds: Value | None) -> Value:
    """Where in the input each of `count` results lies."""
    at = call.graph.iota(count, np.float32)
    centred = (at + 0.5) / scale - 0.5
    if bounds is not None:
        start, end = bounds.take(0) * (length - 1), bounds.take(1) * (length - 1)
        return at * 0 + (start + end) / 2 if count == 1 else start + at * (end - start) / (count - 1)
    match mode := call.get("coordinate_transformation_mode", "half_pixel"):
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            offset = (1 - count / (scale * length)) * (length / 2)
            if call.get("mode", "nearest") != "nearest" or scale.const is None:
                return centred + offset
            # Which way a tie goes depends on these steps being in f64, as onnxruntime's are.
            wide = [value.cast(np.float64) for value in (offset, at, scale)]
            return (wide[0] + (wide[1] + 0.5) / wide[2] - 0.5).cast(np.float32)
        case "pytorch_half_pixel":
            return at if count == 1 else centred
        case "align_corners":
            return at if count == 1 else at * (length - 1) / (count - 1)
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
    raise Refused(f"its coordinate_transformation_mode `{mode}` is not supported")


def _kernel(mode: str, distance: Value, a: float) -> Value:
    """The weight of a neighbour: linear, or by Keys' cubic with the coefficient `a`."""
    if mode == "linear":
        return (1 - distance).op("Max", 0)
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance <= 1).where(near, (distance < 2).where(far, 0))


def _nearest(mode: str, source: Value) -> Value:
    if mode in ("floor", "ceil"):
        return source.op(mode.capitalize())
    low = source.op("Floor")
    past_half = source - low - 0.5
    if mode == "round_prefer_floor":
        return (past_half > TIE).where(low + 1, low)
    if mode == "round_prefer_ceil":
        return (past_half >= -TIE).where(low + 1, low)
    raise Refused(f"its nearest_mode `{mode}` is not one of ONNX's")


def _sample(call: Call, x: Value, axis: int, source: Value, scale: Value) -> Value:
    length, mode = x.dim(axis), call.get("mode", "nearest")
    if mode == "nearest":
        if call.get("nearest_mode") == "before_opset_11":
            rounded = (scale < 1).where(source.op("Ceil"), source.op("Floor"))
            return x.take(rounded.clip(0, length - 1).cast(np.int64), axis)
        return x.take(
            _nearest(call.get("nearest_mode", "round_prefer_floor"), source)
            .clip(0, length - 1)
            .cast(np.int64),
            axis,
        )
    reach = {"linear": 1, "cubic": 2}[mode]
    if call.get("antialias"):
        reach = math.ceil(reach * max(1, length / source.size))
    places = source.op("Floor") + (call.graph.iota(2 * reach, np.float32) - reach + 1).along(0, 2)
    distance = (places - source).op("Abs") * (scale.op("Min", 1) if call.get("antialias") else 1)
    weights = _kernel(mode, distance, call.get("cubic_coeff_a", -0.75))
    inside = places.clip(0, length - 1)
    if call.get("exclude_outside"):
        weights = inside.equals(places).where(weights, 0)
    if call.get("antialias") or call.get("exclude_outside"):
        total = weights.reduce("Sum", [0])
        weights = weights / total.equals(0).where(1, total)
    indices, weights = inside.cast(np.int64), weights.cast(x.dtype)
    taps = range(2 * reach)
    terms = (x.take(indices.take(t), axis) * weights.take(t).along(axis, x.rank) for t in taps)
    return call.graph.op("Sum", *terms)


@rule("GridSample")
def grid_sample(call: Call) -> Value:
    x, grid, graph = call[0].widened(), call[1].widened(), call.graph
    (batch, channels, *lengths), mode = x.dims, call.get("mode", "linear").removeprefix("bi")
    grid = grid.reshape([batch, -1, len(lengths)])
    axes = [
        _grid_taps(call, mode, grid.take(len(lengths) - 1 - axis, 2), length)
        for axis, length in enumerate(lengths)
    ]
    pixels = x.reshape([batch, channels, -1]).transpose([0, 2, 1]).reshape([-1, channels])
    terms = []
    for taps in itertools.product(*axes):
        row, weight = graph.iota(batch).along(0, 2), x.like(1)
        for (index, share), length in zip(taps, lengths, strict=True):
            row, weight = row * length + index, weight * share.cast(x.dtype)
        weight = weight.reshape([batch, -1, 1])
        terms.append(weight.equals(0).where(0, pixels.take(row) * weight))
    result = graph.op("Sum", *terms).transpose([0, 2, 1])
    return result.reshape([batch, channels, *call[1].dims[1:-1]]).cast(call[0].dtype)


def _grid_taps(call: Call, mode: str, grid: Value, length: int) -> list[tuple[Value, Value]]:
    """Along one axis, the index and the weight of each neighbour of the points `grid`."""
    padding, margin = call.get("padding_mode", "zeros"), 0 if call.get("align_corners") else 0.5
    span = length - 1 + 2 * margin

    def folded(place: Value) -> Value:
        if padding == "reflection" and span:
            turn = (place + margin).op("Abs").op("Mod", 2 * span, fmod=1)
            place = turn.op("Min", 2 * span - turn) - margin
        return place if padding == "zeros" else place.clip(0, length - 1)

    source = ((grid + 1) * span - 2 * margin) / 2
    if mode == "nearest":
        taps = [(folded(source).op("Round"), source * 0 + 1)]
    else:
        reach = {"linear": 1, "cubic": 2}[mode]
        places = [source.op("Floor") + offset for offset in range(1 - reach, 1 + reach)]
        taps = [(folded(at), _kernel(mode, (at - source).op("Abs"), -0.75)) for at in places]
    inside = [place.clip(0, length - 1) for place, _ in taps]
    pairs = zip(inside, taps, strict=True)
    return [(at.cast(np.int64), at.equals(place).where(w, 0)) for at, (place, w) in pairs]
