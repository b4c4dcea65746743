"""SmolLM2's decode speed on the CPU in float32, beside transformers in the same process. It needs torch.

python -m benchmarks.cpu
"""

import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

import compiler

MODEL, PROMPT, REPLY = "HuggingFaceTB/SmolLM2-135M-Instruct", list(range(100, 164)), 128


def milliseconds_per_token(generate: Callable[[int], object]) -> float:
    """The best of three, less the time to the first token."""

    def best(tokens: int) -> float:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            generate(tokens)
            times.append(time.perf_counter() - began)
        return min(times)

    return 1e3 * (best(1 + REPLY) - best(1)) / REPLY


if __name__ == "__main__":
    model = compiler.compile(weights=MODEL, dtype="float32", prefix_cache=False)
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ours = milliseconds_per_token(
        lambda n: model.generate([PROMPT], compiler.Sampling(n, temperature=0, ignore_eos=True))
    )
    theirs = milliseconds_per_token(
        lambda n: peer.generate(torch.tensor([PROMPT]), min_new_tokens=n, max_new_tokens=n, do_sample=False)
    )
    print(f"specjit {ours:.1f} ms a token, transformers {theirs:.1f} ms: {theirs / ours:.2f}x")
