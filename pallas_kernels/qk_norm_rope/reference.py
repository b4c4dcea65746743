"""From projected heads to queries and cached keys and values, in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.hopper import Backend
from pallas_kernels.kv_write import write_slots
from pallas_kernels.norm import Norm, normalize

type Angles = tuple[jax.Array, jax.Array]
"""Float32 cos and sin, `[tokens, pairs]`."""


class HeadNorms(NamedTuple):
    queries: jax.Array
    keys: jax.Array


def rotate(heads: jax.Array, angles: Angles, *, adjacent: bool = False) -> jax.Array:
    """Turn the leading dimensions of `[tokens, heads, dim]`, paired as two halves or as neighbours."""
    cos, sin = (table[:, None] for table in angles)
    turning, still = jnp.split(heads.astype(jnp.float32), [2 * cos.shape[-1]], axis=-1)
    a, b = (turning[..., ::2], turning[..., 1::2]) if adjacent else jnp.split(turning, 2, axis=-1)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if adjacent else -2).reshape(turning.shape)
    return jnp.concatenate([turned, still], axis=-1)


def rotate_and_store(
    heads: jax.Array,
    angles: Angles,
    gains: HeadNorms | None,
    key_cache: jax.Array,
    value_cache: jax.Array,
    slots: jax.Array,
    *,
    eps: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    kv_heads, dim = key_cache.shape[2:]
    *turning, values = jnp.split(heads, [heads.shape[1] - 2 * kv_heads, heads.shape[1] - kv_heads], axis=1)
    if gains:
        turning = [normalize(Norm(dim, eps, centered=False), *pair) for pair in zip(turning, gains, strict=True)]
    queries, keys = (rotate(each, angles).astype(heads.dtype) for each in turning)
    key_cache, value_cache = write_slots(keys, values, key_cache, value_cache, slots, backend=Backend.XLA)
    return queries, key_cache, value_cache
