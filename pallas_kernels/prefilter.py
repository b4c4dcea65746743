"""An exact pre-filter of the LM head: it finds the largest logit from half of the head's bytes.

An int8 copy of the head gives every logit to within a known bound. Only the blocks of rows whose logits could still be
the largest are then computed from the head itself.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.hopper import Backend, largest_divisor
from pallas_kernels.matmul import Matrices, Tiles, grouped_matmul
from pallas_kernels.matmul.linear import linear
from pallas_kernels.matmul.mxfp4 import BLOCK
from pallas_kernels.matmul.packed import Quantised, pack
from pallas_kernels.packing import Packing

_INT8 = Packing("int8")
_LARGEST_CODE = 127
_BLOCKS_AT_ONCE = 64
_ROUNDING_PER_TERM = 2.0**-22
"""Of a sum of products, relative to the sum of their sizes. Both matmuls truncate their float32 sums."""
_LEAST_NORM = 1e-16
"""It covers values whose squares underflow."""
_ROUNDING_AFTER = 2.0**-18
"""Relative. An approximation such as that of tanh can fall by this much where the true function rises."""

type Rising = tuple[Callable[[jax.Array], jax.Array], ...]
"""Functions that never fall, such as a soft cap, to be applied in turn."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prefilter:
    words: jax.Array
    """The head in int8, as `pack` makes it."""
    errors: jax.Array
    """`[vocab / 64, 64]`: how far each of its logits can be off, for an input of length 1."""
    after: Rising = field(metadata={"static": True})
    """What the logits go through before the largest is taken. It can make them tie."""


def make_prefilter(head: jax.Array, after: Rising = ()) -> Prefilter:
    """For a matrix `[vocab, hidden]` whose sizes are multiples of 64. In parts, so that it needs little scratch."""
    part = BLOCK * largest_divisor(len(head) // BLOCK, _BLOCKS_AT_ONCE)
    starts = jnp.arange(0, len(head), part)
    words, errors = lax.map(lambda start: _quantise(lax.dynamic_slice_in_dim(head, start, part)), starts)
    return Prefilter(lax.collapse(words, 0, 2), lax.collapse(errors, 0, 2), after)


def _quantise(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows = rows.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(rows).max(axis=1, keepdims=True) / _LARGEST_CODE, jnp.finfo(jnp.float32).tiny)
    scaled = rows / scales
    codes = jnp.round(scaled)
    # By the Cauchy-Schwarz inequality, an error in a row changes its logit by at most the error's length.
    errors = jnp.linalg.norm(scaled - codes, axis=1)
    rounding = _ROUNDING_PER_TERM * rows.shape[1] * (jnp.linalg.norm(codes, axis=1) + errors)
    words = pack(_INT8, Quantised(lax.bitcast_convert_type(codes.astype(jnp.int8), jnp.uint8), scales))
    return words, ((errors + rounding) * scales[:, 0]).reshape(-1, BLOCK)


@functools.partial(jax.jit, static_argnames="backend")
def prefiltered_logits(
    inputs: jax.Array, head: jax.Array, prefilter: Prefilter, live: jax.Array, *, backend: Backend
) -> jax.Array:
    """`inputs @ head.T` in float32, exact where it could be a `live` token's largest, and smaller everywhere else."""
    tokens, hidden = inputs.shape
    estimates = linear(inputs, prefilter.words, packing=_INT8, dtype=jnp.float32, backend=backend).total()
    estimates = estimates.reshape(tokens, -1, BLOCK)
    wanted = _candidate_blocks(inputs, estimates, prefilter, live)

    blocks = len(wanted)
    tile_of_block = jnp.cumsum(wanted) - 1
    numbers = jnp.arange(blocks, dtype=jnp.int32)
    groups = jnp.zeros_like(numbers).at[jnp.where(wanted, tile_of_block, blocks)].set(numbers, mode="drop")
    tiles = Tiles(groups, counts=None, used=tile_of_block[-1:] + 1)
    tile = jnp.pad(inputs, ((0, -tokens % 8), (0, 0)))
    matrices = Matrices(head.reshape(blocks, BLOCK, hidden))
    exact = grouped_matmul(
        tile[None], matrices, tiles, None, rows=blocks * len(tile), dtype=jnp.float32, backend=backend
    )
    exact = exact.reshape(blocks, len(tile), BLOCK)[jnp.maximum(tile_of_block, 0), :tokens].swapaxes(0, 1)
    return jnp.where(wanted[:, None], exact, estimates).reshape(tokens, -1)


def _candidate_blocks(inputs: jax.Array, estimates: jax.Array, prefilter: Prefilter, live: jax.Array) -> jax.Array:
    """A mask of the blocks that may hold a live token's largest logit. A NaN rules nothing out."""
    lengths = jnp.linalg.norm(inputs.astype(jnp.float32), axis=1) + _LEAST_NORM
    bounds = lengths[:, None, None] * prefilter.errors
    least_best = (estimates - bounds).max(axis=(1, 2))
    most_of_block = (estimates + bounds).max(axis=2)
    for function in prefilter.after:
        most_of_block = function(most_of_block)
        least_best = function(least_best)
        least_best -= _ROUNDING_AFTER * jnp.abs(least_best)
    ruled_out = most_of_block < least_best[:, None]
    return (live[:, None] & ~ruled_out).any(axis=0)
