"""Traces and lowers steps in other processes, which use no GPU.

Lowering a kernel is Python's work, and would otherwise take most of a warm-up on one core. Each process runs this
module: it reads a job from its standard input, and sends back the steps as `jax.export` serialises them.
"""

import contextlib
import copy
import inspect
import itertools
import math
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import jax
import psutil

from compiler.devices import Devices
from compiler.engine.fingerprint import NoFingerprint, installation, program_fingerprint
from compiler.engine.keys import Key, bucket_of
from compiler.engine.sampling.programs import Signature
from compiler.engine.signatures import Signatures
from compiler.errors import warn
from compiler.lower.program import Program
from pallas_kernels.hopper import Backend, export_kernels, lower_once

POOLED_BACKENDS = {Backend.HOPPER: "cuda"}
"""With the platform to lower for. Without kernels, tracing a step is quicker than starting a process."""
_MOST_PROCESSES = 8
"""Each takes up to half a gigabyte."""
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_PLATFORM_NAME": "cpu",
    "JAX_TRACEBACK_FILTERING": "off",  # The last line of a failure is then its cause, not a note about frames.
}
_OWN_SETTINGS = {"jax_default_device", *map(str.lower, _ENVIRONMENT)}


@dataclass(frozen=True)
class _ExportedFunction:
    """It takes and returns flat arrays, since `jax.export` serialises only the trees that are registered with it."""

    serialised: bytearray
    results: Any
    """Their tree's structure."""
    __signature__: inspect.Signature
    """The original's. JAX names a program's arguments after it."""

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.export.deserialize(self.serialised).call(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.results, leaves)


class _Job(NamedTuple):
    program: Program
    keys: list[Key]
    platform: str
    settings: dict[str, Any]
    installation: str


class TracingPool:
    """Starts on those of `keys` that it can take. The caller traces the others. Leaving it ends its processes."""

    def __init__(self, program: Program, keys: Sequence[Key]) -> None:
        shares = _share_out(keys) if keys and _traces_alike_elsewhere(program) else []
        self._processes: list[_Process] = []
        with contextlib.ExitStack() as cleanup:
            try:
                for share in shares:
                    self._processes.append(_Process(_job(program, share), cleanup))
            except Exception as error:  # Whatever went wrong, the caller's own tracing gives the right program.
                _warn_of(error)
            self._cleanup = cleanup.pop_all()
        self._keys = {key for process in self._processes for key in process.waiting}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def __contains__(self, key: Key) -> bool:
        return key in self._keys

    def results(self) -> Iterator[tuple[Key, Signature | None]]:
        """As they come. None stands for a step that the caller must trace after all."""
        while busy := [process for process in self._processes if process.waiting]:
            ready = wait([process.results for process in busy])
            process = next(process for process in busy if process.results in ready)
            try:
                yield process.receive()
            except OSError as error:
                _warn_of(error)
                while process.waiting:
                    yield process.waiting.pop(0), None


def _warn_of(error: Exception) -> None:
    warn(f"cannot trace steps in another process, so warm-up is slower: {error}")


def _share_out(keys: Sequence[Key]) -> list[list[Key]]:
    """The steps among `keys`, for each process. Those of as many tokens share kernels, so they stay together.

    One of each such group comes first, so that most kernels are compiled by the time that the others need them.
    """
    by_tokens: dict[int, list[Key]] = {}
    for key in keys:
        if bucket := bucket_of(key):
            by_tokens.setdefault(bucket.tokens, []).append(key)
    processes = min(len(by_tokens), _spare_cores(), _MOST_PROCESSES)
    if processes < 2:
        return []
    shares = itertools.batched(by_tokens.values(), math.ceil(len(by_tokens) / processes))
    return [[group[0] for group in share] + [key for group in share for key in group[1:]] for share in shares]


def _spare_cores() -> int:
    """The other half are for XLA."""
    return len(psutil.Process().cpu_affinity()) // 2


def _traces_alike_elsewhere(program: Program) -> bool:
    """Not so a user's function, or a mesh, whose steps name its devices."""
    if program._backend not in POOLED_BACKENDS or program._devices.mesh is not None:
        return False
    try:
        program_fingerprint(program, None)
    except NoFingerprint:
        return False
    return True


def _job(program: Program, keys: list[Key]) -> _Job:
    device = program._devices.first
    stand_in: Any = SimpleNamespace(
        **{name: getattr(device, name, None) for name in ("platform", "compute_capability", "core_count")}
    )
    portable = copy.copy(program)
    portable._devices = Devices(stand_in)
    settings = {name: value for name, value in jax.config.values.items() if name not in _OWN_SETTINGS}
    return _Job(portable, keys, POOLED_BACKENDS[program._backend], settings, installation())


class _Process:
    """One that works on a job. `multiprocessing` would run the user's script again, unless that had a guard."""

    def __init__(self, job: _Job, cleanup: contextlib.ExitStack) -> None:
        self._log = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self.results, theirs = multiprocessing.Pipe(duplex=False)
        cleanup.enter_context(self.results)
        with theirs, tempfile.TemporaryFile() as given:
            pickle.dump(job, given)
            given.seek(0)
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _main; _main({theirs.fileno()})"],
                stdin=given,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        cleanup.enter_context(self._popen)
        cleanup.callback(self._popen.kill)
        self.waiting = list(job.keys)

    def receive(self) -> tuple[Key, Signature]:
        try:
            key, exported = self.results.recv()
        except EOFError:
            status = self._popen.wait()
            self._log.seek(0)
            last_line = self._log.read().strip().rpartition("\n")[2]
            raise ChildProcessError(f"it ended with status {status}: {last_line}") from None
        self.waiting.remove(key)
        return key, exported


def _main(pipe: int) -> None:
    job: _Job = pickle.load(sys.stdin.buffer)
    if installation() != job.installation:
        raise ImportError("a new process imports another specjit or JAX")
    for name, own in jax.config.values.items():
        if job.settings.get(name, own) != own:
            jax.config.update(name, job.settings[name])
    signatures = Signatures(job.program)
    with lower_once(True), Connection(pipe, readable=False) as results, ThreadPoolExecutor(1) as sender:
        sends = []  # On a thread, since a full pipe must not hold up the tracing.
        for key in job.keys:
            sends.append(sender.submit(results.send, (key, _export(signatures[key], job.platform))))
            for send in filter(Future.done, sends):
                send.result()  # It raises if the parent was killed.


def _export(signature: Signature, platform: str) -> Signature:
    leaves, arguments = jax.tree.flatten(signature.arguments)
    results = None

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        nonlocal results
        returned, results = jax.tree.flatten(signature.function(*jax.tree.unflatten(arguments, leaves)))
        return returned

    exported = export_kernels(flat, leaves, platform)
    function = _ExportedFunction(exported.serialize(), results, inspect.signature(signature.function))
    return signature._replace(function=function)
