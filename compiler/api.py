"""The entry points: `lower` makes a program, `explain` describes it, and `compile` makes a model that runs it."""

import os
from pathlib import Path
from typing import Unpack

import jax

from compiler.environment import configure_jax, enable_compile_cache
from compiler.errors import CapabilityError, CheckpointError
from compiler.lower.options import Requested, default_device, free_bytes, resolve_options
from compiler.lower.program import Program, size_in_bytes
from compiler.runtime import model
from compiler.runtime.vocabulary import load_vocabulary
from compiler.tools.explain import Explanation
from compiler.tools.profile.capture import Profile
from compiler.weights.binding import bind
from compiler.weights.load import load_weights
from compiler.weights.random import random_weights
from compiler.weights.sources import Name, resolve
from pallas_kernels.hopper import is_hopper

configure_jax()


class Model(model.Model):
    """Made by `compile`. Any thread may call it, and calls that overlap share their steps."""

    def profile(self, folder: str | os.PathLike[str]) -> Profile:
        """A context manager. It writes an XLA trace of the calls inside it, and a report by spec path, to `folder`."""
        return Profile(self.program, self._engine, Path(folder))


def explain(
    spec: Name,
    device: str = "h100",
    *,
    weights: Name = "random",
    batch: int = 1,
    length: int | None = None,
    **options: Unpack[Requested],
) -> Explanation:
    """What a spec becomes on an "h100" or "h200", for `batch` sequences of `length` tokens. It needs no GPU.

    Only a family file needs `weights`, for their `config.json`.
    """
    return Explanation(resolve(spec, weights)[0], device, batch, length, **options)


def lower(spec: Name, **options: Unpack[Requested]) -> Program:
    """The program for a spec. It needs no weights, and with `kernels="pallas"` no GPU."""
    resolved, _ = resolve(spec, "random")
    device = default_device()
    return Program(resolved, resolve_options(resolved, device, **options), device, formats={})


def compile(spec: Name = None, weights: Name = None, **options: Unpack[Requested]) -> Model:
    """A model that is ready to generate.

    `spec` is a bundled spec's name, a spec or family file, a checkpoint folder or a Hugging Face id; without it, the
    spec is derived from the `config.json` of `weights`. `weights` is a folder, a Hugging Face id or "random".
    """
    resolved, files = resolve(spec, weights)
    if files is None and weights != "random":
        raise CheckpointError(f'{resolved.name} needs weights: a checkpoint folder, a Hugging Face id or "random"')
    device = default_device()
    settled = resolve_options(resolved, device, **options)
    if settled.kernels == "pallas" and not is_hopper(device):
        raise CapabilityError(
            f'kernels="pallas" needs a Hopper GPU (H100, H200), but the device is {device.device_kind}; '
            'use kernels="auto", or install the cuda extra if this machine has one'
        )
    if device.platform == "gpu":
        enable_compile_cache()
    vocabulary, binding = load_vocabulary(files), bind(resolved, files) if files else None
    program = Program(resolved, settled, device, binding.formats if binding else {})
    _check_memory(program, device)
    recipes = program.graph.weights()
    arrays = (
        load_weights(recipes, binding, settled.dtype) if binding else random_weights(recipes, resolved, settled.dtype)
    )
    return Model(program, arrays, vocabulary, device)


def _check_memory(program: Program, device: jax.Device) -> None:
    weights, kv, free = size_in_bytes(program.abstract_weights), size_in_bytes(program.abstract_kv), free_bytes(device)
    if weights + kv > free:
        raise CapabilityError(
            f"{program.spec.name} needs {weights / 1e9:.1f} GB of weights and {kv / 1e9:.1f} GB of KV, but "
            f"{device.device_kind} has {free / 1e9:.1f} GB; lower kv_pages or max_sequences, or free memory"
        )
