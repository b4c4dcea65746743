"""Assertions that the runtime's tests share."""

from collections import Counter

import numpy as np

from compiler import Sampling


def greedy(max_tokens, **more):
    return Sampling(max_tokens=max_tokens, **{"temperature": 0, "logprobs": True} | more)


def random_tokens(seed, count):
    return np.random.default_rng(seed).integers(0, 384, count).tolist()


def logprob_error(unpaged, prompt, done):
    expected = unpaged.logprobs(prompt, done.tokens)[np.arange(len(done.tokens)), done.tokens]
    return np.abs(expected - done.logprobs).max()


def assert_exact(unpaged, prompt, done):
    assert logprob_error(unpaged, prompt, done) < 2e-4


def assert_pages_accounted_for(scheduler):
    """Each page has exactly the references that sequences and checkpoints hold, and all others can be allocated."""
    memory = scheduler.memory
    holders = [[sequence.pages, *sequence.rings] for sequence in scheduler.running]
    holders += [[[], *rings] for rings in memory.prefixes.checkpoints.values()]
    for group, pool in enumerate([memory.pool, *memory.ring_pools]):
        assert pool._references == Counter(page for held in holders for page in held[group])
        assert sorted([*pool._references, *pool._free, *pool._idle]) == list(range(pool._untouched))
    slots = [sequence.slot for sequence in scheduler.running] + memory._free_slots
    assert sorted(slots) == list(range(memory._plan.sequences))


def assert_idle(model):
    assert (model.stats()["pages_in_use"], model.stats()["rings_in_use"]) == (0, 0)
    assert_pages_accounted_for(model._engine.scheduler)
