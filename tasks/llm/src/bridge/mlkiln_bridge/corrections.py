"""Where upstream's converters fail or give a wrong model, and what is done about it.

Each correction looks for its fault, so it does nothing to a toolchain that has fixed it.
"""

import importlib
import inspect
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from . import gguf_corrections


def has_own_ends(converter: Any, base: Any) -> bool:
    """Whether the family makes its embedding and lm_head in a way of its own."""
    return type(converter).gen_embedding_lmhead_mlir is not base.gen_embedding_lmhead_mlir


def accept_loaders(base: Any) -> None:
    """`llm_convert.py` hands every converter its loader, which those of two families do not take."""

    def accept(family: Any) -> None:
        init = family.__init__
        if "loader" not in inspect.signature(init).parameters:
            # The converter then opens the same files itself.
            family.__init__ = lambda self, args, config, loader=None: init(self, args, config)

    base.__init_subclass__ = classmethod(accept)


def correct_converter(converter: Any, base: Any, is_gguf: bool) -> list[str]:
    """Corrects a converter that has not run. Says how the model now differs from upstream's."""
    check_packing(converter, is_gguf)
    check_attention(converter)
    corrections = [keep_final_norm(converter, base)]
    if is_gguf:
        corrections += [correct(converter) for correct in gguf_corrections.ALL]
        corrections.append(gguf_corrections.use_rope_settings(converter, base))
    else:
        corrections.append(use_context_length(converter))
    corrections.append(add_local_rotary(converter))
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


def rope() -> Any:
    return importlib.import_module("llm.transformers_compat")


def use_context_length(converter: Any) -> str | None:
    """Some rope scalings take defaults from `max_position_embeddings`, which is set to `seq_length`."""
    config = converter.llm_config
    if rope().build_rope_parameters(config).get("rope_type") not in ("llama3", "yarn", "longrope"):
        return None
    level = json.loads(Path(converter.model_path, "config.json").read_bytes())
    for nest in ("thinker_config", "text_config", "llm_config", "language_config"):
        level = level.get(nest) or level
    config.max_position_embeddings = level.get("max_position_embeddings", converter.seq_length)
    tables = converter.rotary_embedding()
    config.max_position_embeddings = converter.seq_length
    if np.array_equal(tables, converter.rotary_embedding()):
        return None
    converter.cos, converter.sin = tables
    return "the rope scaling follows max_position_embeddings, where llm_convert.py takes seq_length"


def add_local_rotary(converter: Any) -> str | None:
    """gemma3's layers with a sliding window have a rope base of their own, and no scaling."""
    if converter.model_type != "gemma3" or hasattr(converter, "cos_sliding"):
        return None
    config = converter.llm_config
    period = config.get("sliding_window_pattern", 6)
    kinds = config.get("layer_types") or [
        "sliding_attention" if (layer + 1) % period else "full_attention"
        for layer in range(converter.num_layers)
    ]
    local = rope().Config(config.to_dict(), rope_scaling=None, rope_parameters=None)
    local.rope_theta = config.get("rope_local_base_freq", 10000.0)
    tables = rope().text_rotary_cos_sin(local, converter.seq_length)
    if "sliding_attention" not in kinds or np.array_equal(tables[0], converter.cos):
        return None
    converter.local_rotary = tables
    converter.local_layers = [at for at, kind in enumerate(kinds) if kind == "sliding_attention"]
    return "local layers use rope_local_base_freq, where llm_convert.py takes rope_theta"


def generate_block(converter: Any, layer: int) -> None:
    """Generates a layer's pieces with the rotary tables of that layer."""
    if layer in getattr(converter, "local_layers", ()):
        converter.cos, converter.sin = converter.local_rotary
    converter.gen_block_mlir(layer)


def check_attention(converter: Any) -> None:
    """Refuses settings of config.json that change the attention, and that the converter ignores."""
    config = converter.llm_config
    if converter.model_type == "phi3":
        stated = rope().build_rope_parameters(config)
        used = {"rope_type": "default", "rope_theta": converter.rope_theta, "partial_rotary_factor": 1}
    elif converter.model_type == "gemma3":
        stated, used = config, {"query_pre_attn_scalar": converter.head_dim}
        window = config.get("sliding_window") or converter.seq_length
        if window < converter.seq_length:
            raise RuntimeError(
                f"it would ignore the sliding window and give a wrong model past {window} tokens; "
                f"use a seq_length of at most {window}"
            )
    else:
        return
    for key, value in used.items():
        if stated.get(key, value) != value:
            raise RuntimeError(
                f"it would take {value!r} for config.json's {key} of {stated[key]!r} and give a "
                "wrong model; to have that model all the same, change config.json"
            )


def unneeded(converter: Any, tensors: list[str]) -> list[str]:
    """gemma4's last layers take their keys and values from earlier ones, whatever they store."""
    shares = getattr(converter, "is_kv_shared_layer", [])
    layers = "|".join(str(layer) for layer, shared in enumerate(shares) if shared)
    pattern = rf"language_model\.layers\.({layers})\.self_attn\.(k_proj|v_proj|k_norm)\."
    return [name for name in tensors if re.search(pattern, name)]


def check_packing(converter: Any, is_gguf: bool) -> None:
    """Every GPTQ checkpoint is unpacked as the first format, whose zero points are stored less one."""
    if is_gguf or converter.quant_mode != "gptq":
        return
    stated = converter.quantization_config
    layout = (stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()
    if layout != "gptq":
        raise RuntimeError(
            f"it would unpack checkpoint_format {layout!r} as 'gptq' and give a wrong model; "
            "save the checkpoint in the format 'gptq'"
        )


def check_packed_reads(converter: Any, is_gguf: bool) -> None:
    """Reads each packed matrix's group index along with it, and refuses what would be unpacked wrongly."""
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
                    f"tensor {index} reorders the inputs (act-order), which it would ignore and give "
                    "a wrong model; use a checkpoint quantised with desc_act = false"
                )
        values = read(name)
        if kind == "qzeros" and converter.quantization_config["quant_method"] == "gptq":
            check_zero_points(name, values, converter.quant_bits)
        return values

    loader.read = read_checked


def check_zero_points(name: str, words: Any, bits: int) -> None:
    """GPTQ stores a zero point of 0 as the largest value, to which upstream adds one with no carry."""
    largest = (1 << bits) - 1
    if any(np.any((words >> shift) & largest == largest) for shift in range(0, 32, bits)):
        raise RuntimeError(
            f"tensor {name} holds a zero point of 0, which it would read as {largest + 1} and give a "
            "wrong model; use a checkpoint quantised with sym = true"
        )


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
