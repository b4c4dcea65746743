"""The least memory traffic and arithmetic that each node of a step needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from compiler.devices import bytes_per_device
from compiler.graph import ir
from compiler.lower.program import Program


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True)
class Cost:
    bytes: float = 0.0
    flops: float = 0.0
    sent: float = 0.0
    """Bytes that the device sends to others, if they exchange them around a ring."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.flops + other.flops, self.sent + other.sent)

    def least_seconds(self, limits: Limits) -> float:
        return max(self.bytes / limits.bytes_per_second, self.flops / limits.flops_per_second)


class Rows(NamedTuple):
    """Equal rows of a step: each adds `tokens` to the `start` that it has cached."""

    start: int
    tokens: int
    times: int = 1


def node_costs(
    program: Program, step: Sequence[Rows], experts_per_layer: float | None = None, *, every_logit: bool = False
) -> Iterator[tuple[str, ir.Node, Cost]]:
    """By spec path, on one device. Without `experts_per_layer`, routing is taken to be even."""
    tokens, itemsize = sum(rows.tokens * rows.times for rows in step), program.options.dtype.itemsize
    mesh = program.graph.mesh
    for path, block in program.graph.blocks:
        widths = {ir.BLOCK_INPUT: program.spec.hidden} | {node.name: node.width for node in block}
        for node in block:
            if isinstance(node.op, ir.KeepSampled) and not every_logit:
                tokens = sum(rows.times for rows in step)
            weights = [weight.within(path) for _, weight in node.weights]
            stored = bytes_per_device([program.abstract_weights[weight.name] for weight in weights])
            products = (
                2 * tokens * sum(math.prod(s.shape) for w in weights for s in w.sources if len(s.shape) > 1 + w.experts)
            )
            moved = itemsize * tokens * (node.width + sum(widths[name] for name in node.inputs))
            match node.op:
                case ir.Pick() | ir.Bundle() | ir.Slice():
                    cost = Cost()
                case ir.AddNormalize():  # It reads and writes the float32 residual stream, and a term and a norm.
                    cost = Cost(tokens * node.op.norm.size * (8 + 2 * itemsize) + stored, products)
                case ir.Embed():
                    cost = Cost(2 * moved)
                case ir.Attend():
                    cost = Cost(moved) + _attention(node.op, step, program.options.kv_itemsizes)
                case ir.Experts():
                    experts, top_k = weights[0].sources[0].whole_shape[0], widths[node.inputs[1]]
                    touched = experts_per_layer or experts * (1 - (1 - top_k / experts) ** tokens)
                    cost = Cost(moved + stored * touched / experts, products * top_k / experts)
                case ir.AllReduce(axes):
                    devices = math.prod(getattr(mesh, axis) for axis in axes)
                    cost = Cost(moved, sent=2 * _ring(devices, itemsize * tokens * node.width))
                case ir.NormalizeAcross(norm):
                    cost = Cost(moved + stored, sent=2 * _ring(mesh.tensor, 4 * tokens * (1 + norm.centered)))
                case ir.AllGather():
                    cost = Cost(moved, sent=_ring(mesh.tensor, 4 * tokens * mesh.tensor * widths[node.inputs[0]]))
                case _:
                    cost = Cost(moved + stored, products)
            yield f"{path}.{node.owner}", node, cost


def least_seconds(
    program: Program, step: Sequence[Rows], limits: Limits, experts_per_layer: float | None = None
) -> float:
    return sum(cost.least_seconds(limits) for _, _, cost in node_costs(program, step, experts_per_layer))


def bytes_sent(program: Program, step: Sequence[Rows]) -> int:
    return round(sum(cost.sent for _, _, cost in node_costs(program, step)))


def _ring(devices: int, size: int) -> float:
    """In one round, a device passes on every part but one. A sum takes two rounds."""
    return size * (devices - 1) / devices


def _attention(op: ir.Attend, step: Sequence[Rows], itemsizes: tuple[int, int]) -> Cost:
    window, dims = op.cache.window or math.inf, op.cache.key_dim + op.cache.value_dim

    def pairs(length: int) -> float:
        """How many keys the first `length` queries see, together."""
        growing = min(length, window)
        return growing * (growing + 1) / 2 + (length - growing) * growing

    keys = sum(times * min(start + tokens, window + tokens - 1) for start, tokens, times in step)
    seen = sum(times * (pairs(start + tokens) - pairs(start)) for start, tokens, times in step)
    return Cost(keys * op.cache.bytes_per_token(itemsizes), 2 * seen * op.heads * dims)
