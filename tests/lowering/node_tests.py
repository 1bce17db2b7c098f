"""Runs ONNX's own node tests through torch-mlir and generated C, and counts how each ends.

Starting Python and a C compiler for each of 2,000 tests would take an hour. So this process does
the import step with mlkiln's own code, and joins tests into larger models. `mlkiln run` does the
rest. A joined model that fails is halved until each failure stands alone. Values are compared here,
with the tolerance that each test states. A test that passes must also pass the check that a build
makes by default, on its own inputs and on seeded ones. Each test in node_tests_passed.txt must pass;
`--record` adds those that have come to.
"""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.compose
from kiln_onnx.fold import KERNELS, is_plain
from kiln_onnx.importer import import_model
from kiln_onnx.prepare import prepare
from kiln_onnx.value import Refused
from kiln_reference.of_onnx import expectation
from kiln_reference.seeded import seeded_inputs
from kiln_reference.values import NoReference, is_integer
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

COMMON = re.compile(
    "Abs|Add|ArgMax|ArgMin|Attention|AveragePool|BatchNormalization|Cast|Ceil|Clip|Concat|Constant"
    "|ConstantOfShape|Conv|ConvTranspose|Cos|CumSum|DepthToSpace|Div|Dropout|Einsum|Elu|Equal|Erf|Exp"
    "|Expand|Flatten|Floor|Gather|GatherElements|GatherND|Gelu|Gemm|GlobalAveragePool|GlobalMaxPool"
    "|Greater|GroupNormalization|HardSigmoid|HardSwish|Identity|InstanceNormalization|LRN"
    "|LayerNormalization|LeakyRelu|Less|Log|LogSoftmax|MatMul|Max|MaxPool|Mean|Min|Mish|Mul|Neg|PRelu"
    "|Pad|Pow|RMSNormalization|Range|Reciprocal|ReduceL2|ReduceMax|ReduceMean|ReduceMin|ReduceSum|Relu"
    "|Reshape|Resize|RotaryEmbedding|ScatterND|Selu|Shape|Sigmoid|Sin|Slice|Softmax|Softplus"
    "|SpaceToDepth|Split|Sqrt|Squeeze|Sub|Sum|Swish|Tanh|Tile|TopK|Transpose|Trilu|Unsqueeze|Where"
)
"""The operators of common CNNs and transformers."""

PRIMITIVES = KERNELS.keys() | {"AveragePool", "Conv", "MatMul", "MaxPool", "Relu", "Sigmoid", "Tanh"}
PASSING = Path(__file__).with_name("node_tests_passed.txt")
WIDER: dict[str, Any] = {
    "float16": ("f4", ("float16[", "float["), ("<to: int = 10>", "<to: int = 1>")),
    "float32": ("f8", ("float[", "double[")),
}
"""For a type, the next wider one, and what to replace in a model's text to get there."""
FLAGS = ["-O0", "-Wall", "-Wextra", "-Werror", *os.environ.get("MLKILN_TEST_CFLAGS", "").split()]
NODES_PER_MODEL = 400
TORCH_MLIR_STEPS = {"import", "torch", "convert", "finalize", "verify", "print"}

PASSED, WRONG = "passed", "WRONG VALUES"
REFUSED, GENERATOR, TORCH_MLIR = (
    "refused by mlkiln's import",
    "refused by the C generator",
    "failed in torch-mlir",
)
MISSED, NO_REFERENCE = "MISSED", "asks for values"
UNCHECKED = "built, but .npy cannot hold its values"
UNATTAINABLE = "equal to ONNX's reference evaluator, which misses the expected values too"
FINER = "within the tolerance of the same graph in a wider type, but not of the expected values"


@dataclass
class Test:
    case: Any
    inputs: list[Any]
    expected: list[Any]
    model: Any = None
    verdict: str = ""
    reason: str = ""
    checks: dict[str, str] = field(default_factory=dict)
    """How the default check ends, by the kind of its inputs."""

    @property
    def is_plain(self) -> bool:
        return all(isinstance(x, np.ndarray) and is_plain(x.dtype) for x in self.inputs + self.expected)

    @property
    def op(self) -> str:
        nodes = self.case.model.graph.node
        return str(nodes[0].op_type) if len(nodes) == 1 and "_expanded" not in self.case.name else ""

    @property
    def is_float(self) -> bool:
        return self.is_plain and any("float" in x.dtype.name for x in self.inputs + self.expected)


def as_array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def load(case: Any) -> Test:
    inputs, expected = ([as_array(x) for x in side] for side in case.data_sets[0])
    test = Test(case, inputs, expected)
    names = (declared.name for declared in case.model.graph.input)
    shapes = {name: list(x.shape) for name, x in zip(names, inputs, strict=False) if test.is_plain}
    try:
        test.model = prepare(onnx.ModelProto.FromString(case.model.SerializeToString()), shapes, True, "", for_c=True)
    except Refused as refusal:
        test.verdict, test.reason = REFUSED, str(refusal)
    return test


def groups(tests: list[Test]) -> Iterator[list[Test]]:
    """Tests that will probably pass, joined by opset; the others alone."""
    filling: dict[int, list[Test]] = collections.defaultdict(list)
    for test in (test for test in tests if not test.verdict):
        if not test.is_plain or any(node.op_type not in PRIMITIVES for node in test.model.graph.node):
            yield [test]
            continue
        opset = next(item.version for item in test.model.opset_import if not item.domain)
        filling[opset].append(test)
        if sum(len(member.model.graph.node) + 5 for member in filling[opset]) > NODES_PER_MODEL:
            yield filling.pop(opset)
    yield from filling.values()


def joined(tests: list[Test]) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=tests[0].model.opset_import)
    for number, test in enumerate(tests):
        graph = test.model.graph
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(graph, f"t{number}_") if number else graph)
    model.graph.name = "main"
    return model


def attempt(tests: list[Test], mlkiln: str, folder: Path) -> tuple[str, str] | None:
    """Gives each test its verdict, or says why they could not be run."""
    try:
        with open(folder / "model.mlirbc", "wb") as file:
            import_model(joined(tests)).write_bytecode(file)
    except Refused as refusal:
        return TORCH_MLIR, str(refusal)
    (folder / "Build.toml").write_text(f'[c.test]\nmodel = "model.mlirbc"\nflags = {FLAGS}\n')
    runs = all(test.is_plain for test in tests)
    command = [mlkiln, "run" if runs else "build", "test"]
    for number, value in enumerate(x for test in tests if runs for x in test.inputs):
        save(folder / f"x{number}.npy", value)
        command += ["--input", f"x{number}.npy"]
    outputs = [folder / f"y{n}.npy" for n in range(sum(len(test.expected) for test in tests if runs))]
    command += [word for path in outputs for word in ("--output", path.name)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        failed = re.search(r"test:(\w+) failed: (.*(?:\n.*)?)", done.stderr)
        step, reason = failed.groups() if failed else ("", done.stderr[-300:])
        return TORCH_MLIR if step in TORCH_MLIR_STEPS else GENERATOR, reason
    if not runs:
        return UNCHECKED, ""
    results = map(np.load, outputs)
    for test in tests:
        got = [next(results) for _ in test.expected]
        test.reason = differences(got, test.expected, test.case)
        test.verdict = explain(test, got) if test.reason else PASSED
        if test.verdict == PASSED:
            test.checks["own inputs"] = default_check(test, test.inputs, got)
    drawn = [seeded(test) for test in tests]
    for number, value in enumerate(x for test, own in zip(tests, drawn, strict=True) for x in own or test.inputs):
        save(folder / f"x{number}.npy", value)
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    results = map(np.load, outputs)
    for test, inputs in zip(tests, drawn, strict=True):
        got = [next(results) for _ in test.expected]
        if test.verdict == PASSED:
            test.checks["seeded inputs"] = NO_REFERENCE if inputs is None else default_check(test, inputs, got)
    return None


def save(path: Path, value: Any) -> None:
    np.save(path, value.astype("f4") if value.dtype.name == "bfloat16" else value)


def seeded(test: Test) -> list[Any] | None:
    shapes = {declared.name: list(x.shape) for declared, x in zip(test.case.model.graph.input, test.inputs, strict=False)}
    try:
        return seeded_inputs(test.case.model, shapes, 0) if test.verdict == PASSED else None
    except NoReference:
        return None


def default_check(test: Test, inputs: list[Any], got: list[Any]) -> str:
    """Compares as the node `NAME:check` does, with the same reference."""
    try:
        outputs, allowances = expectation(test.case.model, inputs)
    except NoReference:
        return NO_REFERENCE
    for ours, theirs, allowed in zip(got, outputs, allowances, strict=True):
        tolerance = 0 if is_integer(theirs) else 1e-4
        if ours.shape != theirs.shape:
            return MISSED
        if not np.isclose(ours.astype("f8"), theirs.astype("f8"), tolerance, tolerance + allowed, True).all():
            return MISSED
    return PASSED


def explain(test: Test, got: list[Any]) -> str:
    return UNATTAINABLE if is_unattainable(test, got) else FINER if is_finer(test, got) else WRONG


def is_finer(test: Test, got: list[Any]) -> bool:
    """Expected values carry the rounding of each step of numpy's, where we keep some more exactly."""
    floats = {x.dtype.name for x in test.inputs + test.expected if x.dtype.kind == "f"}
    if len(floats) != 1 or not floats <= WIDER.keys():
        return False
    dtype, *renamings = WIDER[floats.pop()]
    text = onnx.printer.to_text(test.case.model)
    for old, new in renamings:
        text = text.replace(old, new)
    model = onnx.parser.parse_model(text)
    wide = [x.astype(dtype) if x.dtype.kind == "f" else x for x in test.inputs]
    inputs = {declared.name: x for declared, x in zip(model.graph.input, wide, strict=True)}
    return not differences([x.astype(dtype) for x in got], ReferenceEvaluator(model).run(None, inputs), test.case)


def is_unattainable(test: Test, got: list[Any]) -> bool:
    """An expanded test expects its operator's values, which its own graph may round away."""
    if "_expanded" not in test.case.name:
        return False
    model = test.case.model
    inputs = {declared.name: x for declared, x in zip(model.graph.input, test.inputs, strict=False)}
    reference = [np.asarray(x) for x in ReferenceEvaluator(model).run(None, inputs)]
    return bool(differences(reference, test.expected, test.case)) and not differences(got, reference, test.case)


def differences(got: list[Any], expected: list[Any], case: Any) -> str:
    return "; ".join(filter(None, (difference(*pair, case) for pair in zip(got, expected, strict=True))))


def difference(got: Any, expected: Any, case: Any) -> str:
    rtol = case.rtol
    if expected.dtype.name == "bfloat16":
        expected, rtol = expected.astype("f4"), max(rtol, 2**-6)  # As in ONNX's own runner.
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{got.dtype}{got.shape} is not {expected.dtype}{expected.shape}"
    same = got == expected
    if expected.dtype.kind == "f":
        same = np.isclose(got.astype("f8"), expected.astype("f8"), rtol, case.atol, equal_nan=True)
    return "" if same.all() else f"{(~same).sum()} of {same.size}: {got[~same][:3]} for {expected[~same][:3]}"


def judge(tests: list[Test], mlkiln: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        failure = attempt(tests, mlkiln, Path(folder))
    if failure and len(tests) > 1:
        judge(tests[: len(tests) // 2], mlkiln)
        judge(tests[len(tests) // 2 :], mlkiln)
    elif failure:
        tests[0].verdict, tests[0].reason = failure[0], " ".join(failure[1].split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mlkiln", help="the binary")
    parser.add_argument("--every", type=int, default=1, help="take only every so many tests, besides Conv's")
    parser.add_argument("--match", default="", help="take only tests whose names match")
    parser.add_argument("--record", action="store_true", help=f"add the tests that pass to {PASSING.name}")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    chosen = [
        case
        for number, case in enumerate(cases)
        if number % arguments.every == 0 or [node.op_type for node in case.model.graph.node] == ["Conv"]
    ]
    tests = [load(case) for case in chosen if re.search(arguments.match, case.name)]
    for group in groups(tests):
        judge(group, arguments.mlkiln)
        for test in (test for test in group if test.verdict != PASSED):
            print(f"{test.case.name}: {test.verdict}: {test.reason[:200]}", file=sys.stderr, flush=True)
    for test in (test for test in tests if test.verdict == REFUSED):
        print(f"{test.case.name}: {test.verdict}: {test.reason[:200]}", file=sys.stderr)
    checks = [(test.case.name, *check) for test in tests for check in test.checks.items()]
    for name, inputs, ending in (check for check in checks if check[2] != PASSED):
        print(f"{name}: the default check on {inputs}: {ending}", file=sys.stderr)
    subsets = {
        "all": tests,
        "common": [test for test in tests if test.is_float and COMMON.fullmatch(test.op)],
        "conv": [test for test in tests if test.op == "Conv"],
    }
    counts = {name: collections.Counter(test.verdict for test in part) for name, part in subsets.items()}
    for inputs in ("own inputs", "seeded inputs"):
        counts[f"check on {inputs}"] = collections.Counter(check[2] for check in checks if check[1] == inputs)
    print(json.dumps({name: {"tests": count.total(), **count} for name, count in counts.items()}, indent=1))
    listed = set(PASSING.read_text().split())
    passed = {test.case.name for test in tests if test.verdict == PASSED}
    if arguments.record:
        PASSING.write_text("".join(f"{name}\n" for name in sorted(listed | passed)))
    must_pass = listed & {test.case.name for test in tests} | listed - {case.name for case in cases}
    if slipped := sorted(must_pass - passed):
        sys.exit(f"these are in {PASSING.name}, and do not pass: {', '.join(slipped)}")
    if any(check[2] == MISSED for check in checks):
        sys.exit("the default check refuses a right model")


if __name__ == "__main__":
    main()
