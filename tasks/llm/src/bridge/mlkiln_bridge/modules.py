"""A piece's MLIR between its generator and the compiler: corrected, then checked."""

import math
import os
import re
import subprocess
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .refusals import Refused


def save(module: Any, name: str) -> None:
    os.makedirs(name, exist_ok=True)
    Path(name, f"{name}.mlir").write_text(module.print_module())


def finish(path: Path, edits: Iterable[tuple[str, Callable[[str], str]]]) -> str | None:
    """Corrects and checks a module. Gives the path of its weights, if it has any."""
    text = path.read_text()
    for piece, edit in edits:
        if path.stem.startswith(piece):
            text = edit(text)
    path.write_text(text)
    named = re.search(r'module\.weight_file = "([^"]*)"', text)
    archive = (path.parent / named[1]).resolve() if named and '"top.Weight"' in text else None
    if archive:
        check_weights(text, archive)
    command = ["tpuc-opt", "--shape-infer", path.name, "-o", os.devnull]
    if subprocess.run(command, cwd=path.parent, check=False).returncode != 0:
        raise RuntimeError(f"the module of {path.stem} fails the compiler's shape inference")
    return str(archive) if archive else None


def check_weights(text: str, archive: Path) -> None:
    """A module declares its weights by config.json, and the compiler takes whatever bytes are stored."""
    names = dict(re.findall(r'^(#loc\d*) = loc\("([^"]*)"\)', text, re.MULTILINE))
    declared = re.findall(r'"top\.Weight".*-> tensor<((?:\d+x)*)\w+> loc\((#loc\d*)\)', text)
    with zipfile.ZipFile(archive) as arrays:
        for sizes, location in declared:
            name, shape = names[location], [int(size) for size in sizes.split("x")[:-1]]
            if f"{name}.npy" not in arrays.namelist():
                raise Refused(f"it needs the tensor {name}, which the checkpoint lacks")
            with arrays.open(f"{name}.npy") as array:
                np.lib.format.read_magic(array)
                stored = math.prod(np.lib.format.read_array_header_1_0(array)[0])
            if stored != math.prod(shape):
                raise Refused(
                    f"it would take the {stored} values of {name} for a tensor of shape {shape} and give "
                    "a wrong model; check that config.json belongs to these weights"
                )
