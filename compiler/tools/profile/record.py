"""What a report says about the run itself: the model, the work, the options, the versions and the memory."""

import dataclasses
import importlib.metadata
import math
import os
import platform
from collections.abc import Iterable, Sequence
from typing import Any

import jax

import compiler
from compiler.devices import bytes_per_device
from compiler.engine.capacity import sampler_bytes
from compiler.engine.signatures import Carry
from compiler.engine.step import Step
from compiler.lower.program import Program
from compiler.spec.parameters import parameter_shapes
from compiler.state.kv_cache import KVCache


def describe_run(program: Program, steps: Sequence[Step], device: jax.Device) -> dict[str, Any]:
    """Each entry is a flat mapping, which `compare` checks against the other report's."""
    packings = {str(weight.packing) for weight in program.graph.weights().values() if weight.packing}
    options = dataclasses.asdict(program.options) | {"kv_pages": program.cache_plan.pages[0]}
    del options["fit_sequences"]
    options["XLA_FLAGS"] = os.environ.get("XLA_FLAGS") or None
    return {
        "model": {
            "layers": len(program.graph.blocks) - 2,
            "parameters": sum(map(math.prod, parameter_shapes(program.spec).values())),
            "formats": ", ".join(sorted(packings)) or "dense",
        },
        "work": {
            "requests": len({sequence.request.id for step in steps for sequence in step.sequences}),
            "tokens_in": sum(step.tokens + sum(len(each[1:]) for each in step.samples) for step in steps),
            "tokens_out": sum(len(each) for step in steps for each in step.samples),
            "most_rows": max((len(step.rows) for step in steps), default=0),
            "sampling": ", ".join(sorted({stage for step in steps for stage in step.stages})) or "plain",
        },
        "options": {name: value if isinstance(value, int | None) else str(value) for name, value in options.items()},
        "versions": {
            "specjit": compiler.__version__,
            "jax": jax.__version__,
            "jaxlib": importlib.metadata.version("jaxlib"),
            "python": platform.python_version(),
            "platform": " ".join(device.client.platform_version.split()),
        },
    }


def memory_by_kind(program: Program, launched: Iterable[jax.stages.Compiled], device: jax.Device) -> dict[str, Any]:
    """In bytes, on one device. All but the scratch memory is held for as long as the model is."""
    states, arrays = program.graph.states(), program.abstract_kv
    caches = [arrays.states[path] for path, state in states.items() if isinstance(state, KVCache)]
    cache_bytes = bytes_per_device((caches, arrays.tables))
    kinds = {
        "weights": bytes_per_device(program.abstract_weights),
        "KV cache": cache_bytes,
        "recurrent state": bytes_per_device(arrays) - cache_bytes,
        "sampler": sampler_bytes(program),
        "scratch": max(map(_scratch_bytes, launched), default=0),
    }
    return {"kinds": kinds, "allocator_peak": (device.memory_stats() or {}).get("peak_bytes_in_use")}


def _scratch_bytes(compiled: jax.stages.Compiled) -> int:
    """With what a segment takes from the one before it, and hands on to the next."""
    analysis = compiled.memory_analysis()
    trees = jax.tree.leaves((compiled.args_info, compiled.out_info), is_leaf=lambda tree: isinstance(tree, Carry))
    carried = jax.tree.leaves([tree.stream for tree in trees if isinstance(tree, Carry)])
    carried_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in carried)
    return (analysis.temp_size_in_bytes if analysis else 0) + carried_bytes
