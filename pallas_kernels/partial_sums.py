"""A sum that its producer leaves to the next kernel, which reads the terms anyway."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp


class PartialSums(NamedTuple):
    values: jax.Array
    """`[terms, tokens, width]`."""
    weights: jax.Array | None = None
    """Float32 `[n, tokens or more]`: term `i` has the weight `weights[i % n]`. A term of weight 0 may hold anything."""

    def total(self) -> jax.Array:
        values = self.values.astype(jnp.float32)
        if self.weights is not None:
            shares = jnp.tile(self.weights[:, : values.shape[1], None], (len(values) // len(self.weights), 1, 1))
            values = jnp.where(shares != 0, values * shares, 0)
        return functools.reduce(jnp.add, jnp.unstack(values))  # Unrolled, it fuses with what follows.
