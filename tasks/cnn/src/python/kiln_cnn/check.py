"""Compares a compiled model with the user's ONNX file, and says why it is too far off, if it is.

The first sample runs on the chip's emulator. Further ones run in the interpreter if that has given
the same. Without a compiled file, all do: the search for mixed precision checks its trials so.
"""

from pathlib import Path
from typing import Any

import numpy as np
from kiln_reference.runtime import noisy_runs
from kiln_reference.seeded import seeded_inputs
from kiln_reference.values import is_integer, spread
from kiln_samples.arrays import is_array
from kiln_samples.job import Miss, Settings, answer, each_sample
from kiln_samples.scores import similarity
from PIL import Image

from .subject import Feed, Subject, stands_in

JUMP = 0.5
"""An element that rounding moves by this share of its output's mean size lies at a tie."""

MOST_MISTAKES = 0.25
"""The share of samples on which a classifier may prefer a class that the reference clearly does not."""


def seeded_picture() -> str:
    """Smooth, as photographs are, so that resizing and YUV keep it."""
    pixels = np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((256, 256), Image.BILINEAR).save("seeded.png")
    return "seeded.png"


def within_calibration(name: str, value: Any) -> Any:
    """Seeded floats, moved into the range that the calibration found for the input `name`."""
    table = Path("calibration_table.txt")
    for words in (line.split() for line in (table.read_text().splitlines() if table.exists() else [])):
        if len(words) == 4 and words[0] == name and not is_integer(value):
            threshold, least, most = map(float, words[1:])
            least, most = max(least, -threshold), min(most, threshold)
            return np.clip((least + most) / 2 + value * (most - least) / 6, least, most).astype(value.dtype)
    return value


def seeded_feed(subject: Subject, settings: Settings) -> Feed:
    ports, original = subject.inputs.ports, subject.original
    is_image = len(ports) == 1 and len(ports[0].shape) == 4 and settings["is_preprocessed"]
    if is_image:
        steps = subject.inputs.preprocessing()[0]
        is_image = steps.channel_num == ports[0].shape[3 if steps.channel_format == "nhwc" else 1]
    if is_image or settings["takes_raw_images"]:
        return subject.read([seeded_picture()])
    with original.running():
        drawn = dict(zip((x.name for x in original.ports), seeded_inputs(original.model, {}, 0), strict=True))
    values = [np.atleast_1d(within_calibration(port.name, drawn[port.name])) for port in ports]
    return subject.feed([value.astype(port.dtype) for value, port in zip(values, ports, strict=True)], 1)


def within_bounds(got: Any, expected: Any, low: Any, high: Any) -> tuple[float, float]:
    """The similarities, where an element at a tie may fall to either side of `low` to `high`.

    For indices, both are the share that is right.
    """
    ours, theirs = got.astype("f8").reshape(expected.shape), expected.astype("f8")
    if is_integer(expected) and expected.dtype.name not in ("int8", "uint8"):
        share = float(np.mean((low <= ours) & (ours <= high)))
        return share, share
    finite = np.isfinite(theirs)
    size = np.sqrt(np.mean(theirs[finite] ** 2)) if finite.any() else 0
    with np.errstate(invalid="ignore"):
        at_tie = high.astype("f8") - low > JUMP * size
    return similarity(ours, np.where(at_tie, np.clip(ours, low, high), theirs))


def mean_similarities(subject: Subject, runs: list[Any], allows_ties: bool) -> dict[str, Any]:
    """For each output that counts, the mean similarities over `runs`: a feed and its two results."""
    settings = subject.settings
    figures: dict[str, list[tuple[float, float]]] = {}
    for feed, results, outputs in runs:
        with subject.original.running():
            noisy = noisy_runs(subject.original.model, feed.original, settings["noise"])
            bounds = spread(outputs, noisy if allows_ties else [])
        for name, got, expected, (low, high) in zip(
            subject.original.outputs, results, outputs, bounds, strict=True
        ):
            if not expected.size or any(name in (x, x.rsplit("_", 1)[0]) for x in settings["excepts"]):
                continue
            if got.size != expected.size:
                shapes = f"{list(got.shape)}, and in onnxruntime {list(expected.shape)}"
                raise Miss(f"the output `{name}` has the shape {shapes}")
            figures.setdefault(name, []).append(within_bounds(got, expected, low, high))
    if not figures:
        raise Miss("nothing was compared: each output is empty, or named in `excepts`")
    return {name: np.mean(pairs, axis=0) for name, pairs in figures.items()}


def clear_mistakes(runs: list[Any]) -> int:
    """On how many samples a row of scores peaks where the reference is a deviation below its peak.

    An offset that all classes share keeps the similarities high, whichever class wins.
    """
    rows = [(got[0], expected[0]) for _, got, expected in runs if expected[0].ndim == 2 and expected[0].size]
    rows = [(got.reshape(expected.shape)[0], expected[0].astype("f8")) for got, expected in rows]
    return sum(bool(theirs.max() - theirs[ours.argmax()] > theirs.std()) for ours, theirs in rows)


def judge(subject: Subject, runs: list[Any], on: str) -> dict[str, Any]:
    settings = subject.settings
    limits = settings["limits"]
    for allows_ties in (False, True):
        figures = mean_similarities(subject, runs, allows_ties)
        failed = [name for name, pair in figures.items() if not all(pair >= limits)]
        if not failed:
            break
    verdict: dict[str, Any] = {"on": on, "cosine": min(float(pair[0]) for pair in figures.values())}
    first = subject.original.outputs[0]
    if failed:
        (cosine, euclidean), mean = figures[failed[0]], "mean " * (len(runs) > 1)
        verdict["miss"] = (
            f"the output `{failed[0]}` differs from onnxruntime's: its {mean}cosine is {cosine:.5f} and its "
            f"Euclidean similarity {euclidean:.5f}, where the limits are {limits[0]} and {limits[1]}"
        )
    elif settings["has_default_limits"] and first in figures:
        mistakes = clear_mistakes(runs)
        if mistakes > max(MOST_MISTAKES * len(runs), 1):
            verdict["miss"] = f"the output `{first}` has another class than onnxruntime's {mistakes} times"
    return verdict


def check(settings: Settings) -> list[dict[str, Any]]:
    """A verdict on `test_input` or the seeded input, and one on the samples of the dataset."""
    subject = Subject(settings)
    if settings["takes_raw_images"]:
        settings["samples"] = [paths for paths in settings["samples"] if not is_array(paths[0])]
    feeds = list(each_sample(settings, subject.read)) or [seeded_feed(subject, settings)]
    expected = [subject.reference(feed) for feed in feeds]
    execute = subject.interpret
    results = [subject.emulate(feeds[0])] if settings["compiled"] else []
    if results and feeds[1:] and not stands_in([subject.interpret(feeds[0])], results, expected[:1]):
        execute = subject.emulate
    results += map(execute, feeds[len(results) :])
    runs = list(zip(feeds, results, expected, strict=True))

    verdicts = []
    if settings["has_test_input"] or not settings["samples"]:
        verdicts.append(
            judge(subject, [runs.pop(0)], "`test_input`" if settings["samples"] else "a seeded input")
        )
    if runs:
        some = f"{len(runs)} samples" if len(runs) > 1 else "the first sample"
        verdicts.append(judge(subject, runs, f"{some} of `{settings['dataset_key']}`"))
    return verdicts


if __name__ == "__main__":
    answer(check)
