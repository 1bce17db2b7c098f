"""Records which tensors of the checkpoint are read, so that a result is keyed on those alone."""

import contextlib
import importlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

GEMMA3_HEAD = (r"(language_model\.)?lm_head", "language_model.model.lm_head")

#: By `model_type`, how a tensor's name may start, and the start that the converter asks for instead.
PREFIXES = {
    "gemma3": [
        GEMMA3_HEAD,
        (r"model\.language_model", "language_model.model"),
        (r"model\.multi_modal_projector", "multi_modal_projector"),
        (r"(model\.)?vision_tower(\.vision_model)?", "vision_tower.vision_model"),
    ],
    "gemma3_text": [GEMMA3_HEAD, ("model", "language_model.model")],
    "qwen2_vl": [(r"model\.language_model", "model"), (r"model\.visual", "visual")],
}


class Trace:
    """The tensors that were asked for, whether or not they were found."""

    def __init__(self) -> None:
        #: Tensors whose values were read. Names, types and shapes are in every key anyway.
        self.reads: set[str] = set()
        #: The `model_type`, which must be set before a loader is made.
        self.family = ""
        self._loader: Any = None

    @contextlib.contextmanager
    def new_loaders(self) -> Iterator[None]:
        """Traces the loaders that are made within. They are the only way to a tensor."""
        safetensors = importlib.import_module("llm.LlmLoad").LlmLoad
        gguf = importlib.import_module("llm.GGUFQuantLoad").GGUFQuantLoad
        open_files, map_tensors = safetensors.__init__, gguf._build_tensor_map

        def open_traced(loader: Any, path: str) -> None:
            open_files(loader, path)
            self._loader, read, is_exist = loader, loader.read, loader.is_exist
            # A trainer may have stored the tensors under longer names than the converter asks for.
            stored = json.loads(Path(path, "model.safetensors.index.json").read_bytes())["weight_map"]
            for start, asked in PREFIXES.get(self.family, ()):
                for name, whole in ({name: name for name in loader.key_to_file} | stored).items():
                    stored.setdefault(re.sub(rf"^{start}(?=\.)", asked, name), whole)

            def read_traced(name: str) -> Any:
                self.reads.add(stored.get(name, name))
                return read(stored.get(name, name))

            loader.read = read_traced
            loader.is_exist = lambda name: is_exist(stored.get(name, name))

        def map_traced(loader: Any) -> dict[str, Any]:
            self._loader = loader
            return TensorMap(map_tensors(loader), self.reads)

        safetensors.__init__, gguf._build_tensor_map = open_traced, map_traced
        try:
            yield
        finally:
            safetensors.__init__, gguf._build_tensor_map = open_files, map_tensors

    def names(self) -> list[str]:
        """All tensors of the checkpoint."""
        loader = self._loader
        return list(loader.tensor_map if hasattr(loader, "tensor_map") else loader.key_to_file)

    def copies(self) -> list[str]:
        """The pickled tensors that share their memory with an earlier one, as a tied lm_head does."""
        first: dict[tuple[int, Any], str] = {}
        files = getattr(self._loader, "key_to_file", {})
        pickled = {name: file[name] for name, (file, is_pickle) in files.items() if is_pickle}
        return [
            name
            for name, tensor in pickled.items()
            if hasattr(tensor, "data_ptr")
            and first.setdefault((tensor.data_ptr(), tensor.shape), name) != name
        ]

    def restart(self) -> None:
        """Forgets what was read so far."""
        self.reads.clear()
        getattr(self._loader, "tensor_cache", {}).clear()


class TensorMap(dict[str, Any]):
    """The tensors of GGUF files, which note it when their data is used."""

    def __init__(self, tensors: dict[str, Any], reads: set[str]) -> None:
        super().__init__(tensors)
        self._reads = reads

    def __getitem__(self, name: str) -> Any:
        return TracedTensor(super().__getitem__(name), self._reads)

    def get(self, name: str, default: Any = None) -> Any:
        tensor = super().get(name)
        return default if tensor is None else TracedTensor(tensor, self._reads)


class TracedTensor:
    """A tensor of a GGUF file that adds its name to `reads` when its data is used."""

    def __init__(self, tensor: Any, reads: set[str]) -> None:
        self._tensor, self._reads = tensor, reads

    def __getattr__(self, name: str) -> Any:
        if name == "data":
            self._reads.add(self._tensor.name)
        return getattr(self._tensor, name)
