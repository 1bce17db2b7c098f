"""Samples that are NumPy files, as the inputs of a model."""

from dataclasses import dataclass
from typing import Any

import numpy as np


class Unusable(Exception):
    """What is wrong with a sample, as it follows "the sample NAME"."""


@dataclass
class Port:
    """An input of a model."""

    name: str
    shape: list[int]
    dtype: Any


def is_array(path: str) -> bool:
    return path.endswith((".npy", ".npz"))


def load(path: str) -> dict[str, Any]:
    """The arrays of a file by name. The one of a .npy file has none."""
    try:
        found = np.load(path)
        return {"": found} if isinstance(found, np.ndarray) else dict(found)
    except Exception as error:  # noqa: BLE001 (NumPy, zipfile and zlib each have their own)
        is_foreign = "pickle" in str(error)
        raise Unusable(f"cannot be read: {'it holds no NumPy numbers' if is_foreign else error}") from None


def fit(value: Any, port: Port) -> Any:
    """`value` as the input `port`, but with its own number of rows, which divides the batch.

    Axes of length 1 may be missing or spare. Nothing else is reshaped, since that would scramble it.
    """
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise Unusable("holds no numbers")
    if value.dtype.kind == "f" and np.isnan(value).any():
        raise Unusable("holds a NaN")
    with np.errstate(invalid="ignore", over="ignore"):
        held = value.astype(port.dtype)
    if held.dtype.kind in "biu" and not np.array_equal(held, value):
        raise Unusable(f"holds values that the {held.dtype} input `{port.name}` cannot take")
    shapes = [port.shape]
    if len(port.shape) > 1:
        is_rows = value.ndim == len(port.shape) and value.size and port.shape[0] % len(value) == 0
        shapes.append([len(value) if is_rows else 1, *port.shape[1:]])
    for shape in shapes:
        if [n for n in shape if n != 1] == [n for n in value.shape if n != 1]:
            return held.reshape(shape)
    raise Unusable(f"has the shape {list(value.shape)}, but the input `{port.name}` takes {port.shape}")


def read_arrays(paths: list[str], ports: list[Port]) -> list[Any]:
    """A value for each port: from a file for each, or from one .npz file with their names."""
    if len(paths) == 1:
        return [fit(pick(arrays, port, ports), port) for arrays in [load(paths[0])] for port in ports]
    ensure_one_each(paths, ports)
    return [fit(pick(load(path), port, [port]), port) for path, port in zip(paths, ports, strict=True)]


def ensure_one_each(paths: list[str], ports: list[Port]) -> None:
    if len(paths) != len(ports):
        names = ", ".join(f"`{port.name}`" for port in ports)
        raise Unusable(f"has {len(paths)} files, but the model's inputs are {names}")


def pick(arrays: dict[str, Any], port: Port, ports: list[Port]) -> Any:
    if port.name in arrays:
        return arrays[port.name]
    if len(arrays) == len(ports) == 1:
        return next(iter(arrays.values()))
    names = ", ".join(f"`{other.name}`" for other in ports)
    raise Unusable(f"has no array `{port.name}`: it must be an .npz file with {names}")


def fill_batch(values: list[Any], ports: list[Port]) -> tuple[list[Any], int]:
    """The values repeated to the shapes of `ports`, and how often the first one was repeated."""
    filled = [np.resize(value, port.shape) for value, port in zip(values, ports, strict=True)]
    return filled, filled[0].size // values[0].size if values and values[0].size else 1
