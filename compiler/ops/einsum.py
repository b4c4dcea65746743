"""`einsum`: small contractions within a token."""

import math
import re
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
from compiler.ir.types import ShapeError, Tensor, Type, Value
from compiler.ops.fields import TensorValue
from compiler.ops.registry import primitive
from compiler.quoting import quote

_SUBSCRIPTS = re.compile(r"[a-z]*(,[a-z]*)*->[a-z]*")


@primitive
def einsum(line: Line, subscripts: str, first: TensorValue, *others: TensorValue) -> Value:
    """The subscripts name the axes of one token, as in `hd,hde->he`."""
    compact = subscripts.replace(" ", "")
    if not _SUBSCRIPTS.fullmatch(compact):
        raise ShapeError(
            f"write the subscripts in lower case with an arrow, as in 'hd,hde->he', not {quote(subscripts)}"
        )
    operands, result = compact.split("->")
    return line.add(Einsum(tuple(operands.split(",")), result), first, *others)


@dataclass(frozen=True)
class Einsum(Op):
    operands: tuple[str, ...]
    result: str

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        return [Tensor(tuple(map(self._sizes(inputs).__getitem__, self.result)))]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        subscripts = f"{','.join('T' + each for each in self.operands)}->T{self.result}"
        return [jnp.einsum(subscripts, *(x.astype(jnp.float32) for x in inputs), precision="highest")]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        """Along a letter that comes first wherever it occurs, and only there."""
        letter = self.result[:1]
        pairs = list(zip(node.inputs, self.operands, strict=True))
        led = [value for value, axes in pairs if axes[:1] == letter]
        if not letter or any(letter in axes[1:] or (value in led and axes[:1] != letter) for value, axes in pairs):
            return []
        return [Partition((*led, node.result))]

    def cost(self, node: Node, work: Work) -> Cost:
        return work.streamed(flops=2 * work.tokens * math.prod(self._sizes(node.inputs).values()))

    def _sizes(self, inputs: Sequence[Value]) -> dict[str, int]:
        shapes = " and ".join(str(list(value.shape)) for value in inputs)
        if list(map(len, self.operands)) != [len(value.shape) for value in inputs]:
            raise ShapeError(f"the subscripts {','.join(self.operands)} do not fit {shapes}")
        sizes: dict[str, int] = {}
        for axes, value in zip(self.operands, inputs, strict=True):
            for letter, size in zip(axes, value.shape, strict=True):
                if sizes.setdefault(letter, size) != size:
                    raise ShapeError(f"`{letter}` is both {sizes[letter]} and {size}, in {shapes}")
        if len(set(self.result)) < len(self.result) or not set(self.result) <= sizes.keys():
            raise ShapeError(f"each letter of the result, {self.result}, must occur once there, and in an operand")
        return sizes
