"""Pack and Unpack: groups of small codes as runs of bits, the lowest first."""

import numpy as np

from ..value import Call, Value, dtype_of
from .table import rule


def _grouping(call: Call) -> tuple[int, int, int]:
    """The radix of the codes, how many make a group, and the bits of a group."""
    radix, size = (
        (1 << call.get("bits"), 1) if call.get("bits") else (call.get("radix"), call.get("group_size"))
    )
    return radix, size, (radix**size - 1).bit_length()


def _digits(rows: Value, radix: int, count: int) -> Value:
    """Each number of each row as `count` digits."""
    shifted = rows.reshape([*rows.dims, 1]) / [radix**power for power in range(count)]
    return shifted.op("Mod", radix, fmod=1).reshape([rows.dim(0), -1])


def _numbers(rows: Value, radix: int, count: int) -> Value:
    """Each `count` digits of each row as a number. Missing digits are 0."""
    groups = rows.pad([0, 0], [0, -rows.dim(1) % count]).reshape([rows.dim(0), -1, count])
    return (groups * [radix**power for power in range(count)]).reduce("Sum", [2], keep=False)


@rule("Pack", "Unpack")
def packing(call: Call) -> Value:
    x, (radix, size, width), packs = call[0], _grouping(call), call.op == "Pack"
    axis, dtype = x.axis(call.get("axis", -1)), dtype_of(call.get("output_type", 2))
    word = 8 * (dtype if packs else x.dtype).itemsize
    if packs:
        length = -(-x.dim(axis) // size * width // word)
    else:
        length = call.declared_dims()[axis] if call[1].const is None else call[1].ints()[0]
    others = [other for other in range(x.rank) if other != axis]
    dims = [*map(x.dim, others), length]
    if 0 in dims:
        return call.graph.full([*x.dims[:axis], length, *x.dims[axis + 1 :]], 0, dtype)
    rows = x.cast(np.int64).transpose([*others, axis]).reshape([-1, x.dim(axis)])
    if packs:
        rows = _numbers(_digits(_numbers(rows, radix, size), 2, width), 2, word)
    else:
        rows = _digits(_numbers(_digits(rows, 2, word), 2, width), radix, size).slice(1, 0, length)
    return rows.reshape(dims).transpose(np.argsort([*others, axis]).tolist()).cast(dtype)
