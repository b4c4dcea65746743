"""A dense projection: a weight-streaming (skinny) GEMM for a few tokens, and for many XLA's, unless it is packed."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.hopper import MMA_DTYPES, Backend
from pallas_kernels.matmul import hopper, packed
from pallas_kernels.matmul.dense import dense_product
from pallas_kernels.matmul.matvec import matvec
from pallas_kernels.matmul.problem import ALIGNMENT, Activation, Matrices, activate, count_outputs, pad_columns
from pallas_kernels.matmul.tiling import Tiling, choose_dense_tiling, count_dense_tiles
from pallas_kernels.packing import Packing
from pallas_kernels.partial_sums import PartialSums

MOST_STREAMED_TOKENS = 64
_MOST_UNPACKED_VALUES = 2**26
"""XLA expands a larger matrix in parts."""


def unsupported_reason(weight: jax.ShapeDtypeStruct, tokens: int, packing: Packing | None = None) -> str | None:
    """Why the Hopper kernel cannot stream this matrix, if it cannot. A packed one has the dtype of the tokens."""
    if weight.dtype not in MMA_DTYPES:
        return f"the matmul kernel computes in bfloat16 or float16, not {weight.dtype}"
    if packing:
        return None
    if any(size % ALIGNMENT for size in weight.shape):
        return f"the matmul kernel needs sizes in multiples of {ALIGNMENT}, not {weight.shape}"
    if tokens > MOST_STREAMED_TOKENS:
        return f"cuBLAS is faster than the matmul kernel for more than {MOST_STREAMED_TOKENS} tokens"
    return None


@functools.partial(jax.jit, static_argnames=("packing", "outputs", "activation", "dtype", "split", "backend", "tiling"))
def linear(
    inputs: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    packing: Packing | None = None,
    outputs: int | None = None,
    activation: Activation | None = None,
    dtype: jnp.dtype,
    split: bool = False,
    backend: Backend,
    tiling: Tiling | None = None,
) -> PartialSums:
    """`activation(inputs @ weight.T + bias)` in `dtype`. With `split` it may come as float32 split-K partials.

    With a `packing`, the weight is from `packed.pack`, and `outputs` says how many of its rows are not padding.
    """
    tokens = len(inputs)
    if backend is Backend.XLA:
        product = (
            _unpacked_product(inputs, weight, packing, dtype)[:, :outputs]
            if packing
            else dense_product(inputs, weight, dtype)
        )
        return PartialSums(_epilogue(product, bias, activation)[None])
    matrices = jax.tree.map(lambda array: array[None], Matrices(weight, bias, packing))
    padded_outputs, padded_inputs = matrices.sizes
    tiles = count_dense_tiles(tokens, padded_outputs)
    rows = tokens + -tokens % (8 * tiles)
    inputs = jnp.pad(inputs, ((0, rows - tokens), (0, 0)))
    if packing:
        inputs = pad_columns(inputs, padded_inputs).astype(jnp.bfloat16)
        matrices = matrices._replace(bias=None if bias is None else pad_columns(bias, padded_outputs)[None])
    inputs = inputs.reshape(tiles, -1, padded_inputs)
    tiling = tiling or choose_dense_tiling(matrices, inputs.shape[1], tiles=tiles, split=split and not activation)
    shape = rows, count_outputs(padded_outputs, activation)
    out = jax.ShapeDtypeStruct(shape, dtype if tiling.splits == 1 else jnp.float32)
    partials = hopper.multiply(
        inputs, matrices, None, None, out=out, activation=activation, tiling=tiling, backend=backend
    )
    return PartialSums(partials[:, :tokens, : count_outputs(outputs or padded_outputs, activation)])


def xla_linear(
    inputs: jax.Array, weight: jax.Array, bias: jax.Array | None, *, activation: Activation | None, dtype: jnp.dtype
) -> jax.Array:
    return _epilogue(dense_product(inputs, weight, dtype), bias, activation)


def _unpacked_product(inputs: jax.Array, weight: jax.Array, packing: Packing, dtype: jnp.dtype) -> jax.Array:
    """For several tokens, the weights are rounded to the inputs' dtype, as those of a wide checkpoint are."""
    layout = packed.Layout(packing)
    outputs, size = layout.sizes(weight.shape)
    inputs = pad_columns(inputs, size)
    if len(inputs) == 1:
        return matvec(layout, weight, inputs[0]).astype(dtype)[None]

    def product_with(rows: jax.Array) -> jax.Array:
        return dense_product(inputs, packed.unpack(packing, rows).astype(inputs.dtype), dtype)

    parts = -(-outputs * size // _MOST_UNPACKED_VALUES)
    if parts == 1:
        return product_with(weight)
    blocks = -(-len(weight) // parts)

    def one_part(part: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(part * blocks, len(weight) - blocks)  # The last may overlap the one before it.
        product = product_with(lax.dynamic_slice_in_dim(weight, start, blocks))
        return lax.dynamic_update_slice_in_dim(result, product, start * ALIGNMENT, axis=1)

    return lax.fori_loop(0, parts, one_part, jnp.zeros((len(inputs), outputs), dtype))


def _epilogue(product: jax.Array, bias: jax.Array | None, activation: Activation | None) -> jax.Array:
    if bias is not None:
        product += bias.astype(product.dtype)
    if activation:
        product = activate(product.astype(jnp.float32), activation).astype(product.dtype)
    return product
