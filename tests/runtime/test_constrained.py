"""Grammars inside the engine, beside free requests."""

import asyncio
import json
import re

import jsonschema
import pytest

from compiler import RequestError, Sampling
from compiler.engine import runner
from compiler.engine.sampling import programs
from compiler.state.rows import Bucket
from tests.runtime.checks import assert_idle, byte_tokenizer, give_tokenizer, greedy, random_tokens

END = 383
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 20]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def with_text(model, monkeypatch):
    give_tokenizer(model, monkeypatch, byte_tokenizer(384))


def test_a_grammar_binds_its_own_request_alone(model, unpaged):
    pattern = "[0-9](ab|cd){2,5}!"
    settings = [Sampling(20, seed=seed, regex=pattern, temperature=2, top_p=0.9) for seed in range(5)]
    free, *bound = model.generate([[1, 2]] * 6, [greedy(20, ignore_eos=True), *settings])
    assert all(re.fullmatch(pattern, done.text) and done.finish_reason == "stop" for done in bound)
    assert len({done.text for done in bound}) > 1
    assert free.tokens == unpaged.logprobs([1, 2], free.tokens).argmax(1).tolist()
    assert_idle(model)


def test_it_takes_the_likeliest_token_that_is_allowed(model, unpaged):
    digits = model.tokenizer.encode("0123456789").ids
    [done] = model.generate([[5]], greedy(8, regex="[0-9]{9}"))
    assert done.tokens == [digits[index] for index in unpaged.logprobs([5], done.tokens)[:, digits].argmax(1)]
    assert done.finish_reason == "length"


def test_min_tokens_holds_unless_the_grammar_is_complete(model):
    eager = {"min_tokens": 4, "logit_bias": {END: 100}}
    open_ended, complete = model.generate([[5]] * 2, [greedy(9, regex=each, **eager) for each in ("[0-9]+", "[0-9]")])
    assert (len(open_ended.text), open_ended.tokens[-1]) == (4, END)
    assert (len(complete.text), complete.finish_reason) == (1, "stop")


def test_the_forward_pass_does_not_wait_for_a_grammar(model, monkeypatch):
    sampling = greedy(3, regex="[0-9]{9}")
    model.generate([[1, 2]], sampling)
    log = []
    commit = model._engine.scheduler.commit
    monkeypatch.setattr(model._engine.runner.programs, "log", log)
    monkeypatch.setattr(model._engine.scheduler, "commit", lambda *step: log.append("read") or commit(*step))
    model.generate([[1, 2]], sampling)
    order = [getattr(entry, "name", entry) for entry in log]
    assert order[order.index("read") - 1 :][:5] == [Bucket(1, 1, decode=True), "read", "set_masks", "adjust", "argmax"]


def test_a_grammar_that_gives_up_fails_its_own_request(model, monkeypatch):
    matcher = model._grammars.matcher

    def broken(*arguments):
        made = matcher(*arguments)
        if made is not None:
            made.consume_token(3)
        return made

    async def wait(request):
        return await request

    monkeypatch.setattr(model._grammars, "matcher", broken)
    request, neighbour = model.submit([1], greedy(9, regex="a+")), model.submit([1], greedy(9, ignore_eos=True))
    for read in (request.result, lambda: list(request), lambda: asyncio.run(wait(request))):
        with pytest.raises(RequestError, match="its grammar gave up"):
            read()
    assert len(neighbour.result().tokens) == 9
    assert_idle(model)


@pytest.mark.slow
def test_a_schema_holds_through_preemption_and_beside_multi_step_decode(compiled, model, monkeypatch):
    monkeypatch.setattr(runner, "MULTI_STEP_PLATFORMS", {"cpu", "gpu"})
    monkeypatch.setattr(programs, "_MASKS_PER_CALL", 2)
    tight = compiled(kv_pages=24, step_tokens=12)
    give_tokenizer(tight, monkeypatch, byte_tokenizer(384))
    prompts = [random_tokens(seed, 5 + seed) for seed in range(8)]
    settings = [Sampling(80, seed=seed, json_schema=SCHEMA if seed % 4 else None) for seed in range(8)]
    results = tight.generate(prompts, settings)
    assert tight.stats()["preemptions"]
    assert [done.tokens for done in results] == [done.tokens for done in model.generate(prompts, settings)]
    for done in results[1:4] + results[5:]:
        jsonschema.validate(json.loads(done.text), SCHEMA)
