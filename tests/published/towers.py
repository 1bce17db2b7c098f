"""Runs each family's towers on a random image or sound, beside transformers. Each gives errors by piece."""

from typing import Any

import numpy as np
import torch
from language import HIDDEN
from nets import Nets, error
from references import Reference

Errors = dict[str, float]
#: The rows and columns of patches in an image of any size.
ROWS, COLUMNS = 4, 6
#: The same for the native towers, which have room for more. Neither is a multiple of a window's 8.
UNEVEN_GRID = 10, 12


def noise(nets: Nets, piece: str) -> torch.Tensor:
    """A value for a piece's first input."""
    return torch.randn(next(iter(nets.inputs(piece).values())), generator=torch.Generator().manual_seed(0))


def features(output: Any) -> torch.Tensor:
    return torch.cat(list(output.pooler_output))


def merged_grid(rows: int, columns: int) -> np.ndarray:
    """The row and column of each patch, in the order of the 2 x 2 squares that are merged."""
    grid = np.indices((rows, columns)).reshape(2, rows // 2, 2, columns // 2, 2)
    return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def whole_image(nets: Nets, reference: Reference) -> Errors:
    image = noise(nets, "vit")
    return {"vit": error(nets.run("vit", image), features(reference.model.model.get_image_features(image)))}


def patches(nets: Nets, model: Any, *others: Any, grid: tuple[int, int] = (ROWS, COLUMNS)) -> Errors:
    """A tower that takes patches, their places, and `others`."""
    image = noise(nets, "vit")
    expected = model.get_image_features(image, torch.tensor([[1, *grid]])).pooler_output
    return {"vit": error(nets.run("vit", image, merged_grid(*grid), *others), torch.cat(list(expected)))}


def glm4v(nets: Nets, reference: Reference) -> Errors:
    """The program interpolates the positions."""
    embeddings, places = reference.model.model.visual.embeddings, torch.tensor(merged_grid(ROWS, COLUMNS))
    zeros = torch.zeros(nets.inputs("vit").popitem()[1])
    positions = embeddings(zeros, [len(places)], torch.tensor([[1, ROWS, COLUMNS]]), *places.T)
    return patches(nets, reference.model.model, 0, positions)


def qwen3_5(nets: Nets, reference: Reference) -> Errors:
    """On a grid of the table's own size, each patch has one of its positions."""
    nearest = np.repeat(merged_grid(4, 4) @ [4, 1], 4)
    return patches(nets, reference.model.model, nearest, 0.25, grid=(4, 4))


def padded(values: Any, length: int) -> np.ndarray:
    """`values`, with rows of zeros up to `length`."""
    values = np.asarray(values)
    return np.concatenate([values, np.zeros((length - len(values), *values.shape[1:]))])


def mask_of(groups: np.ndarray, length: int) -> np.ndarray:
    """Lets a patch see those of its own group, and hides the padding."""
    mask = np.full((length, length), HIDDEN)
    mask[: len(groups), : len(groups)] = np.where(np.equal.outer(groups, groups), 0, HIDDEN)
    return mask


def qwen2_5_vl(nets: Nets, reference: Reference) -> Errors:
    """The program sorts the patches by window. The windows at two edges are cut short."""
    tower, places, image = reference.model.model.visual, merged_grid(*UNEVEN_GRID), noise(nets, "vit")
    room, count = len(image), len(places)
    windows = places // (tower.window_size // tower.patch_size) @ [count, 1]
    order = np.argsort(windows, kind="stable")
    masks = mask_of(np.zeros(count), room), mask_of(windows[order], room)
    back = padded(np.argsort(order[::4]), room // 4)
    [seen] = nets.run("vit", padded(image[order], room), padded(places[order], room), *masks, back)
    expected = tower(image[:count], torch.tensor([[1, *UNEVEN_GRID]])).pooler_output
    return {"vit": error(seen[: count // 4], expected)}


def qwen3_vl(nets: Nets, reference: Reference) -> Errors:
    """The program stretches the table of positions over the image, and blends the four nearest rows."""
    tower, places, image = reference.model.model.visual, merged_grid(*UNEVEN_GRID), noise(nets, "vit")
    room, count, side = len(image), len(places), tower.num_grid_per_side
    points = (places * (side - 1) / np.subtract(UNEVEN_GRID, 1))[:, None]
    corners = np.floor(points) + [[0, 0], [0, 1], [1, 0], [1, 1]]
    shares = (1 - abs(corners - points)).prod(-1)
    given = (padded(values, room) for values in (places, corners.clip(max=side - 1) @ [side, 1], shares))
    seen = nets.run("vit", image, *given, mask_of(np.zeros(count), room))
    output = tower(image[:count], torch.tensor([[1, *UNEVEN_GRID]]))
    pairs = zip(seen, [output.pooler_output, *output.deepstack_features], strict=True)
    errors = {f"vit {at}": error(ours[: count // 4], theirs) for at, (ours, theirs) in enumerate(pairs)}
    states = noise(nets, "add")
    return errors | {"add": error(nets.run("add", states, states.flip(0)), states + states.flip(0))}


def qwen2_5_omni(nets: Nets, reference: Reference) -> Errors:
    """The image is within one window of the vision tower's attention."""
    sound = noise(nets, "audio")
    heard = reference.model.get_audio_features(sound, torch.ones(1, sound.shape[-1], dtype=torch.long))
    errors = patches(nets, reference.model, 0, 0, np.arange(ROWS * COLUMNS // 4))
    return errors | {"audio": error(nets.run("audio", sound), heard.last_hidden_state)}


def qwen3_asr(nets: Nets, reference: Reference) -> Errors:
    sound = noise(nets, "audio")
    heard = reference.towers["audio"](sound[0, 0], torch.tensor(sound.shape[-1:]))
    return {"audio": error(nets.run("audio", sound), heard.last_hidden_state)}


def gemma4(nets: Nets, reference: Reference) -> Errors:
    """The image has half of the patches that the net can take. vit_video is vit_image for 32 frames."""
    model, image = reference.model.model, noise(nets, "vit_image").sigmoid()
    places = torch.full((1, 36, 2), -1)
    places[0, :18] = torch.cartesian_prod(torch.arange(3), torch.arange(6)).flip(1)
    seen = model.get_image_features(image, places).pooler_output
    errors = {"vit_image": error(nets.run("vit_image", image, places)[0][0, :2], seen)}
    if model.audio_tower:
        sound = noise(nets, "audio")
        heard = model.get_audio_features(sound[0], torch.ones(1, sound.shape[2], dtype=torch.bool))
        errors["audio"] = error(nets.run("audio", sound), heard.pooler_output)
    return errors


def mllama(nets: Nets, reference: Reference) -> Errors:
    """The image has three tiles of four."""
    model, image = reference.model.model, noise(nets, "vit")
    layout, used = torch.tensor([[3]]), torch.tensor([[[1, 1, 1, 0]]])
    seen = model.multi_modal_projector(model.vision_model(image[None, None], layout, used).last_hidden_state)
    return {"vit": error(nets.run("vit", image, layout, used), seen)}


def janus(nets: Nets, reference: Reference) -> Errors:
    image, towers = noise(nets, "vit"), reference.towers
    return {
        "vit": error(nets.run("vit", image), towers["aligner"](towers["vision"](image).last_hidden_state))
    }


def paddleocr_vl(nets: Nets, reference: Reference) -> Errors:
    image = noise(nets, "vit")
    seen = reference.model.model.get_image_features(image, torch.tensor([[1, ROWS, COLUMNS]]))
    return {"vit": error(nets.run("vit", image), seen.pooler_output)}


def minicpmv(nets: Nets, reference: Reference) -> Errors:
    """The resampler's keys have sines and cosines of their column and row added, from a table 70 wide."""
    vision, resampler, image = reference.towers["vision"], reference.towers["resampler"], noise(nets, "vit")
    picture = image.reshape(ROWS, COLUMNS, 3, 14, 14).permute(2, 0, 3, 1, 4).reshape(1, 3, ROWS * 14, -1)
    buckets = []
    vision.embeddings.position_embedding.register_forward_pre_hook(lambda _, given: buckets.extend(given))
    values = resampler.ln_kv(resampler.kv_proj(vision(picture).last_hidden_state[0]))
    rows, columns = torch.cartesian_prod(torch.arange(ROWS), torch.arange(COLUMNS)).T
    quarter = values.shape[-1] // 4
    angles = [side[:, None] / 10000 ** (torch.arange(quarter) / quarter) for side in (columns, rows)]
    keys = values + torch.cat([turn(angle) for angle in angles for turn in (torch.sin, torch.cos)], dim=1)
    seen = (
        resampler.ln_post(resampler.attn(resampler.ln_q(resampler.query), keys, values)[0]) @ resampler.proj
    )
    return {"vit": error(nets.run("vit", image, buckets[0], 0, 70 * rows + columns, 0), seen)}


BY_FAMILY = {
    "gemma3": whole_image,
    "gemma4": gemma4,
    "glm4v": glm4v,
    "internvl_chat": whole_image,
    "minicpmv": minicpmv,
    "mllama": mllama,
    "multi_modality": janus,
    "paddleocr_vl": paddleocr_vl,
    "qwen2_5_omni": qwen2_5_omni,
    "qwen2_5_vl": qwen2_5_vl,
    "qwen2_vl": lambda nets, reference: patches(nets, reference.model.model, 0),
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "qwen3_asr": qwen3_asr,
    "qwen3_vl": qwen3_vl,
}
