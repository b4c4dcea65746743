"""Grouped GEMM: each tile of rows times one of a stack of dense or packed matrices, with a fused epilogue."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.hopper import Backend
from pallas_kernels.matmul import gather, hopper, reference
from pallas_kernels.matmul.problem import Activation, Matrices, Tiles, count_outputs, count_tiles, gathered, pad_columns
from pallas_kernels.matmul.tiling import Tiling, choose_tiling

__all__ = ["Activation", "Matrices", "Tiles", "grouped_matmul"]


@functools.partial(jax.jit, static_argnames=("rows", "activation", "dtype", "split", "backend", "tiling"))
def grouped_matmul(
    inputs: jax.Array,
    matrices: Matrices,
    tiles: Tiles,
    targets: jax.Array | None,
    *,
    sources: jax.Array | None = None,
    rows: int,
    activation: Activation | None = None,
    dtype: jnp.dtype | None = None,
    split: bool = False,
    backend: Backend,
    tiling: Tiling | None = None,
) -> jax.Array:
    """Grouped GEMM, as `[1, rows, out]`.

    `result[targets[tile, i]] = activation(matrix[groups[tile]] @ inputs[tile, i] + bias)`

    `inputs` is `[tiles, width, in]`, or `[1, width, in]` if all tiles have the same rows. With `sources`,
    `[tiles, width]`, it is `[tokens, in]`, and they say which token is in each row. Negative targets are skipped, and
    a row of the result is undefined if no target names it or its source is negative. Without targets, rows keep their
    order. With `split`, the result may instead come as several split-K partials along the first axis.
    """
    outputs = count_outputs(matrices.sizes[0], activation)
    out = jax.ShapeDtypeStruct((rows, outputs), inputs.dtype if dtype is None else dtype)
    inputs = pad_columns(inputs, matrices.sizes[1])
    if sources is not None and (backend is Backend.XLA or sources.shape[1] < gather.ROWS_AT_ONCE):
        inputs, sources = gathered(inputs, sources), None
    if backend is Backend.XLA:
        return reference.multiply(inputs, matrices, tiles, targets, out=out, activation=activation)
    if matrices.layout:
        inputs = inputs.astype(jnp.bfloat16)  # Expanded codes lie far outside float16's range.
    tiled = inputs if sources is None else sources
    tiling = tiling or choose_tiling(matrices, tiled.shape[1], tiles=count_tiles(tiled, targets, rows), split=split)
    return hopper.multiply(
        inputs,
        matrices,
        tiles,
        targets,
        sources=sources,
        out=out,
        activation=activation,
        tiling=tiling,
        backend=backend,
    )
