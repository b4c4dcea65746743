"""Tools for matching and replacing nodes in a block."""

from collections.abc import Sequence

from compiler.graph.ir import Block, Node


def producers(block: Block, node: Node) -> list[Node]:
    """The nodes that compute a node's inputs. The block's own input has none."""
    by_name = {each.name: each for each in block}
    return [by_name[name] for name in node.inputs if name in by_name]


def consumers(block: Block, node: Node) -> list[Node]:
    return [each for each in block if node.name in each.inputs]


def splice(block: Block, old: Sequence[Node], new: Sequence[Node]) -> Block:
    """Remove the `old` nodes, and put the `new` ones where the first of them stood."""
    removed = {node.name for node in old}
    place = next(index for index, node in enumerate(block) if node.name in removed)
    return (*block[:place], *new, *(node for node in block[place:] if node.name not in removed))
