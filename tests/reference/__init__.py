"""transformers' answers for a few models, as `record.py` saved them."""

from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parent

PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "pythia": "EleutherAI/pythia-14m",
    "gpt2": "openai-community/gpt2",
}


def answers(name: str) -> dict[str, Any]:
    """The record of a model in `PUBLISHED` or `tiny.CHECKPOINTS`.

    Always: `tokens` (the prompt) and `greedy` (its continuation), both lists, and `logits`, which is float32
    `[len(tokens), len(vocab_ids)]`, with each position's `logsumexp` over the whole vocabulary.
    Published models add `prompt` and `text`. Pythia adds `logits_float32` and `logits_bfloat16`, which cover
    `tokens + greedy`.
    """
    with np.load(FOLDER / f"{name}.npz") as record:
        return {key: array if array.dtype.kind == "f" else array.tolist() for key, array in record.items()}


def distance(logits: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
