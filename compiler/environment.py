"""Defaults for JAX that serving needs. Whatever the user has set wins."""

import os
from pathlib import Path

import jax

from compiler.errors import CapabilityError

MEMORY_FRACTION = 0.92


def configure_jax() -> None:
    """JAX reads the memory settings when it first uses a GPU, so call this before anything else does."""
    # Its own default, 75% of the GPU, is too little for a model of 65 GB.
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(MEMORY_FRACTION)


def enable_compile_cache() -> None:
    if jax.config.jax_compilation_cache_dir is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "specjit"))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def join_processes() -> None:
    """A command's stand-in for `jax.distributed.initialize`. Under Slurm or MPI, JAX finds the numbers itself."""
    if "JAX_COORDINATOR_ADDRESS" not in os.environ or jax.distributed.is_initialized():
        return
    try:
        count, own = (int(text) if text else None for text in map(os.getenv, ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID")))
        jax.distributed.initialize(num_processes=count, process_id=own)
    except (ValueError, RuntimeError) as error:
        raise CapabilityError(
            f"cannot join the other processes ({error}); "
            "check JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID"
        ) from None
