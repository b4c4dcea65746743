"""Top-k, top-p and min-p. Each raises a row's cutoff, below which its tokens are dropped.

A cutoff is a score as a rank key: an unsigned integer in the order of the floats, so that 0 drops nothing.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.engine.sampling.metadata import Metadata

_CHUNK = 4096
_TINY = 1e-30
_SIGN = np.uint32(1 << 31)
_KEY_OF_MINUS_INFINITY = np.uint32(0x007F_FFFF)

type Weigh = Callable[[jax.Array], jax.Array]


def survivors(scores: jax.Array, cutoffs: jax.Array) -> jax.Array:
    """`scores` is `[rows, ...]`."""
    keys = jnp.maximum(cutoffs, _KEY_OF_MINUS_INFINITY)  # Those below it are NaNs.
    least = lax.bitcast_convert_type(jnp.where(keys >= _SIGN, keys ^ _SIGN, ~keys), jnp.float32)
    return scores >= jnp.expand_dims(least, range(1, scores.ndim))


def top_k(scores: jax.Array, cutoffs: jax.Array, metadata: Metadata) -> jax.Array:
    def count(chunks: jax.Array) -> jax.Array:
        return (chunks > -jnp.inf).astype(jnp.float32)

    dividing = (size for size in range(_CHUNK, _CHUNK // 8, -1) if scores.shape[1] % size == 0)  # Padding costs a copy.
    found = _radix_select(_chunked(scores, next(dividing, _CHUNK)), count, lambda _: metadata.top_k.astype(jnp.float32))
    return jnp.where(metadata.top_k > 0, jnp.maximum(cutoffs, found), cutoffs)


def top_p(scores: jax.Array, cutoffs: jax.Array, metadata: Metadata) -> jax.Array:
    """And min-p. Probabilities are among the tokens that the cutoffs have left."""
    best = scores.max(axis=1)
    temperature = jnp.maximum(metadata.temperature, _TINY)

    def mass_of(scores: jax.Array) -> jax.Array:
        """Probabilities over the best one's, for `[rows, ...]`."""
        shift, factor = (jnp.expand_dims(each, range(1, scores.ndim)) for each in (best, 1 / temperature))
        return jnp.exp((scores - shift) * factor)

    chunks = _chunked(scores, _CHUNK)
    # Stored once, in aligned chunks, they are quicker to search than to work out in every pass.
    mass = lax.optimization_barrier(jnp.where(survivors(chunks, cutoffs), mass_of(chunks), 0))
    least_mass = _radix_select(
        mass, lambda each: each, lambda total: jnp.maximum(metadata.top_p * total, _TINY), at_most_one=True
    )
    in_nucleus = survivors(mass_of(scores), least_mass)  # One read, where the stored mass would be a second.
    nucleus = jnp.where(metadata.top_p < 1, _rank_keys(jnp.where(in_nucleus, scores, jnp.inf).min(axis=1)), 0)
    least = _rank_keys(best + temperature * jnp.log(metadata.min_p))
    return jnp.maximum(cutoffs, jnp.maximum(nucleus, least))


def _rank_keys(scores: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    return jnp.where(bits >= _SIGN, ~bits, bits | _SIGN)


def _radix_select(values: jax.Array, weigh: Weigh, target_of: Weigh, *, at_most_one: bool = False) -> jax.Array:
    """The largest key at or above which a row's weights add up to its target, found a few bits at a time.

    `values` are in chunks, and `target_of` takes each row's total weight. Keys from 0 to 1 share their first two bits.
    """
    search = functools.partial(_search, values, weigh, target_of, at_most_one)
    narrow = functools.partial(search, 3, _sums_in_one_read)
    if len(values) > 1:
        return narrow()
    # One row leaves a GPU idle, and its time goes to launches. So it tries many cutoffs at once, in fewer passes.
    return lax.platform_dependent(cpu=narrow, default=functools.partial(search, 6, _sums_side_by_side))


def _search(
    values: jax.Array,
    weigh: Weigh,
    target_of: Weigh,
    at_most_one: bool,
    bits: int,
    sums_above: Callable[..., jax.Array],
) -> jax.Array:
    first_key, unknown_bits = (_SIGN, 30) if at_most_one else (0, 32)
    found = jnp.full(len(values), first_key, jnp.uint32)
    target = None
    for shift in reversed(range(0, unknown_bits, bits)):
        # The barrier makes each pass work out the weights anew, where XLA would store them and read twice as much.
        chunks, found = lax.optimization_barrier((values, found))
        digits = np.arange(0 if target is None else 1, 2 ** min(bits, unknown_bits - shift), dtype=np.uint32)
        by_chunk = sums_above(chunks, weigh(chunks), found | (digits[:, None] << shift))
        sums = lax.optimization_barrier(by_chunk).sum(axis=2)
        if target is None:
            target = target_of(sums[0])
            sums = sums[1:]
        found |= (sums >= target).sum(axis=0, dtype=jnp.uint32) << shift
    return found


def _chunked(scores: jax.Array, size: int) -> jax.Array:
    """`[rows, chunks, size]`. Sums by chunk give even one row work for the whole GPU, and lose no small terms."""
    rows, vocab = scores.shape
    size = min(vocab, size)
    return jnp.pad(scores, ((0, 0), (0, -vocab % size)), constant_values=-jnp.inf).reshape(rows, -1, size)


def _sums_in_one_read(chunks: jax.Array, weights: jax.Array, cutoffs: jax.Array) -> jax.Array:
    """`[cutoffs, rows, chunks]`. One reduction of many operands reads the scores once for all of them."""
    terms = tuple(jnp.where(survivors(chunks, each), weights, 0) for each in jnp.unstack(cutoffs))
    zeros = (np.float32(0),) * len(terms)
    return jnp.stack(lax.reduce(terms, zeros, lambda left, right: tuple(map(lax.add, left, right)), dimensions=(2,)))


def _sums_side_by_side(chunks: jax.Array, weights: jax.Array, cutoffs: jax.Array) -> jax.Array:
    """The same, with each cutoff on threads of its own."""
    return jax.vmap(lambda each: jnp.where(survivors(chunks, each), weights, 0).sum(axis=2))(cutoffs)
