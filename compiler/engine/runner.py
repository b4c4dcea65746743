"""The model runner: launches steps, and never waits for them. It owns the arrays of the cache and the sampler."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from compiler.engine.keys import Key, MultiStep, PromptStep, SegmentStep
from compiler.engine.messages import Scores
from compiler.engine.programs import Programs
from compiler.engine.sampling.logprobs import Likeliest
from compiler.engine.sampling.programs import SamplerInput
from compiler.engine.sampling.sampler import Sampler
from compiler.engine.signatures import MAPPINGS_PER_CALL, Carry, PromptScores, pack
from compiler.engine.step import Step, steps_of_every_kind
from compiler.lower.program import Program, Weights
from compiler.state.arrays import KV
from compiler.state.batch import make_batch, mapping_room, pad_mappings
from compiler.state.plan import MAX_MULTI_STEP_ROWS, MULTI_STEP
from compiler.state.rows import Bucket
from pallas_kernels.prefilter import Prefilter

MULTI_STEP_PLATFORMS = {"gpu"}
"""Elsewhere a launch is cheap beside a step, and the empty forward passes at a reply's end are not."""


class Results(NamedTuple):
    """What a step gives, on its way to the host."""

    sampled: jax.Array
    """`[forward passes, 3, rows]`; see `sampling.programs.sample`."""
    likeliest: Likeliest | None = None
    prompt_scores: PromptScores | None = None


class ModelRunner:
    _kv: KV

    def __init__(self, program: Program, weights: Weights, counters: Counter[str]) -> None:
        self._program = program
        self.use_weights(weights)
        self._counters = counters
        self._plan = program.cache_plan
        self.devices = program._devices
        platform = self.devices.first.platform
        self.buckets = program._buckets
        self.programs = Programs(program)
        self.needs_warm_up = platform == "gpu"
        self.multi_step = MULTI_STEP if platform in MULTI_STEP_PLATFORMS else 1
        self._sampler = Sampler(program, self.programs.launch)
        self._allocate()
        self._spacers = [_leave_gaps(device) for device in self.devices.local if platform == "gpu"]

    def use_weights(self, weights: Weights) -> None:
        self.weights = weights
        self._prefilter: Prefilter | None = None
        """Made from the head when a step first needs it."""

    def discard(self) -> None:
        """Start the next step from an empty cache: one that failed may have taken the donated arrays with it."""
        for array in jax.tree.leaves((self._kv, self._sampler.arrays)):
            array.delete()
        self._allocated = False
        self._prefilter = None

    def close(self) -> None:
        """The weights are only let go of, since another model may share them."""
        self.discard()
        self.use_weights({})
        self._spacers = []

    def all_keys(self) -> list[Key]:
        steps = (
            key
            for bucket in self.buckets.sampling
            for step in steps_of_every_kind()
            for key in self._keys(step, bucket)
        )
        scoring = self.buckets.scoring, PromptStep(self.buckets.prompt_logprobs)
        others = ["map_pages", "prefilter"] if self._program._prefilter else ["map_pages"]
        return [*dict.fromkeys(steps), *scoring, *self._sampler.all_keys(), *others]

    def warm_up(self) -> None:
        """Run each bucket on no rows, so that a GPU has loaded its kernels and recorded its graph."""
        if self.programs.log is not None:
            self.programs.log.append(Step())  # A profile must not charge these launches to the step before.
        for bucket in self.buckets.sampling * 2:
            for step in steps_of_every_kind():
                self._launch(step, bucket, before_sampling=lambda: None)
        jax.block_until_ready(self._sampler.last)
        self.needs_warm_up = False

    def is_compiled(self, step: Step) -> bool:
        bucket = self._bucket(step)
        keys = list(self._keys(step, bucket))
        if not (step.scoring or isinstance(keys[0], MultiStep)):
            keys += self._sampler.keys(step, bucket.rows)
        return all(key in self.programs for key in keys)

    def run(self, step: Step, before_sampling: Callable[[], None]) -> Results | Scores:
        """With a constrained row, it calls `before_sampling` once the forward pass has been launched."""
        self._counters["steps"] += step.forward_passes
        log = self.programs.log
        if log is not None:
            log.append(step)
        with jax.profiler.StepTraceAnnotation(
            "step", step_num=self._counters["steps"], rows=len(step.rows), tokens=step.tokens, profiled=int(bool(log))
        ):
            results = self._launch(step, self._bucket(step), before_sampling)
        if isinstance(results, Results):
            for array in jax.tree.leaves(results):
                array.copy_to_host_async()
        return results

    def _bucket(self, step: Step) -> Bucket:
        if step.scoring:
            return self.buckets.scoring
        if step.prompt_logprobs:
            return self.buckets.prompt_logprobs
        return self.buckets.smallest(len(step.rows), step.tokens)

    def _keys(self, step: Step, bucket: Bucket) -> Sequence[Key]:
        """The programs of its forward pass: one, or one for each segment."""
        if step.prompt_logprobs:
            return [PromptStep(bucket)]
        if self.multi_step > 1 and bucket.decode and bucket.rows <= MAX_MULTI_STEP_ROWS and step.suits_multi_step:
            prefiltered = step.needs_only_argmax and self._program._prefilter is not None
            return [MultiStep(bucket, top_p="top_p" in step.stages, prefiltered=prefiltered)]
        if self._program._segments and not (bucket.decode or step.scoring):
            return self._segment_keys(bucket)
        return [bucket]

    def _segment_keys(self, bucket: Bucket) -> list[SegmentStep]:
        return [SegmentStep(bucket, segment) for segment in range(len(self._program._segments))]

    def _launch(self, step: Step, bucket: Bucket, before_sampling: Callable[[], None]) -> Results | Scores:
        if not self._allocated:
            self._allocate()
        sampler = self._sampler
        launch = self.programs.launch
        packed = self._prepare(step, bucket)
        key, *_ = self._keys(step, bucket)
        arguments = key, self.weights, sampler.last, packed, self._kv
        prompt_scores = None
        if isinstance(key, MultiStep):
            step.prefiltered = key.prefiltered
            if key.prefiltered and self._prefilter is None:
                self._prefilter = launch("prefilter", self.weights)
            (self._kv, sampler.last), sampled = launch(*arguments, self._prefilter if key.prefiltered else None)
            return Results(sampled)
        if step.scoring:
            self._kv, scores = launch(*arguments, None)
            return scores
        if step.prompt_logprobs:
            successors = _successors(step, bucket)
            self._kv, given, prompt_scores = launch(*arguments, sampler.inputs[bucket.rows], successors)
        elif isinstance(key, SegmentStep):
            given = self._launch_segments(bucket, packed)
        else:
            self._kv, given = launch(*arguments, sampler.inputs[bucket.rows])
        sampler.inputs[bucket.rows] = given
        if step.constrained:
            before_sampling()
        return Results(*sampler.sample(step, bucket.rows), prompt_scores)

    def _launch_segments(self, bucket: Bucket, packed: np.ndarray) -> SamplerInput:
        keys = self._segment_keys(bucket)
        self.programs.compile(keys)  # Together, so that XLA compiles one while the next is traced.
        *earlier, final = keys
        carry = Carry(packed)
        for key in earlier:
            carry = self._launch_segment(key, carry, None)
        return self._launch_segment(final, carry, self._sampler.inputs[bucket.rows])

    def _launch_segment(self, key: SegmentStep, carry: Carry, sampler_input: SamplerInput | None) -> Any:
        segment = self._program._segments[key.segment]
        arguments = segment.own_weights(self.weights), self._sampler.last, carry, segment.own_kv(self._kv)
        kv, result = self.programs.launch(key, *arguments, sampler_input)
        self._kv = KV(self._kv.states | kv.states, kv.tables)
        return result

    def _prepare(self, step: Step, bucket: Bucket) -> np.ndarray:
        """Sets up slots and block tables, and returns the step's input."""
        metadata = self._sampler.prepare(step, bucket.rows)
        room = mapping_room(bucket, self._plan)
        for start in range(room, len(step.mappings), MAPPINGS_PER_CALL):
            overflow = pad_mappings(step.mappings[start : start + MAPPINGS_PER_CALL], MAPPINGS_PER_CALL)
            self._kv = self._kv._replace(tables=self.programs.launch("map_pages", self._kv.tables, overflow))
        return pack(make_batch(step.rows, step.mappings[:room], bucket, self._plan), metadata)

    def _allocate(self) -> None:
        shapes = self._program.abstract_kv, self._sampler.abstract_arrays()
        self._kv, self._sampler.arrays = self.devices.zeros(shapes)
        self._allocated = True


def _successors(step: Step, bucket: Bucket) -> np.ndarray:
    """For each token of the step, the one that follows it in its prompt."""
    successors = np.zeros(bucket.tokens, np.int32)
    for sequence, place, positions in step.prompt_logprobs:
        successors[place : place + len(positions)] = sequence.tokens[positions.start + 1 : positions.stop + 1]
    return successors


def _leave_gaps(device: jax.Device) -> list[jax.Array]:
    """Arrays with small gaps between them, which the best-fit allocator then uses for each step's inputs and results.

    Without gaps these would shift the step's scratch memory, and XLA rewrites a CUDA graph whenever that moves.
    """
    arrays = [jax.device_put(np.zeros(2**16, np.int32), device).block_until_ready() for _ in range(64)]
    return arrays[1::2]
