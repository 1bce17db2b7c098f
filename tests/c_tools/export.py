"""export.py KEYS MODEL...: writes each model as StableHLO, with its inputs, the outputs that JAX
gives for them, and a Build.toml that checks those. KEYS are added to each target."""

import sys
from pathlib import Path

import jax
import models
import numpy as np
from random_program import random_program


def save(name, arrays):
    files = [f"{name}_{number}.npy" for number in range(len(arrays))]
    for file, array in zip(files, arrays, strict=True):
        np.save(file, array)
    return files


def export(name, keys):
    if name.startswith("random"):
        function, inputs = random_program(int(name.removeprefix("random")))
    else:
        function, inputs = getattr(models, name)(np.random.default_rng(0))
    lowered = jax.jit(function, keep_unused=True).lower(*inputs)
    Path(f"{name}.mlir").write_text(lowered.as_text(debug_info=True))
    outputs = jax.tree.leaves(lowered.compile()(*inputs))
    files = f"inputs = {save(f'{name}_in', inputs)}, expected = {save(f'{name}_out', outputs)}"
    return f"[c.{name}]\nmodel = '{name}.mlir'\ncheck = {{ {files}, tolerance = 1e-4 }}\n{keys}\n"


if __name__ == "__main__":
    Path("Build.toml").write_text("".join(export(name, sys.argv[1]) for name in sys.argv[2:]))
