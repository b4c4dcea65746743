"""One of two processes of a mesh. It prints what it got as JSON."""

import asyncio
import dataclasses
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import compiler
from compiler.coordinator import join_processes
from compiler.weights.extraction import Extraction
from tests.reference.agreement import SMALL
from tests.runtime.checks import byte_tokenizer, give_tokenizer, greedy, spelled

PROMPTS = [list(range(start, start + 17)) for start in (0, 30, 60)]


def work(folder, mesh, pause):
    """`pause` slows one process down, wherever timing could change its schedule."""
    model = compiler.compile(folder, **SMALL | {"max_sequences": 3, "kv_pages": 32}, mesh=mesh)
    stream = model.stream(PROMPTS[0], greedy(40))
    streamed = next(stream).tokens
    time.sleep(pause)
    batch = model.generate(PROMPTS, greedy(9))
    streamed += next(stream).tokens
    time.sleep(pause)
    stream.close()
    batch += model.generate([PROMPTS[1] + batch[1].tokens], greedy(9))

    give_tokenizer(model, pytest.MonkeyPatch())
    stopping = greedy(40, stop=spelled(batch[0].tokens[:5]))
    for piece in model.stream(PROMPTS[0], stopping):
        streamed += piece.tokens
        time.sleep(pause / 4)
    batch[:0] = model.generate(PROMPTS[:2], [stopping, greedy(9)])
    assert (len(batch[0].tokens), batch[0].finish_reason) == (5, "stop")
    results = {"streamed": streamed, "batch": list(map(dataclasses.asdict, batch))}
    return model, results | {"logits": model.logits(PROMPTS[2])[-1].tolist()}


def overlapping(model):
    """Requests of every kind from threads and tasks, with pauses between them. Returns those that ran to their end."""
    settings = [
        greedy(20),
        greedy(20, regex="[0-9]{3}[a-z]+"),
        greedy(20, stop=list("aeiou")),
        greedy(9, prompt_logprobs=True, logit_bias=dict.fromkeys(range(50), 0.1), stop=["x" * 10**5]),
    ]

    def call(index):
        time.sleep(index / 20)
        return model.submit(PROMPTS[index % 3], settings[index]).result().tokens

    async def cancelled():
        request = model.submit([1], compiler.Sampling(60, ignore_eos=True))
        async for _ in request:
            request.cancel()
        return await asyncio.gather(*(model.submit([2], compiler.Sampling(9)) for _ in range(4)))

    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(call, range(4))
        assert len(asyncio.run(cancelled())) == 4
        return list(replies)


if __name__ == "__main__":
    join_processes()
    own = jax.process_index()
    report = []
    parts = []
    read = Extraction.read
    Extraction.read = lambda *arguments: parts.append(read(*arguments)) or parts[-1]
    for folder, mesh in json.loads(sys.argv[1]):
        model, results = work(folder, mesh, pause=own / 5)
        try:
            model.generate([[own]])
        except compiler.RequestError as error:
            results["error"] = str(error)
        for _ in range(4):  # Threads may take turns.
            thread = threading.Thread(target=lambda model=model: next(model.stream([1], greedy(9))))
            thread.start()
            thread.join()
        results["unseeded"] = model.generate([[1]], compiler.Sampling(max_tokens=20, temperature=5))[0].tokens
        report.append(results | {"stats": model.stats(), "bytes_read": sum(part.nbytes for part in parts)})
        parts.clear()
    norm = model.parameters("output.final_norm.weight")
    model.update_weights(jax.tree.map(lambda array: -array, model.parameters("*.k.weight") | norm))
    model.update_weights(jax.tree.map(lambda array: -array, model.parameters("*.k.weight")) | norm)
    model.save(f"{folder}/saved{own}")
    with model.profile(f"{folder}/profile{own}") as profile:
        model.generate([[1]], greedy(2))
    assert profile.report["phases"]
    with pytest.raises(compiler.CapabilityError, match="process 1 compiled another spec or other options"):
        compiler.compile(folder, **SMALL, mesh=mesh, prefix_cache=own == 0)
    give_tokenizer(model, pytest.MonkeyPatch(), byte_tokenizer(model.program.spec.vocab))
    served = overlapping(model) if model._lead_or_follow() else None
    if own == 0:
        time.sleep(1.5)  # An idle server.
        model.generate([[1]], greedy(2))
    model.close()
    report.append({"served": served, "steps": model.stats()["steps"]})
    print("\n" + json.dumps(report))
