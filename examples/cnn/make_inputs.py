"""Writes this example's model and images, all from one seed. It needs onnx, NumPy and Pillow."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

HERE = Path(__file__).parent
WEIGHTS = {"c1": (8, 3, 3, 3), "b1": (8,), "c2": (16, 8, 3, 3), "b2": (16,), "fc": (16, 10)}


def write_model(random: np.random.Generator) -> None:
    """Two convolutions and a linear layer, untrained, for any batch size."""
    node = helper.make_node
    nodes = [
        node("Conv", ["image", "c1", "b1"], ["conv1"], kernel_shape=[3, 3], pads=[1] * 4),
        node("Relu", ["conv1"], ["relu1"]),
        node("Conv", ["relu1", "c2", "b2"], ["conv2"], kernel_shape=[3, 3], strides=[2, 2]),
        node("Relu", ["conv2"], ["relu2"]),
        node("GlobalAveragePool", ["relu2"], ["pooled"]),
        node("Flatten", ["pooled"], ["features"]),
        node("MatMul", ["features", "fc"], ["scores"]),
    ]
    weights = [
        numpy_helper.from_array(random.normal(0, 0.2, shape).astype(np.float32), name)
        for name, shape in WEIGHTS.items()
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 32, 32])
    scores = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "classifier", [image], [scores], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, str(HERE / "classifier.onnx"))


def write_images(random: np.random.Generator) -> None:
    (HERE / "images").mkdir(exist_ok=True)
    for name in ["test", *(f"images/{index}" for index in range(4))]:
        pixels = random.integers(0, 256, (8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(HERE / f"{name}.png")


if __name__ == "__main__":
    generator = np.random.default_rng(1)
    write_model(generator)
    write_images(generator)
