"""Gathers one request's reply, and decides where it ends."""

from compiler.frontend.detokenizer import Transcript
from compiler.frontend.request import Completion, FinishReason, Piece, Sampling
from compiler.frontend.tokenizer import Tokenizer


class Reply:
    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling, *, chat: bool, streamed: bool
    ) -> None:
        backend = tokenizer.require_backend("Sampling.stop") if sampling.stop else tokenizer.backend
        self._transcript = backend and Transcript(backend, prompt, sampling.stop or (), chat=chat)
        self._end_tokens = frozenset() if sampling.ignore_eos else tokenizer.eos_token_ids
        self._sampling, self._streamed = sampling, streamed
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._pieces: list[Piece] = []
        self._transcribed = 0
        self.finish_reason: FinishReason | None = None

    def add(self, token: int, logprob: float, *, last: bool) -> Piece | None:
        """Returns the new piece of a streamed reply."""
        self._tokens.append(token)
        self._logprobs.append(logprob)
        self.finish_reason = "stop" if token in self._end_tokens else "length" if last else None
        if (
            self._streamed or self._sampling.stop
        ):  # Otherwise text is made once, at the end and off the engine's thread.
            self._transcribe()
        return self._pieces[-1] if self._streamed else None

    def completion(self, cached_tokens: int) -> Completion:
        if self._transcribed < len(self._tokens):
            self._transcribe()
        return Completion(
            text="".join(piece.text for piece in self._pieces),
            tokens=self._tokens,
            logprobs=self._logprobs if self._sampling.logprobs else None,
            finish_reason=self.finish_reason or "length",
            cached_tokens=cached_tokens,
            reasoning="".join(piece.reasoning for piece in self._pieces),
        )

    def _transcribe(self) -> None:
        tokens, self._transcribed = self._tokens[self._transcribed :], len(self._tokens)
        text = reasoning = ""
        if self._transcript:
            spoken = tokens[:-1] if self.finish_reason == "stop" else tokens
            text, reasoning = self._transcript.push(spoken, last=self.finish_reason is not None)
            if self._transcript.stops.found:
                self.finish_reason = "stop"
        self._pieces.append(Piece(text, tokens, reasoning))
