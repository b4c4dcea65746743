"""Tools for matching and replacing nodes in a block."""

from collections.abc import Sequence
from dataclasses import replace

from compiler.graph.ir import Block, Linear, Node, Slice


def named(block: Block, name: str) -> Node:
    return next(node for node in block if node.name == name)


def producers(block: Block, node: Node) -> list[Node]:
    """The nodes that compute a node's inputs. The block's own input has none."""
    by_name = {each.name: each for each in block}
    return [by_name[name] for name in node.inputs if name in by_name]


def consumers(block: Block, name: str) -> list[Node]:
    return [each for each in block if name in each.inputs]


def chain_to(block: Block, node: Node) -> list[Node]:
    """The nodes that lead from a projection, or a slice of one, up to `node`."""
    return [node] if isinstance(node.op, Slice | Linear) else [*chain_to(block, producers(block, node)[0]), node]


def redirect(block: Block, old: str, new: str) -> Block:
    """Make every reader of one value read another."""
    return tuple(replace(node, inputs=tuple(new if name == old else name for name in node.inputs)) for node in block)


def splice(block: Block, old: Sequence[Node], new: Sequence[Node]) -> Block:
    """Remove the `old` nodes, and put the `new` ones where the first of them stood."""
    removed = {node.name for node in old}
    place = next(index for index, node in enumerate(block) if node.name in removed)
    return (*block[:place], *new, *(node for node in block[place:] if node.name not in removed))
