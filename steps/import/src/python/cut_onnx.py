"""Fixes inputs of an ONNX model and chooses its outputs: cut_onnx SETTINGS MODEL FOLDER PROBLEM.

It writes FOLDER/model.onnx, without what those outputs do not need, or the reason why not to PROBLEM.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper
from onnx_meaning import all_nodes, normalise


class Refused(Exception):
    """The message is for the user."""


def constant_for(declared: ValueInfoProto, given: Any) -> Any:
    """The array for an input, from a file's name, a list or one number for all elements."""
    name, kind = declared.name, declared.type.tensor_type
    if not kind.elem_type:
        raise Refused(f"`fixed_inputs` names `{name}`, which is not a tensor")
    try:
        array = np.load(given) if isinstance(given, str) else np.asarray(given)
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
    except (ValueError, EOFError, AttributeError) as error:
        raise Refused(f"the value of `{name}` in `fixed_inputs` is no array of numbers: {error}") from None
    if dtype.kind in "biu" and not np.array_equal(converted, array):
        raise Refused(
            f"the input `{name}` holds {dtype.name}, and its value in `fixed_inputs` does not fit that"
        )
    if not kind.HasField("shape"):
        return converted
    dims = [axis.dim_value if axis.HasField("dim_value") else -1 for axis in kind.shape.dim]
    if array.ndim == len(dims) and all(
        want in (-1, got) for want, got in zip(dims, array.shape, strict=True)
    ):
        return converted
    if -1 not in dims and array.ndim == 0:
        return np.full(dims, converted)
    if -1 not in dims and array.ndim == 1 and array.size == math.prod(dims):
        return converted.reshape(dims)
    shape = str(dims).replace("-1", "?")
    advice = "; fix its shape in `input_shapes`" if -1 in dims else ""
    raise Refused(
        f"the input `{name}` has the shape {shape}, and its value in `fixed_inputs` {list(array.shape)}{advice}"
    )


def keep_only(field: Any, keep: Any) -> None:
    for place in reversed(range(len(field))):
        if not keep(field[place]):
            del field[place]


def drop_unneeded(graph: GraphProto) -> None:
    needed = {output.name for output in graph.output}
    for place in reversed(range(len(graph.node))):
        if needed.isdisjoint(filter(None, graph.node[place].output)):
            del graph.node[place]
            continue
        for node in all_nodes(GraphProto(node=[graph.node[place]])):
            needed.update(node.input, (x.name for item in node.attribute for x in item.g.output))
    for field in (graph.input, graph.initializer, graph.value_info):
        keep_only(field, lambda value: value.name in needed)


def choose_outputs(model: ModelProto, names: list[str]) -> None:
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    types = {x.name: x for x in (*inferred.input, *inferred.value_info, *inferred.output)}
    made = {name for node in model.graph.node for name in node.output}
    del model.graph.output[:]
    for name in names:
        if names.count(name) > 1:
            raise Refused(f"`output_names` has `{name}` twice")
        if name not in made and name not in types:
            raise Refused(f"it has no tensor `{name}`, which `output_names` asks for")
        model.graph.output.append(types.get(name, ValueInfoProto(name=name)))


def cut(model: ModelProto, settings: dict[str, Any]) -> None:
    graph = model.graph
    normalise(graph)
    inputs = {declared.name: declared for declared in graph.input}
    for name, shape in settings["shapes"].items():
        inputs[name].type.CopyFrom(
            helper.make_tensor_type_proto(inputs[name].type.tensor_type.elem_type, shape)
        )
    for name, given in settings["fixed"].items():
        if name not in inputs:
            raise Refused(f"it has no input `{name}`, which `fixed_inputs` names")
        graph.initializer.append(numpy_helper.from_array(constant_for(inputs[name], given), name))
    keep_only(graph.input, lambda declared: declared.name not in settings["fixed"])
    # Before IR version 4, every initializer had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    if settings["outputs"]:
        choose_outputs(model, settings["outputs"])
        drop_unneeded(graph)


def main(settings_file: str, model_file: str, folder: str, problem: str) -> None:
    model = onnx.load(model_file, load_external_data=False)
    try:
        cut(model, json.loads(Path(settings_file).read_text()))
    except (Refused, onnx.shape_inference.InferenceError) as refusal:
        Path(problem).write_text(str(refusal))
        return
    has_data_files = any(tensor.data_location == tensor.EXTERNAL for tensor in model.graph.initializer)
    onnx.load_external_data_for_model(model, str(Path(model_file).parent))
    Path(folder).mkdir()
    onnx.save(model, f"{folder}/model.onnx", save_as_external_data=has_data_files, location="weights.data")


if __name__ == "__main__":
    main(*sys.argv[1:])
