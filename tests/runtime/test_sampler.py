"""The sampler's stages against references that sort, and through a model against a loop in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compiler import RequestError, Sampling
from compiler.engine import runner
from compiler.engine.messages import EngineRequest, SamplingParams
from compiler.engine.sampling import adjust, gumbel, logprobs, truncation
from compiler.engine.sampling.metadata import Metadata, encode_settings, pack_metadata
from compiler.engine.sampling.programs import SamplerKey
from tests.runtime.checks import assert_idle, greedy, random_tokens

LOGITS = np.array([0.3, 2.0, -1.0, 1.2, -0.2, 0.9, -3.0, 1.7], np.float32)
PROMPT = [1, 4]
REPLY = [7, 3, 7, 4]
STOP = 1
SAMPLES = 4000
SETTINGS = [
    SamplingParams(),
    SamplingParams(temperature=0),
    SamplingParams(temperature=0, repetition_penalty=2),
    SamplingParams(temperature=2.5, top_k=6),
    SamplingParams(top_k=100),
    SamplingParams(temperature=0.7, top_p=0.8),
    SamplingParams(top_p=1e-9),
    SamplingParams(temperature=2, min_p=0.5),
    SamplingParams(min_p=1),
    SamplingParams(temperature=1.5, top_k=5, top_p=0.8, min_p=0.3, repetition_penalty=1.4),
    SamplingParams(presence_penalty=1.5),
    SamplingParams(frequency_penalty=-0.6, presence_penalty=0.4, repetition_penalty=1.2, top_p=0.9),
    SamplingParams(logit_bias={6: 5.0, 1: -100.0}, top_k=3),
    SamplingParams(min_tokens=10**6, top_p=0.7),
]


def adjusted(logits, sampling, prompt, reply, stops=()):
    scores = np.array(logits, float)
    seen = list({*prompt, *reply})
    penalty = sampling.repetition_penalty
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    for token in set(reply):
        scores[token] -= sampling.presence_penalty + sampling.frequency_penalty * reply.count(token)
    for token, bias in (sampling.logit_bias or {}).items():
        scores[token] += bias
    if len(reply) < sampling.min_tokens:
        scores[list(stops)] = -np.inf
    return scores


def by_sorting(scores, sampling):
    order = np.argsort(-scores)[: sampling.top_k if sampling.temperature else 1]
    mass = np.exp((scores[order] - scores.max()) / (sampling.temperature or 1))
    mass *= np.cumsum(mass) - mass < sampling.top_p * mass.sum()
    mass *= mass >= sampling.min_p * mass[0]
    return np.bincount(order, mass / mass.sum(), len(scores))


def metadata_of(settings, slots, reply_indices):
    requests = [EngineRequest(0, PROMPT, 99, each._replace(seed=7)) for each in settings]
    encoded = np.array([encode_settings(request, 10**6) for request in requests])
    samples = [range(index, index + 1) for index in reply_indices]
    return Metadata.unpack(jnp.asarray(pack_metadata(slots, samples, encoded, len(slots))))


def cutoffs_of(scores, metadata):
    cutoffs = truncation.top_k(scores, jnp.zeros(len(scores), jnp.uint32), metadata)
    return truncation.top_p(scores, cutoffs, metadata)


def test_rows_of_one_batch_follow_their_own_distributions():
    @jax.jit
    def sample(logits, metadata, state):
        scores, _ = adjust.adjust(logits, metadata, jnp.zeros(len(SETTINGS), jnp.int32), state)
        tokens = gumbel.draw(scores, cutoffs_of(scores, metadata), metadata)
        return tokens, logprobs.logprobs_of(logits, tokens)

    slots = np.repeat(np.arange(len(SETTINGS)), SAMPLES)
    requests = [EngineRequest(0, PROMPT, 99, each, frozenset({STOP})) for each in SETTINGS]
    state = jax.tree.map(lambda *rows: np.stack(rows), *(adjust.Adjustments.of(each, REPLY, 8) for each in requests))
    metadata = metadata_of(SETTINGS, slots, range(len(slots)))
    tokens, values = map(np.asarray, sample(np.tile(LOGITS, (len(slots), 1)), metadata, state))
    np.testing.assert_allclose(values, LOGITS[tokens] - np.logaddexp.reduce(LOGITS), atol=1e-5)
    for sampling, sampled in zip(SETTINGS, tokens.reshape(-1, SAMPLES), strict=True):
        expected = by_sorting(adjusted(LOGITS, sampling, PROMPT, REPLY, [STOP]), sampling)
        shares = np.bincount(sampled, minlength=len(LOGITS)) / SAMPLES
        assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / SAMPLES)).all(), sampling


@pytest.mark.parametrize("lone_rows_on_a_gpu", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_real_vocabulary_keeps_the_tokens_that_sorting_keeps(lone_rows_on_a_gpu, monkeypatch):
    dice = np.random.default_rng(0)
    settings = [
        SamplingParams(temperature, top_k, top_p, min_p)
        for temperature, min_p in ((0.6, 0), (1.3, 1e-3))
        for top_k in (None, 1, 20, 5000)
        for top_p in (1, 0.9, 0.3)
    ]
    scores = (dice.normal(size=(len(settings), 50_257)) * dice.uniform(1, 4, (len(settings), 1))).astype(np.float32)
    scores[:, ::7] = -np.inf
    if lone_rows_on_a_gpu:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
        alone = jax.jit(lambda row, metadata: cutoffs_of(row[None], metadata)[0])
        cutoffs = np.array(
            [alone(row, metadata_of([each], [0], [0])) for row, each in zip(scores, settings, strict=True)]
        )
    else:
        cutoffs = jax.jit(cutoffs_of)(scores, metadata_of(settings, range(len(settings)), range(len(settings))))
    kept = np.asarray(truncation.survivors(scores, cutoffs)) & np.isfinite(scores)
    for row, own, sampling in zip(scores, kept, settings, strict=True):
        np.testing.assert_array_equal(own, by_sorting(row.astype(float), sampling) > 0, str(sampling))


@pytest.mark.parametrize("vocab", [8, 2000, pytest.param(201_088, marks=pytest.mark.gpu)])
def test_a_gpu_finds_log_probabilities_in_one_read_of_the_logits(vocab, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda logits, cpu, default: default(logits))
    logits = np.random.default_rng(vocab).normal(0, 4, (8, vocab)).astype(np.float32)
    logits[1] = np.sort(logits[1]) - 500
    logits[2, 3] = 1e30
    logits[3, :-1] = np.finfo(np.float32).min
    logits[4] = 7
    logits[5:, 2] = np.nan, np.inf, -np.inf
    found = np.asarray(logprobs.logprobs_of(logits, jnp.array([0, 5, 3, vocab - 1, 1, 0, 0, 0])))
    exact = logits[:5].astype(float)
    expected = exact[range(5), [0, 5, 3, vocab - 1, 1]] - np.logaddexp.reduce(exact, 1)
    np.testing.assert_allclose(found[:5], expected, atol=5e-5)
    assert np.isnan(found[5:]).all()


@pytest.mark.parametrize("vocab", [8, 300, 50_257])
def test_the_likeliest_tokens_are_those_of_a_sort(vocab):
    logits = np.random.default_rng(vocab).normal(size=(3, vocab)).astype(np.float32)
    logits[1, -25:] += 9  # All in the last chunk.
    tokens, values = jax.jit(logprobs.likeliest)(logits)
    np.testing.assert_array_equal(tokens, np.argsort(-logits)[:, :20])
    expected = np.take_along_axis(logits, np.asarray(tokens), 1) - np.logaddexp.reduce(logits.astype(float), 1)[:, None]
    np.testing.assert_allclose(values, expected, atol=1e-5)


def test_a_count_stops_short_of_the_bit_for_the_prompt():
    request = EngineRequest(0, [1], 10**5, SamplingParams(frequency_penalty=1, seed=0))
    state = jax.tree.map(lambda row: row[None], adjust.Adjustments.of(request, [2] * 40_000, 8))
    metadata = metadata_of([request.sampling], [0], [2 * 10**6])
    scores, _ = adjust.adjust(jnp.zeros((1, 8)), metadata, jnp.array([2]), state)
    assert scores[0].tolist() == [0, 0, -32_767, 0, 0, 0, 0, 0]


def test_a_seed_gives_the_same_reply_among_any_neighbours(model):
    prompt, seeded = random_tokens(0, 9), Sampling(max_tokens=20, seed=-(2**70) + 5)
    [alone] = model.generate([prompt], seeded)
    others = [random_tokens(seed, 40) for seed in range(5)]
    *_, crowded, reseeded, unseeded, again = model.generate(
        [*others, *[prompt] * 4],
        [Sampling(max_tokens=9, top_k=4)] * 5 + [seeded, Sampling(20, seed=6), Sampling(20), Sampling(20)],
    )
    assert crowded.tokens == alone.tokens != reseeded.tokens
    assert unseeded.tokens != again.tokens
    assert alone.logprobs is None


def test_a_greedy_reply_draws_no_noise_unless_a_neighbour_does(model, unpaged, monkeypatch):
    prompt = random_tokens(0, 9)
    for neighbour, program in (greedy(6), "argmax"), (Sampling(max_tokens=6, ignore_eos=True), "sample"):
        log = []
        monkeypatch.setattr(model._engine.runner.programs, "log", log)
        done, _ = model.generate([prompt, [3]], [greedy(6), neighbour])
        assert {entry.name for entry in log if isinstance(entry, SamplerKey)} == {program}
        assert done.tokens == unpaged.logits(prompt + done.tokens)[len(prompt) - 1 : -1].argmax(axis=1).tolist()


def test_the_penalty_covers_the_prompt_and_the_reply_even_when_cached(model, unpaged):
    tokens = prompt = random_tokens(50, 60)
    for _ in range(40):
        scores = unpaged.logits(tokens)[-1]
        scores[tokens] = np.where(scores[tokens] > 0, scores[tokens] / 3, scores[tokens] * 3)
        tokens = [*tokens, int(scores.argmax())]
    for _ in range(2):
        assert model.generate([prompt], greedy(40, repetition_penalty=3))[0].tokens == tokens[60:]
    assert model.generate([prompt], greedy(40))[0].tokens != tokens[60:]


def greedy_reply(unpaged, prompt, sampling):
    reply = []
    stops = sampling.stop_token_ids or ()
    while len(reply) < sampling.max_tokens and not (reply and reply[-1] in stops):
        reply.append(int(adjusted(unpaged.logits(prompt + reply)[-1], sampling, prompt, reply, stops).argmax()))
    return reply


def test_each_request_of_a_batch_gets_its_own_adjustments(model, unpaged):
    prompt = random_tokens(60, 7)
    plain = greedy_reply(unpaged, prompt, greedy(12))
    settings = [
        greedy(12, presence_penalty=-4, frequency_penalty=1.5),
        greedy(12, logit_bias={plain[0]: -100, 383: 3.5}),
        greedy(12, stop_token_ids=[plain[2]]),
        greedy(12, stop_token_ids=[plain[2], 5], min_tokens=6, logit_bias={5: 50}),
        *[greedy(12)] * 4,  # They take over the slots, with what the others left there.
    ]
    results = model.generate([prompt] * len(settings), settings)
    assert [done.tokens for done in results] == [greedy_reply(unpaged, prompt, each) for each in settings]
    assert len({tuple(done.tokens) for done in results}) == 5
    assert (len(results[3].tokens), results[3].finish_reason) == (7, "stop")


@pytest.mark.parametrize("field", [{"stop_token_ids": [3, 384]}, {"logit_bias": {384: 1.0}}], ids=str)
def test_a_token_outside_the_vocabulary_is_refused(model, field):
    with pytest.raises(RequestError, match="token id 384, but ids run from 0 to 383"):
        model.submit([1], Sampling(**field))


def assert_likeliest(given, expected, count):
    assert list(given) == np.argsort(-expected)[:count].tolist()
    np.testing.assert_allclose(list(given.values()), expected[list(given)], atol=2e-4)


def assert_prompt_logprobs(unpaged, prompt, done, top=0):
    assert done.prompt_tokens == len(done.prompt_logprobs) == len(prompt)
    assert done.prompt_logprobs[0] is None
    if len(prompt) > 1:
        expected = unpaged.logprobs(prompt[:1], prompt[1:])
        np.testing.assert_allclose(done.prompt_logprobs[1:], expected[range(len(expected)), prompt[1:]], atol=2e-4)
        for given, row in zip(done.prompt_top_logprobs[1:], expected, strict=True) if top else ():
            assert_likeliest(given, row, top)


def test_top_logprobs_are_of_the_raw_logits(model, unpaged):
    prompt = random_tokens(61, 9)
    settings = [Sampling(5, top_logprobs=20, top_k=3, logit_bias={0: 9}), Sampling(5, top_logprobs=2), Sampling(5)]
    many, few, none = model.generate([prompt] * 3, settings)
    for done, count in (many, 20), (few, 2):
        for given, expected in zip(done.top_logprobs, unpaged.logprobs(prompt, done.tokens), strict=True):
            assert_likeliest(given, expected, count)
    assert none.top_logprobs is none.prompt_logprobs is None


def test_prompt_logprobs_share_steps_and_ignore_the_prefix_cache(model, unpaged, monkeypatch):
    prompts = [random_tokens(62, 9), random_tokens(63, 70), [4], random_tokens(64, 160)]
    model.generate(prompts, greedy(1))
    steps = []
    run = model._engine.runner.run
    monkeypatch.setattr(model._engine.runner, "run", lambda step, *more: steps.append(step) or run(step, *more))
    scored = greedy(3, prompt_logprobs=True, top_logprobs=2)
    neighbour, *results = model.generate(prompts, [greedy(12), scored, scored, scored])
    assert neighbour.tokens == greedy_reply(unpaged, prompts[0], greedy(12))
    for prompt, done in zip(prompts[1:], results, strict=True):
        assert_prompt_logprobs(unpaged, prompt, done, top=2)
    assert results[0].tokens == greedy_reply(unpaged, prompts[1], greedy(3))
    assert (results[2].tokens, results[2].top_logprobs, results[2].finish_reason) == ([], [], "length")
    assert all(len(step.rows) > 1 for step in steps if step.prompt_logprobs)
    assert_idle(model)


@pytest.mark.slow
@pytest.mark.parametrize("platforms", [set(), {"cpu", "gpu"}], ids=["single-step", "multi-step"])
def test_every_setting_survives_preemption(compiled, unpaged, monkeypatch, platforms):
    monkeypatch.setattr(runner, "MULTI_STEP_PLATFORMS", platforms)
    tight = compiled(kv_pages=18, step_tokens=8 + len(platforms))
    prompts = [random_tokens(70 + seed, 9 + 5 * seed) for seed in range(6)]
    fields = [{"top_p": 0.8}, {"frequency_penalty": 2}, {"prompt_logprobs": True}, {"top_logprobs": 1, "top_k": 9}]
    settings = [Sampling(30, seed=seed, **fields[seed % 4] | fields[seed % 3]) for seed in range(6)]
    results = tight.generate(prompts, settings)
    assert tight.stats()["preemptions"]
    for prompt, sampling, done in zip(prompts, settings, results, strict=True):
        assert done.tokens == compiled().generate([prompt], sampling)[0].tokens
        if sampling.prompt_logprobs:
            assert_prompt_logprobs(unpaged, prompt, done)
