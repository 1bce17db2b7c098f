"""Corrections to the vision and audio towers of single families."""

import collections
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from .hooks import Correction, around, edit_modules
from .refusals import Refused

#: tanh of the gate of the tile embedding in Llama 3.2 11B Vision, as mllama's converter has it written in.
MLLAMA_GATE = 0.63514894247055054
#: The epsilon that transformers gives the norms of Qwen2.5's tower, whatever config.json says.
QWEN_TOWER_EPSILON = 1e-6
#: What builds a Qwen vision model that its converter cannot.
USE_NATIVE = "the Rust front end builds it from safetensors, with the tower in floats"


def drop_absent_towers(converter: Any) -> None:
    """A model may have no `vision_config` or no `audio_config`."""
    converter.do_vit = bool(converter.config.get("vision_config"))
    if not converter.config.get("audio_config"):
        for steps in (converter.all_gen_mlirs, converter.all_compiles):
            steps[:] = [step for step in steps if "audio" not in step.__name__]


def drop_extra_pads(converter: Any) -> None:
    """A pooling takes two pads for each side of its kernel. gemma3's and qwen2_5_omni's have four."""

    def trim(pooling: re.Match[str]) -> str:
        return pooling[1] + ", ".join(["0, 0"] * len(pooling[2].split(",")))

    pooling = r'("top\.AvgPool".*kernel_shape = \[([\d, ]+)\].*pads = \[)[0, ]+(?=\])'
    for tower in ("vit", "audio"):
        edit_modules(converter, tower, lambda text: re.sub(pooling, trim, text))


def drop_bounds(converter: Any) -> None:
    """gemma4's bounds of clipping are in its ops, and stored too, as scalars that the compiler cannot read."""
    converter._set_clippable_linear_weight = lambda path, weights: converter.set_linear_weight(
        f"{path}.linear", weights
    )


def narrow_audio_window(converter: Any) -> str | None:
    """A frame of gemma4's audio attends to `attention_context_left` - 1 frames, itself among them."""
    audio = converter.config.get("audio_config")
    if not audio:
        return None

    @around(converter, "set_common_weight")
    def _(store: Any, path: str, weights: dict[str, Any], *kind: Any) -> None:
        store(path, weights, *kind)
        if path.endswith(".norm_pre_attn"):
            mask = path.replace("norm_pre_attn", "self_attn.blocked_attn_mask")
            # A chunk's context starts so far back that frame N's oldest key is at place N.
            frames = np.arange(audio.attention_chunk_size)
            weights[f"{mask}.weight"][..., frames, frames] = 0
            weights[f"{mask}_bias.weight"][..., frames, frames] = audio.attention_invalid_logits_value

    return "the audio tower's attention looks back one frame less than llm_convert.py's"


def apply_post_layernorm(converter: Any) -> str:
    """minicpmv's last norm is stored with the tower, and then not applied."""
    norm = "vpm.post_layernorm"

    @around(converter, "linear")
    def _(project: Any, mlir: Any, path: str, states: Any, *shapes: Any, **options: Any) -> Any:
        if path == "resampler.kv_proj" and f"{norm}.weight" not in mlir.load_weight:
            states = converter.layer_norm(mlir, states, norm, eps=converter.vit_ln_eps)
        return project(mlir, path, states, *shapes, **options)

    return "the vision tower's post_layernorm is applied, which llm_convert.py leaves out"


def keep_position_table(converter: Any) -> str | None:
    """minicpmv spreads any image over its whole table of positions, which is cut to `max_pixels`."""
    rows = (converter.image_size // converter.patch_size) ** 2
    if rows == converter.num_patches:
        return None

    @around(converter, "linear")
    def _(project: Any, mlir: Any, path: str, *arguments: Any, **options: Any) -> Any:
        if path == "vpm.embeddings.patch_embedding":

            @around(mlir, "create_weight_op")
            def _(create: Any, name: str, shape: list[int], *kind: Any) -> Any:
                is_table = name == "vpm.embeddings.position_embedding.weight"
                return create(name, [rows, shape[1]] if is_table else shape, *kind)

        return project(mlir, path, *arguments, **options)

    return "the vision tower keeps its whole table of positions, which llm_convert.py sizes by max_pixels"


def read_tile_gate(converter: Any) -> str | None:
    gate = math.tanh(converter.model.read("vision_model.pre_tile_positional_embedding.gate").item())
    if math.isclose(gate, MLLAMA_GATE, rel_tol=1e-6):
        return None
    constant = rf"const_val = {f'{MLLAMA_GATE:.9f}'[:-1]}\d* : f64"
    edit_modules(converter, "vit", lambda text: re.sub(constant, f"const_val = {gate:.17e} : f64", text))
    return "the tile embedding's gate is the checkpoint's, where llm_convert.py takes the 11B model's"


def declare_tile_rows(converter: Any) -> None:
    """mllama's rows of tile embeddings are declared with one dimension too few."""
    row = converter.max_num_tiles * converter.vit_hidden_size
    rows = rf"tensor<(1x(?:{row}|{row * converter.num_patches})xf32>)"
    edit_modules(converter, "vit", lambda text: re.sub(rows, r"tensor<1x\1", text))


def stop_at_selected_layer(converter: Any) -> None:
    """Janus's tower ends at `select_layer`, which counts from the end unless it is positive."""
    selected = converter.config.vision_config.params.get("select_layer", -1)
    converter.depth = min(converter.depth, selected if selected > 0 else converter.depth + selected + 1)


def declare_batches(converter: Any) -> None:
    """paddleocr_vl reshapes its attention's result to rows, and declares it with a batch."""
    reshape = r'("top\.Reshape".*shape = \[)(-1, \d+\].*-> tensor<1x)'
    edit_modules(converter, "vit", lambda text: re.sub(reshape, r"\g<1>1, \2", text))


def name_ops_apart(converter: Any) -> None:
    """The compiler wants each op's name to be unique, and paddleocr_vl gives one name twice."""
    uses = collections.Counter[tuple[Any, str]]()

    @around(converter, "get_loc")
    def _(locate: Any, name: Any, mlir: Any) -> Any:
        uses[mlir, str(name)] += 1
        count = uses[mlir, str(name)]
        return locate(name if count == 1 else f"{name}.{count}", mlir)


def declare_merged_squares(converter: Any) -> None:
    """paddleocr_vl's squares of patches are declared in their old shape once their axes are swapped."""
    merged = 2 * converter.patch_size
    if any(side % merged for side in converter.max_shape):
        raise Refused(f"its vision tower needs each side of max_pixels to be a multiple of {merged}")
    rows, columns = (side // merged for side in converter.max_shape)
    old, new = f"tensor<1x{rows}x2x{columns}x2x", f"tensor<1x{rows}x{columns}x2x2x"
    # The shape is that of the permutation's result, and of the next op's operand.
    places = rf'(order = \[0, 1, 3, 2, 4, 5\].*-> |"top\.Reshape".*: \(){old}'
    edit_modules(converter, "vit", lambda text: re.sub(places, rf"\g<1>{new}", text))


def follow_paddleocr(converter: Any) -> str:
    """Positions are interpolated between the middles of patches, and the projector has the exact GELU."""
    stored = converter.image_size // converter.patch_size
    # The compiler rounds the scaled size down.
    scales = [(side // converter.patch_size + 1e-6) / stored for side in converter.max_shape]

    def interpolate(text: str) -> str:
        text = text.replace('coord_mode = "align_corners"', 'coord_mode = "half_pixel"')
        for axis, scale in zip("hw", scales, strict=True):
            text = re.sub(rf"scale_{axis} = \S+", f"scale_{axis} = {scale:.17e}", text)
        return text

    edit_modules(converter, "vit", interpolate)

    @around(converter, "activate")
    def _(activate: Any, mlir: Any, states: Any, kind: str, path: str) -> Any:
        return activate(mlir, states, "gelu" if path.startswith("mlp_AR") else kind, path)

    return "the vision tower interpolates its positions as transformers does, and not as llm_convert.py"


def keep_tower_epsilon(converter: Any) -> str | None:
    """Qwen2.5's tower is given the language model's `rms_norm_eps`."""
    if converter.rms_norm_eps == QWEN_TOWER_EPSILON:
        return None

    @around(converter, "rms_norm")
    def _(normalise: Any, mlir: Any, states: Any, path: str, name: str = "", eps: float | None = None) -> Any:
        return normalise(mlir, states, path, name, QWEN_TOWER_EPSILON if "visual." in path else eps)

    return "the vision tower's norms have their own epsilon, where llm_convert.py takes rms_norm_eps"


def check_head_width(converter: Any) -> None:
    if converter.vhead_dim != 80:
        raise Refused(f"its vision tower needs heads of 80 values, not {converter.vhead_dim}; {USE_NATIVE}")


def check_deepstack_order(converter: Any) -> None:
    layers = list(converter.deepstack_visual_indexes)
    if layers != sorted(layers):
        raise Refused(f"it would sort deepstack_visual_indexes and give a wrong model; {USE_NATIVE}")


def export_image_tensors(converter: Any) -> None:
    """falcon_perception's program works with two tensors itself, from a file that nothing writes."""
    keys = {"img_projector_weight": "img_projector.weight", "freqs_cis_golden": "freqs_cis_golden"}

    def gen_image_tensors() -> None:
        tensors = {key: converter.model.read(name) for key, name in keys.items()}
        np.savez(Path(converter.config_dir, "falcon_extra_weights.npz"), **tensors)

    if all(map(converter.model.is_exist, keys.values())):
        converter.all_gen_mlirs.append(gen_image_tensors)


#: The corrections for each `model_type`, in order.
BY_FAMILY: dict[str, tuple[Correction, ...]] = {
    "falcon_perception": (export_image_tensors,),
    "gemma3": (drop_absent_towers, drop_extra_pads),
    "gemma3_text": (drop_absent_towers,),
    "gemma4": (drop_absent_towers, drop_bounds, narrow_audio_window),
    "janus": (stop_at_selected_layer,),
    "minicpmv": (apply_post_layernorm, keep_position_table),
    "mllama": (read_tile_gate, declare_tile_rows),
    "multi_modality": (stop_at_selected_layer,),
    "paddleocr_vl": (declare_batches, name_ops_apart, declare_merged_squares, follow_paddleocr),
    "qwen2_5_omni": (drop_extra_pads, keep_tower_epsilon),
    "qwen2_5_vl": (check_head_width, keep_tower_epsilon),
    "qwen3_vl": (check_deepstack_order,),
}
