"""Gives weights the formats in which a checkpoint stores them."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from compiler.ir.graph import Block, Graph
from compiler.ir.weights import Format


def with_formats(graph: Graph, formats: Mapping[str, Format]) -> Graph:
    """`formats` are by full parameter path. Other weights keep the format that the spec gave them."""
    once = functools.cache(_with_formats)
    blocks = []
    for path, block in graph.blocks:
        weights = (weight.within(path) for node in block for _, weight in node.roles)
        blocks.append(once(block, tuple(formats.get(each.sources[0].path or "", each.format) for each in weights)))
    return graph.with_blocks(blocks)


def _with_formats(block: Block, formats: tuple[Format, ...]) -> Block:
    """`formats` has one for each weight of each node."""
    remaining = iter(formats)
    return block.relinked(
        nodes=[
            node.remade(weights={role: replace(weight, format=next(remaining)) for role, weight in node.roles})
            for node in block
        ]
    )
