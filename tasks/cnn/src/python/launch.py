"""Runs a script, and turns what tpu_mlir would pass over in silence into failures.

Usage: launch.py SCRIPT ARGUMENT..., where SCRIPT is a file of tpu_mlir's or a module of ours.
Exit status: 2 for a wrong argument, 3 for a failed comparison, 1 for anything else.
"""

import argparse
import importlib
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from kiln_cnn import run_tool

INACCURATE = 3
# A kernel was built, or does not fit at one tile size, after which the compiler tries a smaller.
KERNEL_ANSWERS = {"0", "17", "26"}


def make_arguments_strict() -> None:
    """model_transform.py would take an unknown word as the mean, and any script a flag's prefix."""
    parse = argparse.ArgumentParser.parse_known_args

    def strictly(parser: argparse.ArgumentParser, *given: Any, **named: Any) -> Any:
        parser.allow_abbrev = False
        parser.usage = argparse.SUPPRESS
        known, unknown = parse(parser, *given, **named)
        stray = getattr(known, "unknown_params", None)
        if unknown or stray:
            parser.error(f"unknown argument {unknown[0] if unknown else stray}")
        return known, unknown

    setattr(argparse.ArgumentParser, "parse_known_args", strictly)  # noqa: B010


def keep_locks_private() -> None:
    """The runner's lock in /tmp guards the install, and would shut out other users."""
    filelock = importlib.import_module("filelock")
    lock = filelock.FileLock

    def private(path: str, *given: Any, **named: Any) -> Any:
        return lock(os.path.basename(path), *given, **named)

    setattr(filelock, "FileLock", private)  # noqa: B010


def check_the_compiler_was_sound() -> None:
    index = Path("kernels/flag.txt")
    for line in index.read_text().splitlines() if index.exists() else []:
        if line.split()[-1] not in KERNEL_ANSWERS:
            sys.exit("a kernel failed to build, and the compiler went on; it needs make, cc and c++")


def main() -> None:
    script = sys.argv.pop(1)
    make_arguments_strict()
    keep_locks_private()
    try:
        if script.endswith(".py"):
            run_tool(script, sys.argv[1:])
        else:
            runpy.run_module(script, run_name="__main__")
    except Exception as error:
        if "npz_tool.py compare" in str(error):
            sys.exit(INACCURATE)
        if str(error).startswith("[!Error]"):
            # A program failed and has said why. A traceback would push that out of sight.
            sys.exit(1)
        raise
    check_the_compiler_was_sound()


if __name__ == "__main__":
    main()
