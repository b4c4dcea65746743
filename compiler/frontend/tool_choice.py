"""What a chat says about its reply: the format, the tools on offer, and whether one must be called."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from compiler.errors import RequestError, warn
from compiler.frontend.reply_format import GENERIC_CALLS, ReplyFormat, ToolCalls
from compiler.quoting import quote
from compiler.spec.faults import suggest

type Choice = Literal["auto", "none", "required"]

_EXAMPLE = '{"type": "function", "function": {"name": "tide", "parameters": {...}}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: str
    """A JSON Schema, as text."""
    strict: bool = False
    """Its arguments must fit even if the model chooses to call it."""


@dataclass(frozen=True)
class Chat:
    reply_format: ReplyFormat
    tools: tuple[Tool, ...] = ()
    """Those that may be called. A named tool stands here alone, and is required."""
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True
    continues: bool = False
    """The prompt ends within the assistant's message."""

    @classmethod
    def of(cls, reply_format: ReplyFormat, template_arguments: Mapping[str, Any]) -> "Chat":
        tools = _tools(template_arguments.get("tools"))
        parallel = template_arguments.get("parallel_tool_calls")
        if not isinstance(parallel, bool | None):
            raise RequestError(f"parallel_tool_calls must be True or False, not {quote(parallel)}")
        choice: Any = template_arguments.get("tool_choice")
        if choice is None:
            choice = "auto"
        if choice not in ("auto", "none", "required"):
            tools = (_named_tool(choice, tools),)
            choice = "required"
            parallel = False
        if choice == "required" and not tools:
            raise RequestError("tool_choice is 'required', but there are no tools; pass `tools`")
        if tools and choice == "auto" and not (reply_format.tool_calls or reply_format.messages):
            warn(
                "this model's format of tool calls is not known, so they will stay in the text; "
                "pass `reply_format` to `compile`, or force a call with `tool_choice`"
            )
        continues = bool(template_arguments.get("continue_final_message"))
        return cls(reply_format, tools, choice, parallel is not False, continues)

    @property
    def call_format(self) -> ToolCalls | None:
        """How calls are marked in this reply, if it can have any and is not made of messages."""
        if not self.tools or self.reply_format.messages:
            return None
        if self.tool_choice == "required":
            return self.reply_format.tool_calls or GENERIC_CALLS
        return self.reply_format.tool_calls

    @property
    def constrains_calls(self) -> bool:
        """Whether a grammar is needed for the calls' sake."""
        if self.tool_choice != "auto":
            return self.tool_choice == "required"
        return any(tool.strict for tool in self.tools) and bool(self.call_format or self.reply_format.messages)

    @property
    def stops_at_first_call(self) -> bool:
        """Whether it is up to `ReplyParser.stopped` to keep the reply to one call. A grammar does if one is forced."""
        return bool(self.tools) and self.tool_choice == "auto" and not self.parallel_tool_calls


def _tools(given: object) -> tuple[Tool, ...]:
    if given is None:
        return ()
    if not isinstance(given, list | tuple):
        raise RequestError(f"tools must be a list such as [{_EXAMPLE}], not {quote(given)}")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given):
        tool = _tool(entry, index)
        if tools.setdefault(tool.name, tool) != tool:
            raise RequestError(f"two tools are called {quote(tool.name)}; rename one")
    return tuple(tools.values())


def _tool(entry: object, index: int) -> Tool:
    name = _function(entry).get("name")
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise RequestError(f"tool {index} must be a dict with a name, such as {_EXAMPLE}, not {quote(entry)}")
    parameters = _function(entry).get("parameters")
    if not isinstance(parameters, Mapping | None):
        raise RequestError(f"the parameters of tool {quote(name)} must be a JSON Schema, not {quote(parameters)}")
    strict = _function(entry).get("strict")
    if not isinstance(strict, bool | None):
        raise RequestError(f"`strict` of tool {quote(name)} must be True or False, not {quote(strict)}")
    try:
        return Tool(name, json.dumps(dict(parameters or {}), allow_nan=False), bool(strict))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the parameters of tool {quote(name)} must be plain JSON data: {error}") from None


def _function(entry: object) -> Mapping[str, Any]:
    """Templates take a function with or without OpenAI's wrapper."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _named_tool(choice: object, tools: tuple[Tool, ...]) -> Tool:
    name = choice if isinstance(choice, str) else _function(choice).get("name")
    if not isinstance(name, str):
        raise RequestError(
            "tool_choice must be 'auto', 'none', 'required', a tool's name, "
            f'or {{"type": "function", "function": {{"name": ...}}}}, not {quote(choice)}'
        )
    by_name = {tool.name: tool for tool in tools}
    if name not in by_name:
        raise RequestError(f"tool_choice names {quote(name)}, which is not among the tools; {suggest(name, by_name)}")
    return by_name[name]
