"""specjit's kernels on the benchmark's cases. Each call feeds the next, so that XLA can drop or merge none."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import DIM, EXPERTS, HEADS, HIDDEN, KV_HEADS, PAGE, TOP_K, Attention, Experts, Timer, best_of
from pallas_kernels.attention import Scores, paged_attention
from pallas_kernels.experts import Router, route, route_unsupported_reason, routed_experts
from pallas_kernels.hopper import Backend
from pallas_kernels.matmul import Activation, Matrices, mxfp4


def attention(case: Attention) -> Timer:
    how = {"scores": Scores(DIM**-0.5, case.window), "decode": case.queries == 1, "backend": Backend.HOPPER}

    def chain(queries: jax.Array, caches: list[jax.Array], *rest: jax.Array) -> jax.Array:
        for index in range(case.calls):
            keys, values = caches[index % case.copies :: case.copies]
            queries = paged_attention(queries, keys, values, *rest, **how)
        return queries

    rows = np.array([(row * case.queries, case.queries, case.context, row) for row in range(case.rows)], np.int32)
    caches = [_normal(case.pages, PAGE, KV_HEADS, DIM) for _ in range(2 * case.copies)]
    queries = _normal(case.rows * case.queries, HEADS, DIM)
    sinks = _normal(HEADS).astype(jnp.float32)
    return _timer(chain, case.calls, queries, caches, case.tables(), rows, sinks)


def experts(case: Experts) -> Timer:
    padded = math.ceil(case.tokens / 8) * 8
    activation = Activation("silu", gated=True, alpha=1.702, clamp=7.0, up_offset=1.0)
    router = Router(TOP_K)
    routing = Backend.XLA if route_unsupported_reason(router, padded, EXPERTS) else Backend.HOPPER

    def chain(inputs: jax.Array, layers: list[tuple[Matrices, Matrices]], logits: list, live: jax.Array) -> jax.Array:
        for index, layer_logits in enumerate(logits):
            routes = route(
                layer_logits,
                None,
                live,
                router=router,
                used=case.tokens,
                backend=routing,
                matmul_backend=Backend.HOPPER,
            )
            up, down = layers[index % case.copies]
            partials = routed_experts(inputs, routes, up, down, activation=activation, backend=Backend.HOPPER)
            inputs = partials.total().astype(inputs.dtype)
        return inputs

    logits = list(np.pad(case.logits(), ((0, 0), (0, padded - case.tokens), (0, 0))))
    live = np.arange(padded) < case.tokens
    return _timer(chain, case.calls, _normal(padded, HIDDEN), _expert_layers(case.copies), logits, live)


@functools.cache
def _expert_layers(count: int) -> list[tuple[Matrices, Matrices]]:
    random = np.random.default_rng(0)
    codes = random.integers(0, 256, (HIDDEN, HIDDEN // 2), np.uint8)
    square = jax.jit(mxfp4.pack)(codes, random.integers(119, 122, (HIDDEN, HIDDEN // 32), np.uint8))

    def matrices(squares: int) -> Matrices:
        weight = jnp.tile(square, (EXPERTS, squares, 1, 1))
        bias = _normal(EXPERTS, squares * HIDDEN).astype(jnp.float32)
        return Matrices(weight, bias)

    return [(matrices(2), matrices(1)) for _ in range(count)]


def _normal(*shape: int) -> jax.Array:
    """A million normal values, repeated."""
    return _repeat(np.random.default_rng(shape).standard_normal(2**20, np.float32).astype(jnp.bfloat16), shape)


@functools.partial(jax.jit, static_argnums=1)
def _repeat(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.resize(values, shape)


def _timer(chain: Callable[..., jax.Array], calls: int, first: jax.Array, *rest: Any) -> Timer:
    rest = jax.device_put(rest)
    compiled = jax.jit(chain, donate_argnums=0).lower(first, *rest).compile()
    state = first

    def launch() -> None:
        nonlocal state
        state = compiled(state, *rest)

    def wait() -> None:
        state.block_until_ready()

    return lambda: best_of(launch, wait) / calls
