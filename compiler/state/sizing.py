"""Names the kinds of state, and divides device memory among them. It imports no JAX."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from compiler.state.kind import Allowance, StateKind
from compiler.state.kv_cache import KVCache
from compiler.state.paged import PagedKV
from compiler.state.plan import CachePlan, pages_for
from compiler.state.sliding_window import SlidingWindowCache, replay_tokens, sliding_windows

KINDS: tuple[type[StateKind], ...] = (PagedKV, SlidingWindowCache)
"""They are sized from the last to the first, which takes what is left."""

_TABLE_ENTRY_BYTES = 4


class Budget(NamedTuple):
    size: int
    includes_windows: bool = True
    """Whether the sliding-window cache and the block tables come out of it, or only the paged KV cache."""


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
    prefix_caching: bool,
) -> CachePlan:
    """`caches` has an entry for each layer. `prefix_caching` leaves room for snapshots."""
    layer_windows = sliding_windows((cache.window for cache in caches), context)
    windows = tuple(sorted(set(layer_windows)))
    plan = CachePlan(page_size, context, sequences, step_tokens, (), windows, replay_tokens(layer_windows))
    groups = range(1 + len(windows))
    page_bytes = [0 for _ in groups]
    for cache in caches:
        page_bytes[plan.group_of(cache.window)] += page_size * cache.bytes_per_token(itemsizes)

    table_bytes = _TABLE_ENTRY_BYTES * len(groups) * sequences * pages_for(context, page_size)
    pools: dict[int, int] = {}
    for kind in reversed(KINDS):
        taken = table_bytes + sum(pages * page_bytes[group] for group, pages in pools.items())
        left = budget.size - taken if budget.includes_windows else budget.size
        pools |= kind.pool_sizes(plan, Allowance(budget.size, taken, left, page_bytes, kv_pages, prefix_caching))
    return replace(plan, pages=tuple(pools[group] for group in groups))
