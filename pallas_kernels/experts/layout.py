"""Lays routed tokens out in tiles, each of one expert, in plain JAX."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.matmul import Tiles


class Routes(NamedTuple):
    tiles: Tiles
    targets: jax.Array
    """`[tiles, width or more]`: the route, `choice * tokens + token`, that each row of each tile serves, or -1."""
    sources: jax.Array | None
    """`[tiles, width]`: the token in each row. None if every tile holds all the tokens, in order."""
    weights: jax.Array
    """`[top_k, tokens or more]`: the weight of each route, and 0 where there is none."""
    touched: jax.Array
    """Its first element counts the distinct experts."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OwnExperts:
    """The run of experts that one device has. Routes to all others are dropped."""

    first: jax.Array
    """Int32 `[1]`."""
    count: int = field(metadata={"static": True})

    def among(self, choices: jax.Array) -> jax.Array:
        """Their places in the run, or -1."""
        places = choices - self.first[0]
        return jnp.where((places >= 0) & (places < self.count), places, -1)


def sort_into_tiles(choices: jax.Array, shares: jax.Array, experts: int, width: int) -> Routes:
    """A counting sort of `[tokens, top_k]` choices, in which each expert starts a new tile. -1 chooses nothing."""
    most = min(choices.size, (choices.size + experts * (width - 1)) // width)
    chosen = (choices == jnp.arange(experts)[:, None, None]).any(-1)  # A token chooses an expert at most once.
    so_far = _running_count(chosen)
    loads = so_far[:, -1]
    needed = -(-loads // width)
    ends = _running_count(needed)
    starts = (ends - needed) * width
    places = starts[choices.T] + so_far[choices.T, jnp.arange(len(choices))] - 1
    places = jnp.where(choices.T < 0, most * width, places).ravel()
    targets = jnp.full(most * width, -1).at[places].set(jnp.arange(choices.size), mode="drop").reshape(most, width)
    tile = jnp.arange(most)
    groups = jnp.minimum((tile[:, None] >= ends).sum(1), experts - 1)
    tiles = Tiles(groups, jnp.minimum((starts + loads)[groups] - tile * width, width), ends[-1:])
    sources = jnp.maximum(targets, 0) % len(choices)
    return Routes(tiles, targets, sources, jnp.where(choices < 0, 0, shares).T, (loads > 0).sum(keepdims=True))


def _running_count(counts: jax.Array) -> jax.Array:
    return jnp.cumsum(counts, axis=-1, dtype=jnp.int32)
