"""`repeat`."""

from collections.abc import Sequence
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
from compiler.ops.fields import Count, Index, TensorValue
from compiler.ops.registry import primitive


@primitive
def repeat(line: Line, x: TensorValue, times: Count, axis: Index = 0) -> Value:
    """Each entry along the axis, `times` in a row, as GQA repeats its KV heads."""
    return line.add(Repeat(times, axis_of(x, axis)), x)


@dataclass(frozen=True)
class Repeat(Op):
    times: int
    axis: int

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        x = inputs[0].tensor
        shape = list(x.shape)
        shape[self.axis] *= self.times
        return [Tensor(tuple(shape), x.dtype)]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        return [jnp.repeat(inputs[0], self.times, axis=1 + self.axis)]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        return [Partition((*node.inputs, node.result))]

    def cost(self, node: Node, work: Work) -> Cost:
        return work.streamed()
