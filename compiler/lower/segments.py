"""Splits a prefill step into segments, so that the device runs the first layers while the host launches the rest.

A launch costs host time for every array and kernel, and an idle device waits until all of it is done.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

from compiler.ir.graph import Block, Graph, shared
from compiler.ops.keep_sampled import KeepSampled
from compiler.state.arrays import KV
from pallas_kernels.hopper import Backend

SEGMENTED_BACKENDS = {Backend.HOPPER}
"""Without kernels, a launch is short beside a prefill, and each segment would compile the same fusions again."""
_CUTS = 0.25, 0.6
"""Shares of the layers. Each segment runs for about as long as a slow host takes to launch the next."""


class Segment(NamedTuple):
    blocks: slice
    weights: tuple[str, ...]
    """The names of those that it reads."""
    states: tuple[str, ...]
    """The paths of those that it updates."""

    def own_weights[T](self, weights: dict[str, T]) -> dict[str, T]:
        return {name: weights[name] for name in self.weights}

    def own_kv(self, kv: KV) -> KV:
        return KV({path: kv.states[path] for path in self.states}, kv.tables)


def plan_segments(graph: Graph, backend: Backend) -> list[Segment]:
    """Empty for a step that stays whole. `graph` is a kernel plan of prefill."""
    if backend not in SEGMENTED_BACKENDS:
        return []
    blocks = [block for _, block in graph.blocks]
    layers = len(blocks) - 2
    latest = len(list(itertools.takewhile(_hands_on_only_the_stream, blocks)))
    wanted = {1 + int(share * layers) for share in _CUTS}  # The input block comes before the layers.
    cuts = sorted(cut for cut in wanted if 1 < cut <= latest)
    if not cuts:
        return []
    return [_segment(graph, slice(start, stop)) for start, stop in itertools.pairwise([0, *cuts, len(blocks)])]


def _hands_on_only_the_stream(block: Block) -> bool:
    """With all its tokens. A shared value may be a whole cache, which would be copied."""
    return not shared(block.outputs) and not any(isinstance(node.op, KeepSampled) for node in block)


def _segment(graph: Graph, blocks: slice) -> Segment:
    part = replace(graph, blocks=graph.blocks[blocks])
    return Segment(blocks, tuple(part.weights()), tuple(part.states()))
