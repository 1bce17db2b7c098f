"""Scores a compiled model on each sample, beside its ONNX file. Usage: scores.py COMMAND...

The command reads the inputs' bytes from inputs.bin, and writes a status and the outputs' to outputs.bin.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from kiln_reference.runtime import inputs_of
from kiln_samples.arrays import Unusable, fill_batch, is_array, read_arrays
from kiln_samples.job import Miss, Settings, answer, each_sample
from kiln_samples.original import Original
from kiln_samples.scores import score


def dtype_of(tensor: dict[str, Any]) -> Any:
    """NumPy's type for an element that MLIR calls `f32`, `ui8` or the like."""
    name = tensor["element"]
    special = {"i1": np.bool_, "bf16": ml_dtypes.bfloat16}
    return np.dtype(special.get(name) or f"{name[0]}{int(name.lstrip('fiu')) // 8}")


def execute(values: list[Any], settings: Settings) -> list[Any]:
    each = zip(values, settings["inputs"], strict=True)
    Path("inputs.bin").write_bytes(b"".join(value.astype(dtype_of(held)).tobytes() for value, held in each))
    ending = subprocess.run(sys.argv[1:], check=False).returncode
    data = Path("outputs.bin").read_bytes() if ending == 0 else b""
    if data[:4] != bytes(4):
        raise Miss(f"the compiled model failed, with the exit status {ending}")
    outputs, offset = [], 4
    for held in settings["outputs"]:
        flat = np.frombuffer(data, dtype_of(held), int(np.prod(held["shape"])), offset)
        outputs.append(flat.reshape(held["shape"]).astype("f8"))
        offset += flat.nbytes
    return outputs


def score_each(settings: Settings) -> list[dict[str, Any]]:
    declared = inputs_of(onnx.load(settings["onnx"], load_external_data=False))
    shapes = {value.name: held["shape"] for value, held in zip(declared, settings["inputs"], strict=True)}
    original = Original(settings["onnx"], shapes, [])

    def read(paths: list[str]) -> tuple[list[Any], int]:
        if not is_array(paths[0]):
            raise Unusable("is an image, and a [c] target has no preprocessing: it takes .npy and .npz files")
        return fill_batch(read_arrays(paths, original.ports), original.ports)

    feeds = each_sample(settings, read)
    return [score(execute(values, settings), original.run(values), repeats) for values, repeats in feeds]


if __name__ == "__main__":
    answer(score_each)
