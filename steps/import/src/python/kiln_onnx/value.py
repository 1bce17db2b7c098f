"""Values of a graph under construction, and the operator calls that rules look at."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import TypeProto, helper

if TYPE_CHECKING:
    from .graph import Graph

Shape = tuple[int | None, ...]


class Unknown(Exception):
    """A rule needs a shape or a constant that is known only at run time, so it does not apply."""

    def __init__(
        self, cause: str = "a shape, or an input that decides one, is known only at run time"
    ) -> None:
        super().__init__(cause)


class Refused(Exception):
    """The model cannot be lowered, or not to the right values. The message is for the user."""


def shape_of(kind: TypeProto) -> Shape | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    axes = kind.tensor_type.shape.dim
    return tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in axes)


def tensor_type(dtype: Any, shape: Sequence[int | None] | None) -> TypeProto:
    return helper.make_tensor_type_proto(element_of(dtype), shape)


def element_of(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def dtype_of(element: int) -> Any:
    return helper.tensor_dtype_to_np_dtype(element)


class Value:
    """A tensor. Its methods add operators to the graph, as numpy's would compute."""

    __array_ufunc__ = None

    def __init__(self, graph: Graph, name: str, kind: TypeProto, const: Any = None) -> None:
        self.graph, self.name, self.type, self.const = graph, name, kind, const
        self.shape = shape_of(kind)

    @property
    def dtype(self) -> Any:
        if not self.type.tensor_type.elem_type:
            raise Unknown
        return dtype_of(self.type.tensor_type.elem_type)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype.name

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise Unknown
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def dims(self) -> list[int]:
        return [self.dim(axis) for axis in range(self.rank)]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def dim(self, axis: int) -> int:
        length = None if self.shape is None else self.shape[axis]
        if length is None:
            raise Unknown
        return length

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise Refused(f"it names axis {axis} of a tensor of rank {self.rank}")
        return axis % self.rank

    def ints(self) -> list[int]:
        if self.const is None:
            raise Unknown
        return [int(item) for item in self.const.reshape(-1)]

    def op(self, name: str, *others: Any, **attributes: Any) -> Value:
        """Applies an operator whose other operands, if they are numbers, have this one's type."""
        return self.graph.op(name, self, *map(self.like, others), **attributes)

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    def cast(self, dtype: Any) -> Value:
        return self.op("Cast", to=element_of(dtype))

    def widened(self) -> Value:
        """This as f32, if it is a narrower float."""
        return self.cast(np.float32) if self.is_float and self.dtype.itemsize < 4 else self

    def reshape(self, dims: Sequence[int]) -> Value:
        return self.graph.op("Reshape", self, list(dims), allowzero=int(0 in dims))

    def along(self, axis: int, rank: int) -> Value:
        """This vector, shaped to broadcast along one axis of a tensor of `rank`."""
        return self.reshape([self.size] + [1] * (rank - 1 - axis))

    def expand(self, dims: Sequence[int]) -> Value:
        return self.graph.op("Expand", self, list(dims))

    def transpose(self, order: Sequence[int]) -> Value:
        return self.op("Transpose", perm=list(order))

    def slice(self, axis: int, start: int, end: int, step: int = 1) -> Value:
        return self.graph.op("Slice", self, [start], [end], [axis], [step])

    def take(self, indices: Any, axis: int = 0) -> Value:
        return self.graph.op("Gather", self, indices, axis=axis)

    def pad(self, before: Sequence[int], after: Sequence[int], fill: Any = 0) -> Value:
        return self.graph.op("Pad", self, [*before, *after], self.like(fill))

    def reduce(self, how: str, axes: Sequence[int], keep: bool = True) -> Value:
        return self.graph.op(f"Reduce{how}", self, list(axes), keepdims=int(keep), noop_with_empty_axes=1)

    def where(self, then: Any, otherwise: Any) -> Value:
        typed = then if isinstance(then, Value) else otherwise
        return self.graph.op("Where", self, typed.like(then), typed.like(otherwise))

    def clip(self, least: Any, most: Any) -> Value:
        return self.op("Max", least).op("Min", most)

    def equals(self, other: Any) -> Value:
        return self.op("Equal", other)

    def __add__(self, other: Any) -> Value:
        return self.op("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.op("Sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Value:
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.op("Div", other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.like(other) / self

    def __matmul__(self, other: Value) -> Value:
        return self.op("MatMul", other)

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __lt__(self, other: Any) -> Value:
        return self.op("Less", other)

    def __gt__(self, other: Any) -> Value:
        return self.op("Greater", other)

    def __le__(self, other: Any) -> Value:
        return self.op("LessOrEqual", other)

    def __ge__(self, other: Any) -> Value:
        return self.op("GreaterOrEqual", other)

    def __and__(self, other: Any) -> Value:
        return self.op("And", other)

    def __or__(self, other: Any) -> Value:
        return self.op("Or", other)

    def __invert__(self) -> Value:
        return self.op("Not")


@dataclass
class Call:
    """One use of an operator."""

    graph: Graph
    op: str
    inputs: list[Any]
    """Values, and None for those that are left out."""
    attributes: dict[str, Any]
    declared: list[TypeProto | None] = field(default_factory=lambda: [None])
    """The type that the model gives for each output."""
    scope: dict[str, Value] = field(default_factory=dict)
    """What a subgraph can refer to."""
    domain: str = ""
    implied_dims: list[int] | None = None
    """The first output's shape, if that follows from the declared shape of a later value."""
    cause: str = ""
    """Why no rule has rewritten it. If torch-mlir fails on it too, the user is told."""

    def __getitem__(self, index: int) -> Value:
        value = self.optional(index)
        if value is None:
            raise Refused(f"it lacks its input number {index + 1}")
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, attribute: str, default: Any = None) -> Any:
        value = self.attributes.get(attribute, default)
        return value.decode() if isinstance(value, bytes) else value

    def declared_dims(self) -> list[int]:
        """The first output's declared shape, for an operator whose shape is a run-time input."""
        shape = None if self.declared[0] is None else shape_of(self.declared[0])
        if shape is not None and None not in shape:
            return [length or 0 for length in shape]
        if self.implied_dims is None:
            raise Unknown
        return self.implied_dims
