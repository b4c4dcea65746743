"""Seeded weights, made on the device. A value depends on its parameter's path and index alone, not on any option."""

import functools
import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.graph.ir import Weight
from compiler.spec.ops import Embedding, LmHead
from compiler.spec.tree import Spec, uses_in
from compiler.weights.recipes import Parameter, anonymous, assemble

_FP4_RMS = 2.926  # Of codes drawn evenly.


class _Draw(NamedTuple):
    seed: np.uint32
    mean: float
    deviation: float


def random_weights(weights: dict[str, Weight], spec: Spec, dtype: jnp.dtype) -> dict[str, jax.Array]:
    made = {}
    for name, weight in weights.items():
        draws = [source.path and _draw(source.path, source.shape, weight.offset, spec) for source in weight.sources]
        made[name] = _make(anonymous(weight), dtype, draws)
    return made


def _draw(path: str, shape: tuple[int, ...], offset: float, spec: Spec) -> _Draw:
    """Each layer adds little to the residual stream, so tokens stay distinct and spread over the experts."""
    seed = np.uint32(zlib.crc32(path.encode()))
    if path.endswith("bias"):
        return _Draw(seed, 0.0, 0.02)
    if len(shape) == 1:
        return _Draw(seed, 1.0 - offset, 0.1)
    if any(path == f"{use.path}.weight" for use in uses_in(spec.input) if isinstance(use.op, Embedding)):
        # A tied head scores a token against its own embedding, which at full size would always win.
        tied = any(isinstance(use.op, LmHead) and use.op.tied for use in uses_in(spec.output))
        return _Draw(seed, 0.0, spec.hidden**-0.5 if tied else 1.0)
    damping = (2 * len(spec.layers)) ** -0.5 if path.endswith((".out.weight", ".down.weight")) else 1.0
    return _Draw(seed, 0.0, damping * shape[-1] ** -0.5)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _make(weight: Weight, dtype: jnp.dtype, draws: list[_Draw | None]) -> jax.Array:
    sample = _mxfp4 if weight.storage == "mxfp4" else _uniform
    parameters = [draw and sample(draw, source.shape) for source, draw in zip(weight.sources, draws, strict=True)]
    return assemble(weight, dtype, parameters)


def _uniform(draw: _Draw, shape: tuple[int, ...]) -> Parameter:
    """Rounded to bfloat16, as in a checkpoint, so that every dtype computes with the same weights."""
    unit = (_bits(draw.seed, shape) >> 8).astype(jnp.float32) * 2.0**-23 - 1
    return lax.reduce_precision(draw.mean + math.sqrt(3) * draw.deviation * unit, exponent_bits=8, mantissa_bits=7)


def _mxfp4(draw: _Draw, shape: tuple[int, ...]) -> Parameter:
    groups = (*shape[:-1], shape[-1] // 32)
    lower = jnp.floor(jnp.log2(draw.deviation / _FP4_RMS)).astype(jnp.int32) + 127
    scales = lower + (_bits(~draw.seed, groups) & 1).astype(jnp.int32)
    return _bits(draw.seed, (*groups, 16)).astype(jnp.uint8), scales.astype(jnp.uint8)


def _bits(seed: np.uint32, shape: tuple[int, ...]) -> jax.Array:
    """A hash of each element's index. Unlike `jax.random` it fuses with the repacking, and compiles at once."""
    bits = jnp.asarray(seed)
    for axis in range(len(shape)):
        bits = (bits + lax.broadcasted_iota(jnp.uint32, shape, axis)) * np.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits ^= bits >> 13
    return bits
