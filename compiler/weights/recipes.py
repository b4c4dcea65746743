"""Makes a program's array from its parameters, on the device. Shapes come from the same code, run abstractly."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from compiler.ir.weights import Init, Weight
from pallas_kernels.matmul import mxfp4
from pallas_kernels.matmul.problem import ALIGNMENT, interleave

type Stored = Any
"""An array, or MXFP4's `(blocks [..., in / 32, 16], scales [..., in / 32])`. None for a source of zeros."""


def anonymous(weight: Weight) -> Weight:
    """The recipe without its paths, so that all layers share one compilation of it."""
    sources = tuple(replace(source, path=source.path and "*", init=Init()) for source in weight.sources)
    return replace(weight, sources=sources)


def spec_of(weight: Weight) -> PartitionSpec:
    """The devices' arrays lie end to end. Each is made from its own parts of the parameters."""
    return PartitionSpec(weight.axes)


def assemble(weight: Weight, dtype: jnp.dtype, parameters: list[Stored]) -> jax.Array:
    def one_matrix(parts: list[Stored]) -> jax.Array:
        if weight.format == "mxfp4":
            codes = _join(weight, [_align(blocks.reshape(len(blocks), -1), 2) for blocks, _ in parts])
            return mxfp4.pack(codes, _join(weight, [_align(scales, 32) for _, scales in parts]))
        joined = _join(weight, [_align(part, 1) if weight.experts else part for part in parts])
        joined = joined.astype(jnp.float32 if weight.dtype == "float32" else dtype)
        return joined + weight.offset if weight.offset else joined

    filled = [jnp.zeros(s.shape) if p is None else p for s, p in zip(weight.sources, parameters, strict=True)]
    return jax.vmap(one_matrix)(filled) if weight.experts else one_matrix(filled)


def abstract_weight(weight: Weight, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
    """Of one device."""
    return _abstract(anonymous(weight), dtype)


@functools.cache
def _abstract(weight: Weight, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
    def parameter(shape: tuple[int, ...]) -> Stored:
        if weight.format != "mxfp4":
            return jax.ShapeDtypeStruct(shape, jnp.float32)
        groups = (*shape[:-1], shape[-1] // 32)
        return jax.ShapeDtypeStruct((*groups, 16), jnp.uint8), jax.ShapeDtypeStruct(groups, jnp.uint8)

    made = jax.eval_shape(functools.partial(assemble, weight, dtype), [parameter(s.shape) for s in weight.sources])
    return jax.ShapeDtypeStruct(made.shape, made.dtype)


def _align(array: jax.Array, inputs_per_column: int) -> jax.Array:
    """Pad with zeros, which add nothing to any product."""
    multiples = ALIGNMENT, ALIGNMENT // inputs_per_column
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=False)])


def _join(weight: Weight, parts: list[jax.Array]) -> jax.Array:
    return interleave(*parts) if weight.interleaved else jnp.concatenate(parts)
