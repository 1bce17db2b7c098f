"""Decompositions of the operators that torch-mlir lowers to other values than torch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

aten = torch.ops.aten


def _equal(a: Any, b: Any) -> Any:
    """torch-mlir takes a value to equal itself, which a NaN does not."""
    return torch.logical_and(a <= b, a >= b) if a.is_floating_point() else NotImplemented


def _widened(op: Any, x: Any, *arguments: Any, **keywords: Any) -> Any:
    """torch-mlir takes unsigned bytes for signed ones in `op`, so they become wider integers there."""
    if x.dtype != torch.uint8:
        return NotImplemented
    result = op(x.to(torch.int32), *arguments, **keywords)
    return pytree.tree_map(lambda y: y.to(torch.uint8) if y.dtype == torch.int32 else y, result)


SIGNED_ONLY = [aten.amax.default, aten.amin.default, aten.argmax.default, aten.argmin.default]
SIGNED_ONLY += [aten.max.default, aten.min.default, aten.max.dim, aten.min.dim]
SIGNED_ONLY += [aten.max_pool2d.default, aten.bitwise_right_shift.Tensor, aten.__rshift__.Scalar]

CORRECTIONS: dict[Any, Callable[..., Any]] = {op: functools.partial(_widened, op) for op in SIGNED_ONLY}
CORRECTIONS[aten.eq.Tensor] = _equal
