"""Runs the same greedy work through specjit and then vLLM, on one GPU, and prints both engines' figures.

python -m benchmarks.race openai/gpt-oss-20b [WORK ...]

Work is REQUESTSxPROMPT+REPLY, in tokens. Each engine has a process of its own, its default options and no prefix cache.
A figure is of whole calls of its offline API.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import compiler
from benchmarks.processes import in_its_own_process
from compiler.tools.bench import Work
from compiler.weights.sources import resolve

DEFAULT_WORK = "1x64+1024", "8x64+1024", "32x64+512", "128x64+512", "512x1024+1024", "1x4096+1", "1x32768+128"
ROUNDS = 5
ENOUGH_SECONDS = 3
"""Work is repeated until it has taken this long."""
FULL_LOAD = 256

type Generate = Callable[[list[list[int]], int], list[int]]
"""Takes prompts and the length of a reply, and gives each reply's length."""


class Result(NamedTuple):
    start_seconds: float
    seconds: dict[Work, float]


def start_specjit(checkpoint: str, context: int) -> Generate:
    model = compiler.compile(weights=checkpoint, context=context, prefix_cache=False)
    model.warm_up()

    def generate(prompts: list[list[int]], reply: int) -> list[int]:
        sampling = compiler.Sampling(max_tokens=reply, temperature=0, ignore_eos=True)
        return [len(done.tokens) for done in model.generate(prompts, sampling)]

    return generate


def start_vllm(checkpoint: str, context: int) -> Generate:
    import vllm

    engine = vllm.LLM(
        checkpoint, max_model_len=context, max_num_seqs=512, enable_prefix_caching=False, skip_tokenizer_init=True
    )

    def generate(prompts: list[list[int]], reply: int) -> list[int]:
        sampling = vllm.SamplingParams(max_tokens=reply, temperature=0, ignore_eos=True, detokenize=False)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return [len(done.outputs[0].token_ids) for done in engine.generate(requests, sampling, use_tqdm=False)]

    return generate


ENGINES = {"specjit": start_specjit, "vLLM": start_vllm}


def measure(engine: str, checkpoint: str, vocab: int, works: list[Work]) -> Result:
    """Each figure is printed at once, since the race takes minutes and may be cut short."""
    began = time.perf_counter()
    generate = ENGINES[engine](checkpoint, max(work.prompt + work.reply for work in works))
    result = Result(time.perf_counter() - began, {})
    print(f"{engine}: starting took {result.start_seconds:.1f} s", file=sys.stderr)
    for work in works:
        prompts = work.prompts(vocab)
        generate(prompts, min(work.reply, 8))
        times: list[float] = []
        while len(times) < ROUNDS and sum(times) < ENOUGH_SECONDS:
            began = time.perf_counter()
            lengths = generate(prompts, work.reply)
            times.append(time.perf_counter() - began)
            if lengths != [work.reply] * work.requests:
                sys.exit(f"{work}: some replies were cut short")
        result.seconds[work] = statistics.median(times)
        print(f"{engine}: {work} took {result.seconds[work]:.4f} s", file=sys.stderr)
    return result


def row(work: Work, theirs: float, ours: float) -> str:
    if work.requests >= FULL_LOAD:
        unit, cells = "output tokens/s", [f"{work.requests * work.reply / each:,.0f}" for each in (theirs, ours)]
    elif work.reply >= work.prompt:
        unit, cells = "ms a step", [f"{1e3 * each / work.reply:.2f}" for each in (theirs, ours)]
    else:
        unit, cells = "ms", [f"{1e3 * each:,.1f}" for each in (theirs, ours)]
    return f"| {work}, {unit} | {' | '.join(cells)} | {theirs / ours:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder or a hub id")
    parser.add_argument("work", nargs="*", default=DEFAULT_WORK)
    arguments = parser.parse_args()
    works = list(map(Work.parse, arguments.work))
    spec, _ = resolve(None, arguments.checkpoint)
    ours, theirs = (in_its_own_process(measure, engine, arguments.checkpoint, spec.vocab, works) for engine in ENGINES)
    print("| Work | vLLM | specjit | Speed-up |\n|---|--:|--:|--:|")
    for work in works:
        print(row(work, theirs.seconds[work], ours.seconds[work]))
    starts = theirs.start_seconds, ours.start_seconds
    print(f"| Loading and compiling, s | {starts[0]:.0f} | {starts[1]:.0f} | {starts[0] / starts[1]:.2f}x |")


if __name__ == "__main__":
    main()
