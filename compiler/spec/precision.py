"""Chooses the dtype of each matmul's result, from what reads it. Every other op has its own."""

from collections.abc import Collection
from dataclasses import replace

from compiler.ir.graph import Block, Node
from compiler.ir.types import DType
from compiler.ops.linear import Linear

_NARROWEST_FIRST: tuple[DType, ...] = ("model", "wide", "float32")


def assign_precision(block: Block, op_results: Collection[str]) -> Block:
    """`op_results` name the values that leave an op. They may join the residual stream, which outgrows float16."""
    needed: dict[str, DType] = dict.fromkeys(op_results, "wide")
    nodes = []
    for node in reversed(block.nodes):
        dtype = _widest([needed.get(result.name, "model") for result in node.results])
        for value in node.inputs:
            needed[value.name] = _widest([needed.get(value.name, "model"), node.op.input_dtype or dtype])
        nodes.append(_with_dtype(node, dtype))
    return block.relinked(nodes=reversed(nodes))


def _widest(dtypes: list[DType]) -> DType:
    return max(dtypes, key=_NARROWEST_FIRST.index)


def _with_dtype(node: Node, dtype: DType) -> Node:
    if not isinstance(node.op, Linear) or node.op.is_lm_head:
        return node
    weight = node.weights["weight"]
    sources = tuple(replace(source, init=source.init._replace(damped=dtype == "wide")) for source in weight.sources)
    return node.remade(
        op=replace(node.op, dtype=dtype), weights=node.weights | {"weight": replace(weight, sources=sources)}
    )
