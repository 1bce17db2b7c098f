"""Prepares an ONNX model for torch-mlir, and imports it."""
