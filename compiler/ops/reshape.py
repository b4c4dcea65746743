"""`reshape`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler.ir.builder import Line
from compiler.ir.cost import Cost, Work
from compiler.ir.graph import Node
from compiler.ir.mesh import MeshShape
from compiler.ir.op import Arrays, Op, Partition, Weights
from compiler.ir.step import Step
from compiler.ir.types import ShapeError, Tensor, Type, Value
from compiler.ir.weights import Shape
from compiler.ops.fields import Index, TensorValue
from compiler.ops.registry import primitive


@primitive
def reshape_(line: Line, x: TensorValue, shape: Index | tuple[Index, ...]) -> Value:
    """One size may be -1, which stands for whatever is left."""
    wanted = shape if isinstance(shape, tuple) else (shape,)
    if wanted.count(-1) > 1 or any(size < 1 and size != -1 for size in wanted):
        raise ShapeError(f"the sizes {list(wanted)} must be positive, except for one -1")
    rest = x.tensor.size // abs(math.prod(wanted))
    sizes = tuple(rest if size == -1 else size for size in wanted)
    if math.prod(sizes) != x.tensor.size:
        raise ShapeError(f"{list(x.shape)} has {x.tensor.size} values, which cannot be arranged as {list(wanted)}")
    return reshape(line, x, sizes)


def reshape(line: Line, x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    return line.add(Reshape(shape[1:] if shape else None), x)


@dataclass(frozen=True)
class Reshape(Op):
    head_shape: Shape | None
    """The result's shape after its first axis. None for a scalar."""

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        x = inputs[0].tensor
        shape = () if self.head_shape is None else (x.size // math.prod(self.head_shape), *self.head_shape)
        if math.prod(shape) != x.size:
            raise ShapeError(f"{list(x.shape)} cannot be arranged as {list(shape)}")
        return [Tensor(shape, x.dtype)]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        [x] = inputs
        return [x.reshape(len(x), *node.result.shape)]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        return [Partition((*node.inputs, node.result))] if node.inputs[0].shape and node.result.shape else []

    def cost(self, node: Node, work: Work) -> Cost:
        return Cost()
