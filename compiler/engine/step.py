"""The work of one step, as the scheduler gives it to the model runner."""

from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.engine.sampling.stages import MULTI_STEP_STAGES, STAGES, Stage
from compiler.engine.sequence import Sequence
from compiler.state.rows import PageMapping, Row


class PromptChunk(NamedTuple):
    """Tokens of a prompt whose successors' log-probabilities are wanted."""

    sequence: Sequence
    place: int
    """Of the first of them among the step's tokens."""
    positions: range


@dataclass
class Step:
    sequences: list[Sequence] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    samples: list[range] = field(default_factory=list)
    """For each row, which tokens of its reply it samples: none inside its prompt, and several in multi-step decode."""
    tokens: int = 0
    admitted: list[Sequence] = field(default_factory=list)
    mappings: list[PageMapping] = field(default_factory=list)
    stages: frozenset[Stage] = frozenset()
    """Of sampling, which one row or another needs."""
    greedy: bool = True
    """Whether every row that samples has a temperature of 0."""
    logprobs: bool = False
    """Whether a row that samples wants its log-probabilities."""
    constrained: list[Sequence] = field(default_factory=list)
    """Those that sample under a grammar."""
    prompt_logprobs: list[PromptChunk] = field(default_factory=list)
    experts_touched: list[int] = field(default_factory=list)
    """Once it has run: for each forward pass, the distinct experts of all layers."""
    prefiltered: bool = False
    """Once it has been launched: whether the head went through its pre-filter."""

    @property
    def scoring(self) -> bool:
        return bool(self.sequences) and self.sequences[0].request.scoring

    @property
    def suits_multi_step(self) -> bool:
        return self.stages <= MULTI_STEP_STAGES and not self.prompt_logprobs

    @property
    def needs_only_argmax(self) -> bool:
        return self.greedy and not (self.stages or self.logprobs)

    @property
    def forward_passes(self) -> int:
        """More than one in multi-step decode."""
        return max(1, *map(len, self.samples))


def steps_of_every_kind() -> list[Step]:
    """Between them, these empty steps launch every program that a bucket has."""
    sampled = [frozenset[Stage](), MULTI_STEP_STAGES, frozenset(STAGES)]
    return [Step(), *(Step(stages=stages, greedy=False) for stages in sampled)]
