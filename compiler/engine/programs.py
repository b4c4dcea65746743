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
from compiler.engine.sampler import SamplerState
from compiler.lower.program import Program, Weights
from compiler.state.arrays import KV, map_pages
from compiler.state.batch import Batch, advance, make_batch, owners
from compiler.state.plan import BURST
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
_ONE_ROW, _CPU_ONE_ROW_OPTIONS = Bucket(1, 1, decode=True), {"xla_cpu_experimental_ynn_fusion_type": ""}


class Sampler(NamedTuple):
    rows: int
    filters: bool


class Burst(NamedTuple):
    """Several decode steps, each with its sampling."""

    bucket: Bucket
    filters: bool


class Handover(NamedTuple):
    """What a step leaves for the sampler. It is donated to the next step of as many rows, so it never moves."""

    logits: jax.Array
    knobs: jax.Array
    experts_touched: jax.Array


class Scored(NamedTuple):
    """What a scoring step gives for each of its tokens."""

    logits: jax.Array | np.ndarray
    hidden: jax.Array | np.ndarray
    """`[blocks but the last, tokens, hidden]`."""


type Key = Bucket | Sampler | Burst | str


def pack(batch: Batch, knobs: np.ndarray) -> np.ndarray:
    """Each array from the host costs an upload of its own, so all travel as one."""
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves((batch, knobs))])


class Programs:
    def __init__(self, program: Program) -> None:
        self._program, self._devices = program, program._devices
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
            for job in [pool.submit(self._finish, key, self._lower(key)) for key in missing]:
                job.result()

    def _lower(self, key: Key) -> jax.stages.Lowered:
        with jax.default_device(self._devices.first):
            return self._trace(key).lower()

    def _finish(self, key: Key, lowered: jax.stages.Lowered) -> None:
        options = {"gpu": GPU_COMPILER_OPTIONS, "cpu": _CPU_ONE_ROW_OPTIONS if key == _ONE_ROW else None}
        self._compiled[key] = lowered.compile(options.get(self._devices.first.platform))

    def abstract_state(self) -> SamplerState:
        slots = self._program.cache_plan.sequences
        return SamplerState(self._shaped(slots), self._shaped(slots, self._program.spec.vocab, dtype=bool))

    def abstract_handover(self, rows: int) -> Handover:
        logits = self._shaped(rows, self._program.spec.vocab, dtype=jnp.float32)
        return Handover(logits, self._shaped(sampler.KNOBS, rows), self._shaped())

    def _trace(self, key: Key) -> jax.stages.Traced:
        state = self.abstract_state()
        match key:
            case Bucket():
                return self._trace_step(key)
            case Burst():
                return self._trace_burst(key)
            case Sampler(rows, filters):
                jitted = jax.jit(_named(key, sample), static_argnames="filters", donate_argnames="state")
                return jitted.trace(self.abstract_handover(rows), state, filters=filters)
            case "map_pages":
                tables = self._program.abstract_kv.tables
                return jax.jit(map_pages, donate_argnums=0).trace(tables, self._shaped(MAPPINGS_PER_CALL, 3))
            case _:
                row = self._shaped(self._program.spec.vocab, dtype=bool)
                return jax.jit(mark_seen, donate_argnums=0).trace(state.seen, self._shaped(), row)

    def _trace_step(self, bucket: Bucket) -> jax.stages.Traced:
        program, layout = self._program, self._layout(bucket)

        def step(weights: Weights, last: jax.Array, packed: jax.Array, kv: KV, _: Handover | None) -> tuple[KV, Any]:
            batch, knobs = _unpack(packed, layout)
            logits, kv, hidden, touched = program._run(weights, kv, _fed(batch, last, batch.tokens == LAST_SAMPLED))
            return kv, Scored(logits, jnp.stack(hidden)) if bucket.every_logit else Handover(logits, knobs, touched)

        handover = None if bucket.every_logit else self.abstract_handover(bucket.rows)
        return jax.jit(_named(bucket, step), donate_argnums=(3, 4), keep_unused=True).trace(
            program.abstract_weights,
            self.abstract_state().last,
            self._shaped(pack(*layout).size),
            program.abstract_kv,
            handover,
        )

    def _trace_burst(self, key: Burst) -> jax.stages.Traced:
        program, layout = self._program, self._layout(key.bucket)

        def burst(weights: Weights, packed: jax.Array, kv: KV, state: SamplerState) -> tuple[Any, jax.Array]:
            batch, knobs = _unpack(packed, layout)

            def step(carry: tuple[KV, SamplerState], turn: jax.Array) -> tuple[Any, jax.Array]:
                (kv, state), later = carry, turn > 0
                now = advance(batch, turn, going=~later | (turn < sampler.draws_in(knobs)))
                logits, kv, _, touched = program._run(
                    weights, kv, _fed(now, state.last, later | (now.tokens == LAST_SAMPLED))
                )
                [picks], state = sample(Handover(logits, knobs, touched), state, filters=key.filters, turn=turn)
                return (kv, state), picks

            return lax.scan(step, (kv, state), jnp.arange(BURST))

        arguments = (
            program.abstract_weights,
            self._shaped(pack(*layout).size),
            program.abstract_kv,
            self.abstract_state(),
        )
        return jax.jit(_named(key, burst), donate_argnums=(2, 3)).trace(*arguments)

    def _layout(self, bucket: Bucket) -> tuple[Batch, np.ndarray]:
        return make_batch([], [], bucket, self._program.cache_plan), np.zeros((sampler.KNOBS, bucket.rows), np.int32)

    def _shaped(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return self._devices.shaped(shape, dtype)


def name_of(key: Key) -> str:
    """As profiles show it."""
    match key:
        case Bucket(rows, tokens, decode, every_logit):
            return f"decode_{rows}" if decode else f"{'score' if every_logit else 'prefill'}_{rows}x{tokens}"
        case Burst(bucket, filters):
            return f"burst_{bucket.rows}{'_filtered' * filters}"
        case Sampler(rows, filters):
            return f"sample_{rows}{'_filtered' * filters}"
        case _:
            return key


def _named(key: Key, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def renamed(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    renamed.__name__ = renamed.__qualname__ = name_of(key)
    return renamed


def _fed(batch: Batch, last: jax.Array, where: jax.Array | np.ndarray) -> Batch:
    """Some tokens replaced by what their sequences sampled last."""
    return replace(batch, tokens=jnp.where(where, last[batch.sequences[owners(batch)[0]]], batch.tokens))


def sample(
    handover: Handover, state: SamplerState, *, filters: bool, turn: jax.Array | int = 0
) -> tuple[jax.Array, SamplerState]:
    """Picks `[1, 3, rows]`: what `sampler.sample` gives, then the experts touched."""
    with jax.named_scope("sampling"):
        picks, state = sampler.sample(handover.logits, handover.knobs, state, filters=filters, turn=turn)
        return jnp.concatenate([picks, jnp.full_like(picks[:1], handover.experts_touched)])[None], state


def mark_seen(seen: jax.Array, slot: jax.Array, row: jax.Array) -> jax.Array:
    return seen.at[slot].set(row)


def _unpack(packed: jax.Array, layout: Any) -> Any:
    leaves, structure = jax.tree.flatten(layout)
    parts = jnp.split(packed, np.cumsum([leaf.size for leaf in leaves[:-1]]))
    return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)])
