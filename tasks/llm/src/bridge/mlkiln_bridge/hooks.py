"""The ways in which a correction changes what a converter does."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

#: Changes a converter that has not run. Says how the model differs from upstream's, if upstream gives one.
Correction = Callable[[Any], str | None]


def upstream(module: str) -> Any:
    """A module of upstream's `llm` package."""
    return importlib.import_module(f"llm.{module}")


def around(owner: Any, method: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts a function in the place of a method. Its first argument is the old method."""

    def replace(function: Callable[..., Any]) -> None:
        setattr(owner, method, functools.partial(function, getattr(owner, method)))

    return replace


def borrow(converter: Any, module: str, *methods: str) -> None:
    """Gives a converter methods of the class that is named like its `module`."""
    for method in methods:
        setattr(converter, method, getattr(getattr(upstream(module), module), method).__get__(converter))


def edit_modules(converter: Any, piece: str, edit: Callable[[str], str]) -> None:
    """Passes the MLIR of each piece whose name starts with `piece` through `edit`."""
    converter.module_edits.append((piece, edit))
