"""Rules that take the place of the usual ones when a model is to become C.

lowering/import.rs lists the operators without which they change nothing.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph import Rule
from ..value import Call, Refused, Unknown, Value
from .control import MAX_TURNS, turn
from .quantized import spread
from .table import RULES
from .windows import transposed_window

SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
MOVING = ("DepthToSpace", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
"""Operators that only move the elements of their first input."""
RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


@dataclass
class Quantised:
    """What a DequantizeLinear of bytes has been given. The parameters broadcast over the integers."""

    integers: Value
    scale: Value
    zero: Value | None

    def steps(self) -> Value:
        x = self.integers.cast(np.float32)
        return x - self.zero.cast(np.float32) if self.zero else x

    def varies_only_along(self, axis: int) -> bool:
        rank = self.integers.rank
        dims = [1] * (rank - self.scale.rank) + self.scale.dims
        return self.scale.size == dims[axis]

    def is_restored_by(self, scale: Value, zero: Value | None) -> bool:
        """Whether a QuantizeLinear with these parameters gives the same integers again."""
        if self.zero is None or zero is None:
            return False
        pairs = ((self.scale, scale), (self.zero, zero))
        if any(x.const is None or x.size != 1 for pair in pairs for x in pair):
            return False
        are_equal = all(a.dtype == b.dtype and a.const.item() == b.const.item() for a, b in pairs)
        # Far from overflow and from subnormal numbers, the two roundings stay far below half a step.
        return are_equal and 1e-30 < scale.const.item() < 1e30


class Integers:
    """Works on the integers behind DequantizeLinear: moves them, or multiplies them and scales the sums.

    To a product they still travel as floats, which is all that torch-mlir takes. The C generator sees
    that they are made of bytes, and gives them integer kernels.
    """

    def __init__(self) -> None:
        self.known: dict[str, Quantised] = {}
        self.joined: dict[str, Call] = {}
        """The Concat that has made a value of dequantised parts."""

    def dequantize(self, call: Call) -> Any:
        result: Any = RULES[call.op](call)
        if call[0].dtype in (np.int8, np.uint8) and result.dtype == np.float32 and not call.get("block_size"):
            zero = call.optional(2)
            self.known[result.name] = Quantised(
                call[0], spread(call, call[1].cast(np.float32)), zero and spread(call, zero)
            )
        return result

    def quantize(self, call: Call) -> Any:
        known, joined = self.known.get(call[0].name), self.joined.get(call[0].name)
        if call[1].size == 1 and call.attributes.keys() <= {"axis", "saturate"}:
            if known and known.is_restored_by(call[1], call.optional(2)):
                return known.integers
            if joined:
                parts = [call.graph.op(call.op, part, *call.inputs[1:]) for part in joined.inputs]
                return call.graph.concat(parts, joined.get("axis"))
        return RULES[call.op](call)

    def concat(self, call: Call) -> Any:
        result: Any = RULES[call.op](call)
        is_new = result.is_static and all(part.size and part is not result for part in call.inputs)
        if is_new and any(part.name in self.known for part in call.inputs):
            self.joined[result.name] = call
        return result

    def move(self, call: Call) -> Any:
        """Moves the bytes, so that a table of embeddings, or a tensor between two products, stays in them."""
        x = self.known.get(call[0].name)
        is_fixed = call.op == "Gather" or all(y is None or y.const is not None for y in call.inputs[1:])
        if x is None or x.scale.size > 1 or not is_fixed or not call[0].is_static:
            return RULES[call.op](call)
        moved: Any = RULES[call.op](dataclasses.replace(call, inputs=[x.integers, *call.inputs[1:]]))
        parts = [moved] if isinstance(moved, Value) else moved
        return [call.graph.op("DequantizeLinear", part, x.scale, x.zero) for part in parts]

    def multiply(self, call: Call) -> Any:
        usual = transposed_convolution if call.op == "ConvTranspose" else RULES[call.op]
        x, weights = (self.known.get(call[index].name) for index in (0, 1))
        columns = {"Conv": 0, "ConvTranspose": 1, "Gemm": 0 if call.get("transB") else 1, "MatMul": -1}[
            call.op
        ]
        if not x or not weights or x.scale.size > 1 or weights.integers.const is None or call[1].rank < 2:
            return usual(call)
        is_grouped_by_input = call.op == "ConvTranspose" and call.get("group", 1) > 1
        if not weights.varies_only_along(columns) or is_grouped_by_input and weights.scale.size > 1:
            return usual(call)
        attributes = {name: value for name, value in call.attributes.items() if name not in ("alpha", "beta")}
        sums: Any = usual(
            dataclasses.replace(call, inputs=[x.steps(), weights.steps()], attributes=attributes)
        )
        axis, bias = 1 if "Conv" in call.op else sums.rank - 1, call.optional(2)
        result = sums * (x.scale * weights.scale.reshape([-1]) * call.get("alpha", 1.0)).along(
            axis, sums.rank
        )
        if bias is None:
            return result
        return result + (bias * call.get("beta", 1.0) if call.op == "Gemm" else bias.along(axis, sums.rank))


def transposed_convolution(call: Call) -> Any:
    """One plain convolution gives each place within a stride its own channels, so no zero is multiplied."""
    x, weights, bias, groups = call[0], call[1], call.optional(2), call.get("group", 1)
    window, lengths = transposed_window(call)
    if set(window.dilations) != {1} or window.rank > 3:
        return RULES[call.op](call)
    rank, strides, outputs = window.rank, window.strides, weights.dim(1)
    taps = [math.ceil(size / stride) for size, stride in zip(window.kernel, strides, strict=True)]
    missing = [n * stride - size for n, stride, size in zip(taps, strides, window.kernel, strict=True)]
    split = [length for pair in zip(taps, strides, strict=True) for length in pair]
    kernel = weights.pad([0] * (2 + rank), [0, 0, *missing]).reshape([groups, -1, outputs, *split])
    kernel = kernel.transpose([0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)])
    kernel = kernel.reshape([-1, weights.dim(0) // groups, math.prod(taps)])
    kernel = kernel.take(list(reversed(range(kernel.dim(2)))), 2).reshape([*kernel.dims[:2], *taps])
    sums = call.graph.op("Conv", x, kernel, pads=[n - 1 for n in taps] * 2, group=groups)
    places = sums.dims[2:]
    woven = [axis for at in range(rank) for axis in (3 + rank + at, 2 + at)]
    result = sums.reshape([x.dim(0), groups, *strides, outputs, *places]).transpose([0, 1, 2 + rank, *woven])
    whole = [count * stride for count, stride in zip(places, strides, strict=True)]
    after = [length + cut - size for length, cut, size in zip(lengths, window.before, whole, strict=True)]
    result = result.reshape([x.dim(0), groups * outputs, *whole]).pad(
        [0, 0, *(-cut for cut in window.before)], [0, 0, *after]
    )
    return result + bias.along(1, result.rank) if bias else result


def loop(call: Call) -> Any:
    """A loop that may end early takes all its turns, and keeps the results of those that count."""
    try:
        return RULES[call.op](call)
    except Unknown as unknown:
        cause = str(unknown)
    limit, going, states = call.optional(0), call.optional(1), call.inputs[2:]
    if going is None:
        raise Refused(cause)
    if len(call.declared) > len(states):
        raise Refused(f"{cause}, and with it the length of its scan outputs, which C must know")
    if limit is None or limit.const is None or limit.ints()[0] > MAX_TURNS:
        raise Refused(f"{cause}; give it a constant trip count of at most {MAX_TURNS}")
    for number in range(limit.ints()[0]):
        again, *results = turn(call, [call.graph.constant(number, np.int64), going, *states])
        if any(new.shape != old.shape for new, old in zip(results, states, strict=True)):
            raise Refused(f"{cause}, and its values change their shapes from turn to turn")
        states = [going.reshape([]).where(new, old) for new, old in zip(results, states, strict=True)]
        going = going & again.reshape(going.dims)
    return states


def sized_by_data(call: Call) -> Any:
    try:
        return RULES[call.op](call)
    except Unknown as unknown:
        raise Refused(
            f"{unknown}, and C needs fixed shapes; end the model before it with `output_names`"
        ) from None


def random(call: Call) -> Any:
    raise Refused("it draws random numbers, which generated C does not; pass them as an input")


def rules_for_c() -> dict[str, Rule]:
    """The rules for one model."""
    integers = Integers()
    own: dict[str, Rule] = {"DequantizeLinear": integers.dequantize, "QuantizeLinear": integers.quantize}
    own |= {"Concat": integers.concat, "Loop": loop} | dict.fromkeys(MOVING, integers.move)
    own |= dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), integers.multiply)
    return RULES | own | dict.fromkeys(SIZED_BY_DATA, sized_by_data) | dict.fromkeys(RANDOM, random)
