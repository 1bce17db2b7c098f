"""Two ways to run a converted model's nets: its modules in float32, and its bmodel on the emulator."""

import ctypes
import functools
import os
import pickle
import re
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pymlir
from mlkiln_bridge.conversion import Conversion

Shapes = dict[str, tuple[int, ...]]


def forked(work: Callable[[], Any]) -> Any:
    """The result of `work` in a process of its own. Generators change their converter, and may abort."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            with open(writer, "wb") as pipe:
                pickle.dump(work(), pipe)
        except BaseException:  # noqa: BLE001 - the child must not return into its parent's code
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        result = pipe.read()
    os.wait()
    return pickle.loads(result) if result else sys.exit("the work of a child process failed")


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


class Nets:
    """The nets of a model, whose files for the runtime are in a `config/` somewhere below `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def inputs(self, net: str) -> Shapes:
        """The shapes of a net's inputs by name, in order."""
        raise NotImplementedError

    def compute(self, net: str, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        raise NotImplementedError

    def run(self, net: str, *values: Any) -> list[np.ndarray]:
        """A net's outputs. Each value has its input's size, or is one number for all of it."""
        inputs = {}
        for (name, shape), value in zip(self.inputs(net).items(), values, strict=True):
            array = np.asarray(value, np.float32)
            inputs[name] = np.full(shape, array) if array.ndim == 0 else array.reshape(shape).copy()
        return self.compute(net, inputs)

    def runtime_table(self, name: str) -> np.ndarray | None:
        """The values of a bfloat16 file of `config/`, if there is one."""
        file = next(self.folder.glob(f"**/config/{name}"), None)
        return file and from_bfloat16(np.fromfile(file, np.uint16))


class Interpreted(Nets):
    """The modules that the bridge makes for these arguments, in the compiler's own interpreter."""

    def __init__(self, folder: Path, arguments: list[str]) -> None:
        super().__init__(folder)
        conversion = Conversion(arguments)

        def generate(group: str) -> None:
            (folder / group).mkdir(parents=True)
            conversion.enter(folder / group)
            conversion.generate(group)

        for group in conversion.groups():
            forked(lambda group=group: generate(group))

    def path(self, net: str) -> Path:
        return next(self.folder.glob(f"*/pieces/{net}/{net}.mlir"))

    def inputs(self, net: str) -> Shapes:
        text = self.path(net).read_text()
        names = dict(re.findall(r'^(#loc\d*) = loc\("([^"]*)"\)', text, re.MULTILINE))
        found = re.findall(r'"top\.Input".*-> tensor<([\dx]+)x\w+> loc\((#loc\d*)\)', text)
        return {names[location]: tuple(map(int, shape.split("x"))) for shape, location in found}

    def compute(self, net: str, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        os.chdir(self.path(net).parent)
        pymlir.set_mem_mode("value_mem")
        module = pymlir.module()
        module.load(f"{net}.mlir")
        for name, array in inputs.items():
            module.set_tensor(name, array, array.shape)
        module.invoke(True)
        return [module.get_tensor(name).copy() for name in module.output_names]


class Emulated(Nets):
    """The bmodel for bm1684x that mlkiln delivered in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        library = folder.with_suffix(".so")
        source = Path(__file__).with_name("patient_experts.c")
        # The compiler's own libraries are not for the system's programs.
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", library, source], env={"PATH": os.defpath}, check=True
        )
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        import pyruntime_bm

        ctypes.CDLL("libcmodel.so")
        self.model = pyruntime_bm.Model(str(folder / f"{folder.name}.bmodel"), 0, "")
        self.net = functools.cache(self.model.Net)

    def inputs(self, net: str) -> Shapes:
        return {port.name: port.data.shape for port in self.net(net).inputs}

    def compute(self, net: str, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        loaded = self.net(net)
        for port, array in zip(loaded.inputs, inputs.values(), strict=True):
            port.data[...] = (array.view(np.uint32) + 0x8000) >> 16 if port.dtype == "bf16" else array
        loaded.forward_dynamic([array.shape for array in inputs.values()])
        ports = loaded.outputs
        return [
            from_bfloat16(port.data) if port.dtype == "bf16" else port.data.astype(np.float32)
            for port in ports
        ]


def error(ours: Any, theirs: Any) -> float:
    """The length of the difference, as a share of the length of `theirs`."""
    theirs = np.asarray(theirs)
    share = np.linalg.norm(np.reshape(ours, theirs.shape) - theirs) / np.linalg.norm(theirs)
    return float(np.nan_to_num(share, nan=1.0, posinf=1.0))
