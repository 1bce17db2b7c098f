"""Builds the graph that torch-mlir is given, one operator at a time.

An operator is rewritten by its rule, else expanded by the function that ONNX defines it with, else
left for torch-mlir. Types are inferred and constants folded on the way, so that once the inputs'
shapes are fixed, all arithmetic on shapes is gone.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TypeProto, helper, numpy_helper

from .fold import KERNELS, is_plain
from .implied import implied_dims
from .value import Call, Refused, Unknown, Value, shape_of, tensor_type

Rule = Callable[[Call], Value | Sequence[Value | None]]

MAX_NODES = 2_000_000
"""Bounds what unrolled loops can grow to."""

MAX_GROWTH = 1 << 20
"""Folding makes no constant with more elements than this, unless its operands had as many."""

SHAPE_SIZED = 64
"""Constants up to this size may decide shapes, so type inference sees their values."""


class Graph:
    def __init__(self, opsets: dict[str, int], rules: dict[str, Rule], fallback: Rule) -> None:
        self.opsets, self.opset, self.rules, self.fallback = opsets, opsets[""], rules, fallback
        self.nodes: list[NodeProto] = []
        self.values: dict[str, Value] = {}
        self.origin = ""
        """The user's node that is being rewritten. It becomes the location of what is added."""
        self._numbers = itertools.count()

    def schema(self, call: Call) -> Any:
        """ONNX's definition of the operator, if it has one."""
        name = (call.op, self.opsets.get(call.domain, 0), call.domain)
        return onnx.defs.get_schema(*name) if onnx.defs.has(*name) else None

    def value(self, kind: TypeProto, const: Any = None, name: str = "") -> Value:
        while not name or name in self.values:
            name = f"kiln_{next(self._numbers)}"
        self.values[name] = Value(self, name, kind, const)
        return self.values[name]

    def constant(self, data: Any, dtype: Any = None, name: str = "") -> Value:
        with np.errstate(all="ignore"):
            array = np.asarray(data, dtype)
        return self.value(tensor_type(array.dtype, array.shape), array, name)

    def full(self, dims: Sequence[int], fill: Any, dtype: Any) -> Value:
        return self.constant(np.broadcast_to(np.asarray(fill, dtype), tuple(dims)))

    def iota(self, length: int, dtype: Any = np.int64) -> Value:
        return self.constant(np.arange(length), dtype)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def op(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        """Applies an operator with one result. Operands that are plain numbers become i64."""
        return self.apply(Call(self, op, self._operands(inputs), attributes))[0]

    def primitive(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        """Like `op`, but without looking for a rule."""
        call = Call(self, op, self._operands(inputs), attributes)
        kinds = self._infer(call)
        return self._fold(call, kinds[0]) or self._append(call, kinds)[0]

    def apply(self, call: Call) -> list[Value]:
        rule = self.rules.get(f"{call.domain}.{call.op}".lstrip("."))
        try:
            results: Any = (rule or self.fallback)(call)
        except Unknown as unknown:
            call.cause = str(unknown)
            results = self.fallback(call) if rule else self.leave(call)
        return [results] if isinstance(results, Value) else list(results)

    def leave(self, call: Call) -> list[Value]:
        """Adds the call as it is."""
        return self._append(call, self._infer(call))

    def inline(self, body: GraphProto, scope: dict[str, Value], top: bool = False) -> list[Value]:
        """Adds the nodes of `body`, whose inputs are in `scope`, and gives its outputs."""
        scope = dict(scope)
        for tensor in body.initializer:
            scope[tensor.name] = self.constant(numpy_helper.to_array(tensor), name=tensor.name)
        declared = {info.name: info.type for info in [*body.value_info, *body.output]}
        implied = implied_dims(body, declared)
        for number, node in enumerate(body.node):
            if not top:
                self._add(node, scope, declared, implied)
                continue
            self.origin = f"{node.op_type} node {node.name or f'#{number}'}"
            try:
                self._add(node, scope, declared, implied)
            except Refused as refusal:
                raise Refused(f"{self.origin}: {refusal}") from None
        return [_look_up(scope, output.name) for output in body.output]

    def _add(
        self,
        node: NodeProto,
        scope: dict[str, Value],
        types: dict[str, TypeProto],
        implied: dict[str, list[int]],
    ) -> None:
        inputs = [_look_up(scope, name) if name else None for name in node.input]
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        domain = "" if node.domain == "ai.onnx" else node.domain
        declared = [types.get(name) for name in node.output]
        call = Call(self, node.op_type, inputs, attributes, declared, scope, domain)
        if node.output and all(value is None or value.is_static for value in inputs):
            call.implied_dims = implied.get(node.output[0])
        if schema := self.schema(call):
            self._move_attributes(call, schema)
        for name, result in itertools.zip_longest(node.output, self.apply(call)):
            if name and result is not None:
                scope[name] = result

    def _move_attributes(self, call: Call, schema: Any) -> None:
        """Turns attributes into the inputs that they have since become, as `axes` has."""
        for place, formal in enumerate(schema.inputs):
            if formal.name in call.attributes and formal.name not in schema.attributes:
                call.inputs += [None] * (place + 1 - len(call.inputs))
                call.inputs[place] = self.constant(call.attributes.pop(formal.name))
        if unknown := sorted(call.attributes.keys() - schema.attributes.keys()):
            raise Refused(f"{call.op} has no attribute `{unknown[0]}` in opset {self.opset}")

    def _operands(self, inputs: Sequence[Any]) -> list[Any]:
        return [x if isinstance(x, Value | None) else self.constant(x, np.int64) for x in inputs]

    def node(self, call: Call, outputs: Sequence[str]) -> NodeProto:
        inputs = [value.name if value else "" for value in call.inputs]
        # lowering/census.rs reads the cause back from the location.
        origin = f"{self.origin}, as {call.cause}" if call.cause else self.origin
        node = helper.make_node(call.op, inputs, outputs, origin, domain=call.domain)
        for name, value in call.attributes.items():
            kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
            if isinstance(value, GraphProto):
                _rename_captured(node.attribute[-1].g, call.scope)
        return node

    def _infer(self, call: Call) -> list[TypeProto]:
        names = [f"result {index}" for index in range(len(call.declared))]
        found: dict[str, TypeProto] = {}
        has_body = any(isinstance(value, GraphProto) for value in call.attributes.values())
        if not has_body and (schema := self.schema(call)):
            given = [value for value in call.inputs if value]
            small = [x for x in given if x.const is not None and x.const.size <= SHAPE_SIZED]
            try:
                found = onnx.shape_inference.infer_node_outputs(
                    schema,
                    self.node(call, names),
                    {value.name: value.type for value in given},
                    {value.name: numpy_helper.from_array(value.const) for value in small},
                    [helper.make_opsetid(*opset) for opset in self.opsets.items()],
                )
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                shapes = ", ".join(str(list(value.shape or ())) for value in given)
                raise Refused(f"{call.op} cannot take inputs of shapes {shapes}: {error}") from None
        return [_merge(found.get(name), call.declared[at]) for at, name in enumerate(names)]

    def _fold(self, call: Call, kind: TypeProto) -> Value | None:
        data = [value.const if value else None for value in call.inputs]
        if call.op not in KERNELS or any(array is None for array in data):
            return None
        result = Value(self, "", kind)
        limit = max(MAX_GROWTH, sum(np.size(array) for array in data))
        if not result.is_static or result.size > limit and call.op != "Expand":
            return None
        if not is_plain(result.dtype) and call.op == "Cast":
            return None
        with np.errstate(all="ignore"):
            return self.constant(KERNELS[call.op](*data, **call.attributes), result.dtype)

    def _append(self, call: Call, kinds: Sequence[TypeProto]) -> list[Value]:
        if len(self.nodes) >= MAX_NODES:
            raise Refused(f"the model grows past {MAX_NODES} operators")
        results = [self.value(kind) for kind in kinds]
        self.nodes.append(self.node(call, [result.name for result in results]))
        return results


def _look_up(scope: dict[str, Value], name: str) -> Value:
    if name not in scope:
        raise Refused(f"`{name}` is used, but nothing before gives it a value")
    return scope[name]


def _merge(inferred: TypeProto | None, declared: TypeProto | None) -> TypeProto:
    """The inferred type, with what it leaves open taken from the declared one."""
    if inferred is None or declared is None:
        return inferred or declared or TypeProto()
    ours, theirs = shape_of(inferred), shape_of(declared)
    if theirs is None or ours is not None and len(ours) != len(theirs):
        return inferred
    pairs = zip(ours or theirs, theirs, strict=True)
    shape = [given if found is None else found for found, given in pairs]
    return helper.make_tensor_type_proto(inferred.tensor_type.elem_type, shape)


def _rename_captured(body: GraphProto, scope: dict[str, Value]) -> None:
    own = {item.name for item in body.input} | {item.name for item in body.initializer}
    own |= {name for node in body.node for name in node.output}
    outer = {name: value for name, value in scope.items() if name not in own}
    for node in body.node:
        node.input[:] = [outer[name].name if name in outer else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_captured(attribute.g, outer)
    for output in body.output:
        output.name = outer[output.name].name if output.name in outer else output.name
