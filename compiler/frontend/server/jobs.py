"""Checks the body of a chat or completion request, and says what to generate for it."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from compiler.frontend.model import Model
from compiler.frontend.sampling import Sampling
from compiler.frontend.server.body import Fields
from compiler.frontend.server.chat_fields import (
    check_messages,
    may_choose_a_call,
    read_messages,
    read_template_arguments,
)
from compiler.frontend.server.errors import ApiError
from compiler.frontend.server.limits import (
    ALWAYS_ALLOWED_CHARACTERS,
    MAX_CHARACTERS_PER_TOKEN,
    MAX_CHOICES,
    check_limit,
)
from compiler.frontend.server.sampling_fields import read_sampling
from compiler.quoting import quote
from compiler.token_ids import as_token_ids

_COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""

# They bear on accounts, storage or speed, and never on the reply.
_WITHOUT_EFFECT = (
    "user",
    "safety_identifier",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
)
# Features that specjit lacks, with the values that ask nothing of them. The last four are vLLM's.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "use_beam_search": (False,),
}


@dataclass(frozen=True)
class Job:
    """It has `n` choices for each prompt, numbered prompt by prompt."""

    chat: bool
    prompts: list[Any]
    """Each is text, token ids or messages."""
    sampling: Sampling
    n: int
    stream: bool
    include_usage: bool
    return_token_ids: bool
    return_prompt_logprobs: bool
    template_arguments: dict[str, Any] = field(default_factory=dict)
    echo: bool = False
    drops_reply: bool = False
    """For `max_tokens=0`. The engine always generates, so it is asked for one token."""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


def read_chat_job(fields: Fields, model: Model) -> Job:
    messages = read_messages(fields)
    _check_length(json.dumps(messages, ensure_ascii=False), model, "messages")
    arguments = read_template_arguments(fields, model._tokenizer)
    check_messages(messages, model._tokenizer, arguments)
    if may_choose_a_call(arguments) and not (model._reply_format.tool_calls or model._reply_format.messages):
        raise ApiError(
            "this model's format of tool calls is not known, so they would stay in the text; "
            "force a call with tool_choice, or name the format with --reply-format",
            param="tools",
        )
    limit = _token_limit(fields, model, model.program.cache_plan.context)
    sampling = read_sampling(fields, model.default_sampling, max_tokens=max(limit, 1))
    if sampling.top_logprobs and not sampling.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
    fields.allow_only("echo", False)
    return _job(fields, [messages], sampling, chat=True, template_arguments=arguments, drops_reply=limit == 0)


def read_completion_job(fields: Fields, model: Model) -> Job:
    prompts = _prompts(fields.take_unchecked("prompt"), model.program.spec.vocab)
    for prompt in prompts:
        if isinstance(prompt, str):
            _check_length(prompt, model, "prompt")
    limit = _token_limit(fields, model, _COMPLETION_TOKENS)
    logprobs = fields.take("logprobs")
    echo = fields.take("echo", False)
    if echo:
        model._tokenizer.require_backend("echo")
    sampling = read_sampling(
        fields,
        model.default_sampling,
        max_tokens=max(limit, 1),
        logprobs=logprobs is not None,
        top_logprobs=logprobs or 0,
    )
    job = _job(fields, prompts, sampling, chat=False, echo=echo, drops_reply=limit == 0)
    if echo and sampling.logprobs:
        return dataclasses.replace(job, sampling=dataclasses.replace(sampling, prompt_logprobs=True))
    return job


def _job(fields: Fields, prompts: list[Any], sampling: Sampling, **specific: Any) -> Job:
    """Reads the fields that both endpoints have, and refuses whatever is left."""
    n = fields.take("n", 1)
    check_limit(len(prompts) * n, MAX_CHOICES, "choices in all", "prompt")
    stream = fields.take("stream", False)
    stream_options = Fields(fields.take("stream_options", {}), "stream_options.")
    include_usage = stream_options.take("include_usage", False)
    stream_options.ignore("include_obfuscation")
    stream_options.allow_only("continuous_usage_stats", False)
    stream_options.finish()
    return_token_ids = fields.take("return_token_ids", False)
    fields.allow_only("best_of", 1, n)
    fields.ignore(*_WITHOUT_EFFECT)
    for name, neutral in _UNSUPPORTED.items():
        fields.allow_only(name, *neutral)
    fields.finish()
    return Job(
        prompts=prompts,
        sampling=sampling,
        n=n,
        stream=stream,
        include_usage=include_usage,
        return_token_ids=return_token_ids,
        return_prompt_logprobs=sampling.prompt_logprobs,
        **specific,
    )


def _check_length(text: str, model: Model, param: str) -> None:
    context = model.program.cache_plan.context
    if len(text) > max(MAX_CHARACTERS_PER_TOKEN * context, ALWAYS_ALLOWED_CHARACTERS):
        message = f"{param} has {len(text):,} characters, but the context is {context} tokens; shorten it"
        raise ApiError(message, param=param, code="context_length_exceeded")


def _token_limit(fields: Fields, model: Model, unstated: int) -> int:
    stated = {fields.take("max_completion_tokens"), fields.take("max_tokens")} - {None}
    if len(stated) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ; give one", param="max_tokens")
    if stated:
        return stated.pop()
    return model.default_sampling.max_tokens if "max_tokens" in model._tokenizer.sampling_defaults else unstated


def _prompts(given: object, vocab: int) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    if not (isinstance(given, list) and given):
        raise ApiError(f"prompt must be text, token ids, or a list of either, not {quote(given)}", param="prompt")
    if not isinstance(given[0], str | list):
        return [as_token_ids(given, vocab, "the prompt")]
    check_limit(len(given), MAX_CHOICES, "entries", "prompt")
    return [
        prompt if isinstance(prompt, str) else as_token_ids(prompt, vocab, f"prompt {index}")
        for index, prompt in enumerate(given)
    ]
