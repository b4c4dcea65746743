"""Seeded weights, made on the device. A value depends on its parameter's path and index alone, not on any option."""

import functools
import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.devices import EVERYWHERE, Devices, Position
from compiler.ir.weights import Init, Parameter, Weight
from compiler.parallel import map_in_threads
from compiler.spec.rules import MXFP4_BLOCK
from compiler.spec.tree import Spec
from compiler.weights.recipes import Stored, anonymous, assemble, spec_of

_FP4_RMS = 2.926  # Of codes drawn evenly.


class _Draw(NamedTuple):
    seed: np.uint32
    mean: float
    deviation: float


def random_weights(weights: dict[str, Weight], spec: Spec, dtype: jnp.dtype, devices: Devices) -> dict[str, jax.Array]:
    def make(weight: Weight) -> jax.Array:
        draws = [each.path and _draw(each.path, each.init, len(spec.layers)) for each in weight.sources]
        starts = devices.distribute(weight.axes, functools.partial(_starts, weight))
        with jax.default_device(devices.first):
            return _make(anonymous(weight), dtype, devices, draws, starts)

    # Compiling takes nearly all the time, so one array of each recipe is made first, side by side.
    pioneers = {anonymous(weight): weight for weight in weights.values()}.values()
    threads = 1 if devices.spans_processes else len(pioneers)
    made = dict(zip(pioneers, map_in_threads(make, pioneers, threads), strict=True))
    return {name: made[weight] if weight in made else make(weight) for name, weight in weights.items()}


def _draw(path: str, init: Init, layers: int) -> _Draw:
    """Each layer adds little to the residual stream, so tokens stay distinct and spread over the experts."""
    damping = (2 * layers) ** -0.5 if init.damped else 1.0
    return _Draw(np.uint32(zlib.crc32(path.encode())), init.mean, damping * init.deviation)


def _starts(weight: Weight, position: Position) -> np.ndarray:
    return np.array([source.starts(position) for source in weight.sources], np.uint32)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), keep_unused=True)  # Only `starts` says which devices run it.
def _make(
    weight: Weight, dtype: jnp.dtype, devices: Devices, draws: list[_Draw | None], starts: jax.Array
) -> jax.Array:
    def make_own(draws: list[_Draw | None], starts: jax.Array) -> jax.Array:
        sample = _mxfp4 if weight.format == "mxfp4" else _uniform
        parts = zip(draws, weight.sources, starts, strict=True)
        return assemble(weight, dtype, [draw and sample(draw, source, start) for draw, source, start in parts])

    return devices.on_each(make_own, (EVERYWHERE, spec_of(weight)), spec_of(weight))(draws, starts)


def _uniform(draw: _Draw, source: Parameter, starts: jax.Array) -> Stored:
    """Rounded to bfloat16, as in a checkpoint, so that every dtype computes with the same weights."""
    indices, inside = _indices(source, starts)
    unit = (_bits(draw.seed, indices) >> 8).astype(jnp.float32) * 2.0**-23 - 1
    values = draw.mean + math.sqrt(3) * draw.deviation * unit
    return jnp.where(inside, lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7), 0)


def _mxfp4(draw: _Draw, source: Parameter, starts: jax.Array) -> Stored:
    groups, inside = _indices(source, starts, per_column=MXFP4_BLOCK)
    lower = jnp.floor(jnp.log2(draw.deviation / _FP4_RMS)).astype(jnp.int32) + 127
    scales = lower + (_bits(~draw.seed, groups) & 1).astype(jnp.int32)
    codes = _bits(draw.seed, [*(index[..., None] for index in groups), lax.iota(jnp.uint32, MXFP4_BLOCK // 2)])
    return jnp.where(inside[..., None], codes, 0).astype(jnp.uint8), scales.astype(jnp.uint8)


def _indices(source: Parameter, starts: jax.Array, per_column: int = 1) -> tuple[list[jax.Array], jax.Array]:
    """Where each element of this device's part lies in the parameter, and whether that is inside it."""
    units = np.array([1] * (len(starts) - 1) + [per_column], np.uint32)
    shape, whole = (source.shape // units).tolist(), (source.whole_shape // units).tolist()
    indices, inside = [lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape))], jnp.bool_(True)
    for axis in (cut.dimension for cut in source.shards):
        indices[axis] += starts[axis] // units[axis]
        inside &= indices[axis] < whole[axis]
    return indices, inside


def _bits(seed: np.uint32, indices: list[jax.Array]) -> jax.Array:
    """A hash of each element's index. Unlike `jax.random` it fuses with the repacking, and compiles at once."""
    bits = jnp.asarray(seed)
    for index in indices:
        bits = (bits + index) * np.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits ^= bits >> 13
    return bits
