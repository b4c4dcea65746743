"""Explains logits that are NaN or infinite."""

import jax
import jax.numpy as jnp

from compiler.lower.program import Weights


def likely_cause(weights: Weights, dtype: jnp.dtype) -> str:
    """With its remedy."""
    float16_remedy = 'float16 ends at 65,504, so use dtype="bfloat16" or "float32"'
    for name, array in weights.items():
        if jnp.issubdtype(array.dtype, jnp.floating) and not _is_finite(array):
            remedy = (
                f"{float16_remedy}, or check the checkpoint" if array.dtype == jnp.float16 else "check the checkpoint"
            )
            return f"the weight {name} holds NaN or infinity; {remedy}"
    if dtype == jnp.float16:
        return f"an activation probably overflowed: {float16_remedy}"
    return "an activation probably overflowed; check the spec's scales, and use `layer_outputs` to find the layer"


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()
