"""Convolutions and pools. Their padding is worked out here, so that torch-mlir never has to."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..value import Call, Refused, Value
from .reductions import extreme
from .table import rule


class Window:
    """How a kernel moves over the spatial axes of a call's first input."""

    def __init__(self, call: Call, kernel: list[int]) -> None:
        self.rank, self.kernel, self.x = len(kernel), kernel, call[0]
        self.strides = call.get("strides") or [1] * self.rank
        self.dilations = call.get("dilations") or [1] * self.rank
        self.spans = [(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)]
        self.mode = call.get("auto_pad") or "NOTSET"
        if self.mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise Refused(f"its auto_pad `{self.mode}` is not one of ONNX's")
        pads = self.mode == "NOTSET" and call.get("pads") or [0] * 2 * self.rank
        self.before, self.after = list(pads[: self.rank]), list(pads[self.rank :])
        self.overhang = [0] * self.rank
        """How far `ceil_mode` lets the last window reach past the padding."""
        if call.op in ("ConvTranspose", "MaxUnpool"):
            return
        for axis, (span, stride) in enumerate(zip(self.spans, self.strides, strict=True)):
            if self.mode.startswith("SAME"):
                last_step = (self.length(axis) - 1) % stride + 1 if stride > 1 else 1
                self.share(axis, max(span - last_step, 0))
            elif call.get("ceil_mode"):
                room = self.before[axis] + self.length(axis) + self.after[axis] - span
                # A window that would start in the padding is dropped.
                if room + -room % stride < self.before[axis] + self.length(axis):
                    self.overhang[axis] = -room % stride

    def length(self, axis: int) -> int:
        return self.x.dim(2 + axis)

    def share(self, axis: int, total: int) -> None:
        self.before[axis] = total // 2 if self.mode == "SAME_UPPER" else total - total // 2
        self.after[axis] = total - self.before[axis]

    def padded(self, x: Value, fill: Any) -> Value:
        after = [a + b for a, b in zip(self.after, self.overhang, strict=True)]
        return x.pad([0, 0, *self.before], [0, 0, *after], fill)

    def taps(self, padded: Value) -> Iterator[Value]:
        """For each place in the kernel, what lies there in every window."""
        for place in itertools.product(*map(range, self.kernel)):
            tap = padded
            for axis, offset in enumerate(place):
                start = offset * self.dilations[axis]
                end = start + padded.dim(2 + axis) - self.spans[axis] + 1
                tap = tap.slice(2 + axis, start, end, self.strides[axis])
            yield tap

    def counts(self, with_padding: bool) -> Any:
        """How many elements each window covers."""
        counts = np.ones(())
        for axis, span in enumerate(self.spans):
            inside = np.ones(self.length(axis))
            inside = np.pad(inside, (self.before[axis], self.after[axis]), constant_values=with_padding)
            windows = np.lib.stride_tricks.sliding_window_view(np.pad(inside, (0, self.overhang[axis])), span)
            line = windows[:: self.strides[axis], :: self.dilations[axis]].sum(axis=1)
            counts = np.multiply.outer(counts, line)
        return counts

    def apply(self, op: str, x: Value, *others: Value, pads: list[int], **more: Any) -> Value:
        """Adds the primitive `op`, in two dimensions if it has only one."""
        attributes = {"kernel_shape": self.kernel, "strides": self.strides}
        if op != "AveragePool":
            attributes["dilations"] = self.dilations
        if self.rank != 1 or not x.is_static:
            return x.graph.primitive(op, x, *others, pads=pads * 2, **attributes, **more)
        operands = [x.graph.op("Unsqueeze", v, [2]) if v.rank == 3 else v for v in (x, *others)]
        attributes = {name: [1, *values] for name, values in attributes.items()}
        result = x.graph.primitive(op, *operands, pads=[0, *pads] * 2, **attributes, **more)
        return x.graph.op("Squeeze", result, [2])


@rule("Conv")
def convolution(call: Call) -> Value:
    x, weights = call[0], call[1]
    window, groups = Window(call, weights.dims[2:]), call.get("group", 1)
    if x.shape and x.shape[1] not in (None, weights.dim(1) * groups):
        raise Refused(
            f"its input has {x.shape[1]} channels, and its weights are for {weights.dim(1) * groups}"
        )
    pads = window.before
    if window.before != window.after:
        x, pads = window.padded(x, 0), [0] * window.rank
    return window.apply("Conv", x, *filter(None, call.inputs[1:]), pads=pads, group=groups)


def transposed_window(call: Call) -> tuple[Window, list[int]]:
    """A ConvTranspose's window, whose padding is what it cuts off, and the result's spatial lengths."""
    window, lengths = Window(call, call[1].dims[2:]), []
    extra = call.get("output_padding") or [0] * window.rank
    wanted = call.get("output_shape", [])[-window.rank :]
    for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
        whole = (window.length(axis) - 1) * stride + span + extra[axis]
        if wanted or window.mode.startswith("SAME"):
            surplus = whole - (wanted[axis] if wanted else window.length(axis) * stride)
            window.share(axis, max(surplus, 0))
            window.after[axis] += min(surplus, 0) if wanted else 0
        lengths.append(whole - window.before[axis] - window.after[axis])
    return window, lengths


@rule("ConvTranspose")
def transposed_convolution(call: Call) -> Value:
    """A plain convolution of the input with zeros between its elements, by the mirrored kernel."""
    x, weights, groups = call[0], call[1], call.get("group", 1)
    window, lengths = transposed_window(call)
    before, after = [0, 0], [0, 0]
    for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
        length = window.length(axis)
        dims = x.dims
        apart = x.reshape([math.prod(dims[: 3 + axis]), 1, -1]).pad([0] * 3, [0, stride - 1, 0])
        x = apart.reshape([*dims[: 2 + axis], length * stride, *dims[3 + axis :]])
        before.append(span - 1 - window.before[axis])
        after.append(lengths[axis] + window.before[axis] - length * stride)
    inputs, outputs = weights.dim(0) // groups, weights.dim(1)
    swapped = weights.reshape([groups, inputs, outputs, -1]).transpose([0, 2, 1, 3])
    mirrored = swapped.take(list(reversed(range(swapped.dim(3)))), 3)
    kernel = mirrored.reshape([groups * outputs, inputs, *window.kernel])
    padded, bias = x.pad(before, after), call.optional(2)
    return call.graph.op("Conv", padded, kernel, bias, dilations=window.dilations, group=groups)


@rule("MaxPool")
def max_pool(call: Call) -> list[Value]:
    x, window = call[0], Window(call, call.get("kernel_shape"))
    lowest = extreme(x.dtype, highest=False)
    is_narrow = all(2 * pad <= k for pad, k in zip(window.before, window.kernel, strict=True))
    if not x.is_float:
        result = call.graph.op("Max", *window.taps(window.padded(x, lowest)))
    elif window.before == window.after and is_narrow and not any(window.overhang):
        result = window.apply("MaxPool", x, pads=window.before)
    else:
        result = window.apply("MaxPool", window.padded(x, lowest), pads=[0] * window.rank)
    if len(call.declared) == 1:
        return [result]
    places = np.arange(x.size).reshape(x.dims)
    if call.get("storage_order"):
        places = places.reshape(x.dims[:2] + x.dims[:1:-1]).transpose(0, 1, *range(x.rank - 1, 1, -1))
    taps = window.taps(window.padded(x, lowest))
    tap_places = window.taps(window.padded(call.graph.constant(places, np.int64), -1))
    first = call.graph.full(result.dims, -1, np.int64)
    for tap, place in zip(taps, tap_places, strict=True):
        hit = tap.equals(result) | tap.op("IsNaN") if x.is_float else tap.equals(result)
        first = ((first < 0) & hit).where(place, first)
    return [result, first]


def _window_means(x: Value, window: Window) -> Value:
    """Each window's sum over the size of the kernel."""
    padded = window.padded(x, 0)
    if set(window.dilations) == {1} and window.rank <= 2:
        return window.apply("AveragePool", padded, pads=[0] * window.rank, count_include_pad=1)
    return functools.reduce(Value.__add__, window.taps(padded)) / math.prod(window.kernel)


@rule("AveragePool")
def average_pool(call: Call) -> Value:
    window, with_padding = Window(call, call.get("kernel_shape")), call.get("count_include_pad", 0)
    # PyTorch, which has no dilations here, settles the other cases as onnxruntime does.
    if with_padding and any(window.overhang) and set(window.dilations) != {1}:
        raise Refused(
            "with dilations, ceil_mode and count_include_pad, ONNX's reference and onnxruntime "
            "disagree on the last window; pad its input instead of using ceil_mode"
        )
    means = _window_means(call[0].widened(), window)
    if any(window.overhang) or not with_padding and any(window.before + window.after):
        means *= math.prod(window.kernel) / np.maximum(window.counts(with_padding), 1)
    return means.cast(call[0].dtype)


@rule("LpPool", "GlobalLpPool")
def lp_pool(call: Call) -> Value:
    p = call.get("p", 2)
    powers = call[0].widened().op("Abs").op("Pow", p)
    if call.op == "GlobalLpPool":
        total = powers.reduce("Sum", range(2, powers.rank))
    else:
        window = Window(call, call.get("kernel_shape"))
        total = _window_means(powers, window) * math.prod(window.kernel)
    return total.op("Pow", 1 / p).cast(call[0].dtype)


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> Value:
    return call[0].reduce("Max" if "Max" in call.op else "Mean", range(2, call[0].rank))
