"""Launches steps on the device, and never waits for them. It owns the cache and the compiled programs."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compiler.kv.arrays import KV, map_pages
from compiler.kv.batch import make_batch, mapping_room, owners, pad_mappings
from compiler.kv.rows import LAST_SAMPLED, Bucket
from compiler.lower.buckets import Buckets
from compiler.lower.program import Program, Weights
from compiler.runtime import sampler
from compiler.runtime.sampler import SamplerState
from compiler.runtime.scheduler import Step

_MAPPINGS_PER_CALL = 4096

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Tuning each matmul would take most of the compile time, and cuBLAS's own choices are as fast.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
}


class _Sampler(NamedTuple):
    rows: int
    filters: bool


type _Key = Bucket | _Sampler | str


class Executor:
    def __init__(self, program: Program, weights: Weights, device: jax.Device, counters: Counter[str]) -> None:
        self._program, self._weights, self._device, self._counters = program, weights, device, counters
        self._plan = program.cache_plan
        self.buckets = Buckets(self._plan.sequences, program.options.step_tokens)
        self._compiled: dict[_Key, Callable[..., Any]] = {}
        self._settings = np.zeros((self._plan.sequences, sampler.KNOBS - 2), np.int32)
        self._kv, self._state = self._new_state()
        self._abstract_state = jax.eval_shape(lambda state: state, self._state)

    def reset(self) -> None:
        """Start from an empty cache: a step that failed may have taken the donated arrays with it."""
        for array in jax.tree.leaves((self._kv, self._state)):
            array.delete()
        self._kv, self._state = self._new_state()

    def warm_up(self) -> None:
        samplers = {_Sampler(bucket.rows, filters) for bucket in self.buckets.sampling for filters in (False, True)}
        self._compile([*self.buckets, *samplers, "map_pages", "mark_seen"])

    def is_compiled(self, step: Step) -> bool:
        return all(key in self._compiled for key in self._keys(step))

    def launch(self, step: Step) -> jax.Array:
        """Returns what `sampler.sample` does, or for a scoring step the logits. The copy to the host is under way."""
        bucket, *samplers = keys = self._keys(step)
        assert isinstance(bucket, Bucket)
        self._compile(keys)
        self._prepare_slots(step)
        room = mapping_room(bucket, self._plan)
        for start in range(room, len(step.mappings), _MAPPINGS_PER_CALL):
            overflow = pad_mappings(step.mappings[start : start + _MAPPINGS_PER_CALL], _MAPPINGS_PER_CALL)
            self._kv = self._kv._replace(tables=self._call("map_pages", self._kv.tables, overflow))
        batch = make_batch(step.rows, step.mappings[:room], bucket, self._plan)
        knobs = sampler.make_knobs([row.sequence for row in step.rows], step.draws, self._settings, bucket.rows)
        # Each array from the host costs an upload of its own, so all travel as one.
        packed = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves((batch, knobs))])
        result, knobs, self._kv = self._call(bucket, self._weights, self._kv, self._state.last, packed)
        if samplers:
            result, self._state = self._call(samplers[0], result, knobs, self._state)
        result.copy_to_host_async()
        self._counters["steps"] += 1
        return result

    def _keys(self, step: Step) -> list[_Key]:
        if step.scoring:
            return [self.buckets.scoring]
        bucket = self.buckets.smallest(len(step.rows), step.tokens)
        return [bucket, _Sampler(bucket.rows, any(sampler.needs_filters(each.sampling) for each in step.sequences))]

    def _prepare_slots(self, step: Step) -> None:
        for sequence in step.admitted:
            self._settings[sequence.slot] = sampler.settings_of(sequence)
            if sequence.sampling.repetition_penalty != 1:
                seen = np.zeros(self._program.spec.vocab, bool)
                seen[sequence.tokens] = True
                slot = np.array(sequence.slot, np.int32)
                self._state = self._state._replace(seen=self._call("mark_seen", self._state.seen, slot, seen))

    def _new_state(self) -> tuple[KV, SamplerState]:
        slots, vocab = self._plan.sequences, self._program.spec.vocab
        with jax.default_device(self._device):
            return self._program.new_kv(), SamplerState(jnp.zeros(slots, jnp.int32), jnp.zeros((slots, vocab), bool))

    def _call(self, key: _Key, *arguments: Any) -> Any:
        if key not in self._compiled:
            self._compile([key])
        return self._compiled[key](*arguments)

    def _compile(self, keys: list[_Key]) -> None:
        """Tracing holds the interpreter, but XLA compiles one program while the next is traced."""
        if missing := [key for key in keys if key not in self._compiled]:
            options = GPU_COMPILER_OPTIONS if self._device.platform == "gpu" else None
            with ThreadPoolExecutor(os.cpu_count()) as pool, jax.default_device(self._device):
                jobs = {key: pool.submit(self._trace(key).lower().compile, options) for key in missing}
                self._compiled |= {key: job.result() for key, job in jobs.items()}
            self._counters["compilations"] += len(missing)

    def _trace(self, key: _Key) -> jax.stages.Traced:
        program, state, shaped = self._program, self._abstract_state, jax.ShapeDtypeStruct
        match key:
            case Bucket():
                layout = make_batch([], [], key, self._plan), np.zeros((sampler.KNOBS, key.rows), np.int32)
                packed = shaped((sum(leaf.size for leaf in jax.tree.leaves(layout)),), jnp.int32)

                def step(weights: Weights, kv: KV, last: jax.Array, packed: jax.Array) -> tuple[Any, ...]:
                    batch, knobs = _unpack(packed, layout)
                    latest = last[batch.sequences[owners(batch)[0]]]
                    batch = replace(batch, tokens=jnp.where(batch.tokens == LAST_SAMPLED, latest, batch.tokens))
                    logits, kv = program.step(weights, kv, batch)
                    return logits, knobs, kv

                return jax.jit(step, donate_argnums=1).trace(
                    program.abstract_weights, program.abstract_kv, state.last, packed
                )
            case _Sampler(rows, filters):
                sample = jax.jit(sampler.sample, static_argnames="filters", donate_argnames="state")
                logits, knobs = (
                    shaped((rows, program.spec.vocab), jnp.float32),
                    shaped((sampler.KNOBS, rows), jnp.int32),
                )
                return sample.trace(logits, knobs, state, filters=filters)
            case "map_pages":
                mappings = shaped((_MAPPINGS_PER_CALL, 3), jnp.int32)
                return jax.jit(map_pages, donate_argnums=0).trace(program.abstract_kv.tables, mappings)
            case _:
                mark_seen = jax.jit(lambda seen, slot, row: seen.at[slot].set(row), donate_argnums=0)
                return mark_seen.trace(state.seen, shaped((), jnp.int32), shaped((program.spec.vocab,), bool))


def _unpack(packed: jax.Array, layout: Any) -> Any:
    leaves, structure = jax.tree.flatten(layout)
    parts = jnp.split(packed, np.cumsum([leaf.size for leaf in leaves[:-1]]))
    return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)])
