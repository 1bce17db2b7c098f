"""Makes an ONNX model say outright what ONNX takes for granted, for tools that would guess otherwise.

It runs in every Python environment that reads ONNX, so it needs only onnx 1.14 or later.
"""

import heapq
from collections.abc import Iterator

import onnx
import onnx.version_converter
from onnx import GraphProto, ModelProto, NodeProto, helper

UNKNOWN_LENGTHS = frozenset({"?", "-1", "None", "unk"})
"""What exporters write for a length that they do not know. Two of them need not be equal."""

RESIZE_HAS_MODES = 11
"""The first opset whose Resize says how it maps and rounds coordinates."""

SOFTMAX_HAS_ONE_AXIS = 13
"""Before this opset, Softmax, LogSoftmax and Hardmax work on all axes from `axis` on, as one."""


class CannotRaise(Exception):
    """The message is for the user."""


def opset_of(model: ModelProto) -> int | None:
    """The version of the standard operators, if the model uses any."""
    return max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=None)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def normalise(graph: GraphProto) -> None:
    """Puts the nodes in the order of their use, and takes the names from unknown lengths."""
    for value in (*graph.input, *graph.value_info, *graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in UNKNOWN_LENGTHS or axis.dim_value < 0:
                axis.ClearField("value")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                normalise(attribute.g)
    _sort_nodes(graph)


def _reads(node: NodeProto) -> Iterator[str]:
    """The names that `node` uses, also inside its branches and bodies."""
    yield from node.input
    for attribute in node.attribute:
        yield from (value.name for value in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)


def _sort_nodes(graph: GraphProto) -> None:
    """Sorted nodes keep their order. Those of a cycle stay as they are, for the reader to refuse."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    awaited = [{makers[name] for name in _reads(node) if name in makers} for node in graph.node]
    readers: list[list[int]] = [[] for _ in awaited]
    for place, others in enumerate(awaited):
        for other in others:
            readers[other].append(place)
    ready, order = [place for place, others in enumerate(awaited) if not others], []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            awaited[reader].remove(order[-1])
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(order) == len(awaited) and order != sorted(order):
        nodes = GraphProto(node=[graph.node[place] for place in order]).node
        del graph.node[:]
        graph.node.extend(nodes)


def raise_opset(model: ModelProto, least: int, old_rounding: str) -> ModelProto:
    """`model` in the opset `least`, of 11 or more.

    An old nearest Resize rounds down as it enlarges and up as it shrinks. No newer one does, so it
    gets `old_rounding` as its `nearest_mode`.
    """
    old = opset_of(model) or least
    if old >= least:
        return model
    try:
        model = onnx.version_converter.convert_version(model, least)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        reason = str(error).rpartition("failed: ")[2]
        raise CannotRaise(f"cannot raise opset {old} to {least}: {reason}") from None
    # The converter leaves Resize as it is, though its defaults have changed.
    stated = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": old_rounding}
    for node in all_nodes(model.graph):
        if node.op_type == "Resize" and old < RESIZE_HAS_MODES:
            kept = [attribute for attribute in node.attribute if attribute.name not in stated]
            del node.attribute[:]
            node.attribute.extend(kept + [helper.make_attribute(*item) for item in stated.items()])
    return model
