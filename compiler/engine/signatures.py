"""What each device program computes, and the shapes of its arguments."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.engine.keys import Key, MultiStep, PromptStep, SegmentStep
from compiler.engine.messages import Scores
from compiler.engine.sampling import gumbel, truncation
from compiler.engine.sampling.logprobs import Likeliest, likeliest, logprobs_of
from compiler.engine.sampling.metadata import WORDS, Metadata
from compiler.engine.sampling.programs import SamplerInput, SamplerKey, SamplerShapes, Signature, record
from compiler.lower.program import Program, Weights
from compiler.state.arrays import KV, map_pages
from compiler.state.batch import Batch, advance, last_tokens, make_batch, owners
from compiler.state.plan import MULTI_STEP
from compiler.state.rows import LAST_SAMPLED, Bucket
from pallas_kernels.hopper import constant_weights
from pallas_kernels.prefilter import Prefilter, make_prefilter

MAPPINGS_PER_CALL = 4096


class PromptScores(NamedTuple):
    logprobs: jax.Array
    """`[tokens]`."""
    likeliest: Likeliest


class Carry(NamedTuple):
    """What a segment takes from the one before it. The first takes only the step's input, from the host."""

    packed: jax.Array | np.ndarray
    stream: tuple[Any, ...] = ()
    experts_touched: tuple[jax.Array, ...] = ()
    """For each segment so far."""


def pack(batch: Batch, metadata: np.ndarray) -> np.ndarray:
    """Each array from the host costs an upload of its own, so all travel as one."""
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves((batch, metadata))])


class Signatures:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._shapes = SamplerShapes(program)

    def __getitem__(self, key: Key) -> Signature:
        match key:
            case Bucket():
                return self._step(key)
            case SegmentStep():
                return self._segment_step(key)
            case PromptStep():
                return self._prompt_step(key)
            case MultiStep():
                return self._multi_step(key)
            case SamplerKey():
                signature = self._shapes.signature(key)
                return signature._replace(function=jax.named_scope("sampling")(signature.function))
            case "prefilter":
                return self._prefilter()
            case _:
                tables = self._program.abstract_kv.tables
                return Signature(map_pages, (tables, self._shaped(MAPPINGS_PER_CALL, 3)), donated=(0,))

    def _step(self, bucket: Bucket) -> Signature:
        layout = self._layout(bucket)

        @_weights_as_arguments()
        def step(
            weights: Weights, last: jax.Array, packed: jax.Array, kv: KV, _: SamplerInput | None
        ) -> tuple[KV, Any]:
            batch, metadata = _step_input(packed, layout, last)
            [logits], kv, hidden, touched = self._program._run(weights, kv, batch)
            if bucket.every_logit:
                return kv, Scores(logits, jnp.stack(hidden))
            return kv, SamplerInput(logits, metadata, touched)

        sampler_input = None if bucket.every_logit else self._shapes.input(bucket.rows)
        return Signature(step, (*self._step_arguments(bucket), sampler_input), donated=(3, 4))

    def _segment_step(self, key: SegmentStep) -> Signature:
        """It traces the segments before it, since the kernels decide the shapes of what they hand on."""
        layout = self._layout(key.bucket)
        segment = self._program._segments[key.segment]
        is_last = segment is self._program._segments[-1]

        @_weights_as_arguments()
        def step(
            weights: Weights, last: jax.Array, carry: Carry, kv: KV, _: SamplerInput | None
        ) -> tuple[KV, Carry | SamplerInput]:
            batch, metadata = _step_input(carry.packed, layout, last)
            # Every segment maps the step's new pages. Doing so again changes nothing.
            stream, kv, _hidden, touched = self._program._run(
                weights, kv, batch, blocks=segment.blocks, stream=carry.stream
            )
            if is_last:
                [logits] = stream
                return kv, SamplerInput(logits, metadata, sum(carry.experts_touched, touched))
            return kv, Carry(carry.packed, tuple(stream), (*carry.experts_touched, touched))

        weights, last, packed, kv = self._step_arguments(key.bucket)
        if key.segment == 0:
            carry = Carry(packed)
        else:
            before = self._segment_step(SegmentStep(key.bucket, key.segment - 1))
            _, carry = jax.eval_shape(before.function, *before.arguments)
        sampler_input = self._shapes.input(key.bucket.rows) if is_last else None
        arguments = segment.own_weights(weights), last, carry, segment.own_kv(kv), sampler_input
        return Signature(step, arguments, donated=(3, 4))

    def _prompt_step(self, key: PromptStep) -> Signature:
        layout = self._layout(key.bucket)

        @_weights_as_arguments()
        def step(
            weights: Weights, last: jax.Array, packed: jax.Array, kv: KV, _: SamplerInput, successors: jax.Array
        ) -> tuple[KV, SamplerInput, PromptScores]:
            batch, metadata = _step_input(packed, layout, last)
            [logits], kv, _hidden, touched = self._program._run(weights, kv, batch)
            with jax.named_scope("sampling"):
                scores = PromptScores(logprobs_of(logits, successors), likeliest(logits))
                return kv, SamplerInput(logits[last_tokens(batch)], metadata, touched), scores

        sampler_input = self._shapes.input(key.bucket.rows)
        arguments = *self._step_arguments(key.bucket), sampler_input, self._shaped(key.bucket.tokens)
        return Signature(step, arguments, donated=(3, 4))

    def _multi_step(self, key: MultiStep) -> Signature:
        layout = self._layout(key.bucket)

        @_weights_as_arguments()
        def multi_step(
            weights: Weights, last: jax.Array, packed: jax.Array, kv: KV, prefilter: Prefilter | None
        ) -> tuple[Any, jax.Array]:
            batch, words = _unpack(packed, layout)
            first_metadata = Metadata.unpack(words)

            def step(carry: tuple[KV, jax.Array], iteration: jax.Array) -> tuple[Any, jax.Array]:
                kv, last = carry
                metadata = first_metadata.after(iteration)
                later = iteration > 0
                now = advance(batch, iteration, going=~later | (metadata.samples > 0))
                now = _with_last_sampled(now, last, where=later | (now.tokens == LAST_SAMPLED))
                [logits], kv, _, touched = self._program._run(weights, kv, now, prefilter)
                with jax.named_scope("sampling"):
                    sampled, last = record(_draw(key, logits, metadata), logits, metadata, last, touched)
                return (kv, last), sampled

            return lax.scan(step, (kv, last), jnp.arange(MULTI_STEP, dtype=jnp.int32))

        plan = self._program._prefilter
        arguments = *self._step_arguments(key.bucket), plan.arrays if plan and key.prefiltered else None
        return Signature(multi_step, arguments, donated=(1, 3))

    def _prefilter(self) -> Signature:
        plan = self._program._prefilter
        assert plan

        @jax.named_scope("sampling")
        def prefilter(weights: Weights) -> Prefilter:
            return make_prefilter(weights[plan.head], plan.arrays.after)

        return Signature(prefilter, (self._program.abstract_weights,))

    def _step_arguments(self, bucket: Bucket) -> tuple[Any, ...]:
        packed = self._shaped(pack(*self._layout(bucket)).size)
        return self._program.abstract_weights, self._shapes.last, packed, self._program.abstract_kv

    def _layout(self, bucket: Bucket) -> tuple[Batch, np.ndarray]:
        return make_batch([], [], bucket, self._program.cache_plan), np.zeros((WORDS, bucket.rows), np.int32)

    def _shaped(self, *shape: int) -> Any:
        return self._program._devices.shaped(shape, jnp.int32)


@contextlib.contextmanager
def _weights_as_arguments() -> Iterator[None]:
    """`constant_weights`, as a decorator."""
    with constant_weights(True):
        yield


def _step_input(packed: jax.Array | np.ndarray, layout: Any, last: jax.Array) -> tuple[Batch, jax.Array]:
    """The batch, with the tokens that only the device knows yet, and its sampling metadata."""
    batch, metadata = _unpack(packed, layout)
    return _with_last_sampled(batch, last, where=batch.tokens == LAST_SAMPLED), metadata


def _draw(key: MultiStep, logits: jax.Array, metadata: Metadata) -> jax.Array:
    if key.prefiltered:
        return jnp.argmax(logits, axis=1).astype(jnp.int32)
    cutoffs = truncation.top_p(logits, jnp.zeros(len(logits), jnp.uint32), metadata) if key.top_p else None
    return gumbel.draw(logits, cutoffs, metadata)


def _with_last_sampled(batch: Batch, last: jax.Array, where: jax.Array | np.ndarray) -> Batch:
    """Some tokens replaced by what their sequences sampled last."""
    row, _ = owners(batch)
    return replace(batch, tokens=jnp.where(where, last[batch.sequences[row]], batch.tokens))


def _unpack(packed: jax.Array | np.ndarray, layout: Any) -> Any:
    leaves, structure = jax.tree.flatten(layout)
    parts = jnp.split(packed, np.cumsum([leaf.size for leaf in leaves[:-1]]))
    return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)])
