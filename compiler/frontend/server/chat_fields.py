"""Reads a chat request's messages, and the fields that go to the chat template."""

import json
from typing import Any

from compiler.frontend.chat import choose_template, unread_arguments
from compiler.frontend.dialect import ROLES, drops_role
from compiler.frontend.server.body import Fields
from compiler.frontend.server.errors import ApiError
from compiler.frontend.server.limits import MAX_SCHEMA_CHARACTERS, check_limit
from compiler.frontend.template import ChatTemplate
from compiler.frontend.tokenizer import Tokenizer
from compiler.quoting import quote, shortened

_SWITCHES = ("add_generation_prompt", "continue_final_message")
_OWN_FIELDS = ("messages", "tools", "tool_choice", "parallel_tool_calls")
# A template is a program, so none may come from a client. The other names are those of `Model.submit`'s parameters.
_RESERVED = ("chat_template", "self", "prompt", "sampling")


def read_messages(fields: Fields) -> list[dict[str, Any]]:
    messages = fields.take("messages")
    if not messages:
        raise ApiError('messages must be a list such as [{"role": "user", "content": "Hi"}]', param="messages")
    return messages


def check_messages(messages: list[dict[str, Any]], tokenizer: Tokenizer, arguments: dict[str, Any]) -> None:
    template = choose_template(tokenizer, arguments)
    for index, message in enumerate(messages):
        if fault := _message_fault(message, template):
            raise ApiError(f"message {index} {fault}", param="messages")


def _message_fault(message: dict[str, Any], template: ChatTemplate) -> str | None:
    """What a template would drop or garble with no error. A client sees no warning."""
    role = message.get("role")
    content = message.get("content")
    if isinstance(role, str) and drops_role(template, role):
        return f"has the role {quote(role)}, which the chat template leaves out; use one of {', '.join(ROLES)}"
    if role != "tool" and not isinstance(content, str | list | None):
        return f"must have text or a list of parts as its content, not {quote(content)}"
    for name in ("audio", "function_call"):
        if message.get(name) is not None:
            return f"has `{name}`, which is not supported; a message has text and `tool_calls`"
    return None


def read_template_arguments(fields: Fields, tokenizer: Tokenizer) -> dict[str, Any]:
    if "chat_template" in fields:
        raise ApiError("a request cannot supply a chat template; see --tokenizer", param="chat_template")
    tokenizer.require_backend("chat")
    if not tokenizer.chat_templates:
        raise ApiError("this model has no chat template; use /v1/completions", param="messages")
    arguments = _tool_arguments(fields)
    arguments |= {name: fields.take(name) for name in _SWITCHES if name in fields}
    arguments |= _reasoning_arguments(fields, tokenizer, arguments)
    for name, value in _keyword_arguments(fields).items():
        if arguments.setdefault(name, value) != value:
            raise ApiError(f"chat_template_kwargs.{name} contradicts another field", param="chat_template_kwargs")
    for name in unread_arguments(tokenizer, arguments):
        if name != "tools":
            raise ApiError(f"this model's chat template never reads {quote(name)}; leave it out", param=shortened(name))
        if may_choose_a_call(arguments):
            raise ApiError(
                "this model's chat template never reads tools, so the model would not see them; "
                "force a call with tool_choice, or serve a template that does with --tokenizer",
                param="tools",
            )
    return arguments


def _keyword_arguments(fields: Fields) -> dict[str, Any]:
    param = "chat_template_kwargs"
    arguments = fields.take(param, {})
    for name in arguments:
        if name in _RESERVED:
            raise ApiError(f"{param} cannot set {name}", param=param)
        if name in _OWN_FIELDS:
            raise ApiError(f"{param} cannot set {name}; it is a field of the request", param=param)
    return arguments


def _reasoning_arguments(fields: Fields, tokenizer: Tokenizer, others: dict[str, Any]) -> dict[str, Any]:
    """Many templates know no efforts, but have a switch that means the same as "none"."""
    effort = fields.take("reasoning_effort")
    if effort is None:
        return {}
    unread = unread_arguments(tokenizer, others | {"reasoning_effort": effort, "enable_thinking": False})
    if effort == "none" and "reasoning_effort" in unread and "enable_thinking" not in unread:
        return {"enable_thinking": False}
    return {"reasoning_effort": effort}


def _tool_arguments(fields: Fields) -> dict[str, Any]:
    tools = fields.take("tools")
    choice = fields.take_unchecked("tool_choice")
    parallel = fields.take("parallel_tool_calls")
    fields.allow_only("functions", [])
    fields.allow_only("function_call", "none", "auto")
    if not tools:
        if choice not in (None, "none", "auto"):
            raise ApiError(f"tool_choice={quote(choice)} needs tools", param="tool_choice")
        return {}
    for index, tool in enumerate(tools):
        if (kind := tool.get("type", "function")) != "function":
            raise ApiError(f"tool {index} has the type {quote(kind)}, but only functions are supported", param="tools")
    check_limit(len(json.dumps(tools, ensure_ascii=False)), MAX_SCHEMA_CHARACTERS, "characters", "tools")
    arguments = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    return {name: value for name, value in arguments.items() if value is not None}


def may_choose_a_call(arguments: dict[str, Any]) -> bool:
    """Whether there are tools, and it is the model that decides on calling one."""
    return "tools" in arguments and arguments.get("tool_choice", "auto") == "auto"
