"""Rules that rewrite ONNX's operators into the few that torch-mlir lowers rightly to every backend.

A rule returns the operator's results, or raises `Unknown` to leave it to torch-mlir. Rules are
written with `Value`'s methods, so the same code folds constants and works on run-time values.
"""

from . import (  # noqa: F401
    control,
    elementwise,
    indexing,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    shapes,
    windows,
)
from .table import RULES, expand_or_leave, leave

__all__ = ["RULES", "expand_or_leave", "leave"]
