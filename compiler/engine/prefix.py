"""Finds how much of a sequence the cache already holds.

Full pages are found by label. Rings come back from a checkpoint, which is a set of references to the pages that the
rings held at a page boundary: a full page never changes, so nothing is copied. Failing that, a replay rebuilds them.
"""

from collections import OrderedDict
from typing import NamedTuple

from compiler.engine.pages import PagePool
from compiler.engine.sequence import Sequence
from compiler.state.plan import CHECKPOINTS_PER_SEQUENCE, CachePlan

type Rings = list[list[int]]


class Hit(NamedTuple):
    pages: list[int]
    resume: int
    """The number of the page at which computing starts."""
    rings: Rings | None
    """A checkpoint at that page. Without one, rings start empty."""


MISS = Hit([], 0, None)


class PrefixCache:
    def __init__(self, plan: CachePlan, pool: PagePool, ring_pools: list[PagePool]) -> None:
        self._plan, self._pool, self._ring_pools = plan, pool, ring_pools
        self.checkpoints: OrderedDict[bytes, Rings] = OrderedDict()

    def look_up(self, sequence: Sequence) -> Hit:
        size, pages = self._plan.page_size, []
        for number in range((len(sequence.tokens) - 1) // size):  # The last token must run, for its logits.
            if (page := self._pool.find(sequence.label(number, size))) is None:
                break
            pages.append(page)
        replay_from = max(len(pages) * size - self._plan.replay, 0) // size
        for boundary in range(len(pages), replay_from, -1):
            if (label := sequence.label(boundary - 1, size)) in self.checkpoints:
                self.checkpoints.move_to_end(label)
                return Hit(pages, boundary, self.checkpoints[label])
        return Hit(pages, replay_from, None)

    def share_pages(self, sequence: Sequence, boundary: int) -> None:
        for number in range(sequence.labelled, boundary):
            self._pool.label(sequence.pages[number], sequence.label(number, self._plan.page_size))
        sequence.labelled = max(sequence.labelled, boundary)

    def save_rings(self, sequence: Sequence, boundary: int) -> None:
        """Keep the rings as they were after `boundary` pages. Inside a replay they are wrong, and are not kept."""
        size = self._plan.page_size
        if not self._ring_pools or boundary < max(1, sequence.shared // size):
            return
        label = sequence.label(boundary - 1, size)
        if label not in self.checkpoints:
            self.checkpoints[label] = rings = []
            for ring, history, pool in zip(sequence.rings, self._plan.history_pages, self._ring_pools, strict=True):
                end = len(ring) - (sequence.ring_end - boundary)
                rings.append(ring[end - min(history, boundary) : end])
                pool.retain(rings[-1])
        self.checkpoints.move_to_end(label)
        if len(self.checkpoints) > CHECKPOINTS_PER_SEQUENCE * self._plan.sequences:
            self.drop_oldest_checkpoint()

    def evict(self, sequence: Sequence) -> None:
        """Forget every page and checkpoint of a prefix of its tokens."""
        size = self._plan.page_size
        self._forget([sequence.label(number, size) for number in range(len(sequence.tokens) // size)])

    def clear(self) -> None:
        self._forget([*self._pool.labels(), *self.checkpoints])

    def drop_oldest_checkpoint(self) -> None:
        self._drop_checkpoint(next(iter(self.checkpoints)))

    def _forget(self, labels: list[bytes]) -> None:
        for label in labels:
            self._pool.unlabel(label)
            if label in self.checkpoints:
                self._drop_checkpoint(label)

    def _drop_checkpoint(self, label: bytes) -> None:
        for ring, pool in zip(self.checkpoints.pop(label), self._ring_pools, strict=True):
            pool.release(ring)
