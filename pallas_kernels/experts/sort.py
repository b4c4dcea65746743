"""MoE dispatch for Hopper: a counting sort of the routes into tiles, in two kernels with a block for each expert.

The first counts an expert's routes. From all the counts, the second knows where the expert's tiles begin, and fills
them. Both read the routes as fragments of `[64, 32]`, so that a row's routes are the bits of one word.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.experts.layout import Routes, most_tiles
from pallas_kernels.fragments import count_ones_before, scatter
from pallas_kernels.hopper import FRAGMENT, LANES, MMA_ROWS, Backend, Ref, along_rows, iota
from pallas_kernels.matmul import Tiles

_SHAPE = (MMA_ROWS, 32)
ROUTES_AT_ONCE = math.prod(_SHAPE)


@dataclass(frozen=True)
class Config:
    """The kernels' static parameters."""

    top_k: int
    tokens: int
    experts: int
    width: int
    backend: Backend


class Loads(NamedTuple):
    total: Ref
    """The routes of each expert, padded to a multiple of 32 experts."""
    by_row: Ref
    """`[experts, 64]`: those in each row of the fragments."""


class Outputs(NamedTuple):
    """As in `Routes` and `Tiles`, but flat. Tiles that are not used are not written."""

    targets: Ref
    sources: Ref
    groups: Ref
    counts: Ref
    used: Ref
    touched: Ref


def sort_routes(choices: jax.Array, weights: jax.Array, experts: int, width: int, backend: Backend) -> Routes:
    """`weights` are `[top_k, tokens]`. `choices` has their experts or -1, flat, and padded to `ROUTES_AT_ONCE`."""
    top_k, tokens = weights.shape
    config = Config(top_k, tokens, experts, width, backend)
    tiles = most_tiles(weights.size, experts, width)
    choices = choices.reshape(-1, *_SHAPE)
    launch = functools.partial(hopper.launch, backend=backend, blocks=experts, warpgroups=1)

    load_types = Loads(total=_integers(experts + -experts % LANES), by_row=_integers(experts, MMA_ROWS))
    [loads] = launch(functools.partial(count_kernel, config), "count_routes", out_type=[load_types])(choices)

    by_row, by_tile, one = _integers(tiles * width), _integers(tiles), _integers(1)
    out_types = Outputs(targets=by_row, sources=by_row, groups=by_tile, counts=by_tile, used=one, touched=one)
    [outputs] = launch(functools.partial(sort_kernel, config), "sort_routes", out_type=[out_types])(choices, loads)
    return Routes(
        Tiles(outputs.groups, outputs.counts, outputs.used),
        outputs.targets.reshape(tiles, width),
        outputs.sources.reshape(tiles, width),
        weights,
        outputs.touched,
    )


def count_kernel(config: Config, choices: Ref, loads: Loads) -> None:
    expert = lax.axis_index("block")

    def count(step: jax.Array, counts: jax.Array) -> jax.Array:
        return counts + (_own_routes(config, choices, step) >= 0).astype(jnp.int32)

    by_row = lax.fori_loop(0, len(choices), count, jnp.zeros(_SHAPE, jnp.int32)).sum(axis=1)
    loads.by_row[expert] = by_row
    loads.total[expert] = by_row.sum()


def sort_kernel(config: Config, choices: Ref, loads: Loads, outputs: Outputs) -> None:
    expert = lax.axis_index("block")
    per_lane = hopper.per_lane()
    every_expert = plgpu.broadcasted_iota(jnp.int32, loads.total.shape, 0, layout=per_lane)
    every_load = jnp.where(every_expert < config.experts, plgpu.load(loads.total, layout=per_lane, optimized=False), 0)
    tiles_by_expert = lax.div(every_load + (config.width - 1), config.width)
    first_tile = jnp.where(every_expert < expert, tiles_by_expert, 0).sum()

    _place_routes(config, choices, loads.by_row.at[expert], first_tile * config.width, outputs)
    _finish_tiles(config, loads.total[expert], first_tile, outputs)

    @pl.when(expert == 0)
    def _() -> None:
        outputs.used[0] = tiles_by_expert.sum()
        outputs.touched[0] = (every_load > 0).astype(jnp.int32).sum()


def _place_routes(config: Config, choices: Ref, loads_by_row: Ref, first_place: jax.Array, outputs: Outputs) -> None:
    """Each row of the fragments fills its own run of the expert's places."""

    def place(step: jax.Array, next_places: jax.Array) -> jax.Array:
        routes = _own_routes(config, choices, step)
        is_own = routes >= 0
        places = jnp.where(is_own, along_rows(next_places, routes) + count_ones_before(is_own, config.backend), -1)
        scatter(outputs.targets, places, routes, FRAGMENT, config.backend)
        scatter(outputs.sources, places, lax.rem(routes, config.tokens), FRAGMENT, config.backend)
        return next_places + is_own.astype(jnp.int32).sum(axis=1)

    lax.fori_loop(0, len(choices), place, first_place + hopper.sums_before(loads_by_row))


def _finish_tiles(config: Config, load: jax.Array, first_tile: jax.Array, outputs: Outputs) -> None:
    """Describe the expert's tiles, and mark the rows that its last one has left over."""
    tiles = lax.div(load + (config.width - 1), config.width)

    @pl.loop(0, tiles)
    def _(tile: jax.Array) -> None:
        outputs.groups[first_tile + tile] = lax.axis_index("block")
        outputs.counts[first_tile + tile] = jnp.minimum(load - tile * config.width, config.width)

    shape = MMA_ROWS, 8  # More than the widest tile.
    row = load + _flat_index(shape)
    places = jnp.where(row < tiles * config.width, first_tile * config.width + row, -1)
    for ref in outputs.targets, outputs.sources:
        scatter(ref, places, plgpu.layout_cast(jnp.full(shape, -1), FRAGMENT), FRAGMENT, config.backend)


def _own_routes(config: Config, choices: Ref, step: jax.Array) -> jax.Array:
    """The numbers of a fragment's routes, with -1 for those that go to other experts."""
    routes = step * ROUTES_AT_ONCE + _flat_index(_SHAPE)
    is_own = plgpu.load(choices.at[step], layout=FRAGMENT, optimized=False) == lax.axis_index("block")
    return jnp.where(is_own & (routes < config.top_k * config.tokens), routes, -1)


def _flat_index(shape: tuple[int, int]) -> jax.Array:
    return iota(shape, 0) * shape[1] + iota(shape, 1)


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)
