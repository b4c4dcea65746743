"""Fits the attention kernel's tuned tiles to a problem's shared memory and parallelism."""

import math

import jax

from pallas_kernels.attention.hopper import Tiling
from pallas_kernels.hopper import MMA_ROWS, MULTIPROCESSORS, SHARED_MEMORY
from pallas_kernels.tuning import tuned

_MOST_SPLITS, _MOST_STAGES = 16, 6


def choose_tiling(
    queries: jax.Array, keys: jax.Array, values: jax.Array, *, rows: int, window: int | None, decode: bool
) -> Tiling:
    (tokens, heads, key_dim), (_, _, kv_heads, value_dim) = queries.shape, values.shape
    problem = {"window": window or math.inf, "dims": key_dim + value_dim, "value_dim": value_dim}
    best = tuned("decode_attention" if decode else "prefill_attention", items=rows * kv_heads, **problem)
    warpgroups, blocks, step = best.get("warpgroups", 1), best.get("blocks", 1), best["keys"]

    # FP8 is also held widened.
    bytes_per_key = sum(cache.shape[3] * (2 if cache.dtype == queries.dtype else 3) for cache in (keys, values))
    room = SHARED_MEMORY // blocks - warpgroups * MMA_ROWS * key_dim * 2 - 4096
    stages = min(_MOST_STAGES, room // (step * bytes_per_key))

    tiles = rows if decode else -(-tokens // (warpgroups * (MMA_ROWS * kv_heads // heads)))
    fold = decode and tiles * kv_heads > MULTIPROCESSORS * blocks and heads <= MMA_ROWS and MMA_ROWS % kv_heads == 0
    useful = min(_MOST_SPLITS, window // (2 * step)) if window else _MOST_SPLITS
    splits = max(1, min(useful, MULTIPROCESSORS * blocks // (tiles if fold else tiles * kv_heads)))
    return Tiling(warpgroups, step, stages, blocks, splits, fold)
