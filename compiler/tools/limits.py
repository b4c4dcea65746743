"""How fast a device can read memory and multiply matrices."""

import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from compiler.devices import default_device
from compiler.engine.programs import GPU_COMPILER_OPTIONS
from compiler.ir.cost import Limits

_REPEATS = 8


@functools.cache
def measure_limits(dtype: jnp.dtype) -> Limits:
    on_gpu = default_device().platform == "gpu"
    side, options = (8192, GPU_COMPILER_OPTIONS) if on_gpu else (1024, None)
    length = 2**28 if on_gpu else 2**26  # A gigabyte on a GPU: far more than any cache holds.
    stream = jax.jit(lambda: jnp.sin(lax.iota(jnp.float32, length)))()
    square = jax.jit(lambda flat: flat[: side * side].reshape(side, side).astype(dtype))(stream)

    def multiply(x: jax.Array) -> jax.Array:
        return jnp.einsum("mk,nk->mn", x, x, precision="highest")

    read, multiplied = (
        _seconds(jax.jit(f, compiler_options=options), x) for f, x in ((jnp.sum, stream), (multiply, square))
    )
    return Limits(stream.nbytes / read, 2 * side**3 / multiplied)


def _seconds(function: Callable[[jax.Array], jax.Array], operand: jax.Array) -> float:
    rounds = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(_REPEATS):
            result = function(operand)
        result.block_until_ready()
        rounds.append((time.perf_counter() - began) / _REPEATS)
    return min(rounds)
