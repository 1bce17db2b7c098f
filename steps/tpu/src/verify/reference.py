"""A module of the `top` dialect, run in float32 by the toolchain's interpreter.

That interpreter gives zeros for a fused MLP, which is therefore computed here.
"""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

KEEPS_VALUES = {"top.Reshape", "top.Permute", "top.Slice", "top.Squeeze", "top.Tile"}
NOT_COMPUTED = {"top.None", "top.Input", "top.Weight", "func.return"}


class Unsupported(Exception):
    """There is no float reference for this module."""


@dataclass
class Port:
    """An input of the module."""

    name: str
    shape: list[int]
    is_integer: bool
    # For indices: the rows of the smallest table that they select from.
    bound: int | None
    # For a size that the piece was compiled for: its values.
    fixed: list[int] | None
    # Whether new keys or values are appended to it where it lies.
    is_history: bool


def names_of(operation: Any) -> list[str]:
    return str(operation.location).split('"')[1::2]


def attribute(operation: Any, name: str, default: Any = None) -> Any:
    """A number, a flag or a list of numbers."""
    if name not in operation.attributes:
        return default
    return json.loads(str(operation.attributes[name]).split(" : ")[0])


class Reference:
    """A loaded module."""

    def __init__(self, path: str) -> None:
        self.ir = importlib.import_module("mlir.ir")
        context = self.ir.Context()
        context.allow_unregistered_dialects = True
        self.text = self.ir.Module.parse(Path(path).read_text(), context)
        body = self.text.body.operations[0].regions[0].blocks[0]
        self.operations = [each.operation for each in body.operations]
        for mlp in self.all("top.Mlp"):
            if attribute(mlp, "quantized") or attribute(mlp, "is_expert"):
                raise Unsupported("there is no float reference for its fused MLP")

        self.ports = [self.port(operation) for operation in self.all("top.Input")]
        # For each tensor that holds the positions of the highest values of another: that other.
        self.scores = {names_of(op)[1]: self.name(op.operands[0]) for op in self.all("top.TopK")}
        pymlir = importlib.import_module("pymlir")
        pymlir.set_mem_mode("value_mem")
        self.module = pymlir.module()
        self.module.load(path)
        self.outputs: list[str] = list(self.module.output_names)

    def run(self, inputs: dict[str, Array]) -> None:
        for name, values in inputs.items():
            self.module.set_tensor(name, values, values.shape)
        for operation in self.operations:
            if operation.name == "top.Mlp":
                self.replace(operation, self.mlp(operation))
            elif operation.name not in NOT_COMPUTED:
                self.module.invoke_at(names_of(operation)[0])

    def tensor(self, name: str) -> Array:
        return np.array(self.module.get_tensor(name))

    def all(self, kind: str) -> list[Any]:
        return [operation for operation in self.operations if operation.name == kind]

    def name(self, value: Any) -> str:
        producer = next(op for op in self.operations if value in list(op.results))
        return names_of(producer)[list(producer.results).index(value)]

    def shape(self, value: Any) -> list[int]:
        return list(self.ir.ShapedType(value.type).shape)

    def port(self, operation: Any) -> Port:
        result = operation.results[0]
        bound = min(self.bounds(result), default=None)
        element = str(self.ir.ShapedType(operation.operands[0].type).element_type)
        is_integer = "f" not in element or bound is not None
        fixed = attribute(operation, "shape_tensor")
        merges = [op for op in self.all("top.Concat") if attribute(op, "only_merge")]
        is_history = any(op.operands[0] == result for op in merges)
        return Port(self.name(result), self.shape(result), is_integer, bound, fixed, is_history)

    def bounds(self, value: Any) -> list[int]:
        found = []
        for user in self.operations:
            operands = list(user.operands)
            if user.name in ("top.Gather", "top.GatherElements") and operands[1] == value:
                found.append(self.shape(operands[0])[attribute(user, "axis", 0)])
            elif user.name in KEEPS_VALUES and operands[0] == value:
                found += self.bounds(user.results[0])
        return found

    def operand(self, operation: Any, position: int) -> Array:
        """An operand's values; zero if it is absent."""
        value = operation.operands[position]
        if str(value.type) == "none":
            return np.zeros(1, np.float32)
        return self.tensor(self.name(value)).reshape(self.shape(value))

    def replace(self, operation: Any, values: Array) -> None:
        shape = self.shape(operation.results[0])
        values = np.ascontiguousarray(values, np.float32).reshape(shape)
        self.module.set_tensor(names_of(operation)[0], values, shape)

    def mlp(self, operation: Any) -> Array:
        def linear(x: Array, position: int, role: str) -> Array:
            matrix = self.operand(operation, position)
            matrix = matrix.T if attribute(operation, f"right_transpose_{role}") else matrix
            return np.asarray(x @ matrix + self.operand(operation, position + 3).ravel())

        x = self.operand(operation, 0)
        gate = linear(x, 1, "gate")
        return linear(gate / (1 + np.exp(-gate)) * linear(x, 2, "up"), 3, "down")
