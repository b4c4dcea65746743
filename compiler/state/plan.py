"""Which layers share a block table, and how many pages each group has. It imports no JAX.

Group 0 keeps every token, in pages from the shared pool. Each further group serves the layers of one small window:
a sequence holds a ring of its pages, which takes a page in at the front as it lets one go at the back.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

LARGEST_RING_WINDOW = 1024
"""Rings are set aside for every sequence slot. Past this window, drawing on the shared pool wastes less."""

CHECKPOINTS_PER_SEQUENCE = 3

BURST, MOST_BURST_ROWS = 4, 8
"""A GPU decodes a few rows faster than the host can launch steps, so one launch runs a burst of them."""


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def ring_windows(windows: Iterable[int | None], context: int) -> tuple[int, ...]:
    """The window of each group after the first."""
    return tuple(sorted({window for window in windows if window and window < min(context, LARGEST_RING_WINDOW + 1)}))


def ring_pages(window: int, page_size: int) -> int:
    return pages_for(window + page_size - 1, page_size)


@dataclass(frozen=True)
class CachePlan:
    page_size: int
    context: int
    sequences: int
    step_tokens: int
    pages: tuple[int, ...]
    """The size of each group's pool."""
    windows: tuple[int, ...] = ()
    replay: int = 0
    """How many tokens must run again before every ring is right. A ring layer delays that by `window - 1`."""

    @property
    def table_width(self) -> int:
        return pages_for(self.longest, self.page_size)

    @cached_property
    def history_pages(self) -> tuple[int, ...]:
        """For each window, how many pages back a query at a page boundary sees."""
        return tuple(ring_pages(window, self.page_size) - 1 for window in self.windows)

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can have."""
        return min(self.context, self.pages[0] * self.page_size)

    def group_of(self, window: int | None) -> int:
        return 1 + self.windows.index(window) if window in self.windows else 0

    def table(self, group: int, sequence: int) -> int:
        return group * self.sequences + sequence
