"""Gives each node that has a kernel its kernel, or the reason why not."""

import warnings
from dataclasses import replace

from compiler.errors import CapabilityError
from compiler.graph import ir
from compiler.graph.ir import Graph, Node
from compiler.lower.options import Options
from pallas_kernels import attention, experts, kv_write
from pallas_kernels.hopper import Backend


def choose_kernels(graph: Graph, options: Options, backend: Backend) -> Graph:
    """`backend` runs every node that it can. Under `kernels="pallas"` it must be able to run them all."""
    if backend is Backend.XLA:
        return graph

    def choose(node: Node) -> Node:
        if not isinstance(node.op, ir.Attend | ir.Store | ir.Experts):
            return node
        obstacle = _obstacle(node.op, options)
        return replace(node, obstacle=obstacle) if obstacle else replace(node, backend=backend)

    graph = graph.map_blocks(lambda block: tuple(map(choose, block)))
    if report := describe_obstacles(graph):
        if options.kernels == "pallas":
            raise CapabilityError(f'kernels="pallas" cannot be met. {report}. Use kernels="auto" to run them on XLA.')
        warnings.warn(f"Some nodes run on XLA, which is slower. {report}.", stacklevel=2)
    return graph


def describe_obstacles(graph: Graph) -> str:
    paths: dict[str, list[str]] = {}
    for path, node in graph.nodes():
        if node.obstacle:
            paths.setdefault(node.obstacle, []).append(path)
    return "; ".join(
        f"{first}{f' and {len(others)} more' if others else ''}: {obstacle}"
        for obstacle, (first, *others) in paths.items()
    )


def _obstacle(op: ir.Attend | ir.Store | ir.Experts, options: Options) -> str | None:
    match op:
        case ir.Attend(cache, heads):
            return attention.obstacle(
                dtype=options.dtype,
                kv_dtype=options.kv_dtype,
                group=heads // cache.heads,
                dims=(cache.key_dim, cache.value_dim),
                page=options.page_size,
            )
        case ir.Store(cache):
            return kv_write.obstacle((cache.key_dim, cache.value_dim))
        case ir.Experts():
            return experts.obstacle(options.dtype)
