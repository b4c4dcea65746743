"""The kernel benchmark's cases, at gpt-oss-20b's sizes, and the clock that both sides share."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

HIDDEN = 2880
EXPERTS = 32
TOP_K = 4
HEADS = 64
KV_HEADS = 8
DIM = 64
PAGE = 16

type Timer = Callable[[], float]


class Attention(NamedTuple):
    rows: int
    queries: int
    context: int
    window: int | None = None

    @property
    def pages(self) -> int:
        return self.rows * self.context // PAGE

    @property
    def copies(self) -> int:
        """Calls take turns among this many caches, so that the L2 cache does not hold what the next one reads."""
        read = self.rows * min(self.context, (self.window or self.context) + self.queries) * KV_HEADS * DIM * 4
        return min(self.calls, -(-(2**27) // read))

    @property
    def calls(self) -> int:
        return 96 if self.rows * self.queries <= 8 else 24

    def tables(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(self.pages).reshape(self.rows, -1).astype(np.int32)

    def __str__(self) -> str:
        kind = f"decode attention, batch {self.rows}" if self.queries == 1 else "prefill attention"
        return f"{kind}, {f'window {self.window}' if self.window else f'context {self.context}'}"


class Experts(NamedTuple):
    """Routing, both matmuls and the weighted sum. Routes are evenly random, and the same for both sides."""

    tokens: int
    copies: int = 4
    calls: int = 12

    def logits(self) -> np.ndarray:
        return np.random.default_rng(0).normal(size=(self.calls, self.tokens, EXPERTS)).astype(np.float32)

    def __str__(self) -> str:
        return f"expert layer, {self.tokens} tokens"


CASES: list[Attention | Experts] = [
    *(Experts(tokens) for tokens in (1, 8, 32, 256, 4096)),
    *(Attention(rows, 1, *seen) for seen in ((1024,), (8192,), (1024, 128)) for rows in (1, 8, 64, 256)),
    *(Attention(1, 8192, 8192, window) for window in (None, 128)),
]


def best_of(launch: Callable[[], object], wait: Callable[[], object], rounds: int = 4, launches: int = 8) -> float:
    """Seconds for one launch, in the fastest of a few rounds of launches back to back."""
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        times.append((time.perf_counter() - began) / launches)
    return min(times)
