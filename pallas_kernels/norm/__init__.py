"""Fused residual add and norm, which also reduces split-K partials and computes a following router's logits."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.hopper import Backend
from pallas_kernels.matmul.linear import xla_linear
from pallas_kernels.norm import hopper, reference
from pallas_kernels.norm.reference import Norm, normalize
from pallas_kernels.partial_sums import PartialSums

__all__ = ["Norm", "add_normalize", "normalize", "unsupported_reason"]

_MOST_FEATURES = 8192  # A token stays in registers.
_MOST_PROJECTED = 1024  # Tokens times outputs. Past it, a matmul of its own is quicker.


def unsupported_reason(norm: Norm) -> str | None:
    """Why the Hopper kernel cannot take this norm, if it cannot."""
    if not hopper.THREADS <= norm.size <= _MOST_FEATURES:
        return f"the norm kernel takes {hopper.THREADS} to {_MOST_FEATURES} features, not {norm.size}"
    return None


@functools.partial(jax.jit, static_argnames=("norm", "dtype", "used", "backend"))
def add_normalize(
    residual: jax.Array,
    terms: PartialSums,
    weight: jax.Array,
    bias: jax.Array | None = None,
    projection: tuple[jax.Array, jax.Array | None] | None = None,
    *,
    norm: Norm,
    dtype: jnp.dtype,
    used: int,
    backend: Backend,
) -> tuple[jax.Array, ...]:
    """Fused residual add and norm of `[tokens, size]`.

    Returns the float32 sum, its norm in `dtype`, and if given a matrix and bias, the float32 projection of that.
    Only the first `used` tokens matter. The results for the others are undefined.
    """
    operands = residual, terms, weight, bias
    if backend is Backend.XLA:
        total, normed = reference.add_normalize(*operands, norm=norm, dtype=dtype)
    elif projection and used * len(projection[0]) <= _MOST_PROJECTED:
        return hopper.add_normalize(*operands, projection, norm=norm, dtype=dtype, used=used, backend=backend)
    else:
        total, normed = hopper.add_normalize(*operands, None, norm=norm, dtype=dtype, used=used, backend=backend)
    if not projection:
        return total, normed
    return total, normed, xla_linear(normed, *projection, activation=None, dtype=jnp.dtype(jnp.float32))
