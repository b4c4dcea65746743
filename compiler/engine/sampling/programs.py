"""The programs that turn a step's logits into tokens, and the shapes of their arguments."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compiler.engine.sampling import adjust, gumbel, logprobs, truncation
from compiler.engine.sampling.adjust import Adjustments
from compiler.engine.sampling.metadata import WORDS, Metadata
from compiler.engine.sampling.stages import Stage
from compiler.lower.program import Program

_MASKS_PER_CALL = 32


class SamplerKey(NamedTuple):
    """Names one of these programs. Those that only write state have no rows."""

    name: Stage | Literal["sample", "argmax", "set_slot", "set_masks"]
    rows: int | None = None


class SamplerInput(NamedTuple):
    """What a step leaves for the sampler. It is donated to the next step of as many rows, so it never moves."""

    logits: jax.Array
    metadata: jax.Array
    experts_touched: jax.Array


class Signature(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()


class SamplerShapes:
    def __init__(self, program: Program) -> None:
        self._devices = program._devices
        self._vocab = program.spec.vocab
        slots = program.cache_plan.sequences
        self.masks_per_call = min(slots, _MASKS_PER_CALL)
        self.last = self._shaped(slots)
        """The token that each sequence sampled last."""
        empty = Adjustments.empty(self._vocab)
        self._one_slot = Adjustments(*(self._shaped(*each.shape, dtype=each.dtype) for each in empty))
        self.adjustments = Adjustments(*(self._shaped(slots, *each.shape, dtype=each.dtype) for each in empty))

    def input(self, rows: int) -> SamplerInput:
        logits = self._shaped(rows, self._vocab, dtype=jnp.float32)
        return SamplerInput(logits, self._shaped(WORDS, rows), self._shaped())

    def cutoffs(self, rows: int) -> Any:
        return self._shaped(rows, dtype=jnp.uint32)

    def signature(self, key: SamplerKey) -> Signature:
        if key.name == "set_slot":
            return Signature(adjust.set_slot, (self.adjustments, self._shaped(), self._one_slot), donated=(0,))
        if key.name == "set_masks":
            masks = self._shaped(self.masks_per_call, 1 + adjust.mask_words(self._vocab))
            return Signature(adjust.set_masks, (self.adjustments, masks), donated=(0,))
        assert key.rows is not None
        given = self.input(key.rows)
        cutoffs = self.cutoffs(key.rows)
        signatures = {
            "adjust": Signature(_adjust, (given, self.last, self.adjustments), donated=(2,)),
            "top_k": Signature(_top_k, (given.logits, cutoffs, given.metadata)),
            "top_p": Signature(_top_p, (given.logits, cutoffs, given.metadata)),
            "top_logprobs": Signature(logprobs.likeliest, (given.logits,)),
            "sample": Signature(_sample, (given, given.logits, cutoffs, self.last), donated=(3,)),
            "argmax": Signature(_argmax, (given, given.logits, self.last), donated=(2,)),
        }
        return signatures[key.name]

    def _shaped(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return self._devices.shaped(shape, dtype)


def record(
    tokens: jax.Array, logits: jax.Array, metadata: Metadata, last: jax.Array, experts_touched: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`[3, rows]`: the tokens, the bits of their log-probabilities and the experts touched; and the new `last`."""
    bits = lax.bitcast_convert_type(logprobs.logprobs_of(logits, tokens), jnp.int32)
    sampled = jnp.stack([tokens, bits, jnp.full_like(tokens, experts_touched)])
    return sampled, last.at[metadata.sampling_slot()].set(tokens, mode="drop")


def _sample(given: SamplerInput, scores: jax.Array, cutoffs: jax.Array, last: jax.Array) -> tuple[jax.Array, jax.Array]:
    metadata = Metadata.unpack(given.metadata)
    tokens = gumbel.draw(scores, cutoffs, metadata)
    sampled, last = record(tokens, given.logits, metadata, last, given.experts_touched)
    return sampled[None], last


def _argmax(given: SamplerInput, scores: jax.Array, last: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For a step of greedy rows. A random number for each logit would cost more than all the rest of sampling."""
    tokens = jnp.argmax(scores, axis=1).astype(jnp.int32)
    sampled, last = record(tokens, given.logits, Metadata.unpack(given.metadata), last, given.experts_touched)
    return sampled[None], last


def _adjust(given: SamplerInput, last: jax.Array, state: Adjustments) -> tuple[jax.Array, Adjustments]:
    return adjust.adjust(given.logits, Metadata.unpack(given.metadata), last, state)


def _top_k(scores: jax.Array, cutoffs: jax.Array, metadata: jax.Array) -> jax.Array:
    return truncation.top_k(scores, cutoffs, Metadata.unpack(metadata))


def _top_p(scores: jax.Array, cutoffs: jax.Array, metadata: jax.Array) -> jax.Array:
    return truncation.top_p(scores, cutoffs, Metadata.unpack(metadata))
