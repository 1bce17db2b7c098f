"""The user's ONNX file in onnxruntime: the reference of every figure."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from kiln_reference.runtime import Runner, inputs_of
from kiln_reference.values import NoReference
from onnx_meaning import normalise

from .arrays import Port
from .job import Miss


class Original:
    """A model with the shapes and the outputs that it was built for. No node of it changes."""

    def __init__(self, path: str, shapes: dict[str, list[int]], outputs: list[str]) -> None:
        self.folder = Path(path).parent.absolute()
        self.model = onnx.load(path, load_external_data=False)
        self.runner: Runner | None = None
        graph = self.model.graph
        normalise(graph)
        types = {x.name: x.type.tensor_type.elem_type for x in graph.output}
        self.outputs = outputs or list(types)
        del graph.value_info[:], graph.output[:]
        for name in self.outputs:
            value = graph.output.add(name=name)
            if types.get(name):
                value.type.tensor_type.elem_type = types[name]
        self.ports = [_fixed(declared, shapes.get(declared.name)) for declared in inputs_of(self.model)]
        # A newer number alone would make onnxruntime refuse the file.
        self.model.ir_version = min(self.model.ir_version, onnx.IR_VERSION)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For work that runs the model, which must be done where its external data lies."""
        here = Path.cwd()
        os.chdir(self.folder)
        try:
            yield
        except NoReference as error:
            raise Miss(str(error)) from None
        finally:
            os.chdir(here)

    def run(self, inputs: list[Any]) -> list[Any]:
        with self.running():
            self.runner = self.runner or Runner(self.model)
            return self.runner.run(inputs)


def _fixed(declared: Any, shape: list[int] | None) -> Port:
    """Gives the input `declared` this shape. A scalar stays one."""
    tensor = declared.type.tensor_type
    if shape and not tensor.HasField("shape"):
        tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
    for axis, length in zip(tensor.shape.dim, shape or [], strict=False):
        axis.dim_value = length
    lengths = [axis.dim_value if axis.HasField("dim_value") else 1 for axis in tensor.shape.dim]
    return Port(declared.name, lengths, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
