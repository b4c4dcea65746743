"""Fused dequantisation and matrix-vector product (GEMV) in plain JAX, which XLA makes into one reduction on a GPU.

The words keep their stored shape until they are summed, and everything else is arranged to meet them: XLA moves a
reshape or a transpose of the words past their decoding, and then stores the decoded values.

A row block's words have the axes (slab, block, quad, lane, part, half, word). A quad of threads holds two rows, its
halves, and a part is 32 columns.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.matmul import int4, mxfp4
from pallas_kernels.matmul.packed import LINE, Layout, read_fields
from pallas_kernels.packing import MXFP4


def matvec(layout: Layout, packed: jax.Array, vector: jax.Array) -> jax.Array:
    """`unpack(layout.packing, packed) @ vector`, in float32."""
    slabs = packed[:, layout.header :].reshape(len(packed), -1, layout.lines, LINE)
    product = _sum_rows(layout, _word_products(layout, slabs, vector))
    if layout.header:
        product *= lax.bitcast_convert_type(packed[:, : layout.header], jnp.float32).ravel()
    return product


def _word_products(layout: Layout, slabs: jax.Array, vector: jax.Array) -> jax.Array:
    """The dot product of each word with its columns. Its codes are unrolled, so that every shift is a constant."""
    words = slabs[:, :, : layout.scale_lines.start]
    codes, factor = mxfp4.decode_each(words) if layout.packing == MXFP4 else layout.codec.decode_each(words)
    axes = (*words.shape[:2], layout.blocks, 32, 4, 2, 2, 8 // len(codes))
    groups = max(1, layout.groups // 2)  # In a word.

    def for_each_word(array: jax.Array) -> jax.Array:
        array = jnp.broadcast_to(array, axes)
        if layout.packing.bits == 8:  # A thread has a run of 16 bytes for each part.
            array = jnp.moveaxis(array, 5, 3)
        return array.reshape(words.shape)

    def of_group(fields: jax.Array, group: int) -> jax.Array:
        return for_each_word(fields.reshape(*words.shape[:2], 1, 32, 1, -1, groups, 2, 1)[..., group, :, :])

    columns = _columns_by_code(layout, vector.astype(jnp.float32) * factor)
    products = []
    for group in range(groups):
        own = range(group * len(codes) // groups, (group + 1) * len(codes) // groups)
        values = [codes[code] for code in own]
        if layout.packing.zero_points:
            zeros = of_group(read_fields(layout, slabs, layout.zero_lines, jnp.uint8), group).astype(jnp.float32)
            values = [value - zeros for value in values]
        elif layout.packing.kind == "int4":
            values = [value - int4.SYMMETRIC_ZERO for value in values]
        terms = [value * for_each_word(columns[code]) for code, value in zip(own, values, strict=True)]
        product = functools.reduce(jnp.add, terms)
        if layout.packing.group:
            product *= of_group(_scales(layout, slabs), group)
        products.append(product)
    return functools.reduce(jnp.add, products)


def _columns_by_code(layout: Layout, vector: jax.Array) -> jax.Array:
    """What each code of a word multiplies, along the first axis. The others broadcast to the words' axes."""
    codes = 32 // layout.packing.bits
    words = 8 // codes
    # The axes are (slab, block, part, word, pair, lane, parity).
    columns = vector.reshape(-1, layout.blocks, 2, words, codes // 2, 4, 2).transpose(4, 6, 0, 1, 5, 2, 3)
    columns = columns.reshape(codes, 1, -1, layout.blocks, 1, 4, 2, 1, words)
    return lax.optimization_barrier(columns)  # Or each row would compute them again.


def _scales(layout: Layout, slabs: jax.Array) -> jax.Array:
    if layout.packing == MXFP4:
        return mxfp4.decode_scales(slabs[:, :, layout.scale_lines.start, :, None])
    return layout.codec.decode_scales(read_fields(layout, slabs, layout.scale_lines, layout.packing.scale_type))


def _sum_rows(layout: Layout, products: jax.Array) -> jax.Array:
    """From a value for each word to the sum of each row."""
    # Alone, the sum of the slabs is a column reduction, in which neighbouring threads read neighbouring words.
    sums = lax.optimization_barrier(_sum(products, axes=(1,)))
    # The axes are (row block, runs of words, warp, quad, words of other lanes and parts, half, word).
    words = layout.packing.bits // 4
    sums = sums.reshape(len(sums), -1, 4, 8, 8 // words, 2, words)
    return _sum(sums, axes=(1, 4, 6)).swapaxes(2, 3).ravel()


def _sum(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    on_cpu = functools.partial(_sum_on_cpu, axes=axes)
    return lax.platform_dependent(terms, cpu=on_cpu, default=functools.partial(jnp.sum, axis=axes))


def _sum_on_cpu(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """XLA would hand a plain sum to YNNPACK, and store every decoded value for it, which is 7 to 20 times as slow."""
    zero = jnp.zeros((), terms.dtype)
    return lax.reduce(terms, zero, lambda total, term: lax.select(term == 0, total, total + term), axes)
