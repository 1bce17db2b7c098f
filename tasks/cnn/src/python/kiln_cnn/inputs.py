"""Samples as the inputs of a transformed model, with the target's own preprocessing."""

from pathlib import Path
from typing import Any

import numpy as np
from kiln_samples.arrays import Port, Unusable, ensure_one_each, fit, is_array, read_arrays
from PIL import Image
from tpu_mlir.python.utils.mlir_parser import MlirParser
from tpu_mlir.python.utils.preprocess import preprocess

TOP = "top.mlir"


class Inputs:
    def __init__(self) -> None:
        self.module = MlirParser(TOP)  # It owns the memory of its ops.
        self.ports = [
            Port(op.name, list(op.shape), np.float32 if "f" in element else np.int64)
            for op, element in zip(self.module.inputs, self.module.get_input_types(), strict=True)
        ]
        self.steps: list[Any] = []

    def preprocessing(self) -> list[Any]:
        """What makes each input of an image."""
        if not self.steps:
            self.steps = [preprocess() for _ in self.ports]
            for steps, op in zip(self.steps, self.module.inputs, strict=True):
                steps.load_config(op.op)
        return self.steps

    def read(self, paths: list[str]) -> list[Any]:
        """A value for each input, which may have fewer rows than the batch."""
        if is_array(paths[0]):
            return read_arrays(paths, self.ports)
        paths = self.one_image_each(paths)
        return [_image(*each) for each in zip(paths, self.preprocessing(), self.ports, strict=True)]

    def one_image_each(self, paths: list[str]) -> list[str]:
        """A lone image goes to every input, as in tpu_mlir."""
        paths = paths * len(self.ports) if len(paths) == 1 else paths
        ensure_one_each(paths, self.ports)
        return paths


def _image(path: str, steps: Any, port: Port) -> Any:
    if not steps.has_pre:
        raise Unusable(f"is an image, and the input `{port.name}` {port.shape} takes none; use .npy files")
    try:
        value = steps.run(path)
    except Exception as error:  # noqa: BLE001 (OpenCV gives None, on which the script trips)
        raise Unusable(f"cannot be read: {_why_unreadable(path) or error}") from None
    return fit(value[:1], port)


def _why_unreadable(path: str) -> str:
    if Path(path).suffix == ".yuv":
        return ""
    try:
        Image.open(path).load()
    except Exception:  # noqa: BLE001
        return "it is damaged, or is no image"
    return ""
