"""Writes a tiny checkpoint's random tensors with NumPy alone, so that a recording need not hold them."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from compiler.errors import CapabilityError
from compiler.tools.verify.recording import TinyRecipe
from compiler.tools.verify.sketch import noise

MOST_PARAMETERS = 30_000_000


def write_tiny_checkpoint(config: dict[str, Any], recipe: TinyRecipe, folder: Path) -> None:
    parameters = sum(map(math.prod, recipe.shapes.values()))
    if parameters > MOST_PARAMETERS:
        raise CapabilityError(f"a tiny checkpoint has at most {MOST_PARAMETERS:,} parameters, not {parameters:,}")
    tensors = {name: _random_tensor(name, tuple(shape), recipe.seed) for name, shape in recipe.shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _random_tensor(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """transformers would start norms at 1 and biases at 0, where a spec could mistake one for another unnoticed."""
    if name.endswith(("A_log", "dt_bias")):  # A recurrent state then lasts for several tokens.
        mean, deviation = -1.0, 0.4
    elif "bias" in name:
        mean, deviation = 0.0, 0.3
    elif len(shape) <= 1 or "norm" in name:
        mean, deviation = 1.0, 0.25
    else:
        mean, deviation = 0.0, max(shape[-1], 1) ** -0.5
    return np.asarray(mean + deviation * noise([seed, zlib.crc32(name.encode())], shape), np.float32)
