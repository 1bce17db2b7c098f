"""Where upstream reads a GGUF file wrongly. Each correction says what it changed, if anything."""

import math
import re
import sys
from typing import Any

import numpy as np

from .refusals import Refused

#: llama.cpp's rope base for a file that states none.
DEFAULT_ROPE_BASE = 10000.0
#: A group size that divides the rows of every quantised type.
GROUP_SIZE = 32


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


def use_rope_settings(converter: Any, base: Any) -> str | None:
    """Of a file's rope settings only the base is read, and its default is not llama.cpp's."""
    loader = converter.loader.model

    def stated(key: str) -> Any:
        field = loader.reader.get_field(f"{loader.arch}.rope.{key}")
        return field.contents() if field else None

    theta, changes = stated("freq_base"), []
    if not theta:
        theta = DEFAULT_ROPE_BASE
        changes.append(f"the default rope.freq_base of {theta:g}")
    frequencies = 1.0 / theta ** (np.arange(0, converter.head_dim, 2, dtype=np.float32) / converter.head_dim)
    factor = stated("scaling.factor") or stated("scale_linear") or 1
    if factor != 1 and stated("scaling.type") != "none":
        frequencies /= factor
        changes.append(f"the rope.scaling.factor of {factor:g}")
    if "rope_freqs.weight" in loader.tensor_map:
        frequencies /= loader.tensor_map["rope_freqs.weight"].data
        changes.append("rope_freqs")
    if not changes:
        return None
    listed = " and ".join(changes)
    if type(converter).rotary_embedding is not base.rotary_embedding:
        raise Refused(f"it would ignore {listed} and give a wrong model; use a safetensors checkpoint")
    angles = np.outer(np.arange(converter.seq_length, dtype=np.float32), frequencies)
    converter.cos, converter.sin = (np.tile(turn(angles), 2)[:, None] for turn in (np.cos, np.sin))
    return f"the rotary tables follow {listed}, which llm_convert.py ignores"


def quantise_as_asked(converter: Any) -> str | None:
    """A block gets 4 or 8 bits by its matrices' type, or 16 if that is mixed, whatever `quantize` says."""
    handle, mode = converter.loader, converter.quantize
    # A converter that replaces `compile_block_args` quantises every block again by itself.
    if converter.quant_mode is None or mode == "auto" or "compile_block_args" in vars(handle):
        return None
    bits = {"w4": 4, "w8": 8}.get(mode[:2], 16)
    in_floats = handle._blocks_full_float_fallback

    def built_bits(layer: int) -> set[int]:
        if in_floats.get(layer):
            return {16}
        matrices = map(handle.model.get_tensor_info, handle._get_linear_paths_for_block(converter, layer))
        types = [info["quant_type"] for info in matrices if info and info["is_quantized"]]
        return {handle._quant_type_to_output_bits(kind) for kind in types}

    layers = [layer for layer in range(converter.num_layers) if built_bits(layer) - {bits}]
    if not layers:
        return None
    in_floats.update(dict.fromkeys(layers, True))
    usual = handle.compile_block_args

    def compile_block_args(converter: Any, layer_id: int, is_cache: bool = False) -> Any:
        if layer_id in layers:
            return mode, [f"--q_group_size {GROUP_SIZE}"]
        return usual(converter, layer_id, is_cache)

    handle.compile_block_args = compile_block_args
    # The converter has replaced `symmetric` with what it takes the file to be.
    is_symmetric = converter._get_block_symmetric
    converter._get_block_symmetric = lambda at: (
        "--symmetric" in sys.argv if at in layers else is_symmetric(at)
    )
    action = "unpacked" if bits == 16 else "quantised again"
    count = f"{len(layers)} of {converter.num_layers}"
    return f"{count} layers are {action} for {mode}, where llm_convert.py keeps more or fewer bits"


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


ALL = (untie_output, use_norm_epsilon, restore_rotary_order, quantise_as_asked)
