"""The kernel plan: each node that has a kernel gets it, or the reason why not. There is one for each bucket."""

import functools
from dataclasses import replace

from compiler.errors import CapabilityError, warn
from compiler.ir.graph import Block, Graph
from compiler.ir.op import Problem
from compiler.ops.keep_sampled import KeepSampled


def plan_kernels(graph: Graph, problem: Problem, *, sampled: int) -> Graph:
    """`sampled` is how many tokens get logits, with their padding."""
    plan_block = functools.cache(_plan_block)
    blocks = []
    for path, block in graph.blocks:
        planned, problem = plan_block(block, problem, sampled)
        blocks.append((path, planned))
    return replace(graph, blocks=tuple(blocks))


def has_every_hot_spot(graph: Graph) -> bool:
    """Whether it is a kernel plan that leaves no hot spot to XLA."""
    reasons = [reason for _, reason in _hot_spots(graph)]
    return bool(reasons) and not any(reasons)


def check_hot_spots(graph: Graph, *, required: bool) -> None:
    """Tells the user of hot spots that are left to XLA: with an error if their kernels are `required`."""
    paths: dict[str, list[str]] = {}
    for path, reason in _hot_spots(graph):
        if reason:
            paths.setdefault(reason, []).append(path)
    if not paths:
        return
    report = "; ".join(
        f"{first}{f' and {len(others)} more' if others else ''}: {reason}" for reason, (first, *others) in paths.items()
    )
    if required:
        raise CapabilityError(f'kernels="pallas" cannot be met. {report}. Use kernels="auto" to run them on XLA.')
    warn(f"Some nodes run on XLA, which is slower. {report}.")


def _hot_spots(graph: Graph) -> list[tuple[str, str | None]]:
    """The path of each, and why it is left to XLA, if it is."""
    kernels = ((path, node.kernel) for path, node in graph.nodes())
    return [(path, kernel.unsupported_reason) for path, kernel in kernels if kernel and kernel.hot_spot]


def _plan_block(block: Block, problem: Problem, sampled: int) -> tuple[Block, Problem]:
    """Returns its plan, and the problem that it leaves to the next block."""
    nodes = []
    for node in block:
        if isinstance(node.op, KeepSampled):
            problem = replace(problem, tokens=sampled)
        nodes.append(replace(node, kernel=node.op.kernel(node, problem)))
    return replace(block, nodes=tuple(nodes)), problem
