"""The one driver that applies every pattern rewrite."""

from collections.abc import Callable, Sequence

from compiler.ir.graph import Block, Node
from compiler.ir.op import Op
from compiler.ir.types import Value

type Rule = Callable[[Node, Block], Sequence[Node] | None]
"""If the pattern at a node matches, the nodes to add. They replace those that have results of the same names."""


def rewrite(block: Block, rule: Rule) -> Block:
    """Applies the rule until it matches nowhere. What it leaves unused is dropped."""
    while True:
        matches = ((node, rule(node, block)) for node in block)
        root, added = next(((node, added) for node, added in matches if added), (None, None))
        if added is None:
            return block
        redefined = {result.name for node in added for result in node.results}
        nodes: list[Node] = []
        for node in block:
            if node is root:
                nodes += added
            if redefined.isdisjoint(result.name for result in node.results):
                nodes.append(node)
        block = block.relinked(nodes=nodes)


def sole_producer(block: Block, value: Value, kind: type[Op]) -> Node | None:
    """The node of that kind which makes a value that is used only once, and so can be fused into its consumer."""
    node = block.producer(value)
    return node if node and isinstance(node.op, kind) and block.uses(value) == 1 else None
