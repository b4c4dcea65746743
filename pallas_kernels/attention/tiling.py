"""Fits the attention kernel's tiles to a problem's registers, shared memory and parallelism."""

import jax

from pallas_kernels.attention.hopper import Tiling
from pallas_kernels.hopper import MMA_ROWS, MULTIPROCESSORS, SHARED_MEMORY

_MOST_SPLITS = 16


def choose_tiling(
    queries: jax.Array, keys: jax.Array, values: jax.Array, *, rows: int, window: int | None, decode: bool
) -> Tiling:
    kv_heads, key_dim, value_dim = keys.shape[2], keys.shape[3], values.shape[3]
    bytes_per_key = (key_dim + value_dim) * (2 if keys.dtype == queries.dtype else 3)
    keys_per_step = 128 if key_dim + value_dim <= (128 if decode else 256) else 64
    if not decode and window and window <= 2 * keys_per_step:
        keys_per_step = 64
    warpgroups = 1 if decode else 3 if value_dim <= 64 else 2
    blocks = 2 if decode and value_dim <= 128 else 1
    room = SHARED_MEMORY // blocks - warpgroups * MMA_ROWS * key_dim * 2 - 4096
    stages = min(6, room // (keys_per_step * bytes_per_key))
    if not decode:
        return Tiling(warpgroups, keys_per_step, stages)
    foldable = queries.shape[1] <= MMA_ROWS and MMA_ROWS % kv_heads == 0
    fold = foldable and rows * kv_heads > MULTIPROCESSORS * blocks
    items, keys_per_token = (rows, kv_heads) if fold else (rows * kv_heads, 1)
    useful = window * keys_per_token // (2 * keys_per_step) if window else _MOST_SPLITS
    splits = max(1, min(useful, _MOST_SPLITS, MULTIPROCESSORS * blocks // items))
    return Tiling(warpgroups, keys_per_step, stages, blocks, splits, fold)
