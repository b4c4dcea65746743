"""The reference for the KV cache write, in plain JAX."""

import jax
import jax.numpy as jnp


def write(
    keys: jax.Array, values: jax.Array, key_cache: jax.Array, value_cache: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    pages, page = key_cache.shape[:2]
    number = jnp.where(slots < 0, pages, slots // page)  # JAX would wrap a negative index.
    offset = slots % page
    return (
        key_cache.at[number, offset].set(keys, mode="drop"),
        value_cache.at[number, offset].set(values, mode="drop"),
    )
