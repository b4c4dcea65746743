"""Applies each op's cost rule to a step of a program."""

from collections.abc import Iterator, Sequence

from compiler.devices import bytes_per_device
from compiler.ir.cost import Chunks, Cost, Limits, Work
from compiler.ir.graph import Node
from compiler.ir.types import Tensor
from compiler.lower.program import Program
from compiler.ops.keep_sampled import KeepSampled


def node_costs(
    program: Program,
    step: Sequence[Chunks],
    experts_per_layer: float | None = None,
    *,
    every_logit: bool = False,
    prefiltered: bool = False,
) -> Iterator[tuple[str, Node, Cost]]:
    """Each node with its block's path, on one device. Without `experts_per_layer`, routing is taken to be even."""
    tokens = sum(chunks.tokens * chunks.times for chunks in step)
    itemsize = program.options.dtype.itemsize
    prefilter_bytes = program._prefilter_bytes if prefiltered else 0
    graph = program.graph if all(chunks.tokens == 1 for chunks in step) else program._prefill_graph
    for path, block in graph.blocks:
        for node in block:
            if isinstance(node.op, KeepSampled) and not every_logit:
                step = [Chunks(start + count - 1, 1, times) for start, count, times in step]
                tokens = sum(chunks.times for chunks in step)
            sizes = (value.type.size for value in (*node.inputs, *node.results) if isinstance(value.type, Tensor))
            arrays = [program.abstract_weights[weight.within(path).name] for _, weight in node.roles]
            work = Work(
                chunks=step,
                tokens=tokens,
                itemsize=itemsize,
                kv_itemsizes=program.options.kv_itemsizes,
                activation_bytes=itemsize * tokens * sum(sizes),
                weight_bytes=bytes_per_device(arrays),
                mesh=program.graph.mesh,
                experts_per_layer=experts_per_layer,
                prefilter_bytes=prefilter_bytes,
            )
            yield path, node, node.op.cost(node, work)


def least_seconds(
    program: Program, step: Sequence[Chunks], limits: Limits, experts_per_layer: float | None = None
) -> float:
    return sum(cost.least_seconds(limits) for _, _, cost in node_costs(program, step, experts_per_layer))


def bytes_sent(program: Program, step: Sequence[Chunks]) -> int:
    return round(sum(cost.sent for _, _, cost in node_costs(program, step)))
