"""What the KV cache's dtype does to SmolLM2's perplexity, on the prose of the Python language reference.

python -m benchmarks.perplexity
"""

from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import compiler

MODEL, WINDOWS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 1024


def perplexity(kv_dtype: str, windows: np.ndarray) -> float:
    model = compiler.compile(weights=MODEL, dtype="float32", kv_dtype=kv_dtype, kernels="xla", kv_pages=LENGTH // 16)
    losses = []
    for tokens in windows:
        logits = model.logits(tokens)[:-1]
        losses.append(np.logaddexp.reduce(logits, axis=1, dtype=float) - logits[np.arange(len(logits)), tokens[1:]])
    return float(np.exp(np.mean(losses)))


if __name__ == "__main__":
    text = "\n".join(topics[name] for name in sorted(topics))
    windows = np.reshape(Tokenizer.from_pretrained(MODEL).encode(text).ids[: WINDOWS * LENGTH], (WINDOWS, LENGTH))
    for name in ("float32", "bfloat16", "float8_e4m3fn"):
        print(f"| {name} | {perplexity(name, windows):.3f} |", flush=True)
