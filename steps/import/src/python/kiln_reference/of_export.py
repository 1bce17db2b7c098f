"""Runs a torch.export program in torch: of_export SETTINGS MODEL FOLDER PROBLEM.

It writes input_N.npy, output_N.npy and allowance_N.npy to FOLDER, or the reason why not to PROBLEM.
"""

import copy
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from load_export import Refused, load
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .values import (
    ADVICE,
    FLOAT_RANGES,
    NOISE,
    NOISY_PAIRS,
    NoReference,
    allowance,
    draw_floats,
    save,
    spread,
)

EXACT = frozenset(
    "_to_copy _unsafe_view abs amax amin arange cat ceil clamp clone embedding floor full gather index "  # noqa: SIM905
    "max max_pool2d_with_indices maximum min minimum neg ones relu round sign sort where zeros".split()
)
"""Operators whose results are not rounded."""


class Rounding(TorchDispatchMode):  # type: ignore[misc]
    """Gives each rounded result noise of this `sign`, which may be 0, and notes NaNs."""

    def __init__(self, sign: int, seed: int) -> None:
        super().__init__()
        self.sign = sign
        self.random = torch.Generator().manual_seed(seed)
        self.saw_nan = False

    def __torch_dispatch__(self, op: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        name = op.overloadpacket.__name__
        result = (stable_topk if name == "topk" else op)(*given, **(named or {}))
        if op.is_view or name.startswith(("empty", "new_empty")) or name == "topk":
            return result
        for value in pytree.tree_leaves(result):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                self.saw_nan |= bool(value.isnan().any())
                size = NOISE.get(str(value.dtype).removeprefix("torch."), 0)
                if self.sign and name.rstrip("_") not in EXACT and value.is_contiguous():
                    value.mul_(
                        1 + self.sign * size * (2 * torch.rand(value.shape, generator=self.random) - 1)
                    )
        return result


def stable_topk(values: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """torch leaves open which of equal values comes first. In the C, the first does."""
    return tuple(x.narrow(dim, 0, k) for x in torch.sort(values, stable=True, dim=dim, descending=largest))


def as_array(tensor: Any) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


class Program:
    def __init__(self, exported: Any) -> None:
        self.exported = exported
        placeholders = {node.name: node for node in exported.graph.nodes if node.op == "placeholder"}
        specs = [x for x in exported.graph_signature.input_specs if x.kind.name == "USER_INPUT"]
        self.arguments = {x.arg.name: placeholders[x.arg.name].meta.get("val") for x in specs}
        self.tensors = {name: x for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}
        self.module = exported.module()

    def run(self, inputs: list[Any], rounding: Rounding) -> list[Any]:
        given = zip(self.tensors.items(), inputs, strict=True)
        values = self.arguments | {name: torch.tensor(x).to(declared.dtype) for (name, declared), x in given}
        arguments, keywords = pytree.tree_unflatten(list(values.values()), self.exported.call_spec.in_spec)
        # A run may change the buffers, as a cache's.
        buffers = [(x, copy.deepcopy(x)) for x in self.module.buffers()]
        with torch.no_grad():
            with rounding:
                results = pytree.tree_leaves(self.module(*arguments, **keywords))
            outputs = [as_array(torch.as_tensor(x)).copy() for x in results if x is not None]
            for buffer, before in buffers:
                buffer.copy_(before)
        return outputs

    def seeded(self, settings: dict[str, Any]) -> list[Any]:
        """Seeded floats. Integers are those that it was exported with, which are valid indices."""
        shapes = settings["shapes_for_one_input" if len(self.tensors) == 1 else "shapes"]
        if isinstance(shapes, list):
            shapes = dict(zip(self.tensors, shapes, strict=False))
        examples = dict(zip(self.arguments, pytree.tree_leaves(self.exported.example_inputs), strict=False))
        random = np.random.default_rng(settings["seed"])

        def draw(name: str, bounds: tuple[float, float] | None) -> Any:
            declared = self.tensors[name]
            shape = shapes.get(name) or [int(length) for length in declared.shape]
            if declared.is_floating_point():
                return as_array(torch.tensor(draw_floats(random, shape, bounds)).to(declared.dtype))
            example = examples.get(name)
            known = as_array(example) if isinstance(example, torch.Tensor) else random.integers(0, 2, shape)
            return as_array(torch.tensor(np.resize(known, shape)).to(declared.dtype))

        usable = None
        for bounds in FLOAT_RANGES:
            inputs = [draw(name, bounds) for name in self.tensors]
            rounding = Rounding(0, 0)
            outputs = self.run(inputs, rounding)
            if not rounding.saw_nan:
                return inputs
            if not all(np.isnan(x).all() for x in outputs):
                usable = usable or inputs
        if usable is None:
            raise NoReference("no seeded input gives its outputs a number")
        return usable


def main(settings_file: str, model: str, folder: str, problem: str) -> None:
    settings = json.loads(Path(settings_file).read_text())
    try:
        program = Program(load(model, settings["trust_remote_code"]))
        inputs = [np.load(name) for name in settings["inputs"]] or program.seeded(settings)
        outputs = program.run(inputs, Rounding(0, 0))
        noises = (Rounding(sign, seed) for seed in range(NOISY_PAIRS) for sign in (1, -1))
        bounds = spread(outputs, (program.run(inputs, noise) for noise in noises))
    except Refused as refusal:
        Path(problem).write_text(str(refusal))
    except Exception as error:  # noqa: BLE001 (an operator can fail in any way)
        Path(problem).write_text(f"torch cannot run it: {error}\n{ADVICE}")
    else:
        save(folder, inputs, outputs, [allowance(x, *pair) for x, pair in zip(outputs, bounds, strict=True)])


if __name__ == "__main__":
    main(*sys.argv[1:])
