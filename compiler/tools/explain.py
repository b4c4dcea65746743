"""What a spec will become and cost on a GPU, worked out with neither its weights nor the GPU."""

import contextlib
import importlib.util
import math
import os
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast
from unittest import mock

import jax

from compiler.devices import Devices, bytes_per_device
from compiler.engine.capacity import sampler_bytes
from compiler.engine.programs import GPU_COMPILER_OPTIONS
from compiler.errors import CapabilityError, warn
from compiler.ir.cost import Chunks
from compiler.ir.graph import Node
from compiler.ir.weights import Formats
from compiler.lower.options import Options, resolve_options
from compiler.lower.program import Program
from compiler.lower.requested import Requested
from compiler.passes import PASSES, optimize
from compiler.quoting import quote
from compiler.spec.parameters import parameter_shapes
from compiler.spec.tree import Spec
from compiler.state.batch import make_batch
from compiler.state.kv_cache import KVCache
from compiler.state.plan import pages_for
from compiler.state.recurrent_state import RecurrentState
from compiler.token_ids import as_python_scalar, is_integer
from compiler.tools.cost import bytes_sent, least_seconds
from compiler.tools.explain_text import explanation_text
from compiler.tools.targets import target_named
from compiler.weights.binding import Fit
from pallas_kernels.hopper import is_hopper

_BATCHES = (1, 8, 32, 128)
_LENGTHS = (1024, 8192, 32768)


class Explanation:
    """`print` it, or take its figures from `as_dict`."""

    def __init__(
        self,
        spec: Spec,
        device: str | os.PathLike[str],
        batch: int,
        length: int | None,
        checkpoint: Fit | None = None,
        **options: Unpack[Requested],
    ) -> None:
        self._checkpoint = checkpoint
        formats = checkpoint.formats if checkpoint else {}
        self._target = target_named(device)
        settled = resolve_options(spec, gpu := cast(jax.Device, self._target), **options)
        self._on_hopper = is_hopper(gpu)
        if settled.kernels == "pallas" and not self._on_hopper:
            raise CapabilityError(
                f'kernels="pallas" needs a Hopper GPU, and {quote(gpu.device_kind)} is not one; use kernels="auto"'
            )
        devices = Devices.absent(gpu, settled.mesh)
        self._batch = as_python_scalar(batch)
        self._program, self._refusal = _program(spec, settled, devices, formats)
        if is_integer(self._batch) and self._program.options.max_sequences < self._batch <= settled.max_sequences:
            enough = replace(settled, max_sequences=self._batch, fit_sequences=False)
            self._program, self._refusal = _program(spec, enough, devices, formats)
        plan = self._program.cache_plan
        self._length = min(1024, plan.context) if length is None else as_python_scalar(length)
        for name, value, most in (
            ("batch", self._batch, settled.max_sequences),
            ("length", self._length, plan.context),
        ):
            if not (is_integer(value) and 0 < value <= most):
                raise CapabilityError(f"{name}={quote(value)} must be an integer from 1 to {most}")
        self._bucket = self._program._buckets.smallest(self._batch, self._batch)
        self._plan = self._program._plan(self._bucket)
        with warnings.catch_warnings(action="ignore"):
            self._graphs = dict(optimize(spec, formats, self._plan.mesh, settled.quantize))

    def graph(self, after: str | None = None) -> str:
        """As a decode step of the batch runs it, or as it was after a pass. "build" is the graph before any."""
        if after and after not in self._graphs:
            raise CapabilityError(f"there is no pass {quote(after)}; choose from {', '.join(self._graphs)}")
        return str(self._graphs[after] if after else self._plan)

    def as_dict(self) -> dict[str, Any]:
        program, plan, limits = self._program, self._program.cache_plan, self._target.limits
        groups = self._cache_groups()
        in_use = bytes_per_device((program.abstract_weights, program.abstract_kv)) + sampler_bytes(program)
        capacity = self._target.memory_stats()["bytes_limit"]
        fits = in_use <= capacity and self._refusal is None
        sequences = self._sequences_that_fit(self._length) if fits else 0
        decode, prefill = [Chunks(self._length - 1, 1, self._batch)], [Chunks(0, self._length, self._batch)]
        return {
            "spec": program.spec.name,
            "device": self._target.device_kind,
            "mesh": program.graph.mesh._asdict(),
            "limits": limits._asdict(),
            "fits": fits,
            "why_no_room": self._refusal,
            "capacity": self._capacity() if fits else [],
            "best_rates": self._best_rates(sequences),
            "why_no_kernels": self._why_no_kernels(),
            "parameters": sum(map(math.prod, parameter_shapes(program.spec).values())),
            "weight_bytes": self._checkpoint_bytes(),
            "device_weight_bytes": bytes_per_device(program.abstract_weights),
            "prefilter_bytes": program._prefilter_bytes,
            "kv_bytes": bytes_per_device(program.abstract_kv),
            "device_bytes": in_use,
            "device_capacity_bytes": capacity,
            "kv_bytes_per_token": groups[0]["bytes_per_token"],
            "cache_groups": groups,
            "state_bytes_per_sequence": self._state_bytes(),
            "states": plan.states,
            "batch": self._batch,
            "length": self._length,
            "sequences_that_fit": sequences,
            "max_sequences": plan.sequences,
            "least_decode_seconds": least_seconds(program, decode, limits),
            "least_prefill_seconds": least_seconds(program, prefill, limits),
            "decode_exchange_bytes": bytes_sent(program, decode),
            "prefill_exchange_bytes": bytes_sent(program, prefill),
            "passes": self._changes(),
            "nodes": [_node_as_dict(path, node) for path, node in self._plan.nodes()],
        }

    def __str__(self) -> str:
        return explanation_text(self.as_dict(), self.graph())

    def emit(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the decode step's StableHLO, and with the `cuda` extra its optimised HLO and its kernels' PTX."""
        program, out = self._program, Path(folder)
        batch = make_batch([], [], self._bucket, program.cache_plan)
        arguments = program.abstract_weights, program.abstract_kv, batch
        lowered = jax.jit(program.step, donate_argnums=1).trace(*arguments).lower(lowering_platforms=("cuda",))
        out.mkdir(parents=True, exist_ok=True)
        written = [out / "step.stablehlo.mlir"]
        written[0].write_text(lowered.as_text(debug_info=True))
        if not (self._on_hopper and importlib.util.find_spec("jax_cuda13_plugin")):
            warn("only StableHLO was written; optimised HLO and PTX need the cuda extra, and a Hopper GPU as `device`")
            return written
        with tempfile.TemporaryDirectory() as dumps, _mosaic_dumps_to(dumps):
            compiled = self._target.compile(program.step, *arguments, donate=1, **GPU_COMPILER_OPTIONS)
            written += [Path(shutil.copy(ptx, out)) for ptx in sorted(Path(dumps).glob("*.ptx"))]
        (out / "step.hlo").write_text(compiled.as_text())
        return [*written, out / "step.hlo"]

    def _sequences_that_fit(self, length: int) -> int:
        plan = self._program.cache_plan
        return min(plan.sequences, plan.pages[0] // pages_for(length, plan.page_size))

    def _capacity(self) -> list[dict[str, int]]:
        context = self._program.cache_plan.context
        lengths = sorted(length for length in {*_LENGTHS, self._length, context} if length <= context)
        return [{"length": length, "sequences": self._sequences_that_fit(length)} for length in lengths]

    def _best_rates(self, most: int) -> list[dict[str, float]]:
        """Of decode, for several batch sizes up to the `most` that fit."""
        rates = []
        for batch in sorted(batch for batch in {*_BATCHES, self._batch, most} if 0 < batch <= most):
            seconds = least_seconds(self._program, [Chunks(self._length - 1, 1, batch)], self._target.limits)
            rates.append({"batch": batch, "least_decode_seconds": seconds, "tokens_per_second": batch / seconds})
        return rates

    def _why_no_kernels(self) -> str | None:
        if not self._on_hopper:
            return f"they need compute capability 9.0, and this GPU has {self._target.compute_capability}"
        return 'kernels="xla" was asked for' if self._program.options.kernels == "xla" else None

    def _checkpoint_bytes(self) -> int:
        """Without a checkpoint, what one would hold: 16 bits a value, or the bits of its format."""
        if self._checkpoint:
            return self._checkpoint.stored_bytes
        bits = {
            source.path: math.prod(source.whole_shape) * (weight.packing.bits_per_value if weight.packing else 16)
            for weight in self._program.graph.weights().values()
            for source in weight.sources
            if source.path
        }
        return int(sum(bits.values()) / 8)

    def _cache_groups(self) -> list[dict[str, Any]]:
        plan, itemsizes = self._program.cache_plan, self._program.options.kv_itemsizes
        caches = [state for state in self._plan.states().values() if isinstance(state, KVCache)]
        groups = []
        for group, window in enumerate((None, *plan.windows)):
            sizes = [c.bytes_per_token(itemsizes) for c in caches if plan.group_of(c.window) == group]
            groups.append(
                {"window": window, "layers": len(sizes), "bytes_per_token": sum(sizes), "pages": plan.pages[group]}
            )
        return groups

    def _state_bytes(self) -> int:
        return sum(state.bytes_per_slot for state in self._plan.states().values() if isinstance(state, RecurrentState))

    def _changes(self) -> dict[str, dict[str, int]]:
        """For each pass, how the number of nodes of each kind changed."""
        counts = [Counter(node.kind for _, node in graph.nodes()) for graph in self._graphs.values()]
        return {
            name: {kind: after[kind] - before[kind] for kind in sorted(before | after) if after[kind] != before[kind]}
            for name, before, after in zip(PASSES, counts, counts[1:], strict=False)
        }


def _program(spec: Spec, options: Options, devices: Devices, formats: Formats) -> tuple[Program, str | None]:
    """If `compile` would find no room for a pool: the smallest program, and the words of that refusal."""
    with warnings.catch_warnings(action="ignore"):  # The reasons for XLA are part of the explanation.
        try:
            return Program(spec, options, devices, formats), None
        except CapabilityError as error:  # Other errors recur.
            sequences = 1 if options.fit_sequences else options.max_sequences
            return Program(spec, replace(options, kv_pages=1, max_sequences=sequences), devices, formats), str(error)


def _node_as_dict(path: str, node: Node) -> dict[str, Any]:
    return {
        "path": path,
        "node": node.name,
        "op": node.kind,
        "why_xla": node.kernel and node.kernel.unsupported_reason,
        "backend": "pallas" if node.on_kernel else "xla",
        "kernel": node.kernel.name if node.kernel and node.on_kernel else None,
    }


@contextlib.contextmanager
def _mosaic_dumps_to(folder: str) -> Iterator[None]:
    """Also hides its complaints that it cannot disassemble, which C++ writes straight to the file descriptor."""
    standard_error = os.dup(2)
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder), tempfile.TemporaryFile() as complaints:
        os.dup2(complaints.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
