"""config.json as the model's own library reads it, in the layout that upstream's converter expects.

The converters take the file as plain JSON. They fail on a key that it leaves out, or guess another value
than the library's.
"""

import copy
from collections.abc import Callable
from typing import Any

Level = dict[str, Any]

#: Where families keep the settings of their language model, outermost first.
NESTS = ("thinker_config", "text_config", "llm_config", "language_config")

GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
GEMMA4 = GEMMA | {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "sliding_window_pattern": 6,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
GEMMA4_VISION = {
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 64,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
}
SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
CHATGLM = {
    "layernorm_epsilon": 1e-5,
    "kv_channels": 128,
    "add_qkv_bias": False,
    "multi_query_attention": False,
}
EXPERTS = {"norm_topk_prob": False, "decoder_sparse_step": 1}
QWEN3_5 = {"head_dim": 256, "partial_rotary_factor": 0.25}

#: What a key means that is left out, by `model_type` and level. "text" is the language model's level.
DEFAULTS: dict[str, dict[str, Level]] = {
    "chatglm": {"text": CHATGLM},
    "gemma3": {"": {"mm_tokens_per_image": 256}, "text": GEMMA3, "vision_config": SIGLIP},
    "gemma3_text": {"text": GEMMA3},
    "gemma4": {"": {"vision_soft_tokens_per_image": 280}, "text": GEMMA4, "vision_config": GEMMA4_VISION},
    "janus": {"text": LLAMA},
    "minicpm": {"text": {"tie_word_embeddings": True}},
    "minicpmv": {"vision_config": SIGLIP},
    "mistral": {"text": {"sliding_window": 4096}},
    "mllama": {"text": {"rope_theta": 5e5}},
    "multi_modality": {"text": LLAMA},
    "paddleocr_vl": {"text": {"rope_theta": 5e5, "head_dim": 128}},
    "qwen2_5_omni": {"text": {"rope_theta": 1e6}},
    "qwen2_5_vl": {"text": {"rope_theta": 1e6, "rms_norm_eps": 1e-5}, "vision_config": {"in_chans": 3}},
    "qwen2_moe": {"text": EXPERTS},
    "qwen2_vl": {"text": {"rope_theta": 1e6}, "vision_config": {"in_chans": 3}},
    "qwen3": {"text": {"head_dim": 128}},
    "qwen3_5": {"text": QWEN3_5},
    "qwen3_5_moe": {"text": QWEN3_5},
    "qwen3_moe": {"text": EXPERTS},
    "qwen3_vl": {"text": {"rope_theta": 5e5, "rms_norm_eps": 1e-6, "head_dim": 128}},
}


def text_level(config: Level) -> Level:
    """The settings of the language model."""
    for nest in NESTS:
        config = config.get(nest) or config
    return config


def rope_of(text: Level) -> Level:
    """All rope settings of a language model whose layers have the same, wherever they are written."""
    outer = {key: text[key] for key in ("rope_theta", "partial_rotary_factor") if text.get(key)}
    rope = outer | (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
    return {"rope_theta": 1e4, "rope_type": rope.get("type", "default")} | rope


def gather_rope(config: Level) -> None:
    """Writes the rope settings in every place where some converter looks for them."""
    text = text_level(config)
    rope = rope_of(text)
    text.update(rope_parameters=rope, rope_scaling=rope, rope_theta=rope["rope_theta"])
    if "partial_rotary_factor" in rope:
        text["partial_rotary_factor"] = rope["partial_rotary_factor"]


def lift_text(config: Level) -> None:
    """Some converters know only transformers 4's layout, with the language model's settings at the top."""
    gather_rope(config)
    for key, value in config.pop("text_config", {}).items():
        if value is not None and not (key in config and key in ("model_type", "tie_word_embeddings")):
            config[key] = value


def fill_layer_types(text: Level) -> None:
    period = text["sliding_window_pattern"]
    layers = range(1, text["num_hidden_layers"] + 1)
    kinds = ["sliding_attention" if layer % period else "full_attention" for layer in layers]
    text["layer_types"] = text.get("layer_types") or kinds


def arrange_gemma3(config: Level) -> None:
    """Leaves the global layers' rope where the converter reads it, and the others' in `local_rope`."""
    text = text_level(config)
    fill_layer_types(text)
    by_kind = text.pop("rope_parameters", None) or {}
    text["local_rope"] = {"rope_theta": text["rope_local_base_freq"]} | by_kind.get("sliding_attention", {})
    text["rope_parameters"] = by_kind.get("full_attention")
    gather_rope(config)
    if text is config:
        config.update(model_type="gemma3", text_config=dict(text))


def arrange_gemma4(config: Level) -> None:
    text = text_level(config)
    fill_layer_types(text)
    text["layer_types"][-1] = "full_attention"


def arrange_chatglm(config: Level) -> None:
    """ChatGLM's code sizes its tables by `padded_vocab_size`, and never ties them."""
    config.update(vocab_size=config.get("padded_vocab_size", 65024), tie_word_embeddings=False)


def arrange_phi3(config: Level) -> None:
    gather_rope(config)
    if config["rope_parameters"]["rope_type"] in ("su", "yarn"):
        config["rope_parameters"]["rope_type"] = "longrope"


def arrange_experts(config: Level) -> None:
    """The converter takes a layer to be dense only if `mlp_only_layers` names it."""
    gather_rope(config)
    step, dense = config["decoder_sparse_step"], config.get("mlp_only_layers") or []
    layers = range(config["num_hidden_layers"])
    config["mlp_only_layers"] = [layer for layer in layers if layer in dense or (layer + 1) % step]
    config["model_type"] = "qwen2_moe"
    if "num_local_experts" in config:
        config["num_experts"] = config["num_local_experts"]


def tie_as_top(config: Level) -> None:
    """transformers follows the `tie_word_embeddings` at the top, and the converter that of `text_config`."""
    gather_rope(config)
    if config.get("tie_word_embeddings") is not None:
        text_level(config)["tie_word_embeddings"] = config["tie_word_embeddings"]


def converted_as(model_type: str) -> Callable[[Level], None]:
    return lambda config: config.update(model_type=model_type)


#: What each family needs after its defaults.
ARRANGEMENTS: dict[str, Callable[[Level], None]] = {
    "chatglm": arrange_chatglm,
    "gemma3": arrange_gemma3,
    "gemma3_text": arrange_gemma3,
    "gemma4": arrange_gemma4,
    "glm4v": lift_text,
    "mistral": converted_as("llama"),
    "multi_modality": converted_as("janus"),
    "paddleocr_vl": lift_text,
    "phi3": arrange_phi3,
    "qwen2_5_vl": tie_as_top,
    "qwen2_moe": arrange_experts,
    "qwen2_vl": lift_text,
    "qwen3_moe": arrange_experts,
    "qwen3_vl": tie_as_top,
}


def complete(stated: Level) -> Level:
    """The configuration to hand to the converter. Its `model_type` is one that upstream knows."""
    config = copy.deepcopy(stated)
    family, text = config["model_type"], text_level(config)
    for derived in ("head_dim", "num_key_value_heads"):
        if text.get(derived) is None:
            text.pop(derived, None)
    for name, defaults in DEFAULTS.get(family, {}).items():
        level = {"": config, "text": text}.get(name, config.get(name))
        if level is not None:
            level.update(copy.deepcopy(defaults) | level)
    ARRANGEMENTS.get(family, gather_rope)(config)
    return config
