"""torch's interpolations in terms of `index_select`, which torch-mlir lowers to every backend."""

import functools
from collections.abc import Callable
from typing import Any

import torch

CUBIC = -0.75
"""The coefficient of torch's bicubic kernel."""


def _weight(distance: Any, is_cubic: bool) -> Any:
    if not is_cubic:
        return 1 - distance
    near = (distance * (CUBIC + 2) - (CUBIC + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * CUBIC
    return torch.where(distance <= 1, near, far)


def _along(x: Any, axis: int, count: int, factor: float | None, mode: str, aligns_corners: bool) -> Any:
    length = x.shape[axis]
    at, step = torch.arange(count, dtype=torch.float32), 1 / factor if factor else length / count

    def pick(places: Any) -> Any:
        return x.index_select(axis, places.clamp(0.0, length - 1.0).to(torch.int64))

    if mode == "nearest":
        return pick((at * (length / count if count in (length, 2 * length) else step)).floor())
    if mode == "nearest_exact":
        return pick(((at + 0.5) * step).floor())
    if count == length and mode == "linear":
        return x
    source = at * ((length - 1) / max(count - 1, 1)) if aligns_corners else (at + 0.5) * step - 0.5
    places = [source.floor() + offset for offset in (range(-1, 3) if mode == "cubic" else range(2))]
    shape = [-1] + [1] * (x.dim() - 1 - axis)
    weights = (_weight((place - source).abs(), mode == "cubic").to(x.dtype).view(shape) for place in places)
    return functools.reduce(
        torch.add, (pick(place) * weight for place, weight in zip(places, weights, strict=True))
    )


def _decomposition(mode: str, takes_lists: bool) -> Callable[..., Any]:
    def interpolate(x: Any, sizes: Any, *rest: Any) -> Any:
        # Sizes that are known only at run time are left to torch-mlir.
        if not all(isinstance(length, int) for length in (*x.shape[2:], *(sizes or ()))):
            return NotImplemented
        aligns_corners = "nearest" not in mode and rest[0]
        scales: Any = rest if "nearest" in mode else rest[1:]
        factors: list[Any] = [*((scales[0] or ()) if takes_lists else scales), None, None, None]
        for axis in range(x.dim() - 2):
            count = sizes[axis] if sizes else int(x.shape[2 + axis] * factors[axis])
            x = _along(x, 2 + axis, count, factors[axis], mode, aligns_corners)
        return x

    return interpolate


MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest_exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}

UPSAMPLING = {
    getattr(getattr(torch.ops.aten, name), overload): _decomposition(mode, overload == "vec")
    for name, mode in MODES.items()
    for overload in ("vec", "default")
}
"""The decomposition of each operator."""
