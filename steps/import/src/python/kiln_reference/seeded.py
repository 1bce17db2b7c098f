"""Inputs for an ONNX model that come from a seed, and that the model is defined on."""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, helper

from .runtime import Runner, inputs_of
from .values import FLOAT_RANGES, NoReference, draw_floats

PARTIAL = frozenset("Acos Acosh Asin Atanh BatchNormalization Log Pow ReduceLogSum Sqrt".split())  # noqa: SIM905
"""Operators that make NaNs of some numbers. ONNX leaves open what many others do with a NaN."""

RESULT_SHAPE = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "AffineGrid": 1, "MaxUnpool": 2}
RESULT_SHAPE |= dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), 0)
"""The input that holds the shape of an operator's result."""

SEARCHES = 2000
"""How many draws may look for values of small inputs, such as axes, that give the declared shapes."""

SMALL = 8
"""The most elements of an input that may hold axes, pads or a shape."""


def declared_shape(value: Any) -> list[int] | None:
    tensor = value.type.tensor_type
    lengths = [axis.dim_value if axis.HasField("dim_value") else -1 for axis in tensor.shape.dim]
    return lengths if tensor.HasField("shape") and min(lengths, default=0) >= 0 else None


class Draws:
    """Values for each input, by what the model does with it."""

    def __init__(self, model: ModelProto, shapes: dict[str, list[int]], seed: int) -> None:
        graph = model.graph
        self.random = np.random.default_rng(seed)
        self.inputs = inputs_of(model)
        self.shapes = {x.name: declared_shape(x) for x in (*graph.value_info, *graph.output, *graph.input)}
        self.shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer} | shapes
        self.rows: dict[str, int] = {}
        self.fixed: dict[str, Any] = {}
        self.divisors: set[str] = set()
        for node in graph.node:
            self.learn(node)

    def learn(self, node: Any) -> None:
        op, given = node.op_type, [*node.input, "", "", "", ""]
        axis = next((item.i for item in node.attribute if item.name == "axis"), None)
        first, result = self.shapes.get(given[0]), self.shapes.get(node.output[0])
        if op == "Gather" and first:
            rows = first[axis or 0]
            self.rows[given[1]] = min(rows, self.rows.get(given[1], rows))
        elif op in ("Div", "Mod"):
            self.divisors.add(given[1])
        elif op == "Col2Im":
            self.divisors.update(given[1:3])
            self.fixed[given[1]] = (result or [])[2:]
        elif op == "STFT":
            self.divisors.update((given[1], given[3]))
            if first and result:
                is_twosided = any(item.name == "onesided" and not item.i for item in node.attribute)
                (length,) = self.shapes.get(given[2]) or [result[2] if is_twosided else 2 * result[2] - 2]
                self.fixed |= {given[1]: max((first[1] - length) // max(result[1] - 1, 1), 1), given[3]: length}
        elif result is None:
            return
        elif op in RESULT_SHAPE and given[RESULT_SHAPE[op]]:
            self.fixed[given[RESULT_SHAPE[op]]] = result
        elif op == "TopK":
            self.fixed[given[1]] = result[-1 if axis is None else axis]
        elif op == "Split":
            self.fixed[given[1]] = [(self.shapes.get(x) or [0] * len(result))[axis or 0] for x in node.output]
        elif op == "OneHot":
            self.fixed[given[1]] = result[-1 if axis is None else axis]
        elif op == "MelWeightMatrix":
            self.fixed |= dict(zip(given, (result[1], 2 * result[0] - 2, 16000, 20, 7600), strict=False))
        elif op == "Range":
            self.fixed |= {given[0]: 1, given[1]: 1 + 2 * result[0], given[2]: 2}
        elif first and all(first) and len(first) == len(result):
            axes = next((list(item.ints) for item in node.attribute if item.name == "axes"), ...)
            self.learn_change(op, given, np.array(first), np.array(result), axes)

    def learn_change(self, op: str, given: list[str], first: Any, result: Any, axes: Any) -> None:
        """Notes the inputs by which `op` makes the shape `result` of the shape `first`."""
        if op == "Resize" and given[3]:
            self.fixed[given[3]] = result[axes]
        elif op in ("Resize", "Upsample", "Tile"):
            self.fixed[given[2] or given[1]] = (result / first)[axes]
        elif op == "CenterCropPad":
            self.fixed[given[1]] = result[axes]
        elif op == "Pad":
            count = (self.shapes.get(given[3]) or [len(first)])[0]
            padded = np.sort(np.argsort(result == first, kind="stable")[:count])
            added = (result - first)[padded]
            self.fixed |= {given[1]: np.concatenate([added // 2, added - added // 2]), given[3]: padded}
        elif op == "Slice" and (starts_shape := self.shapes.get(given[1])):
            changed = np.sort(np.argsort(result == first, kind="stable")[: starts_shape[0]])
            cut = changed if given[3] else np.arange(starts_shape[0])
            starts = (first - result)[cut] // 2
            values = (starts, starts + result[cut], cut, np.ones_like(cut))
            self.fixed |= dict(zip(given[1:], values, strict=False))

    def draw(self, bounds: tuple[float, float] | None, searches: bool) -> list[Any]:
        return [self.value(declared, bounds, searches) for declared in self.inputs]

    def value(self, declared: Any, bounds: tuple[float, float] | None, searches: bool) -> Any:
        name = declared.name
        shape = self.shapes[name]
        if shape is None:
            shape = [axis.dim_value or 1 for axis in declared.type.tensor_type.shape.dim]
        size = int(np.prod(shape))
        if not declared.type.tensor_type.elem_type:
            raise NoReference(f"its input `{name}` is no tensor")
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type))
        if name in self.fixed and np.size(self.fixed[name]) == size:
            return np.reshape(self.fixed[name], shape).astype(dtype)
        if dtype.kind not in "biu":
            return draw_floats(self.random, shape, bounds).astype(dtype)
        # Other integers may be masks, so they are 0 or 1.
        is_byte = dtype.kind != "b" and dtype.itemsize == 1
        low, high = 0, self.rows.get(name, np.iinfo(dtype).max + 1 if is_byte else 2)
        if name in self.divisors:
            low, high = 1, 8
        elif searches and size <= SMALL and dtype.kind != "b" and name not in self.rows:
            high = int(self.random.choice([2, 3, 4, 6, 12]))
        return np.asarray(self.random.integers(low, high, shape)).astype(dtype)


def watching_nans(model: ModelProto) -> ModelProto:
    """`model` with the results of its partial operators as further outputs."""
    watched = copy.deepcopy(model)
    outputs = {value.name for value in model.graph.output}
    names = [node.output[0] for node in model.graph.node if node.op_type in PARTIAL]
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
    return watched


def seeded_inputs(model: ModelProto, shapes: dict[str, list[int]], seed: int) -> list[Any]:
    """Inputs on which the model runs and gives the shapes that it declares; if possible, no NaN."""
    draws = Draws(model, shapes, seed)
    runner = Runner(watching_nans(model))
    declared = [declared_shape(value) for value in model.graph.output]
    usable = None
    complaint = "no seeded input gives its outputs a number, in the shapes that it declares"
    for attempt in range(SEARCHES):
        searches = attempt >= len(FLOAT_RANGES)
        inputs = draws.draw(FLOAT_RANGES[attempt % len(FLOAT_RANGES)], searches)
        may_set_shapes = any(x.dtype.kind in "iu" and x.size <= SMALL for x in inputs)
        if searches and (usable or not may_set_shapes):
            break
        try:
            results = runner.run(inputs, insists=not searches)
        except NoReference as error:
            complaint = complaint if attempt else str(error)
            continue
        # Exporters also declare shapes that are stale. Only small integers can be to blame.
        fits = all(shape in (None, list(x.shape)) for shape, x in zip(declared, results, strict=False))
        if not fits and may_set_shapes:
            continue
        nans = [np.isnan(x.astype("f8")) for x in results]
        if not any(x.any() for x in nans):
            return inputs
        if not all(x.all() for x in nans[: len(declared)]):
            usable = usable or inputs
    if usable is None:
        raise NoReference(complaint)
    return usable
