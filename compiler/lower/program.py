"""The compiled form of a spec: a graph, the shapes of its state, and one pure step function."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compiler.devices import EVERYWHERE, Devices, bytes_per_device
from compiler.ir.graph import Graph
from compiler.ir.mesh import MeshShape
from compiler.ir.op import Problem
from compiler.ir.weights import Formats
from compiler.lower.buckets import Buckets
from compiler.lower.emit import ALL_BLOCKS, TOKEN_MULTIPLE, Outcome, run_graph
from compiler.lower.forward import Forward, Intercept, Parameters
from compiler.lower.memory import plan_cache
from compiler.lower.options import Options
from compiler.lower.prefilter import bytes_of, plan_prefilter
from compiler.lower.segments import plan_segments
from compiler.ops.route import Route
from compiler.passes import for_decode, optimize
from compiler.passes.kernels import check_hot_spots, plan_kernels
from compiler.spec.tree import Spec
from compiler.state.arrays import KV, abstract_kv, kv_specs
from compiler.state.batch import Batch
from compiler.state.manual import ManualBatches
from compiler.state.rows import Bucket
from compiler.weights.recipes import abstract_weight, spec_of
from pallas_kernels.hopper import Backend, is_hopper, multiprocessors
from pallas_kernels.prefilter import Prefilter

type Weights = dict[str, jax.Array]


class Program:
    """Made by `compiler.lower` and `compiler.compile`. The layouts of weights, KV and batches are private."""

    def __init__(
        self,
        spec: Spec,
        options: Options,
        devices: Devices,
        formats: Formats,
        backend: Backend | None = None,
    ) -> None:
        self.spec, self.options, self._devices, device = spec, options, devices, devices.first
        *_, (_, self._optimized) = optimize(spec, formats, options.mesh or MeshShape(), options.quantize)
        wants_kernels = options.kernels == "pallas" or (options.kernels == "auto" and is_hopper(device))
        self._backend = backend or (Backend.HOPPER if wants_kernels else Backend.XLA)
        self.graph = self._plan(Bucket(1, 1, decode=True))
        self._prefill_graph = self._plan(Bucket(1, 1, decode=False))
        """It has a node for everything that decode fuses, and so has every hot spot."""
        check_hot_spots(self._prefill_graph, required=options.kernels == "pallas")
        self.expert_layers = sum(isinstance(node.op, Route) for _, node in self.graph.nodes())
        weights = self.graph.weights()
        self._weight_specs = {name: spec_of(weight) for name, weight in weights.items()}
        parts = {name: abstract_weight(weight, options.dtype) for name, weight in weights.items()}
        self.abstract_weights = {
            name: devices.shaped(part.shape, part.dtype, self._weight_specs[name]) for name, part in parts.items()
        }
        states = self.graph.states()
        self._kv_specs = kv_specs(states)
        fp8_as_bytes = device.platform == "cpu" and not wants_kernels  # See page_format.
        stored = [jnp.uint8 if fp8_as_bytes and dtype.itemsize == 1 else dtype for dtype in options.kv_dtypes]
        prefilter = plan_prefilter(self.graph, options.dtype) if devices.mesh is None else None
        self.cache_plan, has_room = plan_cache(
            self.graph, options, devices, bytes_per_device(parts), bytes_of(prefilter)
        )
        self._prefilter = prefilter if has_room else None
        self._prefilter_bytes = bytes_of(self._prefilter)
        self.options = replace(options, max_sequences=self.cache_plan.sequences)
        self._buckets = Buckets(self.cache_plan.sequences, options.step_tokens)
        self._segments = plan_segments(self._prefill_graph, self._backend) if devices.mesh is None else []
        self.abstract_kv = abstract_kv(states, self.cache_plan, stored, devices)
        self._manual_batches = ManualBatches(self.cache_plan, spec.vocab)

    def new_kv(self) -> KV:
        """An empty cache."""
        return self._devices.zeros(self.abstract_kv)

    def batch(self, tokens: Sequence[Sequence[int]], starts: Sequence[int] | None = None) -> Batch:
        """One step's input: a list of token ids for each sequence, which already has `starts[i]` tokens cached.

        Row `i` is the same sequence in every step. A row may be empty, and later steps may have more or fewer.
        """
        return self._manual_batches.make(tokens, starts)

    def step(self, weights: Weights, kv: KV, batch: Batch) -> tuple[jax.Array, KV]:
        """Float32 logits `[rows, vocab]` for each row's last token, and the new cache. Jit it, and donate `kv`.

        The logits of an empty row are undefined.
        """
        [logits], kv, *_ = self._run(weights, kv, batch)
        return logits, kv

    def forward(self, parameters: Parameters, tokens: ArrayLike, intercept: Intercept | None = None) -> jax.Array:
        """Float32 logits `[batch, length, vocab]` for ids `[batch, length]`. It is pure, and keeps no cache.

        `parameters` are by spec path, as `Model.parameters` gives them. `intercept(path, value)` sees the result of
        every block, op and equation, and returns the value to go on with.
        """
        return self._forward(parameters, tokens, intercept)

    @cached_property
    def _forward(self) -> Forward:
        return Forward(self.spec, self.options)

    def _plan(self, bucket: Bucket) -> Graph:
        """The graph as that bucket runs it: each node that has a kernel says whether it got it."""
        if self._backend is Backend.XLA:
            return self._optimized
        options = self.options
        problem = Problem(options.dtype, options.kv_dtypes, options.page_size, _padded(bucket.tokens))
        graph = self._for_decode if bucket.decode else self._optimized
        return plan_kernels(graph, problem, sampled=_padded(bucket.tokens if bucket.every_logit else bucket.rows))

    @cached_property
    def _for_decode(self) -> Graph:
        return for_decode(self._optimized)

    def _run(
        self,
        weights: Weights,
        kv: KV,
        batch: Batch,
        prefilter: Prefilter | None = None,
        *,
        blocks: slice = ALL_BLOCKS,
        stream: Sequence[Any] = (),
    ) -> Outcome:
        run = partial(
            run_graph,
            self._plan(batch.bucket),
            plan=self.cache_plan,
            dtype=self.options.dtype,
            backend=self._backend,
            spec_context=self.spec.context,
            blocks=blocks,
            stream=list(stream),
        )
        inputs = self._weight_specs, self._kv_specs, EVERYWHERE, EVERYWHERE
        outputs = Outcome(EVERYWHERE, self._kv_specs, EVERYWHERE, EVERYWHERE)
        device = self._devices.first
        cores = device.core_count if is_hopper(device) else multiprocessors.value
        x64 = jax.enable_x64.value and self._backend is Backend.XLA  # The kernels index with 32-bit integers.
        with multiprocessors(cores), jax.enable_x64(x64):
            return self._devices.on_each(run, inputs, outputs)(weights, kv, batch, prefilter)


def _padded(tokens: int) -> int:
    return tokens + -tokens % TOKEN_MULTIPLE
