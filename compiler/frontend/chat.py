"""Renders messages with a checkpoint's own Jinja template, in a sandbox."""

import functools
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence, Sized
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from compiler.errors import CheckpointError, RequestError
from compiler.frontend.tokenizer import Tokenizer
from compiler.quoting import quote

type Messages = Sequence[Mapping[str, Any]]

_MOST_SECONDS = 5
_MOST_CHARACTERS = 2**24


def render_chat(tokenizer: Tokenizer, messages: Messages, arguments: Mapping[str, Any]) -> list[int]:
    tokenizer.require_backend("chat")
    if tokenizer.chat_template is None:
        raise RequestError("this checkpoint has no chat template; use `generate` with a plain prompt")
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(
            f'messages must be a list such as [{{"role": "user", "content": "Hi"}}], not {quote(messages)}'
        )
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}):
            raise RequestError(f"message {index} must be a dict with a role and a content, not {quote(message)}")
    template = _compile(tokenizer.chat_template)
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **tokenizer.special_tokens}
    try:
        text = _render(template, defaults | dict(arguments) | {"messages": messages})
    except SecurityError as error:
        raise CheckpointError(
            f"the chat template breaks the limits of its sandbox ({error}); do not trust it"
        ) from None
    except Exception as error:  # A template is a program, and can fail in any way.
        raise RequestError(f"the chat template refuses these messages: {error}") from None
    return tokenizer.encode(text, "the chat", templated=True)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """The environment that published templates are written for."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag])
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
    except (SyntaxError, RecursionError) as error:  # Jinja leaves these to Python's compiler.
        raise CheckpointError(f"the chat template is not valid Jinja: {error}") from None


def _render(template: jinja2.Template, variables: dict[str, Any]) -> str:
    deadline = time.monotonic() + _MOST_SECONDS
    outer_trace = sys.gettrace()
    pieces = []
    size = 0

    def watch(*_: object) -> Any:
        if time.monotonic() > deadline:
            raise SecurityError(f"it ran for more than {_MOST_SECONDS} s")
        return watch

    sys.settrace(watch)  # Nothing else can interrupt a loop that calls nothing.
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            size += len(piece)
            if size > _MOST_CHARACTERS:
                raise SecurityError(f"it wrote more than {_MOST_CHARACTERS:,} characters")
    finally:
        sys.settrace(outer_trace)
    return "".join(pieces)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if isinstance(x, Sized) else abs(x) for x in (left, right)]
        repeats = isinstance(left, Sized) or isinstance(right, Sized)
        if (operator == "**" and max(sizes) > 1000) or (repeats and math.prod(sizes) > _MOST_CHARACTERS):
            raise SecurityError(f"the result of `{operator}` is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it stands for its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
