"""The KV cache write for Hopper: each block scatters 64 heads' keys and values to their slots, in place."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import hopper
from pallas_kernels.fragments import load_rows, store_rows
from pallas_kernels.hopper import MMA_ROWS, Backend, Ref


@dataclass(frozen=True)
class Config:
    """The kernel's static parameters."""

    heads: int
    backend: Backend


def write(
    keys: jax.Array,
    values: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    slots: jax.Array,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """Launch `kv_write_kernel`."""
    tokens, heads, _ = keys.shape
    key_ref = jax.new_ref(_as_rows(key_cache))
    value_ref = jax.new_ref(_as_rows(value_cache))
    body = functools.partial(kv_write_kernel, Config(heads, backend))
    run = hopper.launch(body, "kv_write", backend, blocks=pl.cdiv(tokens * heads, MMA_ROWS), warpgroups=1)
    run(slots, _as_rows(keys), _as_rows(values), key_ref, value_ref)
    return jax.freeze(key_ref).reshape(key_cache.shape), jax.freeze(value_ref).reshape(value_cache.shape)


def kv_write_kernel(config: Config, slots: Ref, keys: Ref, values: Ref, key_cache: Ref, value_cache: Ref) -> None:
    """The body, for one warpgroup. Keys and values are `[tokens * heads, dim]`, and caches `[slots * heads, dim]`."""
    capacity = len(key_cache) // config.heads
    row = lax.axis_index("block") * MMA_ROWS + hopper.row_numbers()
    source = jnp.minimum(row, len(keys) - 1)  # The last block repeats its final head, and then skips it.
    token, head = hopper.divide(source, config.heads)
    slot = load_rows(slots, token, config.backend)
    valid = (row == source) & (slot >= 0) & (slot < capacity)
    target = jnp.where(valid, slot * config.heads + head, -1)
    store_rows(key_cache, target, load_rows(keys, source, config.backend), config.backend)
    store_rows(value_cache, target, load_rows(values, source, config.backend), config.backend)


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(-1, array.shape[-1])
