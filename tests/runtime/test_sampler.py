import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compiler import Sampling
from compiler.engine import sampler
from compiler.engine.messages import SamplingParams
from tests.runtime.checks import greedy, random_tokens

LOGITS = np.array([0.3, 2.0, -1.0, 1.2, -0.2, 0.9, -3.0, 1.7], np.float32)
SEEN = np.array([0, 1, 0, 0, 1, 0, 0, 0], bool)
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
    SamplingParams(temperature=1.5, top_k=5, top_p=0.8, min_p=0.3, repetition_penalty=1.4),
]


def by_sorting(sampling):
    penalty = sampling.repetition_penalty
    scores = np.where(SEEN, np.where(LOGITS > 0, LOGITS / penalty, LOGITS * penalty), LOGITS).astype(float)
    order = np.argsort(-scores)[: sampling.top_k if sampling.temperature else 1]
    mass = np.exp(scores[order] / (sampling.temperature or 1))
    mass *= np.cumsum(mass) - mass < sampling.top_p * mass.sum()
    mass *= mass >= sampling.min_p * mass[0]
    return np.bincount(order, mass / mass.sum(), len(LOGITS))


@pytest.mark.parametrize("filters", [False, True])
def test_rows_of_one_batch_follow_their_own_distributions(filters):
    chosen = [each for each in SETTINGS if filters or not sampler.needs_filters(each)]
    params = np.array([sampler.encode_params(each._replace(seed=7)) for each in chosen])
    slots = np.repeat(np.arange(len(chosen)), SAMPLES)
    samples = [range(index, index + 1) for index in range(len(slots))]
    metadata = sampler.make_metadata(slots, samples, params, len(slots))
    state = sampler.SamplerState(jnp.zeros(len(chosen), jnp.int32), jnp.tile(SEEN, (len(chosen), 1)))
    sample = jax.jit(sampler.sample, static_argnames="filters")
    tokens, bits = np.asarray(sample(np.tile(LOGITS, (len(slots), 1)), metadata, state, filters=filters)[0])
    np.testing.assert_allclose(bits.view(np.float32), LOGITS[tokens] - np.logaddexp.reduce(LOGITS), atol=1e-5)
    for sampling, sampled in zip(chosen, tokens.reshape(-1, SAMPLES), strict=True):
        expected, shares = by_sorting(sampling), np.bincount(sampled, minlength=len(LOGITS)) / SAMPLES
        assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / SAMPLES)).all(), sampling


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


def test_the_penalty_covers_the_prompt_and_the_reply_even_when_cached(model, unpaged):
    tokens = prompt = random_tokens(50, 60)
    for _ in range(40):
        scores = unpaged.logits(tokens)[-1]
        scores[tokens] = np.where(scores[tokens] > 0, scores[tokens] / 3, scores[tokens] * 3)
        tokens = [*tokens, int(scores.argmax())]
    for _ in range(2):
        assert model.generate([prompt], greedy(40, repetition_penalty=3))[0].tokens == tokens[60:]
    assert model.generate([prompt], greedy(40))[0].tokens != tokens[60:]
