"""A dense projection: a weight-streaming (skinny) GEMM for a few tokens, and XLA's for many."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.hopper import MMA_DTYPES, Backend
from pallas_kernels.matmul import hopper
from pallas_kernels.matmul.problem import ALIGNMENT, Activation, Matrices, activate, count_outputs
from pallas_kernels.matmul.tiling import Tiling, choose_dense_tiling
from pallas_kernels.partial_sums import PartialSums

MOST_STREAMED_TOKENS = 64


def unsupported_reason(weight: jax.ShapeDtypeStruct, tokens: int) -> str | None:
    """Why the Hopper kernel cannot stream this matrix, if it cannot."""
    if weight.dtype not in MMA_DTYPES:
        return f"the matmul kernel computes in bfloat16 or float16, not {weight.dtype}"
    if any(size % ALIGNMENT for size in weight.shape):
        return f"the matmul kernel needs sizes in multiples of {ALIGNMENT}, not {weight.shape}"
    if tokens > MOST_STREAMED_TOKENS:
        return f"cuBLAS is faster than the matmul kernel for more than {MOST_STREAMED_TOKENS} tokens"
    return None


@functools.partial(jax.jit, static_argnames=("activation", "dtype", "split", "backend", "tiling"))
def linear(
    inputs: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    activation: Activation | None = None,
    dtype: jnp.dtype,
    split: bool = False,
    backend: Backend,
    tiling: Tiling | None = None,
) -> PartialSums:
    """`activation(inputs @ weight.T + bias)` in `dtype`. With `split` it may come as float32 split-K partials."""
    tokens = len(inputs)
    if backend is Backend.XLA:
        return PartialSums(xla_linear(inputs, weight, bias, activation=activation, dtype=dtype)[None])
    inputs = jnp.pad(inputs, ((0, -tokens % 8), (0, 0)))[None]
    matrices = jax.tree.map(lambda array: array[None], Matrices(weight, bias))
    tiling = tiling or choose_dense_tiling(matrices, inputs.shape[1], split=split and not activation)
    outputs = count_outputs(len(weight), activation)
    out = jax.ShapeDtypeStruct((inputs.shape[1], outputs), dtype if tiling.splits == 1 else jnp.float32)
    partials = hopper.multiply(
        inputs, matrices, None, None, out=out, activation=activation, tiling=tiling, backend=backend
    )
    return PartialSums(partials[:, :tokens])


def xla_linear(
    inputs: jax.Array, weight: jax.Array, bias: jax.Array | None, *, activation: Activation | None, dtype: jnp.dtype
) -> jax.Array:
    # On the CPU this spelling is three times as fast as `inputs @ weight.T`. "highest" keeps float32 out of TF32.
    product = jnp.einsum("tk,nk->tn", inputs, weight, preferred_element_type=dtype, precision="highest")
    if bias is not None:
        product += bias.astype(dtype)
    if activation:
        product = activate(product.astype(jnp.float32), activation).astype(dtype)
    return product
