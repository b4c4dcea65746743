"""The spec language's vocabulary: every op and its fields. Docstrings become the JSON Schema's descriptions."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from compiler.ir.weights import Format

_FLOAT32_MAX = 3.4e38
_FLOAT32_TINY = 1.2e-38


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _no_overflow(value: float) -> float:
    if abs(value) > _FLOAT32_MAX:
        raise PydanticCustomError("overflow", f"of size at most {_FLOAT32_MAX:g}, to fit in float32")
    return value


def _no_underflow(value: float) -> float:
    if value < _FLOAT32_TINY:
        raise PydanticCustomError("underflow", f"at least {_FLOAT32_TINY:g}, or float32 takes it for 0")
    return value


type Count = Annotated[int, Field(gt=0, lt=2**31, strict=True), BeforeValidator(_whole)]
type Finite = Annotated[float, Field(allow_inf_nan=False, strict=True), AfterValidator(_no_overflow)]
type Positive = Annotated[
    float, Field(gt=0, allow_inf_nan=False, strict=True), AfterValidator(_no_overflow), AfterValidator(_no_underflow)
]
# A limit beyond float32 is one that nothing reaches.
type Limit = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True), AfterValidator(_no_underflow)]
# One that float32 takes for 0 is the way to write "none".
type Epsilon = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True), AfterValidator(_no_overflow)]
type Projection = Literal["q", "k", "v", "out"]


class Fields(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Embedding(Fields):
    """Looks each token up in a table."""

    op: Literal["embedding"] = "embedding"


class LearnedPositions(Fields):
    """Adds a learned vector for each of the spec's `context` positions."""

    op: Literal["learned_positions"] = "learned_positions"


class Scale(Fields):
    """Multiplies by a constant."""

    op: Literal["scale"] = "scale"
    by: Finite


class SoftCap(Fields):
    """Computes `at * tanh(x / at)`."""

    op: Literal["soft_cap"] = "soft_cap"
    at: Positive


class Norm(Fields):
    """Divides by the root mean square; `layer_norm` subtracts the mean first."""

    op: Literal["rms_norm", "layer_norm"] = "rms_norm"
    eps: Epsilon = 1e-5
    bias: bool = False
    weight_offset: Finite = 0.0
    """Added to the stored weight: 1 where a checkpoint stores the weight as an offset from 1."""


class QKNorm(Norm):
    """Normalises queries and keys before they are rotated."""

    over: Literal["head", "projection"] = "head"


class LinearScaling(Fields):
    factor: Positive


class Llama3Scaling(Fields):
    factor: Positive
    original_context: Count
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0


class YarnScaling(Fields):
    factor: Positive
    original_context: Count
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    """Round the ends of the ramp to whole frequencies."""
    magnitude: Positive | None = None
    """Multiplies cos and sin. Default: `1 + 0.1 ln(factor)`."""


class LongRopeScaling(Fields):
    """The long factors apply when the compiled context exceeds `original_context`."""

    short_factors: tuple[Positive, ...]
    long_factors: tuple[Positive, ...]
    original_context: Count
    magnitude: Positive | None = None
    """Multiplies cos and sin. Default: `sqrt(1 + ln(spec context / original_context) / ln(original_context))`."""


class Rope(Fields):
    """Rotary positions, with at most one kind of scaling."""

    theta: Positive = 10000.0
    dims: Count | None = None
    """How many leading dimensions of a head rotate. Default: all."""
    pairs: Literal["halves", "adjacent"] = "halves"
    linear: LinearScaling | None = None
    llama3: Llama3Scaling | None = None
    yarn: YarnScaling | None = None
    longrope: LongRopeScaling | None = None


class Attention(Fields):
    """Causal self-attention, with its four projections."""

    op: Literal["attention"] = "attention"
    heads: Count
    """Query heads."""
    kv_heads: Count | None = None
    """Key and value heads, which divide `heads`. Default: `heads`."""
    head_dim: Count
    """The size of a query or key head."""
    value_dim: Count | None = None
    """The size of a value head. Default: `head_dim`."""
    bias: bool | tuple[Projection, ...] = False
    """All projections, none, or those listed."""
    scale: Positive | None = None
    """Multiplies the scores. Default: `head_dim ** -0.5`."""
    window: Count | None = None
    """A query sees itself and the `window - 1` tokens before it."""
    sinks: bool = False
    """One learned logit per head joins the softmax's denominator."""
    soft_cap: Positive | None = None
    """Scores become `soft_cap * tanh(scores / soft_cap)`."""
    qk_norm: QKNorm | None = None
    clamp: Limit | None = None
    """Limits the magnitude of projected queries, keys and values."""
    value_scale: Finite = 1.0
    rope: Rope | None = None

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    def has_bias(self, projection: Projection) -> bool:
        return self.bias if isinstance(self.bias, bool) else projection in self.bias


class Activation(Fields):
    """`f(x)`, or for the gated kinds `f(gate) * (up + up_offset)`."""

    kind: Literal["swiglu", "geglu", "geglu_tanh", "reglu", "reglu2", "silu", "gelu", "gelu_tanh", "relu", "relu2"]
    alpha: Positive = 1.0
    """SiLU becomes `x * sigmoid(alpha * x)`."""
    clamp: Limit | None = None
    """Limits the input of `f` from above, and `up` on both sides."""
    up_offset: Finite = 0.0

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: object) -> object:
        """`gelu` is short for `{kind: gelu}`."""
        return {"kind": value} if isinstance(value, str) else value

    @property
    def gated(self) -> bool:
        return self.kind in _GATED

    @property
    def function(self) -> str:
        """The `f` of this kind."""
        return _GATED.get(self.kind, self.kind)


_GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "reglu2": "relu2"}


class Mlp(Fields):
    """Projects up, activates, and projects down."""

    op: Literal["mlp"] = "mlp"
    width: Count
    activation: Activation = Activation(kind="swiglu")
    bias: bool = False


class ExpertGroups(Fields):
    """Experts are chosen only from the best `keep` of `count` equal groups."""

    count: Count
    keep: Count
    score_top: Count = 2
    """A group's score is the sum of its best `score_top` experts' scores."""


class Router(Fields):
    """Chooses each token's experts and weighs them."""

    top_k: Count
    """Experts for each token."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """The chosen experts' weights sum to 1."""
    bias: bool = False
    """A learned bias on the logits."""
    selection_bias: bool = False
    """A learned bias on the scores that affects the choice, but not the weights."""
    groups: ExpertGroups | None = None
    scale: Finite = 1.0
    """Multiplies the chosen experts' weights."""


class Moe(Fields):
    """A mixture of MLPs, of which a router picks a few for each token."""

    op: Literal["moe"] = "moe"
    experts: Count
    width: Count
    router: Router
    activation: Activation = Activation(kind="swiglu")
    bias: bool = False
    format: Format = "dense"
    """How random weights store the experts. A checkpoint's own tensors override it."""


class LmHead(Fields):
    """Projects to one logit per token of the vocabulary."""

    op: Literal["lm_head"] = "lm_head"
    tied: bool = False
    """Use the embedding's table."""
    bias: bool = False


type Op = Embedding | LearnedPositions | Scale | SoftCap | Norm | Attention | Mlp | Moe | LmHead
