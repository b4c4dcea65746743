"""The graph: blocks of typed nodes in SSA form, each of which remembers the spec path that it came from.

Nothing in a block says which layer it is, so equal layers are equal blocks, and are rewritten and traced once.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from compiler.ir.mesh import MeshShape
from compiler.ir.op import Kernel, Op, Weights
from compiler.ir.types import State, Type, Value
from compiler.ir.weights import Weight


@dataclass(frozen=True)
class Node:
    name: str
    """The op's name in the spec, then the equation's, as in `attention/q`. A `#` tells apart those of one name."""
    op: Op
    inputs: tuple[Value, ...]
    results: tuple[Value, ...]
    roles: tuple[tuple[str, Weight], ...] = ()
    """Its weights, in a form that can be hashed."""
    kernel: Kernel | None = None
    """Set by the kernel plan."""

    @classmethod
    def make(
        cls, name: str, op: Op, inputs: Sequence[Value], weights: Weights | None = None, results: Sequence[str] = ()
    ) -> Self:
        """Infers the results' types. Unless `results` names them, they are named after the node."""
        weights = weights or {}
        types = op.infer(inputs, weights)
        names = results or ([name] if len(types) == 1 else [f"{name}.{index}" for index in range(len(types))])
        values = tuple(Value(*pair) for pair in zip(names, types, strict=True))
        return cls(name, op, tuple(inputs), values, tuple(weights.items()))

    def remade(
        self, *, op: Op | None = None, inputs: Sequence[Value] | None = None, weights: Weights | None = None
    ) -> "Node":
        """With these changes, and results of the same names."""
        inputs = self.inputs if inputs is None else inputs
        weights = self.weights if weights is None else weights
        return Node.make(self.name, op or self.op, inputs, weights, [result.name for result in self.results])

    @property
    def weights(self) -> dict[str, Weight]:
        return dict(self.roles)

    @property
    def result(self) -> Value:
        """Its first."""
        return self.results[0]

    @property
    def owner(self) -> str:
        """The last part of its op's spec path."""
        return re.split("[/#]", self.name)[0]

    @property
    def kind(self) -> str:
        return type(self.op).__name__

    @property
    def on_kernel(self) -> bool:
        return self.kernel is not None and self.kernel.unsupported_reason is None

    def __str__(self) -> str:
        results = ", ".join(f"{result.name}: {result.type}" for result in self.results)
        operands = [*(value.name for value in self.inputs), *(f"<{weight.name}>" for _, weight in self.roles)]
        text = f"{results} = {self.kind}({', '.join(operands)})"
        if self.kernel is None:
            return text
        return (
            f"{text}  # Pallas: {self.kernel.name}"
            if self.on_kernel
            else f"{text}  # XLA: {self.kernel.unsupported_reason}"
        )


@dataclass(frozen=True)
class Block:
    """A function of the values that the blocks before it gave, and of its own state, which it gives back."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    """In the order of execution."""
    outputs: tuple[Value, ...]

    @classmethod
    def link(
        cls, inputs: Sequence[Value], nodes: Iterable[Node], outputs: Iterable[str], *, retype: bool = False
    ) -> Self:
        """Connects values by their names: it orders the nodes, and drops the dead ones.

        Types are inferred anew where a node's operands have changed, and with `retype` everywhere.
        """
        output_names = list(outputs)
        values = {value.name: value for value in inputs}
        linked = []
        for node in _live_in_order(list(nodes), output_names):
            operands = tuple(values[value.name] for value in node.inputs)
            linked.append(node.remade(inputs=operands) if retype or operands != node.inputs else node)
            values |= {result.name: result for result in linked[-1].results}
        return cls(tuple(inputs), tuple(linked), tuple(values[name] for name in output_names))

    def unpacked(self) -> "Block":
        """The same mathematics, with no weight in a quantised format."""

        def dense(weights: dict[str, Weight]) -> dict[str, Weight]:
            return {role: replace(weight, packing=None) for role, weight in weights.items()}

        return self.relinked(nodes=[node.remade(weights=dense(node.weights)) for node in self])

    def relinked(self, *, inputs: Sequence[Value] | None = None, nodes: Iterable[Node] | None = None) -> "Block":
        inputs = self.inputs if inputs is None else inputs
        return Block.link(inputs, self.nodes if nodes is None else nodes, (value.name for value in self.outputs))

    def producer(self, value: Value) -> Node | None:
        """None for one of the block's inputs."""
        return self._producers.get(value.name)

    def consumers(self, value: Value) -> list[Node]:
        """A node that reads it twice is listed twice."""
        return self._consumers.get(value.name, [])

    def uses(self, value: Value) -> int:
        return len(self.consumers(value)) + self.outputs.count(value)

    def fresh_name(self, name: str) -> str:
        """For a node or a value that a pass adds."""
        taken = {*self._producers, *(value.name for value in self.inputs), *(node.name for node in self.nodes)}
        candidates = (f"{name}#{number}" if number else name for number in itertools.count())
        return next(candidate for candidate in candidates if candidate not in taken)

    @functools.cached_property
    def _consumers(self) -> dict[str, list[Node]]:
        consumers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                consumers.setdefault(value.name, []).append(node)
        return consumers

    @functools.cached_property
    def _producers(self) -> dict[str, Node]:
        return {result.name: node for node in self.nodes for result in node.results}

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __str__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.inputs)
        lines = [f"takes {inputs}"] if inputs else []
        lines += [*map(str, self.nodes), f"gives {', '.join(value.name for value in self.outputs)}"]
        return "".join(f"  {line}\n" for line in lines)


def streams(values: Iterable[Value]) -> list[Value]:
    """Those of a block's inputs or outputs that pass from block to block. They come first."""
    return [value for value in values if not (value.shared_as or isinstance(value.type, State))]


def states(values: Iterable[Value]) -> list[Value]:
    """Those that are its own state."""
    return [value for value in values if isinstance(value.type, State) and not value.shared_as]


def shared(values: Iterable[Value]) -> dict[str, Value]:
    """Those that it takes from any earlier block, or gives to any later one, by the names that they are shared as."""
    return {value.shared_as: value for value in values if value.shared_as}


@dataclass(frozen=True)
class Graph:
    blocks: tuple[tuple[str, Block], ...]
    """By spec path: `input`, `layers.0` and so on, then `output`, which gives the logits."""
    mesh: MeshShape

    def nodes(self) -> Iterator[tuple[str, Node]]:
        """Every node, with its op's full spec path."""
        return ((f"{path}.{node.owner}", node) for path, block in self.blocks for node in block)

    def weights(self) -> dict[str, Weight]:
        placed = (weight.within(path) for path, block in self.blocks for node in block for _, weight in node.roles)
        return {weight.name: weight for weight in placed}

    def states(self) -> dict[str, State]:
        """By full spec path."""
        found = ((path, value.state) for path, block in self.blocks for value in states(block.inputs))
        return {f"{path}.{state.path}": state for path, state in found}

    def with_blocks(self, blocks: Iterable[Block]) -> "Graph":
        """With these in place of its own. Each one's inputs take the types that the ones before give."""
        fed = functools.cache(_fed)
        linked: list[Block] = []
        offered: dict[str, Value] = {}
        for block in blocks:
            given = [*streams(linked[-1].outputs if linked else ()), *(offered[name] for name in shared(block.inputs))]
            linked.append(fed(block, tuple(value.type for value in given)))
            offered |= shared(linked[-1].outputs)
        return replace(self, blocks=tuple(zip((path for path, _ in self.blocks), linked, strict=True)))

    def map_blocks(self, change: Callable[[Block], Block]) -> "Graph":
        once = functools.cache(change)
        return self.with_blocks(once(block) for _, block in self.blocks)

    def __str__(self) -> str:
        paths: dict[Block, list[str]] = {}
        for path, block in self.blocks:
            paths.setdefault(block, []).append(path)
        return "\n".join(f"{', '.join(names)}:\n{block}" for block, names in paths.items())


def _fed(block: Block, types: tuple[Type, ...]) -> Block:
    """`types` are of its streams, then of the shared values that it takes."""
    type_of = dict(zip([*streams(block.inputs), *shared(block.inputs).values()], types, strict=True))
    inputs = tuple(Value(value.name, type_of.get(value, value.type)) for value in block.inputs)
    return block if inputs == block.inputs else block.relinked(inputs=inputs)


def _live_in_order(nodes: list[Node], outputs: list[str]) -> list[Node]:
    """The nodes that the outputs need, in their given order except where one must move up before its consumer."""
    places = {result.name: place for place, node in enumerate(nodes) for result in node.results}
    needs = [[places[value.name] for value in node.inputs if value.name in places] for node in nodes]

    def after_their_operands(roots: Iterable[int]) -> list[int]:
        order, seen = [], set()
        stack = [(root, False) for root in roots][::-1]
        while stack:
            place, operands_done = stack.pop()
            if operands_done:
                order.append(place)
            elif place not in seen:
                seen.add(place)
                stack += [(place, True), *((operand, False) for operand in reversed(needs[place]))]
        return order

    live = after_their_operands(places[name] for name in outputs if name in places)
    return [nodes[place] for place in after_their_operands(sorted(live))]
