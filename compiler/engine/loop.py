"""Drives the engine for every caller, on a worker thread.

Callers only post tasks and wait for outputs, so neither Ctrl-C nor an abandoned stream can interrupt the bookkeeping
halfway.
"""

import asyncio
import atexit
import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from compiler.engine.engine import Engine
from compiler.engine.group import Dispatcher, RequestGroup
from compiler.engine.messages import Output
from compiler.engine.stop_checker import StopChecker
from compiler.engine.wake_ups import wake_ups_of
from compiler.engine.worker import Worker
from compiler.errors import RequestError
from compiler.lifecycle import begin_exit, is_forked, refuse_fork, using_jax
from compiler.lower.program import Weights

_CLOSED = "the model has been closed; compile it again"


class EngineLoop:
    """Its public methods are for any thread."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.closed = False
        self._groups: dict[int, RequestGroup] = {}
        """By the id of each unfinished request."""
        self._dispatcher = Dispatcher()
        self._checked: Future[list[Output]] | None = None
        """The last step's outputs that need confirmation."""
        self._cancelled = False
        self._inbox: deque[Callable[[], None]] = deque()
        self._worker = Worker(self)
        _LOOPS.add(self)

    def submit(self, group: RequestGroup) -> None:
        self.require_open()
        with using_jax():
            self._post(lambda: self._submit(group))

    def cancel(self, group: RequestGroup) -> None:
        """It does not wait: the garbage collector may be closing a stream on a thread that the worker needs."""
        if not (group.closed or group.cancelled or is_forked()):
            group.cancelled = True
            self._cancelled = True
            self._post(lambda: self._abort(group))

    def wait(self, group: RequestGroup, seen: int | None, timeout: float | None = None) -> None:
        """See `RequestGroup.wait`."""
        refuse_fork()  # A child may inherit an open stream.
        group.wait(seen, timeout)

    async def wait_async(self, group: RequestGroup, seen: int | None) -> None:
        """Until the group `has_news`."""
        refuse_fork()
        event_loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        wake = functools.partial(wake_ups_of(event_loop).set_soon, event_loop, woken)
        with group.listening(wake, streamed=seen is not None):
            while not group.has_news(seen):
                await woken.wait()
                woken.clear()

    def settle(self) -> None:
        """Wait until every request that was cancelled has given its pages back."""
        if self._cancelled:
            self._cancelled = False
            self._on_worker(lambda: None)

    def between_steps[T](self, task: Callable[[], T]) -> T:
        """Run a task while the device is idle. If it fails, only its caller does."""
        outcome: Future[T] = Future()

        def run() -> None:
            self.engine.wait_for_device()
            try:
                outcome.set_result(task())
            except Exception as error:
                outcome.set_exception(error)

        self._on_worker(run)
        return outcome.result()

    def replace_weights(self, weights: Weights) -> None:
        self._on_worker(lambda: self.engine.replace_weights(weights))

    def warm_up(self) -> None:
        self.require_open()
        runner = self.engine.runner
        runner.programs.compile(runner.all_keys())
        if runner.needs_warm_up:
            self._on_worker(runner.warm_up)

    def close(self) -> None:
        """Fail the unfinished requests, and free the device."""
        self.closed = True
        self._on_worker(self._close)

    def retire(self) -> None:
        """Before another loop takes over the engine. Not even the exit wakes this one again."""
        _LOOPS.discard(self)
        self._worker.stop()

    def require_open(self) -> None:
        if self.closed:
            raise RequestError(_CLOSED)

    def end_for_exit(self) -> None:
        """Only daemon threads are left, and `SystemExit` ends them quietly."""
        self._post(lambda: self._fail_all(SystemExit()))

    def _on_worker(self, task: Callable[[], None]) -> None:
        done: Future[None] = Future()

        def run() -> None:
            try:
                task()
            except BaseException as error:
                done.set_exception(error)
                raise
            done.set_result(None)

        with using_jax():
            self._post(run)
            done.result()

    def _post(self, task: Callable[[], None]) -> None:
        self._inbox.append(task)
        self._worker.wake(self._work)

    # The rest runs on the worker.

    def _work(self) -> None:
        with contextlib.closing(StopChecker()) as checker:
            while self._keep_working():
                try:
                    self._run_tasks()
                    if self._should_step():
                        self.engine.step(lambda outputs: self._route(outputs, checker), self._dispatcher.wake_readers)
                except BaseException as error:  # Each caller raises it.
                    self.engine.reset()
                    self._fail_all(error)

    def _run_tasks(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _keep_working(self) -> bool:
        return bool(self._inbox) or self._should_step()

    def _should_step(self) -> bool:
        return bool(self._groups) or self.engine.has_work

    def _submit(self, group: RequestGroup) -> None:
        if self.closed:
            group.close(RequestError(_CLOSED))
        else:
            self._add(group)

    def _add(self, group: RequestGroup) -> None:
        for request in group.requests:
            self._groups[request.id] = group
            self.engine.submit(request)
        if not group.requests:
            group.close()

    def _route(self, outputs: list[Output], checker: StopChecker) -> None:
        self._confirm_checked()
        unchecked = []
        for output in outputs:
            group = self._groups.get(output.request_id)
            if group is None:  # Its reply ended in the output before.
                continue
            group.produced += 1
            if output.request_id in group.needing_confirmation:
                unchecked.append((group, output))
                continue
            self._dispatcher.put(group, output)
            if output.end_reason:
                self._finish(output.request_id)
        if unchecked:
            self._checked = checker.check(unchecked)

    def _confirm_checked(self) -> None:
        """The checker has had a whole step's time. Always asking now keeps the schedule independent of its speed."""
        checked = self._checked
        self._checked = None
        for output in checked.result() if checked else ():
            if output.request_id in self._groups:
                last = output.end_reason is not None
                self.engine.confirm(output.request_id, len(output.tokens), last=last)
                if last:
                    self._finish(output.request_id)

    def _finish(self, request_id: int) -> None:
        group = self._groups.pop(request_id)
        group.unfinished -= 1
        if not group.unfinished:
            group.close()

    def _abort(self, group: RequestGroup, error: BaseException | None = None) -> None:
        if group.closed:
            return
        if self._checked:
            self._checked.exception()  # Waits, so that the checker adds nothing to a group that is closed.
        for request in group.requests:
            self._groups.pop(request.id, None)
            self.engine.abort(request.id)
        group.close(error)

    def _fail_all(self, error: BaseException) -> None:
        for group in set(self._groups.values()):
            self._abort(group, error)

    def _close(self) -> None:
        self._fail_all(RequestError(_CLOSED))
        self.engine.wait_for_device()
        self.engine.close()


_LOOPS: weakref.WeakSet[EngineLoop] = weakref.WeakSet()
_KEPT_THROUGH_EXIT: list[EngineLoop] = []
"""So that no daemon thread frees their arrays as it ends."""


@atexit.register
def _close_loops() -> None:
    """No worker may be inside XLA at exit. That includes one that is done, and is freeing its engine's arrays."""
    if is_forked():
        return
    _KEPT_THROUGH_EXIT.extend(_LOOPS)
    begin_exit()
    for loop in _KEPT_THROUGH_EXIT:
        loop.end_for_exit()
    for thread in threading.enumerate():
        if isinstance(thread, Worker):
            thread.stop()
