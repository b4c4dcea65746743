"""Launches steps on the device, and never waits for them. It owns the cache and the sampler's state."""

from collections import Counter
from typing import Any

import jax
import numpy as np

from compiler.engine import sampler
from compiler.engine.programs import MAPPINGS_PER_CALL, Burst, Handover, Key, Programs, Sampler, Scored, pack
from compiler.engine.scheduler import Step
from compiler.lower.buckets import Buckets
from compiler.lower.program import Program, Weights
from compiler.state.arrays import KV
from compiler.state.batch import make_batch, mapping_room, pad_mappings
from compiler.state.plan import BURST, MOST_BURST_ROWS
from compiler.state.rows import Bucket

BURSTING_PLATFORMS = {"gpu"}
"""Elsewhere a launch is cheap beside a step, and the empty turns at a reply's end are not."""


class Executor:
    _kv: KV
    _state: sampler.SamplerState

    def __init__(self, program: Program, weights: Weights, counters: Counter[str]) -> None:
        self._program, self.weights, self._counters = program, weights, counters
        self._plan, self.devices, platform = program.cache_plan, program._devices, program._devices.first.platform
        self.buckets = Buckets(self._plan.sequences, program.options.step_tokens)
        self.programs = Programs(program)
        self.needs_rehearsal = platform == "gpu"
        self.burst = BURST if platform in BURSTING_PLATFORMS else 1
        self.log: list[Step | Key] | None = None
        """While a profile is taken: each step, then the programs that it launches."""
        self._settings = np.zeros((self._plan.sequences, sampler.SETTINGS), np.int32)
        self._handovers: dict[int, Handover] = {}
        self._allocate()
        self._posts = [_leave_gaps(device) for device in self.devices.local if platform == "gpu"]

    def discard(self) -> None:
        """Start the next step from an empty cache: one that failed may have taken the donated arrays with it."""
        for array in jax.tree.leaves((self._kv, self._state, self._handovers)):
            array.delete()
        self._handovers = {}

    def all_keys(self) -> list[Key]:
        keys = (key for bucket in self.buckets for filters in (False, True) for key in self._keys(bucket, filters))
        return [*dict.fromkeys(keys), "map_pages", "mark_seen"]

    def rehearse(self) -> None:
        """Run each bucket on no rows, so that a GPU has loaded its kernels and recorded its graph."""
        for bucket in self.buckets.sampling * 2:
            self._run(Step(), bucket, filters=False)
        jax.block_until_ready(self._state)
        self.needs_rehearsal = False

    def is_compiled(self, step: Step) -> bool:
        return all(key in self.programs for key in self._keys(*self._shape(step)))

    def launch(self, step: Step) -> jax.Array | Scored:
        """Returns the picks of each turn, `[turns, 3, rows]`, on their way to the host."""
        self._counters["steps"] += max(1, *map(len, step.draws))
        if self.log is not None:
            self.log.append(step)
        with jax.profiler.StepTraceAnnotation(
            "step", step_num=self._counters["steps"], rows=len(step.rows), tokens=step.tokens
        ):
            return self._run(step, *self._shape(step))

    def _shape(self, step: Step) -> tuple[Bucket, bool]:
        bucket = self.buckets.scoring if step.scoring else self.buckets.smallest(len(step.rows), step.tokens)
        return bucket, any(sampler.needs_filters(sequence.sampling) for sequence in step.sequences)

    def _keys(self, bucket: Bucket, filters: bool) -> list[Key]:
        if bucket.every_logit:
            return [bucket]
        if self.burst > 1 and bucket.decode and bucket.rows <= MOST_BURST_ROWS:
            return [Burst(bucket, filters)]
        return [bucket, Sampler(bucket.rows, filters)]

    def _run(self, step: Step, bucket: Bucket, filters: bool) -> jax.Array | Scored:
        weights, keys = self.weights, self._keys(bucket, filters)
        if not self._handovers:
            self._allocate()
        self._prepare_slots(step)
        room = mapping_room(bucket, self._plan)
        for start in range(room, len(step.mappings), MAPPINGS_PER_CALL):
            overflow = pad_mappings(step.mappings[start : start + MAPPINGS_PER_CALL], MAPPINGS_PER_CALL)
            self._kv = self._kv._replace(tables=self._call("map_pages", self._kv.tables, overflow))
        knobs = sampler.make_knobs([row.sequence for row in step.rows], step.draws, self._settings, bucket.rows)
        packed = pack(make_batch(step.rows, step.mappings[:room], bucket, self._plan), knobs)
        match keys:
            case [Burst() as burst]:
                (self._kv, self._state), picks = self._call(burst, weights, packed, self._kv, self._state)
            case [_, sampling]:
                self._kv, handover = self._call(
                    bucket, weights, self._state.last, packed, self._kv, self._handovers[bucket.rows]
                )
                self._handovers[bucket.rows] = handover
                picks, self._state = self._call(sampling, handover, self._state)
            case _:
                self._kv, scored = self._call(bucket, weights, self._state.last, packed, self._kv, None)
                return scored
        picks.copy_to_host_async()
        return picks

    def _call(self, key: Key, *arguments: Any) -> Any:
        if self.log is not None:
            self.log.append(key)
        return self.programs[key](*arguments)

    def _prepare_slots(self, step: Step) -> None:
        for sequence in step.admitted:
            self._settings[sequence.slot] = sampler.settings_of(sequence)
            if sequence.sampling.repetition_penalty != 1:
                row = np.zeros(self._program.spec.vocab, bool)
                row[sequence.tokens] = True
                seen = self._call("mark_seen", self._state.seen, np.array(sequence.slot, np.int32), row)
                self._state = self._state._replace(seen=seen)

    def _allocate(self) -> None:
        handovers = {bucket.rows: self.programs.abstract_handover(bucket.rows) for bucket in self.buckets.sampling}
        shapes = self._program.abstract_kv, self.programs.abstract_state(), handovers
        self._kv, self._state, self._handovers = self.devices.zeros(shapes)


def _leave_gaps(device: jax.Device) -> list[jax.Array]:
    """Arrays with small gaps between them, which the best-fit allocator then uses for each step's inputs and picks.

    Without gaps these would shift the step's scratch memory, and XLA rewrites a CUDA graph whenever that moves.
    """
    return [jax.device_put(np.zeros(2**16, np.int32), device).block_until_ready() for _ in range(64)][1::2]
