"""Runs a graph on JAX values, which under `jit` is to emit its program."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compiler.graph import ir
from compiler.graph.ir import BLOCK_INPUT, Block, Graph
from compiler.lower import rotary
from compiler.lower.nodes import Pages, StepContext, run_node
from compiler.state.arrays import KV, map_pages
from compiler.state.batch import Batch, locate, pad_tokens
from compiler.state.plan import CachePlan
from pallas_kernels.hopper import Backend
from pallas_kernels.partial_sums import PartialSums


class Outcome(NamedTuple):
    """All that a step computes. XLA drops the parts that its caller does not return."""

    logits: jax.Array
    kv: KV
    hidden: list[jax.Array]
    """The result of each block but the last."""
    experts_touched: jax.Array
    """The distinct experts that each layer of experts used, added up."""


def run_graph(
    graph: Graph,
    weights: dict[str, jax.Array],
    kv: KV,
    batch: Batch,
    *,
    plan: CachePlan,
    dtype: jnp.dtype,
    spec_context: int,
) -> Outcome:
    used, nodes = batch.bucket.tokens, [node for _, node in graph.nodes()]
    with jax.named_scope("batch"):
        if any(node.backend is not Backend.XLA for node in nodes):
            batch = pad_tokens(batch, 8)  # The narrowest tile. Padding once spares every layer from doing it.
        tables = map_pages(kv.tables, jnp.asarray(batch.mappings))
        addresses = locate(batch, tables, plan)
        turning = (node.op.rotate if isinstance(node.op, ir.RotateAndStore) else node.op for node in nodes)
        rotations = tuple(dict.fromkeys(op for op in turning if isinstance(op, ir.Rotate)))
        angles = tuple(
            rotary.angles(op, addresses.positions, context=plan.context, spec_context=spec_context) for op in rotations
        )
    tokens, decode = jnp.asarray(batch.tokens), batch.bucket.decode
    step = StepContext(tokens, tables, addresses, angles, rotations, plan, dtype, decode, used)
    x, pages, results, touched = tokens, dict(kv.pages), [], []
    for path, block in graph.blocks:
        own_weights = [{role: weights[weight.within(path).name] for role, weight in node.weights} for node in block]
        own_pages = {node.owner: pages[f"{path}.{node.owner}"] for node in block if isinstance(node.op, ir.Attend)}
        with jax.named_scope(path):
            x, own_pages, counts = _run_block(block, x, own_weights, own_pages, step)
        pages |= {f"{path}.{owner}": arrays for owner, arrays in own_pages.items()}
        results.append(x)
        touched += counts
    hidden = [_unbundled(result)[:used] for result in results[:-1]] if batch.bucket.every_logit else []
    experts = functools.reduce(jnp.add, touched, jnp.int32(0)).astype(jnp.int32)
    return Outcome(x, KV(pages, tables), hidden, lax.psum(experts, "expert") if graph.mesh.expert > 1 else experts)


@functools.partial(jax.jit, static_argnums=0)
def _run_block(
    block: Block, x: Any, weights: list[dict[str, jax.Array]], pages: Pages, step: StepContext
) -> tuple[Any, Pages, list[jax.Array]]:
    values, pages = {BLOCK_INPUT: x}, dict(pages)
    for node, own in zip(block, weights, strict=True):
        with jax.named_scope(node.name):
            value = run_node(node, [values[name] for name in node.inputs], own, pages, step)
            if not isinstance(node.op, ir.Pick):
                value = value.total() if isinstance(value, PartialSums) and not node.as_terms else value
                value = value.astype(step.dtype_of(node)) if isinstance(value, jax.Array) else value
        values[node.name] = value
    return value, pages, [values[node.name].touched[0] for node in block if isinstance(node.op, ir.Route)]


def _unbundled(result: Any) -> jax.Array:
    parts = [result] if isinstance(result, jax.Array) else result
    return functools.reduce(
        jnp.add, (p.total() if isinstance(p, PartialSums) else p.astype(jnp.float32) for p in parts)
    )
