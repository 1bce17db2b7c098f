"""variants FAMILY SEED COUNT FILE: writes one model with many seeded variants of some operators.

ONNX's node tests have few combinations of attributes, and feed every operand at run time. These
have random attributes, and constants where exporters write constants. A variant is kept only if
onnxruntime can run it, since that is the reference.
"""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

Variant = tuple[str, list[Any], dict[str, Any]]
"""An operator, its operands and its attributes. A tuple is the shape of a float input."""

pick, number = random.choice, random.randint


def some(count: int, low: int, high: int) -> list[int]:
    return [number(low, high) for _ in range(count)]


def weights(*shape: int) -> Any:
    return np.random.default_rng(number(0, 1 << 30)).standard_normal(shape, np.float32)


def window(rank: int, dilates: bool) -> dict[str, Any]:
    kernel = some(rank, 1, 3)
    attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": some(rank, 1, 2)}
    mode = pick(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if mode == "NOTSET":
        pads = [number(0, length - 1) for length in kernel * 2]
        attributes["pads"] = pick([pads, pads[:rank] * 2])
    else:
        attributes |= {"auto_pad": mode, "kernel_shape": [max(length, 2) for length in kernel]}
    if dilates and not mode.startswith("SAME"):
        attributes["dilations"] = some(rank, 1, 2)
    return attributes


def convolution() -> Variant:
    rank, groups, (inputs, outputs) = pick([1, 2, 2, 2, 3]), number(1, 3), some(2, 1, 3)
    attributes, op = window(rank, True) | {"group": groups}, pick(["Conv", "Conv", "ConvTranspose"])
    channels = (outputs * groups, inputs) if op == "Conv" else (inputs * groups, outputs)
    if op == "ConvTranspose":
        attributes["output_padding"] = [number(0, stride - 1) for stride in attributes["strides"]]
    operands = [(number(1, 2), inputs * groups, *some(rank, 5, 8)), weights(*channels, *attributes["kernel_shape"])]
    return op, operands + pick([[], [weights(outputs * groups)]]), attributes


def pool() -> Variant:
    rank, op = pick([1, 2, 2, 3]), pick(["MaxPool", "AveragePool", "LpPool"])
    attributes = window(rank, True)
    if "pads" in attributes:
        attributes["ceil_mode"] = number(0, 1)
    if op == "AveragePool":
        is_disputed = attributes.get("ceil_mode") and 2 in attributes["dilations"]
        attributes["count_include_pad"] = int(number(0, 1) and not is_disputed)
    return op, [(*some(2, 1, 2), *some(rank, 5, 8))], attributes


def resize() -> Variant:
    mode = pick(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    attributes = {"mode": pick(["nearest", "linear", "cubic"]), "coordinate_transformation_mode": mode}
    attributes["nearest_mode"] = pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    scales = np.array([1, 1, pick([0.5, 1, 2, 3]), pick([0.5, 1.5, 2])], np.float32)
    return "Resize", [(1, 2, 4, 6), None, *pick([[scales], [None, [1, 2, *some(2, 2, 9)]]])], attributes


def tensor() -> Variant:
    shape = tuple(some(number(1, 4), 1, 4))
    rank, axis = len(shape), number(-len(shape), len(shape) - 1)
    length, keep = shape[axis], {"keepdims": number(0, 1)}
    axes, other = random.sample(range(rank), number(1, rank)), tuple(pick([1, n]) for n in shape)[number(0, rank) :]
    indices = np.array(some(2, -length, length - 1))
    return pick(
        [
            ("Slice", [shape, some(1, -5, 5), some(1, -5, 5), [axis], [pick([-2, -1, 1, 2])]], {}),
            ("Gather", [shape, pick([indices, indices[0], indices.reshape(2, 1)])], {"axis": axis}),
            ("Pad", [shape, some(2 * rank, 0, 2)], {"mode": pick(["constant", "edge", "reflect", "wrap"])}),
            ("Pad", [shape, some(2 * rank, -1, 2), np.float32(1.5)], {}),
            (pick(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceProd", "ReduceL2"]), [shape, axes], keep),
            (pick(["ArgMax", "ArgMin"]), [shape], {"axis": axis} | keep),
            (pick(["Softmax", "LogSoftmax", "Hardmax", "Flatten"]), [shape], {"axis": axis}),
            (pick(["Add", "Sub", "Mul", "Max", "PRelu", "Less"]), [shape, pick([other, weights(*other)])], {}),
            (pick(["Sub", "Min", "Greater"]), [weights(*other), shape], {}),
            ("MatMul", [shape, pick([(shape[-1],), (shape[-1], 3), (2, 1, 1, shape[-1], 2)])], {}),
            ("Concat", [shape, weights(*shape), shape], {"axis": axis}),
            ("Transpose", [shape], {"perm": random.sample(range(rank), rank)}),
            ("Tile", [shape, some(rank, 1, 2)], {}),
            ("Expand", [other, list(shape)], {}),
            ("CumSum", [shape, np.int64(axis)], {"exclusive": number(0, 1), "reverse": number(0, 1)}),
            ("LayerNormalization", [shape, weights(*shape[axis:])], {"axis": axis, "epsilon": 0.1}),
            (pick(["Elu", "Erf", "Gelu", "HardSwish", "Mish", "Round", "Selu", "Sign", "Softplus"]), [other], {}),
        ]
    )


FAMILIES: dict[str, list[Callable[[], Variant]]] = {
    "convolutions": [convolution],
    "others": [pool, pool, resize, tensor, tensor, tensor, tensor, tensor],
}


def model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def graph_of(variant: Variant, name: str) -> onnx.GraphProto | None:
    (op, operands, attributes), graph, feeds = variant, onnx.GraphProto(name="variants"), {}
    names = ["" if operand is None else f"{name}_{place}" for place, operand in enumerate(operands)]
    for operand_name, operand in zip(names, operands, strict=True):
        if isinstance(operand, tuple):
            graph.input.append(helper.make_tensor_value_info(operand_name, onnx.TensorProto.FLOAT, operand))
            feeds[operand_name] = np.zeros(operand, np.float32)
        elif operand is not None:
            graph.initializer.append(numpy_helper.from_array(np.asarray(operand), operand_name))
    graph.node.append(helper.make_node(op, names, [name], name, **attributes))
    graph.output.append(onnx.ValueInfoProto(name=name))
    try:
        (result,) = onnxruntime.InferenceSession(model_of(graph).SerializeToString()).run(None, feeds)
    except Exception:  # noqa: BLE001 (onnxruntime's errors have no base class of their own)
        return None
    element = helper.np_dtype_to_tensor_dtype(result.dtype)
    graph.output[0].CopyFrom(helper.make_tensor_value_info(name, element, result.shape))
    return graph


def main(family: str, seed: str, count: str, file: str) -> None:
    random.seed(int(seed))
    onnxruntime.set_default_logger_severity(4)
    whole = onnx.GraphProto()
    while len(whole.node) < int(count):
        whole.MergeFrom(graph_of(pick(FAMILIES[family])(), f"v{len(whole.node)}") or onnx.GraphProto())
    onnx.save(model_of(whole), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
