"""Fits the attention kernel's tuned tiles to a problem's shared memory and parallelism."""

import math
from dataclasses import dataclass

import jax
from jax.experimental import pallas as pl

from pallas_kernels.hopper import MMA_ROWS, MULTIPROCESSORS, RESERVED_SHARED_MEMORY, SHARED_MEMORY
from pallas_kernels.tuning import tuned

_MOST_SPLITS = 16
_MOST_STAGES = 6


@dataclass(frozen=True)
class Tiling:
    warpgroups: int
    """Consumer warpgroups, on 64 rows each."""
    keys: int
    """Keys per pipeline step, a multiple of 64."""
    stages: int
    blocks_per_multiprocessor: int = 1
    splits: int = 1
    """Split-K (flash decoding): work items that divide a tile's keys, so that a small batch still fills the chip."""
    fold_heads: bool = False
    """Decode only. One work item takes all of a row's heads: it sees each KV head's key as one more key, and masks the
    pairs that do not belong together. That wastes no more than padding a GQA group to 64 rows, and pages stay whole."""


def tile_size(warpgroups: int, group: int) -> int:
    """The tokens in a tile of queries, for GQA groups of `group` heads."""
    return warpgroups * (MMA_ROWS // group)


def choose_tiling(
    queries: jax.Array, keys: jax.Array, values: jax.Array, *, rows: int, window: int | None, decode: bool
) -> Tiling:
    """`window` is the most keys that a query sees, whether a sliding window or a chunk bounds them."""
    tokens, heads, key_dim = queries.shape
    _, _, kv_heads, value_dim = values.shape
    best = tuned(
        "decode_attention" if decode else "prefill_attention",
        items=rows * kv_heads,
        window=window or math.inf,
        dims=key_dim + value_dim,
        value_dim=value_dim,
    )
    warpgroups = best.get("warpgroups", 1)
    blocks = best.get("blocks", 1)
    keys_per_step = best["keys"]

    # FP8 is also held widened.
    bytes_per_key = sum(cache.shape[3] * (2 if cache.dtype == queries.dtype else 3) for cache in (keys, values))
    query_bytes = warpgroups * MMA_ROWS * key_dim * 2
    room = SHARED_MEMORY // blocks - query_bytes - RESERVED_SHARED_MEMORY
    stages = min(_MOST_STAGES, room // (keys_per_step * bytes_per_key))

    resident_blocks = MULTIPROCESSORS * blocks
    tiles = rows if decode else pl.cdiv(tokens, tile_size(warpgroups, heads // kv_heads))
    can_fold = decode and heads <= MMA_ROWS and MMA_ROWS % kv_heads == 0
    fold_heads = can_fold and tiles * kv_heads > resident_blocks
    items = tiles if fold_heads else tiles * kv_heads
    splits = min(_MOST_SPLITS, resident_blocks // items)
    if window:
        splits = min(splits, window // (2 * keys_per_step))
    return Tiling(warpgroups, keys_per_step, stages, blocks, max(1, splits), fold_heads)
