"""The thread that looks for the ends of replies that the engine cannot see, such as stop strings."""

import queue
import threading
from concurrent.futures import Future

from compiler.engine.group import Dispatcher, RequestGroup
from compiler.engine.messages import Output

type Routed = list[tuple[RequestGroup, Output]]


class StopChecker:
    """Runs `find_stop` on a thread of its own, so that steps go on meanwhile and an unread stream still stops."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Routed, Future[list[Output]]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._dispatcher = Dispatcher()

    def check(self, outputs: Routed) -> Future[list[Output]]:
        """Each output goes on to its group, cut short if the reply ends in it. The future gets the same."""
        checked: Future[list[Output]] = Future()
        if self._start():
            self._jobs.put((outputs, checked))
        else:
            self._check(outputs, checked)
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
            self._check(*job)

    def _check(self, outputs: Routed, future: Future[list[Output]]) -> None:
        try:
            checked = []
            for group, output in outputs:
                checked.append(_cut_at_stop(group, output))
                self._dispatcher.put(group, checked[-1])
            self._dispatcher.wake_readers()
            future.set_result(checked)
        except BaseException as error:  # The loop raises it.
            future.set_exception(error)


def _cut_at_stop(group: RequestGroup, output: Output) -> Output:
    assert group.find_stop is not None
    try:
        kept = group.find_stop(output)
    except Exception as error:  # It fails this request alone.
        return output._replace(end_reason="error", error=error)
    return output if kept is None else output.part(0, kept)._replace(end_reason="stop", error=None)
