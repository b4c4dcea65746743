"""A model under its served name: what each endpoint answers, apart from how the request arrived."""

import time
from collections.abc import Callable
from http import HTTPStatus

from compiler.frontend.chat import render_chat
from compiler.frontend.model import Model
from compiler.frontend.server.body import Fields
from compiler.frontend.server.chat_fields import check_messages, read_messages, read_template_arguments
from compiler.frontend.server.choices import Json
from compiler.frontend.server.errors import ApiError
from compiler.frontend.server.generation import Generation
from compiler.frontend.server.jobs import Job, read_chat_job, read_completion_job
from compiler.frontend.server.vocabulary import Vocabulary
from compiler.quoting import quote
from compiler.token_ids import as_token_ids

JOB_READERS: dict[str, Callable[[Fields, Model], Job]] = {
    "/v1/chat/completions": read_chat_job,
    "/v1/completions": read_completion_job,
}


class Service:
    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.name = name
        self._vocabulary = Vocabulary(model.tokenizer)
        self._created = int(time.time())

    def read_job(self, path: str, body: Json) -> Job:
        return JOB_READERS[path](self._fields(body), self.model)

    def generation(self, job: Job) -> Generation:
        return Generation(job, self.model, self.name, self._vocabulary)

    def model_card(self, name: str) -> Json:
        self._check_name(name)
        longest = self.model.program.cache_plan.longest
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "specjit",
            "max_model_len": longest,
        }

    # OpenAI has no endpoints for a tokenizer. These three follow vLLM's, which lm-evaluation-harness uses.

    def tokenize(self, body: Json) -> Json:
        fields = self._fields(body)
        tokenizer = self.model._tokenizer
        if "messages" in fields:
            messages = read_messages(fields)
            arguments = read_template_arguments(fields, tokenizer)
            check_messages(messages, tokenizer, arguments)
            fields.allow_only("add_special_tokens", False)
            fields.finish()
            tokens = render_chat(tokenizer, messages, arguments)
        else:
            text = fields.take("prompt")
            add_special_tokens = fields.take("add_special_tokens", True)
            fields.finish()
            if text is None:
                raise ApiError("give a prompt or messages to tokenize", param="prompt")
            tokens = tokenizer.encode(text, "the prompt", templated=not add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self.model.program.cache_plan.longest}

    def detokenize(self, body: Json) -> Json:
        fields = self._fields(body)
        tokens = as_token_ids(fields.take_unchecked("tokens"), self.model.program.spec.vocab, "tokens")
        fields.finish()
        self.model._tokenizer.require_backend("/detokenize")
        return {"prompt": self._vocabulary.decode(tokens)}

    def tokenizer_info(self) -> Json:
        tokenizer = self.model._tokenizer
        tokenizer.require_backend("/tokenizer_info")
        return {**tokenizer.special_tokens, "chat_template": tokenizer.chat_templates.get("default")}

    def _fields(self, body: Json) -> Fields:
        fields = Fields(body)
        self._check_name(fields.take("model", self.name))
        return fields

    def _check_name(self, name: str) -> None:
        if name != self.name:
            message = f"the model here is {quote(self.name)}, not {quote(name)}"
            raise ApiError(message, HTTPStatus.NOT_FOUND, param="model", code="model_not_found")
