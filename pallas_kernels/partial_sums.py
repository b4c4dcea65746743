"""A sum that its producer leaves to the next kernel, which reads the terms anyway."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp


class PartialSums(NamedTuple):
    values: jax.Array
    """`[terms, tokens, width]`."""
    shares: jax.Array | None = None
    """Float32 `[n, tokens or more]`: term `i` has the weight `shares[i % n]`. A term of weight 0 may hold anything."""

    def total(self) -> jax.Array:
        values = self.values.astype(jnp.float32)
        if self.shares is not None:
            shares = jnp.tile(self.shares[:, : values.shape[1], None], (len(values) // len(self.shares), 1, 1))
            values = jnp.where(shares != 0, values * shares, 0)
        return functools.reduce(jnp.add, jnp.unstack(values))  # Unrolled, it fuses with what follows.
