"""Where the converters of several families fail or give a wrong model, and what is done about it.

A correction looks for its fault where it can, so that it does nothing to a toolchain that has fixed it.
"""

import inspect
import re
from typing import Any

import numpy as np

from . import blocks, gguf_corrections, refusals, towers
from .configs import Level, rope_of, text_level
from .refusals import Refused


def has_own_ends(converter: Any, base: Any) -> bool:
    """Whether the family makes its embedding and lm_head in a way of its own."""
    return type(converter).gen_embedding_lmhead_mlir is not base.gen_embedding_lmhead_mlir


def accept_loaders(base: Any) -> None:
    """`llm_convert.py` hands every converter its loader, which those of some families do not take."""

    def accept(family: Any) -> None:
        init = family.__init__
        if "loader" not in inspect.signature(init).parameters:
            # The converter then opens the same files itself.
            family.__init__ = lambda self, args, config, loader=None: init(self, args, config)

    base.__init_subclass__ = classmethod(accept)


def correct_gguf(converter: Any, base: Any) -> list[str]:
    """Corrects a converter of a GGUF file that has not run. Says how the model differs from upstream's."""
    corrections = [keep_final_norm(converter, base)]
    corrections += [correct(converter) for correct in gguf_corrections.ALL]
    corrections.append(gguf_corrections.use_rope_settings(converter, base))
    return [correction for correction in corrections if correction]


def correct_folder(converter: Any, base: Any, family: str, config: Level) -> list[str]:
    """Corrects a converter of a checkpoint with this `model_type` and completed `config`, as above."""
    refusals.check_lengths(family, config, converter)
    own = blocks.BY_FAMILY.get(family, ()) + towers.BY_FAMILY.get(family, ())
    corrections = [keep_final_norm(converter, base), *(correct(converter) for correct in own)]
    corrections += [use_context_length(converter, text_level(config)), scale_embedding_file(converter)]
    check_packing(converter)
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


def use_context_length(converter: Any, text: Level) -> str | None:
    """Some rope scalings take defaults from `max_position_embeddings`, which is set to `seq_length`."""
    if rope_of(text)["rope_type"] not in ("llama3", "yarn", "longrope"):
        return None
    config = converter.llm_config
    config.max_position_embeddings = text.get("max_position_embeddings", converter.seq_length)
    tables = converter.rotary_embedding()
    config.max_position_embeddings = converter.seq_length
    if np.array_equal(tables, converter.rotary_embedding()):
        return None
    converter.cos, converter.sin = tables
    return "the rope scaling follows max_position_embeddings, where llm_convert.py takes seq_length"


def scale_embedding_file(converter: Any) -> str | None:
    """The embedding nets multiply by a family's scale, and `embedding.bin` stands in for them."""
    if not converter.embedding_disk or converter.scale_emb == 1:
        return None
    write = converter.gen_embedding_bin
    converter.gen_embedding_bin = lambda table: write(table * np.float32(converter.scale_emb))
    return "embedding.bin is scaled as the embedding nets are, which llm_convert.py leaves out"


def unneeded(converter: Any, tensors: list[str]) -> list[str]:
    """gemma4's last layers take their keys and values from earlier ones, whatever they store."""
    shares = getattr(converter, "is_kv_shared_layer", [])
    layers = "|".join(str(layer) for layer, shared in enumerate(shares) if shared)
    pattern = rf"language_model\.layers\.({layers})\.self_attn\.(k_proj|v_proj|k_norm)\."
    return [name for name in tensors if re.search(pattern, name)]


def check_packing(converter: Any) -> None:
    """Every GPTQ checkpoint is unpacked as the first format, whose zero points are stored less one."""
    if converter.quant_mode != "gptq":
        return
    stated = converter.quantization_config
    layout = (stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()
    if layout != "gptq":
        raise Refused(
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
                raise Refused(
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
        raise Refused(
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
