"""Shapes that a model does not declare, but that follow from those which it does."""

from onnx import GraphProto, TypeProto

from .value import shape_of

ELEMENTWISE = frozenset(
    "Abs Add Cast Cos Div Erf Exp Identity Log Mul Neg Pow Reciprocal Relu Sigmoid Sin Sqrt Sub Tanh".split()  # noqa: SIM905
)


def implied_dims(body: GraphProto, declared: dict[str, TypeProto]) -> dict[str, list[int]]:
    """The shape of each value from which elementwise operators lead to one with a fixed shape.

    An operator counts only if all of its operands but scalars come from the same value, so that
    nothing can have been broadcast.
    """
    shapes = {name: shape_of(kind) for name, kind in declared.items()}
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in body.initializer}
    sources: dict[str, str] = {}
    found = {}
    for node in body.node:
        operands = (
            node.input[:1]
            if node.op_type == "CastLike"
            else node.input
            if node.op_type in ELEMENTWISE
            else []
        )
        origins = {sources.get(name, name) for name in operands if shapes.get(name) != ()}
        if len(origins) == 1:
            sources[node.output[0]] = source = origins.pop()
            if (shape := shapes.get(node.output[0])) is not None and None not in shape:
                found[source] = [length or 0 for length in shape]
    return found
