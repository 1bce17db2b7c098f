"""Imports a torch.export program as Torch-dialect text: import_export SETTINGS MODEL OUTPUT PROBLEM.

A program that is refused leaves the reason in the file PROBLEM, and no OUTPUT.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from corrections import CORRECTIONS
from load_export import Refused, load
from torch.utils import _pytree as pytree
from torch_mlir import fx
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from upsampling import UPSAMPLING


def with_shapes(program: Any, settings: dict[str, Any]) -> Any:
    """The program exported again, for the shapes in `settings`: by name, or in the inputs' order."""
    names = program.graph_signature.user_inputs
    examples = {node.name: node.meta["val"] for node in program.graph.nodes if node.name in names}
    given = settings["shapes_for_one_input" if len(examples) == 1 else "shapes"]
    if isinstance(given, list):
        if len(given) != len(examples):
            raise Refused(f"`input_shapes` needs a shape for each of {', '.join(examples)}")
        given = dict(zip(examples, given, strict=True))
    if unknown := sorted(given.keys() - examples.keys()):
        raise Refused(f"it has no input `{unknown[0]}`; it has {', '.join(examples)}")
    values = []
    for name in names:
        if name not in examples:
            values.append(name)  # A constant argument stands here in place of a name.
            continue
        declared = list(examples[name].shape)
        shape = given.get(name, declared)
        if not all(isinstance(length, int) for length in shape):
            raise Refused(f"the input `{name}` has the shape {declared}; fix it in `input_shapes`")
        pairs = zip(declared, shape, strict=False)
        if len(shape) != len(declared) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise Refused(f"the input `{name}` has the shape {declared}, so it cannot be {shape}")
        values.append(torch.zeros(shape, dtype=examples[name].dtype))
    arguments, keywords = pytree.tree_unflatten(values, program.call_spec.in_spec)
    try:
        return torch.export.export(program.module(), arguments, keywords)
    except Exception as error:
        raise Refused(f"it does not take these `input_shapes`: {error}") from error


def import_program(program: Any) -> str:
    decompositions = get_decomposition_table() | UPSAMPLING | CORRECTIONS
    try:
        module = fx.export_and_import(program, decomposition_table=decompositions)
    except Exception as error:
        raise Refused(f"torch-mlir cannot import it: {str(error)[:600]}") from error
    return str(module.operation.get_asm(enable_debug_info=True))


def main(settings_file: str, model: str, output: str, problem: str) -> None:
    settings = json.loads(Path(settings_file).read_text())
    try:
        program = load(model, settings["trust_remote_code"])
        if settings["shapes"]:
            program = with_shapes(program, settings)
        Path(output).write_text(import_program(program))
    except Refused as refusal:
        Path(problem).write_text(str(refusal))


if __name__ == "__main__":
    main(*sys.argv[1:])
