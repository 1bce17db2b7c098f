"""The arrays of a reference run, and how far a right model may be from them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

NOISE = {"float32": 2.0**-18, "float16": 2.0**-9, "bfloat16": 2.0**-6}
"""The relative noise that stands for another order of rounding. For float32 it is 32 units in the
last place, for long sums; the short formats are summed in float32, and get two."""

NOISY_PAIRS = 3
"""The runs with noise come in pairs of opposite sign, so that a tie falls to both sides."""

MARGIN = 4
"""A right model may be this many times as far off as the runs with noise."""

FLOAT_RANGES = (None, (0.1, 0.9), (1.1, 2.0))
"""Floats are normal, or uniform in the first of these ranges that makes no NaN."""

ADVICE = "give `check` its `inputs` and `expected` values, or set `check = false`"


class NoReference(Exception):
    """The message is for the user."""


def draw_floats(random: np.random.Generator, shape: Any, bounds: tuple[float, float] | None) -> Any:
    return np.asarray(random.uniform(*bounds, shape) if bounds else random.standard_normal(shape))


def is_integer(value: Any) -> bool:
    return bool(value.dtype.kind in "biu")


def spread(outputs: list[Any], noisy_runs: Iterable[list[Any]]) -> list[tuple[Any, Any]]:
    """The least and the greatest value of each element, in `outputs` and in the runs with noise."""
    bounds = [(value.astype("f8"), value.astype("f8")) for value in outputs]
    for run in noisy_runs:
        for (low, high), value in zip(bounds, run, strict=True):
            if value.shape == low.shape:
                np.fmin(low, value.astype("f8"), out=low)
                np.fmax(high, value.astype("f8"), out=high)
    return bounds


def allowance(value: Any, low: Any, high: Any) -> Any:
    """How far rounding may move each element of `value`, whose spread is `low` to `high`.

    An element that is small because large ones cancel has their error, so each also gets what is
    usual in its output. A jump at a tie is not usual, and stays with its element.
    """
    exact = value.astype("f8")
    with np.errstate(invalid="ignore"):
        moved = np.nan_to_num(np.maximum(high - exact, exact - low), nan=0, posinf=0)
    usual = np.quantile(moved, 0.9) if moved.size else 0
    own = NOISE.get(value.dtype.name, 0) * np.nan_to_num(np.abs(exact), nan=0, posinf=0)
    return np.asarray(MARGIN * np.maximum(moved, usual) + own)


def save(folder: str, inputs: list[Any], outputs: list[Any], allowances: list[Any]) -> None:
    Path(folder).mkdir()
    for side, values in (("input", inputs), ("output", outputs), ("allowance", allowances)):
        for number, value in enumerate(values):
            held = value.astype("f4") if value.dtype.name == "bfloat16" else value
            np.save(Path(folder, f"{side}_{number}.npy"), np.asarray(held, order="C"))
