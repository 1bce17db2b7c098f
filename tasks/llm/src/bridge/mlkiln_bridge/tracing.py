"""Records what a generator looks at: the checkpoint's tensors, and the converter's own state.

mlkiln keys the generator's result on exactly those. The state is all that the command line and
config.json amount to, so a block that never looks at the image size does not depend on it.
"""

import contextlib
import dataclasses
import enum
import hashlib
import importlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

#: Attributes that only say where files are.
PLACES = {"model_path", "model_name", "out_dir", "out_bmodel", "bmodel_dir", "config_dir"}
#: Attributes that depend on the machine, and only say how much runs at once.
LOCAL = {"max_workers"}


class Trace:
    """The names that were looked up, whether or not they were found."""

    def __init__(self) -> None:
        #: Tensors whose values were read. Names, types and shapes are in every key anyway.
        self.reads: set[str] = set()
        self.state: set[str] = set()
        self.changed_state = False
        self._loader: Any = None

    @contextlib.contextmanager
    def new_loaders(self) -> Iterator[None]:
        """Traces the loaders that are made within. They are the only way to a tensor."""
        safetensors = importlib.import_module("llm.LlmLoad").LlmLoad
        gguf = importlib.import_module("llm.GGUFQuantLoad").GGUFQuantLoad
        open_files, map_tensors = safetensors.__init__, gguf._build_tensor_map

        def open_traced(loader: Any, path: str) -> None:
            open_files(loader, path)
            self._loader, read = loader, loader.read

            def read_traced(name: str) -> Any:
                self.reads.add(name)
                return read(name)

            loader.read = read_traced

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

    def restart(self, converter: Any) -> None:
        """Forgets what was read so far, and traces the attributes of `converter` too."""
        self.reads.clear()
        getattr(self._loader, "tensor_cache", {}).clear()
        family: Any = type(converter)

        def get(instance: Any, name: str) -> Any:
            if name in object.__getattribute__(instance, "__dict__") or not hasattr(family, name):
                self.state.add(name)
            return object.__getattribute__(instance, name)

        def set_(instance: Any, name: str, value: Any) -> None:
            self.changed_state = True
            object.__setattr__(instance, name, value)

        family.__getattribute__, family.__setattr__ = get, set_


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
    def __init__(self, tensor: Any, reads: set[str]) -> None:
        self._tensor, self._reads = tensor, reads

    def __getattr__(self, name: str) -> Any:
        if name == "data":
            self._reads.add(self._tensor.name)
        return getattr(self._tensor, name)


def fingerprints(converter: Any, arguments: Sequence[str]) -> dict[str, str]:
    """A digest of each attribute. A value of an unknown kind stands for the whole command line."""
    options = [word for word in arguments if not word.startswith("/")]
    # config.json is no argument, but the converter holds all of it.
    everything = repr((options, converter.config))

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | float | enum.Enum | np.generic):
            return repr(value)
        if isinstance(value, type | np.dtype) or type(value).__name__ == "dtype":
            return repr(value)
        if isinstance(value, dict):
            return [(plain(key), plain(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(plain(item)) for item in value)
        if hasattr(value, "__array__"):
            array = np.asarray(value)
            return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
        if inspect.ismethod(value) and value.__self__ is converter:
            return value.__name__
        if value is converter.loader:
            # Its tensors are traced one by one, and it uses its `args` only while it is made.
            skipped = {"model", "model_path", "args"}
            return plain({key: item for key, item in vars(value).items() if key not in skipped})
        ours = type(value).__module__.split(".")[0] in ("llm", "tpu_mlir")
        if hasattr(value, "__dict__") and (ours or dataclasses.is_dataclass(value)):
            return type(value).__name__, plain(vars(value))
        return everything

    state = {name: value for name, value in vars(converter).items() if name not in PLACES | LOCAL}
    return {name: hashlib.sha256(repr(plain(value)).encode()).hexdigest() for name, value in state.items()}
