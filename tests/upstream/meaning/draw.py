"""draw.py COUNT: writes seeded random models and adapters with transformers and PEFT.

Case N is the folder N/, with model/ and perhaps adapter/. Prints a JSON list that says how each was drawn,
with its perplexity on text.txt in float32. The tokenizer is the one in tokenizer/.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import peft
import safetensors.torch
import tokenizers
import torch
import transformers

WINDOW = 32
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 128,
}
PREFIXES = ["", "", "_orig_mod.", "module."]


def draw_rope(case: int, pick: random.Random) -> dict:
    original = {"original_max_position_embeddings": pick.choice([32, 64])}
    factor = {"factor": pick.choice([2.0, 4.0, 8.0])}
    factors = {key: [pick.uniform(1, 4) for _ in range(32)] for key in ("short_factor", "long_factor")}
    extra = pick.choice([{}, original, {"beta_fast": 4.0, "attention_factor": 1.3}, {"truncate": False}])
    kinds = [
        {"rope_type": "linear"} | factor,
        {"rope_type": "yarn"} | factor | extra,
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | factor | original,
        {"rope_type": "longrope"} | factors | original | pick.choice([{}, factor]),
        {"rope_type": "dynamic"} | factor,
        {"rope_type": "default"},
    ]
    return kinds[case % len(kinds)] | {"rope_theta": pick.choice([100.0, 1e4, 5e5])}


def draw_adapter(case: int, pick: random.Random) -> dict | None:
    kinds = [
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": pick.random() < 0.5},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "modules_to_save": ["lm_head"]},
        {"target_modules": r".*(v_proj|lm_head)", "modules_to_save": ["input_layernorm"]},
        {"target_modules": ["o_proj", "v_proj"], "modules_to_save": ["embed_tokens"], "bias": "all"},
    ]
    patterns = {"rank_pattern": {"1.self_attn.._proj": 2}, "alpha_pattern": {"(up|q|v)_proj": 3}}
    common = {"r": pick.choice([4, 7]), "lora_alpha": 8, "use_rslora": pick.random() < 0.5}
    return [*(kind | common | pick.choice([{}, patterns]) for kind in kinds), None][case % 6]


def scramble(model: torch.nn.Module) -> None:
    for name, values in model.named_parameters():
        if values.requires_grad:
            values.data.normal_(1.0 if "norm" in name or "magnitude" in name else 0.0, 0.1)


def perplexity(model: torch.nn.Module) -> float:
    tokens = tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json").encode(Path("text.txt").read_text())
    windows = torch.tensor(tokens.ids[: 2 * WINDOW]).view(2, WINDOW)
    with torch.no_grad():
        return model.eval()(input_ids=windows, labels=windows).loss.exp().item()


def draw(case: int) -> dict:
    pick, folder = random.Random(case), Path(str(case), "model")
    torch.manual_seed(case)
    # Each list is gone through at its own pace, so that few cases hold every item.
    family = ["llama", "qwen2", "qwen3", "mistral"][case % 4]
    dtype = pick.choice(["bfloat16", "bfloat16", "float16", "float32"])
    settings = {
        "rope_parameters": draw_rope(case, pick),
        "tie_word_embeddings": case % 5 in (1, 2, 3),
        "attention_bias": pick.random() < 0.3,
    }
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    scramble(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    shutil.copytree("tokenizer", folder, dirs_exist_ok=True)

    def load() -> torch.nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    model, adapter = load(), draw_adapter(case + case // 6, pick)
    if adapter:
        trained = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **adapter))
        scramble(trained)
        trained.save_pretrained(folder.with_name("adapter"))
        model = peft.PeftModel.from_pretrained(load(), folder.with_name("adapter"))
    result = perplexity(model)

    prefix, weights = pick.choice(PREFIXES), folder / "model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    weights.unlink()
    safetensors.torch.save_file({prefix + name: tensor for name, tensor in tensors.items()}, weights)
    return {"family": family, "dtype": dtype, "adapter": adapter, "perplexity": result, **settings}


print(json.dumps([draw(case) for case in range(int(sys.argv[1]))]))
