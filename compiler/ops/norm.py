"""`rms_norm`, `layer_norm` and `l2_norm`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from compiler.deferred import jnp
from compiler.ir.builder import Line
from compiler.ir.cost import Cost, Work, ring_bytes
from compiler.ir.graph import Node
from compiler.ir.mesh import MeshShape
from compiler.ir.op import Arrays, Op, Partition, Weights
from compiler.ir.step import Step
from compiler.ir.types import ShapeError, Tensor, Type, Value, axis_of
from compiler.ir.weights import Init
from compiler.ops.elementwise import elementwise
from compiler.ops.fields import Breach, Epsilon, Fields, Finite, TensorValue, refuse
from compiler.ops.linear import BIAS_INIT
from compiler.ops.registry import primitive
from compiler.ops.reshape import reshape


class NormSettings(Fields):
    eps: Epsilon = 1e-5
    bias: bool = False
    weight_offset: Finite = 0.0
    """Added to the stored weight: 1 where a checkpoint stores the weight as an offset from 1."""
    weight: bool = True
    """Whether it has a learned weight."""

    def breaches(self) -> Iterator[Breach]:
        if self.weight_offset and not self.weight:
            yield "weight_offset", "`weight_offset` has no effect without a weight; remove one of the two"


class HeadNormSettings(NormSettings):
    over: Literal["head", "projection", "each_head"] = "head"
    """The last axis, with one weight for all heads; all axes together; or the last, with a weight for each head."""


class QKNorm(HeadNormSettings):
    """Normalises queries and keys before they are rotated."""

    op: Literal["rms_norm", "layer_norm"] = "rms_norm"


@primitive
def norm(line: Line, x: TensorValue, settings: QKNorm) -> Value:
    """Either of the two below, as `op` says."""
    return normalize(line, x, settings, centered=settings.op == "layer_norm")


@primitive
def rms_norm(line: Line, x: TensorValue, settings: HeadNormSettings) -> Value:
    return normalize(line, x, settings, centered=False)


@primitive
def layer_norm(line: Line, x: TensorValue, settings: HeadNormSettings) -> Value:
    return normalize(line, x, settings, centered=True)


@primitive
def l2_norm(line: Line, x: TensorValue, eps: Epsilon = 1e-6) -> Value:
    """`x / sqrt(sum(x ** 2) + eps)` along the last axis."""
    size = x.shape[axis_of(x, -1)]
    return elementwise(line, "multiply", line.add(Normalize(eps / size, centered=False), x), size**-0.5)


def normalize(line: Line, x: Value, settings: NormSettings, *, centered: bool) -> Value:
    refuse(settings.breaches())
    over = settings.over if isinstance(settings, HeadNormSettings) else "head"
    runs = reshape(line, x, (x.tensor.size,)) if over == "projection" else x
    size = runs.shape[axis_of(runs, -1)]
    shape = runs.shape if over == "each_head" else (size,)
    weight = bias = None
    if settings.weight:
        weight = line.vector("weight", shape, Init(1.0 - settings.weight_offset, 0.1))
        weight = replace(weight, offset=settings.weight_offset)
    if settings.bias:
        bias = line.vector("bias", shape, BIAS_INIT)
    return reshape(line, line.add(Normalize(settings.eps, centered), runs, weight=weight, bias=bias), x.shape)


@dataclass(frozen=True)
class Normalize(Op):
    """Along the last axis."""

    eps: float
    centered: bool
    across_devices: bool = False
    """That axis is sharded."""

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        [x] = inputs
        for role, weight in weights.items():
            shape = weight.sources[0].shape
            if shape not in (x.shape, x.shape[-1:]):
                raise ShapeError(f"the input is {list(x.shape)}, but the {role} is {list(shape)}")
        return [Tensor(x.shape)]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        from pallas_kernels.norm import Norm, normalize

        size = node.result.shape[-1]
        weight = weights["weight"].reshape(-1, size) if "weight" in weights else jnp.ones(size, jnp.float32)
        bias = weights["bias"].reshape(-1, size) if "bias" in weights else None
        across = "tensor" if self.across_devices else None
        return [normalize(Norm(size, self.eps, self.centered), inputs[0], weight, bias, across=across)]

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        shape = node.result.shape
        own = {role: 0 for role, weight in node.roles if weight.sources[0].shape == shape}
        return [Partition((*node.inputs, node.result), own, op=replace(self, across_devices=len(shape) == 1))]

    def cost(self, node: Node, work: Work) -> Cost:
        if not self.across_devices:
            return work.streamed()
        means = 2 if self.centered else 1
        return work.streamed() + Cost(sent=2 * ring_bytes(work.mesh.tensor, 4 * work.tokens * means))
