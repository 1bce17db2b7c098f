"""From the user's model to the one that torch-mlir imports."""

from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, TypeProto, helper, numpy_helper
from onnx_meaning import SOFTMAX_HAS_ONE_AXIS, CannotRaise, all_nodes, normalise, opset_of, raise_opset

from .graph import SHAPE_SIZED, Graph
from .rules import RULES, expand_or_leave, leave, rules_for_c
from .rules.reductions import OLD_HARDMAX
from .value import Refused, Value, shape_of

LEAST_OPSET = 18
"""torch-mlir has no patterns for many older operators, and the rules are written for this one."""
SCAN_HAS_NO_BATCH = 9


def prepare(
    model: ModelProto, shapes: dict[str, list[int]], rewrite: bool, folder: str, for_c: bool = False
) -> ModelProto:
    """`model` in a recent opset, with its inputs' `shapes` fixed and every value's type stated.

    External data is read from `folder`. `model` is used up.
    """
    if model.graph.sparse_initializer:
        raise Refused("sparse initializers are not supported; export the model with dense ones")
    normalise(model.graph)
    weights = _detach_weights(model, folder)
    for declared in model.graph.input:
        element = declared.type.tensor_type.elem_type
        if not element and (declared.name in shapes or declared.type.HasField("tensor_type")):
            raise Refused(f"the input `{declared.name}` is not a tensor with an element type")
        if declared.name in shapes:
            declared.type.CopyFrom(helper.make_tensor_type_proto(element, shapes[declared.name]))
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    model = onnx.shape_inference.infer_shapes(_raise_opset(model), data_prop=True)

    opsets = {item.domain: item.version for item in model.opset_import if item.domain != "ai.onnx"}
    rules = rules_for_c() if for_c else RULES if rewrite else {"Constant": RULES["Constant"]}
    graph = Graph(opsets | {"": _opset(model)}, rules, expand_or_leave if rewrite else leave)
    constants = weights.keys() | {tensor.name for tensor in model.graph.initializer}
    inputs = [graph.value(x.type, name=x.name) for x in model.graph.input if x.name not in constants]
    for value in inputs:
        if value.type.HasField("tensor_type") and value.shape is None:
            raise Refused(f"the input `{value.name}` has no rank; give it a shape in `input_shapes`")
    scope = {name: graph.constant(data, name=name) for name, data in weights.items()}
    outputs = graph.inline(model.graph, scope | {x.name: x for x in inputs}, top=True)
    return _assemble(graph, inputs, outputs, model)


def _detach_weights(model: ModelProto, folder: str) -> dict[str, Any]:
    """Makes the large initializers inputs, so that ONNX's tools neither copy them nor meet
    protobuf's limit of 2 GB, and gives their values."""
    weights, graph = {}, model.graph
    declared = {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if np.prod(tensor.dims) > SHAPE_SIZED:
            weights[tensor.name] = numpy_helper.to_array(tensor, folder)
            if tensor.name not in declared:
                info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                graph.input.append(info)
            del graph.initializer[index]
    onnx.load_external_data_for_model(model, folder)
    return weights


def _opset(model: ModelProto) -> int:
    return opset_of(model) or LEAST_OPSET


def _raise_opset(model: ModelProto) -> ModelProto:
    old, newest = _opset(model), onnx.defs.onnx_opset_version()
    if old > newest:
        raise Refused(f"the model has opset {old}; export it with at most {newest}")
    # The converter would drop that axis from the model's own inputs and outputs.
    if old < SCAN_HAS_NO_BATCH and any(node.op_type == "Scan" for node in all_nodes(model.graph)):
        raise Refused(f"its Scan has a batch axis; export it with opset {SCAN_HAS_NO_BATCH} or later")
    try:
        model = raise_opset(model, LEAST_OPSET, old_rounding="before_opset_11")
    except CannotRaise as error:
        raise Refused(str(error)) from None
    # The converter leaves Hardmax as it is, though its meaning has changed.
    for node in all_nodes(model.graph):
        if node.op_type == "Hardmax" and old < SOFTMAX_HAS_ONE_AXIS:
            node.op_type = OLD_HARDMAX
    return model


def _assemble(graph: Graph, inputs: list[Value], outputs: list[Value], old: ModelProto) -> ModelProto:
    model = ModelProto(ir_version=max(old.ir_version, 8))
    model.opset_import.extend(helper.make_opsetid(*opset) for opset in graph.opsets.items())
    body = model.graph
    body.name = "main"
    live, nodes = {value.name for value in outputs}, []
    for node in reversed(graph.nodes):
        if live.intersection(node.output):
            nodes.append(node)
            live.update(node.output)
            for inner in all_nodes(GraphProto(node=[node])):
                live.update(inner.input)
                live.update(x.name for item in inner.attribute for x in item.g.output)
    for value in graph.values.values():
        if value.name in live and value.const is not None:
            _add_constant(body, value)
        elif value.name in live:
            _check_type(value, graph)
            body.value_info.append(helper.make_value_info(value.name, value.type))
    body.node.extend(reversed(nodes))
    body.input.extend(helper.make_value_info(value.name, value.type) for value in inputs)
    body.output.extend(helper.make_value_info(value.name, value.type) for value in outputs)
    return model


def _check_type(value: Value, graph: Graph) -> None:
    """torch-mlir would take a tensor of unknown rank for a scalar."""
    kind: TypeProto = value.type
    if kind.WhichOneof("value") in (None, "tensor_type") and shape_of(kind) is None:
        node = next(node for node in graph.nodes if value.name in node.output)
        raise Refused(f"{node.name}: the rank of its result is known only at run time")


def _add_constant(body: GraphProto, value: Value) -> None:
    """Adds an initializer. One that only repeats itself along some axes is stored once."""
    data = value.const
    once = data[tuple(slice(None) if stride else slice(1) for stride in data.strides)]
    if data.size <= SHAPE_SIZED or once.size == data.size:
        body.initializer.append(numpy_helper.from_array(data, value.name))
        return
    names = [f"{value.name} once", f"{value.name} shape"]
    parts = (once, np.array(data.shape, np.int64))
    body.initializer.extend(map(numpy_helper.from_array, parts, names))
    body.value_info.append(helper.make_value_info(value.name, value.type))
    body.node.append(helper.make_node("Expand", names, [value.name], value.name))
