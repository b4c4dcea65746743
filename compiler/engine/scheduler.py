"""Decides what each step runs: the oldest sequences first, and new ones while tokens and memory last."""

from collections import Counter, deque
from dataclasses import dataclass, field

from compiler.engine.cache_manager import Memory
from compiler.engine.sequence import Sequence
from compiler.state.plan import MOST_BURST_ROWS
from compiler.state.rows import LAST_SAMPLED, PageMapping, Row


@dataclass
class Step:
    sequences: list[Sequence] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    draws: list[range] = field(default_factory=list)
    """For each row, which tokens of its reply it samples: none before its prompt is through, and several in a burst."""
    tokens: int = 0
    admitted: list[Sequence] = field(default_factory=list)
    mappings: list[PageMapping] = field(default_factory=list)

    @property
    def scoring(self) -> bool:
        return self.sequences[0].scoring


class Scheduler:
    """It plans ahead of the running step, so a sequence's newest token may exist on the device alone."""

    def __init__(
        self, memory: Memory, counters: Counter[str], *, step_tokens: int, scoring_tokens: int, burst: int = 1
    ) -> None:
        self.memory, self._counters = memory, counters
        self._step_tokens, self._scoring_tokens, self._burst = step_tokens, scoring_tokens, burst
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self._scoring: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def plan(self) -> Step | None:
        """The next step, which the caller must launch. None if all that is left is to wait for the last one."""
        step = Step()
        if not self._scoring and self._continue_running(step):
            self._admit_waiting(step)
        if self._scoring and not step.rows and self._scoring.computed < len(self._scoring.tokens):
            self._schedule(step, self._scoring, self._scoring_tokens)  # Alone: the step returns every token's logits.
        if not step.rows:
            return None
        if step.tokens == len(step.rows) <= MOST_BURST_ROWS:
            self._add_burst(step)
        for sequence in step.sequences:
            self.memory.turn_rings(sequence)
        step.mappings = self.memory.take_mappings()
        return step

    def finish(self, sequence: Sequence, *, reply_ended: bool = False) -> None:
        """A waiting sequence stays in the queue, and is dropped when it reaches the front."""
        sequence.finished = True
        if sequence is self._scoring:
            self._scoring = None
        if sequence in self.running:
            del self.running[sequence]
            self.memory.release(sequence, reply_ended=reply_ended)

    def retry(self, sequence: Sequence) -> None:
        """Compute it again without the prefix cache, which forgets its pages."""
        if sequence in self.running:
            self._requeue(sequence)
        self.memory.prefixes.evict(sequence)
        sequence.retried, sequence.discard_pending, sequence.cached_tokens = True, True, 0

    def recompute_all(self) -> None:
        """Forget all keys and values. Running sequences compute theirs again, and go on."""
        for sequence in reversed(list(self.running)):
            if not sequence.scoring:  # It shares no page, and its caller has the first results already.
                self._requeue(sequence)
        self.memory.prefixes.clear()

    def _continue_running(self, step: Step) -> bool:
        """Returns whether memory sufficed for all."""
        before = len(self.running)
        for sequence in list(self.running):
            if len(sequence.tokens) + sequence.pending >= sequence.limit or step.tokens == self._step_tokens:
                continue
            while sequence in self.running and not self._schedule(step, sequence, self._step_tokens - step.tokens):
                self._preempt_youngest()
        return len(self.running) == before

    def _add_burst(self, step: Step) -> None:
        """Let each row go on for as long as its reply and the free pages allow."""
        for index, (sequence, draws) in enumerate(zip(step.sequences, step.draws, strict=True)):
            more = min(self._burst - 1, sequence.limit - len(sequence.tokens) - sequence.pending) if draws else 0
            if more and self.memory.grow(sequence, sequence.computed + more):
                sequence.computed += more
                sequence.pending += more
                step.draws[index] = range(draws.start, draws.stop + more)

    def _preempt_youngest(self) -> None:
        self._requeue(next(reversed(self.running)))
        self._counters["preemptions"] += 1

    def _requeue(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.memory.release(sequence)
        self.waiting.appendleft(sequence)

    def _admit_waiting(self, step: Step) -> None:
        while self.waiting and step.tokens < self._step_tokens and not self._scoring:
            sequence = self.waiting[0]
            if sequence.finished:
                self.waiting.popleft()
                continue
            if sequence.pending or not self.memory.admit(sequence):
                return
            self.running[self.waiting.popleft()] = None
            sequence.discard_pending = False
            if sequence.scoring:
                self._scoring = sequence
            else:
                step.admitted.append(sequence)
                self._schedule(step, sequence, self._step_tokens - step.tokens)

    def _schedule(self, step: Step, sequence: Sequence, budget: int) -> bool:
        start = sequence.computed
        tokens = sequence.tokens[start : start + budget] or [LAST_SAMPLED]
        if not self.memory.grow(sequence, start + len(tokens)):
            return False
        assert sequence.slot is not None
        sequence.computed += len(tokens)
        samples = sequence.computed >= len(sequence.tokens) and not sequence.scoring
        sequence.pending += samples
        step.sequences.append(sequence)
        step.rows.append(Row(sequence.slot, start, tokens, sequence.origin, sequence.shared))
        draw = sequence.computed - sequence.prompt_length
        step.draws.append(range(draw, draw + 1) if samples else range(0))
        step.tokens += len(tokens)
        self.memory.publish(sequence, start)
        return True
