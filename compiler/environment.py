"""Defaults for JAX and Python that serving needs. Whatever the user has set wins, unless it would hang a mesh."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path

import jax

MEMORY_FRACTION = 0.92
_JAX_CACHE_THRESHOLD = 1.0
"""Its default, in seconds. Loading weights takes many programs that compile faster than that."""
_PYTHON_GC_THRESHOLDS = 700, 2000
"""Its defaults, before and from 3.13."""
_GC_THRESHOLD = 10_000


@contextlib.contextmanager
def default_memory_fraction() -> Iterator[None]:
    """For the moment in which JAX starts: its own default, 75% of a GPU, is too little for a model of 65 GB.

    The variable is not left set, because JAX raises if the user then sets its other spelling.
    """
    if os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):
        yield
        return
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(MEMORY_FRACTION)
    try:
        yield
    finally:
        os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)


def enable_compile_cache() -> None:
    """JAX reads its variables on import, so those that were set since then are read here."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jax.config.update("jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(home / "specjit"))
    if jax.config.jax_persistent_cache_min_compile_time_secs == _JAX_CACHE_THRESHOLD:
        threshold = float(os.environ.get("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS") or 0)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)


def raise_gc_threshold() -> None:
    """Above the number of objects that a large step makes and the next one frees.

    Otherwise every step starts a collection, its objects survive into the oldest generation, and full collections
    follow. Each of those stops all requests for half a second.
    """
    if gc.get_threshold()[0] in _PYTHON_GC_THRESHOLDS:
        gc.set_threshold(_GC_THRESHOLD)


def omit_tracebacks() -> None:
    """For a mesh that spans processes, which may each reach a program's first use through different Python calls.

    JAX records those calls in the program, and the collectives of programs that differ even in that never meet on a
    CPU. So this setting replaces the user's own.
    """
    jax.config.update("jax_traceback_in_locations_limit", 0)
