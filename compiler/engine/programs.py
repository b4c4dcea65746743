"""The device programs that serving needs, each compiled once."""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.engine import sampler
from compiler.engine.messages import Scores
from compiler.engine.sampler import SamplerState
from compiler.lower.program import Program, Weights
from compiler.state.arrays import KV, map_pages
from compiler.state.batch import Batch, advance, make_batch, owners
from compiler.state.plan import MULTI_STEP
from compiler.state.rows import LAST_SAMPLED, Bucket

MAPPINGS_PER_CALL = 4096

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Tuning each matmul would take most of the compile time.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # XLA takes weights and KV that fill 80% of the card for a shortage, and recomputes values to no gain.
    "xla_disable_hlo_passes": "rematerialization",
}

# For a matrix times one vector, YNNPACK is slower than XLA's own loop, and can stall for a scheduler tick each time.
_ONE_ROW = Bucket(1, 1, decode=True)
_CPU_ONE_ROW_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


class Sample(NamedTuple):
    """The sampler alone, after a step of as many rows."""

    rows: int
    filters: bool


class MultiStep(NamedTuple):
    """Multi-step decode: several forward passes in one launch, each with its sampling."""

    bucket: Bucket
    filters: bool


class SamplerInput(NamedTuple):
    """What a step leaves for the sampler. It is donated to the next step of as many rows, so it never moves."""

    logits: jax.Array
    metadata: jax.Array
    experts_touched: jax.Array


type Key = Bucket | Sample | MultiStep | str
"""Names a program. A bucket stands for its forward pass."""


def pack(batch: Batch, metadata: np.ndarray) -> np.ndarray:
    """Each array from the host costs an upload of its own, so all travel as one."""
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves((batch, metadata))])


class Programs:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._devices = program._devices
        self._compiled: dict[Key, jax.stages.Compiled] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._compiled

    def __len__(self) -> int:
        return len(self._compiled)

    def __getitem__(self, key: Key) -> jax.stages.Compiled:
        if key not in self._compiled:
            self._finish(key, self._lower(key))
        return self._compiled[key]

    def compile(self, keys: Iterable[Key]) -> None:
        """Tracing holds the interpreter, but XLA compiles one program while the next is traced."""
        missing = [key for key in keys if key not in self._compiled]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [pool.submit(self._finish, key, self._lower(key)) for key in missing]
            for job in jobs:
                job.result()

    def _lower(self, key: Key) -> jax.stages.Lowered:
        with jax.default_device(self._devices.first):
            return self._trace(key).lower()

    def _finish(self, key: Key, lowered: jax.stages.Lowered) -> None:
        platform = self._devices.first.platform
        options: dict[str, Any] | None = None
        if platform == "gpu":
            options = GPU_COMPILER_OPTIONS
        elif platform == "cpu" and key == _ONE_ROW:
            options = _CPU_ONE_ROW_OPTIONS
        self._compiled[key] = lowered.compile(options)

    def abstract_state(self) -> SamplerState:
        slots = self._program.cache_plan.sequences
        return SamplerState(self._shaped(slots), self._shaped(slots, self._program.spec.vocab, dtype=bool))

    def abstract_sampler_input(self, rows: int) -> SamplerInput:
        logits = self._shaped(rows, self._program.spec.vocab, dtype=jnp.float32)
        return SamplerInput(logits, self._shaped(sampler.METADATA_WORDS, rows), self._shaped())

    def _trace(self, key: Key) -> jax.stages.Traced:
        state = self.abstract_state()
        match key:
            case Bucket():
                return self._trace_step(key)
            case MultiStep():
                return self._trace_multi_step(key)
            case Sample(rows, filters):
                jitted = jax.jit(_named(key, sample), static_argnames="filters", donate_argnames="state")
                return jitted.trace(self.abstract_sampler_input(rows), state, filters=filters)
            case "map_pages":
                tables = self._program.abstract_kv.tables
                return jax.jit(map_pages, donate_argnums=0).trace(tables, self._shaped(MAPPINGS_PER_CALL, 3))
            case _:
                row = self._shaped(self._program.spec.vocab, dtype=bool)
                return jax.jit(mark_seen, donate_argnums=0).trace(state.seen, self._shaped(), row)

    def _trace_step(self, bucket: Bucket) -> jax.stages.Traced:
        program = self._program
        layout = self._layout(bucket)

        def step(
            weights: Weights, last: jax.Array, packed: jax.Array, kv: KV, _: SamplerInput | None
        ) -> tuple[KV, Any]:
            batch, metadata = _unpack(packed, layout)
            batch = _with_last_sampled(batch, last, where=batch.tokens == LAST_SAMPLED)
            logits, kv, hidden, touched = program._run(weights, kv, batch)
            if bucket.every_logit:
                return kv, Scores(logits, jnp.stack(hidden))
            return kv, SamplerInput(logits, metadata, touched)

        sampler_input = None if bucket.every_logit else self.abstract_sampler_input(bucket.rows)
        return jax.jit(_named(bucket, step), donate_argnums=(3, 4), keep_unused=True).trace(
            program.abstract_weights,
            self.abstract_state().last,
            self._shaped(pack(*layout).size),
            program.abstract_kv,
            sampler_input,
        )

    def _trace_multi_step(self, key: MultiStep) -> jax.stages.Traced:
        program = self._program
        layout = self._layout(key.bucket)

        def multi_step(weights: Weights, packed: jax.Array, kv: KV, state: SamplerState) -> tuple[Any, jax.Array]:
            batch, metadata = _unpack(packed, layout)

            def step(carry: tuple[KV, SamplerState], iteration: jax.Array) -> tuple[Any, jax.Array]:
                kv, state = carry
                later = iteration > 0
                now = advance(batch, iteration, going=~later | (iteration < sampler.sample_counts(metadata)))
                now = _with_last_sampled(now, state.last, where=later | (now.tokens == LAST_SAMPLED))
                logits, kv, _, touched = program._run(weights, kv, now)
                sampler_input = SamplerInput(logits, metadata, touched)
                [sampled], state = sample(sampler_input, state, filters=key.filters, iteration=iteration)
                return (kv, state), sampled

            return lax.scan(step, (kv, state), jnp.arange(MULTI_STEP))

        arguments = (
            program.abstract_weights,
            self._shaped(pack(*layout).size),
            program.abstract_kv,
            self.abstract_state(),
        )
        return jax.jit(_named(key, multi_step), donate_argnums=(2, 3)).trace(*arguments)

    def _layout(self, bucket: Bucket) -> tuple[Batch, np.ndarray]:
        return make_batch([], [], bucket, self._program.cache_plan), np.zeros(
            (sampler.METADATA_WORDS, bucket.rows), np.int32
        )

    def _shaped(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return self._devices.shaped(shape, dtype)


def name_of(key: Key) -> str:
    """As profiles show it."""
    match key:
        case Bucket(decode=True):
            return f"decode_{key.rows}"
        case Bucket(every_logit=True):
            return f"score_{key.rows}x{key.tokens}"
        case Bucket():
            return f"prefill_{key.rows}x{key.tokens}"
        case MultiStep(bucket, filters):
            return f"multi_step_{bucket.rows}_filtered" if filters else f"multi_step_{bucket.rows}"
        case Sample(rows, filters):
            return f"sample_{rows}_filtered" if filters else f"sample_{rows}"
        case _:
            return key


def _named(key: Key, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def renamed(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    renamed.__name__ = renamed.__qualname__ = name_of(key)
    return renamed


def _with_last_sampled(batch: Batch, last: jax.Array, where: jax.Array | np.ndarray) -> Batch:
    """Some tokens replaced by what their sequences sampled last."""
    row, _ = owners(batch)
    return replace(batch, tokens=jnp.where(where, last[batch.sequences[row]], batch.tokens))


def sample(
    sampler_input: SamplerInput, state: SamplerState, *, filters: bool, iteration: jax.Array | int = 0
) -> tuple[jax.Array, SamplerState]:
    """Sampled tokens `[1, 3, rows]`: the two rows of `sampler.sample`, then the experts touched."""
    with jax.named_scope("sampling"):
        logits, metadata, experts_touched = sampler_input
        sampled, state = sampler.sample(logits, metadata, state, filters=filters, iteration=iteration)
        return jnp.concatenate([sampled, jnp.full_like(sampled[:1], experts_touched)])[None], state


def mark_seen(seen: jax.Array, slot: jax.Array, row: jax.Array) -> jax.Array:
    return seen.at[slot].set(row)


def _unpack(packed: jax.Array, layout: Any) -> Any:
    leaves, structure = jax.tree.flatten(layout)
    parts = jnp.split(packed, np.cumsum([leaf.size for leaf in leaves[:-1]]))
    return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)])
