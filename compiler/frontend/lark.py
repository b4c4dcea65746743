"""Writes a grammar in llguidance's dialect of Lark. Each method returns an expression for use in a rule."""

import json
import re

import llguidance

from compiler.frontend.markers import ControlTokens
from compiler.frontend.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
# Space is allowed only after a separator, so that none can run into the text that follows the value.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def regex(pattern: str) -> str:
    """With the ASCII digits and word characters of JSON Schema."""
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        self._definitions: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in ({"start": start} | self._definitions).items())

    def rule(self, body: str = "") -> str:
        name = f"rule_{len(self._definitions)}"
        self.define(name, body)
        return name

    def define(self, name: str, body: str) -> None:
        """A recursive rule gets its name first, and its body later."""
        self._definitions[name] = body.strip() or '""'

    def fixed(self, text: str) -> str:
        """A format's text, in which a control token stands for itself."""
        parts = self._control.split(text)
        parts[::2] = map(literal, parts[::2])
        parts[1::2] = [f"<[{self._control.ids[name]}]>" for name in parts[1::2]]
        return " ".join(filter(None, parts))

    def json(self, schema: Schema) -> str:
        own_options = schema.get("x-guidance")
        options = (own_options if isinstance(own_options, dict) else {}) | _COMPACT
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def text_until(self, closing: str, body: str = ANY_TEXT, *, may_spell_tokens: bool = False) -> str:
        """Text that matches the terminal `body` and does not hold `closing`, and then `closing`.

        llguidance's lexer never backtracks, so the body and the text that starts `closing` are one terminal.
        """
        head = self._control.split(closing)[0]
        text = self.terminal(f"({self.without(closing, body, may_spell_tokens=may_spell_tokens)}) {literal(head)}")
        return f"{text} {self.fixed(closing[len(head) :])}"

    def without(self, marker: str, body: str, *, may_spell_tokens: bool) -> str:
        """The body of a terminal whose text matches `body` and does not hold `marker`."""
        head = self._control.split(marker)[0].strip()
        if may_spell_tokens and not head:
            return body
        excluded = re.sub(r"[^\w\s]", lambda mark: f"\\x{{{ord(mark[0]):x}}}", head or marker.strip())
        return f"{body} & ~{regex(f'(?s:.*){excluded}(?s:.*)')}"

    def terminal(self, body: str) -> str:
        name = f"TEXT_{len(self._definitions)}"
        self.define(name, body)
        return name
