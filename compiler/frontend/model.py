"""Turns a caller's prompts into the engine's requests, and its replies into results."""

import contextlib
import secrets
import threading
from collections.abc import Generator, Mapping
from collections.abc import Sequence as Items
from typing import Any

import jax
import numpy as np

from compiler.devices import bytes_per_device
from compiler.engine.edits import edited_weights
from compiler.engine.engine import Call, Engine, News
from compiler.engine.lockstep import LockstepEngine
from compiler.engine.nonfinite import likely_cause
from compiler.engine.programs import Scored
from compiler.engine.sequence import Sequence
from compiler.errors import NumericalError, RequestError, warn
from compiler.frontend.chat import Messages, render_chat
from compiler.frontend.reply import Reply
from compiler.frontend.request import Completion, Piece, Sampling
from compiler.frontend.tokenizer import Tokenizer
from compiler.lifecycle import refuse_fork, using_jax
from compiler.lower.program import Program, Weights
from compiler.progress import progress
from compiler.quoting import quote
from compiler.token_ids import as_python_scalar, as_token_ids, is_integer

type Prompt = str | Items[int]

_COUNTERS = ("steps", "preemptions", "prefix_hits", "cached_tokens", "checkpoint_restores", "replays")


class Model:
    def __init__(self, program: Program, weights: Weights, tokenizer: Tokenizer) -> None:
        self.program, self.weights = program, weights
        self._tokenizer = tokenizer
        self._engine = (LockstepEngine if program._devices.spans_processes else Engine)(program, dict(weights))
        self._weights_lock = threading.Lock()

    def generate(self, prompts: Items[Prompt], sampling: Sampling | Items[Sampling] | None = None) -> list[Completion]:
        """Continue each prompt, under one `Sampling` or one for each. A lone prompt counts as a list of one."""
        if not hasattr(prompts, "__iter__") or getattr(prompts, "ndim", None) == 0:
            raise RequestError(f"prompts must be a list of texts or of lists of token ids, not {quote(prompts)}")
        given = np.asarray(prompts) if isinstance(prompts, jax.Array) else prompts
        listed: list[Any] = [given] if isinstance(given, str | bytes | Mapping) else list(given)
        if listed and is_integer(as_python_scalar(listed[0])):
            listed = [listed]
        settings = list(sampling) if isinstance(sampling, list | tuple) else [sampling] * len(listed)
        if len(settings) != len(listed):
            raise RequestError(f"{len(listed)} prompts came with {len(settings)} Samplings; give one, or one for each")
        tokens = [self._tokens(prompt, f"prompt {index}") for index, prompt in enumerate(listed)]
        return self._complete([self._request(*pair) for pair in zip(tokens, settings, strict=True)])

    def chat(self, messages: Messages, sampling: Sampling | None = None, **template_arguments: Any) -> Completion:
        """The assistant's next message. Further arguments, such as `reasoning_effort`, go to the chat template."""
        [completion] = self._complete([self._request(self._chat(messages, template_arguments), sampling, chat=True)])
        return completion

    def stream(
        self, prompt: Prompt | Messages, sampling: Sampling | None = None, **template_arguments: Any
    ) -> Generator[Piece]:
        """The reply to a prompt, or to a list of messages, piece by piece. Closing the stream cancels it."""
        given: Any = prompt
        chat = isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)
        if template_arguments and not chat:
            raise RequestError(f"{', '.join(template_arguments)}: template arguments need a list of messages")
        tokens = self._chat(given, template_arguments) if chat else self._tokens(given, "the prompt")
        return self._pieces(_call([self._request(tokens, sampling, chat=chat, streamed=True)]))

    def logits(self, prompt: Prompt) -> np.ndarray:
        """Float32 `[tokens, vocab]`: the scores of each token's successor, through the same paged steps."""
        tokens = self._tokens(prompt, "the prompt")
        logits = np.concatenate([chunk.logits for chunk in self._score(tokens)])[: len(tokens)]
        if not np.isfinite(logits).all():
            raise self._numerical_error("the prompt")
        return logits

    def layer_outputs(self, prompt: Prompt) -> dict[str, np.ndarray]:
        """Float32 results for each token, by spec path: `input`, `layers.0` and so on, then `output`, the logits."""
        tokens = self._tokens(prompt, "the prompt")
        chunks = [(*chunk.hidden, chunk.logits) for chunk in self._score(tokens)]
        blocks = zip(self.program.graph.blocks, zip(*chunks, strict=True), strict=True)
        outputs = {path: np.concatenate(parts)[: len(tokens)] for (path, _), parts in blocks}
        if first := next((path for path, output in outputs.items() if not np.isfinite(output).all()), None):
            warn(f"the results are NaN or infinite from {first} on")
        return outputs

    def warm_up(self) -> None:
        """Compile every program now, instead of each at its first use."""
        with using_jax():
            self._engine.warm_up()

    def stats(self) -> dict[str, float]:
        """The cache's state now, and counts since the model was compiled."""
        refuse_fork()
        self._engine.settle()
        memory, counters = self._engine.scheduler.memory, self._engine.counters
        return {
            "pages": memory.pool.size,
            "pages_in_use": memory.pool.in_use,
            "pages_cached": memory.pool.idle,
            "rings_in_use": len(self._engine.scheduler.running) if memory.ring_pools else 0,
            "checkpoints": len(memory.prefixes.checkpoints),
            "kv_bytes": bytes_per_device(self.program.abstract_kv),
            "weight_bytes": bytes_per_device(self.program.abstract_weights),
            "compilations": len(self._engine.executor.programs),
            "experts_per_layer": counters["experts_touched"] / max(1, counters["expert_layers"]),
        } | {name: counters[name] for name in _COUNTERS}

    def _complete(self, requests: list[tuple[Sequence, Reply]]) -> list[Completion]:
        call, shown = _call(requests), 0
        total = sum(sequence.limit - len(sequence.tokens) for sequence, _ in requests)
        with progress("Generating", total) as advance, contextlib.closing(self._serve(call)) as news:
            for _ in news:
                done = call.progress
                advance(done - shown)
                shown = done
        self._warn_if_cut_short(call)
        if not call.failed:
            return [reply.completion(sequence.cached_tokens or 0) for sequence, reply in requests]
        completions = [
            None if sequence in call.failed else reply.completion(sequence.cached_tokens or 0)
            for sequence, reply in requests
        ]
        first, more = completions.index(None), len(call.failed) - 1
        error = self._numerical_error(f"prompt {first} and {more} more" if more else f"prompt {first}")
        error.completions = completions
        raise error

    def _serve(self, call: Call) -> Generator[News]:
        with using_jax(), self._weights_lock:
            if weights := edited_weights(self.weights, self._engine.executor.weights, self.program):
                self._engine.replace_weights(weights)
                self.weights.update(weights)
        return self._engine.serve(call)

    def _numerical_error(self, place: str) -> NumericalError:
        with using_jax():
            cause = likely_cause(self._engine.executor.weights, self.program.options.dtype)
        return NumericalError(f"the logits of {place} are NaN or infinite: {cause}")

    def _score(self, tokens: list[int]) -> Generator[Scored]:
        call = Call({Sequence(tokens, len(tokens), Sampling(), scoring=True): None})
        with contextlib.closing(self._serve(call)) as news:
            yield from (chunk for chunk in news if isinstance(chunk, Scored))

    def _pieces(self, call: Call) -> Generator[Piece]:
        with contextlib.closing(self._serve(call)) as news:
            yield from (piece for piece in news if isinstance(piece, Piece))
        if call.failed:
            raise self._numerical_error("the prompt")
        self._warn_if_cut_short(call)

    def _warn_if_cut_short(self, call: Call) -> None:
        plan = self.program.cache_plan
        for sequence, reply in call.replies.items():
            wanted = min(sequence.prompt_length + sequence.sampling.max_tokens, plan.context)
            if reply and reply.finish_reason == "length" and sequence.limit < wanted:
                warn(f"a reply ended when it filled the KV pool's {plan.longest} tokens; raise kv_pages")

    def _request(
        self, tokens: list[int], sampling: object, *, chat: bool = False, streamed: bool = False
    ) -> tuple[Sequence, Reply]:
        sampling = Sampling() if sampling is None else sampling
        if not isinstance(sampling, Sampling):
            raise RequestError(f"sampling must be a compiler.Sampling, not {quote(sampling)}")
        limit = min(len(tokens) + int(sampling.max_tokens), self.program.cache_plan.longest)
        if len(tokens) == limit < self.program.cache_plan.context:
            raise RequestError(f"a prompt of {limit} tokens leaves the KV pool no room for a reply; raise kv_pages")
        seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        reply = Reply(self._tokenizer, tokens, sampling, chat=chat, streamed=streamed)
        return Sequence(tokens, limit, sampling, seed), reply

    def _chat(self, messages: Messages, arguments: Mapping[str, Any]) -> list[int]:
        if misplaced := arguments.keys() & Sampling.__annotations__:
            raise RequestError(f"{min(misplaced)} would go to the chat template; pass it in a compiler.Sampling")
        return self._tokens(render_chat(self._tokenizer, messages, arguments), "the chat")

    def _tokens(self, prompt: Prompt, place: str) -> list[int]:
        ids = self._tokenizer.encode(prompt, place) if isinstance(prompt, str) else prompt
        tokens, plan = as_token_ids(ids, self.program.spec.vocab, place), self.program.cache_plan
        if not tokens:
            raise RequestError(f"{place} is empty; give at least one token")
        if len(tokens) > plan.context:
            raise RequestError(f"{place} has {len(tokens)} tokens, but the context is {plan.context}; shorten it")
        if len(tokens) > plan.longest:
            raise RequestError(
                f"{place} has {len(tokens)} tokens, but the KV pool holds {plan.longest} "
                f"({plan.pages[0]} pages of {plan.page_size}); shorten it, or compile with more kv_pages"
            )
        return tokens


def _call(requests: list[tuple[Sequence, Reply]]) -> Call:
    """A prompt that fills the context has no room for a reply, and needs no step."""
    return Call({sequence: reply for sequence, reply in requests if len(sequence.tokens) < sequence.limit})
