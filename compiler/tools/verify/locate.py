"""Finds the op at which a block departs.

A spec's ops and transformers' modules have other names and other boundaries, so they are paired by value. A value of
the spec that transformers computed too is confirmed, and so is all that went into it. The mistake is in what is left.
"""

from dataclasses import dataclass

import numpy as np

from compiler.ir.graph import Block, Node, shared, streams
from compiler.ops.elementwise import Add
from compiler.ops.probe import Probe
from compiler.tools.verify.distance import error, similarity, token_errors
from compiler.tools.verify.recording import Activation, Recording
from compiler.tools.verify.sketch import Sketch, sketch
from compiler.tools.verify.trace import Trace

_LEAST_SIMILARITY = 0.3


@dataclass(frozen=True)
class Departure:
    block: str
    ops: list[str]
    """The names of those that may hold the mistake. Empty if it lies between the ops, or if one is missing."""
    last_confirmed: str | None
    first_unconfirmed: str | None
    """These two are names of ops."""
    suspects: list[Node]
    """The nodes of `ops` that nothing confirms."""
    lines: dict[str, str | None]
    """For a single op's equations that are paired or suspect, transformers' equal value if there is one."""
    shared: list[str]
    """What the suspects take from earlier blocks."""
    counterpart: str
    """The name of `theirs`."""
    ours: np.ndarray
    theirs: np.ndarray
    tolerance: float

    @property
    def wrong_positions(self) -> np.ndarray:
        return np.flatnonzero(token_errors(self.ours, self.theirs) > self.tolerance)

    @property
    def path(self) -> str:
        return f"{self.block}.{self.ops[0]}" if len(self.ops) == 1 else self.block


def locate(path: str, block: Block, trace: Trace, recording: Recording) -> Departure:
    """`block` has probes."""
    tolerance = recording.rounding.tolerance(path)
    values = _sketches(path, block, trace, recording)
    # Some models compute parts of every layer ahead of the first.
    activations = [each for each in recording.activations if each.block in (path, "input")]
    equals = {name: _equal_activation(value, activations, tolerance) for name, value in values.items()}
    pairs = {name: activation for name, activation in equals.items() if activation}
    confirmed = _confirmed_nodes(block, set(pairs))
    by_op = _nodes_by_op(block)
    ops = _first_unconfirmed_ops(block, by_op, confirmed)
    suspects = [node for op in ops for node in by_op[op] if node not in confirmed]

    counterpart, ours, theirs = "the block's result", trace.result, recording.blocks[path]
    lines: dict[str, str | None] = {}
    if len(ops) == 1:
        [op] = ops
        paired = set(pairs.values())
        unpaired = [each for each in activations if each.block == path and each not in paired]
        result = values[op.result.name]
        if op.result != block.outputs[0] and (nearest := _nearest_activation(result, unpaired, tolerance)):
            counterpart, ours, theirs = nearest.name, result.rows, nearest.sketch.rows
        lines = _lines(block, by_op[op][:-1], pairs, confirmed)
    inputs = {value for node in suspects for value in node.inputs}
    return Departure(
        block=path,
        ops=[op.owner for op in ops],
        last_confirmed=next((op.owner for op in reversed(by_op) if op in confirmed), None),
        first_unconfirmed=next((op.owner for op in by_op if op not in confirmed), None),
        suspects=suspects,
        lines=lines,
        shared=[name for name, value in shared(block.inputs).items() if value in inputs],
        counterpart=counterpart,
        ours=ours,
        theirs=theirs,
        tolerance=tolerance,
    )


def _sketches(path: str, block: Block, trace: Trace, recording: Recording) -> dict[str, Sketch]:
    """By the names of the block's values: its input, what the probes saw, and the sums of those."""
    probes = [node for node in block if isinstance(node.op, Probe)]
    values = {node.result.name: seen for node, seen in zip(probes, trace.probes, strict=True) if seen}
    paths = list(recording.blocks)
    for stream in streams(block.inputs):
        values[stream.name] = sketch(recording.blocks[paths[paths.index(path) - 1]])
    for node in block:
        terms = [values[value.name] for value in node.inputs if value.name in values]
        if isinstance(node.op, Add) and len(terms) == 2 and terms[0].width == terms[1].width:
            values[node.result.name] = Sketch(terms[0].width, terms[0].rows + terms[1].rows)
    return values


def _equal_activation(value: Sketch, activations: list[Activation], tolerance: float) -> Activation | None:
    alike = (each for each in activations if each.sketch.width == value.width)
    return next((each for each in alike if error(value.rows, each.sketch.rows) <= tolerance), None)


def _nearest_activation(value: Sketch, activations: list[Activation], tolerance: float) -> Activation | None:
    """The one that is equal at the most tokens, and among those the most similar. None if all are unrelated."""

    def nearness(activation: Activation) -> tuple[int, float]:
        rows = activation.sketch.rows
        return int((token_errors(value.rows, rows) <= tolerance).sum()), similarity(value.rows, rows)

    alike = [each for each in activations if each.sketch.width == value.width]
    nearest = max(alike, key=nearness, default=None)
    return nearest if nearest and nearness(nearest) > (0, _LEAST_SIMILARITY) else None


def _confirmed_nodes(block: Block, paired: set[str]) -> set[Node]:
    confirmed = set()
    vouched = set(paired)
    for node in reversed(block.nodes):
        if any(result.name in vouched for result in node.results):
            confirmed.add(node)
            vouched.update(value.name for value in node.inputs)
    return confirmed


def _nodes_by_op(block: Block) -> dict[Node, list[Node]]:
    """Each op's nodes, under the probe of its result, which is the last of them. Residual sums belong to none."""
    by_op = {}
    pending: list[Node] = []
    for node in block:
        pending.append(node)
        if isinstance(node.op, Probe) and node.op.path == node.owner:
            by_op[node] = [each for each in pending if each.owner == node.owner]
            pending = []
    return by_op


def _first_unconfirmed_ops(block: Block, by_op: dict[Node, list[Node]], confirmed: set[Node]) -> list[Node]:
    """Those whose inputs are confirmed and whose results are not. Parallel branches can give several."""
    found = []
    for op, nodes in by_op.items():
        producers = {block.producer(value) for node in nodes for value in node.inputs} - {None, *nodes}
        if op not in confirmed and producers <= confirmed:
            found.append(op)
    # A module gives the result of its weights. Arithmetic after it, such as a gate, often has no module to pair with.
    weighted = [op for op in found if any(node.roles and node not in confirmed for node in by_op[op])]
    return weighted or found


def _lines(
    block: Block, nodes: list[Node], pairs: dict[str, Activation], confirmed: set[Node]
) -> dict[str, str | None]:
    lines: dict[str, str | None] = {}
    for node in nodes:
        if not isinstance(node.op, Probe):
            continue
        producer = block.producer(node.inputs[0])
        if producer is None or isinstance(producer.op, Probe):  # The line only passes another's value on.
            continue
        name = node.op.path.partition(".")[2]
        if node.result.name in pairs:
            lines[name] = pairs[node.result.name].name
        elif node not in confirmed:
            lines[name] = None
    return lines
