"""The thread that runs an engine's loop. It waits between calls, since starting one would delay a first token."""

import contextlib
import queue
import sys
import threading
import weakref
from collections.abc import Callable


class Worker(threading.Thread):
    """It refers to its owner only while there is work, so an idle model can be freed. It ends with its owner."""

    def __init__(self, owner: object) -> None:
        super().__init__(name="specjit engine", daemon=True)
        # Neither Ctrl-C nor the garbage collector can leave a `SimpleQueue` locked.
        self._pending: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._has_thread = False
        self._on_caller = threading.Lock()
        weakref.finalize(owner, self._pending.put, None).atexit = False
        with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread once the main one has returned.
            self.start()
            self._has_thread = True

    def wake(self, work: Callable[[], None]) -> None:
        """`work` will run after this call, though several calls may share one run. It must always be the same."""
        if self._pending.empty():
            self._pending.put(work)
        if not self._has_thread:
            self._run_on_caller()

    def stop(self) -> None:
        """Waits for the work so far. Any later work runs on its caller's thread."""
        self._pending.put(None)
        self.join()
        self._has_thread = False

    def run(self) -> None:
        while work := self._pending.get():
            try:
                work()
            except BaseException:  # Later work needs this thread.
                sys.excepthook(*sys.exc_info())
            del work

    def _run_on_caller(self) -> None:
        """One caller at a time works for all. It looks again once it has let go, since the others do not wait."""
        while not self._pending.empty() and self._on_caller.acquire(blocking=False):
            try:
                while not self._pending.empty():
                    if work := self._pending.get():
                        work()
            finally:
                self._on_caller.release()
