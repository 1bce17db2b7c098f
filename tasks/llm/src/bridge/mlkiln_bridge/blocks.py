"""Corrections to the language model of single families."""

import functools
import re
from typing import Any

import numpy as np

from .hooks import Correction, around, borrow, edit_modules, upstream
from .refusals import Refused, wrong_value

#: The `rope_ratio` of chatglm2-6b-32k, whose code divides the positions by it. Later models' code
#: multiplies the base by it, and nothing else in config.json tells them apart.
CHATGLM2_RATIO = 16
#: The query heads for each key head that mllama's cross-attention is written for.
MLLAMA_GROUP = 4


def add_local_rotary(converter: Any) -> str | None:
    """gemma3's layers with a sliding window have rope settings of their own."""
    config, rope = converter.llm_config, upstream("transformers_compat")
    local = rope.Config(config.to_dict(), rope_parameters=config.local_rope)
    tables = rope.text_rotary_cos_sin(local, converter.seq_length)
    is_right = hasattr(converter, "cos_sliding") or np.array_equal(tables[0], converter.cos)
    if is_right or "sliding_attention" not in config.layer_types:
        return None

    @around(converter, "gen_block_mlir")
    def _(generate: Any, layer: int) -> None:
        if config.layer_types[layer] == "sliding_attention":
            converter.cos, converter.sin = tables
        generate(layer)

    return "local layers use rope_local_base_freq, where llm_convert.py takes rope_theta"


def scale_queries(converter: Any) -> str | None:
    """gemma3 scales its attention by `query_pre_attn_scalar`, which is not the head's size in the 27B model."""
    scalar = converter.llm_config.query_pre_attn_scalar
    if scalar == converter.head_dim:
        return None
    scale = r'("top\.FAttention".* scale = )\S+'
    edit_modules(converter, "block", lambda text: re.sub(scale, rf"\g<1>{scalar**-0.5:.17e}", text))
    return "attention is scaled by query_pre_attn_scalar, where llm_convert.py takes head_dim"


def untie_gemma3(converter: Any) -> str | None:
    if converter.config.get("tie_word_embeddings", True) or not converter.tie_word_embeddings:
        return None
    converter.tie_word_embeddings = False
    return "lm_head has its own weights, where llm_convert.py takes the embedding"


def use_rope_ratio(converter: Any) -> str | None:
    config = converter.llm_config
    ratio = config.get("rope_ratio", 1)
    if ratio == 1:
        return None
    if ratio == CHATGLM2_RATIO or "chatglm2" in config.get("_name_or_path", "").lower():
        advice = "ChatGLM2 applies it otherwise than later models, so use chatglm3-6b-32k"
        raise wrong_value("rope_ratio", ratio, 1, advice)
    rotated = config.kv_channels // 2
    frequencies = 1.0 / (10000.0 * ratio) ** (np.arange(0, rotated, 2, dtype=np.float32) / rotated)
    angles = np.outer(np.arange(converter.seq_length, dtype=np.float32), frequencies)[..., None]
    converter.cos, converter.sin = np.cos(angles), np.sin(angles)
    return "the rope base is multiplied by rope_ratio, which llm_convert.py ignores"


def tabulate_rotary(converter: Any) -> str:
    """phi3's blocks work out plain angles for whole heads, in 16 bits. bfloat16 takes 257 for 256."""
    borrow(converter, "LlmConverter", "rotary_embedding")
    borrow(converter, "Gemma4Converter", "_apply_rotary_pos_partial")
    converter.cos, converter.sin = converter.rotary_embedding()
    sizes = converter.cos.shape[-1], converter.head_dim
    converter.apply_rotary_pos = lambda mlir, positions, queries, keys, _name: (
        converter._apply_rotary_pos_partial(
            mlir, positions, queries, keys, "rotary_cos", "rotary_sin", *sizes
        )
    )

    @around(converter, "save_small_attn_mask_weight")
    def _(save: Any, weights: dict[str, Any]) -> None:
        weights.update({"rotary_cos.weight": converter.cos, "rotary_sin.weight": converter.sin})
        save(weights)

    return "the rope is a table that follows config.json, where llm_convert.py has plain angles in 16 bits"


def unpack_fused_matrices(converter: Any) -> None:
    """Converters that split a packed matrix call `unpack_weights` without its last argument."""
    converter.unpack_weights = lambda *packed: converter.loader.unpack_weights(converter, *packed[:4], "")


def read_quantization(converter: Any) -> None:
    """qwen2_5_omni's converter sets itself up without choosing a 16-bit type."""
    if not hasattr(converter, "half_precision_quantize"):
        converter.loader.init_quantization(converter)


def add_mrope(converter: Any) -> str | None:
    """paddleocr_vl's blocks take three rows of positions, and rotate as if there were one."""
    if type(converter).apply_rotary_pos is not upstream("LlmConverter").LlmConverter.apply_rotary_pos:
        return None
    borrow(converter, "Qwen2VLConverter", "rotary_embedding", "mrope", "apply_rotary_pos")
    converter.cos, converter.sin = converter.rotary_embedding()
    return "positions follow mrope_section, which llm_convert.py ignores"


def check_cross_attention(converter: Any) -> None:
    heads = converter.num_attention_heads
    if heads != MLLAMA_GROUP * converter.num_key_value_heads:
        stated, taken = converter.num_key_value_heads, heads // MLLAMA_GROUP
        raise wrong_value("num_key_value_heads", stated, taken, "the 11B model can be built")


def find_query_norms(converter: Any) -> None:
    """MiniCPM-V 4.5 has a Qwen3 inside, which config.json does not say."""
    if converter.model.is_exist("llm.model.layers.0.self_attn.q_norm.weight"):
        converter.llm_type = "qwen3"


def prepare_experts(converter: Any) -> None:
    """Sizes the shared expert by its own key, and takes experts that are stored as one tensor apart."""
    if converter.quant_mode not in (None, "gptq", "awq"):
        raise Refused(
            f"it cannot read experts stored as {converter.quant_mode}; use a GPTQ or AWQ checkpoint"
        )
    if converter.quant_mode is None and converter.quantize not in ("bf16", "f16"):
        half = converter.half_precision_quantize
        raise Refused(
            f'it cannot quantise experts; write quantize = "{half}", or use a GPTQ or AWQ checkpoint'
        )

    @around(converter, "gen_block_mlir")
    def _(generate: Any, layer: int) -> None:
        if layer not in converter.mlp_only_layers:
            converter.intermediate_size = converter.shared_expert_intermediate_size
        generate(layer)

    split_experts(converter.loader.model)


def split_experts(loader: Any) -> None:
    """Answers for `experts.N.gate_proj.weight` and the like from `experts.gate_up_proj` and `down_proj`."""
    read, is_exist = loader.read, loader.is_exist
    read_stack = functools.lru_cache(maxsize=2)(read)

    def find(name: str) -> tuple[str, int, str] | None:
        parts = re.fullmatch(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight", name)
        if parts is None:
            return None
        stack = parts[1] + ("down_proj" if parts[3] == "down" else "gate_up_proj")
        return (stack, int(parts[2]), parts[3]) if is_exist(stack) else None

    def read_expert(name: str) -> Any:
        if (found := find(name)) is None:
            return read(name)
        stack, expert, role = found
        matrix = read_stack(stack)[expert]
        return matrix if role == "down" else np.split(matrix, 2)[role == "up"]

    loader.read = read_expert
    loader.is_exist = lambda name: find(name) is not None or is_exist(name)


def make_qwen3_moe(converter: Any) -> None:
    """qwen3_moe is qwen2_moe with norms on its queries and keys, and with no shared expert."""

    @around(converter, "set_linear_weight")
    def _(store: Any, path: str, weights: dict[str, Any], **options: Any) -> None:
        if ".shared_expert" not in path:
            store(path, weights, **options)

    @around(converter, "moe")
    def _(mix: Any, mlir: Any, *arguments: Any, **options: Any) -> Any:
        return mix(mlir, "", "", "", "", *arguments[4:], **options)

    @around(converter, "gen_block_mlir")
    def _(generate: Any, layer: int) -> None:
        norms = [f"model.layers.{layer}.self_attn.{side}_norm" for side in "qk"]
        for norm in norms:
            converter.set_common_weight(norm, converter.extern_block_weights)

        @around(converter, "apply_rotary_pos")
        def _(rotate: Any, mlir: Any, positions: Any, queries: Any, keys: Any, *tables: str) -> Any:
            queries = converter.rms_norm(mlir, queries, norms[0])
            return rotate(mlir, positions, queries, converter.rms_norm(mlir, keys, norms[1]), *tables)

        generate(layer)


def unfuse_mlp(converter: Any) -> str | None:
    """For bm1690, every `mlp.gate_proj` and `mlp.up_proj` is laid out for a fused op, used or not."""
    # Packed experts come with a shared expert that does use the op.
    if not converter.fused_mlp or ((converter.num_experts or 1) > 1 and converter.quant_mode):
        return None
    converter.fused_mlp = False
    return "the MLP is not fused, since llm_convert.py lays its matrices out wrongly for this family"


GEMMA3 = (add_local_rotary, scale_queries, untie_gemma3, unfuse_mlp)

#: The corrections for each `model_type`, in order.
BY_FAMILY: dict[str, tuple[Correction, ...]] = {
    "chatglm": (use_rope_ratio,),
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma4": (unfuse_mlp,),
    "glm4v": (unpack_fused_matrices, unfuse_mlp),
    "minicpmv": (find_query_norms,),
    "minicpmv4_6": (unfuse_mlp,),
    "mllama": (check_cross_attention, unfuse_mlp),
    "paddleocr_vl": (add_mrope,),
    "phi3": (tabulate_rotary, unpack_fused_matrices),
    "qwen2_5_omni": (read_quantization, unfuse_mlp),
    "qwen2_5_vl": (unfuse_mlp,),
    "qwen2_moe": (prepare_experts, unfuse_mlp),
    "qwen3_5": (unfuse_mlp,),
    "qwen3_5_moe": (prepare_experts, unfuse_mlp),
    "qwen3_moe": (prepare_experts, make_qwen3_moe, unfuse_mlp),
}
