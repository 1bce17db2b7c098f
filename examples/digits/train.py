"""Trains a small classifier of handwritten digits, and writes it with its samples.

Usage: train.py FOLDER
It writes digits.onnx, calibration/, validation/ with labels.txt, and unseen/ with unseen.txt.
The images and their labels are scikit-learn's copy of "Optical Recognition of Handwritten Digits"
(E. Alpaydin, in the UCI Machine Learning Repository). It needs scikit-learn, onnx and Pillow.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

UNEVEN_LAYER = 1
"""The hidden layer whose channels get scales from 1 to 10,000, as folded batch norms can leave them."""


def train(pixels: Any, classes: Any) -> tuple[list[Any], list[Any]]:
    """The weights and biases. The next layer undoes the uneven scales, so only int8 notices them."""
    net = MLPClassifier((48, 32, 32, 24), learning_rate_init=0.01, max_iter=60, tol=0.01, random_state=0)
    net.fit(pixels.reshape(-1, 64) / 255, classes)
    weights, biases = net.coefs_, net.intercepts_
    scales = np.geomspace(1, 1e4, len(biases[UNEVEN_LAYER]))
    weights[UNEVEN_LAYER] *= scales
    biases[UNEVEN_LAYER] *= scales
    weights[UNEVEN_LAYER + 1] /= scales[:, None]
    return weights, biases


def write_model(path: Path, weights: list[Any], biases: list[Any]) -> None:
    nodes = [helper.make_node("Flatten", ["image"], ["pixels"])]
    constants: list[onnx.TensorProto] = []
    for number, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        is_last = number == len(weights) - 1
        names = [f"weight{number}", f"bias{number}"]
        constants += map(numpy_helper.from_array, (weight.astype("f4"), bias.astype("f4")), names)
        result = "scores" if is_last else f"dense{number}"
        nodes.append(helper.make_node("Gemm", [nodes[-1].output[0], *names], [result]))
        if not is_last:
            nodes.append(helper.make_node("Relu", [result], [f"hidden{number}"]))
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 1, 8, 8])
    scores = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "digits", [image], [scores], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)


def write_images(folder: Path, pixels: Any, classes: Any) -> str:
    """Gives the text of their labels file."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number:03}.png")
    return "".join(f"{number:03}.png {digit}\n" for number, digit in enumerate(classes))


def main(folder: Path) -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    pixels, classes = (digits.images[order] * 255 / 16).astype(np.uint8), digits.target[order]
    write_images(folder / "calibration", pixels[:30], classes[:30])
    write_model(folder / "digits.onnx", *train(pixels[:1400], classes[:1400]))
    labels = write_images(folder / "validation", pixels[1400:1500], classes[1400:1500])
    (folder / "labels.txt").write_text(labels)
    (folder / "unseen.txt").write_text(write_images(folder / "unseen", pixels[1500:], classes[1500:]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
