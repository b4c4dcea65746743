"""The line between the engine's loop and its callers."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

from compiler.engine.messages import EngineRequest, Output

_POLL_SECONDS = 0.1
WAKE_UPS_PER_STEP = 32

type FindStop = Callable[[Output], int | None]
"""Sees a request's outputs in order. If the reply ends inside this one, it returns how many of its tokens to keep."""


class RequestGroup:
    """Requests that one caller submits and cancels together, and their outputs, which any number of callers read."""

    def __init__(
        self, requests: list[EngineRequest], *, find_stop: FindStop | None = None, settings: object = None
    ) -> None:
        self.requests = requests
        self.needing_confirmation = {request.id for request in requests if request.needs_confirmation}
        self.find_stop = find_stop
        """For those requests."""
        self.settings = settings
        """Whatever else decides the replies. The processes of a mesh compare it, or the first sends it to the rest."""
        self.unfinished = len(requests)
        self.produced = 0
        """How many outputs the engine has made. Those that need confirmation reach `outputs` a step later."""
        self.outputs: list[Output] = []
        """It only grows, and is complete once the group is closed."""
        self.cancelled = False
        self.closed = False
        self.error: BaseException | None = None
        self._listeners: dict[Callable[[], None], bool] = {}

    def has_news(self, seen: int | None) -> bool:
        """For a reader that has seen that many outputs, or with None for one that waits for the end."""
        return self.closed or (seen is not None and len(self.outputs) > seen)

    @contextlib.contextmanager
    def listening(self, wake: Callable[[], None], *, streamed: bool) -> Iterator[None]:
        """The loop's thread calls `wake` at the end, and if `streamed` after new outputs. It must not block."""
        self._listeners[wake] = streamed
        try:
            yield
        finally:
            del self._listeners[wake]

    def wait(self, seen: int | None, timeout: float | None) -> None:
        """Until it `has_news`, or for a while. Callers ask again."""
        if threading.current_thread() is threading.main_thread():  # Not every Ctrl-C interrupts a wait.
            timeout = _POLL_SECONDS if timeout is None else min(timeout, _POLL_SECONDS)
        wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()  # It has no lock that Ctrl-C could leave held.
        with self.listening(lambda: wake_ups.put(None), streamed=seen is not None), contextlib.suppress(queue.Empty):
            if not self.has_news(seen):
                wake_ups.get(timeout=timeout)

    def wake(self) -> bool:
        """Returns whether anyone was waiting."""
        woken = [wake for wake, streamed in self._listeners.copy().items() if streamed or self.closed]
        for wake in woken:
            wake()
        return bool(woken)

    def close(self, error: BaseException | None = None) -> None:
        self.error = error
        self.closed = True
        self.wake()


class Dispatcher:
    """Gives outputs to their groups, and wakes a bounded number of readers for each step.

    Every reader that wakes competes for the GIL with the thread that launches steps. So when there are many, they take
    turns, and each gets several tokens at once. A first output never waits for its turn, and nor does the end.
    """

    def __init__(self) -> None:
        self._unwoken: dict[RequestGroup, None] = {}  # Those that have waited longest first.

    def put(self, group: RequestGroup, output: Output) -> None:
        group.outputs.append(output)
        if len(group.outputs) == 1:
            group.wake()
        else:
            self._unwoken[group] = None

    def wake_readers(self) -> None:
        """Once a step, when the next has been launched, so that they do not delay it."""
        woken = 0
        while self._unwoken and woken < WAKE_UPS_PER_STEP:
            group = next(iter(self._unwoken))
            del self._unwoken[group]
            woken += group.wake()
