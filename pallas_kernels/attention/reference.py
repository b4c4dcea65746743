"""Paged attention in plain JAX. Its loops run over the live keys alone, however long the block tables are."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.problem import COUNT, FIRST, Scores, chunk_start, cut_into_tiles
from pallas_kernels.page_format import widen

QUERIES_PER_TILE = 128
KEYS_PER_STEP = 128
_LOWEST = -1e30  # Finite, so that a query that has seen no key yet never computes inf - inf.


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    tables: jax.Array,
    rows: jax.Array,
    sinks: jax.Array | None,
    *,
    scores: Scores,
    decode: bool,
) -> jax.Array:
    tokens = len(queries)
    attend_tiles = functools.partial(_attend_tiles, queries, keys, values, tables, sinks, scores)

    def write(out: jax.Array, tiles: jax.Array, size: int) -> jax.Array:
        offsets = jnp.arange(size)
        targets = jnp.where(offsets < tiles[:, COUNT, None], tiles[:, FIRST, None] + offsets, tokens)
        return out.at[targets].set(attend_tiles(tiles, size), mode="drop")

    # Rows of one query run side by side; in a tile of their own they would be mostly padding.
    single = rows[:, COUNT, None] == 1
    out = write(jnp.zeros((*queries.shape[:2], values.shape[-1]), jnp.float32), jnp.where(single, rows, 0), 1)
    if not decode:
        size = min(tokens, QUERIES_PER_TILE)
        tiles, used = cut_into_tiles(jnp.where(single, 0, rows), tokens, size)
        out = lax.fori_loop(0, used[0], lambda tile, out: write(out, tiles[tile][None], size), out)
    return out.astype(queries.dtype)


def _attend_tiles(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    tables: jax.Array,
    sinks: jax.Array | None,
    scores: Scores,
    tiles: jax.Array,
    size: int,
) -> jax.Array:
    """Online softmax for a batch of tiles. Returns float32 `[tiles, size, heads, value_dim]`."""
    _, page, kv_heads, value_dim = values.shape
    first, count, length, table = tiles.T[..., None]
    pages_per_step = max(1, KEYS_PER_STEP // page)
    span = pages_per_step * page
    einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32, precision=lax.Precision.HIGHEST)

    q = queries.at[first + jnp.arange(size)].get(mode="clip")
    q = q.reshape(len(tiles), size, kv_heads, -1, q.shape[-1]).transpose(0, 2, 3, 1, 4)
    position = (length - count + jnp.arange(size))[..., None]
    oldest = jnp.maximum(length - count + 1 - scores.window, 0) if scores.window else jnp.zeros_like(length)
    if scores.chunk:
        oldest = jnp.maximum(oldest, chunk_start(length - count, scores.chunk))
    first_page = oldest // page

    def step(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        mixed, peak, total = state
        pages = tables.at[table, first_page + index * pages_per_step + jnp.arange(pages_per_step)].get(mode="clip")
        k, v = (
            widen(cache.at[pages].get(mode="clip"), q.dtype).reshape(len(tiles), span, kv_heads, -1)
            for cache in (keys, values)
        )
        key = first_page * page + index * span + jnp.arange(span)
        v = jnp.where((key < length)[..., None, None], v, 0)  # Unused slots may hold NaN.
        logits = einsum("bhgqd,bkhd->bhgqk", q, k) * scores.scale
        if scores.soft_cap:
            logits = scores.soft_cap * jnp.tanh(logits / scores.soft_cap)
        distance = position - key[:, None]
        visible = (distance >= 0) & (distance < scores.window) if scores.window else distance >= 0
        if scores.chunk:
            visible &= key[:, None] >= chunk_start(position, scores.chunk)
        logits = jnp.where(visible[:, None, None], logits, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(logits - new_peak)
        mixed = mixed * decay + einsum("bhgqk,bkhd->bhgqd", weights.astype(v.dtype), v)
        return mixed, new_peak, total * decay + weights.sum(-1, keepdims=True)

    per_query = jnp.ones((*q.shape[:-1], 1), jnp.float32)
    peak = per_query * (_LOWEST if sinks is None else sinks.reshape(kv_heads, -1, 1, 1))
    start = jnp.zeros((*q.shape[:-1], value_dim), jnp.float32), peak, per_query * (sinks is not None)
    steps = jnp.max(-((first_page * page - length) // span))
    mixed, _, total = lax.fori_loop(0, steps, step, start)
    return (mixed / total).transpose(0, 3, 1, 2, 4).reshape(len(tiles), size, -1, value_dim)
