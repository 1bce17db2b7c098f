"""A model under test: its samples, its reference, and the two things that can execute it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pymlir
from kiln_samples.arrays import Unusable, fill_batch, is_array
from kiln_samples.job import Miss, Settings
from kiln_samples.original import Original
from kiln_samples.scores import least_similarity
from tpu_mlir.python.tools.model_deploy import getCustomFormat
from tpu_mlir.python.tools.model_runner import model_inference
from tpu_mlir.python.utils.preprocess import preprocess

from . import run_tool
from .inputs import Inputs

LEAST_AGREEMENT = (0.99, 0.9)
"""tpu_mlir's own limits for the similarity of its emulator and its interpreter."""

ERROR_RATIO, NEGLIGIBLE_ERROR = 1.5, 1e-3
"""The two round differently, so their errors differ by chance. Beyond this they differ in kind."""


@dataclass
class Feed:
    """One sample, in the forms that the stages of the model take."""

    original: list[Any]
    transformed: dict[str, Any]
    compiled: dict[str, Any]
    repeats: int
    """How often it was repeated to fill the batch."""


Executor = Callable[[Feed], list[Any]]
"""Gives the outputs, in the order of the ONNX model's."""


class Interpreter:
    """tpu_mlir's interpreter on one file of MLIR. Only the newest one in a process works."""

    def __init__(self, path: str) -> None:
        # Where tensors share memory, each of them scales the outputs once more.
        pymlir.set_mem_mode("value_mem")
        self.module = pymlir.module()
        self.module.load(path)

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        for name, value in zip(self.module.input_names, inputs.values(), strict=True):
            value = inputs.get(name, value)
            give = self.module.set_tensor_from_int if value.dtype == np.uint8 else self.module.set_tensor
            give(name, np.ascontiguousarray(value, np.float32), value.shape)
        self.module.invoke(True)
        return {name: np.array(self.module.get_tensor(name)) for name in self.module.output_names}


class Subject:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.inputs = Inputs()
        shapes = {port.name: port.shape for port in self.inputs.ports}
        self.original = Original(settings["onnx"], shapes, settings["outputs"])
        self.raw_steps: list[Any] = []
        self.lowered: Interpreter | None = None

    def read(self, paths: list[str]) -> Feed:
        takes_images = self.settings["takes_raw_images"]
        if takes_images and is_array(paths[0]):
            raise Unusable("is no image, and with `fuse_preprocess` the model takes nothing else")
        feed = self.feed(*fill_batch(self.inputs.read(paths), self.inputs.ports))
        if takes_images:
            each = zip(self.inputs.ports, self.raw(), self.inputs.one_image_each(paths), strict=True)
            feed.compiled = {f"{port.name}_raw": steps.run(path) for port, steps, path in each}
        return feed

    def feed(self, values: list[Any], repeats: int) -> Feed:
        """`values` are the transformed model's inputs. Those that it has dropped get zeros."""
        named = {port.name: value for port, value in zip(self.inputs.ports, values, strict=True)}
        original = [
            np.resize(named.get(port.name, 0), port.shape).astype(port.dtype) for port in self.original.ports
        ]
        return Feed(original, named, named, repeats)

    def raw(self) -> list[Any]:
        """What makes each input of an image, for a model with `fuse_preprocess`."""
        kept = "resize_dims keep_aspect_ratio keep_ratio_mode pixel_format pad_type pad_value"
        for port, own in list(zip(self.inputs.ports, self.inputs.preprocessing()))[len(self.raw_steps) :]:
            self.raw_steps.append(preprocess())
            self.raw_steps[-1].config(
                input_shapes=[port.shape],
                fuse_pre=True,
                customization_format=self.settings["raw_format"]
                or getCustomFormat(own.pixel_format, own.channel_format),
                aligned=self.settings["is_aligned"],
                chip=self.settings["chip"],
                **{key: getattr(own, key) for key in kept.split()},
            )
        return self.raw_steps

    def reference(self, feed: Feed) -> list[Any]:
        return self.original.run(feed.original)

    def emulate(self, feed: Feed) -> list[Any]:
        """Runs the compiled file on its chip's emulator."""
        return self.in_order(model_inference(feed.compiled, self.settings["compiled"], False))

    def lower(self, *further: str) -> None:
        """Quantises the model as its deploy does, for `interpret`."""
        self.lowered = None
        run_tool("model_deploy.py", [*self.settings["lowering"], *further, "--not_gen_bmodel"])
        [path] = Path().glob("*_tpu.mlir")
        self.lowered = Interpreter(str(path))

    def interpret(self, feed: Feed) -> list[Any]:
        """Runs the quantised model as it is before code is generated. It is far quicker."""
        if self.lowered is None:
            self.lower()
        assert self.lowered
        return self.in_order(self.lowered.run(feed.compiled))

    def in_order(self, got: dict[str, Any]) -> list[Any]:
        """The compiler calls an output NAME_Op, unless it has merged that layer into another."""
        names = self.original.outputs
        if len(got) != len(names):
            raise Miss(f"the compiled model has {len(got)} outputs, and the ONNX model {len(names)}")
        by_name = {
            max((x for x in names if f"{key}_".startswith(f"{x}_")), key=len, default=""): key for key in got
        }
        return [got[by_name[name]] for name in names] if by_name.keys() == set(names) else list(got.values())


def stands_in(interpreted: list[list[Any]], emulated: list[list[Any]], expected: list[list[Any]]) -> bool:
    """Whether the interpreter's figures hold for the emulator, by their outputs on some samples."""

    def mean_similarity(got: list[list[Any]], other: list[list[Any]]) -> Any:
        return np.mean([least_similarity(*pair) for pair in zip(got, other, strict=True)], axis=0)

    low, high = sorted(1 - mean_similarity(got, expected)[1] for got in (interpreted, emulated))
    is_alike = all(mean_similarity(interpreted, emulated) >= LEAST_AGREEMENT)
    return bool(is_alike and high <= ERROR_RATIO * low + NEGLIGIBLE_ERROR)
