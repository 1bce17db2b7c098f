"""model_transform.py, on a copy of the model that it cannot misread.

It leaves top.mlir and top_weights.npz, whatever the model is called and whether it has weights.
"""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from kiln_reference.runtime import inputs_of
from kiln_samples.arrays import Unusable, fill_batch, is_array, read_arrays
from kiln_samples.job import Miss, Settings, answer
from kiln_samples.original import Original
from onnx_meaning import CannotRaise, normalise
from PIL import Image

from . import run_tool
from .opsets import modernise

WEIGHTS = "top_weights.npz"


def prepare(path: str, shapes: dict[str, list[int]], model: onnx.ModelProto) -> None:
    def values_of(names: list[str]) -> dict[str, Any]:
        original = Original(path, shapes, names)
        try:
            values = original.run([np.zeros(port.shape, port.dtype) for port in original.ports])
        except Miss:
            return {}
        return dict(zip(names, values, strict=True))

    normalise(model.graph)
    # With a newer number, onnxruntime would refuse to fold the model's constants.
    model.ir_version = min(model.ir_version, onnx.IR_VERSION)
    try:
        model = modernise(model, values_of)
    except CannotRaise as error:
        raise Miss(f"{error}; export the model with opset 13 or later") from None
    Path(path).unlink()
    Path(path).write_bytes(model.SerializeToString())


def test_input(path: str, original: Original) -> str:
    """The file to give the script, which repeats only an .npz to fill a batch."""
    if is_array(path) and len(original.ports) == 1:
        [value], _ = fill_batch(read_arrays([path], original.ports), original.ports)
        np.savez("fitted.npz", np.atleast_1d(value))
        return "fitted.npz"
    try:
        if is_array(path):
            np.load(path)
        elif not path.endswith(".yuv"):
            Image.open(path).load()
    except Exception as error:  # noqa: BLE001
        raise Unusable(f"cannot be read: {error}") from None
    return path


def name_the_weights() -> None:
    text = Path("top.mlir").read_text()
    [name] = re.findall(r'module\.weight_file = "([^"]*)"', text)
    if Path(name).exists():
        Path(name).rename(WEIGHTS)
    else:
        np.savez(WEIGHTS)
    Path("top.mlir").write_text(text.replace(f'"{name}"', f'"{WEIGHTS}"'))


def transform(settings: Settings) -> None:
    path, arguments = settings["onnx"], sys.argv[1:]
    model = onnx.load(path, load_external_data=False)
    shapes = dict(zip((value.name for value in inputs_of(model)), settings["shapes"], strict=True))
    if settings["test_input"]:
        try:
            arguments.append(f"--test_input={test_input(settings['test_input'], Original(path, shapes, []))}")
        except Unusable as error:
            raise Miss(f"`test_input` {error}") from None
    prepare(path, shapes, model)
    del model
    run_tool("model_transform.py", arguments)
    name_the_weights()


if __name__ == "__main__":
    answer(transform)
