"""One request's tokens and its place in the cache."""

import hashlib
from array import array
from dataclasses import dataclass, field

from compiler.frontend.request import Sampling


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt, then as much of the reply as the host has seen."""
    limit: int
    """The length at which it ends."""
    sampling: Sampling
    seed: int = 0
    scoring: bool = False
    """It wants the logits of its prompt, and no reply."""

    prompt_length: int = field(init=False)
    pending: int = 0
    """Tokens that launched steps will sample."""
    computed: int = 0
    """Tokens that launched steps have run, or that the cache supplied."""
    cached_tokens: int | None = None
    finished: bool = False
    retried: bool = False
    """Cached pages gave it NaN, so it now computes all of its own."""
    discard_pending: bool = False
    """Its pending tokens came from those pages."""

    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    rings: list[list[int]] = field(default_factory=list)
    """For each window, the pages that lead up to page number `ring_end`."""
    ring_end: int = 0
    turned: int = 0
    """The page boundary at which the rings last let pages go."""
    origin: int = 0
    shared: int = 0
    """See `Row` for these two."""
    labelled: int = 0
    """How many of its pages it has offered to the prefix cache."""
    _labels: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def label(self, page: int, page_size: int) -> bytes:
        """A digest of all tokens up to the end of a page."""
        while (done := len(self._labels)) <= page:
            words = array("i", self.tokens[done * page_size : (done + 1) * page_size]).tobytes()
            self._labels.append(hashlib.blake2b(self._labels[-1] + words if done else words, digest_size=16).digest())
        return self._labels[page]
