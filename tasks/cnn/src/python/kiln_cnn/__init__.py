"""The scripts of the `cnn` kind. They run in tpu_mlir's Python environment, started by launch.py."""

import os
import runpy
import sys


def run_tool(script: str, arguments: list[str]) -> None:
    """Runs one of tpu_mlir's scripts in this process."""
    path = f"{os.environ['TPUC_ROOT']}/python/tools/{script}"
    sys.argv = [path, *arguments]
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
