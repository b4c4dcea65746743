"""The cache's device arrays, which every step takes and gives back."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from compiler.graph.ir import Cache
from compiler.kv.plan import CachePlan


class KV(NamedTuple):
    pages: dict[str, tuple[jax.Array, jax.Array]]
    """Keys and values `[pages, page, heads, dim]`, by the spec path of their attention."""
    tables: jax.Array
    """`[groups * sequences, context / page]`. They live on the device, so a step uploads only their new entries."""


def empty_kv(caches: Mapping[str, Cache], plan: CachePlan, dtype: jnp.dtype) -> KV:
    def arrays(cache: Cache) -> tuple[jax.Array, jax.Array]:
        shape = plan.pages[plan.group_of(cache.window)], plan.page_size, cache.heads
        return jnp.zeros((*shape, cache.key_dim), dtype), jnp.zeros((*shape, cache.value_dim), dtype)

    tables = jnp.zeros((len(plan.pages) * plan.sequences, plan.table_width), jnp.int32)
    return KV({path: arrays(cache) for path, cache in caches.items()}, tables)


def map_pages(tables: jax.Array, mappings: jax.Array) -> jax.Array:
    """Apply rows of (table, entry, page). Padding names a table past the end."""
    return tables.at[mappings[:, 0], mappings[:, 1]].set(mappings[:, 2], mode="drop")
