"""How near a built model's outputs are to the reference's, on one sample."""

from typing import Any

import numpy as np

from .job import Miss


def similarity(got: Any, expected: Any) -> tuple[float, float]:
    """The cosine, and the Euclidean similarity: one less the distance over the mean's length."""
    if got.size != expected.size:
        return 0, 0
    ours, theirs = got.astype("f8").ravel(), expected.astype("f8").ravel()
    finite = np.isfinite(theirs)
    if not finite.any() or not np.isfinite(ours[finite]).all():
        return 0, 0
    ours, theirs = ours[finite], theirs[finite]
    if np.allclose(ours, theirs, rtol=0, atol=1e-12):
        return 1, 1
    norm = np.linalg.norm
    cosine = ours @ theirs / max(norm(ours) * norm(theirs), 1e-300)
    euclidean = 1 - norm(ours - theirs) / max(norm(ours + theirs) / 2, 1e-300)
    return float(min(cosine, 1)), float(max(euclidean, -1))


def least_similarity(got: list[Any], expected: list[Any]) -> tuple[float, float]:
    """The lowest of each similarity among the outputs."""
    pairs = [similarity(a, b) for a, b in zip(got, expected, strict=True) if a.size or b.size]
    if not pairs:
        raise Miss("nothing was compared: each output is empty")
    return min(pair[0] for pair in pairs), min(pair[1] for pair in pairs)


def score(got: list[Any], expected: list[Any], repeats: int) -> dict[str, Any]:
    """A `Score`, as Rust reads it. The sample was repeated so often to fill the batch."""
    copies = repeats if expected[0].ndim and len(expected[0]) % repeats == 0 else 1
    ours, theirs = (x.ravel()[: x.size // copies] for x in (got[0], expected[0]))

    def best(values: Any) -> int | None:
        is_usable = values.size and not np.isnan(values.astype("f8")).any()
        return int(values.argmax()) if is_usable else None

    return {
        "cosine": least_similarity(got, expected)[0],
        "class": best(ours),
        "reference_class": best(theirs),
        "classes": theirs.size,
    }
