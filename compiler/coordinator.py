"""How a command joins the other processes of a mesh through JAX's coordinator, and leaves them."""

import os
import time
from typing import Any

import jax
from jax._src.distributed import global_state

from compiler.errors import CapabilityError

_GRACE_SECONDS = 0.5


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
    if global_state.service is not None:
        global_state.service = _GracefulService(global_state.service)


class _GracefulService:
    """The coordinator, with a grace period between the last process's leaving and its own shutdown.

    JAX shuts it down at once, and gRPC aborts the process if its polling thread is still busy with that last call. A
    command that had done all its work would then seem to have failed. JAX has no public hook between the two.
    """

    def __init__(self, service: Any) -> None:
        self._service = service

    def shutdown(self) -> None:
        time.sleep(_GRACE_SECONDS)
        self._service.shutdown()
