"""How keys and values are narrowed into pages, and widened again.

A uint8 cache holds the bits of float8_e4m3fn. XLA's CPU back end needs that: it would widen a whole array of 8-bit
floats at every gather and scatter.
"""

import jax
import jax.numpy as jnp


def narrow(array: jax.Array, storage: jnp.dtype) -> jax.Array:
    """Saturates, since overflow in float8_e4m3fn would give NaN."""
    dtype = _meaning(storage)
    if (largest := float(jnp.finfo(dtype).max)) < float(jnp.finfo(array.dtype).max):
        array = jnp.clip(array.astype(jnp.float32), -largest, largest)
    return array.astype(dtype) if dtype == storage else array.astype(dtype).view(storage)


def widen(stored: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return stored.view(_meaning(stored.dtype)).astype(dtype)


def _meaning(storage: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(jnp.float8_e4m3fn) if storage == jnp.uint8 else storage
