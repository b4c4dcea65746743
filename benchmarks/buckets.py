"""The time of a step that just fills each bucket, and what one more row or token adds. The weights are random.

python -m benchmarks.buckets [SPEC]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import jax

import compiler
from compiler.tools.bench import Work

ROUNDS = 11
SHORT_REPLY = 9
LONG_REPLY = 41


def median_seconds(model: compiler.Model, work: Work) -> float:
    prompts = work.prompts(model.program.spec.vocab)
    sampling = compiler.Sampling(max_tokens=work.reply, temperature=0, ignore_eos=True)
    model.generate(prompts, sampling)
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        model.generate(prompts, sampling)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def decode_step_seconds(model: compiler.Model, rows: int) -> float:
    """The difference between two calls leaves out their start and their end."""
    short, long = (median_seconds(model, Work(rows, 1, reply)) for reply in (SHORT_REPLY, LONG_REPLY))
    return (long - short) / (LONG_REPLY - SHORT_REPLY)


def first_token_seconds(model: compiler.Model, tokens: int) -> float:
    return median_seconds(model, Work(1, tokens, 1))


def print_table(unit: str, figure: str, sizes: list[int], largest: int, seconds: Callable[[int], float]) -> None:
    times = []
    jumps = []
    for size in sizes:
        full = seconds(size)
        times.append(f"{1e3 * full:.2f}")
        jumps.append(f"{seconds(size + 1) / full - 1:+.0%}" if size < largest else "")
    print(f"\n| {unit} |", *(f"{size:,} |" for size in sizes))
    print("|---|" + "--:|" * len(sizes))
    print(f"| {figure}, ms |", *(f"{cell} |" for cell in times))
    print("| With one more |", *(f"{cell} |" for cell in jumps), flush=True)


def report(model: compiler.Model) -> None:
    options = model.program.options
    buckets = model.program._buckets.sampling
    longest = model.program.cache_plan.longest - 1  # The reply needs a place.
    lengths = sorted({bucket.tokens for bucket in buckets if not bucket.decode and bucket.tokens <= longest})
    print_table("Prompt tokens", "First token", lengths, longest, lambda size: first_token_seconds(model, size))
    rows = [bucket.rows for bucket in buckets if bucket.decode]
    print_table("Rows", "A decode step", rows, options.max_sequences, lambda size: decode_step_seconds(model, size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spec", nargs="?", default="gpt-oss-20b")
    with compiler.compile(parser.parse_args().spec, weights="random", prefix_cache=False) as model:
        print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
        model.warm_up()  # It compiles the buckets side by side.
        report(model)


if __name__ == "__main__":
    main()
