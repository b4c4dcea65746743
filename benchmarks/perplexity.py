"""What the KV cache's dtype does to two models' perplexity, on the prose of the Python language reference.

python -m benchmarks.perplexity
"""

from pydoc_data.topics import topics
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import compiler

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"
CACHES: list[dict[str, Any]] = [
    {"kv_dtype": "float32"},
    {"kv_dtype": "bfloat16"},
    {"kv_dtype": "bfloat16", "value_dtype": "float8_e4m3fn"},
    {"kv_dtype": "float8_e4m3fn"},
]
WINDOWS, LENGTH = 8, 1024


def perplexity(name: str, cache: dict[str, Any]) -> float:
    text = "\n".join(topics[topic] for topic in sorted(topics))
    windows = np.reshape(Tokenizer.from_pretrained(name).encode(text).ids[: WINDOWS * LENGTH], (WINDOWS, LENGTH))
    model = compiler.compile(weights=name, dtype="float32", kernels="xla", kv_pages=LENGTH // 16, **cache)
    losses = []
    for tokens in windows:
        logits = model.logits(tokens)[:-1]
        losses.append(np.logaddexp.reduce(logits, axis=1, dtype=float) - logits[np.arange(len(logits)), tokens[1:]])
    return float(np.exp(np.mean(losses)))


if __name__ == "__main__":
    for cache in CACHES:
        print(cache, *(f"{perplexity(name, cache):.3f}" for name in MODELS), flush=True)
