"""Where upstream reads a GGUF file wrongly. Each correction says what it changed, if anything."""

import math
import re
from typing import Any

import numpy as np


def untie_output(converter: Any) -> str | None:
    """Most GGUF architectures are taken to be tied, even with an `output.weight` of their own."""
    loader = converter.loader.model
    lm_head = converter.model_info.weights["LMHEAD"]
    used = None if converter.tie_word_embeddings else loader._map_key_to_gguf(f"{lm_head}.weight")
    if "output.weight" not in loader.tensor_map or used == "output.weight":
        return None
    loader._regex_map.insert(0, (re.compile(rf"{re.escape(lm_head)}(?:\.weight)?$"), "output.weight"))
    converter.tie_word_embeddings = False
    return "lm_head is output.weight, where llm_convert.py takes the embedding"


def use_norm_epsilon(converter: Any) -> str | None:
    """The epsilon of a GGUF file's RMS norms is looked for under the key of layer norms."""
    stated = converter.loader.model.metadata.get("rms_norm_eps")
    if not stated or math.isclose(stated, converter.rms_norm_eps, rel_tol=1e-6):
        return None
    assumed, converter.rms_norm_eps = converter.rms_norm_eps, float(f"{stated:.7g}")
    return f"the norms' epsilon is the file's {stated:.7g}, where llm_convert.py takes {assumed:g}"


def restore_rotary_order(converter: Any) -> str | None:
    """A llama GGUF file has the two halves of each query and key head interleaved.

    The blocks rotate halves, so the rows are put back. A row is quantised on its own.
    """
    loader = converter.loader.model
    if loader.arch != "llama":
        return None
    for name, tensor in list(loader.tensor_map.items()):
        if re.fullmatch(r"blk\.\d+\.attn_[qk]\.(weight|bias)", name):
            loader.tensor_map[name] = Deinterleaved(tensor, converter.head_dim)
    return "query and key rows are put back in order, which llm_convert.py leaves interleaved"


class Deinterleaved:
    """A GGUF tensor with each head's even rows before its odd ones."""

    def __init__(self, tensor: Any, head_dim: int) -> None:
        self._tensor, self._head_dim = tensor, head_dim

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._tensor, name)
        if name != "data":
            return value
        pairs = value.reshape(-1, self._head_dim // 2, 2, *value.shape[1:])
        return np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(value.shape)


ALL = (untie_output, use_norm_epsilon, restore_rotary_order)
