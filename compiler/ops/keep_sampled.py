"""Drops the tokens whose logits nobody asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler.ir.cost import Cost, Work
from compiler.ir.graph import Node
from compiler.ir.mesh import MeshShape
from compiler.ir.op import Arrays, Op, Partition, Weights
from compiler.ir.step import Step
from compiler.ir.types import Type, Value


@dataclass(frozen=True)
class KeepSampled(Op):
    """Every node after it sees the sampled tokens alone."""

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        return [inputs[0].tensor]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        return [inputs[0][step.sampled]]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        return []

    def cost(self, node: Node, work: Work) -> Cost:
        return work.streamed()
