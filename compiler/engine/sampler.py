"""Samples on the device, each row by its own settings, without sorting the vocabulary."""

from collections.abc import Sequence as Rows
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.engine.sequence import Sequence
from compiler.frontend.request import Sampling

_RADIX_BITS = 4
_NO_SLOT = 2**31 - 1
SETTINGS = 7
"""Words per request: two of the seed, top_k, then as floats temperature, top_p, min_p and the penalty."""
KNOBS = 3 + SETTINGS
"""Words per row: its slot, the number of its first draw, how many draws it makes, and its settings."""


class SamplerState(NamedTuple):
    last: jax.Array
    """`[slots]`: the token that each sequence sampled last."""
    seen: jax.Array
    """`[slots, vocab]`: the tokens that a repetition penalty applies to."""


def needs_filters(sampling: Sampling) -> bool:
    truncates = bool(sampling.top_k) or sampling.top_p < 1 or sampling.min_p > 0
    return sampling.repetition_penalty != 1 or (truncates and sampling.temperature > 0)


def settings_of(sequence: Sequence) -> np.ndarray:
    """The words that stay the same for a whole request."""
    sampling, (high, low) = sequence.sampling, divmod(sequence.seed % 2**64, 2**32)
    floats = np.array([sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty], np.float32)
    return np.array([high, low, min(sampling.top_k or 0, _NO_SLOT), *floats.view(np.uint32)], np.uint32).view(np.int32)


def make_knobs(slots: Rows[int], draws: Rows[range], settings: np.ndarray, rows: int) -> np.ndarray:
    """`settings` has a row for each slot."""
    knobs = np.zeros((KNOBS, rows), np.int32)
    knobs[:3, : len(slots)] = slots, [each.start for each in draws], list(map(len, draws))
    knobs[3:, : len(slots)] = settings[list(slots)].T
    return knobs


def draws_in(knobs: jax.Array) -> jax.Array:
    return knobs[2]


def sample(
    logits: jax.Array, knobs: jax.Array, state: SamplerState, *, filters: bool, turn: jax.Array | int = 0
) -> tuple[jax.Array, SamplerState]:
    """Returns `[2, rows]`: the tokens, and the bits of their log-probabilities under the raw logits.

    A row with any logit that is not finite gets NaN for its log-probability.
    """
    slot = jnp.where(turn < draws_in(knobs), knobs[0], _NO_SLOT)  # A row that draws nothing changes no state.
    draw, top_k = knobs[1] + turn, knobs[5, :, None]
    temperature, top_p, min_p, penalty = lax.bitcast_convert_type(knobs[6:, :, None], jnp.float32)
    scores = logits
    if filters:
        seen = state.seen.at[slot].get(mode="clip")
        scores = jnp.where(seen, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores = jnp.where(_survivors(scores, temperature, top_k, top_p, min_p), scores, -jnp.inf)

    def noise(seed: jax.Array, draw: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed.astype(jnp.uint32), impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, draw), logits.shape[1:], jnp.float32)

    # The largest of logit / T + Gumbel noise is a draw from the softmax. Times T, that also covers T = 0.
    tokens = jnp.argmax(scores + temperature * jax.vmap(noise)(knobs[3:5].T, draw), axis=1).astype(jnp.int32)
    normalizer = jax.nn.logsumexp(jnp.where(jnp.isfinite(logits), logits, jnp.nan), axis=1)
    logprobs = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0] - normalizer
    state = SamplerState(
        state.last.at[slot].set(tokens, mode="drop"),
        state.seen.at[slot, tokens].set(True, mode="drop") if filters else state.seen,
    )
    return jnp.stack([tokens, lax.bitcast_convert_type(logprobs.astype(jnp.float32), jnp.int32)]), state


def _survivors(
    scores: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array, min_p: jax.Array
) -> jax.Array:
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    keys = jnp.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))  # Integers in the order of the scores.
    mass = jnp.exp((scores - scores.max(1, keepdims=True)) / jnp.maximum(temperature, 1e-30))
    kept = (top_k == 0) | (keys >= _threshold(keys, jnp.ones_like(mass), top_k))
    mass = jnp.where(kept, mass, 0)
    kept &= (top_p == 1) | (keys >= _threshold(keys, mass, jnp.maximum(top_p * mass.sum(1, keepdims=True), 1e-30)))
    return kept & (mass >= min_p)


def _threshold(keys: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """The largest key at or above which a row's weights add up to `target`, found a few bits at a time."""
    found = jnp.zeros((len(keys), 1), jnp.uint32)
    for shift in reversed(range(0, 32, _RADIX_BITS)):
        candidates = found | np.arange(1, 2**_RADIX_BITS, dtype=np.uint32) << shift
        above = jnp.where(keys[:, None] >= candidates[..., None], weights[:, None], 0).sum(-1)
        found |= (above >= target).sum(1, keepdims=True, dtype=jnp.uint32) << shift
    return found
