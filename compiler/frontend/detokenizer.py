"""Incremental detokenisation: turns a reply's tokens into text, never giving out what might have to be taken back."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BROKEN_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 4


class TextStream:
    """`DecodeStream` with an end, at which it gives up the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context = list(prompt[-_CONTEXT_TOKENS:])  # A token's text can depend on the ones before it.
        if tokenizer.decode(self._context).endswith(_BROKEN_CHARACTER):
            self._context = []
        self._held: list[int] = []
        self._stream = DecodeStream(self._context, skip_special_tokens=True)

    def push(self, tokens: list[int], *, last: bool) -> str:
        self._held += tokens
        if last:
            return self._held_text()
        if not tokens:
            return ""
        try:
            text = self._stream.step(self._tokenizer, tokens)
        except Exception:  # The library raises nothing narrower when new tokens change text that it has given out.
            text = self._held_text()
            self._stream = DecodeStream(self._held, skip_special_tokens=True)
        if not text:
            return ""
        self._context = self._held
        self._held = []
        return text

    def _held_text(self) -> str:
        given_out = self._tokenizer.decode(self._context)
        return self._tokenizer.decode(self._context + self._held)[len(given_out) :]


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, text: str, *, last: bool) -> str:
        """The text that is now known to come before every stop string."""
        if not self._stops:
            return text
        text = self._held + text
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if starts:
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
        self._opens = tokenizer.token_to_id("<|message|>")
        self._closes = tokenizer.token_to_id("<|end|>")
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
        answer: list[int] = []
        reasoning: list[int] = []
        for token in tokens:
            if self._header is not None:
                self._read_header(self._header, token)
            elif token == self._closes:
                self._header = []
            elif self._is_reasoning:
                reasoning.append(token)
            else:
                answer.append(token)
        return answer, reasoning

    def _read_header(self, header: list[int], token: int) -> None:
        if token == self._opens:
            self._is_reasoning = "analysis" in self._tokenizer.decode(header)
            self._header = None
        else:
            header.append(token)


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], *, chat: bool) -> None:
        self._channels = Channels(tokenizer) if chat and Channels.used_by(tokenizer, prompt) else None
        self._answer = TextStream(tokenizer, () if chat else prompt)
        self._reasoning = TextStream(tokenizer)
        self._stops = StopStrings(stops)

    @property
    def stopped(self) -> bool:
        """Whether the answer has reached a stop string."""
        return self._stops.found

    def push(self, tokens: list[int], *, last: bool) -> tuple[str, str]:
        """The new text of the answer and of the reasoning."""
        reasoning = ""
        if self._channels:
            tokens, reasoning_tokens = self._channels.push(tokens)
            reasoning = self._reasoning.push(reasoning_tokens, last=last)
        answer = self._answer.push(tokens, last=last)
        return self._stops.push(answer, last=last), reasoning
