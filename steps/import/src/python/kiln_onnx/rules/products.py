"""Matrix products."""

import math

import numpy as np

from ..value import Call, Value
from .table import rule


@rule("MatMul")
def matmul(call: Call) -> Value:
    a, b, graph = call[0], call[1], call.graph
    if a.rank == 1:
        return graph.op("Squeeze", a.reshape([1, a.size]) @ b, [-2] if b.rank > 1 else [-1])
    if b.rank == 1:
        return graph.op("Squeeze", a @ b.reshape([b.size, 1]), [-1])
    if not (a.is_static and b.is_static) or a.dim(-1) != b.dim(-2):
        return graph.primitive("MatMul", a, b)
    batch = list(np.broadcast_shapes(tuple(a.dims[:-2]), tuple(b.dims[:-2])))
    dims = [*batch, a.dim(-2), b.dim(-1)]
    if a.size == 0 or b.size == 0:
        return graph.full(dims, 0, a.dtype)
    if math.prod(b.dims[:-2]) == 1:
        a, b = a.reshape([-1, a.dim(-1)]), b.reshape(b.dims[-2:])
    else:
        a, b = (x.expand(batch + x.dims[-2:]).reshape([-1, *x.dims[-2:]]) for x in (a, b))
    return graph.primitive("MatMul", a.widened(), b.widened()).cast(a.dtype).reshape(dims)


@rule("Gemm")
def gemm(call: Call) -> Value:
    a = call[0]
    if call.get("transA") and a.rank > 1:
        a = a.transpose([*range(a.rank - 2), -1, -2])
    b = call[1].transpose([1, 0]) if call.get("transB") else call[1]

    def scaled(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        return x * factor if x.is_float or factor.is_integer() else x.cast(np.float64) * factor

    result, addend = scaled(a.widened() @ b.widened(), call.get("alpha", 1.0)), call.optional(2)
    if addend is not None and call.get("beta", 1.0) != 0:
        addend = scaled(addend.widened(), call.get("beta", 1.0))
        wider = result.dtype if result.is_float else addend.dtype
        result = result.cast(wider) + addend.cast(wider)
    return result.cast(a.dtype)


@rule("Det")
def determinant(call: Call) -> Value:
    """Gaussian elimination. Each step takes out the row with the largest first element."""
    x, graph, size = call[0].widened(), call.graph, call[0].dim(-1)
    rows = x.reshape([math.prod(x.dims[:-2]), size, size])
    product = graph.full([rows.dim(0), 1, 1], 1, x.dtype)
    for left in range(size, 0, -1):
        chosen = rows.slice(2, 0, 1).op("Abs").op("ArgMax", axis=1)
        is_chosen = chosen.equals(graph.iota(left).along(1, 3))
        top = is_chosen.where(rows, 0).reduce("Sum", [1])
        pivot = top.slice(2, 0, 1)
        product *= chosen.equals(0).where(pivot, -pivot)
        if left > 1:
            rest = is_chosen.where(rows.slice(1, 0, 1), rows).slice(1, 1, left)
            rows = (rest - rest.slice(2, 0, 1) / pivot.equals(0).where(1, pivot) * top).slice(2, 1, left)
    return product.reshape(x.dims[:-2]).cast(call[0].dtype)


Term = tuple[Value, list[str]]


@rule("Einsum")
def einsum(call: Call) -> Value:
    left, arrow, right = call.get("equation").replace(" ", "").partition("->")
    terms = []
    for x, text in zip(call.inputs, left.split(","), strict=True):
        terms.append(_diagonal(x, _labels(text, x.rank - len(text.replace("...", "")))))
    unnamed = max(sum(label.startswith(".") for label in labels) for _, labels in terms)
    single = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    wanted = _labels(right if arrow else "..." + "".join(single), unnamed)
    while len(terms) > 1:
        needed = set(wanted).union(*(labels for _, labels in terms[2:]))
        terms[:2] = [_contract(terms[0], terms[1], needed)]
    x, labels = _sum_unless(terms[0], set(wanted))
    return x.transpose([labels.index(label) for label in wanted])


def _labels(text: str, unnamed: int) -> list[str]:
    """One label for each axis. Those of an ellipsis count from its end, as they broadcast."""
    head, dots, tail = text.partition("...")
    return [*head, *(f".{place}" for place in range(unnamed, 0, -1) if dots), *tail]


def _diagonal(x: Value, labels: list[str]) -> Term:
    distinct = list(dict.fromkeys(labels))
    if len(distinct) == len(labels):
        return x, labels
    places = np.arange(x.size).reshape(x.dims)
    picked = np.einsum(places, [distinct.index(label) for label in labels], range(len(distinct)))
    return x.reshape([-1]).take(picked), distinct


def _sum_unless(term: Term, needed: set[str]) -> Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.reduce("Sum", axes, keep=False), [label for label in labels if label in needed]


def _contract(first: Term, second: Term, needed: set[str]) -> Term:
    a, b = _sum_unless(first, needed | set(second[1])), _sum_unless(second, needed | set(first[1]))
    lengths: dict[str, int] = {}
    for x, labels in (a, b):
        lengths |= {k: n for k, n in zip(labels, x.dims, strict=True) if lengths.get(k, 1) == 1}
    batch = [label for label in a[1] if label in b[1] and label in needed]
    inner = [label for label in a[1] if label in b[1] and label not in needed]
    rows, columns = ([k for k in own[1] if k not in batch + inner] for own in (a, b))

    def arranged(term: Term, *groups: list[str]) -> Value:
        order = [label for group in groups for label in group]
        x = term[0].transpose([term[1].index(k) for k in order]).expand([lengths[k] for k in order])
        return x.reshape([math.prod(lengths[label] for label in group) for group in groups])

    product = arranged(a, batch, rows, inner) @ arranged(b, batch, inner, columns)
    return product.reshape([lengths[k] for k in batch + rows + columns]), batch + rows + columns
