"""Imports an ONNX model as Torch-dialect bytecode: importer SETTINGS MODEL OUTPUT PROBLEM.

A model that is refused leaves the reason in the file PROBLEM, and no OUTPUT.
"""

import json
import sys
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from torch_mlir import ir

# The public way to this function loads 1.7 MB of operator classes.
from torch_mlir._mlir_libs._torchMlir import register_dialect
from torch_mlir.extras import onnx_importer

from .prepare import prepare
from .value import Refused


def import_model(model: onnx.ModelProto) -> Any:
    context = ir.Context()
    register_dialect(context)
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context=context).operation
    try:
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        module.verify()
    except (onnx_importer.OnnxImportError, ir.MLIRError) as error:
        raise Refused(f"torch-mlir cannot import it: {error}") from None
    return module


def main(settings_file: str, model_file: str, output: str, problem: str) -> None:
    settings = json.loads(Path(settings_file).read_text())
    try:
        model = onnx.load(model_file, load_external_data=False)
        folder = str(Path(model_file).parent)
        module = import_model(prepare(model, settings["shapes"], settings["rewrite"], folder))
    except Refused as refusal:
        Path(problem).write_text(str(refusal))
    except (DecodeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        Path(problem).write_text(f"it is damaged: {error}")
    else:
        with open(output, "wb") as file:
            module.write_bytecode(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
