"""Runs one piece twice on the same seeded inputs, and writes how far the outputs agree.

One run interprets top.mlir in float32; the other executes piece.bmodel on the chip's emulator.
It needs NumPy and the toolchain's own modules.

Usage: emulate.py RUNTIME_MODULE ADDRESS_MODE SEED RESULT.json
"""

import ctypes
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from reference import Array, Port, Reference, Unsupported

# Small, because a block adds its input to its result: a large one would hide a wrong result.
DEVIATION = 0.05
MASKED = -10000.0
# A head's temperature, penalty and top-p.
SCALAR = 0.9
# A head that gives only a token is run this often, so that one lucky token proves nothing.
TOKEN_TRIALS = 6


def make_input(port: Port, random: np.random.Generator, address_mode: str) -> Array:
    """Values that mean something to the piece, and that bfloat16 holds exactly."""
    values: Array
    if port.fixed is not None:
        return np.array(port.fixed, np.float32).reshape(port.shape)
    if port.is_integer:
        return random.integers(0, port.bound or 2, port.shape).astype(np.float32)
    if "mask" in port.name and len(port.shape) >= 2:
        rows, columns = port.shape[-2:]
        visible = np.tri(rows, columns, max(columns - rows, 0), dtype=bool)
        values = np.broadcast_to(np.where(visible, 0.0, MASKED), port.shape)
    elif port.is_history:
        # A history must lie in the net's own memory, where the runtime's Python module puts the
        # inputs of no other address mode. Such a net sees zeros, whatever it is given.
        values = random.normal(0.0, float(address_mode == "io_alone"), port.shape)
    elif port.shape == [1]:
        values = np.array([SCALAR])
    else:
        values = random.normal(0.0, 1.0 if "logits" in port.name else DEVIATION, port.shape)
    return from_bfloat16(to_bfloat16(values))


def to_bfloat16(values: Array) -> Array:
    return (np.ascontiguousarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def emulate(net: Any, inputs: dict[str, Array]) -> list[Array]:
    for port in net.inputs:
        values = inputs[port.name].ravel()
        port.data.reshape(-1)[:] = to_bfloat16(values) if port.dtype == "bf16" else values
    shapes = net.forward_dynamic([port.data.shape for port in net.inputs])
    outputs = []
    for port, shape in zip(net.outputs, shapes, strict=True):
        values = from_bfloat16(port.data) if port.dtype == "bf16" else port.data
        outputs.append(values.ravel()[: np.prod(shape)].astype(np.float64))
    return outputs


def chosen_scores(scores: Array, positions: Array) -> Array:
    """The reference's scores at `positions`, above their mean.

    Rounding may swap two candidates that are nearly equal, so positions cannot be compared.
    """
    rows = scores.reshape(-1, scores.shape[-1]).astype(np.float64)
    rows -= rows.mean(axis=1, keepdims=True)
    positions = positions.reshape(len(rows), -1)
    valid = (positions >= 0) & (positions < rows.shape[1])
    picked = np.take_along_axis(rows, np.where(valid, positions, 0).astype(np.int64), axis=1)
    return np.where(valid, picked, 0.0).ravel()


def agreement(name: str, expected: Array, got: Array) -> dict[str, Any]:
    """The cosine, and the ratio of the lengths, which a cosine does not see."""
    if not np.isfinite(expected).all():
        sys.exit(f"the float reference of {name} is not finite on the test inputs")
    if expected.size != got.size or not np.isfinite(got).all():
        return {"name": name, "cosine": 0.0, "scale": 0.0}
    wanted, length = float(np.linalg.norm(expected)), float(np.linalg.norm(got))
    if wanted == 0 or length == 0:
        same = float(wanted == length)
        return {"name": name, "cosine": same, "scale": same}
    cosine = float(np.dot(expected, got)) / (wanted * length)
    return {"name": name, "cosine": min(cosine, 1.0), "scale": length / wanted}


def compare(runtime_name: str, address_mode: str, seed: int) -> list[dict[str, Any]]:
    reference = Reference("top.mlir")
    runtime = importlib.import_module(runtime_name)
    ctypes.CDLL("libcmodel.so")
    model = runtime.Model("piece.bmodel", 0, "")
    net = model.Net(model.networks[0])

    random = np.random.default_rng(seed)
    pairs: dict[str, list[tuple[Array, Array]]] = {name: [] for name in reference.outputs}
    for _ in range(TOKEN_TRIALS if all(name in reference.scores for name in pairs) else 1):
        inputs = {port.name: make_input(port, random, address_mode) for port in reference.ports}
        reference.run(inputs)
        for name, got in zip(pairs, emulate(net, inputs), strict=True):
            expected = reference.tensor(name).ravel().astype(np.float64)
            if name in reference.scores and expected.size == got.size:
                scores = reference.tensor(reference.scores[name])
                expected, got = chosen_scores(scores, expected), chosen_scores(scores, got)
            pairs[name].append((expected, got))
    return [
        agreement(name, np.concatenate([e for e, _ in runs]), np.concatenate([g for _, g in runs]))
        for name, runs in pairs.items()
    ]


def main() -> None:
    runtime_name, address_mode, seed, path = sys.argv[1:]
    result: dict[str, Any]
    try:
        result = {"ran": compare(runtime_name, address_mode, int(seed))}
    except Unsupported as reason:
        result = {"declined": str(reason)}
    Path(path).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
