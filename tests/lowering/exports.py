"""Writes net.pt2, and copies of it that create the file MARK if they are loaded with trust.

Usage: exports.py MARK
It then loads each copy as mlkiln does, and fails unless all are refused.
"""

import io
import json
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from load_export import Refused, load

MARK = sys.argv[1]
CODE = f"open({MARK!r}, 'w')"


class Net(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(50, 8)
        self.linear = torch.nn.Linear(8, 6)

    def forward(self, x: Any, ids: Any) -> Any:
        y = self.linear(x + self.table(ids)).relu()
        return {"scores": y.softmax(-1), "best": y.argmax(-1)}


class Marker:
    def __reduce__(self) -> Any:
        return open, (MARK, "w")


def copy_with(name: str, ending: str, change: Callable[[bytes], bytes]) -> str:
    with zipfile.ZipFile("net.pt2") as source, zipfile.ZipFile(name, "w") as copy:
        for entry in source.namelist():
            content = source.read(entry)
            copy.writestr(entry, change(content) if entry.endswith(ending) else content)
    return name


def with_text(name: str, old: str, new: str) -> str:
    def replace(content: bytes) -> bytes:
        assert old.encode() in content, old
        return content.replace(old.encode(), new.encode(), 1)

    return copy_with(name, "models/model.json", replace)


def with_pickle(content: bytes) -> bytes:
    arguments, keywords = torch.load(io.BytesIO(content))
    buffer = io.BytesIO()
    torch.save(((Marker(), *arguments[1:]), keywords), buffer)
    return buffer.getvalue()


def with_guard(content: bytes) -> bytes:
    return json.dumps(json.loads(content) | {"guards_code": [CODE]}).encode()


torch.manual_seed(0)
batch = {0: torch.export.Dim("batch")}
examples = (torch.randn(4, 8), torch.tensor([3, 49, 0, 7]))
torch.export.save(torch.export.export(Net(), examples, dynamic_shapes=(batch, batch)), "net.pt2")
for path in [
    copy_with("pickle.pt2", "sample_inputs/model.pt", with_pickle),
    copy_with("guard.pt2", "models/model.json", with_guard),
    with_text("size.pt2", '"expr_str": "', f'"expr_str": "{CODE} and '),
    with_text("name.pt2", '"forward_arg_names": ["x", "ids"', f'"forward_arg_names": ["x", "ids={CODE}"'),
    with_text("call.pt2", "torch.ops.aten.relu.default", "torch.os.system"),
    with_text("import.pt2", r"\\\"scores\\\"", r"{\\\"__enum__\\\": 1, \\\"fqn\\\": \\\"this:s\\\"}"),
]:
    try:
        load(path, False)
        sys.exit(f"{path} was loaded")
    except Refused as refusal:
        assert "trust_remote_code" in str(refusal), f"{path}: {refusal}"
    assert not Path(MARK).exists(), path
