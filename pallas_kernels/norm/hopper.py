"""Residual sum, norm and a narrow projection, for Hopper. A block takes one token, in runs of adjacent features."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import Backend, Ref
from pallas_kernels.norm.reference import Norm
from pallas_kernels.partial_sums import PartialSums

THREADS = 128

type _Runs = list[jax.Array]


def add_normalize(
    residual: jax.Array,
    terms: PartialSums,
    weight: jax.Array,
    bias: jax.Array | None,
    projection: tuple[jax.Array, jax.Array | None] | None,
    *,
    norm: Norm,
    dtype: jnp.dtype,
    used: int,
    backend: Backend,
) -> tuple[jax.Array, ...]:
    """With a projection, several blocks repeat a token's norm, and each takes a few of the outputs."""
    outputs = len(projection[0]) if projection else 1
    most = max(1, 2 * hopper.MULTIPROCESSORS // used)
    sharers = max(count for count in range(1, most + 1) if outputs % count == 0)
    per_thread = max(count for count in (1, 2, 4, 8) if norm.size % count == 0 and count * THREADS <= norm.size)
    run = per_thread * THREADS
    layout = plgpu.Layout.WG_STRIDED((run,), vec_size=per_thread)
    # The last run ends with the token, and so may repeat part of the one before.
    spans = [pl.ds(min(start, norm.size - run), run) for start in range(0, norm.size, run)]

    def load(vector: Ref) -> _Runs:
        return [plgpu.load(vector.at[span], layout=layout, optimized=False).astype(jnp.float32) for span in spans]

    def add_up(runs: _Runs) -> jax.Array:
        fresh = plgpu.broadcasted_iota(jnp.int32, (run,), 0, layout=layout) >= -norm.size % run
        return functools.reduce(jnp.add, runs[:-1], jnp.where(fresh, runs[-1], 0)).sum()

    def kernel(gmem: dict[str, Ref], total_out: Ref, normed_out: Ref, *projected: Ref) -> None:
        token, sharer = hopper.divide(lax.axis_index("block"), sharers)
        # Every load comes first, so that they all wait for memory together.
        own = [sharer * (outputs // sharers) + index for index in range(outputs // sharers)] if projection else []
        directions = [load(gmem["projection"].at[output]) for output in own]
        offsets = [0.0 if gmem["offsets"] is None else gmem["offsets"][output] for output in own]
        gain, shift = load(gmem["weight"]), bias is not None and load(gmem["bias"])
        total = load(gmem["residual"].at[token])
        for index in range(len(terms.values)):
            share = None if terms.weights is None else gmem["shares"][index % len(terms.weights), token]
            total = _each(functools.partial(_add_term, share), total, load(gmem["terms"].at[index, token]))

        mean = add_up(total) / norm.size if norm.centered else 0.0
        centered = [part - mean for part in total]
        factor = lax.rsqrt(add_up(_each(jnp.square, centered)) / norm.size + norm.eps)
        normed = _each(lambda part, gain: part * factor * gain, centered, gain)
        normed = [part.astype(dtype) for part in (_each(jnp.add, normed, shift) if shift else normed)]

        @pl.when(sharer == 0)
        def _() -> None:
            for span, *parts in zip(spans, total, normed, strict=True):
                total_out[token, span], normed_out[token, span] = parts

        for output, direction, offset in zip(own, directions, offsets, strict=True):
            projected[0][token, output] = add_up(_each(jnp.multiply, normed, direction)) + offset

    matrix, offsets = projection or (None, None)
    out_type = [jax.ShapeDtypeStruct(residual.shape, each) for each in (jnp.float32, dtype)]
    out_type += [jax.ShapeDtypeStruct((len(residual), outputs), jnp.float32)] if projection else []
    name = "add_norm_project" if projection else "add_norm"
    launch = hopper.launch(kernel, name, backend, blocks=used * sharers, warpgroups=1, out_type=out_type)
    vectors = {"residual": residual, "terms": terms.values, "weight": weight, "bias": bias, "projection": matrix}
    return tuple(launch(vectors | {"shares": terms.weights, "offsets": offsets}))


def _each(function: Callable[..., jax.Array], *vectors: _Runs) -> _Runs:
    return list(map(function, *vectors))


def _add_term(share: jax.Array | None, total: jax.Array, term: jax.Array) -> jax.Array:
    return total + term if share is None else jnp.where(jnp.full_like(term, share) != 0, total + term * share, total)
