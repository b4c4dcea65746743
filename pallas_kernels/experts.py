"""Routed experts: lay the routed tokens out in tiles, and run two grouped matmuls. No token is dropped."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.hopper import MMA_DTYPES, Backend
from pallas_kernels.matmul import Activation, Matrices, Tiles, grouped_matmul

_MOST_UNSORTED_TOKENS = 32


class _Layout(NamedTuple):
    tiles: Tiles
    routes: jax.Array
    """`[tiles, width]`: the route, `token * top_k + choice`, that each row of each tile serves, or -1."""
    inputs: jax.Array


def obstacle(dtype: DTypeLike) -> str | None:
    """Why the Hopper kernel cannot run experts in this dtype, if it cannot."""
    if jnp.dtype(dtype) not in MMA_DTYPES:
        return f"the experts kernel computes in bfloat16 or float16, not {jnp.dtype(dtype)}"
    return None


@functools.partial(jax.jit, static_argnames=("activation", "backend"))
def routed_experts(
    inputs: jax.Array,
    choices: jax.Array,
    weights: jax.Array,
    up: Matrices,
    down: Matrices,
    *,
    activation: Activation,
    backend: Backend,
) -> jax.Array:
    """The float32 sum, by `weights`, of each token's experts' outputs.

    `inputs` is `[tokens, hidden]`. `choices` and `weights` are `[tokens, top_k]`; a token's choices are distinct,
    and a negative one adds nothing. For a gated activation, `up` has the gate's rows interleaved.
    """
    (tokens, hidden), experts = inputs.shape, len(up.weight)
    inputs = jnp.pad(inputs, ((0, 0), (0, up.sizes[1] - hidden)))
    if tokens <= (1 if backend is Backend.XLA else _MOST_UNSORTED_TOKENS):
        layout = _one_tile_per_expert(
            inputs, choices, experts, tokens if backend is Backend.XLA else -(-tokens // 8) * 8
        )
    else:
        layout = _sort_into_tiles(inputs, choices, experts, _tile_width(choices.size / experts))
    tiles, routes, inputs = layout
    rows = jnp.arange(routes.size).reshape(routes.shape)
    inner = grouped_matmul(inputs, up, tiles, rows, rows=rows.size, activation=activation, backend=backend)
    outer = grouped_matmul(inner.reshape(*routes.shape, -1), down, tiles, routes, rows=choices.size, backend=backend)
    outer = outer.reshape(*choices.shape, -1)[..., :hidden]
    terms = jnp.where(choices[..., None] >= 0, outer * weights[..., None].astype(jnp.float32), 0)
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=1))  # Unrolled, it fuses with what follows.


def _tile_width(mean_load: float) -> int:
    """Wide enough that most experts need one tile, since each tile reads its expert's weights again."""
    return next((width for width in (8, 16, 32, 64) if 2 * mean_load <= width), 128)


def _one_tile_per_expert(inputs: jax.Array, choices: jax.Array, experts: int, width: int) -> _Layout:
    """Every expert in use meets every token. Reading the weights hides the waste, and nothing is gathered."""
    tokens, top_k = choices.shape
    if tokens == 1:
        groups, used = jnp.maximum(choices[0], 0), jnp.full(1, top_k)
        routes = jnp.arange(top_k)[:, None]
    else:
        in_use = (choices.reshape(-1, 1) == jnp.arange(experts)).any(0)
        up_to = jnp.tril(jnp.broadcast_to(in_use, (experts, experts))).sum(1)
        groups = (up_to <= jnp.arange(min(experts, choices.size))[:, None]).sum(1)
        used = up_to[-1:]
        numbers = jnp.arange(choices.size).reshape(choices.shape)
        routes = jnp.where(choices == groups[:, None, None], numbers, -1).max(-1)
    routes = jnp.pad(routes, ((0, 0), (0, width - tokens)), constant_values=-1)
    tiles = Tiles(groups, jnp.full_like(groups, tokens), used)
    return _Layout(tiles, routes, jnp.pad(inputs, ((0, width - tokens), (0, 0)))[None])


def _sort_into_tiles(inputs: jax.Array, choices: jax.Array, experts: int, width: int) -> _Layout:
    """A counting sort by expert, in which each expert starts a new tile."""
    flat = choices.ravel()
    most = min(flat.size, (flat.size + experts * (width - 1)) // width)
    chosen = flat[:, None] == jnp.arange(experts)
    so_far = jnp.cumsum(chosen, axis=0, dtype=jnp.int32)
    loads = so_far[-1]
    needed = -(-loads // width)
    ends = jnp.cumsum(needed)
    starts = (ends - needed) * width
    places = jnp.where(flat < 0, most * width, jnp.where(chosen, starts + so_far - 1, 0).sum(1))
    routes = jnp.full(most * width, -1).at[places].set(jnp.arange(flat.size), mode="drop").reshape(most, width)
    tile = jnp.arange(most)
    groups = jnp.minimum((tile[:, None] >= ends).sum(1), experts - 1)
    tiles = Tiles(groups, jnp.minimum((starts + loads)[groups] - tile * width, width), ends[-1:])
    return _Layout(tiles, routes, inputs[jnp.maximum(routes, 0) // choices.shape[1]])
