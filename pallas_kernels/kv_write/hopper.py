"""The KV write for Hopper: each block moves 64 heads' keys and values to their slots, in place."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import hopper
from pallas_kernels.fragments import load_rows, store_rows
from pallas_kernels.hopper import MMA_ROWS, Backend, Ref


def write(
    keys: jax.Array,
    values: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    slots: jax.Array,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    tokens, heads, _ = keys.shape
    capacity = key_cache.shape[0] * key_cache.shape[1]

    def kernel(slots: Ref, *refs: Ref) -> None:
        # The last block repeats its final head, and then skips it.
        wanted = lax.axis_index("block") * MMA_ROWS + hopper.row_numbers()
        source = jnp.minimum(wanted, tokens * heads - 1)
        token, head = hopper.divide(source, heads)
        slot = load_rows(slots, token, backend)
        target = jnp.where((wanted == source) & (slot >= 0) & (slot < capacity), slot * heads + head, -1)
        for fresh, cache in zip(refs[:2], refs[2:], strict=True):
            store_rows(cache, target, load_rows(fresh, source, backend), backend)

    caches = [jax.new_ref(_as_rows(cache)) for cache in (key_cache, value_cache)]
    run = hopper.launch(kernel, "kv_write", backend, blocks=-(-tokens * heads // MMA_ROWS), warpgroups=1)
    run(slots, _as_rows(keys), _as_rows(values), *caches)
    return _restore(jax.freeze(caches[0]), key_cache), _restore(jax.freeze(caches[1]), value_cache)


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(-1, array.shape[-1])


def _restore(rows: jax.Array, like: jax.Array) -> jax.Array:
    return rows.reshape(like.shape)
