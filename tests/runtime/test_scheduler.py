"""The scheduler against a simulated device, which is fast enough for hundreds of configurations."""

import random
import sys
from collections import Counter

import pytest

from compiler import Sampling
from compiler.engine.cache_manager import Memory
from compiler.engine.scheduler import Scheduler
from compiler.engine.sequence import Sequence
from compiler.state.kv_cache import KVCache
from compiler.state.plan import BURST, pages_for, ring_pages
from compiler.state.rows import LAST_SAMPLED
from compiler.state.sizing import Budget, plan_cache
from tests.runtime.checks import assert_pages_accounted_for


def next_token(tokens, windows):
    """A toy model whose layers hash what they see, so that any stale or missing key changes the result."""
    values = list(tokens)
    for window in windows:
        values = [hash((*values[max(0, end - (window or end)) : end],)) for end in range(1, len(values) + 1)]
    return values[-1] % 3


class Device:
    """The same model, on pages."""

    def __init__(self, plan, windows):
        self.plan, self.windows, self.tables, self.memory, self.last = plan, windows, {}, {}, {}

    def run(self, step):
        """The tokens that each row samples."""
        self.tables |= {(table, entry): page for table, entry, page in step.mappings}
        sampled = [[] for _ in step.rows]
        for turn in range(max(1, *map(len, step.draws))):
            going = [index for index, draws in enumerate(step.draws) if turn < max(1, len(draws))]
            rows = [step.rows[index] for index in going]
            rows = [row._replace(start=row.start + turn, tokens=[LAST_SAMPLED]) for row in rows] if turn else rows
            for index, row, token in zip(going, rows, self.forward(rows), strict=True):
                if step.draws[index]:
                    self.last[row.sequence] = token
                    sampled[index].append(token)
        return sampled

    def forward(self, rows):
        values = [[self.last[row.sequence] if t == LAST_SAMPLED else t for t in row.tokens] for row in rows]
        for layer, window in enumerate(self.windows):
            group = self.plan.group_of(window)
            for row, chunk in zip(rows, values, strict=True):
                for position, value in enumerate(chunk, row.start):
                    if group or position >= row.shared:
                        self.memory[self.address(layer, group, row, position)] = value
            for row, chunk in zip(rows, values, strict=True):
                for index in range(len(chunk)):
                    end = row.start + index + 1
                    seen = range(max(row.origin if group else 0, end - (window or end)), end)
                    # As in a real layer, a token's own input matters even where its key was not written.
                    keys = [self.memory[self.address(layer, group, row, position)] for position in seen[:-1]]
                    chunk[index] = hash((*keys, chunk[index]))
        return [chunk[-1] % 3 for chunk in values]

    def address(self, layer, group, row, position):
        entry, offset = divmod(position - (row.origin if group else 0), self.plan.page_size)
        page = self.tables[self.plan.table(group, row.sequence), entry]
        assert 0 <= page < self.plan.pages[group]
        return layer, page, offset


def make_scheduler(windows, *, step_tokens, checkpoints=True, burst=1, **sizes):
    caches, counters = [KVCache(1, 1, 1, window) for window in windows], Counter()
    plan = plan_cache(
        caches,
        itemsizes=(1, 1),
        budget=Budget(1),
        context=90,
        step_tokens=step_tokens,
        checkpoints=checkpoints,
        **sizes,
    )
    memory = Memory(plan, counters, prefix_cache=checkpoints)
    return Scheduler(memory, counters, step_tokens=step_tokens, scoring_tokens=1, burst=burst), plan, counters


def simulate(seed):
    dice = random.Random(seed)
    windows = dice.choices([None, 1, 2, 5, 8, 200], k=dice.randint(1, 4))
    page_size, sequences = dice.choice([1, 2, 4, 7, 16]), dice.randint(1, 6)
    scheduler, plan, counters = make_scheduler(
        windows,
        page_size=page_size,
        sequences=sequences,
        step_tokens=dice.randint(sequences, 40),
        kv_pages=dice.randint(40, 250) // page_size,
        checkpoints=dice.random() < 0.9,
        burst=(burst := dice.choice([1, BURST])),
    )
    ahead = pages_for(2 * (burst - 1), page_size)  # For the tokens of bursts that the host has not seen.
    device, sent, launched = Device(plan, windows), [], None

    def collect(step, sampled):
        for sequence, draws, tokens in zip(step.sequences, step.draws, sampled, strict=True):
            for draw, token in zip(draws, tokens, strict=True):
                if not sequence.finished:
                    assert draw == len(sequence.tokens) - sequence.prompt_length
                    assert token == next_token(sequence.tokens, windows)
                    sequence.tokens.append(token)
                    sequence.pending -= 1
                    if len(sequence.tokens) == sequence.limit or dice.random() < 0.05:
                        scheduler.finish(sequence, reply_ended=True)

    while len(sent) < 25 or launched or not all(sequence.finished for sequence in sent):
        while len(sent) < 25 and dice.random() < 0.3:
            stem = dice.choice(sent).tokens[: dice.choice([dice.randrange(60), 90])] if sent else []
            prompt = (stem + dice.choices(range(3), k=dice.randrange(not stem, 25)))[: plan.longest - 1]
            sent.append(Sequence(prompt, min(len(prompt) + dice.randint(1, 20), plan.longest), Sampling()))
            scheduler.add(sent[-1])
        if sent and dice.random() < 0.03:
            scheduler.finish(dice.choice(sent))

        step = scheduler.plan()
        assert step or launched or all(sequence.finished for sequence in sent), "the scheduler is stuck"
        previous, launched = launched, step and (step, device.run(step))
        if previous:
            collect(*previous)

        assert_pages_accounted_for(scheduler)
        for sequence in scheduler.running:
            assert all(
                len(r) <= ring_pages(w, page_size) + ahead for r, w in zip(sequence.rings, plan.windows, strict=True)
            )
    assert scheduler.memory.pool.in_use == 0
    return counters


def test_random_traffic_gets_exact_results_and_loses_no_page():
    counters = sum(map(simulate, range(300)), Counter())
    assert min(counters[path] for path in ("preemptions", "checkpoint_restores", "replays")) > 50


@pytest.mark.parametrize("cached", [0, 300])
def test_the_work_of_a_step_does_not_grow_with_the_queue_or_the_cache(cached):
    def lines_run(waiting, cached):
        scheduler, _, _ = make_scheduler([None, 5], page_size=4, sequences=8, step_tokens=32, kv_pages=10**5)
        for index in range(cached):
            page = scheduler.memory.pool.allocate()
            scheduler.memory.pool.label(page, str(index).encode())
            scheduler.memory.pool.release([page])
        for index in range(waiting):
            scheduler.add(Sequence([index] * 10, 15, Sampling()))
        events = Counter()

        def trace(_frame, event, _argument):
            events[event] += 1
            return trace

        sys.settrace(trace)
        for _ in range(50):
            step = scheduler.plan()
            for sequence, draw in zip(step.sequences, step.draws, strict=True):
                sequence.tokens += [0] * len(draw)
                sequence.pending = 0
                if len(sequence.tokens) == sequence.limit:
                    scheduler.finish(sequence, reply_ended=True)
        sys.settrace(None)
        return events["line"]

    assert lines_run(1_000, 0) == lines_run(10_000, 100 * cached) > 0
