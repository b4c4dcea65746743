"""The grammar of a chat's whole reply: free reasoning, and then an answer or calls."""

from compiler.errors import RequestError
from compiler.frontend.call_grammar import arguments_schema, calls_grammar, text_and_calls_grammar
from compiler.frontend.lark import ANY_TEXT, Lark, either
from compiler.frontend.markers import ControlTokens
from compiler.frontend.reply_format import Messages
from compiler.frontend.reply_start import ReplyStart
from compiler.frontend.tool_choice import Chat
from compiler.quoting import quote

ANSWER = "answer"
"""The name of the subgrammar that the answer follows."""


def reply_grammar(control: ControlTokens, chat: Chat, start: ReplyStart, *, is_answer_free: bool) -> str:
    """Lark text. With tools on "auto", the reply is either calls or the answer. Only a free answer may have both."""
    lark = Lark(control)
    if chat.reply_format.messages:
        answer = ANY_TEXT if is_answer_free else f"@{ANSWER}"
        return lark.source(_messages(lark, chat, start, chat.reply_format.messages, answer))
    ending = _after_reasoning(lark, chat, is_answer_free=is_answer_free)
    reasoning = chat.reply_format.reasoning
    if reasoning is None or start.part == "answer":
        return lark.source(ending)
    thoughts = lark.text_until(reasoning.close, may_spell_tokens=True)
    if start.part == "undecided":
        thoughts = f"({lark.fixed(reasoning.open)} {thoughts})?"
    return lark.source(f"{thoughts} {ending}")


def _after_reasoning(lark: Lark, chat: Chat, *, is_answer_free: bool) -> str:
    calls = chat.call_format
    parallel = chat.parallel_tool_calls
    if calls is None or chat.tool_choice == "none":
        return f"@{ANSWER}"
    if chat.tool_choice == "required":
        return calls_grammar(lark, calls, chat.tools, parallel=parallel, may_be_bare=True)
    if is_answer_free:
        return text_and_calls_grammar(lark, calls, chat.tools, parallel=parallel)
    if calls.open is None:  # Beside an answer, only its marker tells a call apart.
        return f"@{ANSWER}"
    return either([f"@{ANSWER}", calls_grammar(lark, calls, chat.tools, parallel=parallel, may_be_bare=False)])


def _messages(lark: Lark, chat: Chat, start: ReplyStart, messages: Messages, answer: str) -> str:
    next_message = messages.end[0] + messages.start + messages.role
    bodies = {}
    if chat.tool_choice != "required":
        bodies[messages.channel + messages.answer_channel] = answer
    if chat.tool_choice != "none":
        for tool in chat.tools:
            bodies[messages.call_header.replace("{name}", tool.name)] = lark.json(arguments_schema(tool))
    last_message = lark.rule(either([f"{lark.fixed(key + messages.body)} {body}" for key, body in bodies.items()]))
    thoughts = f"{lark.text_until(next_message, may_spell_tokens=True)} {last_message}"
    if start.part == "reasoning":
        return thoughts
    if start.part == "answer":
        return f"{lark.fixed(next_message)} {last_message}" if chat.tool_choice == "required" else answer
    bodies[messages.channel + messages.reasoning_channel] = thoughts
    options = [
        f"{lark.fixed(header.removeprefix(start.header) + messages.body)} {body}"
        for header, body in bodies.items()
        if header.startswith(start.header)
    ]
    if not options:
        raise RequestError(f"the prompt ends in the header {quote(start.header)}, which the constraint cannot follow")
    return either(options)
