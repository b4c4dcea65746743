"""Runs a graph on JAX values, which under `jit` is to emit its program."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from compiler.graph import ir
from compiler.graph.ir import BLOCK_INPUT, Block, Graph, Node
from compiler.kv.arrays import KV, map_pages
from compiler.kv.batch import Addresses, Batch, locate
from compiler.kv.plan import CachePlan
from compiler.lower import rotary
from compiler.lower.routing import route
from pallas_kernels.attention import paged_attention
from pallas_kernels.experts import routed_experts
from pallas_kernels.kv_write import write_slots
from pallas_kernels.matmul import Matrices
from pallas_kernels.matmul.problem import activate

type Pages = dict[str, tuple[jax.Array, jax.Array]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Step:
    """What every block of one step shares."""

    tokens: jax.Array
    tables: jax.Array
    addresses: Addresses
    angles: tuple[rotary.Angles, ...]
    rotations: tuple[ir.Rotate, ...] = field(metadata={"static": True})
    plan: CachePlan = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})
    decode: bool = field(metadata={"static": True})


def run_graph(
    graph: Graph,
    weights: dict[str, jax.Array],
    kv: KV,
    batch: Batch,
    *,
    plan: CachePlan,
    dtype: jnp.dtype,
    spec_context: int,
) -> tuple[jax.Array, KV]:
    with jax.named_scope("batch"):
        tables = map_pages(kv.tables, jnp.asarray(batch.mappings))
        addresses = locate(batch, tables, plan)
        rotations = tuple(dict.fromkeys(node.op for _, node in graph.nodes() if isinstance(node.op, ir.Rotate)))
        angles = tuple(
            rotary.angles(op, addresses.positions, context=plan.context, spec_context=spec_context) for op in rotations
        )
    step = _Step(jnp.asarray(batch.tokens), tables, addresses, angles, rotations, plan, dtype, batch.bucket.decode)
    x, pages = step.tokens, dict(kv.pages)
    for path, block in graph.blocks:
        own_weights = [{role: weights[weight.within(path).name] for role, weight in node.weights} for node in block]
        own_pages = {node.owner: pages[f"{path}.{node.owner}"] for node in block if isinstance(node.op, ir.Attend)}
        with jax.named_scope(path):
            x, own_pages = _run_block(block, x, own_weights, own_pages, step)
        pages |= {f"{path}.{owner}": arrays for owner, arrays in own_pages.items()}
    return x, KV(pages, tables)


@functools.partial(jax.jit, static_argnums=0)
def _run_block(
    block: Block, x: jax.Array, weights: list[dict[str, jax.Array]], pages: Pages, step: _Step
) -> tuple[jax.Array, Pages]:
    values: dict[str, Any] = {BLOCK_INPUT: x}
    pages = dict(pages)
    for node, own in zip(block, weights, strict=True):
        with jax.named_scope(node.name):
            value = _run_node(node, [values[name] for name in node.inputs], own, pages, step)
            if isinstance(value, jax.Array):
                value = value.astype(step.dtype if node.precision == "model" else jnp.float32)
        values[node.name] = x = value
    return x, pages


def _run_node(node: Node, inputs: list[Any], weights: dict[str, jax.Array], pages: Pages, step: _Step) -> Any:
    """The node's value: an array `[tokens, width]`, or for routes a pair of them. A store updates `pages`."""
    x, at = inputs[0] if inputs else step.tokens, step.addresses
    match node.op:
        case ir.Embed(by):
            return weights["weight"][step.tokens if by == "token" else at.positions]
        case ir.Add():
            return functools.reduce(jnp.add, map(_wide, inputs))
        case ir.Scale(by):
            return _wide(x) * by
        case ir.SoftCap(cap):
            return cap * jnp.tanh(_wide(x) / cap)
        case ir.Clamp(limit):
            return jnp.clip(x, -limit, limit)
        case ir.Slice(start):
            return x[:, start : start + node.width]
        case ir.KeepSampled():
            return x[at.sampled]
        case ir.Normalize():
            return _normalize(node.op, x, **weights)
        case ir.Linear():
            return _linear(node.op, x.astype(step.dtype), **weights)
        case ir.Activate(activation):
            return activation(*map(_wide, inputs))
        case ir.Rotate():
            return rotary.rotate(node.op, x, step.angles[step.rotations.index(node.op)])
        case ir.Store(cache):
            keys, values = (fresh.reshape(len(x), cache.heads, -1) for fresh in inputs)
            slots = at.slots[step.plan.group_of(cache.window)]
            pages[node.owner] = write_slots(keys, values, *pages[node.owner], slots, backend=node.backend)
            return None
        case ir.Attend(cache, heads, scores):
            operands = *pages[node.owner], step.tables, at.rows[step.plan.group_of(cache.window)], weights.get("sinks")
            queries = x.reshape(len(x), heads, -1)
            mixed = paged_attention(queries, *operands, scores=scores, decode=step.decode, backend=node.backend)
            return mixed.reshape(len(x), -1)
        case ir.Route(router):
            return route(router, x, weights.get("selection_bias"), at.live)
        case ir.Experts(activation):
            up, down = (Matrices(weights[f"{part}_weight"], weights.get(f"{part}_bias")) for part in ("up", "down"))
            choices, shares = inputs[1]
            x = x.astype(step.dtype)
            return routed_experts(x, choices, shares, up, down, activation=activation, backend=node.backend)


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def _normalize(op: ir.Normalize, x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    runs = _wide(x).reshape(len(x), -1, op.size)
    if op.centered:
        runs -= runs.mean(-1, keepdims=True)
    runs = runs * lax.rsqrt(jnp.square(runs).mean(-1, keepdims=True) + op.eps) * weight
    return (runs if bias is None else runs + bias).reshape(x.shape)


def _linear(op: ir.Linear, x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    # On the CPU this spelling is three times as fast as `x @ weight.T`. "highest" keeps float32 out of TF32.
    product = jnp.einsum("tk,nk->tn", x, weight, preferred_element_type=jnp.float32, precision="highest")
    if bias is not None:
        product += bias
    return activate(product, op.activation) if op.activation else product
