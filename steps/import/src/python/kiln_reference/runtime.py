"""Running an ONNX model: in onnxruntime or, if that cannot, in ONNX's own evaluator."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from .values import NOISE, NOISY_PAIRS, NoReference

EXACT = frozenset(
    "Abs Ceil Clip Concat DepthToSpace Dropout Expand Flatten Floor Gather GatherElements GatherND "  # noqa: SIM905
    "GlobalMaxPool Hardmax Identity Max MaxPool Min Neg OneHot Pad ReduceMax ReduceMin Relu Reshape "
    "Round Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze Where".split()
)
"""Operators whose results are not rounded."""

ROUNDED_INPUT = {"DynamicQuantizeLinear": 0, "QLinearConv": 6, "QLinearMatMul": 6, "QuantizeLinear": 0}
ROUNDED_INPUT |= {"QGemm": 7, "QLinearAdd": 6, "QLinearConcat": 0, "QLinearMul": 6}
ROUNDED_INPUT |= {f"QLinear{op}": 3 for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")}
"""For operators that round to integers, the input whose noise moves their ties."""

INTEGER_WEIGHTS = {"MatMulInteger": (1, 3), "QGemm": (3, 5), "QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}
"""The places of the weights and of their zero point."""

SIGNALS = {"DFT": (0,), "STFT": (0, 2)}
"""The places of the inputs that hold floats."""

FLOATS = {TensorProto.FLOAT: "float32", TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}


class Runner:
    """A model that is ready to run. Its external data must lie in the working directory."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.names = [declared.name for declared in inputs_of(model)]
        self.session: Any = None
        self.evaluator: Any = None
        self.complaint = ""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        # Fused kernels approximate, and differ from one processor to the next.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
        try:
            if not suits_onnxruntime(model):
                return
            text = with_wide_transforms(with_unsigned_weights(model)).SerializeToString()
            self.session = onnxruntime.InferenceSession(text, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # noqa: BLE001 (onnxruntime's errors have no base class of their own)
            self.complaint = str(error).strip()

    def run(self, inputs: list[Any], insists: bool = True) -> list[Any]:
        """The outputs. If it `insists`, the evaluator also gets inputs that onnxruntime refuses."""
        feed = dict(zip(self.names, inputs, strict=True))
        complaint = self.complaint
        ways = [lambda: self.session.run(None, feed)] if self.session else []
        if insists or not ways:
            ways.append(lambda: self.evaluate(feed))
        for way in ways:
            try:
                return [np.asarray(value) for value in way()]
            except Exception as error:  # noqa: BLE001
                complaint = complaint or str(error).strip()
        raise NoReference(f"onnxruntime cannot run it: {complaint}")

    def evaluate(self, feed: dict[str, Any]) -> Any:
        from onnx.reference import ReferenceEvaluator

        if self.evaluator is None:
            onnx.load_external_data_for_model(self.model, ".")
            self.evaluator = ReferenceEvaluator(self.model)
        with np.errstate(all="ignore"):
            return self.evaluator.run(None, feed)


def suits_onnxruntime(model: ModelProto) -> bool:
    """False if it has no arrays for the model's types, or misses ONNX's own tests of an operator."""
    for node in model.graph.node:
        given = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        is_dilated = any(step > 1 for step in given.get("dilations", []))
        if node.op_type.endswith("Pool") and is_dilated and given.get("auto_pad", b"").startswith(b"SAME"):
            return False
        if node.op_type == "Attention" and given.get("is_causal") and any(node.output[3:]):
            return False
    ends = (*model.graph.input, *model.graph.output)
    return all(x.type.tensor_type.elem_type != TensorProto.BFLOAT16 for x in ends)


def inputs_of(model: ModelProto) -> list[Any]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def element_types(model: ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def with_nodes(model: ModelProto, nodes: list[NodeProto]) -> ModelProto:
    changed = copy.deepcopy(model)
    del changed.graph.node[:]
    changed.graph.node.extend(nodes)
    return changed


def constant(name: str, value: Any) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def with_unsigned_weights(model: ModelProto) -> ModelProto:
    """The same arithmetic without products of u8 and i8, which onnxruntime saturates on AVX2."""
    if not any(node.op_type in INTEGER_WEIGHTS for node in model.graph.node):
        return model
    types = element_types(model)
    nodes = [constant("kiln/128", np.int32(128)), constant("kiln/0", np.int8(0))]
    for number, node in enumerate(map(copy.deepcopy, model.graph.node)):
        places = INTEGER_WEIGHTS.get(node.op_type)
        # ONNX infers no types behind onnxruntime's own operators, but a zero point tells them too.
        is_unsigned = TensorProto.UINT8 in map(types.get, node.input[:3:2])
        if places and is_unsigned and types.get(node.input[places[0]]) == TensorProto.INT8:
            node.input.extend([""] * (places[1] + 1 - len(node.input)))
            for place in places:
                name = f"kiln/unsigned/{number}/{place}"
                nodes += [
                    helper.make_node(
                        "Cast", [node.input[place] or "kiln/0"], [f"{name}/wide"], to=TensorProto.INT32
                    ),
                    helper.make_node("Add", [f"{name}/wide", "kiln/128"], [f"{name}/moved"]),
                    helper.make_node("Cast", [f"{name}/moved"], [name], to=TensorProto.UINT8),
                ]
                node.input[place] = name
        nodes.append(node)
    return with_nodes(model, nodes)


def with_wide_transforms(model: ModelProto) -> ModelProto:
    """Fourier transforms in f64. In f32, onnxruntime's miss the tolerance unless the length is a power of 2."""
    if not any(node.op_type in SIGNALS for node in model.graph.node):
        return model
    types, nodes = element_types(model), []
    for number, node in enumerate(map(copy.deepcopy, model.graph.node)):
        if node.op_type not in SIGNALS or types.get(node.input[0]) != TensorProto.FLOAT:
            nodes.append(node)
            continue
        for place in (n for n in SIGNALS[node.op_type] if any(node.input[n : n + 1])):
            wide = f"kiln/wide/{number}/{place}"
            nodes.append(helper.make_node("Cast", [node.input[place]], [wide], to=TensorProto.DOUBLE))
            node.input[place] = wide
        result, node.output[0] = node.output[0], f"kiln/wide/{number}"
        nodes += [node, helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT)]
    return with_nodes(model, nodes)


def shake(source: str, result: str, element: int, size: float, seed: int) -> list[NodeProto]:
    """Nodes that give each element of `source` a relative error of up to `size`."""
    wide, unit, scale, part, error, total = (f"kiln/noise/{seed}/{step}" for step in range(6))
    return [
        helper.make_node("Cast", [source], [wide], to=TensorProto.FLOAT),
        helper.make_node(
            "RandomUniformLike", [wide], [unit], low=-1.0, high=1.0, seed=float(seed * 7919 % 2**24)
        ),
        constant(scale, np.float32(size)),
        helper.make_node("Mul", [unit, scale], [part]),
        helper.make_node("Exp", [part], [error]),
        helper.make_node("Mul", [wide, error], [total]),
        helper.make_node("Cast", [total], [result], to=element),
    ]


def with_noise(model: ModelProto, types: dict[str, int], sign: int, least: float) -> ModelProto:
    """`model` with noise on each rounded value that depends on its inputs. Shapes get none."""
    constants = {tensor.name for tensor in model.graph.initializer} | {""}
    nodes: list[NodeProto] = []

    def add_noise(source: str, result: str, element: int) -> None:
        nodes.extend(
            shake(source, result, element, sign * max(least, NOISE[FLOATS[element]]), len(nodes) + 1)
        )

    for node in map(copy.deepcopy, model.graph.node):
        has_body = any(item.HasField("g") for item in node.attribute)
        if node.op_type in ("Shape", "Size") or (constants.issuperset(node.input) and not has_body):
            constants.update(node.output)
            nodes.append(node)
            continue
        place = ROUNDED_INPUT.get(node.op_type)
        if place is not None and place < len(node.input) and types.get(node.input[place]) in FLOATS:
            shaken = f"kiln/shaken/{len(nodes)}"
            add_noise(node.input[place], shaken, types[node.input[place]])
            node.input[place] = shaken
        nodes.append(node)
        for place, name in enumerate(list(node.output)):
            widens = node.op_type == "Cast" and types.get(name) == TensorProto.FLOAT
            if types.get(name) in FLOATS and node.op_type not in EXACT and not widens:
                node.output[place] = f"kiln/quiet/{name}"
                add_noise(node.output[place], name, types[name])
    return with_nodes(model, nodes)


def noisy_runs(model: ModelProto, inputs: list[Any], least: float = 0) -> Iterator[list[Any]]:
    """The outputs of runs that round in other ways, with relative errors of `least` or more."""
    types = element_types(model)
    for sign in (1, -1):
        runner = Runner(with_noise(model, types, sign, least))
        for _ in range(NOISY_PAIRS):
            try:
                yield runner.run(inputs)
            except NoReference:
                break  # The noise reached an index or a shape. Without this run, less is allowed.
