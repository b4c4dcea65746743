"""The split-K reduction of flash decoding: partial results, weighted by their log-sum-exps in base 2."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.hopper import LANES, WARPS, Backend, Ref, along_rows

_FEW_SPLITS = 8


class Partials(NamedTuple):
    results: Ref
    """Float32 `[splits, rows, value_dim]`, for a multiple of four rows."""
    log_sum_exps: Ref
    """`[splits, rows]`."""


def declare_partials(splits: int, rows: int, value_dim: int) -> Partials:
    rows += -rows % WARPS
    return Partials(
        *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((splits, rows, value_dim), (splits, rows)))
    )


def combine(partials: Partials, out: jax.ShapeDtypeStruct, backend: Backend) -> jax.Array:
    """Launch `combine_kernel`. Rows of the result that have no partials are undefined."""
    splits, rows, value_dim = partials.results.shape
    # Many splits come with few rows, too few to fill the chip.
    width = math.gcd(value_dim, 4 * LANES if splits <= _FEW_SPLITS else 2 * LANES)
    run = hopper.launch(
        functools.partial(combine_kernel, width),
        "combine_splits",
        backend,
        blocks=rows // WARPS * (value_dim // width),
        warpgroups=1,
        release_early=True,  # The output projection can then read its weights while attention runs.
        out_type=jax.ShapeDtypeStruct((max(rows, out.shape[0]), value_dim), out.dtype),
    )
    return run(partials)[: out.shape[0]]


def combine_kernel(width: int, partials: Partials, result: Ref) -> None:
    """The body, for one warpgroup. Each of its warps takes `width` columns of one row."""
    splits, _, value_dim = partials.results.shape
    row_block, column_block = hopper.divide(lax.axis_index("block"), value_dim // width)
    rows = pl.ds(row_block * WARPS, WARPS)
    columns = pl.ds(column_block * width, width)
    layout = hopper.tiled_layout([(WARPS, width), (max(2, width // LANES),)], warp_dims=[-3], lane_dims=[-2])
    load = functools.partial(plgpu.load, optimized=False)
    results = [load(partials.results.at[split, rows, columns], layout=layout) for split in range(splits)]
    log_sum_exps = [load(partials.log_sum_exps.at[split, rows], layout=layout.reduce(1)) for split in range(splits)]

    largest = functools.reduce(jnp.maximum, log_sum_exps)
    weights = [jnp.exp2(log_sum_exp - largest) for log_sum_exp in log_sum_exps]
    total = functools.reduce(
        jnp.add, (each * along_rows(weight, each) for each, weight in zip(results, weights, strict=True))
    )
    combined = total / along_rows(functools.reduce(jnp.add, weights), total)
    _store(result.at[rows, columns], combined.astype(result.dtype))


def _store(ref: Ref, values: jax.Array) -> None:
    """From 0.12, JAX's plain store refuses parts of cache lines, which heads of 80 or 96 make."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
