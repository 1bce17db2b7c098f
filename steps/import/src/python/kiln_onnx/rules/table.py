"""The table of rules, and what happens to an operator that none applies to."""

from collections.abc import Callable
from typing import Any

from onnx import FunctionProto, GraphProto, NodeProto, TypeProto, helper

from ..graph import Rule
from ..value import Call, Refused, Value

RULES: dict[str, Rule] = {}

WRONG: dict[str, tuple[Callable[[Call], Any], str]] = {}
"""For each operator, when torch-mlir would lower it to wrong values, and the words for that."""


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def leave(call: Call) -> list[Value]:
    """Leaves the call for torch-mlir, unless that is known to go wrong."""
    # torch-mlir goes by the name alone, and would take another domain's Conv for ONNX's.
    if call.graph.schema(call) is None:
        name = f"{call.domain}.{call.op}".lstrip(".")
        raise Refused(f"{name} is not one of ONNX's standard operators")
    if not call.domain and call.op in WRONG:
        applies, case = WRONG[call.op]
        if applies(call):
            raise Refused(f"torch-mlir lowers {call.op} {case} to wrong values")
    return call.graph.leave(call)


def expand_or_leave(call: Call) -> list[Value]:
    """Expands an operator that has no rule by the function that ONNX defines it with."""
    static = all(value is None or value.is_static for value in call.inputs)
    function = _function(call) if static and (call.domain or call.op not in RULES) else None
    if function is None:
        call.cause = call.cause or f"{call.op} is not supported for this backend with these inputs"
        return leave(call)
    schema = call.graph.schema(call)
    given = {item.name: item for item in call.graph.node(call, []).attribute}
    defaults = {n: a.default_value for n, a in schema.attributes.items() if a.default_value.type}
    scope = {name: value for name, value in zip(function.input, call.inputs, strict=False) if value}
    body = GraphProto(node=function.node)
    for node in body.node:
        _bind(node, defaults | given, set(function.input) - scope.keys())
    made = {name for node in body.node for name in node.output}
    outputs = list(zip(function.output, call.declared, strict=False))
    body.output.extend(
        helper.make_value_info(name, kind or TypeProto()) for name, kind in outputs if name in made
    )
    results = iter(call.graph.inline(body, scope))
    found: list[Any] = [next(results) if name in made else None for name, _ in outputs]
    return found


def _function(call: Call) -> FunctionProto | None:
    opset, schema = call.graph.opset, call.graph.schema(call)
    if schema is None:
        return None
    if fixed := [version for version in schema.function_opset_versions if version <= opset]:
        return FunctionProto.FromString(schema.get_function_with_opset_version(max(fixed)))
    versions = [v for v in schema.context_dependent_function_opset_versions if v <= opset]
    if not versions:
        return None
    node = call.graph.node(call, [f"result {index}" for index in range(len(call.declared))])
    kinds = [(value.type if value else TypeProto()).SerializeToString() for value in call.inputs]
    build = schema.get_context_dependent_function_with_opset_version
    function = FunctionProto.FromString(build(max(versions), node.SerializeToString(), kinds))
    return function if function.node else None


def _bind(node: NodeProto, attributes: dict[str, Any], absent: set[str]) -> None:
    """Gives a node of a function the attributes and the missing inputs of one call."""
    node.input[:] = ["" if name in absent else name for name in node.input]
    for item in list(node.attribute):
        if item.HasField("g"):
            for inner in item.g.node:
                _bind(inner, attributes, absent)
        if item.ref_attr_name in attributes:
            name = item.name
            item.CopyFrom(attributes[item.ref_attr_name])
            item.name = name
        elif item.ref_attr_name:
            node.attribute.remove(item)
