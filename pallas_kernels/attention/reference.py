"""The reference for paged attention: flash attention in plain JAX, which loops over the live keys alone."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.problem import COUNT, FIRST, LOWEST_LOGIT, Scores, chunk_start, cut_into_tiles
from pallas_kernels.page_format import widen

QUERIES_PER_TILE = 128
KEYS_PER_STEP = 128
GPU_KEYS_PER_STEP = 1024
"""For a few queries. The host waits for each of the loop's conditions, which takes longer than these keys do."""
FEW_QUERIES = 8


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    tables: jax.Array,
    rows: jax.Array,
    sinks: jax.Array | None,
    *,
    value_dim: int,
    scores: Scores,
    decode: bool,
) -> jax.Array:
    tokens = len(queries)
    attend_tiles = functools.partial(_attend_tiles, queries, keys, values, tables, sinks, value_dim, scores)

    def write(out: jax.Array, tiles: jax.Array, size: int) -> jax.Array:
        offsets = jnp.arange(size)
        targets = jnp.where(offsets < tiles[:, COUNT, None], tiles[:, FIRST, None] + offsets, tokens)
        in_short_steps = functools.partial(attend_tiles, tiles, size, KEYS_PER_STEP)
        if len(tiles) * size <= FEW_QUERIES:
            in_long_steps = functools.partial(attend_tiles, tiles, size, GPU_KEYS_PER_STEP)
            result = lax.platform_dependent(cpu=in_short_steps, default=in_long_steps)
        else:
            result = in_short_steps()
        return out.at[targets].set(result, mode="drop")

    out = jnp.zeros((*queries.shape[:2], value_dim), jnp.float32)
    if len(rows) == 1 and tokens <= QUERIES_PER_TILE:  # The row is a tile already, and one loop is half the program.
        return write(out, rows, 1 if decode else tokens).astype(queries.dtype)

    # Rows of one query run side by side; in a tile of their own they would be mostly padding.
    single = rows[:, COUNT, None] == 1
    out = write(out, jnp.where(single, rows, 0), 1)
    if not decode:
        size = min(tokens, QUERIES_PER_TILE)
        tiles, used = cut_into_tiles(jnp.where(single, 0, rows), tokens, size)
        out = lax.fori_loop(0, used[0], lambda tile, out: write(out, tiles[tile][None], size), out)
    return out.astype(queries.dtype)


def _attend_tiles(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    tables: jax.Array,
    sinks: jax.Array | None,
    value_dim: int,
    scores: Scores,
    tiles: jax.Array,
    size: int,
    keys_per_step: int,
) -> jax.Array:
    """Online softmax for a batch of tiles. Returns float32 `[tiles, size, heads, value_dim]`."""
    _, page, kv_heads, _ = keys.shape
    first, count, length, table = tiles.T[..., None]
    pages_per_step = max(1, keys_per_step // page)
    one_step = False
    if scores.most_keys:  # A window of about one step needs no loop.
        later_keys = scores.most_keys + size - 2  # The oldest key may be the last of its page.
        most_pages = 1 + -(-later_keys // page)
        if one_step := most_pages <= pages_per_step + 1:
            pages_per_step = most_pages
    span = pages_per_step * page
    einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32, precision=lax.Precision.HIGHEST)

    q = queries.at[first + jnp.arange(size)].get(mode="clip")
    q = q.reshape(len(tiles), size, kv_heads, -1, q.shape[-1]).transpose(0, 2, 3, 1, 4)
    position = (length - count + jnp.arange(size))[..., None]
    oldest = jnp.maximum(length - count + 1 - scores.window, 0) if scores.window else jnp.zeros_like(length)
    if scores.chunk:
        oldest = jnp.maximum(oldest, chunk_start(length - count, scores.chunk))
    first_page = oldest // page

    def gather(cache: jax.Array, pages: jax.Array) -> jax.Array:
        stored = cache.at[pages].get(mode="clip")
        return widen(stored, q.dtype).reshape(len(tiles), span, kv_heads, -1)

    def step(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        accumulator, running_max, running_sum = state
        entries = first_page + index * pages_per_step + jnp.arange(pages_per_step)
        pages = tables.at[table, entries].get(mode="clip")
        k = gather(keys, pages)
        v = k[..., :value_dim] if values is None else gather(values, pages)
        key = first_page * page + index * span + jnp.arange(span)
        v = jnp.where((key < length)[..., None, None], v, 0)  # Unused slots may hold NaN.

        logits = einsum("bhgqd,bkhd->bhgqk", q, k) * scores.scale
        if scores.soft_cap:
            logits = scores.soft_cap * jnp.tanh(logits / scores.soft_cap)
        mask = _mask(scores, position, key[:, None])
        logits = jnp.where(mask[:, None, None], logits, -jnp.inf)

        new_max = jnp.maximum(running_max, logits.max(-1, keepdims=True))
        correction = jnp.exp(running_max - new_max)
        probabilities = jnp.exp(logits - new_max)
        accumulator = accumulator * correction + einsum("bhgqk,bkhd->bhgqd", probabilities.astype(v.dtype), v)
        running_sum = running_sum * correction + probabilities.sum(-1, keepdims=True)
        return accumulator, new_max, running_sum

    # A sink is a key that has been seen already, and whose value is zero.
    per_query = jnp.ones((*q.shape[:-1], 1), jnp.float32)
    running_max = per_query * (LOWEST_LOGIT if sinks is None else sinks.reshape(kv_heads, -1, 1, 1))
    accumulator = jnp.zeros((*q.shape[:-1], value_dim), jnp.float32)
    running_sum = per_query * (0.0 if sinks is None else 1.0)
    steps = 1 if one_step else jnp.max(-((first_page * page - length) // span))
    accumulator, _, running_sum = lax.fori_loop(0, steps, step, (accumulator, running_max, running_sum))
    result = accumulator / running_sum
    return result.transpose(0, 3, 1, 2, 4).reshape(len(tiles), size, -1, value_dim)


def _mask(scores: Scores, query: jax.Array, key: jax.Array) -> jax.Array:
    """Whether the query at one position sees the key at another."""
    distance = query - key
    visible = distance >= 0
    if scores.window:
        visible &= distance < scores.window
    if scores.chunk:
        visible &= key >= chunk_start(query, scores.chunk)
    return visible
