"""The reference for RMS norm, layer norm and the residual add before them, in plain JAX."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.partial_sums import PartialSums


@dataclass(frozen=True)
class Norm:
    size: int
    """Each run of this many features is normalised on its own."""
    eps: float
    centered: bool
    """Layer norm if true, and RMS norm if not."""


def normalize(
    norm: Norm, x: jax.Array, weight: jax.Array, bias: jax.Array | None = None, *, across: str | None = None
) -> jax.Array:
    """`across` names an axis of devices, each of which has an equal part of every run."""

    def mean(runs: jax.Array) -> jax.Array:
        own = runs.mean(-1, keepdims=True)
        return lax.pmean(own, across) if across else own

    runs = x.astype(jnp.float32).reshape(len(x), -1, norm.size)
    if norm.centered:
        runs -= mean(runs)
    runs = runs * lax.rsqrt(mean(jnp.square(runs)) + norm.eps) * weight
    if bias is not None:
        runs += bias
    return runs.reshape(x.shape)


def add_normalize(
    residual: jax.Array,
    partials: PartialSums,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    norm: Norm,
    dtype: jnp.dtype,
) -> tuple[jax.Array, jax.Array]:
    total = residual.astype(jnp.float32) + partials.total()
    return total, normalize(norm, total, weight, bias).astype(dtype)
