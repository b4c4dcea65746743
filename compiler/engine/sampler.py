"""Samples on the device, each row by its own settings, without sorting the vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.engine.messages import SamplingParams

_RADIX_BITS = 4
_INT32_MAX = 2**31 - 1

# Sampling metadata is int32 `[METADATA_WORDS, rows]`. These are its words.
_SLOT = 0
_FIRST_SAMPLE = 1  # The index in the reply of the first token that the row samples.
_SAMPLES = 2
_SEED = slice(3, 5)
_TOP_K = 5
_FLOATS = slice(6, 10)  # The bits of the temperature, top_p, min_p and the repetition penalty.
METADATA_WORDS = 10
_PARAMS = slice(_SEED.start, METADATA_WORDS)  # These stay the same for a whole request.
PARAMS_WORDS = METADATA_WORDS - _PARAMS.start


class SamplerState(NamedTuple):
    last: jax.Array
    """`[slots]`: the token that each sequence sampled last."""
    seen: jax.Array
    """`[slots, vocab]`: the tokens that a repetition penalty applies to."""


def needs_filters(params: SamplingParams) -> bool:
    truncates = bool(params.top_k) or params.top_p < 1 or params.min_p > 0
    return params.repetition_penalty != 1 or (truncates and params.temperature > 0)


def encode_params(params: SamplingParams) -> np.ndarray:
    """`[PARAMS_WORDS]`."""
    assert params.seed is not None
    seed_words = divmod(int(params.seed) % 2**64, 2**32)
    top_k = min(params.top_k or 0, _INT32_MAX)
    floats = np.array([params.temperature, params.top_p, params.min_p, params.repetition_penalty], np.float32)
    return np.array([*seed_words, top_k, *floats.view(np.uint32)], np.uint32).view(np.int32)


def make_metadata(slots: Sequence[int], samples: Sequence[range], params: np.ndarray, rows: int) -> np.ndarray:
    """A step's sampling metadata, padded to `rows`. `params` is `[slots, PARAMS_WORDS]`."""
    metadata = np.zeros((METADATA_WORDS, rows), np.int32)
    used = metadata[:, : len(slots)]
    used[_SLOT] = slots
    used[_FIRST_SAMPLE] = [each.start for each in samples]
    used[_SAMPLES] = list(map(len, samples))
    used[_PARAMS] = params[list(slots)].T
    return metadata


def sample_counts(metadata: jax.Array) -> jax.Array:
    return metadata[_SAMPLES]


def sample(
    logits: jax.Array, metadata: jax.Array, state: SamplerState, *, filters: bool, iteration: jax.Array | int = 0
) -> tuple[jax.Array, SamplerState]:
    """Gumbel-max sampling. Returns `[2, rows]`: the tokens, and the bits of their raw log-probabilities.

    `iteration` counts within multi-step decode. A row with any logit that is not finite gets a NaN log-probability.
    """
    # A row that samples nothing names a slot past the end, and so changes no state.
    slot = jnp.where(iteration < sample_counts(metadata), metadata[_SLOT], _INT32_MAX)
    reply_index = metadata[_FIRST_SAMPLE] + iteration
    top_k = metadata[_TOP_K, :, None]
    temperature, top_p, min_p, penalty = lax.bitcast_convert_type(metadata[_FLOATS, :, None], jnp.float32)
    scores = logits
    if filters:
        seen = state.seen.at[slot].get(mode="clip")
        scores = jnp.where(seen, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores = jnp.where(_survivors(scores, temperature, top_k, top_p, min_p), scores, -jnp.inf)

    def row_noise(seed: jax.Array, index: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed.astype(jnp.uint32), impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, index), logits.shape[1:], jnp.float32)

    # The largest of logit / T + Gumbel noise is a sample of the softmax. Times T, that also covers T = 0.
    noise = jax.vmap(row_noise)(metadata[_SEED].T, reply_index)
    tokens = jnp.argmax(scores + temperature * noise, axis=1).astype(jnp.int32)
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
