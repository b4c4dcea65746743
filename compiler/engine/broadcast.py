"""The loop of a server on a mesh that spans processes: the first takes the requests, and broadcasts them.

Every process applies the same messages between the same two steps. So their schedules agree, however the callers of
the first one overlap.
"""

import contextlib
import pickle
import queue
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, NamedTuple

import jax

from compiler.engine.engine import Engine
from compiler.engine.group import RequestGroup
from compiler.engine.loop import EngineLoop
from compiler.engine.messages import EngineRequest

_STEPS_PER_BROADCAST = 8
"""A broadcast waits for the device, which then idles until the next launch."""
_HEARTBEAT_SECONDS = 1.0
"""Collectives time out, so an idle server still broadcasts this often."""

type Rebuild = Callable[[list[EngineRequest], object], RequestGroup]
"""Makes a group like the first process's, from its requests without their matchers and its settings."""


class _Message(NamedTuple):
    kind: Literal["submit", "abort", "close"]
    group: RequestGroup


class BroadcastLoop(EngineLoop):
    """All processes make one at the same point, while their engines are idle."""

    def __init__(self, engine: Engine, rebuild: Rebuild) -> None:
        super().__init__(engine)
        self.leads = jax.process_index() == 0
        self.ended: Future[None] = Future()
        """Done once the first process has closed its loop, or a broadcast has failed."""
        self._rebuild = rebuild
        self._outbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._steps = 0
        self._lock = threading.Lock()
        self._post(lambda: None)

    def submit(self, group: RequestGroup) -> None:
        for index, request in enumerate(group.requests):
            if request.sampling.seed is None:
                group.requests[index] = request._replace(sampling=request.sampling._replace(seed=secrets.randbits(64)))
        with self._lock:  # Nothing may follow the message that closes.
            self.require_open()
            self._outbox.put(_Message("submit", group))

    def cancel(self, group: RequestGroup) -> None:
        if not (group.closed or group.cancelled):
            group.cancelled = True
            self._outbox.put(_Message("abort", group))

    def close(self) -> None:
        self.end_for_exit()
        self.ended.exception()
        super().close()

    def end_for_exit(self) -> None:
        with self._lock:
            self.closed = True
            self._outbox.put(_Message("close", RequestGroup([])))

    # The rest runs on the worker.

    def _keep_working(self) -> bool:
        return not self.ended.done() or super()._keep_working()

    def _run_tasks(self) -> None:
        super()._run_tasks()
        self._steps += 1
        if self.ended.done() or (self._should_step() and self._steps < _STEPS_PER_BROADCAST):
            return
        self._steps = 0
        messages = self._take_outbox() if self.leads else []
        try:
            for message in self._broadcast(messages):
                self._apply(message)
        except BaseException as error:  # The processes can no longer agree.
            with self._lock:
                self.closed = True
            for kind, group in messages + self._take_outbox(wait=False):
                if kind == "submit" and not group.closed:
                    group.close(error)
            self.ended.set_exception(error)
            raise

    def _take_outbox(self, *, wait: bool = True) -> list[_Message]:
        messages = []
        with contextlib.suppress(queue.Empty):
            if wait and not self._should_step():
                messages.append(self._outbox.get(timeout=_HEARTBEAT_SECONDS))
            while True:
                messages.append(self._outbox.get_nowait())
        return messages

    def _broadcast(self, messages: list[_Message]) -> list[_Message]:
        plain = [
            (kind, [each._replace(matcher=None) for each in group.requests], group.settings) for kind, group in messages
        ]
        data = self.engine.runner.devices.from_first_process(pickle.dumps(plain))
        if self.leads:
            return messages
        return [
            _Message(kind, self._rebuild(requests, settings) if kind == "submit" else RequestGroup(requests))
            for kind, requests, settings in pickle.loads(data)
        ]

    def _apply(self, message: _Message) -> None:
        if message.kind == "submit":
            self._add(message.group)
        elif message.kind == "abort":
            for request in message.group.requests:
                if request.id in self._groups:
                    self._abort(self._groups[request.id])
        elif not self.ended.done():
            self.closed = True
            self._close()
            self.ended.set_result(None)
