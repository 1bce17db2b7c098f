"""For each family, a random model in transformers, and its tensors under the names that its makers publish.

A family that ships its own code is put together from the classes of transformers that compute the same.
"""

import copy
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from safetensors.torch import load_file
from tensors import Tensors, listed, renamed, scrambled, with_fused_qkv

Config = dict[str, Any]


@dataclass
class Reference:
    #: Gives logits for tokens.
    model: Any
    tensors: Tensors
    #: The modules of the towers, where they are not within `model`.
    towers: dict[str, Any] = field(default_factory=dict)


def configured(settings: Config, **changes: Any) -> Any:
    return tf.AutoConfig.for_model(**copy.deepcopy(settings | changes))


def language_model(settings: Config, **changes: Any) -> Any:
    config = configured(settings, **changes)
    return scrambled(tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def saved(model: Any) -> tuple[Config, Tensors]:
    """The config.json and the tensors that transformers writes."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}
        return json.loads(Path(folder, "config.json").read_text().replace("float32", "bfloat16")), tensors


def under(prefix: str, module: Any) -> Tensors:
    return renamed(module.state_dict(), {"^": prefix})


def text_only(config: Config) -> Reference:
    model = language_model(config)
    return Reference(model, saved(model)[1])


def with_towers(config: Config) -> Reference:
    made = tf.AutoModelForImageTextToText.from_config(configured(config), dtype=torch.float32)
    model = scrambled(made.float())
    return Reference(model, saved(model)[1])


def gemma3(config: Config) -> Reference:
    """The published names have a level `vision_model`, which transformers 5 drops."""
    reference = with_towers(config)
    reference.tensors = renamed(reference.tensors, {r"vision_tower\.(?!vision_model)": r"\g<0>vision_model."})
    return reference


def mllama(config: Config) -> Reference:
    """Meta's code and transformers 4 take the inputs of the listed layers, and transformers 5 their outputs."""
    earlier = [layer - 1 for layer in config["vision_config"]["intermediate_layers_indices"]]
    return with_towers(
        config | {"vision_config": config["vision_config"] | {"intermediate_layers_indices": earlier}}
    )


def qwen3_5_moe(config: Config) -> Reference:
    """The 16-bit checkpoints have all experts in one tensor, and the quantised ones have each on its own."""
    reference = with_towers(config)
    if "quantization_config" not in config:
        reference.tensors = reference.model.state_dict()
    return reference


def qwen2_5_omni(config: Config) -> Reference:
    thinker = tf.Qwen2_5OmniThinkerConfig(**copy.deepcopy(config["thinker_config"]))
    model = scrambled(tf.Qwen2_5OmniThinkerForConditionalGeneration(thinker))
    speech = listed({"talker.codec_head.weight": (8, 8), "token2wav.code2wav_dit_model.proj_out.": (8, 8)})
    return Reference(model, under("thinker.", model) | speech)


def qwen3_asr(config: Config) -> Reference:
    thinker = config["thinker_config"]
    model = language_model(thinker["text_config"], model_type="qwen3")
    family = tf.models.qwen3_omni_moe
    settings = family.configuration_qwen3_omni_moe.Qwen3OmniMoeAudioEncoderConfig(**thinker["audio_config"])
    audio = scrambled(family.modeling_qwen3_omni_moe.Qwen3OmniMoeAudioEncoder(settings))
    return Reference(model, under("thinker.", model) | under("thinker.audio_tower.", audio), {"audio": audio})


def chatglm(config: Config) -> Reference:
    sizes = {
        "vocab_size": "padded_vocab_size",
        "intermediate_size": "ffn_hidden_size",
        "num_hidden_layers": "num_layers",
        "num_key_value_heads": "multi_query_group_num",
        "head_dim": "kv_channels",
        "rms_norm_eps": "layernorm_epsilon",
    }
    same = {theirs: config[ours] for theirs, ours in sizes.items()}
    model = language_model(config | same, model_type="glm", rope_theta=1e4 * config.get("rope_ratio", 1))
    names = {
        "^model.embed_tokens": "transformer.embedding.word_embeddings",
        "^model.layers": "transformer.encoder.layers",
        "^model.norm": "transformer.encoder.final_layernorm",
        "^lm_head": "transformer.output_layer",
        "self_attn": "self_attention",
        "o_proj": "dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }
    tensors = renamed(with_fused_qkv(model.state_dict(), "query_key_value"), names)
    return Reference(model, tensors | listed({"transformer.rotary_pos_emb.inv_freq": (16,)}))


def minicpm(config: Config) -> Reference:
    """Granite is Llama with the same three scalars."""
    model = language_model(
        config,
        model_type="granite",
        tie_word_embeddings=True,
        embedding_multiplier=float(config["scale_emb"]),
        residual_multiplier=config["scale_depth"] / config["num_hidden_layers"] ** 0.5,
        logits_scaling=config["hidden_size"] / config["dim_model_base"],
        attention_multiplier=(config["hidden_size"] / config["num_attention_heads"]) ** -0.5,
    )
    return Reference(model, saved(model)[1])


def internvl_chat(config: Config) -> Reference:
    vision = config["vision_config"] | {"model_type": "internvl_vision", "attention_bias": True}
    settings = {"text_config": config["llm_config"], "vision_config": vision, "tie_word_embeddings": False}
    model = with_towers(settings | {"model_type": "internvl"}).model
    names = {
        "^model.vision_tower": "vision_model",
        "cls_token": "class_embedding",
        "patch_embeddings.projection": "patch_embedding",
        "position_embeddings": "position_embedding",
        r"encoder\.layer\.": "encoder.layers.",
        r"\.attention\.": ".attn.",
        "projection_layer": "proj",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "lambda_": "ls",
    }
    tower = renamed(with_fused_qkv(under("model.vision_tower.", model.model.vision_tower), "qkv"), names)
    projector = under("mlp1.", model.model.multi_modal_projector)
    projector = renamed(projector, {"layer_norm": "0", "linear_1": "1", "linear_2": "3"})
    text = under("language_model.model.", model.model.language_model) | under(
        "language_model.lm_head.", model.lm_head
    )
    return Reference(model, tower | projector | text)


def janus(config: Config) -> Reference:
    model, classes = language_model(config["language_config"]), tf.models.janus.modeling_janus
    depth = config["vision_config"]["params"]["select_layer"]
    settings = tf.JanusVisionConfig(num_hidden_layers=depth, projection_dim=model.config.hidden_size)
    vision, aligner = (
        scrambled(tf.JanusVisionModel(settings)),
        scrambled(classes.JanusVisionAlignerMLP(settings)),
    )
    names = {
        "embeddings.patch_embedding": "patch_embed.proj",
        "embeddings.position_embedding.weight": "pos_embed",
        "encoder.layers": "blocks",
        "self_attn": "attn",
        "projection_layer": "proj",
        "post_layernorm|layer_norm": "norm",
    }
    tensors = renamed(with_fused_qkv(under("vision_model.vision_tower.", vision), "qkv"), names)
    tensors |= renamed(under("aligner.", aligner), {"fc1": "layers.0", "hidden_layers.0": "layers.2"})
    tensors |= listed(
        {"gen_embed.weight": (8, 8), "vision_model.vision_tower.attn_pool.latent": (1, 1, 1024)}
    )
    return Reference(model, tensors | under("language_model.", model), {"vision": vision, "aligner": aligner})


def minicpmv(config: Config) -> Reference:
    """Its tower is Idefics2's, and its resampler one layer of PyTorch's attention."""
    family = {2.6: "qwen2", 4.0: "llama", 4.5: "qwen3"}[config["version"]]
    model = language_model(config, model_type=family, vision_config=None)
    settings = tf.models.idefics2.configuration_idefics2.Idefics2VisionConfig(**config["vision_config"])
    vision = scrambled(tf.models.idefics2.modeling_idefics2.Idefics2VisionTransformer(settings))
    width, resampler = config["hidden_size"], torch.nn.Module()
    resampler.query = torch.nn.Parameter(torch.empty(config["query_num"], width))
    resampler.proj = torch.nn.Parameter(torch.empty(width, width))
    resampler.kv_proj = torch.nn.Linear(settings.hidden_size, width, bias=False)
    resampler.attn = torch.nn.MultiheadAttention(width, width // 128)
    for norm in ("ln_q", "ln_kv", "ln_post"):
        resampler.add_module(norm, torch.nn.LayerNorm(width, eps=1e-6))
    tensors = under("llm.", model) | under("vpm.", vision) | under("resampler.", scrambled(resampler))
    return Reference(model, tensors, {"vision": vision, "resampler": resampler})


def without_class(config: Config) -> Tensors:
    """The tensors of what transformers has no class for, as upstream's converter reads them."""
    return listed(json.loads(Path(__file__).with_name("shapes.json").read_text())[config["model_type"]])


def with_listed_tower(config: Config, names: dict[str, str]) -> Reference:
    model = language_model(config["text_config"])
    return Reference(model, renamed(model.state_dict(), names) | without_class(config))


BY_FAMILY = {
    "chatglm": chatglm,
    "falcon_perception": lambda config: Reference(None, without_class(config)),
    "gemma3": gemma3,
    "internvl_chat": internvl_chat,
    "locateanything": lambda config: with_listed_tower(config, {"^": "language_model."}),
    "minicpm": minicpm,
    "minicpmv": minicpmv,
    "minicpmv4_6": lambda config: with_listed_tower(config, {"^model": "model.language_model"}),
    "mllama": mllama,
    "multi_modality": janus,
    "qwen2_5_omni": qwen2_5_omni,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_asr": qwen3_asr,
    "step_robotics": lambda config: with_listed_tower(config, {}),
}


def of(config: Config) -> Reference:
    usual = with_towers if "vision_config" in config else text_only
    return BY_FAMILY.get(config["model_type"], usual)(config)
