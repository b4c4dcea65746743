"""`sum`, `mean`, `amax`, `amin` and `softmax`: reductions along one axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from compiler.deferred import jnp
from compiler.ir.builder import Line
from compiler.ir.cost import Cost, Work
from compiler.ir.graph import Node
from compiler.ir.mesh import MeshShape
from compiler.ir.op import Arrays, Op, Partition, Weights
from compiler.ir.step import Step
from compiler.ir.types import Tensor, Type, Value, axis_of
from compiler.ops.elementwise import elementwise
from compiler.ops.fields import Flag, Index, TensorValue
from compiler.ops.registry import primitive, register


def _as_primitive(function: str) -> Callable[..., Value]:
    def call(line: Line, x: TensorValue, axis: Index = -1, keepdims: Flag = True) -> Value:
        return line.add(Reduce(function, axis_of(x, axis), keepdims), x)

    return call


for _name in ("sum", "mean", "amax", "amin"):
    register(_name, _as_primitive(_name))


@primitive
def softmax(line: Line, x: TensorValue, axis: Index = -1) -> Value:
    along = axis_of(x, axis)
    odds = elementwise(line, "exp", elementwise(line, "subtract", x, line.add(Reduce("amax", along, True), x)))
    return elementwise(line, "divide", odds, line.add(Reduce("sum", along, True), odds))


@dataclass(frozen=True)
class Reduce(Op):
    function: str
    axis: int
    keepdims: bool

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        shape = inputs[0].shape
        kept = (1,) if self.keepdims else ()
        return [Tensor((*shape[: self.axis], *kept, *shape[self.axis + 1 :]))]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        return [getattr(jnp, self.function)(inputs[0].astype(jnp.float32), 1 + self.axis, keepdims=self.keepdims)]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        return [Partition((*node.inputs, node.result))] if self.axis else []

    def cost(self, node: Node, work: Work) -> Cost:
        return work.streamed()
