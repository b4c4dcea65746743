"""The life of one job: its requests to the model, and the response that their results make."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Self

from compiler.errors import RequestError
from compiler.frontend.model import Model
from compiler.frontend.server.choices import ChatChoice, Choice, Json, TextChoice
from compiler.frontend.server.jobs import Job
from compiler.frontend.server.sampling_fields import for_choice
from compiler.frontend.server.vocabulary import Vocabulary

as_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
"""Its text is ASCII, so no client can find a line break inside an event."""


class Generation:
    """An async context manager. Entering submits the requests, and leaving cancels those that are unfinished."""

    def __init__(self, job: Job, model: Model, model_name: str, vocabulary: Vocabulary) -> None:
        self._job = job
        self._model = model
        self._vocabulary = vocabulary
        self._choices: list[Choice] = []
        self._cancelled = False
        prefix = "chatcmpl" if job.chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model_name}

    async def __aenter__(self) -> Self:
        try:
            await asyncio.to_thread(self._submit)  # Templates, tokenizers and grammars can take a while.
        except BaseException:
            self._cancel()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel()

    async def response(self) -> Json:
        for choice in self._choices:
            await choice.request
        choices = await asyncio.to_thread(lambda: [choice.whole() for choice in self._choices])
        kind = "chat.completion" if self._job.chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self.usage()}

    async def stream(self, send: Callable[[str], Awaitable[None]]) -> None:
        """Sends each chunk as JSON text."""
        head: Json = self._head | {"object": "chat.completion.chunk" if self._job.chat else "text_completion"}
        if self._job.include_usage:
            head["usage"] = None
        opening = as_json(head).removesuffix("}") + ',"choices":['  # Encoded once, for every chunk.

        async def forward(choice: Choice) -> None:
            async for delta in choice.deltas():
                await send(opening + as_json(delta) + "]}")

        tasks = [asyncio.create_task(forward(choice)) for choice in self._choices]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if self._job.include_usage:
            await send(as_json(head | {"choices": [], "usage": self.usage()}))

    def usage(self) -> Json:
        """Once all are done. A prompt counts once, however many choices it has."""
        completions = [choice.completion() for choice in self._choices]
        firsts = completions[:: self._job.n]
        prompt_tokens = sum(completion.prompt_tokens for completion in firsts)
        completion_tokens = sum(len(completion.tokens) for completion in completions)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(completion.cached_tokens for completion in firsts)},
        }

    def _submit(self) -> None:
        job = self._job
        choice_type = ChatChoice if job.chat else TextChoice
        for index in range(job.choices):
            sampling = for_choice(job.sampling, index % job.n)
            try:
                request = self._model.submit(job.prompts[index // job.n], sampling, **job.template_arguments)
            except RequestError as error:
                if len(job.prompts) == 1:
                    raise
                raise type(error)(f"prompt {index // job.n}: {error}") from None
            self._choices.append(choice_type(job, index, request, self._vocabulary))
            if self._cancelled:  # A thread cannot be interrupted, so `_cancel` may have come too early for this one.
                request.cancel()
                return

    def _cancel(self) -> None:
        self._cancelled = True
        for choice in self._choices:
            choice.request.cancel()
