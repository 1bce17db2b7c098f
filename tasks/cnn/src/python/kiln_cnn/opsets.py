"""Rewrites the operators of old opsets that tpu_mlir would give their newer meaning.

A node whose two meanings agree is left alone, so that its layer keeps its name and its speed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper
from onnx_meaning import RESIZE_HAS_MODES, SOFTMAX_HAS_ONE_AXIS, opset_of, raise_opset

SCALES_ARE_AN_INPUT = 9
"""The first opset in which Upsample takes its scales as tpu_mlir expects."""

BROADCASTS_AS_NUMPY = 7
"""Before this opset, Add and its like line their second input up with an `axis`."""

ValuesOf = Callable[[list[str]], dict[str, Any]]
"""Gives the tensors of these names in a run of the model, or none if it cannot be run."""


def modernise(model: ModelProto, values_of: ValuesOf) -> ModelProto:
    opset = opset_of(model) or SOFTMAX_HAS_ONE_AXIS
    softmaxes = [node for node in model.graph.node if _is_old_softmax(node, opset)]
    resizes = [node for node in model.graph.node if _is_old_resize(node, opset)]
    wanted = {node.input[0] for node in softmaxes}
    wanted |= {name for node in resizes for name in (*node.input, *node.output) if name}
    values = values_of(sorted(wanted)) if wanted else {}

    nodes = []
    for node in model.graph.node:
        if _is_old_softmax(node, opset):
            nodes += _softmax(node, values.get(node.input[0]))
        elif _is_old_resize(node, opset) and values:
            nodes += _resize(node, opset, values)
        else:
            nodes.append(node)
    if softmaxes or resizes:
        rewritten = helper.make_graph(nodes, "", [], [])
        del model.graph.node[:]
        model.graph.node.extend(rewritten.node)
    has_upsample = any(node.op_type == "Upsample" for node in model.graph.node)
    if opset < BROADCASTS_AS_NUMPY or (has_upsample and opset < SCALES_ARE_AN_INPUT):
        return raise_opset(model, RESIZE_HAS_MODES, old_rounding="floor")
    return model


def _attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def _is_old_softmax(node: NodeProto, opset: int) -> bool:
    is_old = node.op_type in ("Softmax", "LogSoftmax") and opset < SOFTMAX_HAS_ONE_AXIS
    return is_old and _attribute(node, "axis", 1) != -1


def _is_old_resize(node: NodeProto, opset: int) -> bool:
    """Also a newer one that asks for the old linear arithmetic, which tpu_mlir does not have."""
    if node.op_type not in ("Resize", "Upsample"):
        return False
    names = ("mode", "coordinate_transformation_mode", "antialias", "axes")
    stated = [_attribute(node, name, 0) for name in names]
    return opset < RESIZE_HAS_MODES or stated == [b"linear", b"asymmetric", 0, 0]


def _softmax(node: NodeProto, value: Any) -> list[NodeProto]:
    """`node` on a matrix whose rows are all that it normalises together. `value` is its input."""
    axis = _attribute(node, "axis", 1)
    if value is not None:
        axis %= value.ndim
        if np.prod(value.shape[axis + 1 :]) == 1:
            return [node]
    source, result = node.input[0], node.output[0]
    shape, rows, normalised = (f"{result}_{step}" for step in ("shape", "rows", "normalised"))
    return [
        helper.make_node("Shape", [source], [shape]),
        helper.make_node("Flatten", [source], [rows], axis=axis),
        helper.make_node(node.op_type, [rows], [normalised], axis=1),
        helper.make_node("Reshape", [normalised, shape], [result]),
    ]


def _resize(node: NodeProto, opset: int, values: dict[str, Any]) -> list[NodeProto]:
    """`node` as a step along each axis, unless it only repeats pixels."""
    source = node.input[0]
    old, new = values[source].shape, values[node.output[0]].shape
    given = [*node.input, "", ""][1 if opset < RESIZE_HAS_MODES else 2]
    scales = np.float32(values[given] if given else _attribute(node, "scales", [])).ravel()
    scales = scales if scales.size else np.float32(new) / np.float32(old)
    is_nearest = _attribute(node, "mode", b"nearest") == b"nearest"
    repeats = np.array_equal(scales, np.floor(scales)) and np.all(scales[:2] == 1)
    if np.all(scales == 1) or (is_nearest and repeats):
        return [node]
    nodes = []
    for axis in map(int, np.flatnonzero(scales != 1)):
        result = f"{node.output[0]}_axis{axis}"
        places = np.minimum(np.arange(new[axis], dtype=np.float32) / scales[axis], old[axis] - 1)
        if is_nearest:
            places = np.ceil(places) if scales[axis] < 1 else np.floor(places)
            nodes.append(_constant(f"{result}_places", places.astype(np.int64)))
            nodes.append(helper.make_node("Gather", [source, f"{result}_places"], [result], axis=axis))
        else:
            shares = np.maximum(0, 1 - np.abs(np.arange(old[axis])[:, None] - places))
            nodes += _product(source, result, shares.astype(values[node.input[0]].dtype), axis, len(old))
        source = result
    nodes[-1].output[0] = node.output[0]
    return nodes


def _product(source: str, result: str, matrix: Any, axis: int, rank: int) -> list[NodeProto]:
    """Nodes that multiply `source` with `matrix` along `axis`."""
    shares, turned, product = (f"{result}_{step}" for step in ("shares", "turned", "product"))
    if axis == rank - 1:
        return [_constant(shares, matrix), helper.make_node("MatMul", [source, shares], [result])]
    swap = list(range(rank))
    swap[axis], swap[-1] = swap[-1], axis
    return [
        _constant(shares, matrix),
        helper.make_node("Transpose", [source], [turned], perm=swap),
        helper.make_node("MatMul", [turned, shares], [product]),
        helper.make_node("Transpose", [product], [result], perm=swap),
    ]


def _constant(name: str, value: Any) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
