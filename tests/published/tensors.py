"""Seeded random tensors, and the ways in which checkpoints name and pack them."""

import re
import zlib

import numpy as np
import torch

Tensors = dict[str, torch.Tensor]
GROUP = 128


def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Values that keep a net's states near 1. Both 16-bit types hold them exactly, and 4 bits a matrix."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith(("_min", "_max")):
        return torch.tensor(2.0 if name.endswith("_max") else -2.0)
    if len(shape) < 2:
        middle = 0 if name.endswith("bias") else 64
        return torch.tensor((middle + random.integers(-24, 24, shape)) / 64).float()
    width = shape[-1] if "experts" in name else int(np.prod(shape[1:]))
    step = 2.0 ** -round(np.log2(7 * width**0.5))
    codes = random.integers(0, 16, (int(np.prod(shape)) // width, width), np.int8)
    groups = codes.reshape(-1, GROUP if width % GROUP == 0 else width)
    groups[:, :2] = 0, 15
    zeros, scales = (random.integers(*bounds, (len(groups), 1), np.int8) for bounds in ((7, 9), (1, 3)))
    return torch.from_numpy((groups - zeros) * scales).float().mul(step).reshape(shape)


def scrambled(model: torch.nn.Module) -> torch.nn.Module:
    for name, tensor in model.state_dict().items():
        tensor.copy_(draw(name, tuple(tensor.shape)))
    return model.eval()


def with_values(tensors: Tensors, values: dict[str, list[float]]) -> Tensors:
    """Replaces each tensor whose name ends in a key of `values`."""
    ends = ((name, end) for name in tensors for end in values if name.endswith(end))
    return tensors | {name: torch.tensor(values[end]) for name, end in ends}


def spelled_out(name: str) -> list[str]:
    """`{a,b}` in a name stands for either, as in a shell, and a last dot for a weight and its bias."""
    choice = re.search("{(.*?)}", name + "{weight,bias}" if name.endswith(".") else name)
    if choice is None:
        return [name]
    return [
        whole
        for word in choice[1].split(",")
        for whole in spelled_out(choice.string.replace(choice[0], word, 1))
    ]


def listed(shapes: dict[str, tuple[int, ...]]) -> Tensors:
    pairs = ((name, shape) for pattern, shape in shapes.items() for name in spelled_out(pattern))
    return {name: draw(name, shape[:1] if name.endswith(".bias") else shape) for name, shape in pairs}


def renamed(tensors: Tensors, changes: dict[str, str]) -> Tensors:
    """Applies regular expressions to the names, in order."""
    for pattern, replacement in changes.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def with_fused_qkv(tensors: Tensors, fused: str) -> Tensors:
    """Stacks each `q_proj` with its `k_proj` and `v_proj`, as `fused`."""
    tensors = dict(tensors)
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", fused)] = torch.cat(parts)
    return tensors


def packed(tensors: Tensors, method: str, pattern: str) -> Tensors:
    """Stores the matrices whose names match as AWQ or GPTQ does, without loss."""

    def words(codes: np.ndarray, order: tuple[int, ...] = tuple(range(8))) -> np.ndarray:
        nibbles = (codes[:, column::8].astype(np.uint32) << 4 * at for at, column in enumerate(order))
        return sum(nibbles).view(np.int32)

    tensors = dict(tensors)
    for name in [name for name in tensors if re.search(rf"{pattern}.*_proj(_qkv|_z)?\.weight$", name)]:
        matrix = tensors.pop(name).numpy().T
        groups = matrix.reshape(-1, GROUP, matrix.shape[1])
        scales = np.ptp(groups, axis=1) / 15
        zeros = np.rint(-groups.min(1) / scales)
        codes = np.rint(groups / scales[:, None] + zeros[:, None]).reshape(matrix.shape)
        if method == "gptq":
            parts = {"qweight": words(codes.T).T, "qzeros": words(zeros - 1)}
        else:
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": words(codes, order), "qzeros": words(zeros, order)}
        for suffix, array in (parts | {"scales": scales}).items():
            tensors[name.removesuffix("weight") + suffix] = torch.from_numpy(array.copy())
    return tensors
