"""KV cache quantisation: how keys and values are narrowed into pages, and widened again.

A uint8 cache holds the bits of float8_e4m3fn. XLA's CPU back end needs that: it would widen a whole array of 8-bit
floats at every gather and scatter.
"""

import jax
import jax.numpy as jnp


def narrow(array: jax.Array, storage: jnp.dtype) -> jax.Array:
    """Saturates, since overflow in float8_e4m3fn would give NaN."""
    dtype = _logical_dtype(storage)
    largest = float(jnp.finfo(dtype).max)
    if largest < float(jnp.finfo(array.dtype).max):
        array = jnp.clip(array.astype(jnp.float32), -largest, largest)
    array = array.astype(dtype)
    return array if dtype == storage else array.view(storage)


def widen(stored: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return stored.view(_logical_dtype(stored.dtype)).astype(dtype)


def _logical_dtype(storage: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(jnp.float8_e4m3fn) if storage == jnp.uint8 else storage
