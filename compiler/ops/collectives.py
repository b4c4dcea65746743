"""The collectives that sharding inserts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler.deferred import lax
from compiler.ir.cost import Cost, Work, ring_bytes
from compiler.ir.graph import Node
from compiler.ir.mesh import Axis, MeshShape
from compiler.ir.op import Arrays, Op, Partition, Weights
from compiler.ir.step import Step
from compiler.ir.types import DType, Tensor, Type, Value


@dataclass(frozen=True)
class AllReduce(Op):
    """Adds up the values of the devices along some axes."""

    axes: tuple[Axis, ...]
    dtype: DType

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        return [Tensor(inputs[0].shape, self.dtype)]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        return [lax.psum(inputs[0].astype(step.dtype_of(self.dtype)), self.axes)]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        return []

    def cost(self, node: Node, work: Work) -> Cost:
        devices = math.prod(getattr(work.mesh, axis) for axis in self.axes)
        size = work.itemsize * work.tokens * node.result.tensor.size
        return work.streamed() + Cost(sent=2 * ring_bytes(devices, size))


@dataclass(frozen=True)
class AllGather(Op):
    """Joins the vectors of the devices along `tensor`, without their padding."""

    size: int

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        return [Tensor((self.size,), inputs[0].tensor.dtype)]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        return [lax.all_gather(inputs[0], "tensor", axis=1, tiled=True)[:, : self.size]]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        return []

    def cost(self, node: Node, work: Work) -> Cost:
        size = 4 * work.tokens * work.mesh.tensor * node.inputs[0].tensor.size
        return work.streamed() + Cost(sent=ring_bytes(work.mesh.tensor, size))
