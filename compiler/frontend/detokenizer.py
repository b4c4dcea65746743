"""Turns a reply's tokens into text as they come, never giving out what might have to be taken back."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_BROKEN_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 4


class Decoder:
    """Decodes new tokens after the ones before them, since a token's text can depend on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._context, self._held = list(prompt[-_CONTEXT_TOKENS:]), list[int]()
        if self._decode(self._context).endswith(_BROKEN_CHARACTER):
            self._context = []

    def push(self, tokens: Sequence[int], *, last: bool) -> str:
        self._held += tokens
        whole = self._decode(self._context + self._held)
        if whole.endswith(_BROKEN_CHARACTER) and not last:
            return ""
        text = whole[len(self._decode(self._context)) :]
        if text:
            self._context, self._held = self._held, []
        return text


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def push(self, text: str, *, last: bool) -> str:
        """The text that is now known to come before every stop string."""
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        safe = len(text) if last else len(text) - max(begun, default=0)
        self._held = text[safe:]
        return text[:safe]


class Channels:
    """Parts a reply in the harmony format, whose messages have headers like `<|channel|>analysis<|message|>`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._opens, self._closes = tokenizer.token_to_id("<|message|>"), tokenizer.token_to_id("<|end|>")
        self._header: list[int] | None = []
        self._is_reasoning = False

    @staticmethod
    def used_by(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
        """Whether a chat prompt is in this format, and leaves off in a header."""
        channel, opens, starts = map(tokenizer.token_to_id, ("<|channel|>", "<|message|>", "<|start|>"))
        markers = (token for token in reversed(prompt) if token in (opens, starts))
        return None not in (channel, opens, starts) and next(markers, None) == starts

    def push(self, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """The tokens of the answer, and those of the reasoning."""
        answer, reasoning = list[int](), list[int]()
        for token in tokens:
            if self._header is None and token == self._closes:
                self._header = []
            elif self._header is None:
                (reasoning if self._is_reasoning else answer).append(token)
            elif token == self._opens:
                self._is_reasoning, self._header = "analysis" in self._tokenizer.decode(self._header), None
            else:
                self._header.append(token)
        return answer, reasoning


class Transcript:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], *, chat: bool) -> None:
        self._channels = Channels(tokenizer) if chat and Channels.used_by(tokenizer, prompt) else None
        self._answer, self._reasoning = Decoder(tokenizer, () if chat else prompt), Decoder(tokenizer)
        self.stops = StopStrings(stops)

    def push(self, tokens: Sequence[int], *, last: bool) -> tuple[str, str]:
        """The new text of the answer and of the reasoning."""
        answer, reasoning = self._channels.push(tokens) if self._channels else (tokens, ())
        text = self.stops.push(self._answer.push(answer, last=last), last=last)
        return text, self._reasoning.push(reasoning, last=last) if self._channels else ""
