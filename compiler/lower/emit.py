"""Runs a graph on JAX values, which under `jit` is to emit its program."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from compiler.ir.graph import Block, Graph, shared, states, streams
from compiler.ir.step import Step
from compiler.ir.types import Tensor, Value
from compiler.ops.keep_sampled import KeepSampled
from compiler.ops.route import Route
from compiler.state.arrays import KV, map_pages
from compiler.state.batch import Batch, last_of_each_row, last_tokens, locate, pad_tokens
from compiler.state.kv_cache import KVCache
from compiler.state.plan import CachePlan
from pallas_kernels.hopper import Backend
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.prefilter import Prefilter

ALL_BLOCKS = slice(None)
TOKEN_MULTIPLE = 8
"""The kernels' narrowest tile. Padding a step once spares every layer from doing it."""

jax.tree_util.register_dataclass(Step)


class Outcome(NamedTuple):
    """All that a step computes. XLA drops the parts that its caller does not return."""

    stream: list[Any]
    """What the last block hands on. That of the output block is the logits."""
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
    prefilter: Prefilter | None = None,
    *,
    plan: CachePlan,
    dtype: jnp.dtype,
    backend: Backend,
    spec_context: int,
    blocks: slice,
    stream: list[Any],
) -> Outcome:
    """Runs some `blocks` of the kernel plan of the batch's bucket, on the `stream` that the earlier ones gave."""
    windows = {state.window for state in graph.states().values() if isinstance(state, KVCache)}
    multiple = 1 if backend is Backend.XLA else TOKEN_MULTIPLE

    def step_of(batch: Batch) -> Step:
        batch = pad_tokens(batch, multiple)
        addresses = locate(batch, tables, plan)
        samples_all = batch.bucket.decode or batch.bucket.every_logit
        return Step(
            tokens=jnp.asarray(batch.tokens),
            positions=addresses.positions,
            live=addresses.live,
            sampled=None if samples_all else jnp.pad(last_tokens(batch), (0, -batch.bucket.rows % multiple)),
            block_tables=tables,
            rows={window or 0: addresses.rows[plan.group_of(window)] for window in windows},
            slots={window or 0: addresses.slots[plan.group_of(window)] for window in windows},
            recurrent_rows=addresses.recurrent_rows,
            dtype=dtype,
            backend=backend,
            decode=batch.bucket.decode,
            used=batch.bucket.tokens,
            context=plan.context,
            spec_context=spec_context,
        )

    with jax.named_scope("batch"):
        tables = map_pages(kv.tables, jnp.asarray(batch.mappings))
        step = step_of(batch)
        of_sampled = None if step.sampled is None else step_of(last_of_each_row(batch))
    arrays = dict(kv.states)
    offered: dict[str, Any] = {}
    hidden = []
    touched = jnp.int32(0)
    for path, block in graph.blocks[blocks]:
        if stream and batch.bucket.every_logit:
            hidden.append(_total(stream)[: step.used])
        own_weights = [{role: weights[weight.within(path).name] for role, weight in node.roles} for node in block]
        state_paths = {value: f"{path}.{value.state.path}" for value in states(block.inputs)}
        inputs = dict(zip(streams(block.inputs), stream, strict=True))
        inputs |= {value: arrays[state_path] for value, state_path in state_paths.items()}
        inputs |= {value: offered[name] for name, value in shared(block.inputs).items()}
        if block is graph.blocks[-1][1]:  # The others keep the traces that they have without it.
            step = replace(step, prefilter=prefilter)
        later = of_sampled if any(isinstance(node.op, KeepSampled) for node in block) else None
        with jax.named_scope(path):
            results, counts = _run_block(block, [inputs[value] for value in block.inputs], own_weights, step, later)
        step = later or step
        outputs = dict(zip(block.outputs, results, strict=True))
        stream = [outputs[value] for value in streams(block.outputs)]
        arrays |= {f"{path}.{value.state.path}": outputs[value] for value in states(block.outputs)}
        offered |= {name: outputs[value] for name, value in shared(block.outputs).items()}
        touched = functools.reduce(jnp.add, counts, touched).astype(jnp.int32)
    if graph.mesh.expert > 1:
        touched = lax.psum(touched, "expert")
    return Outcome(stream, KV(arrays, tables), hidden, touched)


@functools.partial(jax.jit, static_argnums=0)
def _run_block(
    block: Block, inputs: list[Any], weights: list[dict[str, jax.Array]], step: Step, later: Step | None
) -> tuple[list[Any], list[jax.Array]]:
    """Its outputs, and how many experts each of its routers chose. `later` is the step after a `KeepSampled`."""
    values = {value.name: array for value, array in zip(block.inputs, inputs, strict=True)}
    for node, own in zip(block, weights, strict=True):
        with jax.named_scope(node.name):
            results = node.op.lower(node, [values[value.name] for value in node.inputs], own, step)
            for value, result in zip(node.results, results, strict=True):
                values[value.name] = as_declared(result, value, step)
        if later and isinstance(node.op, KeepSampled):
            step = later
    counts = [values[node.result.name].touched[0] for node in block if isinstance(node.op, Route)]
    return [values[value.name] for value in block.outputs], counts


def as_declared(result: Any, value: Value, step: Step) -> Any:
    if not isinstance(value.type, Tensor) or value.type.partial:
        return result
    assert result.shape[1:] == value.shape, (
        f"{value.name} is {result.shape[1:]}, against its shape rule's {value.shape}"
    )
    return result.astype(step.dtype_of(value.type.dtype))


def _total(terms: Sequence[Any]) -> jax.Array:
    """The residual stream, which a block may hand on as terms."""
    arrays = (term.total() if isinstance(term, PartialSums) else term.astype(jnp.float32) for term in terms)
    return functools.reduce(jnp.add, arrays)
