"""Runs a compiled model on its chip's emulator, and writes each output to outputs/N.npy."""

from pathlib import Path
from typing import Any

import numpy as np
from kiln_samples.job import Settings, answer, each_sample

from .subject import Subject

SHOWN_VALUES = 16
SHOWN_CLASSES = 5


def describe(name: str, value: Any) -> str:
    flat = value.ravel()
    shown = ", ".join(f"{x:.6g}" for x in flat[:SHOWN_VALUES]) + ", ..." * (flat.size > SHOWN_VALUES)
    text = f"{name}: {value.dtype}{list(value.shape)} [{shown}]"
    if value.ndim == 2 and value.shape[1] > 1 and value.dtype.kind == "f":
        best = np.argsort(-value[0], kind="stable")[:SHOWN_CLASSES]
        text += "\n  highest at " + ", ".join(f"{place} ({value[0, place]:.4g})" for place in best)
    return text


def run(settings: Settings) -> list[str]:
    """Gives the outputs in words."""
    subject = Subject(settings)
    [feed] = each_sample(settings, subject.read)
    outputs = subject.emulate(feed)
    Path("outputs").mkdir()
    for number, value in enumerate(outputs):
        np.save(f"outputs/{number}.npy", value)
    return [describe(*pair) for pair in zip(subject.original.outputs, outputs, strict=True)]


if __name__ == "__main__":
    answer(run)
