"""Turns a caller's prompts into the engine's requests, and its outputs into results."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np
import tokenizers

from compiler.devices import bytes_per_device
from compiler.engine.broadcast import BroadcastLoop
from compiler.engine.engine import Engine
from compiler.engine.group import RequestGroup
from compiler.engine.lockstep import LockstepLoop
from compiler.engine.loop import EngineLoop
from compiler.engine.messages import EngineRequest, Output, Scores
from compiler.engine.weights import edited_weights, nonfinite_cause
from compiler.errors import NumericalError, RequestError, warn
from compiler.frontend.chat import Messages, render_chat
from compiler.frontend.completion import Completion, Piece
from compiler.frontend.grammar import Grammars
from compiler.frontend.prompts import Prompt, is_conversation, is_list_of_conversations, listed_prompts, prompt_tokens
from compiler.frontend.reply import Reply, group_of
from compiler.frontend.reply_format import ReplyFormat
from compiler.frontend.request import Request, has_failed
from compiler.frontend.sampling import Sampling
from compiler.frontend.tokenizer import Tokenizer
from compiler.frontend.tool_choice import Chat
from compiler.lifecycle import refuse_fork, using_jax
from compiler.lower.program import Program, Weights
from compiler.progress import progress
from compiler.quoting import quote

type Samplings = Sampling | Sequence[Sampling] | None

_PROGRESS_TOKENS = 8
_PROGRESS_SECONDS = 0.1
"""How often a reply of a batch reports to the progress bar, and how often the bar looks."""


class Model:
    def __init__(self, program: Program, weights: Weights, tokenizer: Tokenizer, reply_format: ReplyFormat) -> None:
        self.program = program
        self.weights = weights
        self._tokenizer = tokenizer
        self._reply_format = reply_format
        self._grammars = Grammars(tokenizer, program.spec.vocab)
        self._suppressed_token_ids = [
            token for token in tokenizer.suppressed_token_ids if 0 <= token < program.spec.vocab
        ]
        self._engine = Engine(program, dict(weights))
        self._loop = LockstepLoop(self._engine) if program._devices.spans_processes else EngineLoop(self._engine)
        self._request_ids = itertools.count()
        self._weights_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def tokenizer(self) -> tokenizers.Tokenizer | None:
        """None for weights without a `tokenizer.json`."""
        return self._tokenizer.backend

    @property
    def default_sampling(self) -> Sampling:
        """The checkpoint's generation config. A call that is given no `Sampling` uses `Sampling()`, not this."""
        return Sampling(**self._tokenizer.sampling_defaults)

    def generate(self, prompts: Sequence[Prompt], sampling: Samplings = None) -> list[Completion]:
        """Continue each prompt, under one `Sampling` or one for each. A lone prompt counts as a list of one."""
        tokens = [self._tokens(prompt, f"prompt {index}") for index, prompt in enumerate(listed_prompts(prompts))]
        return self._complete(tokens, sampling, None)

    @overload
    def chat(self, messages: Messages, sampling: Sampling | None = None, **template_arguments: Any) -> Completion: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], sampling: Samplings = None, **template_arguments: Any
    ) -> list[Completion]: ...

    def chat(self, messages: Any, sampling: Samplings = None, **template_arguments: Any) -> Any:
        """The assistant's next message, or a list of them for a list of conversations.

        Further arguments, such as `tools` or `reasoning_effort`, go to the chat template.
        """
        if not is_list_of_conversations(messages):
            tokens = self._render(messages, template_arguments)
            [completion] = self._complete([tokens], sampling, Chat.of(self._reply_format, template_arguments))
            return completion
        prompts = []
        for index, conversation in enumerate(messages):
            try:
                prompts.append(self._render(conversation, template_arguments))
            except RequestError as error:
                raise RequestError(f"conversation {index}: {error}") from None
        return self._complete(prompts, sampling, Chat.of(self._reply_format, template_arguments))

    def submit(self, prompt: Prompt | Messages, sampling: Sampling | None = None, **template_arguments: Any) -> Request:
        """Start the reply to a prompt, or to a list of messages. It tokenises them, but waits for no step."""
        request = self._new_request(prompt, sampling, template_arguments)
        self._submit(request._group)
        return request

    def stream(
        self, prompt: Prompt | Messages, sampling: Sampling | None = None, **template_arguments: Any
    ) -> Generator[Piece]:
        """The reply to a prompt, or to a list of messages, with a piece for each token. Closing it cancels it."""
        return self._stream(self._new_request(prompt, sampling, template_arguments))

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
        first = next((path for path, output in outputs.items() if not np.isfinite(output).all()), None)
        if first:
            warn(f"the results are NaN or infinite from {first} on")
        return outputs

    def warm_up(self) -> None:
        """Compile every program now, instead of each at its first use."""
        with using_jax():
            self._loop.warm_up()

    def stats(self) -> dict[str, float]:
        """The cache's state now, and counts since the model was compiled."""
        refuse_fork()
        self._loop.settle()
        counters = self._engine.counters
        scheduler = self._engine.scheduler
        running = len(scheduler.running)
        return {
            **scheduler.cache.stats(),
            "running": running,
            "waiting": max(0, len(scheduler.sequences) - running),
            "kv_bytes": bytes_per_device(self.program.abstract_kv),
            "weight_bytes": bytes_per_device(self.program.abstract_weights),
            "compilations": len(self._engine.runner.programs),
            "experts_per_layer": counters["experts_touched"] / max(1, counters["expert_layers"]),
            **{name: counters[name] for name in ("steps", "preemptions", "prefix_hits", "cached_tokens")},
        }

    def close(self) -> None:
        """Free the device. Requests that have not finished fail, and so does every later one."""
        with self._weights_lock:
            self._loop.close()
            self.weights = {}

    def _lead_or_follow(self) -> bool:
        """For a server. Every process of a mesh calls it, and only the first takes requests from then on.

        There it returns True. The others run the same steps, and return False once it has closed its model.
        """
        if not self.program._devices.spans_processes:
            return True
        self._loop.between_steps(lambda: self._engine.step(lambda _: None))  # Commits a step that is in flight.
        self._loop.retire()
        self._loop = loop = BroadcastLoop(self._engine, self._rebuild)
        if not loop.leads:
            loop.ended.result()
        return loop.leads

    def _rebuild(self, requests: list[EngineRequest], settings: Any) -> RequestGroup:
        replies = []
        for request, (sampling, chat) in zip(requests, settings, strict=True):
            constrained = request._replace(matcher=self._grammars.matcher(request.prompt, sampling, chat))
            replies.append(Reply(constrained, sampling, chat, self._tokenizer.backend))
        return group_of(replies)

    def _complete(self, prompts: list[list[int]], sampling: object, chat: Chat | None) -> list[Completion]:
        settings = list(sampling) if isinstance(sampling, list | tuple) else [sampling] * len(prompts)
        if len(settings) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts came with {len(settings)} Samplings; give one, or one for each")
        replies = [self._new_reply(*pair, chat, streamed=False) for pair in zip(prompts, settings, strict=True)]
        by_id = self._run(group_of(replies))
        completions: list[Completion | None] = []
        failed = []
        for index, reply in enumerate(replies):
            outputs = by_id[reply.request.id]
            if has_failed(outputs):
                failed.append(index)
                completions.append(None)
            else:
                self._check_end(reply, outputs)
                completions.append(reply.completion(outputs))
        if not failed:
            return [completion for completion in completions if completion]
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        error = self._failure(by_id[replies[failed[0]].request.id][-1], f"prompt {failed[0]}{others}")
        error.completions = completions
        raise error

    def _run(self, group: RequestGroup) -> dict[int, list[Output]]:
        """The outputs of each request, once all have finished. An interruption cancels them."""
        by_id = defaultdict(list)
        remaining = {request.id: request.max_length - len(request.prompt) for request in group.requests}
        seen = 0
        try:
            self._submit(group)
            with progress("Generating", sum(remaining.values())) as advance:
                while not group.closed or seen < len(group.outputs):
                    self._loop.wait(group, None, _PROGRESS_SECONDS)
                    outputs = group.outputs[seen:]
                    seen += len(outputs)
                    done = 0
                    for output in outputs:
                        by_id[output.request_id].append(output)
                        tokens = remaining[output.request_id] if output.end_reason else len(output.tokens)
                        remaining[output.request_id] -= tokens
                        done += tokens
                    advance(done)
        finally:
            self._loop.cancel(group)
        if group.error:
            raise group.error
        return by_id

    def _stream(self, request: Request) -> Generator[Piece]:
        try:
            self._submit(request._group)
            yield from request._pieces(token_by_token=True)
        finally:
            request.cancel()

    def _score(self, tokens: list[int]) -> list[Scores]:
        request = EngineRequest(next(self._request_ids), tokens, max_length=len(tokens), scoring=True)
        return [output.scores for output in self._run(RequestGroup([request]))[request.id] if output.scores]

    def _submit(self, group: RequestGroup) -> None:
        with using_jax(), self._weights_lock:
            self._adopt_edits()
        self._loop.submit(group)

    def _adopt_edits(self) -> None:
        """Gives the engine what a caller has put in `weights`. The caller holds `_weights_lock`."""
        self._loop.require_open()
        weights = edited_weights(self.weights, self._engine.runner.weights, self.program)
        if weights:
            self._loop.replace_weights(weights)
            self.weights.update(weights)

    def _check_end(self, reply: Reply, outputs: Sequence[Output]) -> None:
        if has_failed(outputs):
            raise self._failure(outputs[-1], "the prompt")
        plan = self.program.cache_plan
        wanted = min(len(reply.request.prompt) + reply.sampling.max_tokens, plan.context)
        if reply.finish_reason(outputs) == "length" and reply.request.max_length < wanted:
            warn(f"a reply ended when it filled the KV pool's {plan.longest} tokens; raise kv_pages")

    def _failure(self, last: Output, place: str) -> RequestError:
        if last.error is None:
            return self._numerical_error(place)
        error = RequestError(f"the reply to {place} failed: {last.error}")
        error.__cause__ = last.error
        return error

    def _numerical_error(self, place: str) -> NumericalError:
        with using_jax():
            cause = nonfinite_cause(self._engine.runner.weights, self.program.options.dtype)
        return NumericalError(f"the logits of {place} are NaN or infinite: {cause}")

    def _new_request(self, prompt: Any, sampling: object, arguments: Mapping[str, Any]) -> Request:
        if is_conversation(prompt):
            tokens = self._render(prompt, arguments)
            chat = Chat.of(self._reply_format, arguments)
        elif arguments:
            raise RequestError(f"{', '.join(arguments)}: template arguments need a list of messages")
        else:
            tokens = self._tokens(prompt, "the prompt")
            chat = None
        return Request(self._loop, self._new_reply(tokens, sampling, chat, streamed=True), self._check_end)

    def _new_reply(self, tokens: list[int], sampling: object, chat: Chat | None, *, streamed: bool) -> Reply:
        sampling = Sampling() if sampling is None else sampling
        if not isinstance(sampling, Sampling):
            raise RequestError(f"sampling must be a compiler.Sampling, not {quote(sampling)}")
        sampling._check_token_ids(self.program.spec.vocab)
        if sampling.stop:
            self._tokenizer.require_backend("Sampling.stop")
        plan = self.program.cache_plan
        max_length = min(len(tokens) + sampling.max_tokens, plan.longest)
        if len(tokens) == max_length < plan.context:
            raise RequestError(
                f"a prompt of {max_length} tokens leaves the KV pool no room for a reply; raise kv_pages"
            )
        end_tokens = frozenset() if sampling.ignore_eos else self._tokenizer.eos_token_ids
        request = EngineRequest(
            id=next(self._request_ids),
            prompt=tokens,
            max_length=max_length,
            sampling=sampling._for_engine(self._suppressed_token_ids),
            stop_token_ids=end_tokens.union(sampling.stop_token_ids or ()),
            output_interval=1 if streamed or sampling.stop else _PROGRESS_TOKENS,
            needs_confirmation=bool(sampling.stop),
            matcher=self._grammars.matcher(tokens, sampling, chat),
        )
        return Reply(request, sampling, chat, self._tokenizer.backend)

    def _render(self, messages: Messages, arguments: Mapping[str, Any]) -> list[int]:
        misplaced = arguments.keys() & Sampling.__annotations__
        if misplaced:
            raise RequestError(f"{min(misplaced)} would go to the chat template; pass it in a compiler.Sampling")
        return self._tokens(render_chat(self._tokenizer, messages, arguments), "the chat")

    def _tokens(self, prompt: Prompt, place: str) -> list[int]:
        return prompt_tokens(prompt, self._tokenizer, self.program, place)
