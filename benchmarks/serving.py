"""gpt-oss-20b's runtime on a GPU, with random weights: warm-up, memory, a long prompt and a second turn.

python -m benchmarks.serving
"""

import time
from collections.abc import Callable

import jax
import numpy as np

import compiler

_RANDOM = np.random.default_rng(0)


def seconds(action: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def prompt(length: int) -> list[int]:
    return _RANDOM.integers(0, 200_000, length).tolist()


def exactly(tokens: int) -> compiler.Sampling:
    return compiler.Sampling(max_tokens=tokens, ignore_eos=True)


def report(model: compiler.Model) -> None:
    warm_up = seconds(model.warm_up)
    programs = model.stats()["compilations"]
    print(f"warm_up: {warm_up:.1f} s for {programs} programs")

    whole = seconds(model.generate, [prompt(1024)], exactly(256))
    print(f"256 tokens after a prompt of 1,024: {1e3 * whole / 256:.2f} ms a token, the prompt included")

    def cold_and_second_turn() -> list[float]:
        history = prompt(16_000)
        history += model.generate([history], exactly(64))[0].tokens + prompt(32)
        return [1e3 * seconds(model.generate, [tokens], exactly(1)) for tokens in (prompt(len(history)), history)]

    for cold, warm in (cold_and_second_turn() for _ in range(3)):
        print(f"first token after 16,096: {cold:.0f} ms cold, {warm:.1f} ms as a second turn ({cold / warm:.1f}x)")

    print(f"a prompt of 120,000 tokens and 16 more: {seconds(model.generate, [prompt(120_000)], exactly(16)):.1f} s")

    stats = model.stats()
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    print(f"peak memory: {(peak - stats['kv_bytes']) / 1e9:.2f} GB beside {stats['kv_bytes'] / 1e9:.1f} GB of KV")
    print(f"compilations since warm_up: {stats['compilations'] - programs}")


if __name__ == "__main__":
    model = compiler.compile("gpt-oss-20b", weights="random", kernels="pallas")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    report(model)
