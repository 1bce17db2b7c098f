"""Runs the language model's nets as a runtime program would, beside transformers."""

from typing import Any

import numpy as np
import torch
from nets import Nets, error

HIDDEN = -10000.0


class Prompt:
    """Random tokens that fill the context, and whatever else a family's blocks ask for."""

    def __init__(self, nets: Nets, config: Any) -> None:
        random, inputs = np.random.default_rng(0), {}
        for layer in range(config.num_hidden_layers):
            inputs |= nets.inputs(f"block_{layer}")
        self.nets, self.config, self.length = nets, config, inputs["input_states"][1]
        self.tokens = random.integers(3, 256, (1, self.length))
        self.positions = np.arange(self.length)[None]
        #: What transformers is given besides the tokens.
        self.arguments: dict[str, Any] = {}
        if inputs["position_ids"][0] == 3:
            # As within an image, time, row and column differ.
            self.positions = np.concatenate([self.positions, self.positions // 4, self.positions % 4])
            self.arguments["position_ids"] = self.positions[:, None]
        if shape := inputs.get("cross_attention_states"):
            self.arguments["cross_attention_states"] = random.standard_normal(shape, np.float32)
            self.arguments["cross_attention_mask"] = np.ones((1, self.length, 1, shape[0]), np.int64)
        if (table := nets.runtime_table("embedding.bin")) is not None:
            self.embedded = table.reshape(config.vocab_size, -1)[self.tokens]
        else:
            [self.embedded] = nets.run("embedding", self.tokens)

    def kind(self, layer: int) -> str:
        kinds = getattr(self.config, "layer_types", None)
        return kinds[layer] if kinds else "full_attention"

    def mask(self, layer: int) -> np.ndarray:
        distance = np.subtract.outer(np.arange(self.length), np.arange(self.length))
        # Only gemma4's program has a mask for the layers with a window.
        has_window = self.config.model_type == "gemma4_text" and self.kind(layer) == "sliding_attention"
        reach = self.config.sliding_window if has_window else self.length
        return np.where((distance >= 0) & (distance < reach), 0, HIDDEN)

    def values(self, layer: int, states: np.ndarray, cache: list[np.ndarray]) -> dict[str, Any]:
        """By name, the inputs of a block for all tokens."""
        values = {"input_states": states, "position_ids": self.positions, "attention_mask": self.mask(layer)}
        inputs = self.nets.inputs(f"block_{layer}")
        if "cross_attention_states" in inputs:
            image = self.arguments["cross_attention_states"]
            values |= {"cross_attention_states": image, "attention_mask": 0, "text_row_mask": 1}
        if shape := inputs.get("per_layer_embeds"):
            table = self.nets.runtime_table("per_layer_token_embd.bin")
            table = table.reshape(-1, self.config.num_hidden_layers, shape[-1])
            values |= {"per_layer_embeds": table[self.tokens, layer], "inputs_embeds": self.embedded}
        return values | dict(zip(("shared_k", "shared_v"), cache, strict=False))


def decode_last(nets: Nets, layer: int, whole: dict[str, Any], cache: list[np.ndarray]) -> np.ndarray:
    """What a layer's decode net makes of the last token, after the others. `whole` has the block's inputs."""
    inputs = nets.inputs(f"block_cache_{layer}")
    values = {"history_k": cache[0], "history_v": cache[1], "position_ids": whole["position_ids"][:, -1]}
    for name in {"input_states", "per_layer_embeds", "inputs_embeds"} & inputs.keys():
        values[name] = whole[name][:, -1]
    # The net's own key comes after the history, in which the token's place is still empty.
    mask = whole["attention_mask"]
    values["attention_mask"] = np.append(mask[-1, :-1], [HIDDEN, 0]) if np.ndim(mask) else mask
    for name, past in zip(("shared_k", "shared_v"), cache, strict=True):
        values[name] = np.concatenate([past, past[:, -1:]], axis=1)
    return nets.run(f"block_cache_{layer}", *(values[name] for name in inputs))[0]


def compare(nets: Nets, model: Any) -> dict[str, float]:
    """The error of the logits, and of each decode net against its block."""
    prompt, errors, caches = Prompt(nets, model.config.get_text_config()), [], {}
    states = prompt.embedded
    for layer in range(prompt.config.num_hidden_layers):
        kind = prompt.kind(layer)
        values = prompt.values(layer, states, caches.get(kind, []))
        states, *cache = nets.run(
            f"block_{layer}", *(values.get(name, 0) for name in nets.inputs(f"block_{layer}"))
        )
        caches[kind] = cache or caches[kind]
        if kind == "linear_attention":
            # Its state is updated in place, out of reach. The first token has none yet.
            first = nets.run(f"block_cache_{layer}", values["input_states"][:, 0], 0, 0)[0]
            errors.append(error(first, states[:, 0]))
        else:
            errors.append(error(decode_last(nets, layer, values, caches[kind]), states[:, -1]))
    places = [1, prompt.length // 2, prompt.length - 1]
    if "linear_attention" in caches:
        # Its error differs tenfold from token to token, and grows along a chunk.
        places = list(range(prompt.length))
    logits = [nets.run("lm_head", states[:, place])[0] for place in places]
    arguments = {name: torch.tensor(value) for name, value in prompt.arguments.items()}
    expected = model(input_ids=torch.tensor(prompt.tokens), use_cache=False, **arguments).logits[0, places]
    return {"logits": error(logits, expected), "decode": max(errors)}
