"""What transformers computed for one checkpoint and one prompt, and the safetensors file that keeps it.

A recording knows nothing of any spec, so it stays valid while a spec is edited.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, Json, JsonValue, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from compiler.errors import CheckpointError
from compiler.tools.verify.sketch import SKETCH_WIDTH, Sketch
from compiler.weights.files import one_line

_HEADER_KEY = "specjit_recording"
_CHECKSUM_KEY = "sha256"
# Most blocks round by about 1e-6. One with huge attention scores can round by a hundred times that.
_LEAST_TOLERANCE = 1e-4
_ROUNDING_MARGIN = 10


class TinyRecipe(BaseModel):
    """With the config, all that it takes to make a tiny checkpoint again."""

    seed: Annotated[int, Field(ge=0)]
    shapes: dict[str, list[Annotated[int, Field(ge=0)]]]


class Provenance(BaseModel):
    transformers: str
    """Its version."""
    config: Json[dict[str, JsonValue]]
    fingerprint: str
    """Of the checkpoint's tensors."""
    tiny: TinyRecipe | None = None


class Rounding(BaseModel):
    """How far transformers' results move when it rounds in another way, as relative errors."""

    blocks: dict[str, FiniteFloat]
    """Of each block by itself, by spec path."""
    logits: FiniteFloat
    """Of the whole model."""

    def tolerance(self, path: str) -> float:
        return max(_LEAST_TOLERANCE, _ROUNDING_MARGIN * self.blocks[path])

    def logit_tolerance(self) -> float:
        return max(_LEAST_TOLERANCE, _ROUNDING_MARGIN * self.logits)


@dataclass(frozen=True, eq=False)
class Activation:
    """What one of transformers' modules took or gave."""

    block: str
    """The spec path of the block that was running."""
    name: str
    sketch: Sketch


@dataclass(frozen=True)
class Recording:
    provenance: Provenance
    tokens: np.ndarray
    blocks: dict[str, np.ndarray]
    """Float32 `[tokens, width]` by spec path: the residual stream, and last the logits."""
    activations: list[Activation]
    rounding: Rounding


class _Header(BaseModel):
    version: Literal[1]
    provenance: Provenance
    rounding: Rounding
    activations: list[tuple[str, str, int]]
    """The block, the name and the width of each sketch."""


def block_paths(layers: int) -> list[str]:
    return ["input", *(f"layers.{index}" for index in range(layers)), "output"]


def write_recording(recording: Recording, path: Path) -> None:
    *streams, logits = recording.blocks.values()
    arrays = {
        "tokens": recording.tokens,
        "streams": np.stack(streams),
        "logits": np.ascontiguousarray(logits),
        "sketches": np.stack([each.sketch.rows for each in recording.activations]),
    }
    activations = [(each.block, each.name, each.sketch.width) for each in recording.activations]
    header = _Header(version=1, provenance=recording.provenance, rounding=recording.rounding, activations=activations)
    text = header.model_dump_json(round_trip=True)
    path.write_bytes(save(arrays, {_HEADER_KEY: text, _CHECKSUM_KEY: _checksum(text, arrays)}))


def read_recording(path: Path) -> Recording:
    def refusal(problem: str) -> CheckpointError:
        return CheckpointError(f"{one_line(str(path))} {problem}; `specjit verify --record` writes one")

    if not path.is_file():
        raise refusal("is no file, so no recording")
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if _HEADER_KEY not in metadata:
                raise refusal("holds tensors, but is no recording")
            arrays = file.get_tensors()
    except (SafetensorError, TypeError) as error:  # The latter is for a type that NumPy lacks.
        raise refusal(f"is no recording, or a damaged one ({one_line(str(error))})") from None
    if metadata.get(_CHECKSUM_KEY) != _checksum(metadata[_HEADER_KEY], arrays):
        raise refusal("is a damaged recording: its checksum is wrong")
    try:
        header = _Header.model_validate_json(metadata[_HEADER_KEY])
    except ValidationError:
        header = None
    if header is None or not _is_consistent(arrays, header):
        raise refusal("is a recording in a format that this version of specjit cannot read")

    streams = arrays["streams"]
    blocks = dict(zip(block_paths(len(streams) - 1), [*streams, arrays["logits"]], strict=True))
    activations = [
        Activation(block, name, Sketch(width, rows))
        for (block, name, width), rows in zip(header.activations, arrays["sketches"], strict=True)
    ]
    return Recording(header.provenance, arrays["tokens"], blocks, activations, header.rounding)


def _is_consistent(arrays: dict[str, np.ndarray], header: _Header) -> bool:
    kinds = {name: (array.dtype.name, array.ndim) for name, array in arrays.items()}
    if kinds != {
        "tokens": ("int32", 1),
        "streams": ("float32", 3),
        "logits": ("float32", 2),
        "sketches": ("float32", 3),
    }:
        return False
    length = len(arrays["tokens"])
    return (
        all(array.size for array in arrays.values())
        and arrays["streams"].shape[1] == length
        and len(arrays["logits"]) == length
        and arrays["sketches"].shape == (len(header.activations), length, SKETCH_WIDTH)
        and list(header.rounding.blocks) == block_paths(len(arrays["streams"]) - 1)
    )


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    """A flipped bit would otherwise be reported as a mistake in the spec."""
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
