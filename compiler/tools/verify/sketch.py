"""Sketches: random projections, which stand in for the values inside a block and keep a recording small."""

from dataclasses import dataclass

import numpy as np

SKETCH_WIDTH = 8
"""Enough to tell rounding from a mistake, which lie orders of magnitude apart."""


@dataclass(frozen=True)
class Sketch:
    width: int
    """Of the value, for each token."""
    rows: np.ndarray
    """Float32 `[tokens, SKETCH_WIDTH]`. It is linear in the value, so a wrong factor shows as that factor."""


def sketch(value: np.ndarray) -> Sketch:
    """Of a value `[tokens, ...]`."""
    flat = value.reshape(len(value), -1)
    width = flat.shape[1]
    with np.errstate(all="ignore"):  # A mask holds infinities.
        rows = flat @ noise(width, (width, SKETCH_WIDTH)) / np.sqrt(width)
        return Sketch(width, rows.astype(np.float32))


def sketch_routes(experts: np.ndarray, weights: np.ndarray) -> Sketch:
    """Of routing weights `[tokens, top_k]`, whatever order the router gives its experts in."""
    return sketch(np.take_along_axis(weights, np.argsort(experts), axis=1))


def noise(seed: int | list[int], shape: tuple[int, ...]) -> np.ndarray:
    """Uniform, with mean 0 and variance 1. Only a bit generator's raw stream is the same in every NumPy version."""
    words = np.random.PCG64(seed).random_raw(int(np.prod(shape)))
    return ((words / 2.0**63 - 1) * np.sqrt(3)).reshape(shape)
