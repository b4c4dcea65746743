"""Dropless mixture of experts (MoE): top-k routing into tiles of one expert each, then two grouped GEMMs."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.experts import hopper, scoring
from pallas_kernels.experts.layout import OwnExperts, Routes, route_one_token, sort_into_tiles, split_into_rows
from pallas_kernels.experts.scoring import Groups, Router
from pallas_kernels.hopper import MMA_DTYPES, MMA_ROWS, Backend
from pallas_kernels.matmul import Activation, Matrices, grouped_matmul
from pallas_kernels.matmul.problem import gathered
from pallas_kernels.partial_sums import PartialSums

__all__ = [
    "Groups",
    "OwnExperts",
    "Router",
    "Routes",
    "route",
    "route_unsupported_reason",
    "routed_experts",
    "unsupported_reason",
]


def unsupported_reason(dtype: DTypeLike) -> str | None:
    """Why the Hopper kernel cannot run experts in this dtype, if it cannot."""
    if jnp.dtype(dtype) not in MMA_DTYPES:
        return f"the experts kernel computes in bfloat16 or float16, not {jnp.dtype(dtype)}"
    return None


def route_unsupported_reason(router: Router, tokens: int, experts: int) -> str | None:
    """Why the Hopper kernel cannot route these tokens, if it cannot."""
    if experts % 8 or experts > 512 or router.top_k > MMA_ROWS:
        return f"the routing kernel chooses up to {MMA_ROWS} of a multiple of 8 experts up to 512, not of {experts}"
    if tokens % 8:
        return f"the routing kernel takes a multiple of 8 tokens, not {tokens}"
    return None


@functools.partial(jax.jit, static_argnames=("router", "used", "backend", "matmul_backend"))
def route(
    logits: jax.Array,
    selection_bias: jax.Array | None,
    live: jax.Array,
    own: OwnExperts | None = None,
    expert_scale: jax.Array | None = None,
    *,
    router: Router,
    used: int,
    backend: Backend,
    matmul_backend: Backend,
) -> Routes:
    """Top-k routing of `[tokens, experts]` logits, in tiles that suit the experts' `matmul_backend`.

    Tokens that are not `live` get none, and at most the first `used` are. `expert_scale` has a last factor for each
    expert's routing weights.
    """
    tokens, experts = logits.shape
    width = _tile_width(used, used * router.top_k / experts, matmul_backend)
    if backend is not Backend.XLA:
        assert matmul_backend is not Backend.XLA, "XLA's experts may read tiles that are not used"
        operands = logits, selection_bias, live, own, expert_scale
        return hopper.route(*operands, router=router, used=used, width=width, backend=backend)
    choices, weights = scoring.choose(router, logits, selection_bias, live)
    if expert_scale is not None:
        weights *= expert_scale[choices]
    if own:
        return sort_into_tiles(own.among(choices), weights, own.count, width)
    if tokens == width == 1:
        return route_one_token(choices, weights)
    return sort_into_tiles(choices, weights, experts, width)


def _tile_width(tokens: int, mean_load: float, backend: Backend) -> int:
    """Each tile reads its expert's weights again, so tiles are wide enough that most experts need one.

    A large load varies less about its mean, in proportion, so the margin stops growing at 32.
    """
    for width in (1, 8, 16, 32, 64, 128) if backend is Backend.XLA else (8, 16, 32, 64, 96, 128):
        if width >= min(tokens, 2 * mean_load, mean_load + 32):
            return width
    # The kernel is slower at 160, which pays only while it spares most experts a second tile.
    return 160 if backend is not Backend.XLA and mean_load <= 140 else 128


@functools.partial(jax.jit, static_argnames=("activation", "dtype", "scale_input", "backend"))
def routed_experts(
    inputs: jax.Array,
    routes: Routes,
    up: Matrices,
    down: Matrices,
    *,
    activation: Activation,
    dtype: jnp.dtype | None = None,
    scale_input: bool = False,
    input_orders: tuple[jax.Array | None, jax.Array | None] = (None, None),
    backend: Backend,
) -> PartialSums:
    """The experts' MLPs on `[tokens, hidden]`, with the sum over a token's experts left to the next kernel.

    If gated, `up` has the gate's rows interleaved. The partials are in `dtype`, which defaults to that of the inputs.
    With `scale_input`, a routing weight multiplies the expert's input instead of its output. Either way, a route of
    weight 0 adds nothing. `input_orders` are `[experts, in]`, for `up` and `down`: the input that each column takes.
    """
    tokens, hidden = inputs.shape
    top_k = len(routes.weights)
    experts = len(up.weight)
    if backend is Backend.XLA and up.layout and routes.targets.shape[1] > 1 and tokens * top_k <= experts:
        routes = split_into_rows(routes, tokens, experts)  # Unpacking a matrix costs more than a few `matvec`s.
    tiles = len(routes.targets)
    inputs = jnp.pad(inputs, ((0, 0), (0, up.sizes[1] - hidden)))
    sources = routes.sources
    width = tokens if sources is None else sources.shape[1]
    if sources is None:
        inputs = inputs[None]
    elif scale_input or input_orders[0] is not None:  # A token then differs from one expert to the next.
        inputs, sources = gathered(inputs, sources), None
    weights = routes.weights
    if scale_input:
        inputs = _scale_rows(inputs, routes, tokens)
        weights = jnp.where(weights != 0, 1.0, weights)

    inputs = _reordered(inputs, input_orders[0], routes)
    inner = grouped_matmul(
        inputs, up, routes.tiles, None, sources=sources, rows=tiles * width, activation=activation, backend=backend
    )
    inner = _reordered(inner.reshape(tiles, width, -1), input_orders[1], routes)
    partials = grouped_matmul(
        inner, down, routes.tiles, routes.targets, rows=top_k * tokens, dtype=dtype, split=True, backend=backend
    )
    partials = partials.reshape(-1, tokens, partials.shape[-1])
    return PartialSums(partials[..., :hidden], weights)


def _reordered(inputs: jax.Array, orders: jax.Array | None, routes: Routes) -> jax.Array:
    """Put the columns of `[tiles or 1, width, in]` in the order of each tile's expert. Padding stays at the end."""
    if orders is None:
        return inputs
    order_of_tile = orders.at[routes.tiles.groups].get(mode="clip")
    gathered = jnp.take_along_axis(inputs, order_of_tile[:, None], axis=2, mode="promise_in_bounds")
    return jnp.pad(gathered, ((0, 0), (0, 0), (0, inputs.shape[2] - gathered.shape[2])))


def _scale_rows(inputs: jax.Array, routes: Routes, tokens: int) -> jax.Array:
    """Multiply each row of `[tiles or 1, width, hidden]` by its routing weight. Tiles then share no inputs."""
    weight_of_route = routes.weights[:, :tokens].ravel()
    # A row that serves no route may get any weight: its result is never stored.
    weight_of_row = weight_of_route.at[routes.targets[:, : inputs.shape[1]]].get(mode="clip")
    return (inputs * weight_of_row[..., None]).astype(inputs.dtype)
