"""Passes that fuse each sum of the residual stream with the norm that reads it."""

from dataclasses import replace

from compiler.graph import ir
from compiler.graph.ir import BLOCK_INPUT, Block, Graph, Node
from compiler.graph.rewrite import consumers, producers, redirect, splice

_WIDEST_FUSED_PROJECTION = 256


def move_sums_to_their_norms(graph: Graph) -> Graph:
    """A block that ends in a sum hands its two terms on instead, if the next block normalises the sum."""
    paths, blocks = map(list, zip(*graph.blocks, strict=True))
    for index in range(1, len(blocks)):
        last, norm = blocks[index - 1][-1], _norm_of(blocks[index], BLOCK_INPUT)
        if _is_sum_of_two(last) and norm:
            blocks[index - 1] = (*blocks[index - 1][:-1], replace(last, op=ir.Bundle()))
            picks = [Node(f"{norm.owner}/term{i}", ir.Pick(i), (BLOCK_INPUT,), last.width, "float32") for i in (0, 1)]
            total = replace(last, name=f"{norm.owner}/input", inputs=tuple(pick.name for pick in picks))
            blocks[index] = (*picks, total, *redirect(blocks[index], BLOCK_INPUT, total.name))
    return replace(graph, blocks=tuple(zip(paths, blocks, strict=True)))


def fuse_sums_and_norms(block: Block) -> Block:
    """A sum, its norm and a router's projection become one node. It also finishes the sums of the node before it."""
    for total in filter(_is_sum_of_two, block):
        if norm := _norm_of(block, total.name):
            assert isinstance(norm.op, ir.Normalize)
            parts = [total, norm, *filter(_is_narrow_projection, consumers(block, norm.name))][:3]
            projection = ((f"projection_{role}", weight) for part in parts[2:] for role, weight in part.weights)
            fused = Node(f"{norm.owner}/fused", ir.AddNormalize(norm.op.norm), total.inputs, 0)
            picks = [replace(part, op=ir.Pick(i), inputs=(fused.name,), weights=()) for i, part in enumerate(parts)]
            block = splice(block, parts, [replace(fused, weights=(*norm.weights, *projection)), *picks])
    for reader in block:
        if isinstance(reader.op, ir.AddNormalize | ir.Bundle):
            for node in producers(block, reader):
                only_term = node.name == reader.inputs[1] and consumers(block, node.name) == [reader]
                if only_term and isinstance(node.op, ir.Linear | ir.Experts):
                    block = splice(block, [node], [replace(node, as_terms=True)])
    return block


def _is_sum_of_two(node: Node) -> bool:
    return isinstance(node.op, ir.Add) and len(node.inputs) == 2


def _norm_of(block: Block, name: str) -> Node | None:
    """The fused node gives its norm in the model's dtype, so one that must stay float32 does not count."""
    norms = (node for node in consumers(block, name) if isinstance(node.op, ir.Normalize))
    return next((norm for norm in norms if norm.precision == "model"), None)


def _is_narrow_projection(node: Node) -> bool:
    return node.op == ir.Linear() and node.precision == "float32" and node.width <= _WIDEST_FUSED_PROJECTION
