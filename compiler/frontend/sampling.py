"""What a caller asks of a reply."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from compiler.engine.messages import MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS, SamplingParams
from compiler.errors import RequestError
from compiler.quoting import quote
from compiler.token_ids import as_python_scalar
from compiler.validation import checked_as, validated

# The sampler works in float32, and multiplies or divides by the temperature and the penalty.
_SMALLEST_FACTOR = 1e-30
_LARGEST_FACTOR = 1e30
_LARGEST_ADDEND = 1e20


def _as_tuple(value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _as_ids(value: Any) -> tuple[object, ...]:
    listed = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(listed, set | frozenset | range):
        listed = list(listed)
    return tuple(map(as_python_scalar, _as_tuple(listed)))


def _as_dict(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    return {as_python_scalar(token): as_python_scalar(bias) for token, bias in value.items()}


_Text = Annotated[str, Field(min_length=1)]
_Texts = Annotated[str | Sequence[str], checked_as(tuple[_Text, ...]), BeforeValidator(_as_tuple)]
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_Ids = Annotated[Sequence[int], checked_as(tuple[_Id, ...]), BeforeValidator(_as_ids)]
_Addend = Annotated[float, Field(ge=-_LARGEST_ADDEND, le=_LARGEST_ADDEND)]
_Biases = Annotated[Mapping[int, float], checked_as(dict[_Id, _Addend]), BeforeValidator(_as_dict)]
_Schema = Annotated[str | Mapping[str, Any], checked_as(_Text)]
_CONSTRAINTS = ("json_schema", "regex", "grammar")


@dataclass(frozen=True)
class Sampling:
    """How to continue a prompt. Penalties and biases apply first, then temperature, `top_k`, `top_p` and `min_p`."""

    max_tokens: Annotated[int, Field(ge=1, description="The longest reply.")] = 256
    temperature: Annotated[
        float, Field(ge=0, le=_LARGEST_FACTOR, description="0 always takes the likeliest token.")
    ] = 1.0
    top_k: Annotated[int | None, Field(ge=0, description="Sample among this many tokens; 0 sets no limit.")] = None
    top_p: Annotated[
        float, Field(gt=0, le=1, description="Sample among the likeliest tokens that make up this probability.")
    ] = 1.0
    min_p: Annotated[
        float, Field(ge=0, le=1, description="Drop tokens less likely than this share of the likeliest.")
    ] = 0.0
    repetition_penalty: Annotated[
        float,
        Field(ge=_SMALLEST_FACTOR, le=_LARGEST_FACTOR, description="Above 1, discourages tokens that have occurred."),
    ] = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply."""
    seed: Annotated[int | None, Field(description="Makes sampling repeatable.")] = None
    stop: Annotated[_Texts | None, Field(description="End the reply before this text.")] = None
    ignore_eos: Annotated[bool, Field(description="Go on past the end of text.")] = False
    logprobs: Annotated[bool, Field(description="Also give each token's log-probability.")] = False
    stop_token_ids: Annotated[_Ids | None, Field(description="Also end the reply at this token.")] = None
    min_tokens: Annotated[int, Field(ge=0, description="Allow no end token before this many tokens.")] = 0
    presence_penalty: Annotated[_Addend, Field(description="Taken off the logits of tokens in the reply.")] = 0.0
    frequency_penalty: Annotated[_Addend, Field(description="Taken off for each time a token is in the reply.")] = 0.0
    logit_bias: Annotated[_Biases | None, Field(description="Added to the logits, by token id.")] = field(
        default=None, hash=False
    )
    top_logprobs: Annotated[
        int, Field(ge=0, le=MAX_TOP_LOGPROBS, description="Also give this many of the likeliest tokens at each place.")
    ] = 0
    prompt_logprobs: Annotated[bool, Field(description="Also give the log-probabilities of the prompt.")] = False
    skip_special_tokens: Annotated[bool, Field(description="Leave special tokens out of the text.")] = True
    json_schema: Annotated[_Schema | None, Field(description="The answer is JSON that fits this JSON Schema.")] = None
    """A mapping is kept as JSON text."""
    regex: Annotated[_Text | None, Field(description="The answer matches this regular expression.")] = None
    grammar: Annotated[_Text | None, Field(description="The answer follows this Lark or GBNF grammar.")] = None

    def __post_init__(self) -> None:
        if not isinstance(self.json_schema, str | None):
            object.__setattr__(self, "json_schema", _schema_text(self.json_schema))
        for each in fields(Sampling):
            value = validated(Sampling, each.name, getattr(self, each.name), RequestError)
            object.__setattr__(self, each.name, value)
        if self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens must be at most max_tokens, {self.max_tokens}, not {quote(self.min_tokens)}"
            )
        for name in ("stop_token_ids", "logit_bias"):
            if (count := len(getattr(self, name) or ())) > MAX_LISTED_TOKENS:
                raise RequestError(f"{name} must be of at most {MAX_LISTED_TOKENS:,} tokens, not {count:,}")
        constraints = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise RequestError(f"{' and '.join(constraints)} exclude each other; give one")

    def _check_token_ids(self, vocab: int) -> None:
        for name in ("stop_token_ids", "logit_bias"):
            if (largest := max(getattr(self, name) or (), default=0)) >= vocab:
                raise RequestError(f"{name} has the token id {quote(largest)}, but ids run from 0 to {vocab - 1}")

    def _for_engine(self, suppressed: Iterable[int]) -> SamplingParams:
        """A token's own `logit_bias` lifts its suppression."""
        params = SamplingParams(*(getattr(self, name) for name in SamplingParams._fields))
        biases = dict.fromkeys(suppressed, -_LARGEST_ADDEND) | dict(self.logit_bias or {})
        if len(biases) > MAX_LISTED_TOKENS:
            raise RequestError(
                f"logit_bias and the checkpoint's suppress_tokens must be of at most {MAX_LISTED_TOKENS:,} tokens "
                f"together, not {len(biases):,}"
            )
        return params._replace(logit_bias=biases or None)


def _schema_text(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise RequestError(f"json_schema must be a mapping or JSON text, not {quote(schema)}")
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema must be plain JSON data: {error}") from None
