"""Log-probabilities under the raw logits. A row with any logit that is not finite gets NaN."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compiler.engine.messages import MAX_TOP_LOGPROBS

_CHUNK = 128

type _Sum = tuple[jax.Array, jax.Array]
"""The largest of some logits, and the sum of their exponentials relative to it."""


class Likeliest(NamedTuple):
    """`[rows, MAX_TOP_LOGPROBS]` each, best first."""

    tokens: jax.Array
    logprobs: jax.Array


def logprobs_of(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0] - _normalizer(logits)


def likeliest(logits: jax.Array) -> Likeliest:
    """The best k tokens lie in the k chunks whose maxima are best, so only those are sorted."""
    rows, vocab = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % _CHUNK)), constant_values=-jnp.inf)
    chunks = padded.reshape(rows, -1, _CHUNK)
    _, chosen = lax.top_k(chunks.max(axis=2), min(MAX_TOP_LOGPROBS, chunks.shape[1]))
    candidates = jnp.take_along_axis(chunks, chosen[..., None], axis=1).reshape(rows, -1)
    values, places = lax.top_k(candidates, min(MAX_TOP_LOGPROBS, vocab))
    tokens = jnp.take_along_axis(chosen, places // _CHUNK, axis=1) * _CHUNK + places % _CHUNK
    return Likeliest(tokens, values - _normalizer(logits)[:, None])


def _normalizer(logits: jax.Array) -> jax.Array:
    logits = jnp.where(jnp.isfinite(logits), logits, jnp.nan)
    return lax.platform_dependent(logits, cpu=functools.partial(jax.nn.logsumexp, axis=1), default=_online_logsumexp)


def _online_logsumexp(logits: jax.Array) -> jax.Array:
    """It reads the logits once, where finding their maximum first would read them twice."""

    def merge(left: _Sum, right: _Sum) -> _Sum:
        (left_max, left_sum), (right_max, right_sum) = left, right
        ratio = jnp.exp(-jnp.abs(left_max - right_max))
        total = jnp.where(left_max > right_max, left_sum + right_sum * ratio, left_sum * ratio + right_sum)
        return jnp.maximum(left_max, right_max), total

    empty = jnp.finfo(jnp.float32).min, jnp.float32(0)
    largest, total = lax.reduce((logits, jnp.ones_like(logits)), empty, merge, dimensions=(1,))
    return largest + jnp.log(total)
