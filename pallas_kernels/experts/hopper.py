"""Top-k routing for Hopper. A warp chooses the experts of each token.

For a few tokens, one block then makes the tiles. Every expert in use gets one, with room for all the tokens. The
narrowest tiles simply hold them all, so nothing is gathered. Wider ones list the expert's own tokens first. More tokens
go to `sort`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.experts import sort
from pallas_kernels.experts.layout import OwnExperts, Routes
from pallas_kernels.experts.scoring import Groups, Router
from pallas_kernels.fragments import count_ones_before, scatter
from pallas_kernels.hopper import (
    FRAGMENT,
    LANES,
    MMA_ROWS,
    PER_ROW,
    WARPS,
    Backend,
    Ref,
    along_rows,
    iota,
)
from pallas_kernels.matmul import Tiles, gather

_MOST_UNSORTED_TOKENS = 32
_LOWEST = np.iinfo(np.int32).min
_HIGHEST = np.iinfo(np.int32).max
_LEAST_KEY = _LOWEST + 1024
"""No score sorts lower. The keys below it mark experts as chosen, or as ruled out."""
_MOST_COMPARISONS_IN_ONE_BLOCK = 32768
"""Tokens x experts x top-k. Beyond it, one multiprocessor takes longer to choose than a second kernel to launch."""


@dataclass(frozen=True)
class Config:
    """The kernels' static parameters."""

    router: Router
    backend: Backend


class Inputs(NamedTuple):
    logits: Ref
    """`[tokens, experts]`, or `[tokens, groups, experts in a group]`."""
    selection_bias: Ref | None
    """Like one token's logits."""
    expert_scale: Ref | None
    """Likewise."""
    live: Ref
    """Int32 `[tokens]`: 0 for padding."""
    own: OwnExperts | None


class TileOutputs(NamedTuple):
    groups: Ref
    """The expert of each tile."""
    touched: Ref
    """`[1]`: the number of experts in use."""
    targets: Ref
    """`[tiles * tokens]`, as in `Routes`. None for one token, whose targets are constant."""
    sources: Ref | None = None
    """Likewise, if each tile lists its own tokens first."""
    counts: Ref | None = None
    """Then also how many it has."""


class TileScratch(NamedTuple):
    in_use: Ref
    """A flag for each expert, padded to a multiple of 64."""
    flagged: Ref
    """The barrier of the warpgroups that write them."""


class Selection(NamedTuple):
    """Each array is like the logits of four tokens."""

    routes: jax.Array
    """`choice * tokens + token` where the token chooses the expert, else -1."""
    experts: jax.Array
    weights: jax.Array
    live: jax.Array


def route(
    logits: jax.Array,
    selection_bias: jax.Array | None,
    live: jax.Array,
    own: OwnExperts | None,
    expert_scale: jax.Array | None,
    *,
    router: Router,
    used: int,
    width: int,
    backend: Backend,
) -> Routes:
    """Choose the experts and make their tiles, in the fewest kernels that keep it quick. Sorted tiles have `width`."""
    inputs = _in_groups(router, Inputs(logits, selection_bias, expert_scale, live.astype(jnp.int32), own))
    config = Config(router, backend)
    tokens, experts = len(logits), own.count if own else logits.shape[1]
    if tokens > _MOST_UNSORTED_TOKENS:
        choices, weights = _launch_choose(config, inputs, multiple=sort.ROUTES_AT_ONCE)
        return sort.sort_routes(choices, weights.reshape(-1, tokens), experts, width, backend)
    if used == 1 and not own:
        return _launch_one(config, inputs)
    return _launch_many(config, inputs, experts, used)


def _in_groups(router: Router, inputs: Inputs) -> Inputs:
    groups = router.groups.count if router.groups else 1
    if groups in (1, inputs.logits.shape[1]):  # One group limits no choice, and neither do groups of one.
        return inputs
    logits, bias, scale = jax.tree.map(lambda array: array.reshape(*array.shape[:-1], groups, -1), inputs[:3])
    return inputs._replace(logits=logits, selection_bias=bias, expert_scale=scale)


def _launch_choose(config: Config, inputs: Inputs, multiple: int = 1) -> tuple[jax.Array, jax.Array]:
    """The choices are padded to a `multiple`, with anything."""
    tokens = len(inputs.logits)
    routes = config.router.top_k * tokens
    padded = routes + -routes % multiple
    out_type = [jax.ShapeDtypeStruct((padded,), jnp.int32), jax.ShapeDtypeStruct((routes,), jnp.float32)]
    body = functools.partial(choose_kernel, config)
    run = hopper.launch(body, "choose_experts", config.backend, blocks=tokens // WARPS, warpgroups=1, out_type=out_type)
    return run(inputs)


def _launch_many(config: Config, inputs: Inputs, experts: int, used: int) -> Routes:
    top_k = config.router.top_k
    most_tiles = min(experts, used * top_k)
    tokens = len(inputs.logits)
    out_type = TileOutputs(
        groups=jax.ShapeDtypeStruct((most_tiles,), jnp.int32),
        touched=jax.ShapeDtypeStruct((1,), jnp.int32),
        targets=jax.ShapeDtypeStruct((most_tiles * tokens,), jnp.int32),
    )
    if tokens % gather.ROWS_AT_ONCE == 0:
        out_type = out_type._replace(sources=out_type.targets, counts=out_type.groups)
    runs = pl.cdiv(experts, MMA_ROWS)
    scratch = TileScratch(in_use=plgpu.SMEM((runs * MMA_ROWS,), jnp.int32), flagged=plgpu.Barrier(num_arrivals=runs))
    if inputs.logits.size * top_k > _MOST_COMPARISONS_IN_ONE_BLOCK:
        choices, weights = _launch_choose(config, inputs)
        run = hopper.launch(
            functools.partial(tiles_kernel, config),
            "expert_tiles",
            config.backend,
            blocks=1,
            warpgroups=runs,
            out_type=[out_type],
            scratch_types=[scratch],
        )
        [outputs] = run(choices)
    else:
        routes = (top_k * tokens,)
        run = hopper.launch(
            functools.partial(route_kernel, config),
            "route",
            config.backend,
            blocks=1,
            warpgroups=max(tokens // WARPS, runs),
            out_type=[out_type, jax.ShapeDtypeStruct(routes, jnp.float32)],
            scratch_types=[plgpu.SMEM(routes, jnp.int32), plgpu.Barrier(num_arrivals=tokens // WARPS), scratch],
        )
        outputs, weights = run(inputs)
    tiles = Tiles(outputs.groups, outputs.counts, used=outputs.touched)
    targets, sources = jax.tree.map(lambda rows: rows.reshape(-1, tokens), (outputs.targets, outputs.sources))
    return Routes(tiles, targets, sources, weights.reshape(top_k, tokens), outputs.touched)


def _launch_one(config: Config, inputs: Inputs) -> Routes:
    top_k = config.router.top_k
    tokens = len(inputs.logits)
    tile_types = TileOutputs(jax.ShapeDtypeStruct((top_k,), jnp.int32), jax.ShapeDtypeStruct((1,), jnp.int32), None)
    out_type = [tile_types, jax.ShapeDtypeStruct((top_k * tokens,), jnp.float32)]
    body = functools.partial(route_one_kernel, config)
    run = hopper.launch(body, "route", config.backend, blocks=1, warpgroups=tokens // WARPS, out_type=out_type)
    outputs, weights = run(inputs)
    targets = np.full((top_k, tokens), -1, np.int32)
    targets[:, 0] = np.arange(top_k) * tokens
    tiles = Tiles(outputs.groups, counts=None, used=None)
    return Routes(tiles, jnp.asarray(targets), None, weights.reshape(top_k, tokens), outputs.touched)


def route_kernel(
    config: Config, inputs: Inputs, outputs: TileOutputs, weights: Ref, choices: Ref, chosen: Ref, scratch: TileScratch
) -> None:
    """`choose_kernel` and then `tiles_kernel` in one block, with the barrier `chosen` between them."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup < len(inputs.logits) // WARPS)
    def _() -> None:
        _choose_for_four(config, inputs, warpgroup * WARPS, choices, weights)
        plgpu.barrier_arrive(chosen)

    @pl.when(warpgroup < len(scratch.in_use) // MMA_ROWS)
    def _() -> None:
        plgpu.barrier_wait(chosen)
        tiles_kernel(config, choices, outputs, scratch)


def route_one_kernel(config: Config, inputs: Inputs, outputs: TileOutputs, routing_weights: Ref) -> None:
    """The body where only the first token can be live. Its experts all differ, so each choice is a tile."""
    warpgroup = lax.axis_index("warpgroup")
    store = functools.partial(scatter, layout=_layout(inputs), backend=config.backend)
    touched = inputs.live[0] * config.router.top_k
    routes, experts, weights, live = select_top_k(config.router, inputs, warpgroup * WARPS)
    choice, token = hopper.divide(jnp.maximum(routes, 0), len(inputs.logits))
    store(outputs.groups, jnp.where((routes >= 0) & (token == 0), choice, -1), experts)
    store(routing_weights, routes, jnp.where(live, weights, 0))

    @pl.when(warpgroup == 0)
    def _() -> None:
        outputs.touched[0] = touched


def choose_kernel(config: Config, inputs: Inputs, choices: Ref, routing_weights: Ref) -> None:
    """The body for any number of tokens, four to a block."""
    _choose_for_four(config, inputs, lax.axis_index("block") * WARPS, choices, routing_weights)


def _choose_for_four(
    config: Config, inputs: Inputs, first_token: jax.Array, choices: Ref, routing_weights: Ref
) -> None:
    """Both outputs are `[top_k * tokens]`. A route that is dropped has the expert -1 and the weight 0."""
    store = functools.partial(scatter, layout=_layout(inputs), backend=config.backend)
    routes, experts, weights, live = select_top_k(config.router, inputs, first_token)
    if inputs.own:
        experts = inputs.own.among(experts)
    experts = jnp.where(live, experts, -1)
    store(choices, routes, experts)
    store(routing_weights, routes, jnp.where(experts >= 0, weights, 0))


def select_top_k(router: Router, inputs: Inputs, first_token: jax.Array) -> Selection:
    """Routes four tokens."""
    layout = _layout(inputs)
    tokens = pl.ds(first_token, WARPS)
    logits = _load(inputs.logits.at[tokens], layout)
    expert_axes = tuple(range(1, logits.ndim))
    live = along_rows(_load(inputs.live.at[tokens], layout.reduce(expert_axes)), logits) != 0
    bias, scale = jax.tree.map(
        lambda ref: lax.broadcast_in_dim(_load(ref, layout.reduce(0)), logits.shape, expert_axes),
        (inputs.selection_bias, inputs.expert_scale),
    )
    indices = functools.partial(plgpu.broadcasted_iota, jnp.int32, logits.shape, layout=layout)

    scores = _scores(router, logits)
    selection_scores = logits if bias is None and not router.groups else scores
    if bias is not None:
        selection_scores += bias
    keys = _sort_keys(selection_scores)
    experts = indices(logits.ndim - 1)
    if router.groups and logits.ndim == 3:
        experts += indices(1) * logits.shape[2]
        keys = jnp.where(_in_best_groups(router.groups, selection_scores, experts), keys, _LEAST_KEY - 1)
    choice = _rank(keys, experts, router.top_k)

    weights = jnp.where(choice >= 0, scores, 0)
    if router.renormalize:
        weights *= along_rows(1 / (_reduce(jnp.sum, weights) + 1e-20), weights)
    if scale is not None:
        weights *= scale
    routes = jnp.where(choice >= 0, choice * len(inputs.logits) + first_token + indices(0), -1)
    return Selection(routes, experts, weights * router.scale, live)


def _scores(router: Router, logits: jax.Array) -> jax.Array:
    if router.sigmoid:
        return 1 / (1 + jnp.exp(-logits))
    exponentials = jnp.exp(logits - along_rows(_reduce(jnp.max, logits), logits))
    return exponentials * along_rows(1 / _reduce(jnp.sum, exponentials), logits)


def _in_best_groups(groups: Groups, scores: jax.Array, experts: jax.Array) -> jax.Array:
    """A mask of the experts that group-limited routing leaves to choose from."""
    leads_its_group = _rank(_sort_keys(scores), experts, groups.score_top, axis=2) >= 0
    group_scores = jnp.where(leads_its_group, scores, 0).sum(axis=2)
    ranks = _rank(_sort_keys(group_scores), experts.max(axis=2), groups.keep)
    return lax.broadcast_in_dim(ranks, scores.shape, [0, 1]) >= 0


def _sort_keys(scores: jax.Array) -> jax.Array:
    """Integers in the order of these floats. A warp finds their maximum in one instruction, and NaN has a place."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.maximum(jnp.where(bits < 0, bits ^ _HIGHEST, bits), _LEAST_KEY)


def _rank(keys: jax.Array, indices: jax.Array, count: int, axis: int = 1) -> jax.Array:
    """The places of the `count` largest keys over the axes from `axis` on, else -1. The lower index wins a tie."""

    def is_largest(values: jax.Array) -> jax.Array:
        return values == lax.broadcast_in_dim(_reduce(jnp.max, values, axis), values.shape, range(axis))

    def mark_largest(place: jax.Array, keys: jax.Array) -> jax.Array:
        chosen = is_largest(jnp.where(is_largest(keys), -indices, _LOWEST))
        return jnp.where(chosen, _LOWEST + place, keys)

    marked = lax.fori_loop(0, count, mark_largest, keys)
    return jnp.where(marked < _LOWEST + count, marked - _LOWEST, -1)


def _reduce(reduction: Callable[..., jax.Array], values: jax.Array, axis: int = 1) -> jax.Array:
    """Over the axes from `axis` on. Mosaic takes one at a time."""
    while values.ndim > axis:
        values = reduction(values, axis=-1)
    return values


def tiles_kernel(config: Config, choices: Ref, outputs: TileOutputs, scratch: TileScratch) -> None:
    """Each warpgroup takes a run of 64 experts. An expert's tile is the number of experts in use before it."""
    first_expert = lax.axis_index("warpgroup") * MMA_ROWS
    tokens = len(outputs.targets) // len(outputs.groups)
    run = pl.ds(first_expert, MMA_ROWS)
    expert = first_expert + hopper.row_numbers()
    routes = jnp.full((MMA_ROWS, tokens), -1)
    for first in range(0, len(choices), tokens):
        chosen = hopper.load_in_every_row(choices.at[pl.ds(first, tokens)]) == along_rows(expert, routes)
        routes = jnp.where(chosen, first + iota(routes.shape, 1), routes)
    in_use = routes.max(axis=1) >= 0
    scratch.in_use[run] = in_use.astype(jnp.int32)
    plgpu.barrier_arrive(scratch.flagged)
    plgpu.barrier_wait(scratch.flagged)

    per_lane = hopper.per_lane()
    flags = _load(scratch.in_use, per_lane)
    is_before_run = plgpu.broadcasted_iota(jnp.int32, flags.shape, 0, layout=per_lane) < first_expert
    before_run = jnp.where(is_before_run, flags, 0).sum()
    within_run = hopper.sums_before(scratch.in_use.at[run])
    tile = jnp.where(in_use, before_run + within_run, -1)
    _store_tiles(config, outputs, tile, routes)
    scatter(outputs.groups, tile, expert, PER_ROW, config.backend)

    @pl.when(first_expert == 0)
    def _() -> None:
        outputs.touched[0] = flags.sum()


def _store_tiles(config: Config, outputs: TileOutputs, tile: jax.Array, routes: jax.Array) -> None:
    """`routes` is `[64, tokens]`, with -1 where a token does not choose the expert."""
    token = iota(routes.shape, 1)
    first_row = along_rows(tile * routes.shape[1], routes)  # Rows stay negative for an expert without a tile.
    if outputs.sources is None:
        scatter(outputs.targets, first_row + token, routes, FRAGMENT, config.backend)
        return
    is_routed = routes >= 0
    count = is_routed.astype(jnp.int32).sum(axis=1)
    routed_before = count_ones_before(is_routed, config.backend)
    row = first_row + jnp.where(is_routed, routed_before, along_rows(count, routes) + token - routed_before)
    scatter(outputs.counts, tile, count, PER_ROW, config.backend)
    scatter(outputs.targets, row, routes, FRAGMENT, config.backend)
    scatter(outputs.sources, row, jnp.where(is_routed, token, -1), FRAGMENT, config.backend)


def _layout(inputs: Inputs) -> Any:
    """Four tokens' logits, one token to a warp. Its lanes share the groups, and then each group's experts."""
    lanes: list[int] = []
    for size in inputs.logits.shape[1:]:
        lanes.append(math.gcd(size, LANES // math.prod(lanes)))
    warp_dim, *lane_dims = range(-len(lanes) - 2, -1)
    return hopper.tiled_layout([(WARPS, *lanes), (1,)], warp_dims=[warp_dim], lane_dims=lane_dims)


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)
