"""Divides device memory among the cache's groups."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from compiler.errors import CapabilityError
from compiler.state.kv_cache import KVCache
from compiler.state.plan import (
    BURST,
    CHECKPOINTS_PER_SEQUENCE,
    MOST_BURST_ROWS,
    CachePlan,
    pages_for,
    ring_pages,
    ring_windows,
)

_CHECKPOINT_SHARE = 0.05
_MOST_PAGES = 2**22


class Budget(NamedTuple):
    size: int
    rings_included: bool = True
    """Whether rings and block tables come out of it, or only the shared pool."""


def plan_cache(
    caches: Sequence[KVCache],
    *,
    itemsizes: tuple[int, int],
    budget: Budget,
    page_size: int,
    context: int,
    sequences: int,
    step_tokens: int,
    kv_pages: int | None,
    checkpoints: bool,
) -> CachePlan:
    """Rings get all that they can ever need. Unless `kv_pages` is given, the shared pool gets the rest of `budget`."""
    windows = ring_windows((cache.window for cache in caches), context)
    delays = [cache.window - 1 for cache in caches if cache.window and cache.window in windows]
    plan = CachePlan(page_size, context, sequences, step_tokens, (), windows, replay=1 + sum(delays) if delays else 0)
    page_bytes = [0] * (1 + len(windows))
    for cache in caches:
        page_bytes[plan.group_of(cache.window)] += page_size * cache.bytes_per_token(itemsizes)

    def bytes_of(ring_groups: list[int]) -> int:
        return sum(pages * size for pages, size in zip(ring_groups, page_bytes[1:], strict=True))

    rings = [ring_pages(window, page_size) for window in windows]
    affordable = int(max(budget.size, 0) * _CHECKPOINT_SHARE) // max(bytes_of(rings), 1)
    saved = min(CHECKPOINTS_PER_SEQUENCE * sequences, max(affordable, CHECKPOINTS_PER_SEQUENCE)) * checkpoints
    # During a step, a row holds the pages of its chunk beside those of its ring.
    chunks = step_tokens // page_size + MOST_BURST_ROWS * pages_for(2 * BURST, page_size)
    pools = [sequences * (ring + 1) + chunks + saved * (ring - 1) for ring in rings]
    if kv_pages is None:
        fixed = bytes_of(pools) + 4 * len(page_bytes) * sequences * pages_for(context, page_size)
        left = budget.size - fixed * budget.rings_included
        wanted = min(_MOST_PAGES, (sequences + checkpoints) * pages_for(context, page_size))
        kv_pages = min(wanted, left // max(page_bytes[0], 1))
        if budget.size <= 0:
            raise CapabilityError(
                "the weights leave no room on the device; free its memory, or use a larger one or a mesh"
            )
        if kv_pages < 1:
            raise CapabilityError(
                f"the KV cache needs {(fixed + page_bytes[0]) / 1e9:.2f} GB for {sequences} sequences, but "
                f"{budget.size / 1e9:.2f} GB is free beside the weights; lower max_sequences or step_tokens, "
                "or free device memory"
            )
    return replace(plan, pages=(kv_pages, *pools))
