"""Ensembles of decision trees. All trees take each step down together, as gathers from tables."""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from ..value import Call, Refused, Value
from .table import rule

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
COMPARISONS = (operator.le, operator.lt, operator.ge, operator.gt, Value.equals, lambda a, b: ~a.equals(b))
MAX_DEPTH = 256


@dataclass
class Forest:
    """Arrays with an element for each node. Both branches of a leaf lead to itself."""

    roots: Any
    features: Any
    modes: Any
    splits: Any
    nan_is_true: Any
    if_true: Any
    if_false: Any
    weights: Any
    """What each node adds to each target."""
    members: Any = None
    """Each node's set for the mode MEMBER, filled up with NaNs."""

    def depth(self) -> int:
        nodes = np.unique(self.roots)
        for depth in range(MAX_DEPTH + 1):
            nodes = nodes[(self.if_true[nodes] != nodes) | (self.if_false[nodes] != nodes)]
            if not len(nodes):
                return depth
            nodes = np.union1d(self.if_true[nodes], self.if_false[nodes])
        raise Refused(f"a tree has a circle, or more than {MAX_DEPTH} levels")

    def step(self, x: Value, nodes: Value) -> Value:
        """The nodes that follow `nodes`, which has a row for each sample and a column for each tree."""

        def of_nodes(table: Any, dtype: Any = np.int64) -> Value:
            return x.graph.constant(table, dtype).take(nodes)

        row_starts = np.arange(x.dim(0)).reshape(-1, 1) * x.dim(1)
        feature = x.reshape([-1]).take(of_nodes(self.features) + row_starts)
        holds = (of_nodes(self.nan_is_true) > 0) & feature.op("IsNaN")
        for mode in np.unique(self.modes):
            if MODES[mode] == "MEMBER":
                matches = feature.reshape([*nodes.dims, 1]).equals(of_nodes(self.members, x.dtype))
                test = matches.reduce("Max", [2], keep=False)
            else:
                test = COMPARISONS[mode](feature, of_nodes(self.splits, x.dtype))
            holds |= test if np.ptp(self.modes) == 0 else test & of_nodes(self.modes).equals(mode)
        return holds.where(of_nodes(self.if_true), of_nodes(self.if_false))

    def scores(self, x: Value, aggregate: str) -> Value:
        if aggregate not in ("SUM", "AVERAGE"):
            raise Refused(f"it aggregates by {aggregate}, and only SUM and AVERAGE are supported")
        if not x.is_float:
            raise Refused("its features are integers; cast them to floats first")
        x = x.reshape([-1, x.dim(-1)])
        if not 0 <= self.features.min() <= self.features.max() < x.dim(1):
            raise Refused(f"it names a feature outside the {x.dim(1)} that it is given")
        nodes = x.graph.constant(np.tile(self.roots, (x.dim(0), 1)), np.int64)
        for _ in range(self.depth()):
            nodes = self.step(x, nodes)
        total = x.graph.constant(self.weights, x.dtype).take(nodes).reduce("Sum", [1], keep=False)
        return total / len(self.roots) if aggregate == "AVERAGE" else total


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise Refused(f"its lists of nodes and leaves do not fit together ({error!r}); export it again") from None


def _array(call: Call, name: str, default: Any = ()) -> Any:
    found = call.get(f"{name}_as_tensor") or call.get(name, default)
    return numpy_helper.to_array(found) if isinstance(found, TensorProto) else np.array(found)


def _transformed(scores: Value, transform: str) -> Value:
    if transform not in ("NONE", "SOFTMAX", "LOGISTIC"):
        raise Refused(f"the post_transform {transform} is not supported")
    if transform == "NONE":
        return scores
    if scores.dim(1) == 1:
        raise Refused(f"with one target, onnxruntime leaves out {transform}; apply it in a node of its own")
    return scores.op("Sigmoid") if transform == "LOGISTIC" else scores.op("Softmax", axis=1)


@rule("ai.onnx.ml.TreeEnsemble")
@_refusing_damage()
def ensemble(call: Call) -> Value:
    if call.get("post_transform"):
        raise Refused("ONNX and onnxruntime number its post_transform differently; apply it in a node of its own")
    modes, targets = _array(call, "nodes_modes"), _array(call, "leaf_targetids")
    count, leaves = len(modes), np.arange(len(targets))

    def with_leaves(name: str) -> Any:
        return np.pad(_array(call, f"nodes_{name}", [0] * count), (0, len(leaves)), "edge")

    def branch(side: str) -> Any:
        places = _array(call, f"nodes_{side}nodeids") + count * _array(call, f"nodes_{side}leafs")
        return np.concatenate([places, count + leaves])

    weights = np.zeros([count + len(leaves), call.get("n_targets")])
    weights[count + leaves, targets] = _array(call, "leaf_weights")
    listed = _array(call, "membership_values")
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    members = np.full([len(weights), max(map(len, sets))], np.nan)
    for node, own in zip(np.flatnonzero(modes == MODES.index("MEMBER")), sets, strict=False):
        members[node, : len(own)] = own
    tests = map(with_leaves, ("featureids", "modes", "splits", "missing_value_tracks_true"))
    features, modes, splits, nan_is_true = tests
    roots = _array(call, "tree_roots")
    forest = Forest(
        roots, features, modes, splits, nan_is_true, branch("true"), branch("false"), weights, members
    )
    return forest.scores(call[0], AGGREGATES[call.get("aggregate_function", 1)])


@rule("ai.onnx.ml.TreeEnsembleRegressor")
@_refusing_damage()
def regressor(call: Call) -> Value:
    trees = call.get("nodes_treeids")
    place = {node: at for at, node in enumerate(zip(trees, call.get("nodes_nodeids"), strict=True))}
    names = [name.decode().removeprefix("BRANCH_") for name in call.get("nodes_modes")]
    is_leaf = np.array(names) == "LEAF"
    usual = next((name for name in names if name != "LEAF"), "LEQ")

    def branch(side: str) -> Any:
        nodes = enumerate(zip(trees, call.get(f"nodes_{side}nodeids"), strict=True))
        return np.array([at if is_leaf[at] else place[node] for at, node in nodes])

    weights = np.zeros([len(trees), call.get("n_targets")])
    leaves = [place[node] for node in zip(call.get("target_treeids"), call.get("target_nodeids"), strict=True)]
    np.add.at(weights, (leaves, call.get("target_ids")), _array(call, "target_weights"))
    forest = Forest(
        roots=np.unique(trees, return_index=True)[1],
        features=np.where(is_leaf, 0, call.get("nodes_featureids")),
        modes=np.array([MODES.index(usual if name == "LEAF" else name) for name in names]),
        splits=_array(call, "nodes_values"),
        nan_is_true=_array(call, "nodes_missing_value_tracks_true", [0] * len(trees)),
        if_true=branch("true"),
        if_false=branch("false"),
        weights=weights,
    )
    scores = forest.scores(call[0], call.get("aggregate_function", "SUM")) + _array(call, "base_values", 0)
    return _transformed(scores, call.get("post_transform", "NONE")).cast(np.float32)
