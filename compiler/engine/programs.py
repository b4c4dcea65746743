"""The device programs that serving needs, each compiled once."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from compiler.engine.executables import CachedExecutable, cached_executable, keyed_by
from compiler.engine.fingerprint import fingerprint
from compiler.engine.keys import Key, bucket_of, name_of
from compiler.engine.sampling.programs import Signature
from compiler.engine.signatures import Signatures
from compiler.engine.step import Step
from compiler.engine.tracing_pool import TracingPool
from compiler.lower.program import Program
from compiler.parallel import background_jobs
from compiler.passes.kernels import has_every_hot_spot
from pallas_kernels.hopper import lower_once
from pallas_kernels.matmul.linear import MOST_STREAMED_TOKENS

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # Tuning each matmul would take most of the compile time.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # XLA takes weights and KV that fill 80% of the card for a shortage, and recomputes values to no gain.
    "xla_disable_hlo_passes": "rematerialization",
}

# Kernels that do not depend on each other then run side by side. For a few tokens, many cannot fill the GPU alone.
_CONCURRENT = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}


class Programs:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._devices = program._devices
        self._signatures = Signatures(program)
        self._compiled: dict[Key, jax.stages.Compiled] = {}
        self.log: list[Step | Key] | None = None
        """While a profile is taken: each step, then the programs that it launches."""

    def __contains__(self, key: Key) -> bool:
        return key in self._compiled

    def __len__(self) -> int:
        return len(self._compiled)

    def __getitem__(self, key: Key) -> jax.stages.Compiled:
        if key not in self._compiled:
            with jax.profiler.TraceAnnotation("compile"):
                self._begin(key, self._entry(key))()
        return self._compiled[key]

    def launch(self, key: Key, *arguments: Any) -> Any:
        if self.log is not None:
            self.log.append(key)
        return self[key](*arguments)

    def compile(self, keys: Iterable[Key]) -> None:
        """XLA compiles or loads some programs on threads while others are traced, here and in other processes."""
        entries = {key: self._entry(key) for key in keys if key not in self._compiled}
        if not entries:
            return
        untraced = [key for key, entry in entries.items() if not (entry and entry.exists())]
        with (
            jax.profiler.TraceAnnotation("compile"),
            background_jobs() as start,
            TracingPool(self._program, untraced) as tracers,
        ):
            for key, entry in entries.items():
                if key not in tracers:
                    start(self._begin(key, entry))
            for key, exported in tracers.results():
                start(self._begin_compiling(key, entries[key], exported))

    def _begin(self, key: Key, entry: CachedExecutable | None) -> Callable[[], None]:
        """Traces a program, unless it is on disk. Returns the rest of the work, which any thread can do."""
        if entry is None or not entry.exists():
            return self._begin_compiling(key, entry)

        def load() -> None:
            if loaded := entry.load():
                self._compiled[key] = loaded
            else:
                self._begin_compiling(key, self._entry(key))()  # This thread's JAX settings may be others.

        return load

    def _begin_compiling(
        self, key: Key, entry: CachedExecutable | None, exported: Signature | None = None
    ) -> Callable[[], None]:
        with jax.default_device(self._devices.first), lower_once(self._devices.mesh is None):
            lowered = self._trace(key, exported).lower()

        def finish() -> None:
            options = self._compiler_options(key)
            if entry:
                self._compiled[key] = entry.compile(lowered, options)
            else:
                self._compiled[key] = lowered.compile(self._keyed_by_names(key, options))

        return finish

    def _keyed_by_names(self, key: Key, options: dict[str, Any] | None) -> dict[str, Any] | None:
        """JAX's cache ignores scopes, so after an op is renamed, it would give a profile a step with the old names."""
        if bucket_of(key) is None or not jax.config.jax_compilation_cache_dir:
            return options
        return keyed_by(fingerprint([node.name for _, node in self._program.graph.nodes()]), options)

    def _entry(self, key: Key) -> CachedExecutable | None:
        return cached_executable(self._program, (key, self._compiler_options(key)))

    def _compiler_options(self, key: Key) -> dict[str, Any] | None:
        if self._devices.first.platform != "gpu":
            return None
        return GPU_COMPILER_OPTIONS | (_CONCURRENT if self._suits_concurrency(key) else {})

    def _suits_concurrency(self, key: Key) -> bool:
        """Branches cannot share scratch memory, of which large steps and XLA's fallbacks need much."""
        bucket = bucket_of(key)
        is_small = bucket is not None and bucket.tokens <= MOST_STREAMED_TOKENS
        return is_small and self._devices.mesh is None and has_every_hot_spot(self._program.graph)

    def _trace(self, key: Key, exported: Signature | None = None) -> jax.stages.Traced:
        function, arguments, donated = exported or self._signatures[key]

        @functools.wraps(function)  # Profiles find a weight by its argument's name.
        def named(*arguments: Any) -> Any:
            return function(*arguments)

        named.__name__ = named.__qualname__ = name_of(key)
        # An argument may be there only to give its memory to a result.
        return jax.jit(named, donate_argnums=donated, keep_unused=True).trace(*arguments)
