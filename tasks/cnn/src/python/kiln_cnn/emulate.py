"""Holds the interpreter against the emulator on a few samples, and finds the error after each layer."""

from typing import Any

import numpy as np
from kiln_samples.job import Settings, answer, each_sample
from kiln_samples.scores import least_similarity

from .inputs import TOP
from .subject import Feed, Interpreter, Subject, stands_in


def layer_errors(subject: Subject, feed: Feed) -> list[dict[str, Any]]:
    """How far each tensor of the quantised model is from the float model's, relative to its length."""
    subject.interpret(feed)
    assert subject.lowered
    quantised = {name: np.array(value) for name, value in subject.lowered.module.get_all_tensor().items()}
    subject.lowered = None
    exact = Interpreter(TOP)
    exact.run(feed.transformed)
    tensors, errors = exact.module.get_all_tensor(), []
    for name in (op.name for op in subject.inputs.module.ops if op.type != "top.Input"):
        if name in quantised and name in tensors and quantised[name].size == tensors[name].size:
            ours, theirs = (x[name].astype("f8").ravel() for x in (quantised, tensors))
            with np.errstate(all="ignore"):
                error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            errors += [{"name": name, "error": float(error)}] if np.isfinite(error) else []
    return errors


def compare(settings: Settings) -> dict[str, Any]:
    subject = Subject(settings)
    feeds = list(each_sample(settings, subject.read))
    interpreted, emulated, expected = (
        [execute(feed) for feed in feeds]
        for execute in (subject.interpret, subject.emulate, subject.reference)
    )
    return {
        "stands_in": stands_in(interpreted, emulated, expected),
        "samples": len(feeds),
        "cosine": min(least_similarity(*pair)[0] for pair in zip(interpreted, emulated, strict=True)),
        "layers": layer_errors(subject, feeds[0]),
    }


if __name__ == "__main__":
    answer(compare)
