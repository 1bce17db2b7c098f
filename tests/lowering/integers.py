"""Writes a model of many operators for each integer type, with inputs from all over its range.

Usage: integers.py TYPE...
ONNX's node tests have small values, on which signed and unsigned arithmetic agree.
"""

import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

UNARY = ["Abs", "Neg", "Sign", "Relu", "BitwiseNot", "Transpose"]
UNARY += [f"Cast<to={to}>" for to in (2, 3, 4, 5, 6, 7, 9, 11, 12, 13)]
UNARY += [f"{op}<axis=1>" for op in ("ArgMax", "ArgMin")]
BINARY = ["Add", "Sub", "Mul", "Div", "Mod", "Mod<fmod=1>", "Max", "Min", "Concat<axis=0>"]
BINARY += ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
BINARY += ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]
REDUCTIONS = ("none", "add", "mul", "max", "min")

CASES = [f"y = {op}(a)" for op in UNARY]
CASES += [f"y = {op}(a, {b})" for op in BINARY for b in ("b", "table", "top")]
CASES += [f'y = BitShift<direction="{way}">(a, {by})' for way in ("LEFT", "RIGHT") for by in ("few", "two")]
CASES += [f"y = Reduce{how}(a, axes)" for how in ("Max", "Min", "Sum", "Prod", "L1")]
CASES += [f'y = ScatterElements<reduction="{how}">(a, places, b)' for how in REDUCTIONS]
CASES += [f'y = ScatterND<reduction="{how}">(a, rows, table)' for how in REDUCTIONS]
CASES += [f"y, i = TopK<largest={largest}>(a, count)" for largest in (0, 1)]
CASES += [
    "y = ReduceL2(few, axes)",
    "y = Clip(a, two, top)",
    "y = Pad(a, pads, top)",
    "y = CumSum(a, axis)",
    "y = MatMul(a, b)",
    "y = Gather(table, few_wide)",
    "y = Trilu(a)",
    "c = Less(a, b)  y = Where(c, table, a)",
    "i = Reshape(a, image)  y = MaxPool<kernel_shape=[1, 2], strides=[1, 2]>(i)",
]


def values(dtype):
    """The inputs and the constants. The rows of `a` are all high, all low, or mixed."""
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    middle = (limits.min + limits.max + 1) // 2
    ranges = [(middle, limits.max), (limits.min, middle - 1)] + [(limits.min, limits.max)] * 2

    def draw():
        rows = np.stack([random.integers(*ends, 4, dtype, endpoint=True) for ends in ranges])
        return np.where(rows == 0, 3, rows)

    few = random.integers(0, 4, (4, 4))
    inputs = {"a": draw(), "b": draw()[::-1], "few": few.astype(dtype), "few_wide": few}
    constants = {"table": draw().T, "top": dtype.type(limits.max - 2), "two": dtype.type(2)}
    indices = {
        "axes": [1],
        "axis": 1,
        "count": [3],
        "pads": [1, 0, 0, 2],
        "image": [1, 1, 4, 4],
        "rows": [[2], [0], [3], [1]],
        "places": [np.roll(np.arange(4), row) for row in range(4)],
    }
    return inputs, constants | {name: np.int64(value) for name, value in indices.items()}


def model_of(cases, inputs, constants):
    """A model whose outputs are the `y` of each case. It fails if ONNX allows one no such type."""
    graph = helper.make_graph([], "g", [], [])
    for number, case in enumerate(cases):
        nodes = onnx.parser.parse_graph(f"g () => () {{ {case} }}").node
        own = {name: f"{name}{number}" for node in nodes for name in node.output}
        for node in nodes:
            node.name = case
            node.input[:] = [own.get(name, name) for name in node.input]
            node.output[:] = [own[name] for name in node.output]
        graph.node.extend(nodes)
        graph.output.add(name=own["y"])
    for name, value in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, value.shape))
    graph.initializer.extend(numpy_helper.from_array(np.array(v), name) for name, v in constants.items())
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def is_allowed(case, inputs, constants):
    try:
        return bool(model_of([case], inputs, constants))
    except onnx.shape_inference.InferenceError:
        return False


def write(type_name):
    inputs, constants = values(np.dtype(type_name))
    cases = [case for case in CASES if is_allowed(case, inputs, constants)]
    onnx.save(model_of(cases, inputs, constants), f"{type_name}.onnx")
    for name, value in inputs.items():
        np.save(f"{type_name}_{name}.npy", np.ascontiguousarray(value))
    print(len(cases))


if __name__ == "__main__":
    for type_name in sys.argv[1:]:
        write(type_name)
