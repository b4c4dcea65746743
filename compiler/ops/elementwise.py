"""Arithmetic, comparisons and functions of single numbers. They compute in float32, and broadcast as in NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler.deferred import Array, jax, jnp, lax
from compiler.ir.builder import Line
from compiler.ir.cost import Cost, Work
from compiler.ir.graph import Node
from compiler.ir.mesh import MeshShape
from compiler.ir.op import Arrays, Op, Partition, Weights
from compiler.ir.step import Step
from compiler.ir.types import ShapeError, Tensor, Type, Value
from compiler.ir.weights import Shape
from compiler.ops.registry import register
from compiler.quoting import quote


class Function(NamedTuple):
    operands: int
    compute: Callable[..., Array]
    paddable: bool = True
    """It is finite wherever its operands are."""


OPERATORS = {
    "negative": Function(1, lambda x: -x),
    "add": Function(2, lambda a, b: a + b),
    "subtract": Function(2, lambda a, b: a - b),
    "multiply": Function(2, lambda a, b: a * b),
    "divide": Function(2, lambda a, b: a / b, paddable=False),
    "floor_divide": Function(2, lambda a, b: a // b, paddable=False),
    "remainder": Function(2, lambda a, b: a % b, paddable=False),
    "power": Function(2, lambda a, b: a**b, paddable=False),
    "equal": Function(2, lambda a, b: a == b),
    "not_equal": Function(2, lambda a, b: a != b),
    "less": Function(2, lambda a, b: a < b),
    "less_equal": Function(2, lambda a, b: a <= b),
    "greater": Function(2, lambda a, b: a > b),
    "greater_equal": Function(2, lambda a, b: a >= b),
}
FUNCTIONS = {
    "abs": Function(1, lambda x: jnp.abs(x)),
    "ceil": Function(1, lambda x: jnp.ceil(x)),
    "cos": Function(1, lambda x: jnp.cos(x)),
    "erf": Function(1, lambda x: lax.erf(x)),
    "exp": Function(1, lambda x: jnp.exp(x), paddable=False),
    "expm1": Function(1, lambda x: jnp.expm1(x), paddable=False),
    "floor": Function(1, lambda x: jnp.floor(x)),
    "log": Function(1, lambda x: jnp.log(x), paddable=False),
    "log1p": Function(1, lambda x: jnp.log1p(x), paddable=False),
    "rsqrt": Function(1, lambda x: lax.rsqrt(x), paddable=False),
    "sigmoid": Function(1, lambda x: jax.nn.sigmoid(x)),
    "sin": Function(1, lambda x: jnp.sin(x)),
    "softplus": Function(1, lambda x: jax.nn.softplus(x)),
    "sqrt": Function(1, lambda x: jnp.sqrt(x), paddable=False),
    "square": Function(1, lambda x: jnp.square(x)),
    "tanh": Function(1, lambda x: jnp.tanh(x)),
    "max": Function(2, lambda a, b: jnp.maximum(a, b)),
    "min": Function(2, lambda a, b: jnp.minimum(a, b)),
    "soft_cap": Function(2, lambda x, at: at * jnp.tanh(x / at), paddable=False),
    "clip": Function(3, lambda x, low, high: jnp.clip(x, low, high)),
    "where": Function(3, lambda test, a, b: jnp.where(test != 0, a, b)),
}
_ALL = OPERATORS | FUNCTIONS
_FLOAT32_MAX = 3.4028234e38


def elementwise(line: Line, function: str, *operands: Any) -> Value:
    """Each operand is a value or a number."""
    if len(operands) != _ALL[function].operands:
        raise ShapeError(f"it takes {_ALL[function].operands} operands, not {len(operands)}")
    for operand in operands:
        if not isinstance(operand, Value | int | float):
            raise ShapeError(
                f"its operands must be values or numbers, not {'null' if operand is None else quote(operand)}"
            )
    values = [operand for operand in operands if isinstance(operand, Value)]
    if not values:
        raise ShapeError("it needs a value for each token, such as `x`, among its operands")
    if function == "add" and len(values) == 2 and values[0].shape == values[1].shape:
        return line.add(Add(), *values)
    # A limit beyond float32 is one that nothing reaches.
    constants = tuple(
        None if isinstance(each, Value) else max(-_FLOAT32_MAX, min(each, _FLOAT32_MAX)) for each in operands
    )
    return line.add(Elementwise(function, constants), *values)


def _as_primitive(function: str) -> Callable[..., Value]:
    def call(line: Line, *operands: Any) -> Value:
        return elementwise(line, function, *operands)

    return call


for _name in FUNCTIONS:
    register(_name, _as_primitive(_name))


@dataclass(frozen=True)
class Elementwise(Op):
    function: str
    constants: tuple[float | None, ...]
    """An entry for each operand, which is None where the node's next input goes."""

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        rank = max(len(value.shape) for value in inputs)
        shape = []
        for sizes in zip(*(_with_rank(value.shape, rank) for value in inputs), strict=True):
            if len(set(sizes) - {1}) > 1:
                raise ShapeError(
                    f"the shapes {' and '.join(str(list(value.shape)) for value in inputs)} do not broadcast"
                )
            shape.append(max(sizes))
        return [Tensor(tuple(shape))]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        rank = len(node.result.shape)
        arrays = (x.reshape(len(x), *_with_rank(x.shape[1:], rank)).astype(jnp.float32) for x in inputs)
        operands = [next(arrays) if constant is None else float(constant) for constant in self.constants]
        if (
            self.function == "power"
            and isinstance(operands[1], float)
            and operands[1].is_integer()
            and abs(operands[1]) < 64
        ):
            return [lax.integer_pow(operands[0], int(operands[1]))]  # Exact, and defined below zero.
        return [_ALL[self.function].compute(*operands)]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        shape = node.result.shape
        if not shape:
            return []
        alike = (value for value in node.inputs if len(value.shape) == len(shape) and value.shape[0] == shape[0])
        return [Partition((*alike, node.result), paddable=_ALL[self.function].paddable)]

    def cost(self, node: Node, work: Work) -> Cost:
        return work.streamed()


@dataclass(frozen=True)
class Add(Elementwise):
    """The sum of two values of one shape, such as the residual stream and an update to it."""

    function: str = "add"
    constants: tuple[float | None, ...] = (None, None)


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
