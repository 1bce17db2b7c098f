//! `[lower]`, and `[c]` from ONNX and PyTorch, with the real torch-mlir, onnx and onnxruntime.

mod default_checks;
mod eval;
mod exports;
mod failures;
mod inputs;
mod models;
mod node_tests;
mod stages;
mod to_c;
