"""The scheduler's time per step, by the rows in a step and by the requests that wait. It needs no device.

python -m benchmarks.host
"""

import statistics
import time
from collections import Counter

import numpy as np

import compiler
from compiler.engine.cache_manager import Memory
from compiler.engine.scheduler import Scheduler
from compiler.engine.sequence import Sequence


def microseconds_per_step(rows: int, waiting: int) -> float:
    plan = compiler.lower("gpt-oss-20b", kernels="pallas", max_sequences=rows).cache_plan
    scheduler = Scheduler(Memory(plan, Counter(), prefix_cache=True), Counter(), step_tokens=4096, scoring_tokens=1)
    for prompt in np.random.default_rng(0).integers(0, 200_000, (rows + waiting, 64)).tolist():
        scheduler.add(Sequence(prompt, 1024, compiler.Sampling()))
    times = []
    for _ in range(20):
        began = time.perf_counter()
        for _ in range(plan.page_size):  # Every row starts one new page in this many steps.
            step = scheduler.plan()
            assert step
            for sequence, draws in zip(step.sequences, step.draws, strict=True):
                sequence.tokens += [0] * len(draws)
                sequence.pending = 0
        times.append((time.perf_counter() - began) / plan.page_size)
    return 1e6 * statistics.median(times)


if __name__ == "__main__":
    print("| Rows in a step | 1,000 waiting | 10,000 waiting |\n|--:|--:|--:|")
    for rows in (8, 64, 512):
        print(f"| {rows} |", *(f"{microseconds_per_step(rows, waiting):,.0f} µs |" for waiting in (1_000, 10_000)))
