"""Compares the C of an 8-bit model with onnxruntime, one layer at a time.

Whole runs cannot be compared: a tie that rounds the other way changes the next layer's input by a
step, and that grows from layer to layer. So each of onnxruntime's layers reads the C's own integers.
"""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from kiln_reference.runtime import ROUNDED_INPUT, Runner


@dataclass
class Comparison:
    outputs: list[Any]
    """The outputs that onnxruntime makes of the C's last integers."""
    count: int
    """How many integers all layers give."""
    differing: int
    """How many of the layers' integers differ."""
    most_steps: int
    """The largest difference in any layer's integers."""


def values_in_c(mlkiln: str, project: Path, inputs: list[Any], names: list[str]) -> list[Any]:
    """The tensors `names` of the project's target `m`."""
    command = [mlkiln, "run", "m", "--quiet", "--set", f"output_names={names}"]
    for number, array in enumerate(inputs):
        np.save(project / f"x{number}.npy", array)
        command += ["--input", f"x{number}.npy"]
    files = [project / f"y{number}.npy" for number in range(len(names))]
    subprocess.run([*command, *(f"--output={file}" for file in files)], cwd=project, check=True)
    return [np.load(file) for file in files]


def compare(mlkiln: str, project: Path, file: Path, inputs: list[Any]) -> Comparison:
    model = onnx.load(file)
    graph, output_count = model.graph, len(model.graph.output)
    rounding = [node for node in graph.node if node.op_type in ROUNDED_INPUT]
    ours = values_in_c(mlkiln, project, inputs, [node.output[0] for node in rounding])
    for node, array in zip(rounding, ours, strict=True):
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], element, array.shape))
        node.output[0] += "/theirs"
        graph.output.append(onnx.helper.make_tensor_value_info(node.output[0], element, array.shape))
    # The reference of the default check, which avoids the kernels that saturate.
    theirs = Runner(model).run([*inputs, *ours], insists=False)
    pairs = zip(ours, theirs[output_count:], strict=True)
    steps = np.concatenate([np.abs(a.astype(np.int16) - b).ravel() for a, b in pairs])
    return Comparison(theirs[:output_count], steps.size, np.count_nonzero(steps), steps.max())
