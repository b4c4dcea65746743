"""A digest of everything that decides what a program compiles to."""

import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil
from pydantic import BaseModel

import compiler
import pallas_kernels
from compiler.errors import warn
from compiler.lower.program import Program

_PACKAGES = ("jax", "nvidia", "numpy", "ml_dtypes", "ml-dtypes")
"""The starts of the names of those that take part in tracing and compiling."""
_VARIABLES = ("XLA_FLAGS", "MOSAIC_GPU_", "CUDA_ROOT", "NVIDIA_TF32_OVERRIDE")


class NoFingerprint(Exception):
    """Something that decides a program cannot be seen into, such as a user's function."""


def program_fingerprint(program: Program, key: object) -> str:
    """Of one of a program's executables, if this thread traced it now."""
    started = _process_start()
    if not all(file.exists() and file.stat().st_ctime < started for file in _sources()):
        warn("specjit's files have changed since this process started, so compiling is slower; start it again")
        raise NoFingerprint("specjit's files may not be the ones that this process imported")
    device = program._devices.first
    hardware = device.id, device.device_kind, getattr(device, "core_count", None), device.client.platform_version
    sizes = program.spec.vocab, program.spec.context
    model = program._optimized, program._backend, program.options, program.cache_plan, sizes
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    settings = sorted((name, repr(value)) for name, value in jax.config.values.items())
    return fingerprint((model, key, hardware, installation(), variables, settings))


def fingerprint(value: object) -> str:
    """It goes through every field, since a `repr` may leave some out."""
    digests: dict[int, tuple[object, str]] = {}  # Equal layers are one block. Holding a value keeps its id its own.

    def digest(each: object) -> str:
        if each is None or isinstance(each, enum.Enum | str | bytes | int | float | np.dtype):
            return repr(each)
        if id(each) not in digests:
            parts = list(map(digest, _parts(each)))
            if isinstance(each, set | frozenset):
                parts.sort()
            text = repr((type(each).__module__, type(each).__qualname__, parts))
            digests[id(each)] = each, hashlib.sha256(text.encode()).hexdigest()
        return digests[id(each)][1]

    return digest([value])


def _parts(value: object) -> list[object]:
    if isinstance(value, tuple | list | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, BaseModel):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise NoFingerprint(type(value).__qualname__)


def _process_start() -> float:
    started = psutil.Process().create_time()
    if sys.platform == "linux":  # It rounds the time of boot down, which can put the start before a recent install.
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started


@functools.cache
def _sources() -> list[Path]:
    roots = (Path(package.__path__[0]) for package in (compiler, pallas_kernels))
    return [file for root in roots for pattern in ("*.py", "tuning.yaml") for file in sorted(root.rglob(pattern))]


@functools.cache
def installation() -> str:
    """specjit's own sources count, not its version, so that an edited clone never runs its old programs."""
    installed = ((each.name or "", each.version) for each in importlib.metadata.distributions())
    versions = sorted(pair for pair in installed if pair[0].lower().startswith(_PACKAGES))
    return fingerprint(([hashlib.sha256(file.read_bytes()).digest() for file in _sources()], versions))
