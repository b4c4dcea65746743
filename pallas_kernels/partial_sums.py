"""Split-K partials and experts' outputs, whose sum is left to the next kernel: it reads them anyway."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp


class PartialSums(NamedTuple):
    values: jax.Array
    """`[partials, tokens, width]`."""
    weights: jax.Array | None = None
    """Routing weights, float32 `[n, tokens or more]`. Partial `i` has `weights[i % n]`; at 0 it may hold anything."""

    def total(self) -> jax.Array:
        values = self.values.astype(jnp.float32)
        if self.weights is not None:
            partials, tokens, _ = values.shape
            splits = partials // len(self.weights)
            weights = jnp.tile(self.weights[:, :tokens, None], (splits, 1, 1))
            values = jnp.where(weights != 0, values * weights, 0)
        return functools.reduce(jnp.add, jnp.unstack(values))  # Unrolled, it fuses with what follows.
