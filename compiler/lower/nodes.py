"""What each kind of node computes."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from compiler.graph import ir
from compiler.graph.ir import Node
from compiler.state.batch import Addresses
from compiler.state.plan import CachePlan
from pallas_kernels.attention import paged_attention
from pallas_kernels.experts import OwnExperts, route, route_unsupported_reason, routed_experts
from pallas_kernels.hopper import Backend
from pallas_kernels.kv_write import write_slots
from pallas_kernels.matmul import Matrices
from pallas_kernels.matmul.linear import linear
from pallas_kernels.norm import add_normalize, normalize
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.qk_norm_rope import Angles, HeadNorms, rotate, rotate_and_store

type Pages = dict[str, tuple[jax.Array, jax.Array]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepContext:
    """What every block of one step shares."""

    tokens: jax.Array
    tables: jax.Array
    addresses: Addresses
    angles: tuple[Angles, ...]
    rotations: tuple[ir.Rotate, ...] = field(metadata={"static": True})
    plan: CachePlan = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})
    decode: bool = field(metadata={"static": True})
    used: int = field(metadata={"static": True})
    """The tokens after this many are always padding."""

    def dtype_of(self, node: Node) -> jnp.dtype:
        return {"model": self.dtype, "wide": self.wide_dtype, "float32": jnp.dtype(jnp.float32)}[node.precision]

    @property
    def wide_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.float32) if self.dtype == jnp.float16 else self.dtype

    def angles_of(self, rotation: ir.Rotate) -> Angles:
        return self.angles[self.rotations.index(rotation)]

    def slots_of(self, cache: ir.Cache) -> jax.Array:
        return self.addresses.slots[self.plan.group_of(cache.window)]


def run_node(node: Node, inputs: list[Any], weights: dict[str, jax.Array], pages: Pages, step: StepContext) -> Any:
    """Most values are arrays `[tokens, width]`, or `PartialSums` of one. A node that stores keys updates `pages`."""
    x, at, backend = inputs[0] if inputs else step.tokens, step.addresses, node.backend
    match node.op:
        case ir.Embed(divided=True):
            table = weights["weight"]
            rows = step.tokens - lax.axis_index("tensor") * len(table)
            return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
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
        case ir.Bundle():
            return inputs
        case ir.Pick(index):
            return x[index]
        case ir.Normalize(norm):
            return normalize(norm, x, **weights, across=None)
        case ir.NormalizeAcross(norm):
            return normalize(norm, x, **weights, across="tensor")
        case ir.AllReduce(axes):
            return lax.psum(x.astype(step.dtype_of(node)), axes)
        case ir.AllGather():
            return lax.all_gather(x, "tensor", axis=1, tiled=True)[:, : node.width]
        case ir.AddNormalize(norm):
            terms = inputs[1] if isinstance(inputs[1], PartialSums) else PartialSums(inputs[1][None])
            matrix = weights.get("projection_weight")
            projection = None if matrix is None else (matrix, weights.get("projection_bias"))
            operands = x, terms, weights["weight"], weights.get("bias"), projection
            return add_normalize(*operands, norm=norm, dtype=step.dtype, used=min(step.used, len(x)), backend=backend)
        case ir.Linear(activation):
            how = {"activation": activation, "dtype": step.dtype_of(node), "split": node.as_terms}
            return linear(x.astype(step.dtype), **weights, **how, backend=backend if len(x) <= 64 else Backend.XLA)
        case ir.Activate(activation):
            return activation(*map(_wide, inputs))
        case ir.Rotate(rope, dim):
            turned = rotate(x.reshape(len(x), -1, dim), step.angles_of(node.op), adjacent=rope.pairs == "adjacent")
            return turned.reshape(x.shape)
        case ir.Store(cache):
            keys, values = (fresh.reshape(len(x), cache.heads, -1) for fresh in inputs)
            pages[node.owner] = write_slots(keys, values, *pages[node.owner], step.slots_of(cache), backend=backend)
            return None
        case ir.RotateAndStore(cache, rotation, eps):
            gains = HeadNorms(weights["query_gain"], weights["key_gain"]) if weights else None
            fresh = x.reshape(len(x), -1, cache.key_dim), step.angles_of(rotation), gains
            queries, keys, values = rotate_and_store(
                *fresh, *pages[node.owner], step.slots_of(cache), eps=eps, backend=backend
            )
            pages[node.owner] = keys, values
            return queries.reshape(len(x), -1)
        case ir.Attend(cache, heads, scores):
            keyed = *pages[node.owner], step.tables, at.rows[step.plan.group_of(cache.window)], weights.get("sinks")
            mixed = paged_attention(
                x.reshape(len(x), heads, -1), *keyed, scores=scores, decode=step.decode, backend=backend
            )
            return mixed.reshape(len(x), -1)
        case ir.Route(router, count):
            own = OwnExperts(lax.axis_index("expert")[None] * count, count) if count else None
            return route(
                x,
                weights.get("selection_bias"),
                at.live,
                own,
                router=router,
                used=step.used,
                backend=Backend.XLA if route_unsupported_reason(router, *x.shape) else backend,
                matmul_backend=backend,
            )
        case ir.Experts(activation):
            up, down = (Matrices(weights[f"{part}_weight"], weights.get(f"{part}_bias")) for part in ("up", "down"))
            return routed_experts(
                x.astype(step.dtype), inputs[1], up, down, activation=activation, dtype=step.wide_dtype, backend=backend
            )


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)
