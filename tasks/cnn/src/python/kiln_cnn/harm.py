"""Finds the error that each of some layers causes when it alone is int8."""

from pathlib import Path

import numpy as np
from kiln_samples.job import Settings, answer, each_sample
from kiln_samples.scores import least_similarity

from .subject import Subject


def harm_of_each(settings: Settings) -> list[float]:
    subject = Subject(settings)
    feeds = list(each_sample(settings, subject.read))
    expected = [subject.reference(feed) for feed in feeds]
    all_raised = Path("quantize_table.txt").read_text().splitlines(keepends=True)
    harms = []
    for layer in settings["layers"]:
        Path("but_one.txt").write_text("".join(line for line in all_raised if line.split()[:1] != [layer]))
        subject.lower("--quantize_table=but_one.txt")
        pairs = zip(map(subject.interpret, feeds), expected, strict=True)
        harms.append(float(1 - np.mean([least_similarity(*pair)[1] for pair in pairs])))
    return harms


if __name__ == "__main__":
    answer(harm_of_each)
