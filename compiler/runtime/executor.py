"""Launches steps on the device, and never waits for them. It owns the cache and the sampler's state."""

import os
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

from compiler.kv.arrays import KV
from compiler.kv.batch import make_batch, mapping_room, pad_mappings
from compiler.kv.rows import Bucket
from compiler.lower.buckets import Buckets
from compiler.lower.program import Program, Weights
from compiler.runtime import sampler
from compiler.runtime.programs import MAPPINGS_PER_CALL, Handover, Key, Programs, Sampler, Scored, pack
from compiler.runtime.scheduler import Step


class Executor:
    _kv: KV
    _state: sampler.SamplerState

    def __init__(self, program: Program, weights: Weights, device: jax.Device, counters: Counter[str]) -> None:
        self._program, self._weights, self._device, self._counters = program, weights, device, counters
        self._plan = program.cache_plan
        self.buckets = Buckets(self._plan.sequences, program.options.step_tokens)
        self.programs = Programs(program, device, counters)
        self.needs_rehearsal = device.platform == "gpu"
        self._settings = np.zeros((self._plan.sequences, sampler.KNOBS - 2), np.int32)
        self._handovers: dict[int, Handover] = {}
        self._allocate()

    def discard(self) -> None:
        """Start the next step from an empty cache: one that failed may have taken the donated arrays with it."""
        for array in jax.tree.leaves((self._kv, self._state, self._handovers)):
            array.delete()
        self._handovers = {}

    def all_keys(self) -> list[Key]:
        samplers = {Sampler(bucket.rows, filters) for bucket in self.buckets.sampling for filters in (False, True)}
        return [*self.buckets, *samplers, "map_pages", "mark_seen"]

    def rehearse(self) -> None:
        """Run each bucket on no rows, so that a GPU has loaded its kernels and recorded its graph."""
        for bucket in self.buckets.sampling * 2:
            self._run(Step(), bucket, Sampler(bucket.rows, filters=False))
        jax.block_until_ready(self._state)
        self.needs_rehearsal = False

    def is_compiled(self, step: Step) -> bool:
        return all(key is None or key in self.programs for key in self._keys(step))

    def launch(self, step: Step) -> jax.Array | Scored:
        """Returns `[3, rows]`, on its way to the host: what `sampler.sample` gives, and the experts touched."""
        keys = self._keys(step)
        self.programs.compile(filter(None, keys))
        self._counters["steps"] += 1
        return self._run(step, *keys)

    def _keys(self, step: Step) -> tuple[Bucket, Sampler | None]:
        if step.scoring:
            return self.buckets.scoring, None
        bucket = self.buckets.smallest(len(step.rows), step.tokens)
        return bucket, Sampler(bucket.rows, any(sampler.needs_filters(each.sampling) for each in step.sequences))

    def _run(self, step: Step, bucket: Bucket, sampling: Sampler | None) -> jax.Array | Scored:
        if not self._handovers:
            self._allocate()
        self._prepare_slots(step)
        room = mapping_room(bucket, self._plan)
        for start in range(room, len(step.mappings), MAPPINGS_PER_CALL):
            overflow = pad_mappings(step.mappings[start : start + MAPPINGS_PER_CALL], MAPPINGS_PER_CALL)
            self._kv = self._kv._replace(tables=self.programs["map_pages"](self._kv.tables, overflow))
        knobs = sampler.make_knobs([row.sequence for row in step.rows], step.draws, self._settings, bucket.rows)
        packed = pack(make_batch(step.rows, step.mappings[:room], bucket, self._plan), knobs)
        handover = sampling and self._handovers[bucket.rows]
        self._kv, result = self.programs[bucket](self._weights, self._state.last, packed, self._kv, handover)
        if not sampling:
            return result
        self._handovers[bucket.rows] = result
        picks, self._state = self.programs[sampling](result, self._state)
        picks.copy_to_host_async()
        return picks

    def _prepare_slots(self, step: Step) -> None:
        for sequence in step.admitted:
            self._settings[sequence.slot] = sampler.settings_of(sequence)
            if sequence.sampling.repetition_penalty != 1:
                row = np.zeros(self._program.spec.vocab, bool)
                row[sequence.tokens] = True
                seen = self.programs["mark_seen"](self._state.seen, np.array(sequence.slot, np.int32), row)
                self._state = self._state._replace(seen=seen)

    def _allocate(self) -> None:
        handovers = {bucket.rows: self.programs.abstract_handover(bucket.rows) for bucket in self.buckets.sampling}
        shapes = self._program.abstract_kv, self.programs.abstract_state(), handovers
        zeros = jax.jit(lambda: jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes))
        with jax.default_device(self._device):
            self._kv, self._state, self._handovers = zeros()
        if os.environ.get("HOLES"):
            self._posts = [jax.device_put(np.zeros(2**16, np.int32)).block_until_ready() for _ in range(64)][1::2]
