"""Q/K norm, rotary positions and the KV write in one pass, for Hopper. A block takes 64 heads of any kind."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import hopper
from pallas_kernels.fragments import load_rows, store_rows
from pallas_kernels.hopper import MMA_ROWS, Backend, Ref, along_rows
from pallas_kernels.page_format import narrow
from pallas_kernels.qk_norm_rope.reference import Angles, HeadNorms


def rotate_and_store(
    heads: jax.Array,
    angles: Angles,
    gains: HeadNorms | None,
    key_cache: jax.Array,
    value_cache: jax.Array,
    slots: jax.Array,
    *,
    eps: float,
    backend: Backend,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    (tokens, count, dim), kv_heads, pairs = heads.shape, key_cache.shape[2], angles[0].shape[1]
    query_heads = count - 2 * kv_heads
    spans = [pl.ds(0, pairs), pl.ds(pairs, pairs)] + ([pl.ds(2 * pairs, dim - 2 * pairs)] if 2 * pairs < dim else [])

    def kernel(fresh: Ref, angles: Ref, gains: Ref, slots: Ref, keys: Ref, values: Ref, queries: Ref) -> None:
        wanted = lax.axis_index("block") * MMA_ROWS + hopper.row_numbers()
        source = jnp.minimum(wanted, tokens * count - 1)
        token, head = hopper.divide(source, count)
        slot = load_rows(slots, token, backend)
        cos, sin = (load_rows(table, token, backend) for table in angles)
        plain = [load_rows(fresh.at[:, span], source, backend) for span in spans]
        parts = [part.astype(jnp.float32) for part in plain]
        if gains:
            both = [[hopper.load_in_every_row(gain.at[span]) for gain in gains] for span in spans]
            factor = lax.rsqrt(sum((part * part).sum(axis=1) for part in parts) / dim + eps)
            parts = [
                part * along_rows(factor, part) * jnp.where(along_rows(head, part) < query_heads, for_queries, for_keys)
                for part, (for_queries, for_keys) in zip(parts, both, strict=True)
            ]
        a, b, *still = parts
        turned = [part.astype(heads.dtype) for part in (a * cos - b * sin, b * cos + a * sin, *still)]

        def rows(place: jax.Array, first_head: int, per_place: int) -> jax.Array:
            own = (head >= first_head) & (head < first_head + per_place) & (place >= 0) & (wanted == source)
            return jnp.where(own, place * per_place + head - first_head, -1)

        for ref, target, results in (
            (queries, rows(token, 0, query_heads), turned),
            (keys, rows(slot, query_heads, kv_heads), turned),
            (values, rows(slot, query_heads + kv_heads, kv_heads), plain),
        ):
            for span, result in zip(spans, results, strict=True):
                store_rows(ref.at[:, span], target, narrow(result, ref.dtype), backend)

    caches = [jax.new_ref(cache.reshape(-1, dim)) for cache in (key_cache, value_cache)]
    queries = hopper.launch(
        kernel,
        "rotate_and_store",
        backend,
        blocks=-(-tokens * count // MMA_ROWS),
        warpgroups=1,
        out_type=jax.ShapeDtypeStruct((tokens * query_heads, dim), heads.dtype),
    )(heads.reshape(-1, dim), angles, gains, slots, *caches)
    keys, values = (jax.freeze(cache).reshape(key_cache.shape) for cache in caches)
    return queries.reshape(tokens, query_heads, dim), keys, values
