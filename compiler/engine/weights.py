"""Inspects `model.weights`: what a caller has done to them, and whether they explain logits that are not finite."""

from collections.abc import MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compiler.errors import CheckpointError
from compiler.lower.program import Program, Weights
from compiler.quoting import quote


def edited_weights(given: Any, in_use: Weights, program: Program) -> Weights | None:
    """The given weights on their devices, or None if they are the ones in use."""
    if not isinstance(given, MutableMapping):
        raise CheckpointError(f"model.weights must be a dict of arrays, not {quote(given)}")
    if given.keys() != in_use.keys():  # Every request waits for this, so it builds no set.
        name = min(given.keys() ^ in_use.keys(), key=str)
        raise CheckpointError(f"model.weights {'lacks' if name in in_use else 'has the unknown name'} {quote(name)}")
    edited = {name: _placed(name, array, program) for name, array in given.items() if array is not in_use[name]}
    return in_use | edited if edited else None


def nonfinite_cause(weights: Weights, dtype: jnp.dtype) -> str:
    """The likely reason for logits that are NaN or infinite, with its remedy."""
    float16_remedy = 'float16 ends at 65,504, so use dtype="bfloat16" or "float32"'
    for name, array in weights.items():
        own_parts = (shard.data for shard in array.addressable_shards)  # The other processes may not be asking.
        if jnp.issubdtype(array.dtype, jnp.floating) and not all(map(_is_finite, own_parts)):
            remedy = "check the checkpoint"
            if array.dtype == jnp.float16:
                remedy = f"{float16_remedy}, or {remedy}"
            return f"the weight {name} holds NaN or infinity; {remedy}"
    if dtype == jnp.float16:
        return f"an activation probably overflowed: {float16_remedy}"
    return "an activation probably overflowed; check the spec's scales, and use `layer_outputs` to find the layer"


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def _placed(name: str, given: Any, program: Program) -> jax.Array:
    wanted = program.abstract_weights[name]
    if not isinstance(given, np.ndarray | jax.Array):
        raise CheckpointError(f"model.weights[{quote(name)}] must be an array, not {quote(given)}")
    if isinstance(given, jax.Array) and given.is_deleted():
        raise CheckpointError(f"model.weights[{quote(name)}] was deleted or donated; assign a live array")
    if (given.shape, jax.dtypes.canonicalize_dtype(given.dtype)) != (wanted.shape, wanted.dtype):
        raise CheckpointError(
            f"model.weights[{quote(name)}] is {given.dtype}{list(given.shape)}, "
            f"but the program needs {wanted.dtype}{list(wanted.shape)}"
        )
    # A CPU device would share a NumPy array's memory, and later edits of that would go unnoticed.
    array = given.copy() if isinstance(given, np.ndarray) else given
    return jax.device_put(array, wanted.sharding or program._devices.first)
