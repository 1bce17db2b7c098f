"""Where upstream's converters fail or give a wrong model, and what is done about it.

Each correction looks for its fault, so it does nothing to a toolchain that has fixed it.
"""

import math
import re
from typing import Any

import numpy as np


def has_own_ends(converter: Any, base: Any) -> bool:
    """Whether the family makes its embedding and lm_head in a way of its own."""
    return type(converter).gen_embedding_lmhead_mlir is not base.gen_embedding_lmhead_mlir


def correct_converter(converter: Any, base: Any, is_gguf: bool) -> list[str]:
    """Corrects a converter that has not run. Says how the model now differs from upstream's."""
    check_packing(converter, is_gguf)
    corrections = [keep_final_norm(converter, base)]
    if is_gguf:
        corrections += [untie_output(converter), use_norm_epsilon(converter)]
        corrections += [restore_rotary_order(converter)]
    return [correction for correction in corrections if correction]


def keep_final_norm(converter: Any, base: Any) -> str | None:
    """Some families put the final norm in the last block only if lm_head is tied, else nowhere."""
    asks = "do_lmhead_merge" in type(converter).gen_block_mlir.__code__.co_names
    if not asks or has_own_ends(converter, base):
        return None
    wanted = converter.num_device < 2
    if bool(converter.do_lmhead_merge) == wanted:
        return None
    converter.do_lmhead_merge = wanted
    return "the final norm is applied, which llm_convert.py leaves out"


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


def check_packing(converter: Any, is_gguf: bool) -> None:
    """Every GPTQ checkpoint is unpacked as the first format, whose zero points are stored less one."""
    if is_gguf or converter.quant_mode != "gptq":
        return
    layout = converter.quantization_config.get("checkpoint_format") or "gptq"
    if layout != "gptq":
        raise RuntimeError(
            f"it would unpack checkpoint_format {layout!r} as 'gptq' and give a wrong model; "
            "save the checkpoint in the format 'gptq'"
        )


def check_packed_reads(converter: Any, is_gguf: bool) -> None:
    """Reads each packed matrix's group index along with it, and refuses activation order."""
    if is_gguf or converter.quant_mode is None:
        return
    loader = converter.loader.model
    read, group_size = loader.read, converter.q_group_size

    def read_checked(name: str) -> Any:
        stem, _, kind = name.rpartition(".")
        index = {"qweight": f"{stem}.g_idx", "weight_packed": f"{stem}.weight_g_idx"}.get(kind)
        if index and loader.is_exist(index):
            groups = read(index)
            if not np.array_equal(groups, np.arange(groups.size) // (group_size or groups.size)):
                raise RuntimeError(
                    f"tensor {index} reorders the inputs (act-order), which the chip's 4-bit and "
                    "8-bit matrices cannot do; use a checkpoint quantised with desc_act = false"
                )
        return read(name)

    loader.read = read_checked


def complete_lm_head(converter: Any, base: Any) -> None:
    """On several devices lm_head applies the final norm, whose weight is not saved with it."""
    if converter.num_device < 2 or has_own_ends(converter, base):
        return
    file = "lm_head_top_weights.npz"
    with np.load(file) as saved:
        weights = dict(saved)
    converter.set_common_weight(converter.model_info.weights["NORM"], weights, converter.rmsnorm_type)
    np.savez(file, **weights)


def correct_module(text: str) -> str:
    """gemma3's pooling has eight pads for a kernel of two dimensions, which takes four."""
    pooling = r'("top\.AvgPool".*kernel_shape = \[\d+, \d+\].*pads = \[0, 0, 0, 0)(, 0){4}\]'
    return re.sub(pooling, r"\1]", text)
