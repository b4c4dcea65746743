"""MoE dispatch in plain JAX: sorts the routed tokens into tiles, each of one expert."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.matmul import Tiles


class Routes(NamedTuple):
    """The kernels leave unused tiles undefined, so their routes are for the matmul kernel alone."""

    tiles: Tiles
    targets: jax.Array
    """`[tiles, width or more]`: the route, `choice * tokens + token`, that each row of each tile serves, or -1."""
    sources: jax.Array | None
    """`[tiles, width]`: the token in each row, or -1. None if every tile holds all the tokens, in order."""
    weights: jax.Array
    """`[top_k, tokens or more]`: the routing weight of each route, and 0 where there is none."""
    touched: jax.Array
    """Its first element counts the distinct experts."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OwnExperts:
    """Expert parallelism: the run of experts that one device has. Routes to all others are dropped."""

    first: jax.Array
    """Int32 `[1]`."""
    count: int = field(metadata={"static": True})

    def among(self, choices: jax.Array) -> jax.Array:
        """Their places in the run, or -1."""
        places = choices - self.first[0]
        return jnp.where((places >= 0) & (places < self.count), places, -1)


def most_tiles(routes: int, experts: int, width: int) -> int:
    """However the routes fall, since only an expert's last tile can be partly empty."""
    return min(routes, (routes + experts * (width - 1)) // width)


def sort_into_tiles(choices: jax.Array, weights: jax.Array, experts: int, width: int) -> Routes:
    """A counting sort of `[tokens, top_k]` choices, in which each expert starts a new tile. -1 chooses nothing."""
    room = most_tiles(choices.size, experts, width)
    chosen = (choices == jnp.arange(experts)[:, None, None]).any(-1)  # A token chooses an expert at most once.
    ranks = _prefix_sum(chosen)
    loads = ranks[:, -1]
    tiles_per_expert = -(-loads // width)
    end_tiles = _prefix_sum(tiles_per_expert)
    first_rows = (end_tiles - tiles_per_expert) * width

    rows = first_rows[choices.T] + ranks[choices.T, jnp.arange(len(choices))] - 1
    rows = jnp.where(choices.T < 0, room * width, rows).ravel()
    targets = jnp.full(room * width, -1).at[rows].set(jnp.arange(choices.size), mode="drop")
    targets = targets.reshape(room, width)

    tile = jnp.arange(room)
    groups = jnp.minimum((tile[:, None] >= end_tiles).sum(1), experts - 1)
    end_rows = first_rows + loads
    counts = jnp.minimum(end_rows[groups] - tile * width, width)
    tiles = Tiles(groups, counts, used=end_tiles[-1:])
    sources = jnp.where(targets < 0, -1, targets % len(choices))
    weights = jnp.where(choices < 0, 0, weights).T
    touched = (loads > 0).sum(keepdims=True)
    return Routes(tiles, targets, sources, weights, touched)


def route_one_token(choices: jax.Array, weights: jax.Array) -> Routes:
    """A tile for each of `[1, top_k]` choices. They are distinct, so they need no sort."""
    chosen = choices.T >= 0
    targets = jnp.where(chosen, jnp.arange(choices.size)[:, None], -1)
    tiles = Tiles(jnp.maximum(choices[0], 0), counts=None, used=None)
    return Routes(tiles, targets, None, jnp.where(chosen, weights.T, 0), touched=chosen.sum(0))


def split_into_rows(routes: Routes, tokens: int, experts: int) -> Routes:
    """The same routes, in tiles of one row."""
    count = len(routes.weights) * tokens
    targets = jnp.where(routes.targets < 0, count, routes.targets)
    choices = jnp.full(count, -1).at[targets].set(routes.tiles.groups[:, None], mode="drop")
    return sort_into_tiles(choices.reshape(-1, tokens).T, routes.weights[:, :tokens].T, experts, 1)


def _prefix_sum(counts: jax.Array) -> jax.Array:
    return jnp.cumsum(counts, axis=-1, dtype=jnp.int32)
