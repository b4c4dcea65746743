"""The model runner: launches steps, and never waits for them. It owns the arrays of the cache and the sampler."""

from collections import Counter
from typing import Any

import jax
import numpy as np

from compiler.engine import sampler
from compiler.engine.messages import Scores
from compiler.engine.programs import MAPPINGS_PER_CALL, Key, MultiStep, Programs, Sample, SamplerInput, pack
from compiler.engine.scheduler import Step
from compiler.lower.buckets import Buckets
from compiler.lower.program import Program, Weights
from compiler.state.arrays import KV
from compiler.state.batch import make_batch, mapping_room, pad_mappings
from compiler.state.plan import MAX_MULTI_STEP_ROWS, MULTI_STEP
from compiler.state.rows import Bucket

MULTI_STEP_PLATFORMS = {"gpu"}
"""Elsewhere a launch is cheap beside a step, and the empty forward passes at a reply's end are not."""


class ModelRunner:
    _kv: KV
    _state: sampler.SamplerState

    def __init__(self, program: Program, weights: Weights, counters: Counter[str]) -> None:
        self._program = program
        self.weights = weights
        self._counters = counters
        self._plan = program.cache_plan
        self.devices = program._devices
        platform = self.devices.first.platform
        self.buckets = Buckets(self._plan.sequences, program.options.step_tokens)
        self.programs = Programs(program)
        self.needs_warm_up = platform == "gpu"
        self.multi_step = MULTI_STEP if platform in MULTI_STEP_PLATFORMS else 1
        self.log: list[Step | Key] | None = None
        """While a profile is taken: each step, then the programs that it launches."""
        self._sampling_params = np.zeros((self._plan.sequences, sampler.PARAMS_WORDS), np.int32)
        self._sampler_inputs: dict[int, SamplerInput] = {}
        self._allocate()
        self._spacers = [_leave_gaps(device) for device in self.devices.local if platform == "gpu"]

    def discard(self) -> None:
        """Start the next step from an empty cache: one that failed may have taken the donated arrays with it."""
        for array in jax.tree.leaves((self._kv, self._state, self._sampler_inputs)):
            array.delete()
        self._sampler_inputs = {}

    def all_keys(self) -> list[Key]:
        keys = (key for bucket in self.buckets for filters in (False, True) for key in self._keys(bucket, filters))
        return [*dict.fromkeys(keys), "map_pages", "mark_seen"]

    def warm_up(self) -> None:
        """Run each bucket on no rows, so that a GPU has loaded its kernels and recorded its graph."""
        for bucket in self.buckets.sampling * 2:
            self._launch(Step(), bucket, filters=False)
        jax.block_until_ready(self._state)
        self.needs_warm_up = False

    def is_compiled(self, step: Step) -> bool:
        return all(key in self.programs for key in self._keys(*self._shape(step)))

    def run(self, step: Step) -> jax.Array | Scores:
        """Returns the sampled tokens `[forward passes, 3, rows]`, on their way to the host; or scores."""
        self._counters["steps"] += step.forward_passes
        if self.log is not None:
            self.log.append(step)
        with jax.profiler.StepTraceAnnotation(
            "step", step_num=self._counters["steps"], rows=len(step.rows), tokens=step.tokens
        ):
            return self._launch(step, *self._shape(step))

    def _shape(self, step: Step) -> tuple[Bucket, bool]:
        bucket = self.buckets.scoring if step.scoring else self.buckets.smallest(len(step.rows), step.tokens)
        return bucket, any(sampler.needs_filters(sequence.request.sampling) for sequence in step.sequences)

    def _keys(self, bucket: Bucket, filters: bool) -> list[Key]:
        if bucket.every_logit:
            return [bucket]
        if self.multi_step > 1 and bucket.decode and bucket.rows <= MAX_MULTI_STEP_ROWS:
            return [MultiStep(bucket, filters)]
        return [bucket, Sample(bucket.rows, filters)]

    def _launch(self, step: Step, bucket: Bucket, filters: bool) -> jax.Array | Scores:
        weights = self.weights
        if not self._sampler_inputs:
            self._allocate()
        self._prepare_slots(step)
        room = mapping_room(bucket, self._plan)
        for start in range(room, len(step.mappings), MAPPINGS_PER_CALL):
            overflow = pad_mappings(step.mappings[start : start + MAPPINGS_PER_CALL], MAPPINGS_PER_CALL)
            self._kv = self._kv._replace(tables=self._call("map_pages", self._kv.tables, overflow))
        slots = [row.sequence for row in step.rows]
        metadata = sampler.make_metadata(slots, step.samples, self._sampling_params, bucket.rows)
        packed = pack(make_batch(step.rows, step.mappings[:room], bucket, self._plan), metadata)
        match self._keys(bucket, filters):
            case [MultiStep() as multi_step]:
                (self._kv, self._state), sampled = self._call(multi_step, weights, packed, self._kv, self._state)
            case [_, sampling]:
                self._kv, sampler_input = self._call(
                    bucket, weights, self._state.last, packed, self._kv, self._sampler_inputs[bucket.rows]
                )
                self._sampler_inputs[bucket.rows] = sampler_input
                sampled, self._state = self._call(sampling, sampler_input, self._state)
            case _:
                self._kv, scores = self._call(bucket, weights, self._state.last, packed, self._kv, None)
                return scores
        sampled.copy_to_host_async()
        return sampled

    def _call(self, key: Key, *arguments: Any) -> Any:
        if self.log is not None:
            self.log.append(key)
        return self.programs[key](*arguments)

    def _prepare_slots(self, step: Step) -> None:
        for sequence in step.admitted:
            params = sequence.request.sampling
            self._sampling_params[sequence.slot] = sampler.encode_params(params)
            if params.repetition_penalty != 1:
                row = np.zeros(self._program.spec.vocab, bool)
                row[sequence.tokens] = True
                seen = self._call("mark_seen", self._state.seen, np.array(sequence.slot, np.int32), row)
                self._state = self._state._replace(seen=seen)

    def _allocate(self) -> None:
        sampler_inputs = {
            bucket.rows: self.programs.abstract_sampler_input(bucket.rows) for bucket in self.buckets.sampling
        }
        shapes = self._program.abstract_kv, self.programs.abstract_state(), sampler_inputs
        self._kv, self._state, self._sampler_inputs = self.devices.zeros(shapes)


def _leave_gaps(device: jax.Device) -> list[jax.Array]:
    """Arrays with small gaps between them, which the best-fit allocator then uses for each step's inputs and results.

    Without gaps these would shift the step's scratch memory, and XLA rewrites a CUDA graph whenever that moves.
    """
    arrays = [jax.device_put(np.zeros(2**16, np.int32), device).block_until_ready() for _ in range(64)]
    return arrays[1::2]
