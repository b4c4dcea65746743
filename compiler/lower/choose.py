"""Gives each node that has a kernel its kernel, or the reason why not."""

from dataclasses import replace

from compiler.errors import CapabilityError, warn
from compiler.graph import ir
from compiler.graph.ir import Graph, Node
from compiler.lower.options import Options
from compiler.weights.recipes import abstract_weight
from pallas_kernels import attention, experts, kv_write, norm
from pallas_kernels.hopper import Backend
from pallas_kernels.matmul import linear

_HOT_SPOTS = ir.Attend | ir.Store | ir.RotateAndStore | ir.Experts
"""XLA is far slower at these. At the rest it is close, and only the graph records their obstacles."""


def choose_kernels(graph: Graph, options: Options, backend: Backend) -> Graph:
    """`backend` runs every node that it can. Under `kernels="pallas"` it must be able to run every hot spot."""
    if backend is Backend.XLA:
        return graph

    graph = graph.map_blocks(lambda block: tuple(_choose(node, options, backend) for node in block))
    if report := _describe_obstacles(graph):
        if options.kernels == "pallas":
            raise CapabilityError(f'kernels="pallas" cannot be met. {report}. Use kernels="auto" to run them on XLA.')
        warn(f"Some nodes run on XLA, which is slower. {report}.")
    return graph


def _describe_obstacles(graph: Graph) -> str:
    paths: dict[str, list[str]] = {}
    for path, node in graph.nodes():
        if node.obstacle and isinstance(node.op, _HOT_SPOTS):
            paths.setdefault(node.obstacle, []).append(path)
    return "; ".join(
        f"{first}{f' and {len(others)} more' if others else ''}: {obstacle}"
        for obstacle, (first, *others) in paths.items()
    )


def _choose(node: Node, options: Options, backend: Backend) -> Node:
    match node.op:
        case ir.Attend(cache, heads):
            obstacle = attention.unsupported_reason(
                dtype=options.dtype,
                kv_dtypes=options.kv_dtypes,
                group=heads // cache.heads,
                dims=(cache.key_dim, cache.value_dim),
                page=options.page_size,
            )
        case ir.Store(cache) | ir.RotateAndStore(cache):
            obstacle = kv_write.unsupported_reason((cache.key_dim, cache.value_dim))
        case ir.Route() | ir.Experts():
            obstacle = experts.unsupported_reason(options.dtype)
        case ir.AddNormalize():
            obstacle = norm.unsupported_reason(node.op.norm)
        case ir.Linear():
            obstacle = linear.unsupported_reason(abstract_weight(dict(node.weights)["weight"], options.dtype), 1)
        case _:
            return node
    return replace(node, obstacle=obstacle) if obstacle else replace(node, backend=backend)
