"""The three public KV operations: argument checks, then one write to slots."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.hopper import Backend, is_hopper
from pallas_kernels.kv_write import unsupported_reason, write_slots

type Caches = tuple[jax.Array, jax.Array]

_DTYPES = ("float32", "float16", "bfloat16")


def reshape_and_cache(
    key: jax.Array, value: jax.Array, key_cache: jax.Array, value_cache: jax.Array, slot_mapping: ArrayLike
) -> Caches:
    """Write `[tokens, heads, dim]` into `[blocks, page, heads, dim]`, and return the two caches.

    Slot `s` is block `s // page`, offset `s % page`. A slot below zero or past the end is skipped.
    """
    _check_floats("thd", "bphd", key, value, key_cache, value_cache)
    slots = _indices("slot_mapping", slot_mapping, "[tokens]", len(key), rank=1)
    return _write(key, value, key_cache, value_cache, slots)


def store_decode(
    key: jax.Array,
    value: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    block_tables: ArrayLike,
    token_counts: ArrayLike,
) -> Caches:
    """Write row `b` of `[batch, heads, dim]` at its position `token_counts[b] - 1`, and return the two caches.

    A row with count 0, past its table, or on an entry that is no block (such as -1) is skipped.
    """
    _check_floats("thd", "bphd", key, value, key_cache, value_cache)
    tables = _indices("block_tables", block_tables, "[batch, max_blocks]", len(key), rank=2)
    counts = _indices("token_counts", token_counts, "[batch]", len(key), rank=1)
    blocks, page = key_cache.shape[:2]
    entry, offset = jnp.divmod(counts - 1, page)
    block = jnp.take_along_axis(tables, entry[:, None], axis=1, mode="clip")[:, 0]
    valid = (counts > 0) & (entry < tables.shape[1]) & (block >= 0) & (block < blocks)
    return _write(key, value, key_cache, value_cache, jnp.where(valid, block * page + offset, -1))


def kv_cache_update(
    key_cache: jax.Array, value_cache: jax.Array, key: jax.Array, value: jax.Array, position: ArrayLike
) -> Caches:
    """Write `[batch, heads, n, dim]` into `[batch, heads, length, dim]` at `position`, and return the two caches.

    A concrete position that does not fit raises `ValueError`. A traced one drops the tokens that do not fit.
    """
    _check_floats("bhnd", "bhsd", key, value, key_cache, value_cache)
    batch, heads, count, _ = key.shape
    length = key_cache.shape[2]
    if np.ndim(position) or not jnp.issubdtype(jnp.result_type(position), jnp.integer):
        raise ValueError(f"position must be one integer, not {position!r}")
    if count > length:
        raise ValueError(f"{count} tokens do not fit a cache of length {length}")
    if not isinstance(position, jax.core.Tracer) and not 0 <= np.asarray(position) <= length - count:
        raise ValueError(f"{count} tokens at position {position} do not fit a cache of length {length}")
    # Each (batch, head) is a page that has a single head.
    offsets = jnp.asarray(position).astype(jnp.int32) + jnp.arange(count)
    fits = (offsets >= 0) & (offsets < length)
    page_starts = jnp.arange(batch * heads)[:, None] * length
    slots = jnp.where(fits, page_starts + offsets, -1)
    keys, values = _write(
        key.reshape(slots.size, 1, -1),
        value.reshape(slots.size, 1, -1),
        key_cache.reshape(batch * heads, length, 1, -1),
        value_cache.reshape(batch * heads, length, 1, -1),
        slots.ravel(),
    )
    return keys.reshape(key_cache.shape), values.reshape(value_cache.shape)


def _write(key: jax.Array, value: jax.Array, key_cache: jax.Array, value_cache: jax.Array, slots: jax.Array) -> Caches:
    backend = Backend.XLA
    if is_hopper(_device_of(key_cache)):
        reason = unsupported_reason((key.shape[-1], value.shape[-1]))
        if reason:
            warnings.warn(f"writing through XLA: {reason}", stacklevel=3)
        else:
            backend = Backend.HOPPER
    slots = slots.astype(jnp.int32)
    with jax.enable_x64(False):  # The kernel indexes with 32-bit integers.
        return write_slots(key, value, key_cache, value_cache, slots, backend=backend)


def _device_of(array: jax.Array) -> jax.Device:
    """Where the array is, or for a tracer or a NumPy array, where JAX would put it."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        return next(iter(array.devices()))
    default = jax.config.jax_default_device
    if default is None or isinstance(default, str):
        return jax.devices(default)[0]
    return default


def _check_floats(fresh_axes: str, cache_axes: str, *arrays: jax.Array) -> None:
    """Axes of one letter must agree, except that keys and values each have their own `d`."""
    words = {"t": "tokens", "h": "heads", "d": "dim", "p": "page", "n": "n", "s": "length"}
    words["b"] = "batch" if "b" in fresh_axes else "blocks"
    seen: dict[str, tuple[str, int]] = {}
    for name, array in zip(("key", "value", "key_cache", "value_cache"), arrays, strict=True):
        axes = [words[letter] for letter in (cache_axes if name.endswith("cache") else fresh_axes)]
        if array.ndim != len(axes) or 0 in array.shape:
            raise ValueError(f"{name} must be a non-empty [{', '.join(axes)}], but has shape {array.shape}")
        if str(array.dtype) not in _DTYPES:
            raise ValueError(f"{name} has dtype {array.dtype}; use one of {', '.join(_DTYPES)}")
        if array.dtype != arrays[0].dtype:
            raise ValueError(f"{name} has dtype {array.dtype} but key has {arrays[0].dtype}; they must agree")
        for axis, size in zip(axes, array.shape, strict=True):
            label = name.removesuffix("_cache") if axis == "dim" else axis
            other, expected = seen.setdefault(label, (name, size))
            if size != expected:
                raise ValueError(f"{name} has {axis} = {size} but {other} has {expected}; they must agree")


def _indices(name: str, indices: ArrayLike, axes: str, rows: int, *, rank: int) -> jax.Array:
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices))
    array = jnp.asarray(indices) if on_device else np.asarray(indices)
    if array.ndim != rank or len(array) != rows or 0 in array.shape:
        raise ValueError(f"{name} must be a non-empty {axes} with {rows} rows, but has shape {array.shape}")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} has dtype {array.dtype}; use integers")
    if array.dtype.itemsize > 4:  # Narrowing must not wrap an index that is out of range back into it.
        lowest = -1 if jnp.issubdtype(array.dtype, jnp.signedinteger) else 0
        array = array.clip(lowest, 2**31 - 1)
    return jnp.asarray(array).astype(jnp.int32)
