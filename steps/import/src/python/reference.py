"""Runs an ONNX model in onnxruntime: reference SETTINGS MODEL FOLDER PROBLEM.

It writes FOLDER/input_N.npy and FOLDER/output_N.npy, or the reason why not to PROBLEM.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime


def index_limits(graph: onnx.GraphProto) -> dict[str, int]:
    """For each value that picks rows of a table, as token ids do, the number of rows."""
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    limits: dict[str, int] = {}
    for node in graph.node:
        if node.op_type == "Gather" and node.input[0] in tables:
            axis = next((item.i for item in node.attribute if item.name == "axis"), 0)
            rows = tables[node.input[0]][axis]
            limits[node.input[1]] = min(rows, limits.get(node.input[1], rows))
    return limits


def seeded(graph: onnx.GraphProto, shapes: dict[str, list[int]], seed: int) -> list[Any]:
    """Normal floats; any valid row for an index; 0 or 1 for other integers, which may be masks."""
    random, limits, values = np.random.default_rng(seed), index_limits(graph), []
    constants = {tensor.name for tensor in graph.initializer}
    for declared in (value for value in graph.input if value.name not in constants):
        tensor = declared.type.tensor_type
        shape = shapes.get(declared.name, [axis.dim_value for axis in tensor.shape.dim])
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind in "biu":
            limit = 128 if dtype.kind != "b" and dtype.itemsize == 1 else 2
            values.append(random.integers(0, limits.get(declared.name, limit), shape).astype(dtype))
        else:
            values.append(random.standard_normal(shape).astype(dtype))
    return values


def evaluate(model: str, inputs: list[Any]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Fused kernels approximate, and differ from one processor to the next.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [declared.name for declared in session.get_inputs()]
    return list(session.run(None, dict(zip(names, inputs, strict=True))))


def main(settings_file: str, model: str, folder: str, problem: str) -> None:
    settings = json.loads(Path(settings_file).read_text())
    try:
        inputs = [np.load(name) for name in settings["inputs"]]
        graph = onnx.load(model, load_external_data=False).graph
        inputs = inputs or seeded(graph, settings["shapes"], settings["seed"])
        outputs = evaluate(model, inputs)
    except Exception as error:  # noqa: BLE001 (onnxruntime's errors have no base class of their own)
        advice = "give `check` its `inputs` and `expected` values"
        Path(problem).write_text(f"onnxruntime cannot run it: {str(error).strip()}\n{advice}")
        return
    Path(folder).mkdir()
    for side, values in (("input", inputs), ("output", outputs)):
        for number, value in enumerate(values):
            np.save(Path(folder, f"{side}_{number}.npy"), np.asarray(value, order="C"))


if __name__ == "__main__":
    main(*sys.argv[1:])
