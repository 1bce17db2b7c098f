"""Rules that rewrite ONNX's operators into the few that torch-mlir lowers rightly to every backend.

A rule returns the operator's results, or raises `Unknown` to leave it to torch-mlir. Rules are
written with `Value`'s methods, so the same code folds constants and works on run-time values.
"""

from . import (  # noqa: F401
    control,
    elementwise,
    features,
    indexing,
    onnxruntime_ops,
    optimisers,
    packing,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
    signal,
    sorting,
    trees,
    windows,
)
from .for_c import rules_for_c
from .table import RULES, expand_or_leave, leave

__all__ = ["RULES", "expand_or_leave", "leave", "rules_for_c"]
