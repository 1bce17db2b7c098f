"""Runs a compiled model on its chip's emulator, and compares it with the user's ONNX file.

Usage: check.py SETTINGS
It writes result.json: the lowest similarities, or the `problem` that fails the build.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from kiln_reference.runtime import Runner, inputs_of, noisy_runs
from kiln_reference.seeded import seeded_inputs
from kiln_reference.values import NoReference, is_integer, spread
from PIL import Image
from tpu_mlir.python.tools.model_deploy import getCustomFormat
from tpu_mlir.python.tools.model_runner import model_inference
from tpu_mlir.python.utils.mlir_parser import MlirParser
from tpu_mlir.python.utils.preprocess import preprocess

JUMP = 0.5
"""An element that rounding moves by this share of its output's mean size lies at a tie."""


class Miss(Exception):
    """The message is for the user."""


def cut(model: onnx.ModelProto, shapes: dict[str, list[int]], outputs: list[str]) -> None:
    """Gives `model` the shapes and the outputs that it was compiled for. No node changes."""
    graph = model.graph
    types = {x.name: x.type.tensor_type.elem_type for x in graph.output}
    names = outputs or list(types)
    del graph.value_info[:], graph.output[:]
    for name in names:
        known = types.get(name)
        graph.output.append(
            onnx.helper.make_tensor_value_info(name, known, None) if known else onnx.ValueInfoProto(name=name)
        )
    for declared in inputs_of(model):
        for axis, length in zip(
            declared.type.tensor_type.shape.dim, shapes.get(declared.name, []), strict=False
        ):
            axis.dim_value = length
    # A newer number alone would make onnxruntime refuse the file.
    model.ir_version = min(model.ir_version, onnx.IR_VERSION)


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


def read_sample(sample: str, op: Any) -> Any:
    """The input `op` from an image or an array, which is repeated to fill a batch."""
    if not sample.endswith((".npy", ".npz")):
        steps = preprocess()
        steps.load_config(op.op)
        return steps.run(sample)
    value = np.load(sample)
    if sample.endswith(".npz"):
        if len(value.files) > 1 and op.name not in value:
            raise Miss(f"the sample has no array `{op.name}`; name a `test_input` that has")
        value = value[op.name if op.name in value else value.files[0]]
    return np.resize(value, op.shape) if np.prod(op.shape) % max(value.size, 1) == 0 else value


def raw_image(sample: str, op: Any, settings: dict[str, Any]) -> Any:
    """The image as a model with `fuse_preprocess` takes it."""
    own, raw = preprocess(), preprocess()
    own.load_config(op.op)
    kept = ("resize_dims", "keep_aspect_ratio", "keep_ratio_mode", "pixel_format", "pad_type", "pad_value")
    raw.config(
        input_shapes=[op.shape],
        fuse_pre=True,
        customization_format=settings["raw_format"] or getCustomFormat(own.pixel_format, own.channel_format),
        aligned=settings["is_aligned"],
        chip=settings["chip"],
        **{key: getattr(own, key) for key in kept},
    )
    return raw.run(sample)


def choose_inputs(
    model: onnx.ModelProto, ops: list[Any], settings: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The inputs of the ONNX model, and those of the compiled one."""
    sample = next((str(path) for path in Path().glob("samples/*")), "")
    if settings["takes_raw_images"] and sample.endswith((".npy", ".npz")):
        sample = ""
    is_image = len(ops) == 1 and len(ops[0].shape) == 4 and settings["is_preprocessed"]
    if not sample and (settings["takes_raw_images"] or is_image):
        sample = seeded_picture()
    declared = inputs_of(model)
    values = {op.name: read_sample(sample, op) for op in ops if sample}
    if any(x.name not in values for x in declared):
        drawn = zip(declared, in_model_folder(settings, seeded_inputs, model, {}, 0), strict=True)
        values = {x.name: within_calibration(x.name, value) for x, value in drawn} | values
    theirs = []
    for x in declared:
        tensor = x.type.tensor_type
        value = values[x.name].astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        theirs.append(value.reshape(()) if tensor.HasField("shape") and not tensor.shape.dim else value)
    if settings["takes_raw_images"]:
        return theirs, {f"{op.name}_raw": raw_image(sample, op, settings) for op in ops}
    return theirs, {op.name: np.atleast_1d(values[op.name]) for op in ops}


def in_model_folder(settings: dict[str, Any], work: Any, *arguments: Any) -> Any:
    """The result of `work`, done where the model's external data lies."""
    here = Path.cwd()
    os.chdir(Path(settings["onnx"]).parent)
    try:
        return work(*arguments)
    finally:
        os.chdir(here)


def reference(model: onnx.ModelProto, inputs: list[Any], noise: float) -> tuple[list[Any], list[Any]]:
    outputs = Runner(model).run(inputs)
    return outputs, spread(outputs, noisy_runs(model, inputs, noise))


def in_order(got: dict[str, Any], names: list[str]) -> list[Any]:
    """The compiler calls an output NAME_Op, unless it has merged that layer into another."""
    if len(got) != len(names):
        raise Miss(f"the compiled model has {len(got)} outputs, and the ONNX model {len(names)}")
    by_name = {
        max((x for x in names if f"{key}_".startswith(f"{x}_")), key=len, default=""): key for key in got
    }
    return [got[by_name[name]] for name in names] if by_name.keys() == set(names) else list(got.values())


def similarity(got: Any, expected: Any, low: Any, high: Any) -> tuple[float, float]:
    """The cosine and the Euclidean similarity; for integers, twice the share that is right."""
    ours, theirs = got.astype("f8").reshape(expected.shape), expected.astype("f8")
    if is_integer(expected) and expected.dtype.name not in ("int8", "uint8"):
        share = float(np.mean((low <= ours) & (ours <= high)))
        return share, share
    finite = np.isfinite(theirs)
    if not finite.any() or not np.isfinite(ours[finite]).all():
        return 0, 0
    ours, theirs, low, high = (x[finite] for x in (ours, theirs, low, high))
    at_tie = high - low > JUMP * np.sqrt(np.mean(theirs**2))
    theirs = np.where(at_tie, np.clip(ours, low, high), theirs)
    if np.allclose(ours, theirs, rtol=0, atol=1e-12):
        return 1, 1
    norm = np.linalg.norm
    cosine = ours @ theirs / max(norm(ours) * norm(theirs), 1e-300)
    return float(cosine), float(1 - norm(ours - theirs) / max(norm(ours + theirs) / 2, 1e-300))


def compare(settings: dict[str, Any]) -> dict[str, float]:
    module = MlirParser("top.mlir")  # It owns the memory of its ops.
    ops = module.inputs
    model = onnx.load(settings["onnx"], load_external_data=False)
    cut(model, {op.name: op.shape for op in ops}, settings["outputs"])
    names = [value.name for value in model.graph.output]
    theirs, ours = choose_inputs(model, ops, settings)
    outputs, bounds = in_model_folder(settings, reference, model, theirs, settings["noise"])
    results = in_order(model_inference(ours, settings["compiled"], False), names)
    limits, figures = settings["limits"], []
    for name, got, expected, (low, high) in zip(names, results, outputs, bounds, strict=True):
        if not expected.size or any(x == name or x.rsplit("_", 1)[0] == name for x in settings["excepts"]):
            continue
        if got.size != expected.size:
            raise Miss(f"the output `{name}` has the shape {got.shape}, and in onnxruntime {expected.shape}")
        figures.append(similarity(got, expected, low, high))
        if not all(figure >= limit for figure, limit in zip(figures[-1], limits, strict=True)):
            raise Miss(
                f"the output `{name}` differs from onnxruntime's: its cosine is {figures[-1][0]:.5f} and its "
                f"Euclidean similarity {figures[-1][1]:.5f}, where the limits are {limits[0]} and {limits[1]}"
            )
    if not figures:
        raise Miss("nothing was compared: each output is empty, or named in `excepts`")
    return {"cosine": min(x[0] for x in figures), "euclidean": min(x[1] for x in figures)}


def main(settings_file: str) -> None:
    result: dict[str, Any]
    try:
        result = compare(json.loads(Path(settings_file).read_text()))
    except (Miss, NoReference) as error:
        result = {"problem": str(error)}
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
