"""The compiled form of a spec: a graph, the shapes of its state, and one pure step function."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp

from compiler.devices import EVERYWHERE, Devices, bytes_per_device
from compiler.graph import ir
from compiler.graph.build import build_graph
from compiler.graph.passes import PASSES
from compiler.ir.mesh import MeshShape
from compiler.lower.choose import choose_kernels
from compiler.lower.emit import Outcome, run_graph
from compiler.lower.options import Options, cache_budget
from compiler.spec.ops import Format
from compiler.spec.tree import Spec
from compiler.state.arrays import KV, KV_SPECS, abstract_kv
from compiler.state.batch import Batch
from compiler.state.manual import ManualBatches
from compiler.state.sizing import plan_cache
from compiler.weights.recipes import abstract_weight, spec_of
from pallas_kernels.hopper import Backend, is_hopper

type Weights = dict[str, jax.Array]


class Program:
    """Made by `compiler.lower` and `compiler.compile`. The layouts of weights, KV and batches are private."""

    def __init__(
        self,
        spec: Spec,
        options: Options,
        devices: Devices,
        formats: Mapping[str, Format],
        backend: Backend | None = None,
    ) -> None:
        self.spec, self.options, self._devices, device = spec, options, devices, devices.first
        graph = build_graph(spec, formats, options.mesh or MeshShape())
        for rewrite in PASSES.values():
            graph = rewrite(graph)
        wants_kernels = options.kernels == "pallas" or (options.kernels == "auto" and is_hopper(device))
        self.graph = choose_kernels(graph, options, backend or (Backend.HOPPER if wants_kernels else Backend.XLA))
        self._weight_specs = {name: spec_of(weight) for name, weight in self.graph.weights().items()}
        parts = {name: abstract_weight(weight, options.dtype) for name, weight in self.graph.weights().items()}
        self.abstract_weights = {
            name: devices.shaped(part.shape, part.dtype, self._weight_specs[name]) for name, part in parts.items()
        }
        caches = {path: node.op.cache for path, node in self.graph.nodes() if isinstance(node.op, ir.Attend)}
        fp8_as_bytes = device.platform == "cpu" and not wants_kernels  # See page_format.
        stored = [jnp.uint8 if fp8_as_bytes and dtype.itemsize == 1 else dtype for dtype in options.kv_dtypes]
        self.cache_plan = plan_cache(
            list(caches.values()),
            itemsizes=options.kv_itemsizes,
            budget=cache_budget(devices, options.kernels, bytes_per_device(parts) + self._workspace_bytes()),
            page_size=options.page_size,
            context=options.context,
            sequences=options.max_sequences,
            step_tokens=options.step_tokens,
            kv_pages=options.kv_pages,
            checkpoints=options.prefix_cache,
        )
        self.abstract_kv = abstract_kv(caches, self.cache_plan, stored, devices)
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
        """Float32 logits `[rows, vocab]` for each row's last token, and the new cache. Jit it, and donate `kv`."""
        outcome = self._run(weights, kv, batch)
        return outcome.logits, outcome.kv

    def _run(self, weights: Weights, kv: KV, batch: Batch) -> Outcome:
        run = partial(
            run_graph, self.graph, plan=self.cache_plan, dtype=self.options.dtype, spec_context=self.spec.context
        )
        inputs, outputs = (
            (self._weight_specs, KV_SPECS, EVERYWHERE),
            Outcome(EVERYWHERE, KV_SPECS, EVERYWHERE, EVERYWHERE),
        )
        return self._devices.on_each(run, inputs, outputs)(weights, kv, batch)

    def _workspace_bytes(self) -> int:
        """A generous bound on what steps need beside weights and KV: activations, and a few copies of the logits."""
        routes = max((node.width for _, node in self.graph.nodes() if isinstance(node.op, ir.Route)), default=0)
        widest = max(node.width for path, node in self.graph.nodes() if not path.startswith("output."))
        activations = self.options.step_tokens * (6 * widest + 3 * routes * self.spec.hidden)
        return 4 * (activations + 6 * max(self.options.max_sequences, 128) * self.spec.vocab)
