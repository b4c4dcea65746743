"""The host's side of sampling: owns its arrays, and launches the stages that a step needs."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from compiler.engine.sampling.adjust import Adjustments, mask_words
from compiler.engine.sampling.grammars import next_masks
from compiler.engine.sampling.logprobs import Likeliest
from compiler.engine.sampling.metadata import SETTING_WORDS, encode_settings, pack_metadata
from compiler.engine.sampling.programs import SamplerInput, SamplerKey, SamplerShapes
from compiler.engine.sampling.stages import STAGES
from compiler.engine.step import Step, steps_of_every_kind
from compiler.lower.program import Program


class Sampler:
    last: jax.Array
    inputs: dict[int, SamplerInput]
    """By rows."""
    _adjustments: Adjustments
    _no_cutoffs: dict[int, jax.Array]

    def __init__(self, program: Program, launch: Callable[..., Any]) -> None:
        """`launch` calls the program of a key with the other arguments."""
        self._launch = launch
        self._vocab = program.spec.vocab
        self._slots = program.cache_plan.sequences
        self._shapes = SamplerShapes(program)
        self._rows = sorted({bucket.rows for bucket in program._buckets.sampling})
        self._settings = np.zeros((self._slots, SETTING_WORDS), np.int32)

    @property
    def arrays(self) -> Any:
        return self.last, self.inputs, self._adjustments, self._no_cutoffs

    @arrays.setter
    def arrays(self, arrays: Any) -> None:
        self.last, self.inputs, self._adjustments, self._no_cutoffs = arrays

    def abstract_arrays(self) -> Any:
        shapes = self._shapes
        inputs = {rows: shapes.input(rows) for rows in self._rows}
        return shapes.last, inputs, shapes.adjustments, {rows: shapes.cutoffs(rows) for rows in self._rows}

    def all_keys(self) -> list[SamplerKey]:
        keys = (key for rows in self._rows for step in steps_of_every_kind() for key in self.keys(step, rows))
        return [*dict.fromkeys(keys), SamplerKey("set_slot"), SamplerKey("set_masks")]

    @staticmethod
    def keys(step: Step, rows: int) -> list[SamplerKey]:
        stages = (SamplerKey(stage, rows) for stage in STAGES if stage in step.stages)
        return [SamplerKey("argmax" if step.greedy else "sample", rows), *stages]

    def prepare(self, step: Step, rows: int) -> np.ndarray:
        """Sets up the slots of the sequences that the step admits, and returns its metadata."""
        for sequence in step.admitted:
            reply = sequence.tokens[sequence.prompt_length :]
            self._settings[sequence.slot] = encode_settings(sequence.request, len(reply))
            if "adjust" in sequence.stages:
                own = Adjustments.of(sequence.request, reply, self._vocab)
                slot = np.array(sequence.slot, np.int32)
                self._adjustments = self._launch(SamplerKey("set_slot"), self._adjustments, slot, own)
        return pack_metadata([row.sequence for row in step.rows], step.samples, self._settings, rows)

    def sample(self, step: Step, rows: int) -> tuple[jax.Array, Likeliest | None]:
        """After the step's forward pass. Its constrained sequences must have all their earlier tokens by now."""
        given = self.inputs[rows]
        scores = given.logits
        cutoffs = self._no_cutoffs[rows]
        if "adjust" in step.stages:
            with jax.profiler.TraceAnnotation("grammar"):
                self._set_masks(step)
            scores, self._adjustments = self._launch(SamplerKey("adjust", rows), given, self.last, self._adjustments)
        if "top_k" in step.stages:
            cutoffs = self._launch(SamplerKey("top_k", rows), scores, cutoffs, given.metadata)
        if "top_p" in step.stages:
            cutoffs = self._launch(SamplerKey("top_p", rows), scores, cutoffs, given.metadata)
        if step.greedy:
            sampled, self.last = self._launch(SamplerKey("argmax", rows), given, scores, self.last)
        else:
            sampled, self.last = self._launch(SamplerKey("sample", rows), given, scores, cutoffs, self.last)
        if "top_logprobs" in step.stages:
            return sampled, self._launch(SamplerKey("top_logprobs", rows), given.logits)
        return sampled, None

    def _set_masks(self, step: Step) -> None:
        going = [sequence for sequence in step.constrained if sequence.slot is not None and not sequence.end_reason]
        for sequences in itertools.batched(going, self._shapes.masks_per_call):
            rows = np.full((self._shapes.masks_per_call, 1 + mask_words(self._vocab)), self._slots, np.int32)
            rows[: len(sequences), 0] = np.array([sequence.slot for sequence in sequences])
            rows[: len(sequences), 1:] = next_masks(list(sequences), self._vocab)
            self._adjustments = self._launch(SamplerKey("set_masks"), self._adjustments, rows)
