"""The types of an op's fields, and of a primitive's arguments."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator
from pydantic_core import PydanticCustomError

from compiler.ir.types import Routes, ShapeError, Tensor, Value

FLOAT32_MAX = 3.4e38
_FLOAT32_TINY = 1.2e-38


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _no_overflow(value: float) -> float:
    if abs(value) > FLOAT32_MAX:
        raise PydanticCustomError("overflow", f"of size at most {FLOAT32_MAX:g}, to fit in float32")
    return value


def _no_underflow(value: float) -> float:
    if value < _FLOAT32_TINY:
        raise PydanticCustomError("underflow", f"at least {_FLOAT32_TINY:g}, or float32 takes it for 0")
    return value


def _tensor(value: object) -> Value:
    if not (isinstance(value, Value) and isinstance(value.type, Tensor)):
        raise PydanticCustomError("tensor", "a value for each token, such as `x`")
    return value


def _routes(value: object) -> Value:
    if not (isinstance(value, Value) and isinstance(value.type, Routes)):
        raise PydanticCustomError("routes", "the result of `route`")
    return value


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


type Count = Annotated[int, Field(gt=0, lt=2**31, strict=True), BeforeValidator(_whole)]
type Finite = Annotated[float, Field(allow_inf_nan=False, strict=True), AfterValidator(_no_overflow)]
type Positive = Annotated[
    float, Field(gt=0, allow_inf_nan=False, strict=True), AfterValidator(_no_overflow), AfterValidator(_no_underflow)
]
# A limit beyond float32 is one that nothing reaches.
type Limit = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True), AfterValidator(_no_underflow)]
# One that float32 takes for 0 is the way to write "none".
type Epsilon = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True), AfterValidator(_no_overflow)]
type Index = Annotated[int, Field(strict=True), BeforeValidator(_whole)]
type Flag = Annotated[bool, Field(strict=True)]
type Sizes = Annotated[tuple[Count, ...], BeforeValidator(_listed)]
"""A shape, or one size."""
type TensorValue = Annotated[Value, PlainValidator(_tensor)]
type RoutesValue = Annotated[Value, PlainValidator(_routes)]

type Breach = tuple[str, str]
"""Fields that do not go together: the dotted path of the one at fault, and the message."""


class Fields(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


def refuse(breaches: Iterable[Breach]) -> None:
    """Raises the first, for a primitive whose arguments have no places of their own in the file."""
    for _, message in breaches:
        raise ShapeError(message)
