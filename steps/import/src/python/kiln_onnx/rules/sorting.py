"""TopK and scatters. Small ones compare every pair of elements, and large ones sort."""

import math

import numpy as np

from ..value import Call, Refused, Value
from .indexing import element_offsets, rows_of
from .reductions import extreme
from .table import rule

MAX_PAIRS = 1 << 22
"""Beyond this many pairs, a sort's many small steps are faster than comparing them all."""

COMBINERS = {"add": ("Add", "Sum"), "mul": ("Mul", "Prod"), "max": ("Max", "Max"), "min": ("Min", "Min")}
"""For each reduction of a scatter, the operator for two values and the reduction for many."""

Entry = tuple[Value, Value]
"""Keys, and the places that they have come from."""


def _precedes(first: Entry, second: Entry, descending: bool) -> Value:
    """Whether `first` is sorted before `second`. A NaN is the greatest, and ties keep their order."""
    low, high = (second[0], first[0]) if descending else (first[0], second[0])
    is_less, is_tie = low < high, low.equals(high)
    if low.is_float:
        is_less = is_less | high.op("IsNaN") & ~low.op("IsNaN")
        is_tie = is_tie | high.op("IsNaN") & low.op("IsNaN")
    return is_less | is_tie & (first[1] < second[1])


def _sorted(keys: Value, descending: bool) -> Entry:
    """Each row of a matrix in order, by a bitonic network."""
    graph, (rows, length) = keys.graph, keys.dims
    size = 1 << (length - 1).bit_length()
    last = math.nan if keys.is_float and not descending else extreme(keys.dtype, not descending)
    entry = [keys.pad([0, 0], [0, size - length], last), graph.iota(size, np.int32).expand([rows, size])]
    for run in (2 << power for power in range(size.bit_length() - 1)):
        # Runs are sorted forwards and backwards by turns, so that each two can be merged.
        is_backwards = graph.constant([False, True][: size // run]).along(1, 5)
        for gap in (run >> power for power in range(1, run.bit_length())):
            paired = [x.reshape([-1, is_backwards.size, run // gap // 2, 2, gap]) for x in entry]
            low, high = ([x.slice(3, side, side + 1) for x in paired] for side in (0, 1))
            swaps = _precedes((high[0], high[1]), (low[0], low[1]), descending).op("Xor", is_backwards)
            entry = [
                graph.concat([swaps.where(b, a), swaps.where(a, b)], 3)
                for a, b in zip(low, high, strict=True)
            ]
    ordered, places = (x.reshape([rows, size]).slice(1, 0, length) for x in entry)
    return ordered, places.cast(np.int64)


@rule("TopK")
def top_k(call: Call) -> list[Value]:
    x, graph, descending = call[0], call.graph, bool(call.get("largest", 1))
    axis = x.axis(call.get("axis", -1))
    count = call.declared_dims()[axis] if call[1].const is None else call[1].ints()[0]
    length, before, after = x.dim(axis), x.dims[:axis], x.dims[axis + 1 :]
    if count > length:
        raise Refused(f"it asks for {count} of {length} elements")
    outer, inner = math.prod(before), math.prod(after)
    if x.size * length > MAX_PAIRS:
        rows = x.reshape([outer, length, inner]).transpose([0, 2, 1]).reshape([-1, length])
        places = (
            _sorted(rows, descending)[1]
            .slice(1, 0, count)
            .reshape([outer, inner, count])
            .transpose([0, 2, 1])
        )
    else:
        mine = x.reshape([outer, length, 1, inner]), graph.iota(length).along(1, 4)
        other = x.reshape([outer, 1, length, inner]), graph.iota(length).along(2, 4)
        rank = _precedes(other, mine, descending).cast(np.int64).reduce("Sum", [2])
        places = rank.equals(graph.iota(count).along(2, 4)).where(mine[1], 0).reduce("Max", [1])
    places = places.reshape([*before, count, *after])
    return [x.op("GatherElements", places, axis=axis), places]


@rule("ScatterElements", "ScatterND")
def scatter(call: Call) -> Value:
    x, how = call[0], call.get("reduction", "none")
    if how not in ("none", "mean", *COMBINERS):
        raise Refused(f"its reduction `{how}` is not supported")
    if call.op == "ScatterND":
        table, rows = rows_of(x, call[1], 0)
    else:
        table, rows = x.reshape([-1]), element_offsets(x, call[1], x.axis(call.get("axis", 0)))
    if rows.size == 0:
        return x
    table, updates = table.reshape([table.dim(0), -1]), call[2].reshape([rows.size, -1])
    rows, wide = (
        rows.reshape([-1]),
        np.int64 if not x.is_float else np.float32 if x.dtype.itemsize <= 4 else x.dtype,
    )
    if how != "mean":
        return scatter_rows(table, rows, updates, how).reshape(x.dims)
    total = scatter_rows(table.cast(wide), rows, updates.cast(wide), "add")
    ones = [call.graph.full([length, 1], 1, wide) for length in (table.dim(0), rows.size)]
    count = scatter_rows(ones[0], rows, ones[1], "add")
    # Integers are rounded down.
    return ((total if x.is_float else total - total.op("Mod", count)) / count).cast(x.dtype).reshape(x.dims)


def scatter_rows(table: Value, rows: Value, updates: Value, how: str) -> Value:
    """The matrix `table`, with each row of `updates` combined into the one that `rows` names."""
    graph, count, height = table.graph, rows.size, table.dim(0)
    if rows.const is not None and how == "none":
        source = np.arange(height)
        source[rows.const] = height + np.arange(count)
        return graph.concat([table, updates], 0).take(source)
    if count * (height if how == "none" else table.size) > MAX_PAIRS:
        return _scatter_sorted(table, rows, updates, how)
    hit = rows.reshape([count, 1, 1]).equals(graph.iota(height).reshape([height, 1]))
    if how == "none":
        last = hit.where(graph.iota(count).reshape([count, 1, 1]), -1).reduce("Max", [0], False)
        return (last < 0).where(table, updates.take(last.reshape([-1])))
    spread = hit.where(updates.reshape([count, 1, -1]), {"add": 0, "mul": 1}.get(how, table))
    terms = graph.concat([table.reshape([1, height, -1]), spread], 0)
    return terms.reduce(COMBINERS[how][1], [0], False)


def _scatter_sorted(table: Value, rows: Value, updates: Value, how: str) -> Value:
    """Sorts the updates by their rows and combines each run. A row then looks its run's end up."""
    graph, count = table.graph, rows.size
    if rows.const is None:
        keys, order = (x.reshape([-1]) for x in _sorted(rows.cast(np.int32).reshape([1, -1]), False))
        longest = count
    else:
        keys, order = (
            graph.constant(np.sort(rows.const), np.int32),
            graph.constant(rows.const.argsort(kind="stable")),
        )
        longest = int(np.unique(rows.const, return_counts=True)[1].max())

    def combine(old: Value, new: Value) -> Value:
        return new if how == "none" else old.op(COMBINERS[how][0], new)

    totals = updates.take(order)
    for step in (1 << power for power in range((longest - 1).bit_length() if how != "none" else 0)):
        in_run = keys.pad([step], [-step], -1).equals(keys).reshape([-1, 1])
        totals = in_run.where(combine(totals.pad([step, 0], [-step, 0]), totals), totals)
    wanted = graph.iota(table.dim(0), np.int32)
    end = graph.full(wanted.dims, 0, np.int32)
    for power in reversed(range((count - 1).bit_length())):
        further = (end + (1 << power)).op("Min", count - 1)
        end = (keys.take(further) <= wanted).where(further, end)
    return keys.take(end).equals(wanted).reshape([-1, 1]).where(combine(table, totals.take(end)), table)
