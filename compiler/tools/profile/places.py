"""Names the part of a spec that an instruction, or a node of the graph, belongs to."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from compiler.ir.graph import Graph, Node

_NODE = re.compile(r"\b(input|output|layers\.\d+)/jit\(_run_block\)/([^/]+)(/[^/]+)?")
_MERGED = re.compile(r"/\(([^:]*):.*")
"""XLA names an instruction that it made of several `common/(first:second)`. It counts for the first."""
_WEIGHT = re.compile(r"weights\[\\?'(.*?)\\?'\]")
_RUNTIME = re.compile(r"/(sampling|batch)\b")
_ADDED_BY_PASSES = re.compile(r"#\d+|/fused$|\.split$")


class Place(NamedTuple):
    block: str
    """Such as `layers.3`. Empty for the runtime's own work."""
    name: str
    """The op and its equation, such as `attention.qkv`. The runtime's own work is in brackets."""

    @property
    def path(self) -> str:
        return f"{self.block}.{self.name}" if self.block else self.name

    @property
    def op_path(self) -> str:
        return self._replace(name=self.name.partition(".")[0]).path


UNATTRIBUTED = Place("", "(unattributed)")


def place_of_node(block: str, node: Node) -> Place:
    return Place(block, _ADDED_BY_PASSES.sub("", node.name).replace("/", "."))


class Places:
    """Looks up instructions' scopes among the nodes of some kernel plans."""

    def __init__(self, plans: Iterable[Graph]) -> None:
        nodes = [(path, node) for plan in plans for path, block in plan.blocks for node in block]
        self._by_scope = {(path, node.name): place_of_node(path, node) for path, node in nodes}
        self._by_weight = {  # Of a tied table's two readers, the head wins: a lookup keeps its scope.
            weight.within(path).name: place_of_node(path, node) for path, node in nodes for _, weight in node.roles
        }

    def of_scope(self, scope: str) -> Place:
        if (found := _WEIGHT.match(scope)) and found[1] in self._by_weight:
            return self._by_weight[found[1]]
        if found := _NODE.search(_MERGED.sub(r"/\1", scope)):
            block, op, equation = found.groups("")
            if place := self._by_scope.get((block, op + equation)) or self._by_scope.get((block, op)):
                return place
        if found := _RUNTIME.search(scope):
            return Place("", f"({found[1]})")
        return UNATTRIBUTED
