"""Loads a torch.export program without running code that the file brings.

torch.export.load trusts its file. It unpickles weights, constants and example inputs, opens
AOTInductor's shared libraries, evaluates the text of symbolic sizes and of guards, imports the
modules that a tree of arguments names, and pastes names into Python source. Each of those is closed
here at the point where torch does it, so that no second reader of the zip can see other content.
"""

import ast
import json
import logging
import pickle
import re
import zipfile
from typing import Any, NoReturn

import sympy
import torch
from torch._export.serde import serialize
from torch.utils._sympy import functions

PLAIN = re.compile(r"[\w .,:/+*<>-]*")
"""Text that can neither end a string nor call anything."""

NAME = re.compile(r"\w*")
OPERATOR = re.compile(
    r"torch\.ops\.(?!\w+\.(from_file|save)\b)(aten|prims|quantized\w*|torchvision)\.\w+\.[a-zA-Z]\w*"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan|flex_attention|out_dtype"
    r"|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|_operator\.(getitem|add|sub|mul|neg|pos|abs|pow|mod|floordiv|truediv|[lr]shift|eq|ne|[lg][te]|and_|or_)"
    r"|math\.(trunc|floor|ceil)|torch\._?sym_[a-z]+"
)
ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Tuple),
    *(ast.Name, ast.keyword, ast.Load, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
ATTRIBUTES = {"size", "stride", "storage_offset", "shape", "ndim", "floor", "ceil", "trunc", "sqrt", "inf"}
ATTRIBUTES |= {"sym_float", "sym_max", "sym_min", "_sym_sqrt"}
BUILTINS = {"abs", "float", "int", "len", "max", "min", "round"}


class Refused(Exception):
    """The message is for the user."""


def refuse(what: str) -> NoReturn:
    raise Refused(
        f"loading it could run code: it holds {what}\n"
        "export it with tensors and ATen operators alone; or if you trust the file, set `trust_remote_code = true`"
    )


def is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        found = getattr(functions, node.func.id, None) or getattr(sympy, node.func.id, None)
        return node.func.id in BUILTINS or (isinstance(found, type) and issubclass(found, sympy.Basic))
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute)
    if isinstance(node, ast.Attribute):
        return node.attr in ATTRIBUTES
    if isinstance(node, ast.Constant):
        return not isinstance(node.value, str | bytes) or bool(re.fullmatch(r"[\w.+-]*", str(node.value)))
    return isinstance(node, ARITHMETIC)


def check_expression(text: str) -> None:
    try:
        is_safe = not re.search(r'["#\\\r\n]', text) and all(
            map(is_arithmetic, ast.walk(ast.parse(text, mode="eval")))
        )
    except SyntaxError:
        is_safe = False
    if not is_safe:
        refuse(f"the expression {text[:80]!r}, which is more than arithmetic")


def check_text(text: str, key: str, in_node: bool) -> None:
    if key in ("expr_str", "guards_code"):
        check_expression(text)
    elif key in ("target", "as_operator"):
        if not OPERATOR.fullmatch(text):
            refuse(f"a call of {text[:80]!r}")
    elif key in ("in_spec", "out_spec", "context") and text.lstrip().startswith(("[", "{", '"')):
        check(json.loads(text))
    elif key in ("as_string", "as_strings") and in_node:
        return  # An operator's argument is written with repr.
    elif not (NAME if key in ("name", "as_name", "forward_arg_names") else PLAIN).fullmatch(text):
        refuse(f"the name {text[:80]!r}, which torch would paste into Python source")


def check(value: Any, key: str = "", in_node: bool = False) -> None:
    """Refuses any text below `value`, the content of the field `key`, that is more than data."""
    if isinstance(value, str):
        check_text(value, key, in_node)
    elif isinstance(value, list | tuple | set):
        for item in value:
            check(item, key, in_node)
    elif isinstance(value, dict):
        for field, item in value.items():
            if field in ("__enum__", "default_factory_module"):
                refuse("an argument whose type would be imported")
            check(field, "expr_str" if key == "range_constraints" else "")
            if field not in ("fqn", "metadata", "torch_version"):
                check(item, field, field == "nodes" or (in_node and field != "graph"))


def distrust_files() -> None:
    """Makes this process's torch refuse whatever in a file could run."""
    if torch.__version__ < "2.6":
        refuse(f"pickles, which torch {torch.__version__} cannot read safely, as 2.6 can")
    unpickle = torch.load
    deserialize = serialize.ExportedProgramDeserializer.deserialize

    def load_tensors(file: Any, *given: Any, **named: Any) -> Any:
        try:
            loaded = unpickle(file, *given, **named | {"weights_only": True})
        except pickle.UnpicklingError:
            refuse("a pickle of more than tensors")
        check_keys_and_strings(loaded)
        return loaded

    def deserialize_data(self: Any, program: Any, *given: Any, **named: Any) -> Any:
        check(json.loads(json.dumps(serialize._dataclass_to_dict(program), cls=serialize.EnumEncoder)))
        return deserialize(self, program, *given, **named)

    def refuse_library(*_: Any, **__: Any) -> NoReturn:
        refuse("a library compiled by AOTInductor")

    setattr(refuse_library, "load_metadata_from_package", refuse_library)  # noqa: B010
    for owner, name, replacement in (
        (torch, "load", load_tensors),
        (torch._C, "_pickle_load_obj", lambda _: refuse("a pickled object")),
        (torch._C._aoti, "AOTIModelPackageLoader", refuse_library),
        (serialize.ExportedProgramDeserializer, "deserialize", deserialize_data),
    ):
        setattr(owner, name, replacement)


def check_keys_and_strings(value: Any) -> None:
    """The keys and strings of the example inputs become a part of the guards' source."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple | set):
        for item in value:
            check_keys_and_strings(item)
    elif isinstance(value, str | bytes):
        check_text(str(value), "", False)


def load(path: str, is_trusted: bool) -> Any:
    if not zipfile.is_zipfile(path):
        raise Refused("it is damaged or cut short: a .pt2 file is a zip archive, and this is none")
    logging.disable(logging.WARNING)
    if not is_trusted:
        distrust_files()
    try:
        return torch.export.load(path)
    except Refused:
        raise
    except Exception as error:
        raise Refused(
            f"torch {torch.__version__} cannot load it: {error}\nif another version saved it, "
            "name that environment as `torch_python` in [toolchain]"
        ) from error
