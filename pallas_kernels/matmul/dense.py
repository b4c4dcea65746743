"""The product of tokens and a dense matrix, in the form that XLA runs fastest on each platform."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def dense_product(inputs: jax.Array, weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`inputs @ weight.T` in `dtype`."""
    dot = functools.partial(_dot, dtype=dtype)
    if len(inputs) != 1:
        return dot(inputs, weight)
    return lax.platform_dependent(inputs, weight, cpu=functools.partial(_reduction, dtype=dtype), default=dot)


def _dot(inputs: jax.Array, weight: jax.Array, *, dtype: DTypeLike) -> jax.Array:
    # On the CPU this spelling is three times as fast as `inputs @ weight.T`. "highest" keeps float32 out of TF32.
    return jnp.einsum("tk,nk->tn", inputs, weight, preferred_element_type=dtype, precision="highest")


def _reduction(row: jax.Array, weight: jax.Array, *, dtype: DTypeLike) -> jax.Array:
    """XLA gives this to YNNPACK, which streams the matrix.

    For a dot with one row it would copy a bfloat16 matrix to float32 in every step, and from JAX 0.12.2 its own loop
    takes three times as long even in float32.
    """
    products = weight.astype(jnp.float32) * row.astype(jnp.float32)
    return products.sum(axis=1).astype(dtype)[None]
