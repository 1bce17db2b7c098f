"""Drives the converters of the installed tpu_mlir one group of pieces at a time."""
