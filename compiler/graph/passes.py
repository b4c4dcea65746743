"""The compiler's passes, in order. Each matches a pattern in the graph, so every spec that has the pattern gains."""

from collections.abc import Callable
from dataclasses import replace

from compiler.graph import ir
from compiler.graph.heads import fuse_rotation_and_store
from compiler.graph.ir import BLOCK_INPUT, Block, Graph, Node
from compiler.graph.matmuls import fuse_activations, merge_projections
from compiler.graph.residuals import fuse_sums_and_norms, move_sums_to_their_norms
from compiler.graph.rewrite import redirect
from compiler.graph.shard import shard


def keep_sampled_rows(graph: Graph) -> Graph:
    """After the last attention tokens no longer meet, so the output block needs only those that are sampled."""
    *body, (path, block) = graph.blocks
    head = max(index for index, node in enumerate(block) if isinstance(node.op, ir.Linear))
    needs_all = any(isinstance(node.op, ir.Route) for node in block)  # Routing knows the live tokens by position.
    cut, source = (head, block[head].inputs[0]) if needs_all else (0, BLOCK_INPUT)
    hidden = dict(block[head].weights)["weight"].sources[0].shape[1]
    keep = Node(f"{block[head].owner}/sampled", ir.KeepSampled(), (source,), hidden, "float32")
    return replace(graph, blocks=(*body, (path, (*block[:cut], keep, *redirect(block[cut:], source, keep.name)))))


def _in_each_block(rewrite: Callable[[Block], Block]) -> Callable[[Graph], Graph]:
    return lambda graph: graph.map_blocks(rewrite)


PASSES: dict[str, Callable[[Graph], Graph]] = {
    "shard": shard,
    "fuse_activations": _in_each_block(fuse_activations),
    "merge_projections": _in_each_block(merge_projections),
    "fuse_rotation_and_store": _in_each_block(fuse_rotation_and_store),
    "keep_sampled_rows": keep_sampled_rows,
    "move_sums_to_their_norms": move_sums_to_their_norms,
    "fuse_sums_and_norms": _in_each_block(fuse_sums_and_norms),
}
