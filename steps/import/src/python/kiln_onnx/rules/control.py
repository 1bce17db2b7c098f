"""Branches, and loops whose number of turns is known, which are unrolled."""

from onnx import GraphProto

from ..value import Call, Unknown, Value
from .table import rule

MAX_TURNS = 1024
UNSAFE = ("Gather", "Scatter", "If", "Loop", "Scan")


@rule("If")
def branch(call: Call) -> list[Value]:
    if call[0].const is not None:
        return call.graph.inline(call.get("then_branch" if call[0].const else "else_branch"), call.scope)
    bodies = [call.get("then_branch"), call.get("else_branch")]
    # Both are computed, so neither may index with values that only the condition makes valid.
    if any(word in str(node.op_type) for body in bodies for node in body.node for word in UNSAFE):
        raise Unknown("its condition depends on the data, and a branch indexes or has control flow")
    pairs = list(zip(*(call.graph.inline(body, call.scope) for body in bodies), strict=True))
    if any(then.dims != otherwise.dims for then, otherwise in pairs):
        raise Unknown("its condition depends on the data, and its branches give different shapes")
    return [call[0].reshape([]).where(*pair) for pair in pairs]


def turn(call: Call, arguments: list[Value]) -> list[Value]:
    body: GraphProto = call.get("body")
    names = (formal.name for formal in body.input)
    return call.graph.inline(body, call.scope | dict(zip(names, arguments, strict=True)))


def _stack(parts: tuple[Value, ...], axis: int) -> Value:
    graph = parts[0].graph
    return graph.concat([graph.op("Unsqueeze", part, [axis]) for part in parts], axis)


@rule("Loop")
def loop(call: Call) -> list[Value]:
    graph, limit, condition = call.graph, call.optional(0), call.optional(1)
    states, going = call.inputs[2:], condition or graph.constant(True)
    turns: list[list[Value]] = []
    if limit and limit.const is None:
        raise Unknown("its trip count depends on the data")
    while limit is None or len(turns) < limit.ints()[0]:
        if condition and going.const is None:
            raise Unknown("its condition depends on the data")
        if condition and not going.ints()[0]:
            break
        if len(turns) == MAX_TURNS:
            raise Unknown(f"it has more than {MAX_TURNS} turns")
        going, *results = turn(call, [graph.constant(len(turns), "int64"), going, *states])
        states = results[: len(states)]
        turns.append(results[len(states) :])
    if not turns and len(call.declared) > len(states):
        raise Unknown("it has scan outputs and no turn")
    return states + [_stack(parts, 0) for parts in zip(*turns, strict=True)]


@rule("Scan")
def scan(call: Call) -> list[Value]:
    count = call.get("num_scan_inputs")
    states, scanned = call.inputs[:-count], call.inputs[-count:]
    axes = call.get("scan_input_axes", [0] * count)
    directions = call.get("scan_input_directions", [0] * count)
    length, turns = scanned[0].dim(axes[0]), []
    if not 0 < length <= MAX_TURNS:
        raise Unknown(f"it has {length} turns, and only 1 to {MAX_TURNS} are unrolled")
    for step in range(length):
        ways = zip(scanned, axes, directions, strict=True)
        results = turn(call, states + [x.take(~step if back else step, a) for x, a, back in ways])
        states = results[: len(states)]
        turns.append(results[len(states) :])
    zeros = [0] * len(turns[0])
    axes, directions = (call.get(f"scan_output_{key}", zeros) for key in ("axes", "directions"))
    outputs = zip(zip(*turns, strict=True), axes, directions, strict=True)
    return states + [_stack(parts[::-1] if back else parts, axis) for parts, axis, back in outputs]
