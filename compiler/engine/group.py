"""The line between a caller and the engine's loop, and the thread that looks for the ends of its replies."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from compiler.engine.messages import Output, Request

_POLL_SECONDS = 0.1

type FindStop = Callable[[Output], int | None]
"""Sees a request's outputs in order. If the reply ends inside this one, it returns how many of its tokens to keep."""


class RequestGroup:
    """Requests that one caller submits and cancels together, and the queue of their outputs."""

    def __init__(
        self, requests: list[Request], *, streamed: bool, find_stop: FindStop | None = None, settings: object = None
    ) -> None:
        self.requests = requests
        self.streamed = streamed
        """Whether each output wakes the caller. Otherwise it looks in now and then, and at the end."""
        self.needing_confirmation = {request.id for request in requests if request.needs_confirmation}
        self.find_stop = find_stop
        """For those requests."""
        self.settings = settings
        """Whatever else decides the replies. The processes of a mesh compare its `repr`."""
        self.unfinished = len(requests)
        self.produced = 0
        self.taken = 0
        """How many outputs the engine has made, and how many of them the caller has got."""
        self.closed = False
        self.error: BaseException | None = None
        self._outputs: deque[Output] = deque()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()  # It has no lock that Ctrl-C could leave held.

    @property
    def exhausted(self) -> bool:
        return self.closed and not self._outputs

    def put(self, output: Output) -> None:
        self._outputs.append(output)
        if self.streamed:
            self._wake_ups.put(None)

    def close(self, error: BaseException | None = None) -> None:
        self.error = error
        self.closed = True
        self._wake_ups.put(None)

    def get(self) -> list[Output]:
        """The outputs so far, after a short wait for more. There may be none."""
        if not self.closed:
            with contextlib.suppress(queue.Empty):
                self._wake_ups.get(timeout=_POLL_SECONDS)
        outputs = [self._outputs.popleft() for _ in range(len(self._outputs))]
        self.taken += len(outputs)
        return outputs


type Unchecked = list[tuple[RequestGroup, Output]]


class StopChecker:
    """Runs `find_stop` on a thread of its own, so that steps go on meanwhile and an unread stream still stops."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Unchecked, Future[list[Output]]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def check(self, outputs: Unchecked) -> Future[list[Output]]:
        """Each output goes on to its group, cut short if the reply ends in it. The future gets the same."""
        checked: Future[list[Output]] = Future()
        if self._start():
            self._jobs.put((outputs, checked))
        else:
            _check(outputs, checked)
        return checked

    def close(self) -> None:
        if self._thread:
            self._jobs.put(None)
            self._thread.join()

    def _start(self) -> bool:
        if not self._thread:
            thread = threading.Thread(target=self._work, name="specjit stop checker", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Early Python 3.12 starts no thread once the main one has returned.
                return False
            self._thread = thread
        return True

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            _check(*job)


def _check(outputs: Unchecked, future: Future[list[Output]]) -> None:
    try:
        future.set_result([_pass_on(group, output) for group, output in outputs])
    except BaseException as error:  # The loop raises it.
        future.set_exception(error)


def _pass_on(group: RequestGroup, output: Output) -> Output:
    assert group.find_stop is not None
    kept = group.find_stop(output)
    if kept is not None:
        output = output._replace(tokens=output.tokens[:kept], logprobs=output.logprobs[:kept], end_reason="stop")
    group.put(output)
    return output
