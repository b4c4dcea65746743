"""The KV cache of one attention, as the graph sees it."""

from dataclasses import dataclass, replace
from typing import Self

from compiler.ir.types import State


@dataclass(frozen=True)
class KVCache(State):
    """Keys `[pages, page_size, heads, key_dim]`, and values likewise."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None

    @property
    def shardable(self) -> int:
        return self.heads

    def with_parts(self, count: int) -> Self:
        return replace(self, heads=count)

    def bytes_per_token(self, itemsizes: tuple[int, int]) -> int:
        """`itemsizes` are those of keys and of values."""
        return self.heads * (self.key_dim * itemsizes[0] + self.value_dim * itemsizes[1])

    def __str__(self) -> str:
        window = f", window {self.window}" if self.window else ""
        return f"kv[{self.heads}, {self.key_dim} + {self.value_dim}{window}]"
