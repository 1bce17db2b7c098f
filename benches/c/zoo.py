"""zoo MLKILN FOLDER NAME...: times the C of each FOLDER/NAME.onnx beside onnxruntime, on one thread.

The two take turns in this process, and the first decile of each one's processor times counts: other
programs add time, and a virtual machine's clock now and then misses some. A second copy of the C, with a
clock around each kernel, gives the time by op.
"""

import collections
import ctypes
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import layers
import numpy as np
import onnxruntime

SHAPES = {
    "magika": [1, 2048],
    "minilm": [1, 128],
    "ocr_cls": [1, 3, 48, 192],
    "ocr_det": [1, 3, 320, 320],
    "ocr_rec": [1, 3, 48, 320],
}
"""For the models whose inputs are dynamic, the shape of each input."""

INTEGERS = {"tensor(int32)": np.int32, "tensor(int64)": np.int64}
QUANTISED = ("_qdq", "_qlinear", "_dynamic")
SECONDS_OF_RUNS = 0.5
KINDS = (
    "depthwise",
    "convolution",
    "dot_general",
    "reduce_window",
    "reduce",
    "exponential",
    "gather",
    "concatenate",
    "pad",
    "copy",
)
"""A kernel counts as the first of these that it does, with all that is fused into it."""

CLOCK = """#define _POSIX_C_SOURCE 200112L
#include <time.h>
double seconds[1 << 16];
static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}
"""


@dataclass
class Result:
    name: str
    ours: float
    theirs: float
    error: str
    blob_bytes: int
    arena_over_live: float
    build_seconds: float
    by_op: dict[str, float]


class Subject:
    """A model in onnxruntime, with all of its optimisations, and the inputs for it."""

    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        random, self.inputs = np.random.default_rng(1), {}
        for declared in self.session.get_inputs():
            shape = SHAPES.get(file.stem.removesuffix("_dynamic"), declared.shape)
            if declared.type in INTEGERS:
                self.inputs[declared.name] = random.integers(2 if self.inputs else 256, size=shape).astype(
                    INTEGERS[declared.type]
                )
            else:
                self.inputs[declared.name] = random.standard_normal(shape, np.float32)
        self.expected = self.run()
        self.got = [np.zeros_like(output) for output in self.expected]

    def run(self) -> Any:
        return self.session.run(None, self.inputs)

    def caller(self, library: Any, arena_bytes: int) -> Callable[[], Any]:
        """A call of the C, which writes to `got`."""
        room = np.zeros(arena_bytes + 64, np.uint8)
        arrays = [room[-room.ctypes.data % 64 :], *self.inputs.values(), *self.got]
        pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]
        return lambda: library.m_run(*pointers)


def low_times(*calls: Callable[[], Any]) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < 4 or sum(times[0]) < SECONDS_OF_RUNS:
        # Each runs twice, so that one run finds the caches as the model itself has left them.
        for call, own in (pair for pair in zip(calls, times, strict=True) for _ in range(2)):
            start = time.thread_time()
            call()
            own.append(time.thread_time() - start)
    return [sorted(own)[len(own) // 10] for own in times]


def with_clocks(folder: Path) -> tuple[Any, list[str]]:
    """The C in `folder` as a library whose array `seconds` has each step's time, and each step's ops."""
    source = (folder / "m.c").read_text()
    ops = {number: does for does, number in re.findall(r"/\* (.*) \*/\nMK_\w+ void kernel_(\d+)", source)}
    steps: list[str] = []

    def timed(call: re.Match[str]) -> str:
        steps.append(ops[call[1]])
        return f"{{ const double start = now(); {call[0]} seconds[{len(steps) - 1}] = now() - start; }}"

    text = CLOCK + re.sub(r"(?m)^ +kernel_(\d+)\(.*;$", timed, source)
    flags = ["-std=c99", "-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-fPIC", "-shared"]
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["cc", *flags, "-o", library.name, *map(str, folder.glob("*.S")), "-xc", "-", "-lm"]
        subprocess.run(command, input=text, text=True, cwd=folder, check=True)
        return ctypes.CDLL(library.name), steps


def step_times(library: Any, count: int, call: Callable[[], Any]) -> Any:
    seconds = np.ctypeslib.as_array((ctypes.c_double * count).in_dll(library, "seconds"))
    return np.min([(call(), seconds.copy())[1] for _ in range(3)], 0)


def error_of(subject: Subject, mlkiln: str, file: Path, project: Path) -> str:
    """The largest difference over the range of its output, and for 8-bit models how their layers differ."""
    expected, of_layers = subject.expected, ""
    if file.stem.endswith(QUANTISED):
        found = layers.compare(mlkiln, project, file, list(subject.inputs.values()))
        expected = found.outputs
        of_layers = f"; {found.differing} of {found.count:,} differ, by up to {found.most_steps}"
    error = np.max([np.abs(a - b).max() / np.ptp(b) for a, b in zip(subject.got, expected, strict=True)])
    return f"{error:.0e}{of_layers}"


def measure(mlkiln: str, file: Path, project: Path) -> Result:
    subject = Subject(file)
    shapes = [list(array.shape) for array in subject.inputs.values()]
    keys = f"model = '{file}'\ninput_shapes = {shapes}\nbuild = 'shared'\nweights = 'blob'\ncheck = false"
    (project / "Build.toml").write_text(f"[c.m]\n{keys}\n")
    start = time.monotonic()
    subprocess.run([mlkiln, "build", "--quiet"], cwd=project, check=True)
    build_seconds, out = time.monotonic() - start, project / "out/m"
    sizes = {name: int(size) for name, size in re.findall(r"M_(\w+)_BYTES (\d+)", (out / "m.h").read_text())}
    ours, theirs = low_times(subject.caller(ctypes.CDLL(str(out / "libm.so")), sizes["ARENA"]), subject.run)
    error = error_of(subject, mlkiln, file, project)
    library, steps = with_clocks(out)
    by_op: dict[str, float] = collections.defaultdict(float)
    for ops, seconds in zip(
        steps, step_times(library, len(steps), subject.caller(library, sizes["ARENA"])), strict=True
    ):
        by_op[next((kind for kind in KINDS if kind in ops.split(", ")), "elementwise")] += seconds
    blob = (out / "m_weights.bin").stat().st_size
    return Result(file.stem, ours, theirs, error, blob, sizes["ARENA"] / sizes["LIVE"], build_seconds, by_op)


def main(mlkiln: str, folder: str, *names: str) -> None:
    print("| Model | C | onnxruntime | Ratio | Error | Blob | Arena / live | Build | Time by op |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    ratios: dict[str, list[float]] = collections.defaultdict(list)
    for name in names:
        with tempfile.TemporaryDirectory() as project:
            r = measure(mlkiln, Path(folder, f"{name}.onnx").resolve(), Path(project))
        shares = sorted(
            ((seconds / sum(r.by_op.values()), op) for op, seconds in r.by_op.items()), reverse=True
        )
        by_op = ", ".join(f"{op} {share:.0%}" for share, op in shares if share >= 0.02)
        times = f"{1e3 * r.ours:.3g} ms | {1e3 * r.theirs:.3g} ms | {r.ours / r.theirs:.2f}x"
        sizes = f"{r.blob_bytes / 1e6:.3g} MB | {r.arena_over_live:.2f}x"
        print(f"| {name} | {times} | {r.error} | {sizes} | {r.build_seconds:.0f} s | {by_op} |", flush=True)
        ratios["int8" if name.endswith(QUANTISED) else "float"].append(r.ours / r.theirs)
    for kind, each in ratios.items():
        print(f"\n{kind}: geometric mean {math.prod(each) ** (1 / len(each)):.2f}x, worst {max(each):.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
