"""The entry points: `lower` makes a program, `explain` describes it, and `compile` makes a model that runs it."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from compiler.devices import Devices, default_device
from compiler.engine.capacity import check_memory
from compiler.environment import enable_compile_cache, omit_tracebacks, raise_gc_threshold
from compiler.errors import CapabilityError, CheckpointError, warn
from compiler.frontend.reply_format import find_reply_format
from compiler.frontend.tokenizer import Tokenizer, load_tokenizer
from compiler.lower.options import Options, resolve_options
from compiler.lower.program import Program, Weights
from compiler.lower.requested import Requested
from compiler.model import Model
from compiler.quoting import quote, visible
from compiler.spec import Spec
from compiler.spec.load import SpecSource
from compiler.spec.tree import Functions
from compiler.token_ids import as_python_scalar, is_integer
from compiler.tools.explain import Explanation
from compiler.weights.binding import Fit, fit
from compiler.weights.declared import Declared, declared_quantisation, names_quantisation
from compiler.weights.files import Files, locate, locate_tokenizer
from compiler.weights.in_memory import Tensors, fit_mapping
from compiler.weights.load import load_weights
from compiler.weights.random import random_weights
from compiler.weights.saving.provenance import Provenance, side_files
from compiler.weights.sources import Name, resolve
from compiler.weights.unsupported import is_weights_file
from pallas_kernels.hopper import is_hopper


def explain(
    spec: SpecSource,
    device: str | os.PathLike[str] = "h100",
    *,
    weights: Name = None,
    revision: str | None = None,
    batch: int = 1,
    length: int | None = None,
    functions: Functions | None = None,
    **options: Unpack[Requested],
) -> Explanation:
    """What a spec becomes on a GPU, for `batch` sequences of `length` tokens. The GPU need not be present.

    `device` is a name such as "h100" or "rtx-4090", or a YAML file of a card's figures.
    A family file needs `weights`, for their `config.json`. If they are quantised, their headers give the formats.
    """
    resolved, files = resolve(spec, weights, revision, functions)
    return Explanation(resolved, device, batch, length, _fit_if_quantised(resolved, files), **options)


def lower(
    spec: SpecSource,
    *,
    weights: Name = None,
    revision: str | None = None,
    functions: Functions | None = None,
    **options: Unpack[Requested],
) -> Program:
    """The program for a spec. It needs no weights, and none of the devices that `kernels` and `mesh` ask for.

    A family file needs `weights`, for their `config.json`. If they are quantised, their headers give the formats.
    """
    resolved, files = resolve(spec, weights, revision, functions)
    checkpoint = _fit_if_quantised(resolved, files)
    settled = resolve_options(resolved, default_device(), **options)
    return Program(resolved, settled, Devices.find(settled.mesh), checkpoint.formats if checkpoint else {})


def compile(
    spec: SpecSource = None,
    weights: Name | Mapping[str, Any] = None,
    *,
    revision: str | None = None,
    tokenizer: Name = None,
    functions: Functions | None = None,
    adapter: Name = None,
    reply_format: Name = None,
    seed: int | None = None,
    **options: Unpack[Requested],
) -> Model:
    """A model that is ready to generate.

    `spec` is a bundled spec's name, a spec or family file, a dict, a checkpoint folder or a Hugging Face id; without
    it, the spec is derived from the `config.json` of `weights`. `weights` is a folder, a Hugging Face id, a mapping of
    arrays by spec path or by tensor name, or "random", whose values follow from `seed`.
    `revision` is a branch, tag or commit on the hub. `tokenizer` is a folder, an id or a `tokenizer.json` whose
    tokenizer and chat template take the place of the checkpoint's. `functions` are JAX functions that the spec's
    equations call by name. `adapter` is the folder or id of a PEFT LoRA, which is merged into the weights.
    `reply_format` is the name or file of the format of the model's reasoning and tool calls, if it is not recognised.
    """
    is_random = isinstance(weights, str) and weights == "random"
    resolved, named = resolve(spec, None if is_random or isinstance(weights, Mapping) else weights, revision, functions)
    files = None if is_random else named
    _check_source(resolved, files, weights, adapter, seed)
    device = default_device()
    settled = resolve_options(resolved, device, **options)
    if settled.kernels == "pallas" and not is_hopper(device):
        raise CapabilityError(
            f'kernels="pallas" needs a Hopper GPU (H100, H200), but the device is {device.device_kind}; '
            'use kernels="auto", or install the cuda extra if this machine has one'
        )
    devices = Devices.find(settled.mesh)
    if devices.spans_processes:
        omit_tracebacks()
    devices.require()
    if device.platform == "gpu" and not devices.spans_processes:  # Processes can hang unless all hit it, or none.
        enable_compile_cache()
    if device.platform == "gpu":
        raise_gc_threshold()
    checkpoint = None
    tensors = None
    if isinstance(weights, Mapping):
        tensors = fit_mapping(resolved, weights, devices.first, _declared(files))
    elif files:
        checkpoint = fit(resolved, files)
    if checkpoint and adapter is not None:
        checkpoint = checkpoint.with_adapter(locate(adapter))
    if (checkpoint or tensors) and settled.kv_dtype.itemsize == 1:
        warn(
            "FP8 keys ruin a model whose keys have large offsets, as those of Qwen2 and Pythia do; check its quality, "
            'or use value_dtype="float8_e4m3fn" in place of kv_dtype, which leaves the keys as they are'
        )
    tokenizer_files = _tokenizer_files(files, tokenizer)
    loaded_tokenizer = _tokenizer(resolved, files, tokenizer_files)
    replies = find_reply_format(loaded_tokenizer, reply_format)
    headers = tensors.headers if tensors else {}
    provenance = Provenance.of(resolved, side_files(files, tokenizer_files), named, checkpoint, headers)
    program, arrays = _load(resolved, settled, devices, checkpoint or tensors, int(seed or 0))
    return Model(program, arrays, loaded_tokenizer, replies, provenance)


def _check_source(spec: Spec, files: Files | None, weights: object, adapter: Name, seed: object) -> None:
    is_mapping = isinstance(weights, Mapping)
    is_random = not is_mapping and weights == "random"
    if files is None and not (is_mapping or is_random):
        raise CheckpointError(
            f'{visible(spec.name)} needs weights: a checkpoint folder, a Hugging Face id, a mapping or "random"'
        )
    if adapter is not None and (is_mapping or is_random):
        given = "a mapping" if is_mapping else "random weights"
        raise CheckpointError(f"an adapter needs a checkpoint to merge into, not {given}")
    if seed is not None and not is_random:
        raise CheckpointError('seed applies to weights="random"; the seed of a reply goes in its Sampling')
    if seed is not None and not is_integer(as_python_scalar(seed)):
        raise CheckpointError(f"seed must be an integer, not {quote(seed)}")


def _load(
    spec: Spec, options: Options, devices: Devices, source: Fit | Tensors | None, seed: int
) -> tuple[Program, Weights]:
    program = Program(spec, options, devices, source.formats if source else {})
    check_memory(program)  # Headers alone were read so far, so a model that is too large costs no download.
    if source is None:
        return program, random_weights(program.graph.weights(), spec, options.dtype, devices, seed)
    binding = source.bind()
    if binding.spec != spec:  # The head turned out to have a matrix of its own.
        program = Program(binding.spec, options, devices, binding.formats)
        check_memory(program)
    # A caller's sharded arrays are gathered, and collectives from several threads can deadlock.
    serial = isinstance(source, Tensors)
    return program, load_weights(program.graph.weights(), binding, options.dtype, devices, serial=serial)


def _declared(files: Files | None) -> Declared | None:
    settings = declared_quantisation(files) if files else None
    return settings if isinstance(settings, Declared) else None


def _fit_if_quantised(spec: Spec, files: Files | None) -> Fit | None:
    """The config alone does not say which matrices are packed."""
    if files is None:
        if spec.config and names_quantisation(spec.config):
            warn("the config declares quantisation, but without the checkpoint as `weights` its matrices count as wide")
        return None
    declared = declared_quantisation(files)
    if declared is None:
        return None
    if not any(map(is_weights_file, files.listing())):
        warn(f"{files.name} declares {declared.name} quantisation, but has no tensors; the spec's formats are used")
        return None
    return fit(spec, files)


def _tokenizer_files(files: Files | None, tokenizer: Name) -> Files | None:
    if tokenizer is None:
        return None
    is_own = files is not None and isinstance(tokenizer, str) and tokenizer == files.name  # Then at their revision.
    return files if is_own else locate_tokenizer(tokenizer)


def _tokenizer(spec: Spec, files: Files | None, tokenizer_files: Files | None) -> Tokenizer:
    loaded = load_tokenizer(files, tokenizer_files)
    if tokenizer_files and loaded.backend and (size := loaded.backend.get_vocab_size()) > spec.vocab:
        warn(f"the tokenizer has {size:,} tokens, but the spec has {spec.vocab:,}; prompts cannot use the others")
    return loaded
