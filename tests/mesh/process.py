"""One of two processes of a mesh. It prints what it got as JSON."""

import dataclasses
import json
import sys
import threading
import time

import jax
import pytest

import compiler
from compiler.environment import join_processes
from compiler.weights.extraction import Extraction
from tests.reference.agreement import SMALL
from tests.runtime.checks import greedy, numbering_tokenizer, spelled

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

    model._tokenizer = numbering_tokenizer(model.program.spec.vocab)
    stopping = greedy(40, stop=spelled(batch[0].tokens[:5]))
    for piece in model.stream(PROMPTS[0], stopping):
        streamed += piece.tokens
        time.sleep(pause / 4)
    batch[:0] = model.generate(PROMPTS[:2], [stopping, greedy(9)])
    assert (len(batch[0].tokens), batch[0].finish_reason) == (5, "stop")
    results = {"streamed": streamed, "batch": list(map(dataclasses.asdict, batch))}
    return model, results | {"logits": model.logits(PROMPTS[2])[-1].tolist()}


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
    with model.profile(f"{folder}/profile{own}") as profile:
        model.generate([[1]], greedy(2))
    assert profile.report["phases"]
    with pytest.raises(compiler.CapabilityError, match="process 1 compiled another spec or other options"):
        compiler.compile(folder, **SMALL, mesh=mesh, prefix_cache=own == 0)
    print("\n" + json.dumps(report))
