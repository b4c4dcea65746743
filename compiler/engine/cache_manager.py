"""Gives sequences their slots, pages and rings, and takes them back."""

from collections import Counter

from compiler.engine.pages import PagePool
from compiler.engine.prefix import MISS, Hit, PrefixCache
from compiler.engine.sequence import Sequence
from compiler.state.plan import CachePlan, pages_for
from compiler.state.rows import PageMapping


class Memory:
    def __init__(self, plan: CachePlan, counters: Counter[str], *, prefix_cache: bool) -> None:
        self._plan, self._counters, self._reuse = plan, counters, prefix_cache
        self.pool, *self.ring_pools = map(PagePool, plan.pages)
        self.prefixes = PrefixCache(plan, self.pool, self.ring_pools)
        self._free_slots = list(reversed(range(plan.sequences)))
        self._mappings: list[PageMapping] = []

    def take_mappings(self) -> list[PageMapping]:
        """The table entries made since the last call. The device must apply them before the next step."""
        mappings, self._mappings = self._mappings, []
        return mappings

    def admit(self, sequence: Sequence) -> bool:
        """Give it a slot and pages for all its known tokens, if there are enough."""
        if not self._free_slots:
            return False
        size = self._plan.page_size
        hit = self.prefixes.look_up(sequence) if self._reuses(sequence) and not sequence.retried else MISS
        missing = pages_for(len(sequence.tokens), size) - len(hit.pages)
        if missing + sum(not self.pool.references(page) for page in hit.pages) > self.pool.available:
            return False
        self.pool.retain(hit.pages)
        sequence.slot = self._free_slots.pop()
        sequence.pages = hit.pages + [self.pool.allocate() for _ in range(missing)]
        sequence.labelled, sequence.shared = len(hit.pages), len(hit.pages) * size
        self._map(sequence, 0, 0, sequence.pages)
        self._resume(sequence, hit)
        return True

    def grow(self, sequence: Sequence, end: int) -> bool:
        """Make room for its first `end` tokens, unless the shared pool has run out."""
        size = self._plan.page_size
        needed = pages_for(end, size)
        if (missing := needed - len(sequence.pages)) > 0:
            if missing > self.pool.available:
                return False
            sequence.pages += [self.pool.allocate() for _ in range(missing)]
            self._map(sequence, 0, needed - missing, sequence.pages[-missing:])
        if (missing := needed - sequence.ring_end) > 0:
            for group, (ring, pool) in enumerate(zip(sequence.rings, self.ring_pools, strict=True), start=1):
                while pool.available < missing:  # Pools have room for every ring; the rest is lent to checkpoints.
                    self.prefixes.drop_oldest_checkpoint()
                ring += [pool.allocate() for _ in range(missing)]
                self._map(sequence, group, sequence.ring_end - sequence.origin // size, ring[-missing:])
            sequence.ring_end += missing
        return True

    def publish(self, sequence: Sequence, start: int) -> None:
        """Offer what the step from `start` computes. A layer writes before it attends, so even this step may use it."""
        size = self._plan.page_size
        if not self._reuses(sequence):
            return
        if (settled := self._settled(sequence)) > sequence.labelled:
            self.prefixes.share_pages(sequence, settled)
        if start < sequence.prompt_length:
            # Later requests resume where this prompt parted from another, and where it ends.
            for boundary in (sequence.shared // size, (sequence.prompt_length - 1) // size):
                if start < boundary * size <= sequence.computed:
                    self.prefixes.save_rings(sequence, boundary)

    def turn_rings(self, sequence: Sequence) -> None:
        """Let go of the pages that no later query sees. The step just planned reads them, so call this after it."""
        if (settled := self._settled(sequence)) == sequence.turned:
            return
        ahead, sequence.turned = sequence.ring_end - settled, settled
        for ring, history, pool in zip(sequence.rings, self._plan.history_pages, self.ring_pools, strict=True):
            if (stale := len(ring) - ahead - history) > 0:
                pool.release(ring[:stale])
                del ring[:stale]

    def release(self, sequence: Sequence, *, reply_ended: bool = False) -> None:
        assert sequence.slot is not None
        if self._reuses(sequence):
            boundary = min(sequence.computed, len(sequence.tokens) - reply_ended) // self._plan.page_size
            self.prefixes.share_pages(sequence, boundary)
            self.prefixes.save_rings(sequence, boundary)
        for pages, pool in zip((sequence.pages, *sequence.rings), (self.pool, *self.ring_pools), strict=True):
            pool.release(pages)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.rings = None, [], []

    def _resume(self, sequence: Sequence, hit: Hit) -> None:
        sequence.ring_end, sequence.computed = hit.resume, hit.resume * self._plan.page_size
        sequence.turned = hit.resume
        sequence.origin = 0 if hit.rings else sequence.computed
        sequence.rings = [list(ring) for ring in hit.rings or [[]] * len(self.ring_pools)]
        for group, (ring, pool) in enumerate(zip(sequence.rings, self.ring_pools, strict=True), start=1):
            pool.retain(ring)
            self._map(sequence, group, hit.resume - len(ring), ring)
        if hit.resume and self.ring_pools:
            self._counters["checkpoint_restores" if hit.rings else "replays"] += 1
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self._counters.update(prefix_hits=int(hit.resume > 0), cached_tokens=sequence.computed)

    def _settled(self, sequence: Sequence) -> int:
        """The last page boundary before which the host knows every token. If the reply ends now, it is saved there."""
        return min(sequence.computed, len(sequence.tokens)) // self._plan.page_size

    def _reuses(self, sequence: Sequence) -> bool:
        return self._reuse and not sequence.scoring

    def _map(self, sequence: Sequence, group: int, first: int, pages: list[int]) -> None:
        assert sequence.slot is not None
        table = self._plan.table(group, sequence.slot)
        self._mappings += [PageMapping(table, entry, page) for entry, page in enumerate(pages, start=first)]
