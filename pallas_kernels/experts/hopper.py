"""Routes a few tokens in one block, for Hopper.

Every expert in use gets one tile, which holds all the tokens. Reading its weights hides that waste, and nothing needs
sorting or gathering.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.experts.layout import OwnExperts, Routes
from pallas_kernels.experts.scoring import Router
from pallas_kernels.fragments import load_rows, store_columns
from pallas_kernels.hopper import MMA_ROWS, PER_ROW, Backend, Ref, along_rows, iota
from pallas_kernels.matmul import Tiles


def route(
    logits: jax.Array,
    selection_bias: jax.Array | None,
    live: jax.Array,
    own: OwnExperts | None,
    *,
    router: Router,
    used: int,
    backend: Backend,
) -> Routes:
    if used == 1 and not own:
        return _route_one(logits, selection_bias, live, router, backend)
    tokens, experts = logits.shape
    padded = -(-experts // MMA_ROWS) * MMA_ROWS

    def kernel(
        logits: Ref, bias: Ref, live: Ref, own: Ref, groups: Ref, count: Ref, targets: Ref, shares: Ref, smem: Ref
    ) -> None:
        token = hopper.row_numbers()
        source = jnp.minimum(token, used - 1)
        is_live = jnp.where(token < used, load_rows(live, source, backend), 0)
        routes = jnp.full((MMA_ROWS, experts), -1)
        for choice, (best, share) in enumerate(_choose(router, load_rows(logits, source, backend), bias)):
            best = jnp.where(is_live != 0, own.among(best) if own else best, -1)
            taken = iota(routes.shape, 1) == along_rows(best, routes)
            routes = jnp.where(taken, choice * tokens + iota(routes.shape, 0), routes)
            shares[choice] = jnp.where(best >= 0, share, 0)

        # An expert's tile is the number of experts in use before it. Shared memory turns the row into a column.
        in_use = (routes.max(axis=0) >= 0).astype(jnp.int32)
        smem[:experts] = in_use
        square = padded, experts
        flags = lax.broadcast_in_dim(plgpu.load(smem, layout=PER_ROW, optimized=False), square, [0])
        up_to = jnp.where(iota(square, 0) <= iota(square, 1), flags, 0).sum(axis=0)
        store_columns(targets, jnp.where(in_use != 0, up_to - 1, -1), 0, routes, backend)
        groups[...] = (lax.broadcast_in_dim(up_to, square, [1]) <= iota(square, 0)).astype(jnp.int32).sum(axis=1)
        count[...] = lax.broadcast_in_dim(in_use, (MMA_ROWS, experts), [1]).sum(axis=1)

    shapes = (padded,), (MMA_ROWS,), (min(own.count if own else experts, used * router.top_k), MMA_ROWS)
    out_type = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    out_type.append(jax.ShapeDtypeStruct((router.top_k, MMA_ROWS), jnp.float32))
    scratch = [plgpu.SMEM((padded,), jnp.int32)]
    run = hopper.launch(kernel, "route", backend, blocks=1, warpgroups=1, out_type=out_type, scratch_types=scratch)
    groups, count, targets, shares = run(logits, selection_bias, live.astype(jnp.int32), own)
    return Routes(Tiles(groups, None, count), targets, None, shares, count)


def _route_one(
    logits: jax.Array, selection_bias: jax.Array | None, live: jax.Array, router: Router, backend: Backend
) -> Routes:
    """One token's experts all differ, so each choice is a tile."""

    def kernel(logits: Ref, bias: Ref, live: Ref, groups: Ref, count: Ref, shares: Ref) -> None:
        chosen = row = hopper.row_numbers()
        for choice, (best, share) in enumerate(_choose(router, hopper.load_in_every_row(logits.at[0]), bias)):
            chosen = jnp.where(row == choice, jnp.minimum(best, logits.shape[1] - 1), chosen)
            shares[choice] = jnp.where(row < live[0], share, 0)
        groups[...], count[0] = chosen, live[0] * router.top_k

    out_type = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in (MMA_ROWS, 1)]
    out_type.append(jax.ShapeDtypeStruct((router.top_k, MMA_ROWS), jnp.float32))
    run = hopper.launch(kernel, "route", backend, blocks=1, warpgroups=1, out_type=out_type)
    groups, count, shares = run(logits, selection_bias, live.astype(jnp.int32))
    targets = np.full((router.top_k, MMA_ROWS), -1, np.int32)
    targets[:, 0] = np.arange(router.top_k) * len(logits)
    return Routes(Tiles(groups, None, None), jnp.asarray(targets), None, shares, count)


def _choose(router: Router, logits: jax.Array, bias: Ref | None) -> list[tuple[jax.Array, jax.Array]]:
    """Each row's experts, best first, with their weights. A row of NaN chooses one past the last."""
    (merit, scores), expert, choices = _score(router, logits, bias), iota(logits.shape, 1), []
    for _ in range(router.top_k):
        best = jnp.where(merit == along_rows(merit.max(axis=1), merit), expert, logits.shape[1]).min(axis=1)
        taken = expert == along_rows(best, merit)
        choices.append((best, jnp.where(taken, scores, 0).sum(axis=1)))
        merit = jnp.where(taken, -jnp.inf, merit)
    factor = router.scale / (sum(score for _, score in choices) + 1e-20) if router.renormalize else router.scale
    return [(best, score * factor) for best, score in choices]


def _score(router: Router, logits: jax.Array, bias: Ref | None) -> tuple[jax.Array, jax.Array]:
    """What the choice goes by, and what the weights are made from."""
    if router.sigmoid:
        scores = 1 / (1 + jnp.exp(-logits))
    else:
        scores = jnp.exp(logits - along_rows(logits.max(axis=1), logits))
        scores *= along_rows(1 / scores.sum(axis=1), scores)
    return logits if bias is None else scores + hopper.load_in_every_row(bias), scores
