"""Runs an ONNX model as the user wrote it: of_onnx SETTINGS MODEL FOLDER PROBLEM.

It writes input_N.npy, output_N.npy and allowance_N.npy to FOLDER, or the reason why not to PROBLEM.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx_meaning import normalise

from .runtime import Runner, noisy_runs
from .seeded import seeded_inputs
from .values import ADVICE, NoReference, allowance, save, spread


def expectation(model: onnx.ModelProto, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """The outputs, and how far rounding may move each of their elements."""
    outputs = Runner(model).run(inputs)
    bounds = spread(outputs, noisy_runs(model, inputs))
    return outputs, [allowance(value, *pair) for value, pair in zip(outputs, bounds, strict=True)]


def main(settings_file: str, model_file: str, folder: str, problem: str) -> None:
    settings = json.loads(Path(settings_file).read_text())
    folder, problem = os.path.abspath(folder), os.path.abspath(problem)
    model = onnx.load(model_file, load_external_data=False)
    normalise(model.graph)
    try:
        inputs = [np.load(name) for name in settings["inputs"]]
        os.chdir(Path(model_file).parent)
        inputs = inputs or seeded_inputs(model, settings["shapes"], settings["seed"])
        outputs, allowances = expectation(model, inputs)
    except (NoReference, ValueError) as error:
        Path(problem).write_text(f"{error}\n{ADVICE}")
        return
    save(folder, inputs, outputs, allowances)


if __name__ == "__main__":
    main(*sys.argv[1:])
