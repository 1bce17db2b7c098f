"""Settings that a converter would pass over, and so give another model than config.json describes."""

import json
from typing import Any

from .configs import Level, rope_of, text_level


class Refused(Exception):
    """A model that cannot be built right. The message has the cause and the next step."""


Values = dict[str, list[Any]]

GEMMA3: Values = {
    "text.attn_logit_softcapping": [None],
    "text.final_logit_softcapping": [None],
    "text.use_bidirectional_attention": [False, None],
}
JANUS: Values = {
    "vision_config.cls": ["CLIPVisionTower"],
    "vision_config.params.model_name": ["siglip_large_patch16_384"],
    "vision_config.params.select_feature": ["same"],
    "aligner_config.params.depth": [2],
    "aligner_config.params.projector_type": ["mlp_gelu"],
}

#: The values that each converter is written for. "text" is the language model's level.
ASSUMED: dict[str, Values] = {
    "chatglm": {
        "vision_config": [None],
        "quantization_bit": [0, None],
        "quantization_config": [None],
        "multi_query_attention": [True],
        "add_qkv_bias": [True],
        "add_bias_linear": [False],
        "rmsnorm": [True],
        "post_layer_norm": [True],
        "apply_residual_connection_post_layernorm": [False],
        "pre_seq_len": [None],
    },
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma4": {
        "text.enable_moe_block": [False],
        "text.attention_k_eq_v": [False],
        "text.use_bidirectional_attention": [None, "vision"],
        "text.tie_word_embeddings": [True],
        "text.rope_parameters.sliding_attention.rope_type": ["default"],
        "text.rope_parameters.full_attention.rope_type": ["proportional"],
        "text.rope_parameters.full_attention.factor": [1],
        "vision_config.standardize": [False],
        "vision_config.rms_norm_eps": [1e-6],
        "vision_config.rope_parameters.rope_type": ["default"],
        "audio_config.rms_norm_eps": [1e-6],
        "audio_config.attention_context_left": [13],
        "audio_config.attention_context_right": [0],
    },
    "glm4v": {"vision_config.hidden_act": ["silu"], "vision_config.rms_norm_eps": [1e-5]},
    "internvl_chat": {
        "text.model_type": ["qwen2", "qwen3", "llama"],
        "downsample_ratio": [0.5],
        "force_image_size": [448, None],
        "ps_version": ["v2"],
        "select_layer": [-1],
        "vision_config.hidden_size": [1024],
        "vision_config.intermediate_size": [4096],
        "vision_config.num_attention_heads": [16],
        "vision_config.image_size": [448],
        "vision_config.patch_size": [14],
        "vision_config.norm_type": ["layer_norm"],
        "vision_config.qk_normalization": [False],
        "vision_config.qkv_bias": [True],
    },
    "janus": JANUS,
    "locateanything": {"text.model_type": ["qwen2"], "vision_config.merge_kernel_size": [[2, 2]]},
    "minicpm": {"sparse_config": [None], "num_experts": [0, None]},
    "minicpmv": {"drop_vision_last_layer": [False], "scale_emb": [1], "scale_depth": [None]},
    "minicpmv4_6": {
        "drop_vision_last_layer": [False],
        "merge_kernel_size": [[2, 2]],
        "merger_times": [1],
        "vision_config.hidden_act": ["gelu_pytorch_tanh"],
        "vision_config.window_kernel_size": [[2, 2]],
    },
    "multi_modality": JANUS,
    "paddleocr_vl": {"vision_config.spatial_merge_size": [2]},
    "step_robotics": {
        "text.model_type": ["qwen3"],
        "understand_projector_stride": [2],
        "vision_config.hidden_act": ["quick_gelu"],
        "vision_config.use_cls_token": [False],
    },
}

#: What to build instead of a model with another value.
ALTERNATIVES = {
    "chatglm": "the 16-bit checkpoints of ChatGLM2, ChatGLM3 and GLM-4-9B can be built",
    "gemma4": "Gemma 4 E2B and E4B can be built",
    "internvl_chat": "use an InternVL with the 300M tower and a Qwen2, Qwen3 or Llama language model",
    "minicpmv": "use MiniCPM-V 2.6 or later",
}

#: The kinds of rope that the converters work out, and `dynamic`, which is `default` up to some length.
ROPE_KINDS = ("default", "mrope", "linear", "llama3", "yarn", "longrope", "proportional", "dynamic")
#: The families whose blocks take `seq_length` tokens, whatever `max_input_length` is.
WHOLE_PROMPTS = ("chatglm", "mllama", "phi3")


def wrong_value(key: str, stated: Any, taken: Any, advice: str) -> Refused:
    return Refused(
        f"it would take {json.dumps(taken)} for config.json's {key} of {json.dumps(stated)} and give a "
        f"wrong model; {advice}"
    )


def check_config(family: str, config: Level) -> None:
    """Refuses a completed configuration that has another value than its converter is written for."""
    if family == "janus" and "language_config" not in config:
        raise Refused(
            "it reads Janus in DeepSeek's layout, and config.json has transformers'; use the checkpoint "
            "that deepseek-ai published"
        )
    advice = ALTERNATIVES.get(family, "it can build only models without that setting")
    for path, values in ASSUMED.get(family, {}).items():
        level: Any = config | {"text": text_level(config)}
        *nests, key = path.split(".")
        for nest in nests:
            level = level.get(nest) or {}
        if key in level and level[key] not in values:
            raise wrong_value(path.removeprefix("text."), level[key], values[0], advice)


def check_lengths(family: str, config: Level, converter: Any) -> None:
    """Refuses a length at which the model would begin to do what its blocks cannot."""
    check_rope(text_level(config), converter.seq_length)
    is_short = converter.max_input_length < converter.seq_length and not converter.use_history_kv
    if is_short and family in WHOLE_PROMPTS:
        raise Refused(f"its blocks for {family} read whole contexts; remove `max_input_length`")


def check_rope(text: Level, seq_length: int) -> None:
    rope = rope_of(text)
    kind, longest = rope["rope_type"], text.get("max_position_embeddings", seq_length)
    if kind not in ROPE_KINDS:
        raise wrong_value("rope_type", kind, "default", f"it knows {', '.join(ROPE_KINDS)}")
    if kind == "longrope" and rope.get("short_factor") != rope.get("long_factor"):
        longest = (rope | text).get("original_max_position_embeddings", longest)
    elif kind != "dynamic":
        return
    if longest < seq_length:
        raise Refused(
            f"the rope_type {kind!r} changes its frequencies past {longest} tokens, which a fixed table "
            f"cannot; use a seq_length of at most {longest}"
        )
