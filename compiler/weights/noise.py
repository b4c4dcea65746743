"""Counter-based random bits, from which each format makes its random weights."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.ir.weights import Parameter


@dataclass(frozen=True)
class Noise:
    """The randomness of one device's shard of a parameter."""

    parameter: Parameter
    starts: jax.Array
    """Where the shard begins in each dimension."""
    seed: jax.Array
    mean: jax.Array
    deviation: jax.Array

    def indices(self, block_size: int = 1) -> tuple[list[jax.Array], jax.Array]:
        """Where each element of the shard lies in the parameter, and whether that is inside it.

        Along the last axis, an element is a block of `block_size` values.
        """
        rank = len(self.parameter.shape)
        units = [block_size if axis == rank - 1 else 1 for axis in range(rank)]
        shape = [size // unit for size, unit in zip(self.parameter.shape, units, strict=True)]
        indices = [lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(rank)]
        inside = jnp.bool_(True)
        for shard in self.parameter.shards:
            axis = shard.dimension
            indices[axis] += self.starts[axis] // units[axis]
            inside &= indices[axis] < shard.whole // units[axis]
        return indices, inside

    def bits(self, indices: list[jax.Array]) -> jax.Array:
        """A uint32 hash of each index. Unlike `jax.random` it fuses with the packing, and compiles at once."""
        bits = self.seed
        # A scalar has no index, and similar paths have related seeds, so it is hashed like a vector's first element.
        for index in indices or [jnp.uint32(0)]:
            bits = (bits + index) * np.uint32(0x9E3779B1)
            bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
            bits ^= bits >> 13
        return bits

    def independent(self) -> "Noise":
        """A second stream of bits for the same indices."""
        return replace(self, seed=~self.seed)
