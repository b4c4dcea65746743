"""A request inside the engine: its tokens, and how far each stage has come with them."""

from dataclasses import dataclass, field

from compiler.engine.messages import EndReason, EngineRequest, Output, PromptLogprob
from compiler.engine.sampling.stages import Stage, stages_of
from compiler.errors import RequestError
from compiler.state.pages import BlockHashes


@dataclass(eq=False, slots=True)
class Sequence:
    request: EngineRequest
    tokens: list[int]
    """The prompt, then as much of the reply as the host has seen."""
    hashes: BlockHashes
    prompt_length: int
    max_length: int
    stages: frozenset[Stage]

    computed: int = 0
    """Tokens that launched steps have run, or that the prefix cache supplied."""
    pending: int = 0
    """Tokens that launched steps will sample."""
    unconfirmed: int = 0
    """Its last tokens, which may turn out to lie past the reply's end."""
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """Both are of its last tokens, which no output has carried yet."""
    scored: int = 0
    """How many log-probabilities of its prompt launched steps will have given."""
    prompt_logprobs: list[PromptLogprob] = field(default_factory=list)
    """Those that the host has seen, until the first output takes them."""
    cached_tokens: int | None = None
    end_reason: EndReason | None = None
    error: RequestError | None = None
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
    def of(cls, request: EngineRequest, page_size: int) -> "Sequence":
        tokens = list(request.prompt)
        max_length = request.max_length
        if request.sampling.prompt_logprobs:  # Even a prompt that leaves no room for a reply must run to its end.
            max_length = max(max_length, len(tokens) + 1)
        return cls(request, tokens, BlockHashes(tokens, page_size), len(tokens), max_length, stages_of(request))

    @property
    def unscored(self) -> bool:
        """Whether it wants log-probabilities of its prompt that no step has been launched for."""
        return self.request.sampling.prompt_logprobs and self.scored < self.prompt_length - 1

    def append(self, token: int, logprob: float) -> bool:
        """Take in a sampled token, and see whether the reply ends. Returns whether the token has joined it."""
        request = self.request
        if len(self.tokens) == request.max_length:
            self.end_reason = "length"
            return False
        matcher = request.matcher
        if matcher is not None and (not matcher.consume_token(token) or matcher.is_error()):
            self.end_reason = "error"
            self.error = RequestError(f"its grammar gave up: {matcher.get_error().partition('\n')[0]}")
            return False
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in request.stop_token_ids or (matcher is not None and matcher.is_stopped()):
            self.end_reason = "stop"
        elif len(self.tokens) == request.max_length:
            self.end_reason = "length"
        return True

    def has_output(self, turns: int, *, own_turn: bool) -> bool:
        """Each output costs the host more than its tokens do, so many sequences give theirs in that many turns."""
        held = len(self.logprobs)
        if self.end_reason:
            return True
        if held < self.request.output_interval:
            return False
        is_first = held == len(self.tokens) - self.prompt_length
        return own_turn or held >= turns or is_first or self.request.needs_confirmation

    def take_output(self) -> Output:
        tokens = self.tokens[len(self.tokens) - len(self.logprobs) :]
        if self.request.needs_confirmation:
            self.unconfirmed += len(tokens)
        output = Output(
            self.request.id,
            tokens,
            self.logprobs,
            self.end_reason,
            self.cached_tokens or 0,
            self.top_logprobs or (),
            self.prompt_logprobs or (),
            error=self.error,
        )
        self.logprobs = []
        self.top_logprobs = []
        self.prompt_logprobs = []
        return output
