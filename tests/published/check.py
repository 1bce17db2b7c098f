"""check.py STEP PROJECT CASE...: holds cases of cases.toml against transformers.

The step `write` makes each checkpoint as PROJECT/CASE, and runs the modules that the bridge makes of it.
The step `emulate` runs the bmodel in PROJECT/out/CASE. Either writes PROJECT/results.json, which has each
case's table with all its `keys`, and the `errors` of its nets.
"""

import copy
import functools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import language
import references
import tensors
import tomli
import torch
import towers
import transformers.modeling_utils
from nets import Emulated, Interpreted, Nets, forked
from safetensors.torch import save_file

HERE = Path(__file__).resolve().parent
PARTS = ["language", "towers"]
Case = dict[str, Any]
Errors = dict[str, float]


def changed(config: references.Config, changes: dict[str, Any]) -> references.Config:
    config = copy.deepcopy(config)
    for path, value in changes.items():
        level = config
        *nests, key = path.split(".")
        for nest in nests:
            level = level[nest]
        level[key] = None if value == "null" else value
    return config


def configuration(name: str, case: Case) -> references.Config:
    published = json.loads((HERE / f"configs/{case.get('config', name)}.json").read_text())
    config = changed(published, case.get("set", {}))
    if method := case.get("packed"):
        layout = (
            {"version": "gemm", "zero_point": True} if method == "awq" else {"desc_act": False, "sym": False}
        )
        config["quantization_config"] = {
            "quant_method": method,
            "bits": 4,
            "group_size": tensors.GROUP,
        } | layout
    return config


def reference_for(config: references.Config, case: Case) -> references.Reference:
    reference = references.of(config)
    if values := case.get("values"):
        reference.model.load_state_dict(tensors.with_values(reference.model.state_dict(), values))
        reference.tensors = tensors.with_values(reference.tensors, values)
    return reference


def write(folder: Path, config: references.Config, weights: tensors.Tensors) -> None:
    half = torch.float16 if config.get("torch_dtype") == "float16" else torch.bfloat16
    stored = {name: value.to(half) if value.is_floating_point() else value for name, value in weights.items()}
    folder.mkdir()
    save_file(
        {name: value.contiguous().clone() for name, value in stored.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))


def compare(nets: Nets, family: str, reference: references.Reference, parts: list[str]) -> Errors:
    errors = language.compare(nets, reference.model) if "language" in parts else {}
    if "towers" in parts and family in towers.BY_FAMILY:
        errors |= towers.BY_FAMILY[family](nets, reference)
    return errors


def write_and_interpret(folder: Path, case: Case) -> Errors:
    config = configuration(folder.name, case)
    if "refused" in case:
        write(folder, config, tensors.listed({"unused.weight": (1,)}))
        return {}
    reference = reference_for(config, case)
    weights = reference.tensors
    if case.get("saved_again"):
        config, weights = references.saved(reference.model)[0], reference.model.state_dict()
    if "packed" in case:
        weights = tensors.packed(weights, case["packed"], r"model\.layers\.")
    spoiled = case.get("spoiled", {})
    weights = tensors.with_values(weights, spoiled.get("values", {}))
    write(folder, changed(config, spoiled.get("set", {})), weights)
    with tempfile.TemporaryDirectory() as work:
        # The folder as mlkiln shows it to the bridge.
        shown = shutil.copytree(folder, Path(work, "model"), copy_function=os.symlink)
        index = {"weight_map": {name: name for name in weights}}
        (shown / "model.safetensors.index.json").write_text(json.dumps(index))
        keys = [(key, value) for key, value in case["keys"].items() if key != "frontend"]
        flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in keys]
        nets = Interpreted(Path(work, "nets"), [f"--model_path={shown}", *flags])
        return compare(nets, config["model_type"], reference, case.get("interpreted", PARTS))


def emulate(folder: Path, case: Case) -> Errors:
    if case.get("emulated") == []:
        # The bmodel may be for another chip, which the emulator would not load.
        return {}
    config, nets = configuration(folder.name, case), Emulated(folder.parent / "out" / folder.name)
    return compare(nets, config["model_type"], reference_for(config, case), case.get("emulated", PARTS))


def main() -> None:
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    step, project = (
        {"write": write_and_interpret, "emulate": emulate}[sys.argv[1]],
        Path(sys.argv[2]).resolve(),
    )
    cases, results = tomli.loads((HERE / "cases.toml").read_text()), {}
    for name in sys.argv[3:] or cases:
        case = cases[name]
        # 4 bits in such groups hold the matrices exactly.
        mode = {} if "packed" in case else {"quantize": "w4bf16", "q_group_size": tensors.GROUP}
        case["keys"] = {"seq_length": 32, "do_sample": True} | mode | case.get("keys", {})
        results[name] = case | {"errors": forked(functools.partial(step, project / name, case))}
        print("\nChecked", name, results[name]["errors"], flush=True)
    (project / "results.json").write_text(json.dumps(results))


main()
