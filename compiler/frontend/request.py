"""What a caller asks for, and what comes back."""

import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from compiler.errors import RequestError
from compiler.quoting import quote
from compiler.token_ids import as_python_scalar, is_integer

type FinishReason = Literal["stop", "length"]

# The sampler works in float32, and multiplies or divides by the temperature and the penalty.
_SMALLEST_FACTOR = 1e-30
_LARGEST_FACTOR = 1e30


@dataclass(frozen=True)
class Sampling:
    """How to continue a prompt. The penalty applies first, then the temperature, `top_k`, `top_p` and `min_p`."""

    max_tokens: int = 256
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply."""
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    """The reply's text ends before the first of these strings."""
    ignore_eos: bool = False
    logprobs: bool = False

    def __post_init__(self) -> None:
        stop = as_python_scalar(self.stop)
        if isinstance(stop, str):
            object.__setattr__(self, "stop", (stop,))
        elif isinstance(stop, list):
            object.__setattr__(self, "stop", tuple(stop))
        for name, (wanted, is_valid) in _RULES.items():
            value = as_python_scalar(getattr(self, name))
            if not is_valid(value):
                raise RequestError(f"Sampling({name}={quote(value)}): {name} must be {wanted}")
            object.__setattr__(self, name, value)


def _is_finite(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and abs(value) <= sys.float_info.max


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_tokens": ("an integer of 1 or more", lambda x: is_integer(x) and x >= 1),
    "temperature": ("a number from 0 to 1e30", lambda x: _is_finite(x) and 0 <= x <= _LARGEST_FACTOR),
    "top_k": ("a positive integer, or 0 or None for no limit", lambda x: x is None or (is_integer(x) and x >= 0)),
    "top_p": ("above 0 and at most 1", lambda x: _is_finite(x) and 0 < x <= 1),
    "min_p": ("between 0 and 1", lambda x: _is_finite(x) and 0 <= x <= 1),
    "repetition_penalty": (
        "a number from 1e-30 to 1e30",
        lambda x: _is_finite(x) and _SMALLEST_FACTOR <= x <= _LARGEST_FACTOR,
    ),
    "seed": ("an integer or None", lambda x: x is None or is_integer(x)),
    "stop": (
        "a non-empty string or a list of them",
        lambda x: x is None or (isinstance(x, tuple) and all(isinstance(text, str) and text for text in x)),
    ),
    "ignore_eos": ("True or False", lambda x: isinstance(x, bool)),
    "logprobs": ("True or False", lambda x: isinstance(x, bool)),
}


@dataclass(frozen=True)
class Piece:
    """The part of a reply that is new since the last piece."""

    text: str
    tokens: list[int]
    reasoning: str = ""


@dataclass(frozen=True)
class Completion:
    text: str
    """Empty for a model without a tokenizer."""
    tokens: list[int]
    """The new tokens, with the one that ended the reply."""
    logprobs: list[float] | None
    """Of each token under the raw logits, if `Sampling.logprobs` asked for them."""
    finish_reason: FinishReason
    cached_tokens: int
    """How many of the prompt's tokens were not computed again."""
    reasoning: str = ""
    """What a chat model wrote in its reasoning channel."""
