"""The thread that runs an engine's loop. It waits between calls, since starting one would delay a first token."""

import contextlib
import queue
import sys
import threading
import weakref
from collections.abc import Callable


class Worker(threading.Thread):
    """It ends with its owner. Work that comes after that, as from a finaliser, runs on its caller's thread."""

    def __init__(self, owner: object) -> None:
        super().__init__(name="specjit engine", daemon=True)
        # Neither Ctrl-C nor the garbage collector can leave a `SimpleQueue` locked.
        self._pending: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._ending = False
        self._has_thread = False
        self._on_caller = threading.Lock()
        with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread once the main one has returned.
            self.start()
            self._has_thread = True
        weakref.finalize(owner, self._end).atexit = False

    def wake(self, work: Callable[[], None]) -> None:
        """Runs `work` soon. Calls that come together may share one run, so all must pass the same function.

        It is passed each time so that an idle worker does not keep its owner alive.
        """
        if self._pending.empty() or self._ending:
            self._pending.put(work)
        if not self._has_thread:
            self._run_on_caller()

    def stop(self) -> None:
        """Waits for the work so far, and ends the thread."""
        self._end()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        try:
            while work := self._pending.get():
                try:
                    work()
                except BaseException:  # Later work needs this thread.
                    sys.excepthook(*sys.exc_info())
                del work  # It refers to the owner.
        finally:
            self._has_thread = False
            self._run_on_caller()  # What came while the thread was ending.

    def _end(self) -> None:
        self._ending = True
        self._pending.put(None)

    def _run_on_caller(self) -> None:
        """One caller at a time works for all. It looks again once it has let go, since the others do not wait."""
        while not self._pending.empty() and self._on_caller.acquire(blocking=False):
            try:
                if not self._pending.empty() and (work := self._pending.get()):
                    work()
            finally:
                self._on_caller.release()
