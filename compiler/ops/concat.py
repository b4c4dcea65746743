"""`concat`."""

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
from compiler.ir.types import ShapeError, Tensor, Type, Value, axis_of
from compiler.ops.fields import Index, TensorValue
from compiler.ops.registry import primitive


@primitive
def concat(line: Line, first: TensorValue, *others: TensorValue, axis: Index = -1) -> Value:
    return line.add(Concat(axis_of(first, axis)), first, *others)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        first = inputs[0].shape
        before, after = first[: self.axis], first[self.axis + 1 :]
        for shape in (value.shape for value in inputs):
            if len(shape) != len(first) or (shape[: self.axis], shape[self.axis + 1 :]) != (before, after):
                raise ShapeError(f"the shapes {list(first)} and {list(shape)} may differ only in axis {self.axis}")
        return [Tensor((*before, sum(value.shape[self.axis] for value in inputs), *after))]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        return [jnp.concatenate([x.astype(jnp.float32) for x in inputs], axis=1 + self.axis)]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        return [Partition((*node.inputs, node.result))] if self.axis else []

    def cost(self, node: Node, work: Work) -> Cost:
        return work.streamed()
