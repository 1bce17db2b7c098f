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

TORCH_TYPES = {"ui8": 0, "si8": 1, "si16": 2, "si32": 3, "si64": 4, "f16": 5, "f32": 6, "f64": 7, "bf16": 15}
TORCH_TYPES |= {"ui16": 27, "ui32": 28, "ui64": 29}
"""torch's number for each element type."""

UNKNOWN_TO_CAST = ("si16", "ui16", "ui32", "ui64")


def _constant(kind: str, value: str | None = None) -> Any:
    attributes = {} if value is None else {"value": ir.Attribute.parse(value)}
    return ir.Operation.create(
        f"torch.constant.{kind}", [ir.Type.parse(f"!torch.{kind}")], attributes=attributes
    ).result


def _replace_casts(module: Any) -> None:
    """torch-mlir has no pattern for BitCast, nor for a Cast to some integers. It lowers torch's own."""
    for op in list(module.regions[0].blocks[0].operations[0].regions[0].blocks[0].operations):
        name = op.attributes["name"].value if op.operation.name == "torch.operator" else ""
        element = str(op.result.type).rpartition(",")[2].rstrip(">") if name.endswith("Cast") else ""
        if element not in (TORCH_TYPES if name == "onnx.BitCast" else UNKNOWN_TO_CAST):
            continue
        with module.context, op.location, ir.InsertionPoint(op):
            operands = [op.operands[0], _constant("int", f"{TORCH_TYPES[element]} : i64")]
            if name == "onnx.Cast":
                operands += [_constant("bool", "false"), _constant("bool", "false"), _constant("none")]
            own = "torch.aten.to.dtype" if name == "onnx.Cast" else "torch.aten.view.dtype"
            op.result.replace_all_uses_with(ir.Operation.create(own, [op.result.type], operands).result)
        op.erase()


def import_model(model: onnx.ModelProto) -> Any:
    context = ir.Context()
    register_dialect(context)
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context=context).operation
    try:
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        _replace_casts(module)
        module.verify()
    except (onnx_importer.OnnxImportError, ir.MLIRError) as error:
        raise Refused(f"torch-mlir cannot import it: {error}") from None
    return module


def main(settings_file: str, model_file: str, output: str, problem: str) -> None:
    settings = json.loads(Path(settings_file).read_text())
    try:
        model = onnx.load(model_file, load_external_data=False)
        folder = str(Path(model_file).parent)
        module = import_model(
            prepare(model, settings["shapes"], settings["rewrite"], folder, settings["for_c"])
        )
    except Refused as refusal:
        Path(problem).write_text(str(refusal))
    except (DecodeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        Path(problem).write_text(f"it is damaged: {error}")
    else:
        with open(output, "wb") as file:
            module.write_bytecode(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
