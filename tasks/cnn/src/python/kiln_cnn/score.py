"""Scores a model on each sample: on the emulator if a compiled file is given, else in the interpreter."""

from typing import Any

from kiln_samples.job import Settings, answer, each_sample
from kiln_samples.scores import score

from .subject import Subject


def score_each(settings: Settings) -> list[dict[str, Any]]:
    subject = Subject(settings)
    execute = subject.emulate if settings["compiled"] else subject.interpret
    feeds = each_sample(settings, subject.read)
    return [score(execute(feed), subject.reference(feed), feed.repeats) for feed in feeds]


if __name__ == "__main__":
    answer(score_each)
