"""How a script talks with its node: settings.json comes in, and result.json goes out."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from .arrays import Unusable

Feed = TypeVar("Feed")
Settings = dict[str, Any]


class Miss(Exception):
    """Why the node fails. The message is for the user."""


class UnusableSamples(Exception):
    """Its argument lists the place of each such sample, with what is wrong."""


def each_sample(settings: Settings, read: Callable[[list[str]], Feed]) -> Iterator[Feed]:
    """What `read` makes of each sample's files. After an unusable one, the rest are only examined."""
    unusable = []
    for place, paths in enumerate(settings["samples"]):
        try:
            feed = read(paths)
        except Unusable as error:
            unusable.append((place, str(error)))
        if not unusable:
            yield feed
    if unusable:
        raise UnusableSamples(unusable)


def answer(work: Callable[[Settings], Any]) -> None:
    try:
        result = {"done": work(json.loads(Path("settings.json").read_text()))}
    except Miss as error:
        result = {"problem": str(error)}
    except UnusableSamples as error:
        result = {"unusable": error.args[0]}
    Path("result.json").write_text(json.dumps(result, allow_nan=False))
