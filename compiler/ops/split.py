"""`split`: consecutive parts of one axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler.deferred import lax
from compiler.ir.builder import Line
from compiler.ir.cost import Cost, Work
from compiler.ir.graph import Node
from compiler.ir.mesh import MeshShape
from compiler.ir.op import Arrays, Op, Partition, Weights
from compiler.ir.step import Step
from compiler.ir.types import ShapeError, Tensor, Type, Value, axis_of
from compiler.ops.fields import Index, Sizes, TensorValue
from compiler.ops.registry import primitive
from compiler.ops.reshape import reshape


@primitive
def split(line: Line, x: TensorValue, *parts: Sizes, axis: Index = -1) -> list[Value]:
    """Each part is a size, or a shape that so many values of the axis are arranged in."""
    along = axis_of(x, axis)
    pieces = line.add_all(Split(tuple(map(math.prod, parts)), along), x)
    before, after = x.shape[:along], x.shape[along + 1 :]
    return [reshape(line, piece, (*before, *part, *after)) for piece, part in zip(pieces, parts, strict=True)]


@dataclass(frozen=True)
class Split(Op):
    sizes: tuple[int, ...]
    axis: int = 0

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        x = inputs[0].tensor
        if sum(self.sizes) != x.shape[self.axis]:
            raise ShapeError(
                f"the parts {list(self.sizes)} add up to {sum(self.sizes)}, "
                f"but axis {self.axis} of {list(x.shape)} has {x.shape[self.axis]}"
            )
        return [Tensor((*x.shape[: self.axis], size, *x.shape[self.axis + 1 :]), x.dtype) for size in self.sizes]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        return lax.split(inputs[0], self.sizes, axis=1 + self.axis)

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        return [Partition((*node.inputs, *node.results))] if self.axis else []

    def cost(self, node: Node, work: Work) -> Cost:
        return Cost()
