"""Keeps JAX out of the two places where it hangs or crashes: a forked child, and an interpreter that is exiting."""

import contextlib
import os
import threading
from collections.abc import Iterator

from compiler.errors import CapabilityError

_jax_process: int | None = None
_exiting = False
_callers = 0
_callers_changed = threading.Condition()


def note_jax_started() -> None:
    global _jax_process
    _jax_process = _jax_process or os.getpid()


def is_forked() -> bool:
    return _jax_process not in (None, os.getpid())


def refuse_fork() -> None:
    if is_forked():
        raise CapabilityError(
            "this process is a fork of one that had started JAX, whose threads do not survive a fork; "
            'use threads, or start processes with multiprocessing\'s "spawn" method and compile in each'
        )


@contextlib.contextmanager
def using_jax() -> Iterator[None]:
    """For short work on a caller's thread. The exit waits for it, and from then on daemon threads end here quietly."""
    global _callers
    refuse_fork()
    if threading.current_thread() is threading.main_thread():
        yield  # It runs the exit itself, and Ctrl-C could leave its count wrong.
        return
    with _callers_changed:
        if _exiting and threading.current_thread().daemon:
            raise SystemExit
        _callers += 1
    try:
        yield
    finally:
        with _callers_changed:
            _callers -= 1
            _callers_changed.notify_all()


def begin_exit() -> None:
    """Returns once no other thread is inside `using_jax`."""
    global _exiting
    with _callers_changed:
        _exiting = True
        _callers_changed.wait_for(lambda: not _callers)
