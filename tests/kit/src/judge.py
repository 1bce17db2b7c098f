"""Works out with transformers, in float32, what `mlkiln eval` and `mlkiln run` should say.

The argument is a JSON list of questions, and the last line printed is the list of answers.
{model, text, tokens, window, bits} asks for the figures of a bfloat16 model whose layers are rounded
in groups of 64, and for the seconds that its forward passes took. {model, prompt, max_tokens} asks
for the greedy answer.
"""

import copy
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

GROUP = 64


def rounded(matrix: torch.Tensor, bits: int) -> torch.Tensor:
    """The values that the compiler's codes, zeros and bfloat16 scales stand for."""

    def nearest(x: torch.Tensor) -> torch.Tensor:
        return x.sign() * (x.abs().double() + 0.5).floor().float()

    steps = 2**bits - 1
    groups = matrix.reshape(-1, GROUP)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    scale = (high - low).clamp(min=1e-5) / steps
    zero = (-nearest(low / scale)).clamp(0, steps)
    codes = (nearest(groups / scale) + zero).clamp(0, steps)
    return ((codes - zero) * scale.bfloat16().float()).reshape(matrix.shape)


def figures(model: Any, tokenizer: Any, question: dict[str, Any]) -> dict[str, float]:
    built = copy.deepcopy(model)
    for module in built.get_decoder().layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight, question["bits"]))
    began = time.perf_counter()
    tokens = tokenizer(Path(question["text"]).read_text())["input_ids"][: question["tokens"]]
    kl = agreed = surprise = reference_surprise = 0.0
    count = 0
    for window in torch.tensor(tokens).split(question["window"]):
        p, q = (side(window[None], use_cache=False).logits[0, :-1].log_softmax(-1) for side in (model, built))
        kl += (p.exp() * (p - q)).sum().item()
        agreed += (p.argmax(-1) == q.argmax(-1)).sum().item()
        reference_surprise -= p.gather(1, window[1:, None]).sum().item()
        surprise -= q.gather(1, window[1:, None]).sum().item()
        count += len(window) - 1
    return {
        "kl": kl / count,
        "top1": agreed / count,
        "perplexity": math.exp(surprise / count),
        "reference_perplexity": math.exp(reference_surprise / count),
        "tokens": count,
        "seconds": time.perf_counter() - began,
    }


def greedy(model: Any, tokenizer: Any, question: dict[str, Any]) -> dict[str, Any]:
    messages = [{"role": "user", "content": question["prompt"]}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(
        prompt["input_ids"],
        max_new_tokens=question["max_tokens"],
        do_sample=False,
        eos_token_id=tokenizer.eos_token_id,
    )
    tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
    return {"text": tokenizer.decode(tokens, skip_special_tokens=True), "tokens": tokens}


def answer(question: dict[str, Any]) -> dict[str, Any]:
    has_tower = hasattr(AutoConfig.from_pretrained(question["model"]), "vision_config")
    loader: Any = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    model = loader.from_pretrained(question["model"], dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(question["model"])
    return (greedy if "prompt" in question else figures)(model, tokenizer, question)


with torch.no_grad():
    print(json.dumps([answer(question) for question in json.loads(sys.argv[1])]))
