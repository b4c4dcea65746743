"""The cache's device arrays, which every step takes and gives back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from compiler.devices import EVERYWHERE, Devices
from compiler.state.kv_cache import KVCache
from compiler.state.plan import CachePlan


class KV(NamedTuple):
    pages: dict[str, tuple[jax.Array, jax.Array]]
    """Keys and values `[pages, page, heads, dim]`, by the spec path of their attention."""
    tables: jax.Array
    """`[groups * sequences, context / page]`. They live on the device, so a step uploads only their new entries."""


def kv_specs(caches: Mapping[str, KVCache]) -> KV:
    """How a mesh shards each of its arrays."""
    return KV({path: _spec_of(cache) for path, cache in caches.items()}, EVERYWHERE)


def _spec_of(cache: KVCache) -> Any:
    return PartitionSpec(None, None, "tensor") if cache.sharded else EVERYWHERE


def abstract_kv(caches: Mapping[str, KVCache], plan: CachePlan, dtypes: Sequence[DTypeLike], devices: Devices) -> KV:
    def arrays(cache: KVCache) -> tuple[jax.Array, jax.Array]:
        shape = plan.pages[plan.group_of(cache.window)], plan.page_size, cache.heads
        keys = devices.shaped((*shape, cache.key_dim), dtypes[0], _spec_of(cache))
        values = devices.shaped((*shape, cache.value_dim), dtypes[1], _spec_of(cache))
        return keys, values

    tables = devices.shaped((len(plan.pages) * plan.sequences, plan.table_width), jnp.int32)
    return KV({path: arrays(cache) for path, cache in caches.items()}, tables)


def map_pages(tables: jax.Array, mappings: jax.Array) -> jax.Array:
    """Apply rows of (table, entry, page). Padding names a table past the end."""
    return tables.at[mappings[:, 0], mappings[:, 1]].set(mappings[:, 2], mode="drop")
