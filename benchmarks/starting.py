"""The time from the start of a process to its first token, and that of `warm_up()`, with an empty and a full cache.

python -m benchmarks.starting CHECKPOINT

Each start is a process of its own, with default options. Your own compile cache is neither read nor written. The
first start includes reading the checkpoint from disk, unless that is in the page cache.
"""

import argparse
import os
import tempfile
import time

import compiler
from benchmarks.processes import in_its_own_process

PROMPT_TOKENS = 64


def first_token(checkpoint: str, started: float) -> dict[str, float]:
    with compiler.compile(weights=checkpoint) as model:
        compiled = time.time()
        model.generate([list(range(PROMPT_TOKENS))], compiler.Sampling(max_tokens=1, temperature=0))
        return {
            "From the start of the process until `compile` returns": compiled - started,
            "Until the first token": time.time() - started,
        }


def warm_up(checkpoint: str, _started: float) -> dict[str, float]:
    with compiler.compile(weights=checkpoint) as model:
        began = time.perf_counter()
        model.warm_up()
        return {"`warm_up()`": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder, or a hub id that is already downloaded")
    checkpoint = parser.parse_args().checkpoint
    # specjit's default, which it sets only for a cache that it chose itself.
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    print("| Seconds | Empty compile cache | Cached |\n|---|--:|--:|")
    for start in (first_token, warm_up):
        with tempfile.TemporaryDirectory(prefix="specjit-cache-") as cache:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
            cold = in_its_own_process(start, checkpoint, time.time())
            cached = in_its_own_process(start, checkpoint, time.time())
        for name in cold:
            print(f"| {name} | {cold[name]:.1f} | {cached[name]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
