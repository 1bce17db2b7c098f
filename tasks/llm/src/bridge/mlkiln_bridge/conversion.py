"""One of upstream's converters, set up by its own `llm_convert.py` and stopped before it runs."""

import contextlib
import copy
import functools
import os
import re
import runpy
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import configs, corrections, modules, refusals
from .hooks import upstream
from .tracing import Trace

ROOT = Path(os.environ["TPUC_ROOT"])
CONFIG = "config"
PIECES = "pieces"


def base_class() -> Any:
    """`LlmConverter`. The real `tpu_mlir/__init__.py` is kept out: it looks for an install by pip."""
    if "tpu_mlir" not in sys.modules:
        package = types.ModuleType("tpu_mlir")
        package.__path__ = [str(ROOT)]
        sys.modules["tpu_mlir"] = package
    return upstream("LlmConverter").LlmConverter


@contextlib.contextmanager
def own_tensor_names(made: list[Any]) -> Iterator[None]:
    """InternVL's converter renames tensors in a table that all share. The one `made` within gets a copy."""
    shared = upstream("LlmInfo").COMMON_INFO
    names = dict(shared.weights)
    try:
        yield
        if shared.weights != names:
            made[0].model_info = copy.deepcopy(shared)
    finally:
        shared.weights.update(names)


class Conversion:
    """A converter that is ready to run. Its methods change it, so call one in each fork."""

    def __init__(self, arguments: Sequence[str]) -> None:
        base, made = base_class(), list[Any]()
        base.run = lambda converter: made.append(converter)
        corrections.accept_loaders(base)
        self.trace = Trace()
        script = str(ROOT / "python/tools/llm_convert.py")
        # Without a folder the script prints the one that it chose. `enter` names the real one.
        sys.argv = [script, *arguments, "--out_dir=unused"]
        # A GGUF file has no config.json, and leaves these as they are.
        self.family, self.config = "", configs.Level()
        with self.trace.new_loaders(), self.completed_config(), own_tensor_names(made):
            runpy.run_path(script, run_name="__main__")
        [self.converter] = made
        self.converter.module_edits = []
        self.is_gguf = hasattr(self.converter.loader.model, "tensor_map")
        if self.is_gguf:
            self.corrected = corrections.correct_gguf(self.converter, base)
        else:
            self.corrected = corrections.correct_folder(self.converter, base, self.family, self.config)

    @contextlib.contextmanager
    def completed_config(self) -> Iterator[None]:
        """Within, config.json is completed and checked before a converter is chosen for it."""
        reader = upstream("transformers_compat")
        load = reader.load_auto_config

        def load_completed(path: str, **options: Any) -> Any:
            stated = load(path, **options).to_dict()
            self.family, self.config = stated["model_type"], configs.complete(stated)
            self.trace.family = self.family
            refusals.check_config(self.family, self.config)
            return reader.Config(self.config)

        reader.load_auto_config = load_completed
        try:
            yield
        except RuntimeError as error:
            # llm_convert.py wraps whatever the reading raises.
            raise error.__cause__ if isinstance(error.__cause__, refusals.Refused) else error from None
        finally:
            reader.load_auto_config = load

    def enter(self, folder: Path) -> None:
        """Sends all that the converter writes to `folder`."""
        converter = self.converter
        converter.out_dir = str(folder)
        converter.config_dir, converter.bmodel_dir = str(folder / CONFIG), str(folder / PIECES)
        os.mkdir(converter.config_dir)
        os.mkdir(converter.bmodel_dir)
        os.chdir(converter.bmodel_dir)

    def survey(self) -> dict[str, Any]:
        """What the converter would do, without generating anything."""
        converter = self.converter
        own_ends = corrections.has_own_ends(converter, base_class())
        return {
            "converter": type(converter).__name__,
            "model_type": converter.model_type,
            "layers": converter.num_layers,
            "hidden": converter.hidden_size,
            "vocab": converter.vocab_size,
            "quantize": converter.quantize,
            "dynamic": converter.dynamic,
            "own_ends": own_ends,
            "corrected": self.corrected,
            "tensors": sorted(self.trace.names()),
            "copies": self.trace.copies(),
            "unneeded": corrections.unneeded(converter, self.trace.names()),
            "reads": sorted(self.trace.reads),
            "groups": list(self.groups()),
            "pieces": self.pieces(),
        }

    def groups(self) -> dict[str, Callable[[], None]]:
        """The generators, as `gen_all_mlir` would run them."""
        converter = self.converter
        groups = {
            re.sub(r"^gen_|_mlir$", "", generate.__name__): generate for generate in converter.all_gen_mlirs
        }
        if converter.do_vit:
            groups["vit"] = converter.gen_vit_mlir
        groups["ends"] = converter.gen_embedding_lmhead_mlir
        if not converter.lmhead_with_topk:
            groups["sampling"] = converter.gen_sample_head_mlir
        for layer in range(converter.num_layers):
            groups[f"block_{layer}"] = functools.partial(converter.gen_block_mlir, layer)
        if self.is_gguf:
            groups[CONFIG] = converter.gen_config
        return groups

    def pieces(self) -> list[dict[str, Any]]:
        """The pieces with their flags for `model_deploy.py`, in the order of combining."""
        converter, flags = self.converter, dict[str, list[str]]()

        def note(command: list[str], _log: str) -> None:
            words = " ".join(command).split()
            words = words[words.index("model_deploy.py") + 1 :]
            words = words[: words.index("&&")]
            flags[Path(words[words.index("--model") + 1]).stem] = words

        # `compile_all` asks for these files before it lists a piece, and deletes every .npz.
        empty = Path("../empty").resolve()
        for layer in range(converter.num_layers):
            name = f"block_kv_{layer}"
            for file in (f"{name}/{name}.mlir", f"block_cache_{layer}/io_alone_config.json"):
                (empty / file).parent.mkdir(parents=True)
                (empty / file).touch()
        os.chdir(empty)
        converter.bmodel_dir = "."
        converter.add_task = note
        converter.execute_tasks = converter.combine = lambda: None
        converter.vit_quantize = converter._detect_vit_quantize()
        converter.compile_all()
        counted, shared = converter.all_bmodels, converter.all_bmodels_without_bytes
        order = {name: index for index, name in enumerate(flags)}
        pieces = [
            {"name": Path(path).stem, "flags": flags[Path(path).stem], "counts": path in counted}
            for path in counted + shared
        ]
        return sorted(pieces, key=lambda piece: order[piece["name"]])

    def generate(self, group: str) -> dict[str, Any]:
        """Runs one generator. Gives its modules, and the tensors that it read."""
        converter, trace = self.converter, self.trace
        generate = self.groups()[group]
        # The check that upstream makes here comes below, after the corrections.
        converter.save_mlir_module = modules.save
        trace.restart()
        corrections.check_packed_reads(converter, self.is_gguf)
        before = dict(vars(converter))
        generate()
        if group == "ends":
            corrections.complete_lm_head(converter, base_class())
        # glm4v leaves a table for the runtime among its pieces.
        for table in Path().glob("*.npy"):
            table.rename(Path(converter.config_dir, table.name))
        archives = {
            path.stem: modules.finish(path.resolve(), converter.module_edits)
            for path in sorted(Path().glob("*/*.mlir"))
            if path.stem == path.parent.name
        }
        # A generator that changes the converter may decide how its pieces are compiled.
        changed = any(name not in before or before[name] is not now for name, now in vars(converter).items())
        pieces = self.pieces() if changed or self.is_gguf else []
        return {
            "modules": archives,
            "flags": {p["name"]: p["flags"] for p in pieces if p["name"] in archives},
            "reads": sorted(trace.reads),
        }
