"""Fourier transforms, as products with a table of sines, and their windows."""

from typing import Any

import numpy as np

from ..value import Call, Refused, Value, dtype_of
from .table import rule

MAX_LENGTH = 4096
"""The table of a transform this long has 64 million numbers."""

COSINES = {
    "BlackmanWindow": (0.42, 0.5, 0.08),
    "HammingWindow": (25 / 46, 21 / 46, 0),
    "HannWindow": (0.5, 0.5, 0),
}


@rule(*COSINES)
def window(call: Call) -> Value:
    (length,) = call.declared_dims() if call[0].const is None else call[0].ints()
    constant, first, second = COSINES[call.op]
    known = call.graph.schema(call).attributes
    if "alpha" in known:
        constant, first = (call.get(name, known[name].default_value.f) for name in ("alpha", "beta"))
    with np.errstate(all="ignore"):
        angles = 2 * np.pi * np.arange(length) / (length - 1 + call.get("periodic", 1))
    values = constant - first * np.cos(angles) + second * np.cos(2 * angles)
    return call.graph.constant(values, dtype_of(call.get("output_datatype", 1)))


def _transform(x: Value, length: int, inverse: bool, onesided: bool) -> Value:
    """The transform of `[.., points, parts]`, where a real signal has one part and a complex one two."""
    if not 0 < length <= MAX_LENGTH:
        raise Refused(
            f"its length is {length}, and only transforms of 1 to {MAX_LENGTH} points are supported"
        )
    half = length // 2 + 1
    points, bins = (
        min(x.dim(-2), half if inverse and onesided else length),
        half if onesided and not inverse else length,
    )
    turns = np.outer(np.arange(points), np.arange(bins)) % length / length
    waves: Any = np.exp((2j if inverse else -2j) * np.pi * turns).round(15) / (length if inverse else 1)
    if inverse and onesided:
        # Each point but the first and the middle one stands for its mirror image too.
        waves *= np.where(2 * np.arange(points) % length, 2, 1)[:, None]
    table = np.stack([waves, 1j * waves][: x.dim(-1)], 1)
    table = np.stack([table.real] if inverse and onesided else [table.real, table.imag], -1)
    rows = x.widened().slice(-2, 0, points).reshape([-1, points * x.dim(-1)])
    result = rows @ x.graph.constant(table.reshape(rows.dim(1), -1), rows.dtype)
    return result.reshape([*x.dims[:-2], bins, table.shape[-1]]).cast(x.dtype)


def _choose(chosen: Value, results: dict[int, Value]) -> Value:
    """The result for the run-time number `chosen`, among those that have the declared shape."""
    if not results:
        raise Refused("its declared shape fits no value of its inputs")
    result, *_ = results.values()
    for number, other in list(results.items())[1:]:
        result = chosen.reshape([]).equals(number).where(other, result)
    return result


@rule("DFT")
def fourier_transform(call: Call) -> Value:
    x, given, axis = call[0], call.optional(1), call.optional(2)
    inverse, onesided = bool(call.get("inverse")), bool(call.get("onesided"))

    def along(axis: int) -> Value:
        usual = 2 * (x.dim(axis) - 1) if inverse and onesided else x.dim(axis)
        order = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
        result = _transform(x.transpose(order), given.ints()[0] if given else usual, inverse, onesided)
        return result.transpose([order.index(other) for other in range(x.rank)])

    if axis is None:
        return along(x.axis(call.get("axis", 1 if call.graph.opset < 20 else -2)))
    if axis.const is not None:
        return along(x.axis(axis.ints()[0]))
    candidates = [a for a in range(x.rank - 1) if x.dim(a) > 1 or not (inverse and onesided)]
    fitting = {a: y for a in candidates if (y := along(a)).dims == call.declared_dims()}
    return _choose((axis < 0).where(axis + x.rank, axis), fitting)


@rule("STFT")
def short_time_transform(call: Call) -> Value:
    x, step, weights, given = call[0], call[1].cast(np.int64).reshape([]), call.optional(2), call.optional(3)
    graph, onesided = call.graph, bool(call.get("onesided", 1))
    x = x if x.rank == 3 else x.reshape([*x.dims, 1])

    def of_length(length: int) -> Value:
        count = call.declared_dims()[1] if step.const is None else (x.dim(1) - length) // step.ints()[0] + 1
        frames = x.take(graph.iota(count).along(0, 2) * step + graph.iota(length), 1)
        return _transform(frames * weights.along(2, 4) if weights else frames, length, False, onesided)

    if weights or given is None:
        return of_length(weights.size if weights else x.dim(1))
    if given.const is not None:
        return of_length(given.ints()[0])
    bins = call.declared_dims()[2]
    lengths = [n for n in (2 * bins - 2, 2 * bins - 1) if n] if onesided else [bins]
    return _choose(given, {length: of_length(length) for length in lengths})


@rule("MelWeightMatrix")
def mel_weights(call: Call) -> Value:
    graph = call.graph
    is_known = call[0].const is not None and call[1].const is not None
    bins, bands = (call[1].ints()[0] // 2 + 1, call[0].ints()[0]) if is_known else call.declared_dims()
    length, rate, low, high = (call[index].cast(np.float64).reshape([]) for index in range(1, 5))
    low, high = ((hertz / 700 + 1).op("Log") for hertz in (low, high))
    hertz = ((graph.iota(bands + 2, np.float64) * (high - low) / (bands + 2) + low).op("Exp") - 1) * 700
    edges = ((length + 1) * hertz / rate).op("Floor")
    left, centre, right = (edges.slice(0, start, start + bands) for start in range(3))
    at = graph.iota(bins, np.float64).along(0, 2)
    slopes = (at < centre).where(
        (at - left) / (centre - left).op("Max", 1), (right - at) / (right - centre).op("Max", 1)
    )
    return at.equals(centre).where(1, slopes.op("Max", 0)).cast(dtype_of(call.get("output_datatype", 1)))
