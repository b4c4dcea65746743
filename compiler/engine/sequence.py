"""A request inside the engine: its tokens, and how far each stage has come with them."""

from dataclasses import dataclass, field

from compiler.engine.messages import EndReason, Output, Request
from compiler.state.pages import BlockHashes


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    tokens: list[int]
    """The prompt, then as much of the reply as the host has seen."""
    hashes: BlockHashes
    prompt_length: int
    max_length: int

    computed: int = 0
    """Tokens that launched steps have run, or that the prefix cache supplied."""
    pending: int = 0
    """Tokens that launched steps will sample."""
    unconfirmed: int = 0
    """Its last tokens, which may turn out to lie past the reply's end."""
    logprobs: list[float] = field(default_factory=list)
    """Of its last tokens, which no output has carried yet."""
    cached_tokens: int | None = None
    end_reason: EndReason | None = None
    finished: bool = False
    """It has left the scheduler. One that needs confirmation does so later than it ends."""
    retried: bool = False
    """Cached pages gave it NaN, so it now computes all of its own."""
    discard_pending: bool = False
    """Its pending tokens came from those pages."""

    slot: int | None = None
    origin: int = 0
    shared: int = 0
    """See `Row` for these two."""
    allocated: int = 0
    published: int = 0
    trimmed: int = 0
    """How many tokens, in whole blocks, the cache manager has done each of these three for."""

    @classmethod
    def of(cls, request: Request, page_size: int) -> "Sequence":
        tokens = list(request.prompt)
        return cls(request, tokens, BlockHashes(tokens, page_size), len(tokens), request.max_length)

    def take_output(self) -> Output:
        logprobs = self.logprobs
        self.logprobs = []
        tokens = self.tokens[len(self.tokens) - len(logprobs) :]
        if self.request.needs_confirmation:
            self.unconfirmed += len(tokens)
        return Output(self.request.id, tokens, logprobs, self.end_reason, self.cached_tokens or 0)
