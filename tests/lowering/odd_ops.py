"""Holds the import's rewritten graphs against onnxruntime, where ONNX's node tests have too little variety.

Both the original and the rewritten graph run in onnxruntime, so a case takes milliseconds. That the
primitives become the right C is for the node tests to show.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
from kiln_onnx.prepare import prepare

RANDOM = np.random.default_rng(0)
Case = tuple[str, dict[str, Any], dict[str, Any]]
"""Nodes that give `y`, the values of the inputs, and those of the constants."""


def normal(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, np.float32)


def resizes() -> Iterator[Case]:
    ways = ("half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric", "pytorch_half_pixel")
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    for way, rounding, (length, count) in itertools.product(
        ways, roundings, ((20, 6), (14, 9), (26, 22), (6, 39))
    ):
        op = f'Resize<mode="nearest", nearest_mode="{rounding}", coordinate_transformation_mode="{way}">'
        yield f"y = {op}(x, , , sizes)", {"x": normal(1, 1, 1, length)}, {"sizes": np.int64([1, 1, 1, count])}


def pools() -> Iterator[Case]:
    ops = ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<")
    for op, (size, stride) in itertools.product(ops, ((2, 2), (3, 3), (1, 4))):
        window = f'kernel_shape=[{size},{size}], strides=[{stride},{stride}], ceil_mode=1, auto_pad="VALID"'
        yield f"y = {op}{window}>(x)", {"x": normal(1, 2, 5, 7)}, {}


def sorts() -> Iterator[Case]:
    for largest, (shape, axis) in itertools.product(
        (0, 1), (((2, 9, 3), 1), ((2, 2100), -1), ((1500, 2), 0))
    ):
        x = normal(*shape).round(1)
        x.flat[::5], x.flat[1::7] = np.nan, -np.inf
        yield (
            f"v, y = TopK<axis={axis}, largest={largest}>(x, k)",
            {"x": x},
            {"k": np.int64([shape[axis] - 1])},
        )
    for how, count, is_fixed in itertools.product(("add", "mul", "max", "min"), (7, 700), (False, True)):
        rows = {"rows": RANDOM.integers(-count, count, (count, 1))}
        inputs = {"x": normal(count, 9), "new": normal(count, 9)}
        nodes = f'y = ScatterND<reduction="{how}">(x, rows, new)'
        yield (nodes, inputs, rows) if is_fixed else (nodes, inputs | rows, {})
    for size in (4, 40):
        window = "<kernel_shape=[2,2], strides=[2,2]>"
        yield f"p, i = MaxPool{window}(x)  y = MaxUnpool{window}(p, i)", {"x": normal(2, 2, size, size)}, {}


def gates() -> Iterator[Case]:
    for op, count, written in (
        ("LSTM", 4, '["HardSigmoid", "Tanh", "Tanh"]'),
        (
            "LSTM",
            4,
            '["HardSigmoid", "Tanh", "LeakyRelu"], activation_alpha=[0.3, 0.1], activation_beta=[0.4]',
        ),
        ("GRU", 3, '["HardSigmoid", "ScaledTanh"], activation_alpha=[0.3, 0.7], activation_beta=[0.4, 1.5]'),
        ("GRU", 3, '["Sigmoid", "Elu"], activation_alpha=[0.6]'),
        ("RNN", 1, '["Affine"], activation_alpha=[0.5], activation_beta=[0.1]'),
    ):
        weights = {"w": normal(1, 2 * count, 3), "r": normal(1, 2 * count, 2)}
        yield f"y = {op}<hidden_size=2, activations={written}>(x, w, r)", {"x": normal(4, 1, 3)}, weights


def regions() -> Iterator[Case]:
    boxes = np.float32([[0, 0, 9, 7], [2.5, 1.2, 3, 3.3], [-30, -9, 50, 8], [5, 5, 2, 2], [30, 30, 40, 40]])
    for (mode, ratio), way in itertools.product(
        (("avg", 0), ("avg", 2), ("max", 3)), ("half_pixel", "output_half_pixel")
    ):
        keys = f'mode="{mode}", sampling_ratio={ratio}, coordinate_transformation_mode="{way}", spatial_scale=0.8'
        inputs = {"x": normal(2, 3, 7, 9), "boxes": boxes, "images": np.int64([0, 1, 1, 0, 1])}
        yield f"y = RoiAlign<{keys}, output_height=3, output_width=2>(x, boxes, images)", inputs, {}
    sizes = {"image": np.int64([6, 7]), "block": np.int64([2, 3])}
    yield (
        "y = Col2Im<strides=[2,1], pads=[1,0,1,0], dilations=[1,2]>(x, image, block)",
        {"x": normal(2, 12, 12)},
        sizes,
    )


def signals() -> Iterator[Case]:
    for onesided, parts in ((1, 1), (0, 1), (0, 2)):
        constants = {"step": np.array(5), "length": np.array(12), "window": normal(12)}
        yield f"y = STFT<onesided={onesided}>(x, step, , length)", {"x": normal(1, 40, parts)}, constants
        yield f"y = DFT<onesided={onesided}, axis=1>(x, length)", {"x": normal(2, 9, 3, parts)}, constants
    yield "y = STFT(x, step, window, length)", {"x": normal(2, 40, 1)}, constants
    yield "y = DFT<inverse=1>(x)", {"x": normal(2, 7, 2)}, {}


def loops() -> Iterator[Case]:
    body = """turn (int64 i, bool going, float[3] v) => (bool again, float[3] w) {
        w = Add(v, v)  top = ReduceMax<keepdims=0>(w)  again = Less(top, limit) }"""
    for start in (0.001, 1, 30):
        constants = {"most": np.array(10), "yes": np.array(True), "limit": np.array(20, np.float32)}
        yield f"y = Loop(most, yes, x) <body = {body}>", {"x": np.float32([start, 0, -1])}, constants


def forests() -> Iterator[Case]:
    """Three small trees, on features that are often NaN or equal to a threshold."""
    x = RANDOM.choice(np.float32([-1, 0, 0.5, 1, 2, np.nan]), (60, 4))
    tests = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")

    def drawn(choices: Any, count: int) -> str:
        return json.dumps(RANDOM.choice(choices, count).tolist())

    for targets, aggregate, transform in ((1, "SUM", "NONE"), (3, "AVERAGE", "SOFTMAX"), (2, "SUM", "LOGISTIC")):
        modes = [f"BRANCH_{RANDOM.choice(tests)}" if node in (0, 2) else "LEAF" for node in [*range(5)] * 3]
        # Every target gets a score, since onnxruntime drops the base value of one that has none.
        regressor = f"""n_targets={targets}, aggregate_function="{aggregate}", post_transform="{transform}",
            nodes_treeids={[4] * 5 + [7] * 5 + [9] * 5}, nodes_nodeids={[*range(5)] * 3},
            nodes_modes={json.dumps(modes)}, nodes_featureids={drawn(4, 15)}, nodes_values={drawn([0, 0.5, 1], 15)},
            nodes_truenodeids={[1, 0, 4, 0, 0] * 3}, nodes_falsenodeids={[2, 0, 3, 0, 0] * 3},
            nodes_missing_value_tracks_true={drawn(2, 15)}, base_values={drawn([0.5, -2.0], targets)},
            target_treeids={[4] * 3 + [7] * 3 + [9] * 3}, target_nodeids={[1, 3, 4] * 3},
            target_ids={[leaf // 3 % targets for leaf in range(9)]}, target_weights={normal(9).tolist()}"""
        yield f"y = ai.onnx.ml.TreeEnsembleRegressor<{regressor}>(x)", {"x": x}, {}
        ensemble = f"""n_targets={targets}, aggregate_function={int(aggregate == "SUM")},
            tree_roots=[0, 2, 4], nodes_modes=uint8[6] {{0, 1, 2, 3, 5, 6}}, nodes_featureids={drawn(4, 6)},
            nodes_splits=float[6] {{0, 1, 0.5, 0, 1, 0}}, membership_values=float[3] {{2, 0.5, nan}},
            nodes_trueleafs={[1, 1] * 3}, nodes_truenodeids=[0, 1, 3, 4, 6, 7],
            nodes_falseleafs={[0, 1] * 3}, nodes_falsenodeids=[1, 2, 3, 5, 5, 8],
            nodes_missing_value_tracks_true={drawn(2, 6)},
            leaf_targetids={drawn(targets, 9)}, leaf_weights=float[9] {{{str(normal(9).tolist())[1:-1]}}}"""
        yield f"y = ai.onnx.ml.TreeEnsemble<{ensemble}>(x)", {"x": x}, {}


def model_of(case: Case) -> onnx.ModelProto:
    nodes, inputs, constants = case
    opsets = f'"": 19, "ai.onnx.ml": {3 if "Regressor" in nodes else 5}'
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: [{opsets}]> g () => (y) {{ {nodes} }}')
    for name, array in inputs.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in constants.items()
    )
    return model


def run(model: onnx.ModelProto, inputs: dict[str, Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def main() -> None:
    failures, count = [], 0
    for family in (resizes, pools, sorts, gates, regions, signals, loops, forests):
        for case in family():
            rewritten = prepare(model_of(case), {}, True, "", for_c=True)
            is_left = any(", as " in node.name for node in rewritten.graph.node)
            for node in rewritten.graph.node:
                node.name = ""  # onnxruntime wants no name twice.
            got, expected = run(rewritten, case[1]), run(model_of(case), case[1])
            if is_left or got.shape != expected.shape or not np.allclose(got, expected, 1e-4, 1e-4):
                failures.append(f"{case[0]} on {[x.shape for x in case[1].values()]}")
            count += 1
    print(count, "cases")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
